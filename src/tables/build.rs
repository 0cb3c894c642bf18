//! Derives the tables from the journal. Only open requests' tokens are held, so a run of any length fits in memory.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasherDefault, Hasher};
use std::rc::Rc;

use super::{Folder, TokenRow, Writer, ideal};
use crate::error::Result;
use crate::journal;
use crate::model::{
    CountSource, Label, ListPool, Manifest, MetricRow, Outcome, OutputKind, PassRow, Phase, RequestRow, Tokens,
};
use crate::protocol::Output;
use crate::replay::{Ended, JournalEvent, MetricSeries, PassRecord, Released, Scrape};
use crate::time::Nanos;

/// Writes the tables of `source`'s journal into `out`. Gives the count of bytes at the journal's end that were unreadable.
pub fn build(source: &Folder, out: &Folder, manifest: &Manifest) -> Result<u64> {
    let _span = tracing::info_span!("build tables").entered();
    let mut builder = Builder::new(manifest);
    builder.tokens = Some(Writer::of_run(out, manifest)?);
    builder.metrics = Some(Writer::of_run(out, manifest)?);
    let mut unread = 0;
    for resumes in 0..=manifest.resumes.len() {
        let path = source.journal_path(resumes);
        // Without the first journal the tables would be empty, as when the run has ended since it was looked at.
        if resumes > 0 && !path.is_file() {
            continue;
        }
        unread += journal::read(&path, |event| builder.take(event))?;
        builder.close_what_is_open()?;
    }
    let Builder { mut requests, passes, tokens, metrics, .. } = builder;
    let passes: Vec<PassRow> = passes.into_values().map(|(row, _)| row).collect();
    ideal::sort_and_fill(&mut requests, &passes);
    tokens.map(Writer::finish).transpose()?;
    metrics.map(Writer::finish).transpose()?;
    super::spans::join(source, out, manifest, &passes)?;
    Writer::of_run(out, manifest)?.finish_with(passes)?;
    Writer::of_run(out, manifest)?.finish_with(requests)?;
    Ok(unread)
}

/// The same rows in memory, from the journals of `first_journal` resumes and more. `read` passes on one journal's events.
pub(super) fn passes_and_requests(
    manifest: &Manifest,
    first_journal: usize,
    read: impl Fn(usize, &mut dyn FnMut(JournalEvent) -> Result<()>) -> Result<()>,
) -> Result<(Vec<PassRow>, Vec<RequestRow>)> {
    let mut builder = Builder::new(manifest);
    for resumes in first_journal..=manifest.resumes.len() {
        read(resumes, &mut |event| builder.take(event))?;
        builder.close_what_is_open()?;
    }
    let passes: Vec<PassRow> = builder.passes.into_values().map(|(row, _)| row).collect();
    ideal::sort_and_fill(&mut builder.requests, &passes);
    Ok((passes, builder.requests))
}

/// Keys count up from 0, so one multiplication spreads them.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn finish(&self) -> u64 {
        self.0
    }
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_u64(self.0 ^ u64::from(*byte)));
    }
    fn write_u64(&mut self, key: u64) {
        self.0 = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }
}

/// A series' latest row.
struct Latest {
    row: MetricRow,
    is_counter: bool,
    has_value: bool,
}

struct Builder<'a> {
    manifest: &'a Manifest,
    labels: HashSet<Label>,
    prefix_ids: ListPool<u64>,
    prefix_tokens: ListPool<Tokens>,
    open: HashMap<u64, (RequestRow, Vec<Output>), BuildHasherDefault<KeyHasher>>,
    requests: Vec<RequestRow>,
    /// By level, repeat and engine, each with whether its end was recorded.
    passes: BTreeMap<(u32, u32, u32), (PassRow, bool)>,
    series: HashMap<(u32, u64), Latest>,
    latest: Nanos,
    /// None where only the passes and the requests are wanted.
    tokens: Option<Writer<TokenRow>>,
    metrics: Option<Writer<MetricRow>>,
}

impl Builder<'_> {
    fn new(manifest: &Manifest) -> Builder<'_> {
        Builder {
            manifest,
            labels: HashSet::new(),
            prefix_ids: ListPool::default(),
            prefix_tokens: ListPool::default(),
            open: HashMap::default(),
            requests: Vec::new(),
            passes: BTreeMap::new(),
            series: HashMap::new(),
            latest: Nanos::ZERO,
            tokens: None,
            metrics: None,
        }
    }

    fn label(&mut self, text: &str) -> Label {
        self.labels.get(text).cloned().unwrap_or_else(|| {
            let label = Label::from(text);
            self.labels.insert(label.clone());
            label
        })
    }

    fn engine(&mut self, engine: u32) -> Label {
        self.label(self.manifest.engines.get(engine as usize).map_or("?", |engine| &engine.name))
    }

    /// Which resume gave up on what this repeat had done by `time`, if any did.
    fn abandoned_by(&self, level: u32, repeat: u32, time: Nanos) -> Option<usize> {
        self.manifest
            .resumes
            .iter()
            .position(|resume| time < resume.at_ns && resume.abandoned.contains(&(level, repeat)))
    }

    fn take(&mut self, event: JournalEvent) -> Result<()> {
        match event {
            JournalEvent::Output { key, output } => {
                self.latest = self.latest.max(output.time);
                if let Some((_, outputs)) = self.open.get_mut(&key) {
                    outputs.push(output);
                }
            }
            JournalEvent::Sent { key, connecting, connected, sent } => {
                if let Some((row, _)) = self.open.get_mut(&key) {
                    (row.connected_ns, row.connect_ns, row.sent_ns) =
                        (Some(connected), Some(connected - connecting), Some(sent));
                }
            }
            JournalEvent::Released(released) => self.release(*released),
            JournalEvent::Ended(ended) => return self.end(*ended),
            JournalEvent::Pass(pass) => self.pass(&pass),
            JournalEvent::Scrape(scrape) => return self.scrape(*scrape),
        }
        Ok(())
    }

    fn release(&mut self, released: Released) {
        let level = self.manifest.level(released.level);
        let abandoned = self.abandoned_by(released.level, released.repeat, released.due);
        let (ids, lengths): (Vec<_>, Vec<_>) =
            released.pieces.iter().map(|(content, tokens)| (content.0, *tokens)).unzip();
        let row = RequestRow {
            engine: self.engine(released.engine),
            experiment: self.label(level.map_or("", |level| &level.experiment)),
            level: released.level,
            users: level.and_then(|level| level.users),
            rate: level.and_then(|level| level.rate),
            repeat: released.repeat,
            index: released.index,
            request_id: abandoned.map_or(released.id.clone(), |resume| format!("{}.x{resume}", released.id)).into(),
            phase: abandoned.map_or(released.phase, |_| Phase::Abandoned),
            user: released.user,
            session: released.turn.map(|(session, _)| session),
            turn: released.turn.map(|(_, turn)| turn),
            due_ns: released.due,
            planned_input_tokens: released.input_tokens,
            estimated_input_tokens: released.input_tokens.is_none().then_some(released.estimated_input_tokens),
            planned_output_tokens: released.output_tokens,
            planned_cancel_tokens: released.cancel_after,
            prefix_ids: self.prefix_ids.list(&ids),
            prefix_tokens: self.prefix_tokens.list(&lengths),
            answer_id: released.answer.map(|answer| answer.0),
            prompt: released.prompt.map(Label::from),
            ..RequestRow::default()
        };
        self.latest = self.latest.max(released.due);
        self.open.insert(released.key, (row, Vec::new()));
    }

    fn end(&mut self, Ended { key, end, outcome, error, http_status, reported }: Ended) -> Result<()> {
        let Some((row, mut outputs)) = self.open.remove(&key) else { return Ok(()) };
        if reported.has_reasoning_summary(&outputs) {
            outputs.retain(|output| output.kind != OutputKind::Reasoning);
        }
        self.latest = self.latest.max(end);
        let output_tokens = reported.best_output_tokens();
        let row = RequestRow {
            admitted_ns: reported.admitted,
            first_event_ns: reported.first_event,
            end_ns: Some(end),
            input_tokens: reported.input_tokens,
            cached_tokens: reported.cached_tokens,
            output_tokens,
            output_tokens_source: output_tokens
                .map(|_| if reported.output_tokens.is_some() { CountSource::Server } else { CountSource::Events }),
            hidden_reasoning_tokens: reported.hidden_reasoning_tokens(&outputs),
            draft_tokens: reported.draft.map(|draft| draft.drafted),
            accepted_draft_tokens: reported.draft.map(|draft| draft.accepted),
            outcome,
            error: error.map(|error| self.label(&error)),
            http_status: http_status.map(u32::from),
            finish_reason: reported.finish_reason.map(|reason| self.label(&reason)),
            server_queue_ns: reported.queue,
            server_prefill_ns: reported.prefill,
            server_decode_ns: reported.decode,
            model_load: reported.model_load,
            ..row
        };
        self.store(row, outputs)
    }

    fn store(&mut self, mut row: RequestRow, outputs: Vec<Output>) -> Result<()> {
        (row.first_token_ns, row.last_token_ns) =
            (outputs.first().map(|first| first.time), outputs.last().map(|last| last.time));
        let (engine, request_id) = (Rc::<str>::from(&*row.engine), Rc::<str>::from(&*row.request_id));
        let rows = outputs.into_iter().map(|Output { time, kind, tokens, assumed, merged, text }| TokenRow {
            engine: engine.clone(),
            request_id: request_id.clone(),
            time_ns: time,
            kind,
            tokens,
            assumed,
            merged,
            text: text.map(Label::from),
        });
        if let Some(tokens) = &mut self.tokens {
            tokens.add(rows)?;
        }
        self.requests.push(row);
        Ok(())
    }

    /// After a crash, requests have no end and passes end with the last thing that was written.
    fn close_what_is_open(&mut self) -> Result<()> {
        let open: BTreeMap<u64, _> = self.open.drain().collect();
        for (mut row, outputs) in open.into_values() {
            row.outcome = if row.sent_ns.is_some() { Outcome::Cancelled } else { Outcome::NotSent };
            row.error = Some(self.label("the journal ends before this request does"));
            row.output_tokens = outputs.iter().map(|output| output.tokens).reduce(u32::saturating_add);
            row.output_tokens_source = row.output_tokens.map(|_| CountSource::Events);
            self.store(row, outputs)?;
        }
        for (pass, has_ended) in self.passes.values_mut().filter(|(_, has_ended)| !has_ended) {
            pass.end_ns = self.latest.max(pass.start_ns);
            pass.window_end_ns = pass.window_end_ns.min(self.latest).max(pass.window_start_ns);
            *has_ended = true;
        }
        self.series.clear();
        Ok(())
    }

    fn pass(&mut self, pass: &PassRecord) {
        if self.abandoned_by(pass.level, pass.repeat, pass.start).is_some() {
            return;
        }
        let PassRecord { capacity, health, .. } = pass;
        let row = PassRow {
            engine: self.engine(pass.engine),
            level: pass.level,
            repeat: pass.repeat,
            start_ns: pass.start,
            window_start_ns: pass.window_start,
            window_end_ns: pass.window_end.unwrap_or(Nanos::NEVER),
            end_ns: pass.end.unwrap_or_default(),
            complete: pass.is_whole,
            context_tokens: capacity.context_tokens,
            slots: capacity.slots,
            block_tokens: capacity.block_tokens,
            kv_tokens: capacity.kv_tokens,
            kv_pool: capacity.kv_pool,
            opening_ids: pass.openings.iter().map(|(content, _)| content.0).collect(),
            opening_tokens: pass.openings.iter().map(|(_, tokens)| *tokens).collect(),
            lost_events: health.lost_events,
            peak_backlog: health.peak_backlog,
            clock_steps: health.clock_steps,
            unstamped_reads: health.unstamped_reads,
            longest_read_delay_ns: health.longest_read_delay,
        };
        self.passes.insert((pass.level, pass.repeat, pass.engine), (row, pass.end.is_some()));
    }

    /// A counter that fell has been reset, so all of its new value was added since.
    fn scrape(&mut self, Scrape { engine, time, new_series, values }: Scrape) -> Result<()> {
        // If an engine hung and the run was then killed, scrapes alone show how long it went on.
        self.latest = self.latest.max(time);
        for (number, MetricSeries { name, source_name, labels, is_counter }) in new_series {
            let row = MetricRow {
                engine: self.engine(engine),
                name,
                source_name: self.label(&source_name),
                labels: self.label(&labels),
                ..MetricRow::default()
            };
            self.series.insert((engine, number), Latest { row, is_counter, has_value: false });
        }
        for (number, value) in values {
            let Some(Latest { row, is_counter, has_value }) = self.series.get_mut(&(engine, number)) else { continue };
            row.increase =
                (*is_counter && *has_value).then_some(if value < row.value { value } else { value - row.value });
            row.rate =
                row.increase.filter(|_| time > row.time_ns).map(|increase| increase / (time - row.time_ns).as_secs());
            (row.time_ns, row.value, *has_value) = (time, value, true);
            if let Some(metrics) = &mut self.metrics {
                metrics.add([row.clone()])?;
            }
        }
        Ok(())
    }
}
