//! What each engine did when its KV cache ran out: to which requests, when, at what cost, and whether it recovered.

mod incidents;

use serde::Serialize;

pub use self::incidents::{Behaviour, Incident, is_cut, is_stall, stall};
use super::engine_level::EngineLevel;
use super::occupancy::{Occupancy, guaranteed_requests, own_tokens};
use super::path::Observed;
use super::stats::Basis;
use super::tokens::{StreamStats, TokenStats};
use crate::model::{KvPool, LevelRole, Metric, RequestRow, Run};
use crate::time::Nanos;

/// Incidents of one kind within this time are one event.
const MAX_EVENT_SPREAD: Nanos = Nanos::millis(100);

/// `summary.json` lists the first so many events of a level, and so many requests of each.
const MAX_LISTED_EVENTS: usize = 100;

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
    /// Whether it wrote a whole answer after its last refusal or failure. None if there was none, or no later request.
    pub recovered: Option<bool>,
    pub event_count: usize,
    pub events: Vec<ExhaustionEvent>,
    #[serde(skip)]
    pub incidents: Vec<Incident>,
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

pub fn find(run: &Run, token_stats: &TokenStats, observed: &Observed) -> Vec<Exhaustion> {
    let engine_levels = EngineLevel::all(run);
    let mut found: Vec<(&EngineLevel, Exhaustion)> = engine_levels
        .iter()
        .filter_map(|engine_level| Some((engine_level, exhaustion(engine_level, token_stats, observed)?)))
        .collect();
    let sweep = |engine_level: &EngineLevel| {
        engine_level.run.manifest.level(engine_level.level).map(|level| (level.experiment.clone(), level.case.clone()))
    };
    found.sort_by_key(|(_, exhaustion)| exhaustion.demand_tokens);
    let mut sweeps_that_ran_out = Vec::new();
    for (engine_level, exhaustion) in found.iter_mut().filter(|(_, exhaustion)| !exhaustion.behaviour.is_empty()) {
        let key = (engine_level.engine, sweep(engine_level));
        exhaustion.is_cliff = !sweeps_that_ran_out.contains(&key);
        sweeps_that_ran_out.push(key);
    }
    found.sort_by_key(|(engine_level, _)| {
        (engine_level.level, engine_level.run.manifest.engine_index(engine_level.engine))
    });
    found.into_iter().map(|(_, exhaustion)| exhaustion).collect()
}

fn exhaustion(engine_level: &EngineLevel, token_stats: &TokenStats, observed: &Observed) -> Option<Exhaustion> {
    let (pass_series, token_stats) = (&token_stats.passes, &token_stats.requests[..]);
    let (run, passes) = (engine_level.run, || engine_level.passes.iter().map(|(_, pass)| *pass));
    let is_overload_test = engine_level.role() == LevelRole::Overload;
    let capacity_tokens = passes().find_map(|pass| pass.kv_tokens);
    let depends_on_length = passes().any(|pass| guaranteed_requests(run, pass).is_some());
    let may_be_full = is_overload_test
        && (depends_on_length || capacity_tokens.is_none_or(|capacity| 2 * demand(engine_level) > capacity));
    let found: Vec<incidents::PassIncidents> =
        passes().map(|pass| incidents::find(run, pass, token_stats, observed, is_overload_test, may_be_full)).collect();
    let incidents: Vec<Incident> = found.iter().flat_map(|found| found.incidents.iter().copied()).collect();
    let preemptions = found.iter().filter_map(|found| found.preemptions).reduce(u64::saturating_add);
    let mut behaviour: Vec<Behaviour> = incidents.iter().map(|incident| incident.behaviour).collect();
    behaviour.extend((preemptions > Some(0)).then_some(Behaviour::Preempted));
    behaviour.sort();
    behaviour.dedup();
    if behaviour.is_empty() && !is_overload_test {
        return None;
    }
    let of = |behaviour: Behaviour| incidents.iter().filter(move |incident| incident.behaviour == behaviour);
    let seconds = |behaviour| of(behaviour).map(|incident| (incident.until - incident.from).as_secs());
    let affected = |behaviour: &Behaviour| {
        of(*behaviour).map(|incident| incident.position).collect::<std::collections::BTreeSet<_>>().len()
    };
    let lost = incidents
        .iter()
        .filter(|incident| incident.behaviour >= Behaviour::Cut)
        .map(|incident| lost_tokens(&run.requests[incident.position]));
    let held = engine_level
        .passes
        .iter()
        .flat_map(|(position, _)| &pass_series[*position].held_tokens)
        .fold(0.0, |most, held| held.max(most));
    let gauge =
        passes().flat_map(|pass| run.metrics.series(engine_level.engine, Metric::KvUsage, pass.start_ns..=pass.end_ns));
    let gauge = gauge.map(|point| point.value).reduce(f64::max);
    // Blocks that requests share count once in a gauge, and once for each of them here.
    let shares_nothing = engine_level.requests().all(|(_, request)| request.ideal_cached_tokens == 0);
    let derived = capacity_tokens.map(|capacity| (held / capacity as f64).min(1.0));
    let counts_as_gauge = shares_nothing && !depends_on_length;
    let derived = derived.filter(|derived| gauge.is_none_or(|gauge| counts_as_gauge && *derived > gauge + 0.05));
    let events = events(engine_level, &incidents);
    Some(Exhaustion {
        engine: engine_level.engine.to_string(),
        level: engine_level.level,
        is_cliff: false,
        kv_pool: passes().find_map(|pass| pass.kv_pool),
        capacity_tokens,
        demand_tokens: demand(engine_level),
        peak_held_tokens: held.round() as u64,
        peak_kv_usage: derived.or(gauge),
        has_kv_gauge: !run
            .metrics
            .series(engine_level.engine, Metric::KvUsage, Nanos(i64::MIN)..=Nanos(i64::MAX))
            .is_empty(),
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
        goodput_tokens_per_s: goodput(engine_level, token_stats),
        recovered: recovered(engine_level, &incidents),
        event_count: events.len(),
        events: events.into_iter().take(MAX_LISTED_EVENTS).collect(),
        incidents,
    })
}

fn is_whole(request: &RequestRow) -> bool {
    request.is_ok() && !incidents::is_cut(request)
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
        let peak = Occupancy::new(engine_level.run.requests_of(pass).1.iter().filter_map(wanted)).peak();
        let first_of_each_user =
            engine_level.run.requests_of(pass).1.iter().filter(|request| request.due_ns == pass.start_ns);
        peak.max(first_of_each_user.map(|request| own_tokens(engine_level.run, pass, request)).sum())
    };
    engine_level.passes.iter().map(peak).max().unwrap_or(0)
}

fn goodput(engine_level: &EngineLevel, token_stats: &[StreamStats]) -> Option<f64> {
    let whole = engine_level.requests().filter(|(_, request)| is_whole(request));
    let tokens = whole.fold(0.0, |sum, (position, _)| sum + token_stats[position].window_tokens);
    let seconds: f64 = engine_level.passes.iter().map(|(_, pass)| pass.window_seconds()).sum();
    (seconds > 0.0).then(|| tokens / seconds)
}

fn recovered(engine_level: &EngineLevel, incidents: &[Incident]) -> Option<bool> {
    let last = incidents
        .iter()
        .filter(|incident| incident.behaviour >= Behaviour::Rejected)
        .max_by_key(|incident| incident.until)?;
    if engine_level.requests().any(|(_, request)| is_whole(request) && request.last_token_ns > Some(last.until)) {
        return Some(true);
    }
    let is_down = matches!(
        engine_level.run.requests[last.position].outcome,
        crate::model::Outcome::ConnectError | crate::model::Outcome::Timeout
    );
    is_down.then_some(false)
}

fn events(engine_level: &EngineLevel, incidents: &[Incident]) -> Vec<ExhaustionEvent> {
    let mut incidents = incidents.to_vec();
    incidents.sort_by_key(|incident| (incident.behaviour, incident.from));
    let mut events: Vec<ExhaustionEvent> = Vec::new();
    for incident in incidents {
        let request = &engine_level.run.requests[incident.position];
        if events
            .last()
            .is_none_or(|last| last.behaviour != incident.behaviour || incident.from - last.time_ns > MAX_EVENT_SPREAD)
        {
            let pass = engine_level.passes.iter().find(|(_, pass)| pass.repeat == request.repeat);
            events.push(ExhaustionEvent {
                behaviour: incident.behaviour,
                repeat: request.repeat,
                time_ns: incident.from,
                after_s: pass.map_or(0.0, |(_, pass)| (incident.from - pass.start_ns).as_secs()),
                requests: 0,
                request_ids: Vec::new(),
                basis: incident.basis,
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
