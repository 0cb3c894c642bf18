//! One engine's recent metric snapshots, and the differences between them. No difference spans a restart.

use std::collections::BTreeMap;

use super::histogram::Histogram;
use crate::findings::diagnosis::{CacheTotals, DecodeSpeed, GaugeSample, Observations, TtftTail};
use crate::model::{Metric, ReplicaDetector};
use crate::replay::sampler;
use crate::time::Nanos;

/// The period that latencies, shares and diagnoses cover.
pub const RECENT_WINDOW: Nanos = Nanos::secs(60);

/// How long snapshots are kept. Thermal throttling takes minutes to show.
const RETENTION: Nanos = Nanos::secs(600);

/// Speeds are taken over at least this long, so that each holds several tokens.
const MIN_SPEED_INTERVAL: Nanos = Nanos::millis(900);

/// One scrape, with each of abreast's metrics aggregated over its labels.
#[derive(Clone, Default)]
pub struct Snapshot {
    time: Nanos,
    values: BTreeMap<Metric, f64>,
    histograms: BTreeMap<Metric, Histogram>,
    counters: BTreeMap<Metric, f64>,
}

#[derive(Default)]
pub struct MetricsHistory {
    snapshots: Vec<Snapshot>,
    /// The latest counter values, which are kept when the snapshots are cleared. A decrease means a restart.
    counters: BTreeMap<Metric, f64>,
    pub restarts: u32,
    detectors: BTreeMap<Metric, ReplicaDetector>,
    /// Then only the latest snapshot is kept, since two may be of different replicas.
    pub has_replicas: bool,
}

/// The change from one snapshot to a later one.
#[derive(Clone, Copy)]
pub struct SnapshotDelta<'a> {
    from: &'a Snapshot,
    to: &'a Snapshot,
}

/// The state of a server before its first request.
static EMPTY_SNAPSHOT: Snapshot =
    Snapshot { time: Nanos::ZERO, values: BTreeMap::new(), histograms: BTreeMap::new(), counters: BTreeMap::new() };

impl Snapshot {
    pub fn new(time: Nanos, scraped: sampler::SeriesValues) -> Snapshot {
        let mut snapshot = Snapshot { time, ..Snapshot::default() };
        for (series, value) in scraped {
            let Some(metric) = series.name else { continue };
            if series.is_counter {
                *snapshot.counters.entry(metric).or_default() += value;
            }
            if !metric.is_histogram() {
                snapshot.values.entry(metric).and_modify(|sum| *sum = metric.join(*sum, value)).or_insert(value);
            } else if let Some(bound) = upper_bound(&series.labels) {
                snapshot.histograms.entry(metric).or_default().add(bound, value);
            }
        }
        snapshot
    }

    pub fn value(&self, metric: Metric) -> Option<f64> {
        self.values.get(&metric).copied()
    }

    /// Whether it has only metrics that abreast sampled itself.
    pub fn has_no_engine_metrics(&self) -> bool {
        self.values.keys().all(|metric| *metric >= Metric::CpuSeconds) && self.histograms.is_empty()
    }

    pub fn lifetime(&self) -> SnapshotDelta<'_> {
        SnapshotDelta { from: &EMPTY_SNAPSHOT, to: self }
    }
}

fn upper_bound(labels: &str) -> Option<f64> {
    let labels: BTreeMap<String, String> = serde_json::from_str(labels).ok()?;
    labels.get("le")?.parse().ok().filter(|bound: &f64| !bound.is_nan())
}

impl SnapshotDelta<'_> {
    pub fn seconds(&self) -> f64 {
        (self.to.time - self.from.time).as_secs()
    }

    /// Some engines list a counter only once it has moved.
    pub fn increase(&self, metric: Metric) -> Option<f64> {
        Some(self.to.value(metric)? - self.from.value(metric).unwrap_or(0.0))
    }

    pub fn histogram(&self, metric: Metric) -> Option<Histogram> {
        let later = self.to.histograms.get(&metric)?;
        Some(self.from.histograms.get(&metric).map_or_else(|| later.clone(), |earlier| later.since(earlier)))
    }

    pub fn output_tokens(&self) -> Option<f64> {
        self.increase(Metric::OutputTokens).or(self.increase(Metric::FinishedOutputTokens))
    }

    /// With the cached ones, where the engine counts them.
    pub fn prompt_tokens(&self) -> Option<f64> {
        let cached = self.increase(Metric::CachedTokens).unwrap_or(0.0);
        self.increase(Metric::PromptTokens).or_else(|| Some(self.increase(Metric::ComputedPromptTokens)? + cached))
    }

    fn reuse(&self) -> Option<CacheTotals> {
        let started = self.histogram(Metric::TtftSeconds).map(|ttfts| ttfts.count());
        Some(CacheTotals {
            requests: started.or(self.increase(Metric::Requests))?,
            prompt_tokens: self.prompt_tokens()?,
            cached_tokens: self.increase(Metric::CachedTokens)?,
            ideal_tokens: None,
        })
    }

    /// Uses each bucket's bound that makes the tail look shortest, so that a long tail is never overstated.
    fn tail(&self) -> Option<TtftTail> {
        let ttfts = self.histogram(Metric::TtftSeconds)?;
        let prompts = self.histogram(Metric::PromptLengths)?;
        Some(TtftTail {
            requests: ttfts.count(),
            ttft_p50: Nanos::from_secs(ttfts.percentile(50.0)?.up_to?),
            ttft_p99: Nanos::from_secs(ttfts.percentile(99.0)?.above),
            prompt_p50: prompts.percentile(50.0)?.up_to?,
            prompt_p80: prompts.percentile(80.0)?.above,
            prompt_p99: prompts.percentile(99.0)?.above,
            explained: None,
        })
    }

    /// A step gives each running request one token, so steps are used if the engine does not count tokens as it
    /// generates them.
    fn speed(&self) -> Option<DecodeSpeed> {
        let running = |snapshot: &Snapshot| snapshot.value(Metric::Running).filter(|running| *running > 0.0);
        let requests = running(self.from)?.midpoint(running(self.to)?);
        let tokens = self.increase(Metric::OutputTokens).map(|tokens| tokens / requests);
        let tokens_per_s = tokens.or(self.increase(Metric::Steps))? / self.seconds();
        Some(DecodeSpeed { tokens_per_s, requests, prompt_tokens: None })
    }
}

impl MetricsHistory {
    pub fn check_for_replicas(&mut self, snapshot: &Snapshot) {
        for (metric, value) in &snapshot.counters {
            self.has_replicas |= self.detectors.entry(*metric).or_default().add(*value);
        }
    }

    pub fn add(&mut self, snapshot: Snapshot) {
        self.check_for_replicas(&snapshot);
        if self.has_replicas {
            self.restarts = 0;
            self.clear();
        } else if self.counters.iter().any(|(metric, before)| snapshot.counters.get(metric).unwrap_or(&0.0) < before) {
            self.restarts += 1;
            self.clear();
        }
        self.counters.clone_from(&snapshot.counters);
        // One older snapshot is kept, so that there is a difference even if the interval exceeds the retention.
        let old = self.snapshots.partition_point(|kept| kept.time < snapshot.time - RETENTION);
        self.snapshots.drain(..old.saturating_sub(1));
        self.snapshots.push(snapshot);
    }

    pub fn clear(&mut self) {
        self.snapshots.clear();
    }

    pub fn has_just_restarted(&self) -> bool {
        self.restarts > 0 && self.snapshots.len() == 1
    }

    pub fn latest(&self) -> Option<&Snapshot> {
        self.snapshots.last()
    }

    /// The snapshots of the last `length`, or the last two if that is more.
    fn last(&self, length: Nanos) -> &[Snapshot] {
        let since = self.latest().map_or(Nanos::ZERO, |latest| latest.time - length.times(1.01));
        let first = self.snapshots.partition_point(|snapshot| snapshot.time < since);
        &self.snapshots[first.min(self.snapshots.len().saturating_sub(2))..]
    }

    pub fn delta(&self, length: Nanos) -> Option<SnapshotDelta<'_>> {
        if let [from, .., to] = self.last(length) { Some(SnapshotDelta { from, to }) } else { None }
    }

    pub fn observations(&self, slots: Option<u32>) -> Observations {
        let sample = |snapshot: &Snapshot| GaugeSample {
            running: snapshot.value(Metric::Running),
            waiting: snapshot.value(Metric::Waiting),
            kv_usage: snapshot.value(Metric::KvUsage),
            gpu_usage: snapshot.value(Metric::GpuUsage),
            gpu_throttled: snapshot.value(Metric::GpuThrottled) > Some(0.0),
        };
        let recent = self.delta(RECENT_WINDOW);
        Observations {
            slots,
            gauge_samples: self.last(RECENT_WINDOW).iter().map(sample).collect(),
            preemptions: recent.and_then(|delta| delta.increase(Metric::Preemptions)).unwrap_or(0.0),
            reuse: recent.and_then(|delta| delta.reuse()),
            tail: recent.and_then(|delta| delta.tail()),
            decode_speeds: vec![self.decode_speeds()],
            ..Observations::default()
        }
    }

    /// The speeds since the engine was last idle for two snapshots in a row.
    fn decode_speeds(&self) -> Vec<DecodeSpeed> {
        let is_idle = |snapshot: &Snapshot| snapshot.value(Metric::Running) <= Some(0.0);
        let start = self.snapshots.windows(2).rposition(|pair| pair.iter().all(is_idle)).unwrap_or(0);
        let mut steps: Vec<&Snapshot> = self.snapshots[start..].iter().collect();
        steps.dedup_by(|later, earlier| later.time - earlier.time < MIN_SPEED_INTERVAL);
        steps.windows(2).filter_map(|pair| SnapshotDelta { from: pair[0], to: pair[1] }.speed()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::findings::diagnosis::{Symptom, SymptomKind};

    /// The symptoms after five minutes in which four requests run, and `counter` rises by `rate(second)`.
    fn symptoms(counter: Metric, rate: impl Fn(f64) -> f64) -> Vec<SymptomKind> {
        let (mut history, mut total) = (MetricsHistory::default(), 0.0);
        for second in 0..300 {
            total += rate(second as f64);
            let values = BTreeMap::from([(Metric::Running, 4.0), (counter, total)]);
            history.add(Snapshot { time: Nanos::secs(second), values, ..Snapshot::default() });
        }
        history.observations(None).symptoms().iter().map(Symptom::kind).collect()
    }

    #[test]
    fn a_fall_in_speed_over_minutes_is_seen_in_tokens_or_in_steps() {
        for counter in [Metric::OutputTokens, Metric::Steps] {
            assert_eq!(symptoms(counter, |second| 400.0 - second / 2.0), [SymptomKind::Slowing]);
            assert_eq!(symptoms(counter, |second| 400.0 + 50.0 * second.sin()), []);
        }
    }
}
