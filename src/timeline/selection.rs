//! Which requests a timeline shows, and in how much detail.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::lanes::time_of;
use crate::findings::Findings;
use crate::findings::path::Interval;
use crate::model::{RequestRow, Run};
use crate::text::count;
use crate::time::Nanos;

/// Perfetto takes about a minute to open half a million slices.
const MAX_TOKEN_SLICES: usize = 150_000;
const MAX_REQUESTS: usize = 20_000;
/// A token takes up to 25 calls.
const MAX_PROBED_TOKENS: usize = 6_000;
const MAX_NEIGHBOURS: usize = 64;

/// The share of a request's time that is shown before it and after it.
const MARGIN: f64 = 0.02;

/// What a timeline shows. Each list holds positions in the run's requests, in ascending order.
pub struct Selection {
    /// The request that the timeline is about, unless it is about the run.
    pub focus: Option<usize>,
    pub requests: Vec<usize>,
    /// Those that show each token.
    pub detailed: Vec<usize>,
    /// Those that show their calls inside the engine.
    pub probed: Vec<usize>,
    pub window: Interval,
    /// What was left out.
    pub note: Option<String>,
}

/// The time that the timeline of one request shows.
pub fn window_around(request: &RequestRow) -> Interval {
    let time = time_of(request);
    let margin = time.length().times(MARGIN);
    Interval { start: time.start - margin, end: time.end + margin }
}

impl Selection {
    /// Everything if it fits. Otherwise all of `named`, then those that failed or found the KV cache full, and then
    /// each level's first requests.
    pub fn within_budget(findings: &Findings, named: &[usize]) -> Selection {
        let run = &findings.run;
        let mut taken = HashSet::new();
        let mut order = named.to_vec();
        order.retain(|position| taken.insert(*position));
        let most = MAX_REQUESTS.max(order.len());
        order.extend(ranked(findings).filter(|position| !taken.contains(position)));
        // A trace lasts a second or so, and would be lost among the gauges of an engine's start.
        let first = run.passes.iter().map(|pass| pass.start_ns).min().filter(|_| run.is_trace());
        let start = first.map_or(Nanos(i64::MIN), |first| first - Nanos::millis(100));
        let was_probed = |position: usize| findings.probes.seen.binary_search(&position).is_ok();
        let rule = "those that the report names, then failures, then each level's first requests";
        Selection::first_of(run, &order, most, Interval { start, end: Nanos::NEVER }, was_probed, rule)
    }

    /// The time of the request at `position`, with the requests that were in its engine meanwhile.
    pub fn around(run: &Run, position: usize) -> Selection {
        let request = &run.requests[position];
        let time = time_of(request);
        let shared = |peer: &RequestRow| time_of(peer).overlap(time).map(Interval::length);
        let mut peers: Vec<&RequestRow> = run.peers_of(request).iter().collect();
        peers.retain(|peer| peer.request_id != request.request_id && shared(peer).is_some());
        // A prefill holds others up the most.
        let prefills =
            |peer: &RequestRow| peer.first_token_ns.is_some_and(|first| (time.start..=time.end).contains(&first));
        peers.sort_by_key(|peer| Reverse((prefills(peer), shared(peer))));
        let peers = peers.into_iter().filter_map(|peer| run.position_of(&peer.request_id));
        let order: Vec<usize> = std::iter::once(position).chain(peers).collect();
        let has_probes = run.manifest.engine(&request.engine).is_some_and(|engine| engine.probes.is_some());
        let (most, window) = (1 + MAX_NEIGHBOURS, window_around(request));
        let selection = Selection::first_of(run, &order, most, window, |_| has_probes, "its closest neighbours");
        let left_out = selection.note.map_or(String::new(), |note| format!("; {note}"));
        let note = Some(format!("request {} and its neighbours{left_out}", request.request_id));
        Selection { focus: Some(position), note, ..selection }
    }

    /// The first `most` of `order`, in as much detail as there is room for.
    fn first_of(
        run: &Run,
        order: &[usize],
        most: usize,
        window: Interval,
        was_probed: impl Fn(usize) -> bool,
        rule: &str,
    ) -> Selection {
        let mut requests = order[..order.len().min(most)].to_vec();
        let mut detailed = fitting(run, requests.iter().copied(), window, MAX_TOKEN_SLICES);
        let candidates = detailed.iter().copied().filter(|position| was_probed(*position));
        let mut probed = fitting(run, candidates, window, MAX_PROBED_TOKENS);

        let lacks_calls = probed.len() < order.iter().filter(|position| was_probed(**position)).count();
        let note = (lacks_calls || detailed.len() < order.len()).then(|| {
            let (shown, all, each) = (count(requests.len()), count(order.len()), count(detailed.len()));
            let calls = if lacks_calls { format!(" and {} call by call", count(probed.len())) } else { String::new() };
            format!("{shown} of {all} requests, {each} of them token by token{calls}: {rule}")
        });
        for positions in [&mut requests, &mut detailed, &mut probed] {
            positions.sort_unstable();
        }
        Selection { focus: None, requests, detailed, probed, window, note }
    }
}

/// All requests: first those that failed or found the KV cache full, and then from the start of each level's window.
fn ranked(findings: &Findings) -> impl Iterator<Item = usize> {
    let run = &findings.run;
    let incidents = findings.kv_exhaustion().iter().flat_map(|exhaustion| &exhaustion.incidents);
    let mut affected: Vec<u32> = incidents.map(|incident| incident.position as u32).collect();
    affected.sort_unstable();
    let mut order: Vec<(bool, bool, u32, u32)> = Vec::new();
    for pass in &run.passes {
        let (first, requests) = run.requests_of(pass);
        let warmups = requests.iter().take_while(|request| request.due_ns < pass.window_start_ns).count();
        for (index, request) in requests.iter().enumerate() {
            let position = (first + index) as u32;
            let is_fine = !request.outcome.is_failure() && affected.binary_search(&position).is_err();
            order.push((is_fine, !request.is_measured(), index.abs_diff(warmups) as u32, position));
        }
    }
    order.sort_unstable();
    // A flood of failures must leave room for the requests that went well.
    let failures = order.partition_point(|(is_fine, ..)| !is_fine);
    let first_failures = failures.min(MAX_REQUESTS / 4);
    order[first_failures..].rotate_left(failures - first_failures);
    order.into_iter().map(|(.., position)| position as usize)
}

/// The first candidate, and each later one whose tokens in `window` fit in what is left of `room`.
fn fitting(run: &Run, candidates: impl Iterator<Item = usize>, window: Interval, mut room: usize) -> Vec<usize> {
    let mut taken = Vec::new();
    for position in candidates {
        let request = &run.requests[position];
        let time = time_of(request);
        let share = time.overlap(window).map_or(0.0, |shown| shown.length().as_secs() / time.length().as_secs());
        let tokens = (f64::from(request.output_tokens.unwrap_or(0)) * share).max(1.0) as usize;
        if tokens <= room || taken.is_empty() {
            room = room.saturating_sub(tokens);
            taken.push(position);
        }
    }
    taken
}
