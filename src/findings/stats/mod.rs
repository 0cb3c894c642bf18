//! Figures with their 95% intervals. `analysis/metrics.md` states the methods, and `findings/tests/coverage.rs`
//! shows how often each interval holds the truth on queueing data.

mod estimate;
mod sample;

use serde::{Deserialize, Serialize};

pub use estimate::{Estimate, mean_and_error, sectioning_margin};
pub use sample::{Distribution, NoInterval, Percentile, Sample, distribution, median, tail_log_margin};

/// The 97.5th percentile of the standard normal distribution.
pub const Z_95: f64 = 1.959_964;

/// The same of Student's t, from 1 degree of freedom up.
const T_95: [f64; 12] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179];

/// How a figure was obtained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Measured,
    Derived,
    Estimated,
}

pub fn t_95(degrees: f64) -> f64 {
    T_95.get((degrees as usize).max(1) - 1).copied().unwrap_or(Z_95 + 2.6 / degrees)
}
