//! Percentiles and intervals. A figure carries its sample count, and says so when that is too small.

use serde::{Deserialize, Serialize};

/// Up to this many values are kept, so their percentiles are exact. Beyond that they are binned.
const MOST_KEPT: usize = 1 << 21;

/// Bins keep this many bits of a float's fraction, so a binned value is within 0.05%.
const BIN_BITS: u32 = 10;
const BIN_SHIFT: u32 = 23 - BIN_BITS;

/// The 97.5th percentile of the standard normal distribution.
pub const Z_95: f64 = 1.959_964;

/// The same of Student's t, from 1 degree of freedom up.
const T_95: [f64; 12] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179];

/// Values of 0 or more.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    kept: Vec<f64>,
    bins: Vec<u64>,
    count: u64,
    mean: f64,
    squares: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Distribution {
    pub n: u64,
    pub mean: f64,
    pub sd: Option<f64>,
    pub min: f64,
    pub max: f64,
    pub p50: Percentile,
    pub p90: Percentile,
    pub p95: Percentile,
    pub p99: Percentile,
    /// Every whole percentile from 0 to 100, for charts.
    #[serde(skip)]
    pub curve: Vec<f64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Percentile {
    pub value: f64,
    /// The 95% interval; None with too few samples.
    pub interval: Option<(f64, f64)>,
    pub too_few_samples: bool,
}

/// A mean over repeats.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Estimate {
    pub value: f64,
    /// The 95% interval; None with a single repeat.
    pub interval: Option<(f64, f64)>,
    pub n: usize,
}

/// How a figure was come by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Measured,
    Derived,
    Estimated,
}

impl Sample {
    pub fn add(&mut self, value: f64) {
        let (value, step) = (value.max(0.0), value.max(0.0) - self.mean);
        self.count += 1;
        self.mean += step / self.count as f64;
        self.squares += step * (value - self.mean);
        self.kept.push(value);
        if self.kept.len() >= MOST_KEPT {
            self.bin();
        }
    }

    fn bin(&mut self) {
        self.bins.resize(1 << (31 - BIN_SHIFT), 0);
        self.kept.drain(..).for_each(|value| self.bins[((value as f32).abs().to_bits() >> BIN_SHIFT) as usize] += 1);
    }

    pub fn distribution(mut self) -> Option<Distribution> {
        let (n, last) = (self.count, self.count.checked_sub(1)?);
        if self.bins.is_empty() {
            self.kept.sort_unstable_by(f64::total_cmp);
        } else {
            self.bin();
            (1..self.bins.len()).for_each(|bin| self.bins[bin] += self.bins[bin - 1]);
        }
        let ranked = |rank: u64| match self.kept.get(rank.min(last) as usize) {
            Some(value) => *value,
            None => f32::from_bits(
                (self.bins.partition_point(|below| *below <= rank.min(last)) as u32) << BIN_SHIFT
                    | 1 << (BIN_SHIFT - 1),
            )
            .into(),
        };
        // The nearest rank: always a value that occurred, never one between two.
        let at = |percent: u64| ranked((n * percent).div_ceil(100).saturating_sub(1));
        let percentile = |percent: u64| {
            let share = percent as f64 / 100.0;
            let (middle, spread) = (n as f64 * share, Z_95 * (n as f64 * share * (1.0 - share)).sqrt());
            let too_few_samples = n < samples_needed(share);
            let interval = (ranked((middle - spread - 1.0).floor() as u64), ranked((middle + spread).ceil() as u64));
            Percentile { value: at(percent), interval: (!too_few_samples).then_some(interval), too_few_samples }
        };
        let [p50, p90, p95, p99] = [50, 90, 95, 99].map(percentile);
        let sd = (n > 1).then(|| (self.squares / last as f64).sqrt());
        Some(Distribution {
            n,
            mean: self.mean,
            sd,
            min: ranked(0),
            max: ranked(last),
            p50,
            p90,
            p95,
            p99,
            curve: (0..=100).map(at).collect(),
        })
    }
}

/// The fewest samples of which, with 99% confidence, one lies above that percentile.
pub fn samples_needed(share: f64) -> u64 {
    (0.01_f64.ln() / share.ln()).ceil() as u64
}

pub fn distribution(values: impl IntoIterator<Item = f64>) -> Option<Distribution> {
    let mut sample = Sample::default();
    values.into_iter().for_each(|value| sample.add(value));
    sample.distribution()
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    distribution(values).map(|distribution| distribution.p50.value)
}

pub fn t_95(degrees: f64) -> f64 {
    T_95.get((degrees as usize).max(1) - 1).copied().unwrap_or(Z_95 + 2.6 / degrees)
}

/// The mean, and with two or more values its standard error.
pub fn mean_and_error(values: &[f64]) -> Option<(f64, Option<f64>)> {
    let n = values.len() as f64;
    let mean = Some(values.iter().sum::<f64>() / n).filter(|mean| mean.is_finite())?;
    Some((
        mean,
        (n > 1.0).then(|| (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (n - 1.0) / n).sqrt()),
    ))
}

impl Estimate {
    /// Of values that cannot be negative.
    pub fn of(values: &[f64]) -> Option<Estimate> {
        let (value, error) = mean_and_error(values)?;
        let margin = error.map(|error| error * t_95(values.len() as f64 - 1.0));
        Some(Estimate {
            value,
            interval: margin.map(|margin| ((value - margin).max(0.0), value + margin)),
            n: values.len(),
        })
    }

    pub fn inverse(&self) -> Estimate {
        Estimate {
            value: self.value.recip(),
            interval: self.interval.map(|(low, high)| (high.recip(), low.recip())),
            n: self.n,
        }
    }

    /// The geometric mean of paired ratios. `resolution` is the relative error that repeating cannot show.
    pub fn of_ratios(ratios: &[f64], resolution: f64) -> Option<Estimate> {
        let (mean, error) = mean_and_error(&ratios.iter().map(|ratio| ratio.ln()).collect::<Vec<_>>())?;
        let margin = error.map(|error| (error * t_95(ratios.len() as f64 - 1.0)).hypot(resolution).min(20.0));
        Some(Estimate {
            value: mean.exp(),
            interval: margin.map(|margin| ((mean - margin).exp(), (mean + margin).exp())),
            n: ratios.len(),
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_percentile_is_a_value_that_occurred_and_a_p99_needs_459_samples() {
        let of = |n: u32| distribution((1..=n).rev().map(f64::from)).unwrap();
        assert_eq!([of(10).p50.value, of(10).p90.value, of(10).p99.value, of(200).p99.value], [5.0, 9.0, 10.0, 198.0]);
        assert!(of(458).p99.too_few_samples && of(458).p99.interval.is_none() && of(459).p99.interval.is_some());
        assert!(distribution([]).is_none());
    }

    #[test]
    fn binned_percentiles_stay_within_their_stated_error() {
        let binned = distribution((1..=3_000_000).map(f64::from)).unwrap();
        assert!((binned.p50.value / 1.5e6 - 1.0).abs() < 5e-4 && (binned.p99.value / 2.97e6 - 1.0).abs() < 5e-4);
    }

    #[test]
    fn intervals_hold_the_truth_about_95_times_in_100() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let holds = |interval: Option<(f64, f64)>, truth: f64| {
            interval.is_some_and(|(low, high)| (low..=high).contains(&truth))
        };
        let medians = (0..1000)
            .filter(|_| holds(distribution((0..200).map(|_| random.random())).unwrap().p50.interval, 0.5))
            .count();
        let mut ratio = || 1.5 * (0.1 * random.sample::<f64, _>(rand_distr::StandardNormal)).exp();
        let ratios = (0..1000)
            .filter(|_| holds(Estimate::of_ratios(&[ratio(), ratio(), ratio()], 0.0).unwrap().interval, 1.5))
            .count();
        assert!((930..=985).contains(&medians) && (925..=975).contains(&ratios), "{medians}, {ratios}");
    }
}
