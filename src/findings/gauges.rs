//! The scraped and sampled metrics, summed up over a pass or a level.

use std::collections::BTreeMap;

use serde::Serialize;

use super::engine_level::EngineLevel;
use crate::model::{Metric, MetricReading, PassRow, Run};
use crate::time::Nanos;

/// The reading that follows a pass may come this much later, and still belongs to it.
pub const MAX_LAST_READING_DELAY: Nanos = Nanos::millis(1100);

/// For a counter, of its rate a second.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Gauge {
    pub n: usize,
    pub mean: f64,
    pub max: f64,
    /// How much a counter rose, over warm-up, window and drain.
    pub increase: Option<f64>,
}

/// How much a counter rose from the reading before a pass to the one after it.
pub fn increase(run: &Run, pass: &PassRow, metric: Metric) -> Option<f64> {
    let later_passes = run.passes.iter().filter(|other| other.engine == pass.engine && other.start_ns > pass.start_ns);
    let next_start = later_passes.map(|other| other.start_ns).min().unwrap_or(Nanos::NEVER);
    // Engines that run together are read once more when the last of them has ended.
    let simultaneous = run.passes.iter().filter(|other| other.start_ns == pass.start_ns);
    let last_end = simultaneous.map(|other| other.end_ns).max().unwrap_or(pass.end_ns);
    let until = (last_end + MAX_LAST_READING_DELAY).min(next_start);
    let readings = run.metrics.series(&pass.engine, metric, pass.start_ns..=until);
    let inside = readings.partition_point(|reading| reading.time <= pass.end_ns);
    readings.iter().take(inside + 1).filter_map(MetricReading::increase).reduce(|a, b| a + b)
}

pub fn during(engine_level: &EngineLevel) -> BTreeMap<Metric, Gauge> {
    let metrics = engine_level.run.metrics.of_engine(engine_level.engine);
    metrics.filter_map(|metric| Some((metric, gauge(engine_level, metric)?))).collect()
}

fn gauge(engine_level: &EngineLevel, metric: Metric) -> Option<Gauge> {
    let run = engine_level.run;
    let passes = || engine_level.passes.iter().map(|(_, pass)| *pass);
    let increase = passes().filter_map(|pass| increase(run, pass, metric)).reduce(|a, b| a + b);
    let readings = passes().flat_map(|pass| run.metrics.series(&pass.engine, metric, pass.window()));
    let values: Vec<f64> = match increase {
        Some(_) => readings.filter_map(MetricReading::rate).collect(),
        None => readings.map(|reading| reading.value).collect(),
    };
    let mean = if values.is_empty() {
        let seconds: f64 = passes().map(|pass| (pass.end_ns - pass.start_ns).as_secs()).sum();
        Some(increase? / seconds).filter(|rate| rate.is_finite())?
    } else {
        values.iter().sum::<f64>() / values.len() as f64
    };
    Some(Gauge { n: values.len(), mean, max: values.into_iter().fold(mean, f64::max), increase })
}
