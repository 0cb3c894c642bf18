//! A request's longest waits for a token, and what the engine did meanwhile.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use super::ClientTimes;
use super::index::{IndexedRequest, interval_of};
use super::intervals::Interval;
use super::stages::{RequestStage, Timeline, totals};
use crate::findings::stats::median_by;
use crate::time::Nanos;

const MAX_STALLS: usize = 3;
const MAX_PREFILLS: usize = 5;
/// A wait is a stall when it is this many times the usual gap between the request's events.
pub const STALL_FACTOR: f64 = 3.0;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Stall {
    /// How many events with output had come before it: 0 is the wait for the first token.
    pub after_events: usize,
    /// From the request being sent.
    pub at_ns: Nanos,
    pub length_ns: Nanos,
    /// What the time went to, the largest first.
    pub stages: Vec<(RequestStage, Nanos)>,
    /// Other requests that were prefilled meanwhile, the largest first.
    pub prefills: Vec<Prefill>,
    /// How many there were in all.
    pub prefilled_requests: usize,
    /// How much of the stall held any of those.
    pub others_prefill_ns: Nanos,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Prefill {
    pub request_id: String,
    /// Computed in the batches that ran during the stall.
    pub tokens: u64,
    /// How much of the stall those batches took. Requests in one batch each have all of its time.
    pub time_ns: Nanos,
}

/// `prefills` finds other requests' prefills in a stretch of time, and how much of it they cover.
pub fn stalls_in(
    timeline: &Timeline,
    times: ClientTimes,
    prefills: impl Fn(Interval) -> (Vec<Prefill>, Nanos),
) -> Vec<Stall> {
    let starts = std::iter::once(&times.sent).chain(times.tokens);
    let ends = times.tokens.iter().chain([&times.end]);
    let mut gaps: Vec<_> = starts.zip(ends).map(|(&start, &end)| Interval { start, end }).enumerate().collect();
    gaps.sort_by_key(|(_, gap)| Reverse(gap.length()));
    let between_events = gaps.iter().filter(|(events, _)| (1..times.tokens.len()).contains(events));
    let usual = median_by(between_events.map(|(_, gap)| gap.length()), Nanos::cmp).unwrap_or_default();
    let stalls = gaps.iter().take(MAX_STALLS).filter(|(_, gap)| gap.length() > usual.times(STALL_FACTOR));
    let explain = |&(after_events, gap): &(usize, Interval)| {
        let mut stages = Vec::from_iter(totals(timeline.iter().copied(), gap));
        stages.sort_by_key(|(_, time)| Reverse(*time));
        let (mut prefills, others_prefill_ns) = prefills(gap);
        prefills.sort_by_key(|prefill| Reverse((prefill.time_ns, prefill.tokens)));
        let prefilled_requests = prefills.len();
        prefills.truncate(MAX_PREFILLS);
        Stall {
            after_events,
            at_ns: gap.start - times.sent,
            length_ns: gap.length(),
            stages,
            prefills,
            prefilled_requests,
            others_prefill_ns,
        }
    };
    stalls.map(explain).collect()
}

/// The stalls that a request had apart from sampling, which would otherwise show as some.
pub(super) fn plain_stalls(request: &IndexedRequest, timeline: &Timeline, times: ClientTimes) -> Vec<Stall> {
    let plain = |time: Nanos| request.index.steps.clock.time(time);
    let plain_interval = |part: Interval| Interval { start: plain(part.start), end: plain(part.end) };
    let plain_timeline = timeline.iter().map(|(part, stage)| (plain_interval(*part), *stage)).collect();
    let tokens: Vec<Nanos> = times.tokens.iter().copied().map(plain).collect();
    let plain_times = ClientTimes { sent: plain(times.sent), tokens: &tokens, end: plain(times.end) };
    let as_measured = |time: Nanos| match tokens.binary_search(&time) {
        Ok(event) => times.tokens[event],
        Err(_) if time == plain_times.sent => times.sent,
        Err(_) => times.end,
    };
    stalls_in(&plain_timeline, plain_times, |gap| {
        prefills_during(request, Interval { start: as_measured(gap.start), end: as_measured(gap.end) })
    })
}

fn prefills_during(request: &IndexedRequest, gap: Interval) -> (Vec<Prefill>, Nanos) {
    let index = request.index;
    let begun = index.prefills.partition_point(|at| index.spans[*at].start_ns < gap.end);
    let mut others: BTreeMap<&str, (u64, Nanos)> = BTreeMap::new();
    let mut counted = HashSet::new();
    // Several workers may run one batch at once, and its time counts once.
    let (mut left, mut covered) = (gap, Nanos::ZERO);
    for &at in index.prefills[..begun].iter().rev().take_while(|at| index.spans[**at].end_ns > gap.start) {
        let (Some(batch), Some(time)) = (index.links[at].batch, interval_of(&index.spans[at]).overlap(left)) else {
            continue;
        };
        left.end = time.start;
        let is_new = counted.insert(batch);
        let shares = index.spans[batch].request_ids.iter().zip(&index.spans[batch].prefill_tokens);
        let mut shares = shares.filter(|(id, tokens)| **tokens > 0 && *id != request.id).peekable();
        let length = index.steps.clock.length(time);
        covered = covered + shares.peek().map_or(Nanos::ZERO, |_| length);
        for (id, &tokens) in shares {
            let (all_tokens, all_time) = others.entry(id).or_default();
            *all_tokens += if is_new { u64::from(tokens) } else { 0 };
            *all_time = *all_time + length;
        }
    }
    let prefills =
        others.into_iter().map(|(id, (tokens, time_ns))| Prefill { request_id: id.to_owned(), tokens, time_ns });
    (prefills.collect(), covered)
}
