//! The signs in a run: for each engine and level, what its metrics and its requests show.

use super::rules::{LONG_PROMPT, SLOW_TTFT};
use super::{Diagnosis, Moment, MoreSlots, Pace, Reuse, Signs, Tail, batching};
use crate::findings::flow::counts_for_latency;
use crate::findings::results::EngineLevel;
use crate::findings::{Findings, LevelResult, PassFlow, gauges, in_flight, stats, warnings};
use crate::model::{ErrorKind, Guide, KvPool, Metric, PassRow, RequestRow, Run};
use crate::time::Nanos;

/// The readings that a window is given where the engine has no metrics.
const OWN_READINGS: usize = 20;

/// A symptom that recurs at several levels is told once. A level that is meant to overload has none.
pub fn find(run: &Run, findings: &Findings) -> Vec<Diagnosis> {
    let mut found: Vec<Diagnosis> = Vec::new();
    let engine_levels = EngineLevel::all(run);
    let is_diagnosed = |engine_level: &&EngineLevel| {
        !run.manifest.is_calibration(engine_level.level)
            && run.manifest.level(engine_level.level).is_none_or(|level| !level.overload)
    };
    for engine_level in engine_levels.iter().filter(is_diagnosed) {
        let known =
            run.manifest.engine(engine_level.engine).zip(findings.result(engine_level.engine, engine_level.level));
        let Some((engine, result)) = known else { continue };
        let mut signs = signs(engine_level, result, &engine.guide, findings);
        if signs.moments.iter().any(|moment| moment.waiting > Some(0.0)) {
            signs.more_slots = batching::more_slots(engine_level, &engine_levels, result, findings);
        }
        for mut diagnosis in signs.diagnose(&engine.name, &engine.guide.advice) {
            let earlier = found.iter().position(|other| (other.code, &other.engine) == (diagnosis.code, &engine.name));
            if let Some(earlier) = earlier {
                diagnosis.levels = found.remove(earlier).levels;
                diagnosis.evidence = format!("at {}: {}", engine_level.label(), diagnosis.evidence);
            }
            diagnosis.levels.push(engine_level.level);
            found.push(diagnosis);
        }
    }
    found.sort_by_key(|diagnosis| run.manifest.engines.iter().position(|engine| engine.name == diagnosis.engine));
    found
}

fn signs(engine_level: &EngineLevel, result: &LevelResult, guide: &Guide, findings: &Findings) -> Signs {
    let timed: Vec<&RequestRow> = engine_level.measured().filter(|request| counts_for_latency(request)).collect();
    let cause = |request: &RequestRow| Some(guide.explain(request.error.as_deref()?)?.kind);
    let moments =
        |(position, pass): &(usize, &PassRow)| moments(engine_level.run, pass, &findings.pass_flows[*position]);
    Signs {
        slots: engine_level.passes.iter().find_map(|(_, pass)| pass.slots),
        moments: engine_level.passes.iter().flat_map(moments).collect(),
        kv_is_estimated: !result.gauges.contains_key(&Metric::KvUsage),
        preemptions: result.gauges.get(&Metric::Preemptions).and_then(|gauge| gauge.increase).unwrap_or(0.0),
        kv_failures: engine_level.measured().filter(|request| cause(request) == Some(ErrorKind::KvExhausted)).count(),
        reuse: reuse(&timed, result),
        tail: tail(&timed),
        paces: engine_level.passes.iter().map(|(_, pass)| paces(engine_level.run.requests_of(pass).1)).collect(),
        client_delay: warnings::client_delay_ms(engine_level.run, result).map(|lag| Nanos::from_secs(lag / 1e3)),
        has_stalled: result.has_stalled(),
        more_slots: MoreSlots::Unknown,
    }
}

/// The last value at or before `time`.
fn at<T: Copy>(series: &[(Nanos, T)], time: Nanos) -> Option<T> {
    series[..series.partition_point(|(when, _)| *when <= time)].last().map(|(_, value)| *value)
}

/// What the engine does not tell of its queue and its cache follows from the requests, where its capacity is known.
fn moments(run: &Run, pass: &PassRow, flow: &PassFlow) -> Vec<Moment> {
    let series = |metric| {
        let points = gauges::series(run, &pass.engine, metric, pass.window());
        points.into_iter().map(|point| (point.time, point.value)).collect::<Vec<_>>()
    };
    let [running, waiting, kv_usage, gpu_usage, throttled] =
        [Metric::Running, Metric::Waiting, Metric::KvUsage, Metric::GpuUsage, Metric::GpuThrottled].map(series);
    let open: Vec<(Nanos, u32)> = in_flight(run.requests_of(pass).1).collect();
    // Slots with a cache of their own may each be full without harm.
    let pool = pass.kv_tokens.filter(|_| kv_usage.is_empty() && pass.kv_pool == Some(KvPool::Unified));
    let moment = |time: Nanos| {
        let open = at(&open, time).unwrap_or(0);
        let held = || flow.held_tokens.get(usize::try_from((time - pass.start_ns).0 / flow.step.0).ok()?);
        Moment {
            running: at(&running, time).or(Some(open.min(pass.slots.unwrap_or(open)).into())),
            waiting: at(&waiting, time).or(pass.slots.map(|slots| open.saturating_sub(slots).into())),
            kv_usage: at(&kv_usage, time).or_else(|| Some(held()? / pool? as f64)),
            gpu_usage: at(&gpu_usage, time),
            gpu_throttled: at(&throttled, time) > Some(0.0),
        }
    };
    if running.len() >= OWN_READINGS / 4 {
        return running.iter().map(|(time, _)| moment(*time)).collect();
    }
    let step = (pass.window_end_ns - pass.window_start_ns).times(1.0 / OWN_READINGS as f64);
    (0..OWN_READINGS).map(|reading| moment(pass.window_start_ns + step.times(reading as f64 + 0.5))).collect()
}

fn reuse(timed: &[&RequestRow], result: &LevelResult) -> Option<Reuse> {
    let prompt_tokens: f64 = timed.iter().map(|request| f64::from(request.prompt_tokens())).sum();
    let increase = |metric| result.gauges.get(&metric)?.increase;
    let by_counters = || Some(increase(Metric::CachedTokens)? / increase(Metric::PromptTokens)?);
    Some(Reuse {
        requests: timed.len() as f64,
        prompt_tokens,
        cached_tokens: result.cached_share.or_else(by_counters)? * prompt_tokens,
        ideal_tokens: result.ideal_cached_share.map(|share| share * prompt_tokens),
    })
}

fn tail(timed: &[&RequestRow]) -> Option<Tail> {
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
    Some(Tail {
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
fn paces(requests: &[RequestRow]) -> Vec<Pace> {
    let open: Vec<(Nanos, u32)> = in_flight(requests).collect();
    let pace = |request: &RequestRow| {
        let (first, last) = request.first_token_ns.zip(request.last_token_ns)?;
        Some(Pace {
            tokens_per_s: 1.0 / request.tpot()?.as_secs().max(1e-9),
            requests: at(&open, first + (last - first).times(0.5))?.into(),
            prompt_tokens: Some(request.prompt_tokens().into()),
        })
    };
    requests.iter().filter(|request| counts_for_latency(request)).filter_map(pace).collect()
}
