//! Some levels of a run in progress, read from its journal into memory. No table is written.

use std::collections::HashMap;

use super::build::passes_and_requests;
use super::folder::Folder;
use super::{operators, spans};
use crate::error::Result;
use crate::journal;
use crate::model::{Label, Manifest, MetricStore, Operator, PassRow, Phase, Run, Span, Streams, TokenEvent};
use crate::protocol::Output;
use crate::replay::JournalEvent;

/// The start of a frame in one of a run's journals. The default is the start of the run.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct JournalPosition {
    /// How many resumes came before this journal.
    pub resumes: usize,
    pub offset: u64,
}

/// The passes, requests and tokens of `levels`, none of which were played before `from`. It has no metrics.
pub fn read_levels(folder: &Folder, manifest: &Manifest, levels: &[u32], from: JournalPosition) -> Result<Run> {
    let _span = tracing::info_span!("read levels").entered();
    let tail = JournalTail { folder: folder.clone(), from };
    let is_wanted = |event: &JournalEvent| match event {
        JournalEvent::Pass(pass) => levels.contains(&pass.level),
        JournalEvent::Released(released) => levels.contains(&released.level),
        JournalEvent::Scrape(_) => false,
        _ => true,
    };
    let (passes, mut requests) = passes_and_requests(manifest, from.resumes, |resumes, on_event| {
        tail.read(resumes, |event| if is_wanted(&event) { on_event(event) } else { Ok(()) })
    })?;
    requests.retain(|request| request.phase != Phase::Abandoned);
    Ok(Run::new(folder.path.clone(), manifest.clone(), passes, requests, MetricStore::default(), Box::new(tail)))
}

/// Tokens are read again whenever they are needed, since even one level's may not fit in memory.
struct JournalTail {
    folder: Folder,
    from: JournalPosition,
}

impl JournalTail {
    fn folder_of(&self, pass: &PassRow) -> Folder {
        spans::pass_folder(&self.folder, &pass.engine, pass.level, pass.repeat)
    }

    fn read(&self, resumes: usize, on_event: impl FnMut(JournalEvent) -> Result<()>) -> Result<()> {
        let path = self.folder.journal_path(resumes);
        if path.is_file() {
            let offset = if resumes == self.from.resumes { self.from.offset } else { 0 };
            journal::read_from(&path, offset, on_event)?;
        }
        Ok(())
    }
}

impl Streams for JournalTail {
    fn answers(
        &self,
        run: &Run,
        positions: Option<&[usize]>,
        visit: &mut dyn FnMut(usize, &[TokenEvent]),
    ) -> Result<()> {
        let mut wanted = vec![positions.is_none(); run.requests.len()];
        for position in positions.into_iter().flatten() {
            wanted[*position] = true;
        }
        for resumes in self.from.resumes..=run.manifest.resumes.len() {
            let mut open: HashMap<u64, (usize, Vec<TokenEvent>)> = HashMap::new();
            let mut visit_unless_empty = |(position, events): (usize, Vec<TokenEvent>)| {
                if !events.is_empty() {
                    visit(position, &events);
                }
            };
            self.read(resumes, |event| {
                match event {
                    JournalEvent::Released(released) => {
                        // In the journal, an abandoned request has the same id as the one that replaced it.
                        if let Some(position) = run.position_of(&released.id)
                            && run.requests[position].due_ns == released.due
                            && wanted[position]
                        {
                            open.insert(released.key, (position, Vec::new()));
                        }
                    }
                    JournalEvent::Output { key, output } => {
                        if let Some((_, events)) = open.get_mut(&key) {
                            events.push(token_event(output));
                        }
                    }
                    JournalEvent::Ended(ended) => open.remove(&ended.key).into_iter().for_each(&mut visit_unless_empty),
                    _ => {}
                }
                Ok(())
            })?;
            open.into_values().for_each(visit_unless_empty);
        }
        Ok(())
    }

    fn spans(&self, run: &Run, visit: &mut dyn FnMut(&PassRow, &[Span])) -> Result<()> {
        run.passes.iter().try_for_each(|pass| spans::read(&self.folder_of(pass), run, visit))
    }

    fn operators(&self, pass: &PassRow) -> Result<Vec<Operator>> {
        operators::read(&self.folder_of(pass), pass)
    }
}

fn token_event(Output { time, kind, tokens, assumed, merged, text }: Output) -> TokenEvent {
    TokenEvent { time_ns: time, kind, tokens, assumed, merged, text: text.map(Label::from) }
}
