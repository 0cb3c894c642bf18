//! The scraped and sampled series, over their labels and over a level.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::results::EngineLevel;
use crate::model::{Metric, MetricRow, Run};
use crate::time::Nanos;

/// The reading that follows a pass may come this much later, and still belongs to it.
const EDGE: Nanos = Nanos::millis(1100);

/// For a counter, of its rate a second.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Gauge {
    pub n: usize,
    pub mean: f64,
    pub max: f64,
    /// How much a counter rose, over warm-up, window and drain.
    pub increase: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub time: Nanos,
    pub value: f64,
    pub increase: Option<f64>,
    pub rate: Option<f64>,
}

/// One point for each reading, joined over its labels.
pub fn series(run: &Run, engine: &str, metric: Metric, span: RangeInclusive<Nanos>) -> Vec<Point> {
    let join = |a, b| metric.join(a, b);
    let later = &run.metrics[run.metrics.partition_point(|row| row.time_ns < *span.start())..];
    let rows = later
        .iter()
        .take_while(|row| row.time_ns <= *span.end())
        .filter(|row| row.name == Some(metric) && *row.engine == *engine);
    let point = |rows: &[&MetricRow]| Point {
        time: rows[0].time_ns,
        value: rows.iter().map(|row| row.value).reduce(join).unwrap_or(0.0),
        increase: rows.iter().filter_map(|row| row.increase).reduce(join),
        rate: rows.iter().filter_map(|row| row.rate).reduce(join),
    };
    rows.collect::<Vec<_>>().chunk_by(|a, b| a.time_ns == b.time_ns).map(point).collect()
}

/// How much a counter rose from the reading before a pass to the one after it.
pub fn increase(run: &Run, pass: &crate::model::PassRow, metric: Metric) -> Option<f64> {
    let next_pass = run
        .passes
        .iter()
        .filter(|other| other.engine == pass.engine && other.start_ns > pass.start_ns)
        .map(|other| other.start_ns)
        .min();
    let last_end = run
        .passes
        .iter()
        .filter(|other| other.start_ns == pass.start_ns)
        .map(|other| other.end_ns)
        .max()
        .unwrap_or(pass.end_ns);
    let points =
        series(run, &pass.engine, metric, pass.start_ns..=(last_end + EDGE).min(next_pass.unwrap_or(Nanos::NEVER)));
    let inside = points.partition_point(|point| point.time <= pass.end_ns);
    points.iter().take(inside + 1).filter_map(|point| point.increase).reduce(|a, b| a + b)
}

pub fn during(engine_level: &EngineLevel) -> BTreeMap<Metric, Gauge> {
    let present: std::collections::BTreeSet<Metric> = engine_level
        .run
        .metrics
        .iter()
        .filter(|row| row.engine == *engine_level.engine)
        .filter_map(|row| row.name)
        .collect();
    let gauge = |metric: Metric| {
        let increase = engine_level
            .passes
            .iter()
            .filter_map(|(_, pass)| increase(engine_level.run, pass, metric))
            .reduce(|a, b| a + b);
        let points = engine_level
            .passes
            .iter()
            .flat_map(|(_, pass)| series(engine_level.run, engine_level.engine, metric, pass.window()));
        let values: Vec<f64> =
            points.filter_map(|point| if increase.is_some() { point.rate } else { Some(point.value) }).collect();
        let seconds: f64 = engine_level.passes.iter().map(|(_, pass)| (pass.end_ns - pass.start_ns).as_secs()).sum();
        let overall = increase.map(|increase| increase / seconds).filter(|rate| rate.is_finite());
        let mean = (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64).or(overall)?;
        Some((metric, Gauge { n: values.len(), mean, max: values.into_iter().fold(mean, f64::max), increase }))
    };
    present.into_iter().filter(|metric| !metric.is_histogram()).filter_map(gauge).collect()
}
