//! What each engine did when its KV cache ran out: to which requests, when, at what cost, and whether it recovered.

mod marks;

use serde::Serialize;

pub use self::marks::{Mark, stall};
use super::flow::{Flows, RequestFlow};
use super::footprint::{Ledger, own_tokens};
use super::gauges;
use super::path::Facts;
use super::results::EngineLevel;
use super::stats::Basis;
use crate::model::{KvPool, Metric, RequestRow};
use crate::time::Nanos;

/// What befalls several requests within this time is one event.
const ONE_MOMENT: Nanos = Nanos::millis(100);

/// `summary.json` lists the first so many events of a level, and so many requests of each.
const MAX_LISTED_EVENTS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Behaviour {
    Queued,
    Preempted,
    Cut,
    Rejected,
    Failed,
}

/// One engine at one level that was meant to overload it, or at which it ran out.
#[derive(Clone, Debug, Serialize)]
pub struct Exhaustion {
    pub engine: String,
    pub level: u32,
    /// Empty where everything fitted.
    pub behaviour: Vec<Behaviour>,
    /// This is the lightest load of its sweep at which the engine ran out.
    pub is_cliff: bool,
    pub kv_pool: Option<KvPool>,
    pub capacity_tokens: Option<u64>,
    /// The most that the requests in flight would have needed in order to finish.
    pub demand_tokens: u64,
    /// The most that running requests held at once, derived from their prompts and answers.
    pub peak_held_tokens: u64,
    /// From 0 to 1: the engine's own gauge, or derived from `peak_held_tokens` where it has none or its readings
    /// missed the peak.
    pub peak_kv_usage: Option<f64>,
    pub peak_kv_usage_basis: Basis,
    pub has_kv_gauge: bool,
    /// With the warm-up's, since the engine's counters include them.
    pub requests: usize,
    /// How many requests met each behaviour, in the order of `behaviour`.
    pub affected: Vec<usize>,
    /// By probes, or else by the engine's own counter. None if there is neither.
    pub preemptions: Option<u64>,
    /// Long pauses within answers that nothing shows to be preemptions.
    pub unexplained_stalls: usize,
    pub queued_s: f64,
    pub stalled_s: f64,
    pub longest_stall_s: f64,
    /// Planned, and not delivered in an answer that completed.
    pub lost_tokens: u64,
    /// The tokens of whole answers.
    pub goodput_tokens_per_s: Option<f64>,
    /// Whether it wrote a whole answer after its last refusal or failure. None if it had no cause or no chance.
    pub recovered: Option<bool>,
    pub event_count: usize,
    pub events: Vec<ExhaustionEvent>,
    #[serde(skip)]
    pub marks: Vec<Mark>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ExhaustionEvent {
    pub behaviour: Behaviour,
    pub repeat: u32,
    pub time_ns: Nanos,
    /// From the start of its repeat.
    pub after_s: f64,
    pub requests: usize,
    pub request_ids: Vec<String>,
    /// Estimated where the engine counts its preemptions without naming them: they are given to the longest stalls.
    pub basis: Basis,
}

impl Behaviour {
    pub fn name(self) -> &'static str {
        match self {
            Behaviour::Queued => "queued",
            Behaviour::Preempted => "preempted",
            Behaviour::Cut => "cut",
            Behaviour::Rejected => "rejected",
            Behaviour::Failed => "failed",
        }
    }
}

pub fn find(engine_levels: &[EngineLevel], flows: &Flows, observed: &[Option<Facts>]) -> Vec<Exhaustion> {
    let mut found: Vec<(&EngineLevel, Exhaustion)> = engine_levels
        .iter()
        .filter_map(|engine_level| Some((engine_level, exhaustion(engine_level, flows, observed)?)))
        .collect();
    let sweep = |engine_level: &EngineLevel| {
        engine_level.run.manifest.level(engine_level.level).map(|level| (level.experiment.clone(), level.case.clone()))
    };
    found.sort_by_key(|(_, exhaustion)| exhaustion.demand_tokens);
    let mut fallen = Vec::new();
    for (engine_level, exhaustion) in found.iter_mut().filter(|(_, exhaustion)| !exhaustion.behaviour.is_empty()) {
        let key = (engine_level.engine, sweep(engine_level));
        exhaustion.is_cliff = !fallen.contains(&key);
        fallen.push(key);
    }
    found.sort_by_key(|(engine_level, _)| {
        (
            engine_level.level,
            engine_level.run.manifest.engines.iter().position(|engine| *engine.name == **engine_level.engine),
        )
    });
    found.into_iter().map(|(_, exhaustion)| exhaustion).collect()
}

fn exhaustion(engine_level: &EngineLevel, flows: &Flows, observed: &[Option<Facts>]) -> Option<Exhaustion> {
    let (pass_flows, flows) = (&flows.passes, &flows.requests[..]);
    let (run, passes) = (engine_level.run, || engine_level.passes.iter().map(|(_, pass)| *pass));
    let is_meant = run.manifest.level(engine_level.level)?.overload;
    let found: Vec<marks::Found> = passes().map(|pass| marks::find(run, pass, flows, observed, is_meant)).collect();
    let marks: Vec<Mark> = found.iter().flat_map(|found| found.marks.iter().copied()).collect();
    let preemptions = found.iter().filter_map(|found| found.preemptions).reduce(u64::saturating_add);
    let mut behaviour: Vec<Behaviour> = marks.iter().map(|mark| mark.behaviour).collect();
    behaviour.extend((preemptions > Some(0)).then_some(Behaviour::Preempted));
    behaviour.sort();
    behaviour.dedup();
    if behaviour.is_empty() && !is_meant {
        return None;
    }
    let of = |behaviour: Behaviour| marks.iter().filter(move |mark| mark.behaviour == behaviour);
    let seconds = |behaviour| of(behaviour).map(|mark| (mark.until - mark.from).as_secs());
    let affected = |behaviour: &Behaviour| {
        of(*behaviour).map(|mark| mark.position).collect::<std::collections::BTreeSet<_>>().len()
    };
    let lost = marks
        .iter()
        .filter(|mark| mark.behaviour >= Behaviour::Cut)
        .map(|mark| lost_tokens(&run.requests[mark.position]));
    let held = engine_level
        .passes
        .iter()
        .flat_map(|(position, _)| &pass_flows[*position].held_tokens)
        .fold(0.0, |most, held| held.max(most));
    let capacity_tokens = passes().find_map(|pass| pass.kv_tokens);
    let gauge = passes()
        .flat_map(|pass| gauges::series(run, engine_level.engine, Metric::KvUsage, pass.start_ns..=pass.end_ns));
    let gauge = gauge.map(|point| point.value).reduce(f64::max);
    // Blocks that requests share count once in a gauge, and once for each of them here.
    let shares_nothing = engine_level.requests().all(|(_, request)| request.ideal_cached_tokens == 0);
    let derived = capacity_tokens.map(|capacity| (held / capacity as f64).min(1.0));
    let derived = derived.filter(|derived| gauge.is_none_or(|gauge| shares_nothing && *derived > gauge + 0.05));
    let events = events(engine_level, &marks);
    Some(Exhaustion {
        engine: engine_level.engine.to_string(),
        level: engine_level.level,
        is_cliff: false,
        kv_pool: passes().find_map(|pass| pass.kv_pool),
        capacity_tokens,
        demand_tokens: demand(engine_level),
        peak_held_tokens: held.round() as u64,
        peak_kv_usage: derived.or(gauge),
        has_kv_gauge: gauge.is_some(),
        peak_kv_usage_basis: if gauge.is_some() && derived.is_none() { Basis::Measured } else { Basis::Derived },
        requests: engine_level.requests().count(),
        affected: behaviour.iter().map(affected).collect(),
        behaviour,
        preemptions,
        unexplained_stalls: found.iter().map(|found| found.unexplained_stalls).sum(),
        queued_s: seconds(Behaviour::Queued).fold(0.0, |sum, wait| sum + wait),
        stalled_s: seconds(Behaviour::Preempted).fold(0.0, |sum, stall| sum + stall),
        longest_stall_s: seconds(Behaviour::Preempted).fold(0.0, f64::max),
        lost_tokens: lost.sum(),
        goodput_tokens_per_s: goodput(engine_level, flows),
        recovered: recovered(engine_level, &marks),
        event_count: events.len(),
        events: events.into_iter().take(MAX_LISTED_EVENTS).collect(),
        marks,
    })
}

fn is_whole(request: &RequestRow) -> bool {
    request.is_ok() && !marks::is_cut(request)
}

fn lost_tokens(request: &RequestRow) -> u64 {
    let delivered = request.output_tokens.filter(|_| request.is_ok()).unwrap_or(0);
    request.planned_output_tokens.saturating_sub(delivered).into()
}

/// Users who start together ask for their room at once, even if some are refused before the others are sent.
fn demand(engine_level: &EngineLevel) -> u64 {
    let peak = |(_, pass): &(usize, &crate::model::PassRow)| {
        let wanted = |request: &RequestRow| {
            Some((request.sent_ns?, request.last_seen(), own_tokens(engine_level.run, pass, request)))
        };
        let peak = Ledger::new(engine_level.run.requests_of(pass).1.iter().filter_map(wanted)).peak();
        let first_of_each_user =
            engine_level.run.requests_of(pass).1.iter().filter(|request| request.due_ns == pass.start_ns);
        peak.max(first_of_each_user.map(|request| own_tokens(engine_level.run, pass, request)).sum())
    };
    engine_level.passes.iter().map(peak).max().unwrap_or(0)
}

fn goodput(engine_level: &EngineLevel, flows: &[RequestFlow]) -> Option<f64> {
    let whole = engine_level.requests().filter(|(_, request)| is_whole(request));
    let tokens = whole.fold(0.0, |sum, (position, _)| sum + flows[position].window_tokens);
    let seconds: f64 = engine_level.passes.iter().map(|(_, pass)| pass.window_seconds()).sum();
    (seconds > 0.0).then(|| tokens / seconds)
}

fn recovered(engine_level: &EngineLevel, marks: &[Mark]) -> Option<bool> {
    let last = marks.iter().filter(|mark| mark.behaviour >= Behaviour::Rejected).max_by_key(|mark| mark.until)?;
    if engine_level.requests().any(|(_, request)| is_whole(request) && request.last_token_ns > Some(last.until)) {
        return Some(true);
    }
    let is_down = matches!(
        engine_level.run.requests[last.position].outcome,
        crate::model::Outcome::ConnectError | crate::model::Outcome::Timeout
    );
    is_down.then_some(false)
}

fn events(engine_level: &EngineLevel, marks: &[Mark]) -> Vec<ExhaustionEvent> {
    let mut marks = marks.to_vec();
    marks.sort_by_key(|mark| (mark.behaviour, mark.from));
    let mut events: Vec<ExhaustionEvent> = Vec::new();
    for mark in marks {
        let request = &engine_level.run.requests[mark.position];
        if events.last().is_none_or(|last| last.behaviour != mark.behaviour || mark.from - last.time_ns > ONE_MOMENT) {
            let pass = engine_level.passes.iter().find(|(_, pass)| pass.repeat == request.repeat);
            events.push(ExhaustionEvent {
                behaviour: mark.behaviour,
                repeat: request.repeat,
                time_ns: mark.from,
                after_s: pass.map_or(0.0, |(_, pass)| (mark.from - pass.start_ns).as_secs()),
                requests: 0,
                request_ids: Vec::new(),
                basis: mark.basis,
            });
        }
        if let Some(event) = events.last_mut() {
            event.requests += 1;
            event.request_ids.extend((event.requests <= MAX_LISTED_EVENTS).then(|| request.request_id.to_string()));
        }
    }
    events.sort_by_key(|event| event.time_ns);
    events
}
