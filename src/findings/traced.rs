//! The one pass over a run's spans: what probes observed of each request and level, and one path for each engine.

use std::collections::BTreeMap;

use serde::Serialize;

use super::explanation::{Explanation, Subjects};
use super::path::{Breakdown, ClientTimes, Facts, Index, RequestPath};
use super::warnings::{Warning, WarningKind};
use crate::error::Result;
use crate::model::{Coverage, Mark, PassRow, RequestRow, Run, Span};
use crate::text::{count, counted, listed};

/// The experiment of `abreast trace`: one request, alone.
pub const TRACE: &str = "trace";

/// How many requests of each engine are explained unasked.
const SLOWEST: usize = 3;

#[derive(Default)]
pub struct Traced {
    pub paths: Vec<EnginePath>,
    pub slowest: Vec<Explanation>,
    pub levels: Vec<ProbedLevel>,
    /// In the order of the run's requests.
    pub observed: Vec<Option<Facts>>,
    pub warnings: Vec<Warning>,
}

/// One request's way through one engine.
#[derive(Serialize)]
pub struct EnginePath {
    pub engine: String,
    pub level: u32,
    #[serde(flatten)]
    pub path: RequestPath,
}

/// What probes saw of one engine's measured requests at one level.
#[derive(Default, Serialize)]
pub struct ProbedLevel {
    pub engine: String,
    pub level: u32,
    /// Those that were followed from start to end. The rest of this is summed over them.
    pub requests: u64,
    pub stages: Breakdown,
    /// The smallest share of a completed request's time that falls into named stages and waits.
    pub least_accounted: Option<f64>,
    /// The batches of each request, summed, and the same with each weighted by its requests.
    pub request_batches: u64,
    pub batch_seats: u64,
    pub largest_batch: usize,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    /// Including what was computed again after a preemption.
    pub prefill_tokens: u64,
    pub preemptions: u64,
    pub deferred_requests: u64,
    /// Requests for which the KV cache had no room at least once.
    pub kv_failed_requests: u64,
}

/// Whether the run is one traced request for each engine, and nothing else.
pub fn is_trace(run: &Run) -> bool {
    matches!(&run.manifest.levels[..], [level] if level.experiment == TRACE)
        && run.requests.len() <= run.manifest.engines.len()
}

impl Traced {
    pub fn of(run: &Run) -> Result<Traced> {
        let _span = tracing::info_span!("follow requests").entered();
        let (slowest, examples) = (slowest(run), examples(run));
        let mut subjects = Subjects::read(run, slowest.iter().chain(&examples).copied())?;
        let mut traced = Traced { observed: vec![None; run.requests.len()], ..Traced::default() };
        let mut problems = BTreeMap::new();
        run.spans(|pass, spans| {
            let index = Index::new(spans);
            subjects.follow(pass, &index);
            match check(run, pass, spans) {
                Some(problem) => {
                    problems.entry(pass.engine.to_string()).or_insert((problem, Vec::new())).1.push(pass.level)
                }
                None => traced.add(run, pass, &index),
            }
        })?;
        traced.slowest = slowest.iter().filter_map(|position| subjects.explain(*position)).collect();
        traced.paths =
            examples.iter().filter_map(|position| example(run, *position, subjects.path(*position)?)).collect();
        for engine in &run.manifest.engines {
            let was_seen = traced.levels.iter().any(|level| level.engine == engine.name && level.requests > 0);
            let found =
                engine.probes.iter().flat_map(|coverage| doubts(coverage, problems.remove(&engine.name), was_seen));
            traced.warnings.extend(found.map(|warning| Warning { engine: Some(engine.name.clone()), ..warning }));
        }
        Ok(traced)
    }

    fn add(&mut self, run: &Run, pass: &PassRow, index: &Index) {
        let known = self.levels.iter().position(|level| *level.engine == *pass.engine && level.level == pass.level);
        let new = || ProbedLevel { engine: pass.engine.to_string(), level: pass.level, ..ProbedLevel::default() };
        let at = known.unwrap_or(self.levels.len());
        self.levels.extend(known.is_none().then(new));
        let coverage = run.manifest.engine(&pass.engine).and_then(|engine| engine.probes.as_ref());
        let decisions = [Mark::Deferred, Mark::Preempted, Mark::KvFailure];
        let saw_decisions = coverage.is_none_or(|coverage| decisions.iter().all(|mark| !coverage.lacks(*mark)));
        let (first, requests) = run.requests_of(pass);
        for (request, observed) in requests.iter().zip(&mut self.observed[first..]) {
            let Some(facts) = index.facts(&request.request_id) else { continue };
            let times = request.sent_ns.map(|sent| ClientTimes { sent, tokens: &[], end: request.last_seen() });
            let stages =
                times.filter(|_| request.is_measured()).and_then(|times| index.stages(&request.request_id, times));
            stages.iter().for_each(|stages| self.levels[at].add(request, stages, &facts));
            *observed = saw_decisions.then_some(facts);
        }
    }
}

impl ProbedLevel {
    fn add(&mut self, request: &RequestRow, stages: &Breakdown, facts: &Facts) {
        self.requests += 1;
        self.stages.add(stages);
        let accounted = stages.accounted().filter(|_| request.is_ok());
        self.least_accounted = self.least_accounted.into_iter().chain(accounted).reduce(f64::min);
        self.request_batches += facts.batches as u64;
        self.batch_seats += facts.batch_seats as u64;
        self.largest_batch = self.largest_batch.max(facts.largest_batch);
        self.prompt_tokens += u64::from(request.prompt_tokens());
        self.cached_tokens += u64::from(facts.cached_tokens.unwrap_or(0));
        self.prefill_tokens += facts.prefill_tokens;
        self.preemptions += facts.preemptions as u64;
        self.deferred_requests += u64::from(facts.deferrals > 0);
        self.kv_failed_requests += u64::from(facts.kv_failures > 0);
    }

    /// How many requests a request found in its batches, itself included.
    pub fn mean_batch(&self) -> Option<f64> {
        (self.request_batches > 0).then(|| self.batch_seats as f64 / self.request_batches as f64)
    }
}

/// The positions of each engine's slowest measured requests, the slowest of all first.
fn slowest(run: &Run) -> Vec<usize> {
    let mut all = Vec::new();
    for engine in &run.manifest.engines {
        let counts = |request: &RequestRow| *request.engine == engine.name && request.is_measured();
        let sent = run.requests.iter().enumerate().filter(|(_, request)| counts(request) && request.sent_ns.is_some());
        let mut ranked: Vec<_> =
            sent.map(|(position, request)| (request.start() - request.last_seen(), position)).collect();
        ranked.sort_unstable();
        all.extend(ranked.into_iter().take(SLOWEST));
    }
    all.sort_unstable();
    all.into_iter().map(|(_, position)| position).collect()
}

/// For each probed engine, the request of a trace, or else the last that it completed in its first pass. A full
/// buffer keeps the newest events.
fn examples(run: &Run) -> Vec<usize> {
    let probed = run.manifest.engines.iter().filter(|engine| engine.probes.is_some());
    let example = |engine: &crate::model::EngineRecord| {
        let own = run.requests.iter().enumerate().filter(|(_, row)| *row.engine == engine.name && row.is_measured());
        let rank = |row: &RequestRow| (&*row.experiment != TRACE, !row.is_ok(), row.level, row.repeat, -row.index);
        own.min_by_key(|(_, row)| rank(row)).map(|(position, _)| position)
    };
    probed.filter_map(example).collect()
}

fn example(run: &Run, position: usize, path: &RequestPath) -> Option<EnginePath> {
    let (request, mut path) = (&run.requests[position], path.clone());
    let links = run.manifest.engine(&request.engine)?.probes.as_ref()?.upstream.as_ref();
    for call in &mut path.calls {
        call.link = links.zip(call.file.as_deref()).and_then(|(links, file)| links.to(file, call.line));
    }
    Some(EnginePath { engine: request.engine.to_string(), level: request.level, path })
}

/// What is wrong with how probes followed the last request that a pass completed.
fn check(run: &Run, pass: &PassRow, spans: &[Span]) -> Option<String> {
    let completed =
        run.requests_of(pass).1.iter().filter(|request| request.is_ok() && request.first_token_ns.is_some());
    let known = completed.max_by_key(|request| request.sent_ns)?;
    let life = known.sent_ns?..=known.last_seen();
    super::path::check_ids(spans, &known.request_id, life, known.input_tokens.map(u64::from)).into_iter().next()
}

fn doubts(coverage: &Coverage, problem: Option<(String, Vec<u32>)>, was_seen: bool) -> Vec<Warning> {
    let warn = |message: String, remedy: &str| Warning::new(WarningKind::Probes, message, remedy);
    let notes = coverage.notes.join("; ");
    if coverage.mechanism.is_none() {
        let remedy =
            "launch it from a lineup, or start it as `abreast probe -- COMMAND`; docs/tracing.md says what probes need";
        return vec![warn(format!("it has no probes, so only the phases that it reports are known: {notes}"), remedy)];
    }
    let mut warnings = Vec::new();
    let missed: Vec<_> = coverage.missed.iter().filter(|missed| !missed.optional).collect();
    if let Some(first) = missed.first() {
        let others = (missed.len() > 3).then(|| format!("{} more", count(missed.len() - 3)));
        let names = listed(missed.iter().take(3).map(|missed| missed.name.clone()).chain(others));
        let message = format!("probes missed {names} ({})", first.reason);
        warnings
            .push(warn(message, "manifest.json gives each reason; an engine file can give a function's other names"));
    }
    if let Some((problem, mut levels)) = problem {
        levels.dedup();
        let remedy = "probe a build that has its symbols, or mend the ids in its engine file";
        warnings.push(Warning { levels, ..warn(format!("{problem}, so no figure rests on its probes"), remedy) });
    } else if !was_seen {
        let remedy = "check that the probe folder is this engine's, and that X-Request-Id reaches it over plain HTTP";
        warnings.push(warn("its probes followed none of the requests".into(), remedy));
    }
    if coverage.events_lost > 0 {
        let message = format!("up to {} did not fit in the buffer", counted(coverage.events_lost, "probe event"));
        warnings.push(warn(message, "shorten the window, or raise probes.buffer_mib in its engine file"));
    }
    warnings.extend((!notes.is_empty()).then(|| warn(notes, "see docs/tracing.md")));
    warnings
}
