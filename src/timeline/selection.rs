//! Which requests a timeline shows, and in how much detail.

use crate::model::{RequestRow, Run};
use crate::text::count;
use crate::time::Nanos;

/// Perfetto takes about a minute to open half a million slices.
const MAX_TOKEN_SLICES: usize = 150_000;
const MAX_REQUESTS: usize = 20_000;
/// A token takes up to 25 calls.
const MAX_PROBED_TOKENS: usize = 6_000;
const MAX_NEIGHBOURS: usize = 64;

/// What a timeline shows, by positions in the run's requests.
pub struct Selection {
    pub requests: Vec<usize>,
    /// Those that show each token.
    pub detailed: Vec<usize>,
    /// Those that show their calls inside the engine.
    pub probed: Vec<usize>,
    pub span: (Nanos, Nanos),
    /// What was left out.
    pub note: Option<String>,
}

impl Selection {
    /// Everything if it fits; otherwise failures first, and then each level's first requests.
    pub fn within_budget(run: &Run) -> Selection {
        let mut order: Vec<(bool, bool, u32, u32)> = Vec::new();
        for pass in &run.passes {
            let (first, requests) = run.requests_of(pass);
            let warmups = requests.iter().take_while(|request| request.due_ns < pass.window_start_ns).count();
            let rank = |(position, request): (usize, &RequestRow)| {
                let from_window_start = position.abs_diff(warmups) as u32;
                (!request.outcome.is_failure(), !request.is_measured(), from_window_start, (first + position) as u32)
            };
            order.extend(requests.iter().enumerate().map(rank));
        }
        order.sort_unstable();
        // A flood of failures must leave room for the requests that went well.
        let failures = order.partition_point(|(is_fine, ..)| !is_fine);
        let first_failures = failures.min(MAX_REQUESTS / 4);
        order[first_failures..].rotate_left(failures - first_failures);
        let order: Vec<usize> = order.into_iter().map(|(.., position)| position as usize).collect();
        // A trace lasts a second or so, and would be lost among the gauges of an engine's start.
        let first = run.passes.iter().map(|pass| pass.start_ns).min().filter(|_| run.is_trace());
        let whole_run = (first.map_or(Nanos(i64::MIN), |first| first - Nanos::millis(100)), Nanos::NEVER);
        Selection::first_of(run, &order, MAX_REQUESTS, whole_run, "failures first, then each level's first requests")
    }

    /// The time of the request at `position`, with the requests that were in its engine meanwhile.
    pub fn around(run: &Run, position: usize) -> Selection {
        let request = &run.requests[position];
        let (start, end) = (request.start(), request.last_seen());
        let shared = |peer: &RequestRow| peer.last_seen().min(end) - peer.start().max(start);
        let mut peers: Vec<&RequestRow> = run.peers_of(request).iter().collect();
        peers.retain(|peer| peer.request_id != request.request_id && shared(peer) > Nanos::ZERO);
        // A prefill holds others up the most.
        let prefills = |peer: &RequestRow| peer.first_token_ns.is_some_and(|first| (start..=end).contains(&first));
        peers.sort_by_key(|peer| std::cmp::Reverse((prefills(peer), shared(peer))));
        let peers = peers.into_iter().filter_map(|peer| run.position_of(&peer.request_id));
        let order: Vec<usize> = std::iter::once(position).chain(peers).collect();
        let mut selection =
            Selection::first_of(run, &order, 1 + MAX_NEIGHBOURS, (start, end), "its closest neighbours");
        let left_out = selection.note.map_or(String::new(), |note| format!("; {note}"));
        selection.note = Some(format!("request {} and its neighbours{left_out}", request.request_id));
        selection
    }

    /// The first `most` of `order`, in as much detail as there is room for.
    fn first_of(run: &Run, order: &[usize], most: usize, span: (Nanos, Nanos), rule: &str) -> Selection {
        let requests = &order[..order.len().min(most)];
        let within = |mut room: usize| {
            let fits = |position: &&usize| {
                let had_room = room > 0;
                room = room.saturating_sub(run.requests[**position].output_tokens.unwrap_or(0).max(1) as usize);
                had_room
            };
            &requests[..requests.iter().take_while(fits).count()]
        };
        let has_probes = run.manifest.engines.iter().any(|engine| engine.probes.is_some());
        let (detailed, probed) = (within(MAX_TOKEN_SLICES), within(MAX_PROBED_TOKENS));
        let note = (if has_probes { probed } else { detailed }.len() < order.len()).then(|| {
            let (shown, all, each) = (count(requests.len()), count(order.len()), count(detailed.len()));
            let calls = if has_probes { format!(" and {} call by call", count(probed.len())) } else { String::new() };
            format!("{shown} of {all} requests, {each} of them token by token{calls}: {rule}")
        });
        let [requests, detailed, probed] = [requests, detailed, probed].map(|positions| {
            let mut positions = positions.to_vec();
            positions.sort_unstable();
            positions
        });
        Selection { requests, detailed, probed, span, note }
    }
}
