//! A run's metrics as one time series for each engine and metric.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::{Label, Metric, MetricRow, ReplicaDetector};
use crate::time::Nanos;

/// Keeps only what analyses read, so that a day of readings fits in memory: no series without a name of ours, no
/// histogram buckets, and one reading for all labels of a metric.
#[derive(Clone, Default)]
pub struct MetricStore {
    engines: BTreeMap<Label, EngineMetrics>,
}

#[derive(Clone, Default)]
struct EngineMetrics {
    /// Each in order of time.
    series: BTreeMap<Metric, Vec<MetricReading>>,
    was_scraped: bool,
    has_replicas: bool,
    /// The labels of the GPUs on which it held memory.
    gpus: BTreeSet<Label>,
}

#[derive(Clone, Copy, Debug)]
pub struct MetricReading {
    pub time: Nanos,
    pub value: f64,
    /// NaN where there is none, which takes half the memory of an `Option`.
    increase: f64,
    rate: f64,
}

impl MetricReading {
    /// How much a counter rose since the reading before.
    pub fn increase(&self) -> Option<f64> {
        Some(self.increase).filter(|increase| !increase.is_nan())
    }

    /// The same a second.
    pub fn rate(&self) -> Option<f64> {
        Some(self.rate).filter(|rate| !rate.is_nan())
    }

    /// Takes in the same metric's reading at the same time under other labels.
    fn join(&mut self, other: &MetricReading, metric: Metric) {
        let join = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(|a, b| metric.join(a, b));
        self.value = metric.join(self.value, other.value);
        self.increase = join(self.increase(), other.increase()).unwrap_or(f64::NAN);
        self.rate = join(self.rate(), other.rate()).unwrap_or(f64::NAN);
    }
}

impl MetricStore {
    /// Call [`MetricStore::sort`] after the last row.
    pub fn add(&mut self, row: &MetricRow) {
        let Some(metric) = row.name else { return };
        let engine = self.engines.entry(row.engine.clone()).or_default();
        engine.was_scraped |= !metric.is_sampled_by_abreast();
        if metric == Metric::GpuMemoryBytes && row.value > 0.0 {
            engine.gpus.insert(row.labels.clone());
        }
        if metric.is_histogram() {
            return;
        }
        let reading = MetricReading {
            time: row.time_ns,
            value: row.value,
            increase: row.increase.unwrap_or(f64::NAN),
            rate: row.rate.unwrap_or(f64::NAN),
        };
        let series = engine.series.entry(metric).or_default();
        match series.last_mut() {
            Some(last) if last.time == reading.time => last.join(&reading, metric),
            _ => series.push(reading),
        }
    }

    /// Rows may have come in any order, as those of merged shards do.
    pub fn sort(&mut self) {
        for (metric, series) in self.engines.values_mut().flat_map(|engine| &mut engine.series) {
            series.sort_by_key(|reading| reading.time);
            series.dedup_by(|later, earlier| {
                let is_same_time = later.time == earlier.time;
                if is_same_time {
                    earlier.join(later, *metric);
                }
                is_same_time
            });
        }
    }

    /// Drops what was scraped from an engine if it came from several replicas: the differences between their counters
    /// mean nothing, and no gauge is of the whole. Call it after [`MetricStore::sort`].
    pub fn drop_if_from_replicas(&mut self, engine: &str) {
        let Some(engine) = self.engines.get_mut(engine) else { return };
        engine.has_replicas = engine.series.iter().any(|(metric, series)| {
            let is_counter = series.iter().any(|reading| reading.increase().is_some());
            let mut detector = ReplicaDetector::default();
            is_counter && !metric.is_sampled_by_abreast() && series.iter().any(|reading| detector.add(reading.value))
        });
        if engine.has_replicas {
            engine.series.retain(|metric, _| metric.is_sampled_by_abreast());
        }
    }

    pub fn has_replicas(&self, engine: &str) -> bool {
        self.engines.get(engine).is_some_and(|engine| engine.has_replicas)
    }

    pub fn series(&self, engine: &str, metric: Metric, times: RangeInclusive<Nanos>) -> &[MetricReading] {
        let Some(series) = self.engines.get(engine).and_then(|engine| engine.series.get(&metric)) else { return &[] };
        let later = &series[series.partition_point(|reading| reading.time < *times.start())..];
        &later[..later.partition_point(|reading| reading.time <= *times.end())]
    }

    /// The metrics that an engine has a series of.
    pub fn of_engine(&self, engine: &str) -> impl Iterator<Item = Metric> {
        self.engines.get(engine).into_iter().flat_map(|engine| engine.series.keys().copied())
    }

    /// Whether the engine itself gave any metric.
    pub fn was_scraped(&self, engine: &str) -> bool {
        self.engines.get(engine).is_some_and(|engine| engine.was_scraped)
    }

    pub fn gpus_used_by(&self, engine: &str) -> Vec<&Label> {
        self.engines.get(engine).into_iter().flat_map(|engine| &engine.gpus).collect()
    }

    pub fn last_time(&self) -> Option<Nanos> {
        let series = self.engines.values().flat_map(|engine| engine.series.values());
        series.filter_map(|series| Some(series.last()?.time)).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counters_labels_add_up_in_whatever_order_their_rows_come() {
        let mut metrics = MetricStore::default();
        for (time, value, increase) in [(2, 5.0, Some(2.0)), (1, 3.0, None), (2, 7.0, None), (2, 1.0, Some(1.0))] {
            let name = Some(Metric::Requests);
            metrics.add(&MetricRow {
                engine: "a".into(),
                name,
                time_ns: Nanos(time),
                value,
                increase,
                ..MetricRow::default()
            });
        }
        metrics.sort();
        let series = metrics.series("a", Metric::Requests, Nanos(1)..=Nanos(2));
        let readings: Vec<_> = series.iter().map(|reading| (reading.value, reading.increase())).collect();
        assert_eq!(readings, [(3.0, None), (13.0, Some(3.0))]);
    }
}
