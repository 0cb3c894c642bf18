//! Whether more slots would help an engine whose slots are all busy. They add throughput only if a larger batch does.

use super::observations::{BatchSpeed, MoreSlots};
use crate::findings::cold_start;
use crate::findings::engine_level::EngineLevel;
use crate::findings::results::LevelResult;
use crate::findings::stats::median;
use crate::model::RequestRow;
use crate::time::Nanos;

const PREFILL_BOUND_SHARE: f64 = 0.6;

/// A batch within this share of the largest counts as full.
const FULL_SHARE: f64 = 0.75;

/// `engine_levels` are all of the run's, since lighter levels show the same engine at smaller batches.
pub fn more_slots(engine_level: &EngineLevel, engine_levels: &[EngineLevel], result: &LevelResult) -> MoreSlots {
    if result.slo.as_ref().is_some_and(|slo| slo.passed) {
        return MoreSlots::NotNeeded;
    }
    let tpot_limit = engine_level.run.manifest.level(engine_level.level).and_then(|level| level.slo.as_ref()?.tpot);
    if tpot_limit.zip(result.tpot_ms.as_ref()).is_some_and(|(limit, tpot)| tpot.p50.value > limit.0.as_millis()) {
        return MoreSlots::WouldMissTpot;
    }
    if let Some(share) = prefill_share(engine_level).filter(|share| *share >= PREFILL_BOUND_SHARE) {
        return MoreSlots::PrefillBound(share);
    }
    let here = batch_speeds(engine_level);
    let largest = here.iter().map(|speed| speed.requests).fold(0.0, f64::max);
    let Some(full) = typical(here.iter().filter(|speed| speed.requests >= FULL_SHARE * largest)) else {
        return MoreSlots::Unknown;
    };
    let workload =
        |engine_level: &EngineLevel| engine_level.run.manifest.level(engine_level.level).map(|level| level.workload);
    let alike = engine_levels
        .iter()
        .filter(|other| other.engine == engine_level.engine && workload(other) == workload(engine_level));
    let mut smaller: Vec<BatchSpeed> = alike.flat_map(batch_speeds).collect();
    smaller.retain(|speed| speed.requests <= full.requests / 2.0 + 0.1);
    let nearest = smaller.iter().map(|speed| speed.requests).fold(0.0, f64::max);
    let alone = || {
        let start = cold_start::of_engine(engine_level.run.manifest.engine(&result.engine)?)?;
        let tpot_ms = start.next_requests.decode_ms_per_token.filter(|ms| *ms > 0.0 && full.requests >= 1.5)?;
        Some(BatchSpeed { requests: 1.0, tokens_per_s: 1e3 / tpot_ms })
    };
    let smaller = typical(smaller.iter().filter(|speed| speed.requests >= FULL_SHARE * nearest)).or_else(alone);
    smaller.map_or(MoreSlots::Unknown, |smaller| MoreSlots::Measured(smaller, full))
}

fn typical<'a>(speeds: impl Iterator<Item = &'a BatchSpeed> + Clone) -> Option<BatchSpeed> {
    Some(BatchSpeed {
        requests: median(speeds.clone().map(|speed| speed.requests))?,
        tokens_per_s: median(speeds.map(|speed| speed.tokens_per_s))?,
    })
}

/// Of the time that requests held a slot, where the engine says when their prefill began.
fn prefill_share(engine_level: &EngineLevel) -> Option<f64> {
    let (mut prefill, mut whole) = (Nanos::ZERO, Nanos::ZERO);
    for request in engine_level.measured().filter(|request| request.counts_for_latency()) {
        if let Some(first_token) = request.first_token_ns {
            prefill = prefill + (first_token - request.began_computing());
            whole = whole + (request.last_seen() - request.began_computing());
        }
    }
    (whole > Nanos::ZERO).then(|| prefill.as_secs() / whole.as_secs())
}

/// For each request, the mean number of requests that were decoding while it did, and their total speed.
fn batch_speeds(engine_level: &EngineLevel) -> Vec<BatchSpeed> {
    let mut speeds = Vec::new();
    for (_, pass) in &engine_level.passes {
        let requests = engine_level.run.requests_of(pass).1;
        let decode_seconds = DecodeSeconds::of(requests);
        for request in requests.iter().filter(|request| request.counts_for_latency()) {
            let Some(((first, last), tpot)) = request.first_token_ns.zip(request.last_token_ns).zip(request.tpot())
            else {
                continue;
            };
            let batch = (decode_seconds.up_to(last) - decode_seconds.up_to(first)) / (last - first).as_secs();
            speeds.push(BatchSpeed { requests: batch, tokens_per_s: batch / tpot.as_secs().max(1e-9) });
        }
    }
    speeds
}

/// The time that all requests together had spent decoding, at each first or last token.
struct DecodeSeconds(Vec<(Nanos, f64)>);

impl DecodeSeconds {
    fn of(requests: &[RequestRow]) -> DecodeSeconds {
        let spans = requests.iter().filter_map(|request| request.first_token_ns.zip(request.last_token_ns));
        let mut changes: Vec<(Nanos, i32)> = spans.flat_map(|(first, last)| [(first, 1), (last, -1)]).collect();
        changes.sort_unstable();
        let mut totals: Vec<(Nanos, f64)> = Vec::new();
        let mut decoding = 0;
        for (time, change) in changes {
            let (previous, total) = totals.last().copied().unwrap_or((time, 0.0));
            totals.push((time, total + f64::from(decoding) * (time - previous).as_secs()));
            decoding += change;
        }
        DecodeSeconds(totals)
    }

    fn up_to(&self, time: Nanos) -> f64 {
        self.0.get(self.0.partition_point(|(at, _)| *at < time)).map_or(0.0, |(_, total)| *total)
    }
}
