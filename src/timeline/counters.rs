//! An engine's counter tracks. What the engine does not expose is derived from the client's rows, and says so.

use std::io;

use super::trace::Trace;
use crate::findings::occupancy::in_flight;
use crate::findings::pass_series::PassSeries;
use crate::model::{Metric, Run};
use crate::time::Nanos;

const MAX_POINTS: usize = 10_000;

/// A rate over a shorter time than this shows single tokens, and not a speed.
const RATE_STEP: Nanos = Nanos::millis(500);

const SCRAPED: [(Metric, (&str, &str), f64); 8] = [
    (Metric::Waiting, ("queue", "(requests)"), 1.0),
    (Metric::Running, ("running", "(requests)"), 1.0),
    (Metric::KvUsage, ("KV use", "(%)"), 100.0),
    (Metric::Preemptions, ("preemptions", "(a second)"), 1.0),
    (Metric::CpuSeconds, ("CPU", "(cores)"), 1.0),
    (Metric::MemoryBytes, ("memory", "(GiB)"), 1.0 / (1_u64 << 30) as f64),
    (Metric::GpuUsage, ("GPU", "(%)"), 100.0),
    (Metric::GpuWatts, ("GPU power", "(W)"), 1.0),
];

pub fn write(
    run: &Run,
    series: &[PassSeries],
    (from, until): (Nanos, Nanos),
    engine: &str,
    pid: u32,
    trace: &mut Trace,
) -> io::Result<()> {
    let mut track = |name: (&str, &str), mut points: Vec<(Nanos, f64)>| {
        points.retain(|(time, _)| (from..=until).contains(time));
        points.sort_by_key(|(time, _)| *time);
        // Thinning keeps each stretch's highest value, and the last of all.
        let highest =
            |stretch: &[(Nanos, f64)]| (stretch[0].0, stretch.iter().map(|(_, value)| *value).fold(0.0, f64::max));
        let thinned = points
            .chunks(points.len().div_ceil(MAX_POINTS).max(1))
            .map(highest)
            .chain(points.last().copied().filter(|_| points.len() > MAX_POINTS));
        thinned.into_iter().try_for_each(|(time, value)| trace.counter(pid, name, time, value))
    };
    let requests = run.requests.iter().filter(|request| *request.engine == *engine);
    track(("in flight", "(requests)"), in_flight(requests).map(|(time, open)| (time, open.into())).collect())?;
    let mut has_kv_gauge = false;
    for (metric, name, scale) in SCRAPED {
        let is_counter = matches!(metric, Metric::Preemptions | Metric::CpuSeconds);
        let points = run.metrics.series(engine, metric, from..=until);
        has_kv_gauge |= metric == Metric::KvUsage && !points.is_empty();
        // A rate holds for the time before its reading, and a track shows a value from its time on.
        let rates = points.windows(2).filter_map(|pair| Some((pair[0].time, pair[1].rate()? * scale)));
        track(
            name,
            if is_counter {
                rates.collect()
            } else {
                points.iter().map(|point| (point.time, point.value * scale)).collect()
            },
        )?;
    }
    let (mut rates, mut shares, mut tokens) = (Vec::new(), Vec::new(), Vec::new());
    for (pass, pass_series) in run
        .passes
        .iter()
        .zip(series)
        .filter(|(pass, pass_series)| *pass.engine == *engine && !pass_series.times.is_empty())
    {
        let time = |point: usize| pass_series.time_of(point);
        let steps = (RATE_STEP.0 / pass_series.step.0).clamp(1, 25) as usize;
        let rate = |(position, stretch): (usize, &[f64])| {
            (time(position * steps), stretch.iter().sum::<f64>() / pass_series.step.as_secs() / stretch.len() as f64)
        };
        rates.extend(pass_series.tokens.chunks(steps).enumerate().map(rate).chain([(pass.end_ns, 0.0)]));
        let held = pass_series
            .held_tokens
            .iter()
            .enumerate()
            .map(|(point, held)| (time(point), held.max(0.0)))
            .chain([(pass.end_ns, 0.0)]);
        match pass.kv_tokens {
            _ if has_kv_gauge => {}
            Some(capacity) => shares.extend(held.map(|(time, held)| (time, 100.0 * held / capacity as f64))),
            None => tokens.extend(held),
        }
    }
    track(("output", "(tokens a second)"), rates)?;
    track(("KV use", "(%, derived)"), shares)?;
    track(("KV use", "(tokens, derived)"), tokens)
}
