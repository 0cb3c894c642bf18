//! When each request's prefill began, without probes: as its engine reports it, or else as the other requests allow.

use crate::model::RequestRow;
use crate::time::Nanos;

/// First tokens that are closer than this share of a TPOT came from one step.
const SAME_STEP: f64 = 0.5;

pub fn is_reported(request: &RequestRow) -> bool {
    request.admitted_ns.or(request.server_prefill_ns).is_some()
}

/// For each of one pass's requests. It means nothing for a request without a first token.
pub fn of(requests: &[RequestRow]) -> Vec<Nanos> {
    let mut starts: Vec<Nanos> = requests.iter().map(reported_or_sent).collect();
    if requests.iter().any(|request| request.first_token_ns.is_some() && !is_reported(request)) {
        estimate(requests, &mut starts);
    }
    starts
}

fn reported_or_sent(request: &RequestRow) -> Nanos {
    let sent = request.sent_ns.unwrap_or(request.due_ns);
    let Some(first_token) = request.first_token_ns.filter(|_| is_reported(request)) else { return sent };
    let start = request.server_prefill_ns.map_or(request.began_computing(), |prefill| first_token - prefill);
    start.min(first_token).max(sent)
}

/// A prefill begins once the request has been sent, and the prefill and the request before it have ended. It takes at
/// least as long as the quickest TTFT, and as the quickest for each token, which covers engines that prefill in parallel.
fn estimate(requests: &[RequestRow], starts: &mut [Nanos]) {
    let mut answered: Vec<(Nanos, usize)> =
        requests.iter().enumerate().filter_map(|(at, request)| Some((request.first_token_ns?, at))).collect();
    answered.sort_unstable();
    let mut ends: Vec<Nanos> = answered.iter().map(|(_, at)| requests[*at].last_seen()).collect();
    ends.sort_unstable();
    let ttft = |(first, at): &(Nanos, usize)| (*first - requests[*at].sent_ns.unwrap_or(*first)).as_secs();
    let quickest_s = answered.iter().map(ttft).fold(f64::INFINITY, f64::min);
    let per_token = answered.iter().map(|answer| ttft(answer) / requests[answer.1].computed_tokens());
    let quickest_s_per_token = per_token.fold(f64::INFINITY, f64::min);
    for (rank, (first_token, at)) in answered.iter().copied().enumerate() {
        let request = &requests[at];
        if is_reported(request) {
            continue;
        }
        let same_step = request.tpot().unwrap_or_default().times(SAME_STEP);
        let earlier = answered[..rank].partition_point(|(first, _)| *first < first_token - same_step);
        let previous_prefill_end = earlier.checked_sub(1).map(|previous| answered[previous].0);
        let latest = first_token - Nanos::from_secs(quickest_s.max(quickest_s_per_token * request.computed_tokens()));
        let room_freed = ends
            .partition_point(|end| *end <= latest + (first_token - latest).times(0.5))
            .checked_sub(1)
            .map(|freed| ends[freed]);
        let allowed = room_freed.max(previous_prefill_end).unwrap_or(starts[at]);
        starts[at] = allowed.min(latest).max(starts[at]);
    }
}
