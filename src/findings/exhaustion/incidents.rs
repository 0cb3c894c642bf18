//! Which requests of a pass a full KV cache affected, and how that is known.

use std::cmp::Reverse;

use serde::Serialize;

use crate::findings::gauges;
use crate::findings::occupancy::{Occupancy, guaranteed_requests, own_tokens};
use crate::findings::path::Observed;
use crate::findings::stats::Basis;
use crate::findings::tokens::StreamStats;
use crate::model::{ErrorKind, KvPool, Metric, Outcome, PassRow, RequestRow, Run};
use crate::time::Nanos;

/// A pause this many times an answer's other gaps is a stall, if it is this long too.
const STALL_FACTOR: f64 = 5.0;
const MIN_STALL: Nanos = Nanos::millis(100);

/// What an engine does to a request that it has no room for, from the mildest to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Behaviour {
    Queued,
    Preempted,
    Cut,
    Rejected,
    Failed,
}

/// One request that a full KV cache affected.
#[derive(Clone, Copy, Debug)]
pub struct Incident {
    /// Among the run's requests.
    pub position: usize,
    pub behaviour: Behaviour,
    /// The wait or the stall. For the others, both are the request's end.
    pub from: Nanos,
    pub until: Nanos,
    pub basis: Basis,
}

pub struct PassIncidents {
    pub incidents: Vec<Incident>,
    pub preemptions: Option<u64>,
    pub unexplained_stalls: usize,
}

/// In a level that is meant to overload the engine, a failure without a known cause counts as lack of room if the
/// cache `may_be_full`.
pub fn find(
    run: &Run,
    pass: &PassRow,
    token_stats: &[StreamStats],
    observed: &Observed,
    is_overload_test: bool,
    may_be_full: bool,
) -> PassIncidents {
    let (first, requests) = run.requests_of(pass);
    let positioned = || (first..).zip(requests);
    let ended =
        positioned().filter(|(_, request)| !exceeds_only_context(pass, request)).filter_map(|(position, request)| {
            let (behaviour, end) = (ending(run, request, is_overload_test && may_be_full)?, request.last_seen());
            Some(Incident { position, behaviour, from: end, until: end, basis: Basis::Measured })
        });
    let mut incidents: Vec<Incident> = ended.chain(queued(run, pass, observed, is_overload_test)).collect();
    let mut stalls: Vec<Incident> =
        positioned().filter_map(|(position, request)| stall(position, request, &token_stats[position])).collect();
    if positioned().all(|(position, request)| observed.contains_key(&position) || request.first_token_ns.is_none())
        && positioned().any(|(position, _)| observed.contains_key(&position))
    {
        let times = |position: usize| observed.get(&position).map_or(0, |facts| facts.preemptions as u64);
        incidents.extend(
            positioned()
                .filter(|(position, _)| times(*position) > 0)
                .map(|(position, request)| preempted(position, request, &token_stats[position])),
        );
        let unexplained_stalls = stalls.iter().filter(|stall| times(stall.position) == 0).count();
        return PassIncidents {
            incidents,
            preemptions: Some(positioned().map(|(position, _)| times(position)).sum()),
            unexplained_stalls,
        };
    }
    stalls.sort_by_key(|stall| Reverse(stall.until - stall.from));
    // A neighbour's prefill stalls a stream just as a preemption does, so a stall counts as one only if the engine counted one.
    let preemptions = gauges::increase(run, pass, Metric::Preemptions).map(|count| count.round() as u64);
    let explained = stalls.len().min(preemptions.unwrap_or(0).try_into().unwrap_or(usize::MAX));
    incidents.extend(&stalls[..explained]);
    PassIncidents { incidents, preemptions, unexplained_stalls: stalls.len() - explained }
}

/// A shared pool had room for it, so a larger cache would not have helped.
fn exceeds_only_context(pass: &PassRow, request: &RequestRow) -> bool {
    let tokens = request.prompt_tokens().saturating_add(request.planned_output_tokens);
    pass.kv_pool == Some(KvPool::Unified)
        && pass.context_tokens.is_some_and(|context| tokens > context)
        && pass.kv_tokens.is_some_and(|room| u64::from(tokens) <= room)
}

pub fn is_cut(request: &RequestRow) -> bool {
    request.is_short() && request.finish_reason.as_deref() == Some("length")
}

fn ending(run: &Run, request: &RequestRow, is_room_suspected: bool) -> Option<Behaviour> {
    if !request.outcome.is_failure() {
        return is_cut(request).then_some(Behaviour::Cut);
    }
    let guide = &run.manifest.engine(&request.engine)?.guide;
    let kind = request.error.as_deref().and_then(|error| guide.explain(error)).map(|known| known.kind);
    let is_refusal = request.outcome == Outcome::HttpError && matches!(request.http_status, Some(400..500 | 503));
    let is_for_room = match kind {
        Some(ErrorKind::KvExhausted | ErrorKind::TooLong) => true,
        Some(ErrorKind::InvalidUtf8) => false,
        _ => is_room_suspected,
    };
    is_for_room.then_some(if is_refusal { Behaviour::Rejected } else { Behaviour::Failed })
}

/// A request that began only after another had ended, and that would not have fitted before.
fn queued<'a>(
    run: &'a Run,
    pass: &'a PassRow,
    observed: &'a Observed,
    is_overload_test: bool,
) -> impl Iterator<Item = Incident> + 'a {
    let (first, requests) = run.requests_of(pass);
    let served = || requests.iter().filter(|request| request.first_token_ns.is_some());
    let ledger = |amount: &dyn Fn(&RequestRow) -> u64| {
        Occupancy::new(served().map(|request| (request.began_computing(), last_step(request), amount(request))))
    };
    let (tokens, running) = (ledger(&|request| own_tokens(run, pass, request)), ledger(&|_| 1));
    // Where the pool is split, a slot is a share of the cache. Elsewhere a wait for a slot is no wait for room.
    let slots = pass.slots.filter(|_| is_overload_test && pass.kv_pool != Some(KvPool::Unified));
    let guaranteed = guaranteed_requests(run, pass);
    (first..).zip(requests).filter_map(move |(position, request)| {
        let (sent, began) = (request.sent_ns?, request.first_token_ns.map(|_| request.began_computing())?);
        let freed = running.next_return(sent).filter(|freed| *freed < began)?;
        if let Some(facts) = observed.get(&position) {
            let lacked_room = facts.kv_failures > facts.preemptions;
            let incident =
                Incident { position, behaviour: Behaviour::Queued, from: sent, until: began, basis: Basis::Measured };
            return (lacked_room || (facts.deferrals > 0 && slots.is_some())).then_some(incident);
        }
        let lacked_room = match guaranteed {
            // Tokens do not say how full this cache is, so its gauges must have shown a queue, and too little room.
            Some(requests) => {
                let exceeds = |metric, limit: f64| {
                    run.metrics.series(&pass.engine, metric, sent..=freed).iter().any(|point| point.value > limit)
                };
                exceeds(Metric::Waiting, 0.0) && exceeds(Metric::KvUsage, 1.0 - 1.0 / requests as f64)
            }
            None => pass.kv_tokens.is_some_and(|room| tokens.at(freed) + own_tokens(run, pass, request) > room),
        };
        let lacked_slot = slots.is_some_and(|slots| running.at(freed) >= slots.into());
        let incident =
            Incident { position, behaviour: Behaviour::Queued, from: sent, until: began, basis: Basis::Derived };
        (lacked_room || lacked_slot).then_some(incident)
    })
}

/// The engine frees a request's cache in its last step, before the client has seen the end of it.
fn last_step(request: &RequestRow) -> Nanos {
    request.last_token_ns.unwrap_or(request.last_seen()) - request.tpot().unwrap_or_default().times(0.5)
}

/// A request that was preempted during its prefill has no gap between tokens.
fn preempted(position: usize, request: &RequestRow, stream: &StreamStats) -> Incident {
    let (from, gap) =
        Some(stream.longest_gap).filter(|(_, gap)| *gap > Nanos::ZERO).unwrap_or((request.start(), Nanos::ZERO));
    Incident { position, behaviour: Behaviour::Preempted, from, until: from + gap, basis: Basis::Measured }
}

pub fn stall(position: usize, request: &RequestRow, stream: &StreamStats) -> Option<Incident> {
    let (from, gap) = stream.longest_gap;
    let incident =
        Incident { position, behaviour: Behaviour::Preempted, from, until: from + gap, basis: Basis::Estimated };
    is_stall(request, gap).then_some(incident)
}

/// `gap` lies between two of the request's tokens.
pub fn is_stall(request: &RequestRow, gap: Nanos) -> bool {
    let usual = || {
        let others = request.output_tokens?.checked_sub(2).filter(|others| *others > 0)?;
        Some((request.last_token_ns? - request.first_token_ns? - gap).times(f64::from(others).recip()))
    };
    usual().is_some_and(|usual| gap > usual.times(STALL_FACTOR).max(MIN_STALL))
}
