//! Percentiles of a series of latencies, with intervals that allow for correlation between consecutive values.

use std::cmp::Ordering;

use serde::Serialize;

use super::{Z_95, sectioning_margin};

/// Up to this many values are kept, so their percentiles are exact. Beyond that they are binned.
const MAX_EXACT_SAMPLES: u64 = 1 << 20;

/// Bins keep this many bits of a float's fraction, so a binned value is within 0.05%.
const BIN_BITS: u32 = 10;
const BIN_SHIFT: u32 = 23 - BIN_BITS;

/// A run that happened to miss a queue's rare long busy periods has a low tail and also a low spread. This factor on
/// the tail's standard error is the smallest that gave 90% coverage on simulated queues at 80% load.
const TAIL_ALLOWANCE: f64 = 1.5;

/// An interval whose upper end is extrapolated to more than this many times the observed tail is left out.
const MAX_TAIL_FACTOR: f64 = 30.0;

/// The fewest requests of an open loop that give a p50, p90, p95 and p99 an interval. In fewer, a queue at 80% load often
/// looks like a lightly loaded one, and no method can tell.
const MIN_QUEUEING_SAMPLES: [u64; 4] = [40, 160, 240, 459];

/// Latencies whose p90 is within this factor of their p10 show that nothing queued.
const UNQUEUED_SPREAD: f64 = 1.25;

/// Values of 0 or more, added in order of time, each to a section of the series.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    sections: Vec<Values>,
    count: u64,
    mean: f64,
    squared_deviations: f64,
    last: f64,
    /// Summed over consecutive values.
    squared_steps: f64,
}

#[derive(Clone, Debug, Default)]
struct Values {
    exact: Vec<f64>,
    /// Empty until the sample outgrows its exact values. Counts in each bin, and after `sort` the counts up to it.
    bins: Vec<u32>,
    count: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Distribution {
    pub n: u64,
    /// The effective sample size, from the correlation of consecutive samples.
    pub effective_n: f64,
    pub mean: f64,
    pub sd: Option<f64>,
    pub min: f64,
    pub max: f64,
    pub p50: Percentile,
    pub p90: Percentile,
    pub p95: Percentile,
    pub p99: Percentile,
    /// Those that `--percentiles` asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub percentiles: Vec<OtherPercentile>,
    /// Every whole percentile from 0 to 100, for charts.
    #[serde(skip)]
    pub curve: Vec<f64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Percentile {
    pub value: f64,
    /// The 95% interval.
    pub interval: Option<(f64, f64)>,
    pub too_few_samples: bool,
    pub no_interval: Option<NoInterval>,
}

/// It has no interval, since the method is tested only for the usual percentiles.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct OtherPercentile {
    pub percent: f64,
    pub value: f64,
    pub too_few_samples: bool,
}

/// Why a percentile has no interval.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NoInterval {
    TooFewSamples,
    /// There would be enough samples if they were independent.
    Correlated,
    /// The latency has no steady value: it depends on how long the level ran.
    QueueGrowing,
}

impl Sample {
    pub fn add(&mut self, section: usize, value: f64) {
        let value = value.max(0.0);
        if self.count > 0 {
            self.squared_steps += (value - self.last).powi(2);
        }
        self.last = value;
        self.count += 1;
        let deviation = value - self.mean;
        self.mean += deviation / self.count as f64;
        self.squared_deviations += deviation * (value - self.mean);
        if section >= self.sections.len() {
            self.sections.resize_with(section + 1, Values::default);
        }
        let values = &mut self.sections[section];
        values.count += 1;
        match self.count.cmp(&MAX_EXACT_SAMPLES) {
            Ordering::Less => values.exact.push(value),
            Ordering::Equal => {
                values.exact.push(value);
                self.sections.iter_mut().for_each(Values::bin);
            }
            Ordering::Greater => values.add_to_bin(value),
        }
    }

    /// The effective sample size, from the correlation between consecutive values.
    fn effective_count(&self) -> f64 {
        let correlation = 1.0 - self.squared_steps / (2.0 * self.squared_deviations);
        let correlation = if correlation.is_nan() { 0.0 } else { correlation.clamp(0.0, 1.0) };
        (self.count as f64 * (1.0 - correlation) / (1.0 + correlation)).max(1.0)
    }

    pub fn distribution(self) -> Option<Distribution> {
        self.distribution_with(&[])
    }

    pub fn distribution_with(mut self, other_percents: &[f64]) -> Option<Distribution> {
        let last_rank = self.count.checked_sub(1)?;
        let effective_count = self.effective_count();
        self.sections.retain(|section| section.count > 0);
        let mut whole = Values::joined(&self.sections);
        whole.sort();
        // A single section is the whole, and gives no interval.
        let sections = if self.sections.len() > 1 { &mut self.sections[..] } else { &mut [] };
        sections.iter_mut().for_each(Values::sort);
        let [p50, p90, p95, p99] =
            [50, 90, 95, 99].map(|percent| percentile(percent, &whole, sections, effective_count));
        Some(Distribution {
            n: self.count,
            effective_n: effective_count,
            mean: self.mean,
            sd: (last_rank > 0).then(|| (self.squared_deviations / last_rank as f64).sqrt()),
            min: whole.at_rank(0),
            max: whole.at_rank(last_rank),
            p50,
            p90,
            p95,
            p99,
            percentiles: other_percents.iter().map(|percent| whole.other_percentile(*percent)).collect(),
            curve: (0..=100).map(|percent| whole.at_percent(percent)).collect(),
        })
    }
}

impl Values {
    fn bin(&mut self) {
        for value in std::mem::take(&mut self.exact) {
            self.add_to_bin(value);
        }
    }

    fn add_to_bin(&mut self, value: f64) {
        if self.bins.is_empty() {
            // Zeroed memory takes no room until it is written, and few bins are.
            self.bins = vec![0; 1 << (31 - BIN_SHIFT)];
        }
        let bin = &mut self.bins[((value as f32).abs().to_bits() >> BIN_SHIFT) as usize];
        *bin = bin.saturating_add(1);
    }

    fn joined(sections: &[Values]) -> Values {
        let mut whole = Values::default();
        for section in sections {
            whole.count += section.count;
            whole.exact.extend(&section.exact);
            whole.bins.resize(section.bins.len(), 0);
            for (sum, count) in whole.bins.iter_mut().zip(&section.bins) {
                *sum = sum.saturating_add(*count);
            }
        }
        whole
    }

    fn sort(&mut self) {
        self.exact.sort_unstable_by(f64::total_cmp);
        for bin in 1..self.bins.len() {
            self.bins[bin] = self.bins[bin].saturating_add(self.bins[bin - 1]);
        }
    }

    fn at_rank(&self, rank: u64) -> f64 {
        let rank = rank.min(self.count - 1);
        if self.bins.is_empty() {
            return self.exact[rank as usize];
        }
        let bin = self.bins.partition_point(|up_to| u64::from(*up_to) <= rank) as u32;
        f32::from_bits(bin << BIN_SHIFT | 1 << (BIN_SHIFT - 1)).into()
    }

    /// The nearest rank: always a value that occurred, never one between two.
    fn at_percent(&self, percent: u64) -> f64 {
        self.at_rank((self.count * percent).div_ceil(100).saturating_sub(1))
    }

    /// The nearest rank, in whole thousandths of a percent so that no rounding error moves it.
    fn other_percentile(&self, percent: f64) -> OtherPercentile {
        let thousandths = (percent.clamp(0.0, 100.0) * 1000.0).round() as u64;
        let value = self.at_rank((self.count * thousandths).div_ceil(100_000).saturating_sub(1));
        OtherPercentile { percent, value, too_few_samples: self.count < samples_needed(percent) }
    }
}

fn percentile(percent: u64, whole: &Values, sections: &[Values], effective_count: f64) -> Percentile {
    let too_few_samples = whole.count < samples_needed(percent as f64);
    let interval = if too_few_samples { None } else { interval(percent, whole, sections, effective_count) };
    let reason = if too_few_samples { NoInterval::TooFewSamples } else { NoInterval::Correlated };
    Percentile {
        value: whole.at_percent(percent),
        interval,
        too_few_samples,
        no_interval: interval.is_none().then_some(reason),
    }
}

/// The smallest interval that holds three others, each of which fails in a case where another holds.
fn interval(percent: u64, whole: &Values, sections: &[Values], effective_count: f64) -> Option<(f64, f64)> {
    let (value, share) = (whole.at_percent(percent), percent as f64 / 100.0);

    // The spread between sections sees slow swings, such as drift, but few sections can agree by chance.
    let log = |value: f64| value.max(1e-9).ln();
    let in_sections: Vec<f64> = sections.iter().map(|section| log(section.at_percent(percent))).collect();
    let factor = sectioning_margin(log(value), &in_sections)?.exp();

    // Order statistics need no assumption about the shape, but never reach beyond the values that occurred.
    let spread = Z_95 * (share * (1.0 - share) / effective_count).sqrt();
    let count = whole.count as f64;
    let low = whole.at_rank((count * (share - spread) - 1.0).floor() as u64);
    let high = whole.at_rank((count * (share + spread)).ceil() as u64);

    // A queue's waits have an exponential tail, which says how far beyond those values the percentile may lie.
    let base = whole.at_percent(10);
    let tail_factor = tail_log_margin(share, effective_count).exp();
    let extrapolated = base + (value - base) * tail_factor;

    let is_too_wide = tail_factor > MAX_TAIL_FACTOR && extrapolated > 2.0 * value;
    (!is_too_wide).then_some((low.min(value / factor), high.max(value * factor).max(extrapolated)))
}

/// Half the width of the interval of the logarithm of how far a percentile lies above the p10, in an exponential tail.
pub fn tail_log_margin(share: f64, effective_count: f64) -> f64 {
    let relative_error = (share / (1.0 - share) / effective_count).sqrt() / (0.9 / (1.0 - share)).ln();
    TAIL_ALLOWANCE * Z_95 * relative_error
}

impl Distribution {
    fn percentiles(&mut self) -> [&mut Percentile; 4] {
        [&mut self.p50, &mut self.p90, &mut self.p95, &mut self.p99]
    }

    pub fn withhold_intervals(&mut self, reason: NoInterval) {
        for percentile in self.percentiles() {
            percentile.interval = None;
            percentile.no_interval = Some(reason);
        }
    }

    /// Withholds the intervals for which an open loop's requests were too few.
    pub fn allow_for_queueing(&mut self) {
        if self.curve[90] <= UNQUEUED_SPREAD * self.curve[10] {
            return;
        }
        let n = self.n;
        for (percentile, needed) in self.percentiles().into_iter().zip(MIN_QUEUEING_SAMPLES) {
            if n < needed && percentile.interval.take().is_some() {
                percentile.no_interval = Some(NoInterval::Correlated);
            }
        }
    }
}

/// The fewest independent samples of which, with 99% confidence, one lies beyond that percentile.
pub fn samples_needed(percent: f64) -> u64 {
    let share = percent.max(100.0 - percent) / 100.0;
    (0.01_f64.ln() / share.ln()).ceil() as u64
}

/// Without intervals.
pub fn distribution(values: impl IntoIterator<Item = f64>) -> Option<Distribution> {
    let mut sample = Sample::default();
    values.into_iter().for_each(|value| sample.add(0, value));
    sample.distribution()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_a_value_that_occurred_and_a_p99_needs_459_samples() {
        let of = |n: u32| distribution((1..=n).rev().map(f64::from)).unwrap();
        assert_eq!([of(10).p50.value, of(10).p90.value, of(10).p99.value, of(200).p99.value], [5.0, 9.0, 10.0, 198.0]);
        assert_eq!([of(458).p99.too_few_samples, of(459).p99.too_few_samples], [true, false]);
        assert!(distribution([]).is_none());
    }

    #[test]
    fn other_percentiles_are_at_the_nearest_rank() {
        let mut sample = Sample::default();
        (1..=1000).for_each(|value| sample.add(0, value.into()));
        let found = sample.distribution_with(&[0.1, 7.0, 99.9]).unwrap().percentiles;
        let found: Vec<_> = found.iter().map(|found| (found.value, found.too_few_samples)).collect();
        assert_eq!(found, [(1.0, true), (70.0, false), (999.0, true)]);
    }

    #[test]
    fn binned_percentiles_stay_within_their_stated_error() {
        let mut sample = Sample::default();
        (0..3_000_000_u32).for_each(|index| sample.add(index as usize / 750_000, f64::from(index + 1)));
        let binned = sample.distribution().unwrap();
        assert!((binned.p50.value / 1.5e6 - 1.0).abs() < 5e-4 && (binned.p99.value / 2.97e6 - 1.0).abs() < 5e-4);
    }
}
