//! `spans.parquet`, which only a run with probes has. Each pass's spans are written beside the journal as it ends,
//! and the table is joined from those.

use std::fs;

use super::table::columns;
use super::{Folder, PassRow, Run, Table, Writer, read_groups};
use crate::error::{Error, Result};
use crate::probe::Span;
use crate::workload::ContentId;

columns!("spans.parquet" => Span {
    engine, level, repeat, name, file, line, pid, tid, process, thread, start_ns, end_ns, resumed, request_ids, stage,
    mark, value, sends, sends_after, receives, tokens, prefill_tokens, positions,
});

fn part(folder: &Folder, engine: &str, level: u32, repeat: u32) -> Folder {
    Folder::unlocked(folder.journal_spans().join(format!("{level}-{repeat}-{:x}", ContentId::of_text(engine).0)))
}

/// Stores the spans of one engine's pass.
pub fn keep_spans(folder: &Folder, spans: Vec<Span>) -> Result<()> {
    let Some(Span { engine, level, repeat, .. }) = spans.first() else { return Ok(()) };
    let part = part(folder, engine, *level, *repeat);
    fs::create_dir_all(&part.path).map_err(|cause| Error::file("create", &part.path, cause))?;
    Writer::write_all(&part, spans)
}

/// Leaves out what a resumed study had recorded of a pass that it began again.
pub(super) fn join(source: &Folder, out: &Folder, passes: &[PassRow]) -> Result<()> {
    if !source.journal_spans().is_dir() {
        return Ok(());
    }
    let mut table = Writer::create(out)?;
    for pass in passes {
        let mut spans: Vec<Span> = Vec::new();
        read_if_any(&part(source, &pass.engine, pass.level, pass.repeat), |rows| spans.append(rows))?;
        if spans.iter().any(|span| span.end_ns >= pass.start_ns) {
            table.add(spans)?;
        }
    }
    table.finish()
}

fn read_if_any(folder: &Folder, each: impl FnMut(&mut Vec<Span>)) -> Result<()> {
    if folder.path.join(Span::FILE).exists() { read_groups(folder, each) } else { Ok(()) }
}

impl Run {
    /// Gives each pass that probes saw its spans. One pass at a time fits in memory, and a whole run may not.
    pub fn spans(&self, mut visit: impl FnMut(&PassRow, &[Span])) -> Result<()> {
        read_if_any(&self.folder, |rows| {
            for spans in rows.chunk_by(|a, b| (&a.engine, a.level, a.repeat) == (&b.engine, b.level, b.repeat)) {
                let Span { engine, level, repeat, .. } = &spans[0];
                let is_theirs = |pass: &&PassRow| (&*pass.engine, pass.level, pass.repeat) == (engine, *level, *repeat);
                self.passes.iter().find(is_theirs).into_iter().for_each(|pass| visit(pass, spans));
            }
        })
    }
}
