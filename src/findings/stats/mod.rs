//! Figures with their 95% intervals. `analysis/metrics.md` states the methods, and `findings/tests/coverage.rs`
//! shows how often each interval holds the truth on queueing data.

mod estimate;
mod median;
mod quantiles;
mod sample;

pub use estimate::{Basis, Estimate, mean_and_error, sectioning_margin};
pub use median::{median, median_by};
pub use quantiles::{Z_95, t_95};
pub use sample::{Distribution, NoInterval, Percentile, Sample, distribution, samples_needed, tail_log_margin};
