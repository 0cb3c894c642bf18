//! Which requests of a pass suffered from a full KV cache, and the evidence that it takes to say so.

use std::cmp::Reverse;

use super::Behaviour;
use crate::findings::flow::RequestFlow;
use crate::findings::footprint::{Ledger, own_tokens};
use crate::findings::gauges;
use crate::findings::path::Facts;
use crate::findings::stats::Basis;
use crate::model::{ErrorKind, KvPool, Metric, Outcome, PassRow, RequestRow, Run};
use crate::time::Nanos;

/// A pause this many times an answer's other gaps is a stall, if it is this long too.
const STALL_FACTOR: f64 = 5.0;
const MIN_STALL: Nanos = Nanos::millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Mark {
    /// Among the run's requests.
    pub position: usize,
    pub behaviour: Behaviour,
    /// The wait or the stall. For the others, both are the request's end.
    pub from: Nanos,
    pub until: Nanos,
    pub basis: Basis,
}

pub struct Found {
    pub marks: Vec<Mark>,
    pub preemptions: Option<u64>,
    pub unexplained_stalls: usize,
}

/// `is_meant` says that the level set out to overload the engine, so that any failure is put down to that.
pub fn find(run: &Run, pass: &PassRow, flows: &[RequestFlow], observed: &[Option<Facts>], is_meant: bool) -> Found {
    let (first, requests) = run.requests_of(pass);
    let placed = || (first..).zip(requests);
    let ended = placed().filter_map(|(position, request)| {
        let (behaviour, end) = (ending(run, request, is_meant)?, request.last_seen());
        Some(Mark { position, behaviour, from: end, until: end, basis: Basis::Measured })
    });
    let mut marks: Vec<Mark> = ended.chain(queued(run, pass, observed, is_meant)).collect();
    let mut stalls: Vec<Mark> =
        placed().filter_map(|(position, request)| stall(position, request, &flows[position])).collect();
    if placed().all(|(position, request)| observed[position].is_some() || request.first_token_ns.is_none())
        && placed().any(|(position, _)| observed[position].is_some())
    {
        let times = |position: usize| observed[position].as_ref().map_or(0, |facts| facts.preemptions as u64);
        marks.extend(
            placed()
                .filter(|(position, _)| times(*position) > 0)
                .map(|(position, request)| preempted(position, request, &flows[position])),
        );
        let unexplained_stalls = stalls.iter().filter(|stall| times(stall.position) == 0).count();
        return Found {
            marks,
            preemptions: Some(placed().map(|(position, _)| times(position)).sum()),
            unexplained_stalls,
        };
    }
    stalls.sort_by_key(|stall| Reverse(stall.until - stall.from));
    // A neighbour's prefill stalls a stream just as a preemption does, so only the engine's word makes it one.
    let preemptions = gauges::increase(run, pass, Metric::Preemptions).map(|count| count.round() as u64);
    let explained = stalls.len().min(preemptions.unwrap_or(0).try_into().unwrap_or(usize::MAX));
    marks.extend(&stalls[..explained]);
    Found { marks, preemptions, unexplained_stalls: stalls.len() - explained }
}

pub fn is_cut(request: &RequestRow) -> bool {
    request.is_short() && request.finish_reason.as_deref() == Some("length")
}

fn ending(run: &Run, request: &RequestRow, is_meant: bool) -> Option<Behaviour> {
    if !request.outcome.is_failure() {
        return is_cut(request).then_some(Behaviour::Cut);
    }
    let guide = &run.manifest.engine(&request.engine)?.guide;
    let kind = request.error.as_deref().and_then(|error| guide.explain(error)).map(|known| known.kind);
    let is_refusal = request.outcome == Outcome::HttpError && matches!(request.http_status, Some(400..500 | 503));
    let is_for_room = match kind {
        Some(ErrorKind::KvExhausted | ErrorKind::TooLong) => true,
        Some(ErrorKind::InvalidUtf8) => false,
        _ => is_meant,
    };
    is_for_room.then_some(if is_refusal { Behaviour::Rejected } else { Behaviour::Failed })
}

/// A request that began only after another had ended, and that would not have fitted before.
fn queued<'a>(
    run: &'a Run,
    pass: &'a PassRow,
    observed: &'a [Option<Facts>],
    is_meant: bool,
) -> impl Iterator<Item = Mark> + 'a {
    let (first, requests) = run.requests_of(pass);
    let served = || requests.iter().filter(|request| request.first_token_ns.is_some());
    let ledger = |amount: &dyn Fn(&RequestRow) -> u64| {
        Ledger::new(served().map(|request| (request.began_computing(), last_step(request), amount(request))))
    };
    let (tokens, running) = (ledger(&|request| own_tokens(run, pass, request)), ledger(&|_| 1));
    // Where the pool is split, a slot is a share of the cache. Elsewhere a wait for a slot is no wait for room.
    let slots = pass.slots.filter(|_| is_meant && pass.kv_pool != Some(KvPool::Unified));
    (first..).zip(requests).filter_map(move |(position, request)| {
        let (sent, began) = (request.sent_ns?, request.first_token_ns.map(|_| request.began_computing())?);
        let freed = running.next_return(sent).filter(|freed| *freed < began)?;
        if let Some(facts) = &observed[position] {
            let lacked_room = facts.kv_failures > facts.preemptions;
            let mark =
                Mark { position, behaviour: Behaviour::Queued, from: sent, until: began, basis: Basis::Measured };
            return (lacked_room || (facts.deferrals > 0 && slots.is_some())).then_some(mark);
        }
        let lacked_room = pass.kv_tokens.is_some_and(|room| tokens.at(freed) + own_tokens(run, pass, request) > room);
        let lacked_slot = slots.is_some_and(|slots| running.at(freed) >= slots.into());
        let mark = Mark { position, behaviour: Behaviour::Queued, from: sent, until: began, basis: Basis::Derived };
        (lacked_room || lacked_slot).then_some(mark)
    })
}

/// The engine lets go of a request in its last step, before the client has seen the end of it.
fn last_step(request: &RequestRow) -> Nanos {
    request.last_token_ns.unwrap_or(request.last_seen()) - request.tpot().unwrap_or_default().times(0.5)
}

/// One that was set aside in its prefill has no gap to show for it.
fn preempted(position: usize, request: &RequestRow, flow: &RequestFlow) -> Mark {
    let (from, gap) =
        Some(flow.longest_gap).filter(|(_, gap)| *gap > Nanos::ZERO).unwrap_or((request.start(), Nanos::ZERO));
    Mark { position, behaviour: Behaviour::Preempted, from, until: from + gap, basis: Basis::Measured }
}

pub fn stall(position: usize, request: &RequestRow, flow: &RequestFlow) -> Option<Mark> {
    let (from, gap) = flow.longest_gap;
    let others = request.output_tokens?.checked_sub(2).filter(|others| *others > 0)?;
    let usual = (request.last_token_ns? - request.first_token_ns? - gap).times(f64::from(others).recip());
    let mark = Mark { position, behaviour: Behaviour::Preempted, from, until: from + gap, basis: Basis::Estimated };
    (gap > usual.times(STALL_FACTOR).max(MIN_STALL)).then_some(mark)
}
