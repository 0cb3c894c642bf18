//! An engine's counter tracks. What the engine does not expose is derived from the client's rows, and says so.

use std::io;
use std::ops::RangeInclusive;

use super::layout::EngineTracks;
use super::trace::{Trace, Track};
use crate::findings::occupancy::in_flight;
use crate::findings::pass_series::PassSeries;
use crate::findings::path::Interval;
use crate::model::{Metric, Run};
use crate::time::Nanos;

const MAX_POINTS: usize = 10_000;

/// A rate over a shorter time than this shows single tokens, and not a speed.
const RATE_STEP: Nanos = Nanos::millis(500);

const SCRAPED: [(Metric, TrackName, f64); 8] = [
    (Metric::Waiting, ("queue", "requests"), 1.0),
    (Metric::Running, ("running", "requests"), 1.0),
    (Metric::KvUsage, ("KV use", "%"), 100.0),
    (Metric::Preemptions, ("preemptions", "a second"), 1.0),
    (Metric::CpuSeconds, ("CPU", "cores"), 1.0),
    (Metric::MemoryBytes, ("memory", "GiB"), 1.0 / (1_u64 << 30) as f64),
    (Metric::GpuUsage, ("GPU", "%"), 100.0),
    (Metric::GpuWatts, ("GPU power", "W"), 1.0),
];

/// A track's name and its unit.
type TrackName<'a> = (&'a str, &'a str);

/// `series` are those of the run's passes.
pub fn write(
    run: &Run,
    series: &[PassSeries],
    window: Interval,
    engine: &EngineTracks,
    trace: &mut Trace,
) -> io::Result<()> {
    let Interval { start: from, end: until } = window;
    let mut tracks = Tracks { trace, group: engine.metrics, times: from..=until };
    let engine = engine.name;
    let requests =
        run.requests.iter().filter(|request| *request.engine == *engine && request.overlaps(&(from..=until)));
    tracks.write(("in flight", "requests"), in_flight(requests).map(|(time, open)| (time, open.into())))?;
    for (metric, name, scale) in SCRAPED {
        let readings = run.metrics.series(engine, metric, from..=until);
        if matches!(metric, Metric::Preemptions | Metric::CpuSeconds) {
            // A rate holds for the time before its reading, and a track shows a value from its time on.
            let rates = readings.windows(2).filter_map(|pair| Some((pair[0].time, pair[1].rate()? * scale)));
            tracks.write(name, rates.collect::<Vec<_>>())?;
        } else {
            tracks.write(name, readings.iter().map(|reading| (reading.time, reading.value * scale)))?;
        }
    }

    let has_kv_gauge = !run.metrics.series(engine, Metric::KvUsage, from..=until).is_empty();
    let mut passes: Vec<_> = run.passes.iter().zip(series).collect();
    passes.retain(|(pass, series)| *pass.engine == *engine && !series.times.is_empty());
    passes.sort_by_key(|(pass, _)| pass.start_ns);
    let (mut rates, mut kv_shares, mut kv_tokens) = (Vec::new(), Vec::new(), Vec::new());
    for (pass, series) in passes {
        let steps = (RATE_STEP.0 / series.step.0).clamp(1, 25) as usize;
        for (position, tokens) in series.tokens.chunks(steps).enumerate() {
            let rate = tokens.iter().sum::<f64>() / series.step.as_secs() / tokens.len() as f64;
            rates.push((series.time_of(position * steps), rate));
        }
        rates.push((pass.end_ns, 0.0));
        let held = series.held_tokens.iter().enumerate().map(|(point, held)| (series.time_of(point), held.max(0.0)));
        let held = held.chain([(pass.end_ns, 0.0)]);
        match pass.kv_tokens {
            _ if has_kv_gauge => {}
            Some(capacity) => kv_shares.extend(held.map(|(time, held)| (time, 100.0 * held / capacity as f64))),
            None => kv_tokens.extend(held),
        }
    }
    tracks.write(("output", "tokens a second"), rates)?;
    tracks.write(("KV use", "%, derived"), kv_shares)?;
    tracks.write(("KV use", "tokens, derived"), kv_tokens)
}

struct Tracks<'a, 'b> {
    trace: &'a mut Trace<'b>,
    group: Track,
    times: RangeInclusive<Nanos>,
}

impl Tracks<'_, '_> {
    /// `points` are in order of time. Too many are thinned to the highest value of each group, and the last of all.
    fn write<P>(&mut self, (name, unit): TrackName, points: P) -> io::Result<()>
    where
        P: IntoIterator<Item = (Nanos, f64), IntoIter: ExactSizeIterator>,
    {
        let points = points.into_iter();
        let group_size = points.len().div_ceil(MAX_POINTS).max(1);
        let mut points = points.filter(|(time, _)| self.times.contains(time)).peekable();
        if points.peek().is_none() {
            return Ok(());
        }
        let track = self.trace.counter_track(self.group, name, unit)?;
        let mut last = None;
        while let Some((time, mut highest)) = points.next() {
            last = Some((time, highest));
            for point in points.by_ref().take(group_size - 1) {
                highest = highest.max(point.1);
                last = Some(point);
            }
            self.trace.counter(track, time, highest.max(0.0))?;
        }
        match last {
            Some((time, value)) if group_size > 1 => self.trace.counter(track, time, value),
            _ => Ok(()),
        }
    }
}
