//! Times in which an engine wrote no token at all, although requests were open and it had had the time to prefill them.
//!
//! A closed loop sends nothing while it waits, so a freeze shows in very few of its requests, and in no percentile.

use std::ops::Range;

use serde::Serialize;

use super::engine_level::EngineLevel;
use super::occupancy::in_flight;
use super::pass_series::PassSeries;
use super::stats::{distribution, median};
use super::tokens::TokenStats;
use crate::model::{PassRow, RequestRow};
use crate::time::Nanos;

const MIN_STALL: Nanos = Nanos::millis(500);

/// Of the window.
pub const NOTABLE_SHARE: f64 = 0.05;

/// A time without tokens is a stall when it is this many times the longest prefill or gap that is expected at the level.
const TIMES_EXPECTED: f64 = 5.0;

/// The same for the prefills of all waiting requests together, which an engine may run as one batch.
const TIMES_EXPECTED_BATCH: f64 = 1.5;

#[derive(Clone, Debug, Serialize)]
pub struct Stalls {
    /// The length of each, inside the windows.
    pub seconds: Vec<f64>,
    /// Their sum over the length of the windows.
    pub share: f64,
}

/// What the engine takes at this level when nothing holds it up.
struct Baseline {
    prefill_s: f64,
    /// The prompt tokens computed in that time.
    prefill_tokens: f64,
    gap_s: f64,
}

pub fn find(engine_level: &EngineLevel, token_stats: &TokenStats) -> Option<Stalls> {
    let usual = Baseline::of(engine_level, token_stats);
    let mut seconds = Vec::new();
    for (position, pass) in &engine_level.passes {
        let requests = engine_level.run.requests_of(pass).1;
        for silence in silences(pass, &token_stats.passes[*position], requests) {
            let inside = silence.end.min(pass.window_end_ns) - silence.start.max(pass.window_start_ns);
            if inside > Nanos::ZERO && usual.is_stall(&silence, requests) {
                seconds.push(inside.as_secs());
            }
        }
    }
    let windows: f64 = engine_level.passes.iter().map(|(_, pass)| pass.window_seconds()).sum();
    (!seconds.is_empty()).then(|| Stalls { share: seconds.iter().sum::<f64>() / windows, seconds })
}

impl Baseline {
    fn of(engine_level: &EngineLevel, token_stats: &TokenStats) -> Baseline {
        let answered = || engine_level.requests().filter(|(_, request)| request.first_token_ns.is_some());
        // A freeze can delay most requests, so the baseline is the 10th percentile.
        let p10 = |values: Vec<f64>| distribution(values).map(|all| all.curve[10]);
        let ttfts = answered().filter_map(|(_, request)| request.ttft()).map(Nanos::as_secs);
        let gaps = answered().map(|(position, _)| token_stats.requests[position].longest_gap.1.as_secs());
        Baseline {
            prefill_s: p10(ttfts.collect()).unwrap_or(0.0),
            prefill_tokens: p10(answered().map(|(_, request)| request.computed_tokens()).collect()).unwrap_or(1.0),
            gap_s: median(gaps).unwrap_or(0.0),
        }
    }

    fn is_stall(&self, silence: &Range<Nanos>, requests: &[RequestRow]) -> bool {
        let early = silence.start + MIN_STALL.times(0.1);
        let is_open = |request: &&RequestRow| request.due_ns <= early && request.last_seen() > silence.start;
        let mut longest_s = self.gap_s.max(self.prefill_s);
        let mut all_prefills_s = 0.0;
        for request in requests.iter().filter(is_open) {
            if request.model_load {
                return false;
            }
            if request.first_token_ns.is_none_or(|first| first > early) {
                // It was writing tokens that it does not stream.
                if request.has_hidden_reasoning() {
                    return false;
                }
                let prefill_s = self.prefill_s * (request.computed_tokens() / self.prefill_tokens).max(1.0);
                longest_s = longest_s.max(prefill_s);
                all_prefills_s += prefill_s;
            }
        }
        let length_s = (silence.end - silence.start).as_secs();
        length_s > TIMES_EXPECTED * longest_s && length_s > TIMES_EXPECTED_BATCH * all_prefills_s
    }
}

/// The times of at least `MIN_STALL` with a request open and no token, to the step of the pass's series.
fn silences(pass: &PassRow, pass_series: &PassSeries, requests: &[RequestRow]) -> Vec<Range<Nanos>> {
    let mut busy: Vec<Range<Nanos>> = Vec::new();
    let mut busy_since = None;
    for (time, open) in in_flight(requests) {
        let since = *busy_since.get_or_insert(time);
        if open == 0 {
            busy.push(since..time);
            busy_since = None;
        }
    }
    busy.retain(|span| span.end - span.start >= MIN_STALL);
    let mut found = Vec::new();
    let mut start = pass.start_ns;
    for steps in pass_series.tokens.chunk_by(|a, b| (*a == 0.0) == (*b == 0.0)) {
        let end = start + pass_series.step.times(steps.len() as f64);
        if steps[0] == 0.0 {
            let overlaps = busy.iter().map(|span| span.start.max(start)..span.end.min(end));
            found.extend(overlaps.filter(|overlap| overlap.end - overlap.start >= MIN_STALL));
        }
        start = end;
    }
    found
}
