//! The quantiles that bound a two-sided 95% interval.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// The 97.5th percentile of the standard normal distribution.
pub const Z_95: f64 = 1.959_964;

/// The 97.5th percentile of Student's t, to the three decimals of printed tables.
pub fn t_95(degrees_of_freedom: f64) -> f64 {
    let distribution = StudentsT::new(0.0, 1.0, degrees_of_freedom.max(1.0));
    let quantile = distribution.map_or(Z_95, |distribution| distribution.inverse_cdf(0.975));
    (quantile * 1e3).round() / 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn students_t_matches_the_printed_table() {
        assert_eq!([1.0, 2.0, 3.0, 9.0, 12.0, 30.0].map(t_95), [12.706, 4.303, 3.182, 2.262, 2.179, 2.042]);
    }
}
