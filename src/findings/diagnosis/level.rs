//! Diagnoses a run: gathers what each engine's metrics and requests show at each level, and applies the rules.

use super::batching;
use super::observations::{CacheTotals, DecodeSpeed, GaugeSample, MoreSlots, Observations, TtftTail};
use super::rules::{LONG_PROMPT, SLOW_TTFT};
use super::symptom::Diagnosis;
use crate::findings::engine_level::EngineLevel;
use crate::findings::occupancy::in_flight;
use crate::findings::pass_series::PassSeries;
use crate::findings::results::{LevelResult, Measurements, result_of};
use crate::findings::send_lag::client_delay_ms;
use crate::findings::stats;
use crate::findings::tokens::TokenStats;
use crate::model::{ErrorKind, Guide, KvPool, LevelRole, Metric, PassRow, RequestRow, Run};
use crate::time::Nanos;

/// The readings that a window is given where the engine has no metrics.
const OWN_READINGS: usize = 20;

/// A symptom that recurs at several levels is one diagnosis. A level that is meant to overload has none.
pub fn find(run: &Run, measurements: &Measurements) -> Vec<Diagnosis> {
    let mut found: Vec<Diagnosis> = Vec::new();
    let engine_levels = EngineLevel::all(run);
    for engine_level in &engine_levels {
        if matches!(engine_level.role(), LevelRole::Calibration | LevelRole::Overload) {
            continue;
        }
        let Some(engine) = run.manifest.engine(engine_level.engine) else { continue };
        let Some(result) = result_of(&measurements.results, &engine.name, engine_level.level) else { continue };
        let mut observations = observations(engine_level, result, &engine.guide, &measurements.tokens);
        if observations.gauge_samples.iter().any(|sample| sample.waiting > Some(0.0)) {
            observations.more_slots = batching::more_slots(engine_level, &engine_levels, result);
        }
        for symptom in observations.symptoms() {
            let is_same = |other: &Diagnosis| other.engine == engine.name && other.symptom.kind() == symptom.kind();
            let mut levels = found.iter().position(is_same).map_or(Vec::new(), |earlier| found.remove(earlier).levels);
            levels.push(engine_level.level);
            found.push(Diagnosis { engine: engine.name.clone(), levels, symptom });
        }
    }
    found.sort_by_key(|diagnosis| run.manifest.engine_index(&diagnosis.engine));
    found
}

fn observations(engine_level: &EngineLevel, result: &LevelResult, guide: &Guide, tokens: &TokenStats) -> Observations {
    let timed: Vec<&RequestRow> = engine_level.measured().filter(|request| request.counts_for_latency()).collect();
    let cause = |request: &RequestRow| Some(guide.explain(request.error.as_deref()?)?.kind);
    let gauge_samples =
        |(position, pass): &(usize, &PassRow)| gauge_samples(engine_level.run, pass, &tokens.passes[*position]);
    Observations {
        slots: engine_level.passes.iter().find_map(|(_, pass)| pass.slots),
        gauge_samples: engine_level.passes.iter().flat_map(gauge_samples).collect(),
        kv_is_estimated: !result.gauges.contains_key(&Metric::KvUsage),
        preemptions: result.gauges.get(&Metric::Preemptions).and_then(|gauge| gauge.increase).unwrap_or(0.0),
        kv_failures: engine_level.measured().filter(|request| cause(request) == Some(ErrorKind::KvExhausted)).count(),
        reuse: reuse(&timed, result),
        tail: tail(&timed),
        decode_speeds: engine_level
            .passes
            .iter()
            .map(|(_, pass)| decode_speeds(engine_level.run.requests_of(pass).1))
            .collect(),
        client_delay: client_delay_ms(engine_level.run, result).map(|lag| Nanos::from_secs(lag / 1e3)),
        has_stalled: result.has_stalled(),
        more_slots: MoreSlots::Unknown,
    }
}

/// The last value at or before `time`.
fn at<T: Copy>(series: &[(Nanos, T)], time: Nanos) -> Option<T> {
    series[..series.partition_point(|(when, _)| *when <= time)].last().map(|(_, value)| *value)
}

/// Where the engine has no gauge for its queue or its cache, that is derived from the requests and its capacity.
fn gauge_samples(run: &Run, pass: &PassRow, pass_series: &PassSeries) -> Vec<GaugeSample> {
    let series = |metric| {
        let points = run.metrics.series(&pass.engine, metric, pass.window());
        points.iter().map(|point| (point.time, point.value)).collect::<Vec<_>>()
    };
    let [running, waiting, kv_usage, gpu_usage, throttled] =
        [Metric::Running, Metric::Waiting, Metric::KvUsage, Metric::GpuUsage, Metric::GpuThrottled].map(series);
    let open: Vec<(Nanos, u32)> = in_flight(run.requests_of(pass).1).collect();
    // Slots with a cache of their own may each be full without harm.
    let pool = pass.kv_tokens.filter(|_| kv_usage.is_empty() && pass.kv_pool == Some(KvPool::Unified));
    let sample = |time: Nanos| {
        let open = at(&open, time).unwrap_or(0);
        let held = || pass_series.held_tokens.get(usize::try_from((time - pass.start_ns).0 / pass_series.step.0).ok()?);
        GaugeSample {
            running: at(&running, time).or(Some(open.min(pass.slots.unwrap_or(open)).into())),
            waiting: at(&waiting, time).or(pass.slots.map(|slots| open.saturating_sub(slots).into())),
            kv_usage: at(&kv_usage, time).or_else(|| Some(held()? / pool? as f64)),
            gpu_usage: at(&gpu_usage, time),
            gpu_throttled: at(&throttled, time) > Some(0.0),
        }
    };
    if running.len() >= OWN_READINGS / 4 {
        return running.iter().map(|(time, _)| sample(*time)).collect();
    }
    let step = (pass.window_end_ns - pass.window_start_ns).times(1.0 / OWN_READINGS as f64);
    // Between so few scrapes the last one may be long out of date, so the open requests bound it.
    let bounded = |time: Nanos| {
        let (scraped, open) = (sample(time), f64::from(at(&open, time).unwrap_or(0)));
        let running = scraped.running.map(|running| running.min(open));
        let waiting = scraped.waiting.map(|waiting| waiting.min(open - running.unwrap_or(0.0)));
        GaugeSample { running, waiting, ..scraped }
    };
    (0..OWN_READINGS).map(|reading| bounded(pass.window_start_ns + step.times(reading as f64 + 0.5))).collect()
}

fn reuse(timed: &[&RequestRow], result: &LevelResult) -> Option<CacheTotals> {
    let prompt_tokens: f64 = timed.iter().map(|request| f64::from(request.prompt_tokens())).sum();
    let increase = |metric| result.gauges.get(&metric)?.increase;
    let by_counters = || Some(increase(Metric::CachedTokens)? / increase(Metric::PromptTokens)?);
    Some(CacheTotals {
        requests: timed.len() as f64,
        prompt_tokens,
        cached_tokens: result.cached_share.or_else(by_counters)? * prompt_tokens,
        ideal_tokens: result.ideal_cached_share.map(|share| share * prompt_tokens),
    })
}

fn tail(timed: &[&RequestRow]) -> Option<TtftTail> {
    let ttfts = stats::distribution(timed.iter().filter_map(|request| Some(request.ttft()?.as_secs())))?;
    let prompts = stats::distribution(timed.iter().map(|request| request.prompt_tokens().into()))?;
    let is_slow = |request: &&&RequestRow| request.ttft() >= Some(Nanos::from_secs(ttfts.p50.value * SLOW_TTFT));
    let slow: Vec<&&RequestRow> = timed.iter().filter(is_slow).collect();
    // A slow request is explained if a long prompt, its own or another's, had its first token during its wait.
    let long = slow.iter().filter(|request| f64::from(request.prompt_tokens()) >= prompts.p50.value * LONG_PROMPT);
    let mut prefills: Vec<(Nanos, Nanos)> =
        long.filter_map(|request| request.first_token_ns).map(|end| (end, end)).collect();
    prefills.sort_unstable();
    let explained = slow
        .iter()
        .filter(|request| request.first_token_ns.and_then(|end| at(&prefills, end)) >= Some(request.start()));
    Some(TtftTail {
        requests: ttfts.n as f64,
        ttft_p50: Nanos::from_secs(ttfts.p50.value),
        ttft_p99: Nanos::from_secs(ttfts.p99.value),
        prompt_p50: prompts.p50.value,
        prompt_p80: *prompts.curve.get(80)?,
        prompt_p99: prompts.p99.value,
        explained: Some(explained.count() as f64 / slow.len().max(1) as f64),
    })
}

/// Each request's speed, with the load halfway through its answer.
fn decode_speeds(requests: &[RequestRow]) -> Vec<DecodeSpeed> {
    let open: Vec<(Nanos, u32)> = in_flight(requests).collect();
    let speed = |request: &RequestRow| {
        let (first, last) = request.first_token_ns.zip(request.last_token_ns)?;
        Some(DecodeSpeed {
            tokens_per_s: 1.0 / request.tpot()?.as_secs().max(1e-9),
            requests: at(&open, first + (last - first).times(0.5))?.into(),
            prompt_tokens: Some(request.prompt_tokens().into()),
        })
    };
    requests.iter().filter(|request| request.counts_for_latency()).filter_map(speed).collect()
}
