//! A request's stages and stalls without probes: from the phases that its engine reports, and from when the
//! requests beside it got their first tokens.

use crate::findings::path::{Breakdown, ClientTimes, Interval, Partition, Prefill, RequestStage, Stall, stalls_in};
use crate::model::RequestRow;
use crate::time::Nanos;

/// Whether the engine said when the request's prefill began.
pub fn has_reported_phases(request: &RequestRow) -> bool {
    request.admitted_ns.or(request.server_prefill_ns).is_some()
}

pub fn stages_and_stalls(request: &RequestRow, peers: &[RequestRow], times: ClientTimes) -> (Breakdown, Vec<Stall>) {
    let between = |start, end| Interval { start, end };
    let first_token = request.first_token_ns.unwrap_or(times.end);
    let mut shares = Partition::of(between(times.sent, times.end));
    shares.claim(request.last_token_ns.map(|last| (between(first_token, last), RequestStage::Decode)));
    if has_reported_phases(request) {
        // The engine gives lengths and no times, so its phases are laid end to end, back from the first token.
        let began = request.server_prefill_ns.map_or(request.began_computing(), |prefill| first_token - prefill);
        shares.claim([(between(began, first_token), RequestStage::Prefill)]);
        shares.claim(request.server_queue_ns.map(|queue| (between(began - queue, began), RequestStage::Queue)));
        if request.server_queue_ns.is_none() {
            shares.claim([(between(times.sent, began), RequestStage::BeforePrefill)]);
        }
    } else {
        shares.claim([(between(times.sent, first_token), RequestStage::BeforeFirstToken)]);
    }
    let timeline = shares.finish(RequestStage::Unaccounted);
    let stalls = stalls_in(&timeline, times, |gap| prefills_during(request, peers, gap));
    (Breakdown::of(&timeline), stalls)
}

/// Of a prefill without a reported start only the end is known, so it counts in the gap in which it ended.
fn prefills_during(request: &RequestRow, peers: &[RequestRow], gap: Interval) -> (Vec<Prefill>, Nanos) {
    // The step that ends a gap gives its tokens out one request after another.
    let slack = gap.length().times(0.1);
    let during = |peer: &RequestRow| {
        let end = peer.first_token_ns.filter(|_| peer.request_id != request.request_id)?;
        let start = match peer.admitted_ns.or(peer.server_prefill_ns) {
            Some(_) => peer.began_computing(),
            None => peer.sent_ns.filter(|_| end <= gap.end + slack)?,
        };
        Interval { start, end }.overlap(gap).filter(|time| time.length() > slack)
    };
    let found: Vec<(Interval, &RequestRow)> = peers.iter().filter_map(|peer| Some((during(peer)?, peer))).collect();
    let mut shares = Partition::of(gap);
    shares.claim(found.iter().copied());
    let prefills = found.iter().map(|(time, peer)| Prefill {
        request_id: peer.request_id.to_string(),
        tokens: peer.prompt_tokens().saturating_sub(peer.cached_tokens.unwrap_or(0)).into(),
        time_ns: time.length(),
    });
    (prefills.collect(), shares.free.iter().fold(gap.length(), |covered, free| covered - free.length()))
}
