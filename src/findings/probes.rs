//! Reads a run's spans once, for what probes observed of each request and level, and one path for each engine.

use std::cmp::Reverse;

use serde::Serialize;

use super::explanation::{Explanation, FollowedRequests, time_taken};
use super::path::{Breakdown, ClientTimes, Decisions, IdProblem, Index, Observed, RequestPath, check_ids};
use super::steps::{ClassTimes, PassSteps, Sampling, Steps};
use crate::error::Result;
use crate::model::{EngineRecord, Label, LevelRole, Mark, PassRow, RequestId, RequestRow, Run, Span};
use crate::time::Nanos;

/// How many requests of each engine the report explains.
const SLOWEST: usize = 3;

#[derive(Default)]
pub struct ProbeFindings {
    pub paths: Vec<EnginePath>,
    /// Each engine's slowest requests, the slowest of all first. These are explained without probes too.
    pub slowest: Vec<Explanation>,
    pub levels: Vec<ProbedLevel>,
    /// Every step of each pass that was followed.
    pub steps: Vec<PassSteps>,
    /// For each engine at each level whose operators were to be timed.
    pub sampling: Vec<Sampling>,
    pub observed: Observed,
    /// The positions of the requests that have any span, in ascending order.
    pub seen: Vec<usize>,
    /// No other finding rests on the spans of these.
    pub misread_passes: Vec<MisreadPass>,
}

/// A pass in which probes did not follow a known request correctly.
pub struct MisreadPass {
    pub engine: Label,
    pub level: u32,
    pub request_id: RequestId,
    pub problem: IdProblem,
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
    /// The time in the model by class, for each pass that had operators.
    #[serde(skip)]
    pub classes_in_passes: Vec<ClassTimes>,
}

impl ProbeFindings {
    pub fn of(run: &Run) -> Result<ProbeFindings> {
        let _span = tracing::info_span!("follow requests").entered();
        let (slowest, examples) = (slowest(run), examples(run));
        let mut followed_requests = FollowedRequests::read(run, slowest.iter().chain(&examples).copied())?;
        let mut found = ProbeFindings::default();
        let run = run.as_measured();
        run.spans_and_operators(|pass, spans, operators| {
            let index = Index::new(spans).with_steps(operators, |id| run.position_of(id));
            followed_requests.follow(pass, &index);
            let (first, requests) = run.requests_of(pass);
            let seen = (first..).zip(requests).filter(|(_, row)| index.spans_of(&row.request_id).next().is_some());
            found.seen.extend(seen.map(|(position, _)| position));
            match check(run, pass, spans) {
                Some(misread) => found.misread_passes.push(misread),
                None => {
                    found.add(run, pass, &index);
                    found.steps.push(PassSteps { pass: pass.clone(), steps: index.steps });
                }
            }
        })?;
        found.seen.sort_unstable();
        found.sampling = found.levels.iter().filter_map(|level| found.sampling_at(run, level)).collect();
        found.slowest = slowest.iter().filter_map(|position| followed_requests.explain(*position)).collect();
        found.paths = examples
            .iter()
            .filter_map(|position| example(run, *position, followed_requests.path(*position)?))
            .collect();
        Ok(found)
    }

    /// What a time of the request at `position` in a retimed run was on the clock of the tables.
    pub fn measured_time(&self, run: &Run, position: usize, time: Nanos) -> Nanos {
        let request = &run.requests[position];
        let pass = run.is_retimed().then(|| self.steps.iter().find(|steps| steps.pass.holds(request))).flatten();
        let Some(PassSteps { steps, .. }) = pass else { return time };
        let due = steps.clock.time(run.as_measured().requests[position].due_ns);
        steps.clock.measured(due + (time - request.due_ns))
    }

    fn sampling_at(&self, run: &Run, ProbedLevel { engine, level, .. }: &ProbedLevel) -> Option<Sampling> {
        let budget = run.manifest.level(*level)?.operator_budget?;
        let is_repeat = |PassSteps { pass, .. }: &&PassSteps| *pass.engine == **engine && pass.level == *level;
        let repeats: Vec<&PassSteps> = self.steps.iter().filter(is_repeat).collect();
        Some(Sampling::of(engine, *level, budget, &repeats))
    }

    /// Of each pass of one engine at one level.
    pub fn steps_of(&self, engine: &str, level: u32) -> impl Iterator<Item = &Steps> {
        let own = self.steps.iter().filter(move |steps| *steps.pass.engine == *engine && steps.pass.level == level);
        own.map(|steps| &steps.steps)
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
        let mut classes: Option<ClassTimes> = None;
        for (position, request) in (first..).zip(requests) {
            let Some(facts) = index.facts(&request.request_id) else { continue };
            let times = request.sent_ns.map(|sent| ClientTimes { sent, tokens: &[], end: request.last_seen() });
            let stages =
                times.filter(|_| request.is_measured()).and_then(|times| index.stages(&request.request_id, times));
            stages.iter().for_each(|stages| self.levels[at].add(request, stages, &facts));
            if let Some(forward) = stages.and_then(|stages| stages.forward_ns) {
                classes.get_or_insert_default().add(&forward.total());
            }
            if saw_decisions {
                self.observed.insert(position, facts);
            }
        }
        self.levels[at].classes_in_passes.extend(classes);
    }
}

impl ProbedLevel {
    fn add(&mut self, request: &RequestRow, stages: &Breakdown, facts: &Decisions) {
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
        let own = run.requests.iter().enumerate().filter(|(_, request)| *request.engine == engine.name);
        let mut ranked: Vec<_> =
            own.filter_map(|(position, request)| Some((Reverse(time_taken(request)?), position))).collect();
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
    let example = |engine: &EngineRecord| {
        let own = run.requests.iter().enumerate().filter(|(_, row)| *row.engine == engine.name && row.is_measured());
        let rank = |row: &RequestRow| {
            (run.manifest.role(row.level) != LevelRole::Trace, !row.is_ok(), row.level, row.repeat, -row.index)
        };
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
fn check(run: &Run, pass: &PassRow, spans: &[Span]) -> Option<MisreadPass> {
    let completed =
        run.requests_of(pass).1.iter().filter(|request| request.is_ok() && request.first_token_ns.is_some());
    let known = completed.max_by_key(|request| request.sent_ns)?;
    let life = known.sent_ns?..=known.last_seen();
    let problem = *check_ids(spans, &known.request_id, life, known.input_tokens.map(u64::from)).first()?;
    Some(MisreadPass { engine: pass.engine.clone(), level: pass.level, request_id: known.request_id.clone(), problem })
}
