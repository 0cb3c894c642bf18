//! Whether an open loop offered more than the engine could serve, so that its queue kept growing.

use serde::Serialize;

use super::engine_level::EngineLevel;
use super::stats::{mean_and_error, median};
use crate::model::{PassRow, RequestRow};
use crate::time::Nanos;

/// The backlog is read at this many steps through a pass, which needs as many requests.
const STEPS: usize = 16;

/// How many standard errors the backlog's mean step must be above 0. In simulation, a stable queue at 80% load passes
/// this in under 2% of single runs of 60 requests. The mean over several repeats is less noisy and needs less.
const MIN_TREND: f64 = 2.0;
const MIN_TREND_WITH_REPEATS: f64 = 1.5;

/// A backlog that grows steadily is 2.3 times as long in the last quarter as in the second. One that only filled up
/// from empty is as long.
const MIN_LATE_GROWTH: f64 = 1.25;
const MIN_ADDED_REQUESTS: f64 = 3.0;

/// From the first quarter of the requests to the last. An engine either queues the excess or decodes all more slowly.
const MIN_TTFT_GROWTH: f64 = 2.0;
const MIN_TPOT_GROWTH: f64 = 1.5;

/// Requests that last this share of a pass make its backlog and TPOT rise from empty at any load.
const SHORT_PASS_SHARE: f64 = 1.0 / 3.0;

/// Each pair is the first quarter of a pass's requests and its last, warm-up included, as means over the repeats.
#[derive(Clone, Debug, Serialize)]
pub struct Overload {
    /// False if the pass was too short to tell overload from a batch that was still filling.
    pub confirmed: bool,
    pub arrivals_per_s: f64,
    /// From the first arrival to the last end.
    pub completions_per_s: f64,
    /// The requests that were due and had not ended.
    pub backlog: (f64, f64),
    /// Medians. A request that got no token counts with the time that it had waited.
    pub ttft_ms: (f64, f64),
    pub tpot_ms: Option<(f64, f64)>,
}

impl Overload {
    /// Whether TPOT has no steady value either.
    pub fn slows_decode(&self) -> bool {
        !self.confirmed || self.tpot_ms.is_some_and(|(first, last)| last >= MIN_TPOT_GROWTH * first)
    }
}

/// An open loop with too few requests, or too brief, for a queue to be seen growing. The figures are of one repeat.
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    pub requests: usize,
    /// From the first arrival to the last.
    pub arriving: Nanos,
    /// From the last arrival to the last end.
    pub draining: Nanos,
}

/// None if any repeat was long enough.
pub fn burst(engine_level: &EngineLevel) -> Option<Burst> {
    let of_pass = |pass: &PassRow| {
        let requests = engine_level.run.requests_of(pass).1;
        let arrivals = || requests.iter().map(|request| request.due_ns);
        let (first, last) = arrivals().min().zip(arrivals().max())?;
        let end = requests.iter().map(RequestRow::last_seen).max()?;
        let burst = Burst { requests: requests.len(), arriving: last - first, draining: end - last };
        (burst.requests <= STEPS || burst.draining > burst.arriving).then_some(burst)
    };
    let bursts: Option<Vec<Burst>> = engine_level.counted_passes().into_iter().map(of_pass).collect();
    bursts?.pop()
}

/// One pass, by quarter of its requests.
struct Growth {
    arrivals_per_s: f64,
    completions_per_s: f64,
    /// The median decode time of the first quarter's requests, over the time in which requests arrived.
    decode_share: f64,
    /// The backlog's mean step, in standard errors.
    trend: f64,
    backlog: [f64; 4],
    ttft_ms: [f64; 4],
    tpot_ms: [Option<f64>; 4],
}

pub fn find(engine_level: &EngineLevel) -> Option<Overload> {
    let passes: Vec<Growth> =
        engine_level.counted_passes().into_iter().filter_map(|pass| growth(engine_level, pass)).collect();
    let mean = |of: &dyn Fn(&Growth) -> Option<f64>| {
        mean_and_error(&passes.iter().filter_map(of).collect::<Vec<_>>()).map(|(mean, _)| mean)
    };
    let backlog = |quarter: usize| mean(&|pass| Some(pass.backlog[quarter]));
    let ttft = |quarter: usize| mean(&|pass| Some(pass.ttft_ms[quarter]));
    let tpot = |quarter: usize| mean(&|pass| pass.tpot_ms[quarter]);
    let found = Overload {
        confirmed: true,
        completions_per_s: mean(&|pass| Some(pass.completions_per_s))?,
        arrivals_per_s: mean(&|pass| Some(pass.arrivals_per_s))?,
        backlog: (backlog(0)?, backlog(3)?),
        ttft_ms: (ttft(0)?, ttft(3)?),
        tpot_ms: tpot(0).zip(tpot(3).or(tpot(2)).or(tpot(1))),
    };
    let min_trend = if passes.len() > 1 { MIN_TREND_WITH_REPEATS } else { MIN_TREND };
    let backlog_grew = mean(&|pass| Some(pass.trend))? > min_trend
        && backlog(3)? >= backlog(0)? + MIN_ADDED_REQUESTS
        && backlog(3)? >= backlog(1)? * MIN_LATE_GROWTH
        && backlog(3)? > backlog(2)?;
    if !backlog_grew {
        return None;
    }
    let queued = found.ttft_ms.1 >= MIN_TTFT_GROWTH * found.ttft_ms.0;
    let is_short = mean(&|pass| Some(pass.decode_share))? >= SHORT_PASS_SHARE;
    // In a short pass, a queue is told from a batch that fills by waits that are long beside the decoding.
    let decode_ms = found.tpot_ms.map_or(0.0, |(first, _)| first) * mean_output_tokens(engine_level);
    let queued_long = queued && (!is_short || found.ttft_ms.1 - found.ttft_ms.0 >= decode_ms / 2.0);
    if queued_long || (found.slows_decode() && !is_short) {
        return Some(found);
    }
    // More requests in flight are no concern while each is served as fast as one alone.
    let slowest_tpot = found.tpot_ms.map(|(first, last)| first.max(last));
    let is_slowed =
        unloaded_tpot_ms(engine_level).zip(slowest_tpot).is_some_and(|(alone, now)| now >= MIN_TPOT_GROWTH * alone);
    (is_short && (queued || is_slowed || found.slows_decode())).then_some(Overload { confirmed: false, ..found })
}

fn mean_output_tokens(engine_level: &EngineLevel) -> f64 {
    let lengths: Vec<f64> = engine_level.measured().map(|request| request.planned_output_tokens.into()).collect();
    mean_and_error(&lengths).map_or(0.0, |(mean, _)| mean)
}

/// From the requests that the engine got one by one before any level.
fn unloaded_tpot_ms(engine_level: &EngineLevel) -> Option<f64> {
    let engine = engine_level.run.manifest.engine(engine_level.engine)?;
    let trials = engine.launches.iter().flat_map(|launch| &launch.first_requests).chain(&engine.first_requests);
    median(trials.filter_map(|trial| {
        let gaps = trial.output_tokens?.checked_sub(1).filter(|gaps| *gaps > 0)?;
        Some(trial.decode_ns?.as_millis() / f64::from(gaps)).filter(|tpot| *tpot > 0.0)
    }))
}

fn growth(engine_level: &EngineLevel, pass: &PassRow) -> Option<Growth> {
    let all = engine_level.run.requests_of(pass).1;
    let last_arrival = all.iter().rfind(|request| request.is_measured())?.due_ns;
    let is_load = |request: &&RequestRow| (pass.start_ns..=last_arrival).contains(&request.due_ns);
    let requests: Vec<&RequestRow> = all.iter().filter(is_load).collect();
    if requests.len() <= STEPS {
        return None;
    }
    let mut ends: Vec<Nanos> = requests.iter().map(|request| request.last_seen()).collect();
    ends.sort_unstable();
    let backlog_at = |rank: usize| rank as f64 - ends.partition_point(|end| *end < requests[rank].due_ns) as f64;
    let rank_at = |step: usize| step * (requests.len() - 1) / STEPS;
    let steps: Vec<f64> = (0..STEPS).map(|step| backlog_at(rank_at(step + 1)) - backlog_at(rank_at(step))).collect();
    let (mean_step, error) = mean_and_error(&steps)?;
    let quarters = [0, 1, 2, 3].map(|quarter| quarter * requests.len() / 4..(quarter + 1) * requests.len() / 4);
    let waited = |request: &&RequestRow| request.ttft().unwrap_or(request.last_seen() - request.start()).as_millis();
    let tpot = |request: &&RequestRow| request.tpot().map(Nanos::as_millis);
    let span = (last_arrival - requests[0].due_ns).as_secs().max(1e-3);
    let decode = |request: &&RequestRow| Some((request.last_token_ns? - request.first_token_ns?).as_secs());
    let completed = requests.iter().filter(|request| request.is_ok()).count();
    Some(Growth {
        completions_per_s: completed as f64 / (ends[ends.len() - 1] - requests[0].due_ns).as_secs().max(1e-3),
        decode_share: median(requests[quarters[0].clone()].iter().filter_map(decode)).unwrap_or(0.0) / span,
        arrivals_per_s: (requests.len() - 1) as f64 / span,
        trend: mean_step / error?.max(0.01),
        backlog: quarters.clone().map(|ranks| ranks.clone().map(backlog_at).sum::<f64>() / ranks.len() as f64),
        ttft_ms: quarters.clone().map(|ranks| median(requests[ranks].iter().map(waited)).unwrap_or(0.0)),
        tpot_ms: quarters.map(|ranks| median(requests[ranks].iter().filter_map(tpot))),
    })
}
