//! One engine's recent readings: the differences between them, and the signs in them. No difference spans a restart.

use std::collections::BTreeMap;

use super::histogram::Histogram;
use crate::findings::diagnosis::{Moment, Pace, Reuse, Signs, Tail};
use crate::model::Metric;
use crate::replay::sampler;
use crate::time::Nanos;

/// Latencies, shares and symptoms are of this long a past.
pub const RECENT: Nanos = Nanos::secs(60);

/// A device takes minutes to heat up.
const KEPT: Nanos = Nanos::secs(600);

/// Speeds are taken over at least this long, so that each holds several tokens.
const PACE_STEP: Nanos = Nanos::millis(900);

/// One scrape, with each of our metrics joined over its labels.
#[derive(Clone, Default)]
pub struct Reading {
    time: Nanos,
    values: BTreeMap<Metric, f64>,
    histograms: BTreeMap<Metric, Histogram>,
    counters: BTreeMap<Metric, f64>,
}

#[derive(Default)]
pub struct History {
    readings: Vec<Reading>,
    /// The last that were seen, also across a break.
    counters: BTreeMap<Metric, f64>,
    pub restarts: u32,
}

/// What happened from one reading to a later one.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    from: &'a Reading,
    to: &'a Reading,
}

/// The state of a server before its first request.
static NOTHING: Reading =
    Reading { time: Nanos::ZERO, values: BTreeMap::new(), histograms: BTreeMap::new(), counters: BTreeMap::new() };

impl Reading {
    pub fn new(time: Nanos, scraped: sampler::Reading) -> Reading {
        let mut reading = Reading { time, ..Reading::default() };
        for (series, value) in scraped {
            let Some(metric) = series.name else { continue };
            if series.is_counter {
                *reading.counters.entry(metric).or_default() += value;
            }
            if !metric.is_histogram() {
                reading.values.entry(metric).and_modify(|sum| *sum = metric.join(*sum, value)).or_insert(value);
            } else if let Some(bound) = upper_bound(&series.labels) {
                reading.histograms.entry(metric).or_default().add(bound, value);
            }
        }
        reading
    }

    pub fn value(&self, metric: Metric) -> Option<f64> {
        self.values.get(&metric).copied()
    }

    /// Whether the engine gave none of its own.
    pub fn is_bare(&self) -> bool {
        self.values.keys().all(|metric| *metric >= Metric::CpuSeconds) && self.histograms.is_empty()
    }

    pub fn lifetime(&self) -> Span<'_> {
        Span { from: &NOTHING, to: self }
    }
}

fn upper_bound(labels: &str) -> Option<f64> {
    let labels: BTreeMap<String, String> = serde_json::from_str(labels).ok()?;
    labels.get("le")?.parse().ok().filter(|bound: &f64| !bound.is_nan())
}

impl Span<'_> {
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

    fn reuse(&self) -> Option<Reuse> {
        let started = self.histogram(Metric::TtftSeconds).map(|ttfts| ttfts.count());
        Some(Reuse {
            requests: started.or(self.increase(Metric::Requests))?,
            prompt_tokens: self.prompt_tokens()?,
            cached_tokens: self.increase(Metric::CachedTokens)?,
            ideal_tokens: None,
        })
    }

    /// Of each bucket it takes the bound that makes the tail shortest.
    fn tail(&self) -> Option<Tail> {
        let (ttfts, prompts) = (self.histogram(Metric::TtftSeconds)?, self.histogram(Metric::PromptLengths)?);
        Some(Tail {
            requests: ttfts.count(),
            ttft_p50: Nanos::from_secs(ttfts.percentile(50.0)?.up_to?),
            ttft_p99: Nanos::from_secs(ttfts.percentile(99.0)?.above),
            prompt_p50: prompts.percentile(50.0)?.up_to?,
            prompt_p80: prompts.percentile(80.0)?.above,
            prompt_p99: prompts.percentile(99.0)?.above,
            explained: None,
        })
    }

    /// A step gives each running request one token, so steps stand in where tokens are not counted as they come.
    fn pace(&self) -> Option<Pace> {
        let running = |reading: &Reading| reading.value(Metric::Running).filter(|running| *running > 0.0);
        let requests = running(self.from)?.midpoint(running(self.to)?);
        let tokens = self.increase(Metric::OutputTokens).map(|tokens| tokens / requests);
        let tokens_per_s = tokens.or(self.increase(Metric::Steps))? / self.seconds();
        Some(Pace { tokens_per_s, requests, prompt_tokens: None })
    }
}

impl History {
    pub fn add(&mut self, reading: Reading) {
        if self.counters.iter().any(|(metric, before)| reading.counters.get(metric).unwrap_or(&0.0) < before) {
            self.restarts += 1;
            self.break_off();
        }
        self.counters.clone_from(&reading.counters);
        // One reading from before the kept time stays, so that there is a difference however long the interval is.
        let old = self.readings.partition_point(|kept| kept.time < reading.time - KEPT);
        self.readings.drain(..old.saturating_sub(1));
        self.readings.push(reading);
    }

    pub fn break_off(&mut self) {
        self.readings.clear();
    }

    pub fn has_just_restarted(&self) -> bool {
        self.restarts > 0 && self.readings.len() == 1
    }

    pub fn latest(&self) -> Option<&Reading> {
        self.readings.last()
    }

    /// The readings of the last `length`, and at least two if there are as many.
    fn last(&self, length: Nanos) -> &[Reading] {
        let since = self.latest().map_or(Nanos::ZERO, |latest| latest.time - length.times(1.01));
        let first = self.readings.partition_point(|reading| reading.time < since);
        &self.readings[first.min(self.readings.len().saturating_sub(2))..]
    }

    pub fn span(&self, length: Nanos) -> Option<Span<'_>> {
        if let [from, .., to] = self.last(length) { Some(Span { from, to }) } else { None }
    }

    pub fn signs(&self, slots: Option<u32>) -> Signs {
        let moment = |reading: &Reading| Moment {
            running: reading.value(Metric::Running),
            waiting: reading.value(Metric::Waiting),
            kv_usage: reading.value(Metric::KvUsage),
            gpu_usage: reading.value(Metric::GpuUsage),
            gpu_throttled: reading.value(Metric::GpuThrottled) > Some(0.0),
        };
        let recent = self.span(RECENT);
        Signs {
            slots,
            moments: self.last(RECENT).iter().map(moment).collect(),
            preemptions: recent.and_then(|span| span.increase(Metric::Preemptions)).unwrap_or(0.0),
            reuse: recent.and_then(|span| span.reuse()),
            tail: recent.and_then(|span| span.tail()),
            paces: vec![self.paces()],
            ..Signs::default()
        }
    }

    /// Of the stretch in which requests have been running until now. One reading without any does not end it.
    fn paces(&self) -> Vec<Pace> {
        let is_idle = |reading: &Reading| reading.value(Metric::Running) <= Some(0.0);
        let start = self.readings.windows(2).rposition(|pair| pair.iter().all(is_idle)).unwrap_or(0);
        let mut steps: Vec<&Reading> = self.readings[start..].iter().collect();
        steps.dedup_by(|later, earlier| later.time - earlier.time < PACE_STEP);
        steps.windows(2).filter_map(|pair| Span { from: pair[0], to: pair[1] }.pace()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::findings::diagnosis::Symptom;

    /// The symptoms after five minutes in which four requests run, and `counter` rises by `rate(second)`.
    fn symptoms(counter: Metric, rate: impl Fn(f64) -> f64) -> Vec<Symptom> {
        let (mut history, mut total) = (History::default(), 0.0);
        for second in 0..300 {
            total += rate(second as f64);
            let values = BTreeMap::from([(Metric::Running, 4.0), (counter, total)]);
            history.add(Reading { time: Nanos::secs(second), values, ..Reading::default() });
        }
        history.signs(None).diagnose("engine", &BTreeMap::new()).iter().map(|diagnosis| diagnosis.code).collect()
    }

    #[test]
    fn a_fall_in_speed_over_minutes_is_seen_in_tokens_or_in_steps() {
        for counter in [Metric::OutputTokens, Metric::Steps] {
            assert_eq!(symptoms(counter, |second| 400.0 - second / 2.0), [Symptom::Slowing]);
            assert_eq!(symptoms(counter, |second| 400.0 + 50.0 * second.sin()), []);
        }
    }
}
