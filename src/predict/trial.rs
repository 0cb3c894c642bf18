//! One engine at one level, simulated once with given costs, and judged by the same analyses as a measurement.

use std::collections::HashMap;
use std::sync::Arc;

use super::fit::Fit;
use crate::error::Result;
use crate::findings::{self, LevelResult};
use crate::interrupt::Interrupt;
use crate::machine::release_freed_memory;
use crate::model::{
    About, CountSource, EngineRecord, FORMAT, Label, LevelRecord, ListPool, Manifest, Metric, MetricRow, MetricStore,
    Outcome, PassRow, Prediction, RequestId, RequestRow, Run, SchedulerKind, ServerSettings, Shard, Status, TokenEvent,
    Tokens, TrialFigures,
};
use crate::plan::{Level, Load, Pass, Request};
use crate::replay::request_id;
use crate::simulator::{
    self, End, Leftovers, Occupancy, PassEnd, Prefix, Served, Server, Sink, Slowdown, Totals, shareable_pieces,
};
use crate::tables::RunWriter;
use crate::time::{Epoch, Nanos};

/// The most readings of an engine's metrics in a pass of known length.
const MAX_READINGS: f64 = 20_000.0;

const ROWS_BETWEEN_RELEASES: usize = 1 << 14;

const BETWEEN_PASSES: Nanos = Nanos::secs(1);

#[derive(Clone)]
pub struct Trial<'a> {
    pub fit: &'a Fit,
    pub settings: ServerSettings,
    pub level: Level,
    pub record: LevelRecord,
    pub leftovers: Arc<Leftovers>,
    pub interrupt: Interrupt,
}

/// Where in a run folder a trial's rows go.
pub struct Destination<'a> {
    pub writer: &'a mut RunWriter,
    pub engine: (u32, Label),
    pub level: u32,
    pub start: Nanos,
}

pub struct TrialResult {
    /// Its rates of tokens are not set, since it is made without them.
    pub result: LevelResult,
    pub output_tokens_per_s: Option<f64>,
    pub totals: Totals,
    pub cut: u64,
    pub end: Nanos,
    pub leftovers: Leftovers,
}

/// All repeats of a trial, as a run without tokens.
struct Played {
    run: Run,
    output_tokens_per_s: Option<f64>,
    totals: Totals,
    cut: u64,
    end: Nanos,
    leftovers: Leftovers,
}

/// Makes a row of each request of one pass.
struct Rows<'a, 'b> {
    trial: &'a Trial<'a>,
    /// What all of them have in common.
    common: RequestRow,
    engine_number: u32,
    rows: Vec<RequestRow>,
    /// The tokens of requests that did not fail, inside the window.
    window_tokens: u64,
    window: (Nanos, Nanos),
    cut: u64,
    writer: Option<&'b mut RunWriter>,
    prefix_ids: ListPool<u64>,
    prefix_tokens: ListPool<Tokens>,
    /// The last reading of each counter.
    counters: Option<(Nanos, [f64; 3])>,
}

impl Trial<'_> {
    pub fn with_load(&self, load: Load) -> Self {
        let level = Level { load, ..self.level.clone() };
        let record = LevelRecord {
            label: level.label(),
            users: if let Load::Users(users) = load { Some(users) } else { None },
            rate: if let Load::Rate(rate) = load { Some(rate) } else { None },
            speed: load.speed(),
            ..self.record.clone()
        };
        Trial { level, record, ..self.clone() }
    }

    pub fn play(&self, slowdown: Slowdown, destination: Option<Destination>) -> Result<Option<TrialResult>> {
        let Played { run, output_tokens_per_s, totals, cut, end, leftovers } = self.simulate(slowdown, destination)?;
        let result = findings::results::measure(&run)?.results.pop();
        Ok(result.map(|result| TrialResult { result, output_tokens_per_s, totals, cut, end, leftovers }))
    }

    /// What a tuning compares.
    pub fn figures(&self) -> Result<Option<TrialFigures>> {
        Ok(findings::tuning::trial_figures(&self.simulate(Slowdown::NONE, None)?.run, "", 0))
    }

    fn simulate(&self, slowdown: Slowdown, mut destination: Option<Destination>) -> Result<Played> {
        let costs = self.fit.costs.slower_by(slowdown);
        let mut leftovers = Leftovers::clone(&self.leftovers);
        let (engine_number, engine) = destination.as_ref().map_or((0, Label::default()), |to| to.engine.clone());
        let level = destination.as_ref().map_or(0, |to| to.level);
        let mut start = destination.as_ref().map_or(Nanos::ZERO, |to| to.start);
        let (mut passes, mut requests, mut rates) = (Vec::new(), Vec::new(), Vec::new());
        let (mut totals, mut cut) = (Totals::default(), 0);
        for repeat in 0..self.record.repeats {
            let pass = Pass { level: self.level.clone(), ordinal: level, repeat, run_salt: 0, shard: Shard::WHOLE };
            let LevelRecord { users, rate, .. } = self.record;
            let experiment = self.record.experiment.as_str().into();
            let common =
                RequestRow { engine: engine.clone(), experiment, level, users, rate, repeat, ..RequestRow::default() };
            let mut rows = Rows {
                trial: self,
                common,
                engine_number,
                rows: Vec::new(),
                window_tokens: 0,
                window: (Nanos::NEVER, Nanos::NEVER),
                cut: 0,
                writer: destination.as_mut().map(|to| &mut *to.writer),
                prefix_ids: ListPool::default(),
                prefix_tokens: ListPool::default(),
                counters: None,
            };
            let server =
                Server { settings: self.settings, costs: &costs, seen: &self.fit.record.seen, leftovers: &leftovers };
            let simulation = tracing::info_span!("simulate").entered();
            let end = simulator::play(&pass, server, start, &mut rows)?;
            drop(simulation);
            let row = self.pass_row(&rows.common, &end);
            rates.extend((row.window_seconds() > 0.0).then(|| rows.window_tokens as f64 / row.window_seconds()));
            if let Some(writer) = rows.writer {
                writer.add_pass(&row, &mut rows.rows)?;
            }
            start = end.end + BETWEEN_PASSES;
            totals.add(&end.totals);
            leftovers = end.leftovers;
            cut += rows.cut;
            passes.push(row);
            if requests.is_empty() { requests = rows.rows } else { requests.append(&mut rows.rows) }
        }
        let output_tokens_per_s = (!rates.is_empty()).then(|| rates.iter().sum::<f64>() / rates.len() as f64);
        let run = self.run(&engine, level, passes, requests);
        Ok(Played { run, output_tokens_per_s, totals, cut, end: start, leftovers })
    }

    fn run(&self, engine: &str, level: u32, passes: Vec<PassRow>, requests: Vec<RequestRow>) -> Run {
        let about = About {
            engines: vec![EngineRecord { name: engine.to_owned(), ..EngineRecord::default() }],
            levels: vec![self.record.clone(); level as usize + 1],
            prediction: Some(Prediction::default()),
            ..About::default()
        };
        let manifest = Manifest { format: FORMAT, status: Status::Complete, epoch: Epoch::now(), about };
        let no_tokens: HashMap<RequestId, Vec<TokenEvent>> = HashMap::new();
        Run::new(Default::default(), manifest, passes, requests, MetricStore::default(), Box::new(no_tokens))
    }

    /// With the capacity of all replicas together.
    fn pass_row(&self, common: &RequestRow, end: &PassEnd) -> PassRow {
        let settings = &self.settings;
        PassRow {
            engine: common.engine.clone(),
            level: common.level,
            repeat: common.repeat,
            start_ns: end.start,
            window_start_ns: end.window_start,
            window_end_ns: end.window_end,
            end_ns: end.end,
            complete: true,
            context_tokens: Some(settings.context_tokens()),
            slots: Some(settings.slots * settings.replicas),
            block_tokens: (settings.scheduler == SchedulerKind::TokenBudget).then_some(settings.block_tokens),
            kv_tokens: Some(settings.pool_tokens() * u64::from(settings.replicas)),
            kv_pool: Some(settings.kv_pool),
            ..PassRow::default()
        }
    }
}

impl Sink for Rows<'_, '_> {
    fn window(&mut self, start: Nanos, planned_end: Nanos) {
        self.window = (start, planned_end);
    }

    fn request(&mut self, served: &Served) -> Result<()> {
        self.trial.interrupt.check()?;
        let (release, times) = (&served.release, &served.token_times);
        let request = &release.request;
        let (input, is_exact, outcome) = (served.input_tokens, served.is_exact, served.outcome());
        let (first_token_ns, last_token_ns) = (times.first().copied(), times.last().copied());
        let began = served.began.map(|(time, _)| time);
        let row = RequestRow {
            index: request.index,
            request_id: request_id(self.engine_number, self.common.level, self.common.repeat, request.index).into(),
            phase: release.phase,
            user: release.user,
            session: request.turn.map(|(session, _)| session),
            turn: request.turn.map(|(_, turn)| turn),
            due_ns: release.due,
            sent_ns: Some(release.due),
            admitted_ns: began,
            first_event_ns: first_token_ns,
            first_token_ns,
            last_token_ns,
            end_ns: Some(served.end_ns),
            planned_input_tokens: is_exact.then_some(input),
            estimated_input_tokens: (!is_exact).then_some(input),
            planned_output_tokens: request.output_tokens,
            planned_cancel_tokens: request.cancel_after,
            input_tokens: Some(input),
            cached_tokens: served.began.map(|(_, cached)| cached),
            output_tokens: Some(times.len() as Tokens),
            output_tokens_source: Some(CountSource::Server),
            outcome,
            error: served.end.and_then(End::error).map(Label::from),
            http_status: Some(if served.end == Some(End::TooLong) { 400 } else { 200 }),
            finish_reason: (outcome == Outcome::Ok).then(|| arcstr::literal!("length")),
            server_queue_ns: began.map(|began| began - served.arrived_ns),
            server_prefill_ns: first_token_ns.zip(began).map(|(first, began)| first - began),
            prefix_ids: served.prefix.ids.clone(),
            prefix_tokens: served.prefix.tokens.clone(),
            answer_id: request.answer.map(|answer| answer.0),
            ..self.common.clone()
        };
        self.cut += u64::from(served.end == Some(End::Cut) && row.is_measured());
        if !outcome.is_failure() {
            let (start, end) = self.window;
            let until_end = times.partition_point(|time| *time <= end);
            self.window_tokens += until_end.saturating_sub(times.partition_point(|time| *time < start)) as u64;
        }
        if let Some(writer) = &mut self.writer {
            writer.add_tokens(&row, times)?;
        }
        self.rows.push(row);
        // As a long queue drains, its prompts are freed while the rows grow.
        if self.rows.len().is_multiple_of(ROWS_BETWEEN_RELEASES) {
            release_freed_memory();
        }
        Ok(())
    }

    fn prefix(&mut self, request: &Request) -> Prefix {
        if self.writer.is_none() {
            return Prefix::default();
        }
        let (ids, lengths): (Vec<u64>, Vec<Tokens>) =
            shareable_pieces(request).map(|(content, tokens)| (content.0, tokens)).unzip();
        Prefix { ids: self.prefix_ids.list(&ids), tokens: self.prefix_tokens.list(&lengths) }
    }

    fn reading_interval(&self) -> Nanos {
        let least = self.trial.record.duration_ns.map_or(Nanos::ZERO, |duration| duration.times(1.0 / MAX_READINGS));
        if self.writer.is_some() { self.trial.level.workload.scrape_interval.0.max(least) } else { Nanos::NEVER }
    }

    fn reading(&mut self, time_ns: Nanos, occupancy: Occupancy, totals: &Totals) -> Result<()> {
        let Some(writer) = &mut self.writer else { return Ok(()) };
        let settings = &self.trial.settings;
        let reading = |name: Metric, value: f64| MetricRow {
            engine: self.common.engine.clone(),
            time_ns,
            name: Some(name),
            source_name: arcstr::literal!("predicted"),
            labels: arcstr::literal!("{}"),
            value,
            ..MetricRow::default()
        };
        let kv_usage = occupancy.kv_tokens as f64 / settings.pool_tokens() as f64 / f64::from(settings.replicas);
        let gauges = [
            (Metric::Running, occupancy.running as f64),
            (Metric::Waiting, occupancy.waiting as f64),
            (Metric::KvUsage, kv_usage),
        ];
        writer.add_metrics(gauges.map(|(name, value)| reading(name, value)))?;
        let values = [totals.steps, totals.output_tokens, totals.preemptions].map(|count| count as f64);
        let before = self.counters.replace((time_ns, values));
        let counter = |(name, position): (Metric, usize)| {
            let increase = before.map(|(_, earlier)| values[position] - earlier[position]);
            let seconds = before.map(|(time, _)| (time_ns - time).as_secs()).filter(|seconds| *seconds > 0.0);
            MetricRow {
                increase,
                rate: increase.zip(seconds).map(|(increase, seconds)| increase / seconds),
                ..reading(name, values[position])
            }
        };
        writer.add_metrics([Metric::Steps, Metric::OutputTokens, Metric::Preemptions].into_iter().zip(0..).map(counter))
    }
}

impl End {
    /// The message of a simulated failure. A predicted engine's known errors are these.
    pub fn error(self) -> Option<&'static str> {
        match self {
            End::Complete | End::Cut => None,
            End::TooLong => Some("the request is longer than the context"),
            End::KvFull => Some("the KV cache is full"),
        }
    }
}
