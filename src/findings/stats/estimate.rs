//! Means and ratios over repeats.

use serde::Serialize;

use super::t_95;

/// Keeps the ends of an interval finite.
const MAX_LOG_MARGIN: f64 = 20.0;

/// How a figure was obtained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    Measured,
    Derived,
    Estimated,
}

/// A figure from `n` repeats.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Estimate {
    pub value: f64,
    /// The 95% interval; None with a single repeat, and for a latency while the queue is growing.
    pub interval: Option<(f64, f64)>,
    pub n: usize,
}

/// The mean, and with two or more values its standard error.
pub fn mean_and_error(values: &[f64]) -> Option<(f64, Option<f64>)> {
    let n = values.len() as f64;
    let mean = Some(values.iter().sum::<f64>() / n).filter(|mean| mean.is_finite())?;
    Some((mean, error_around(mean, values)))
}

fn error_around(centre: f64, values: &[f64]) -> Option<f64> {
    let n = values.len() as f64;
    let squares: f64 = values.iter().map(|value| (value - centre).powi(2)).sum();
    (n > 1.0).then(|| (squares / (n - 1.0) / n).sqrt())
}

/// Half the width of the 95% interval around a figure of a whole sample, from the same figure of each of its sections.
///
/// Long sections are nearly independent even where consecutive requests are not. Their spread is taken around the
/// whole sample's figure and not around their own mean, which also covers the bias of a short section's percentile.
pub fn sectioning_margin(whole: f64, sections: &[f64]) -> Option<f64> {
    let margin = error_around(whole, sections)? * t_95(sections.len() as f64 - 1.0);
    (!margin.is_nan()).then_some(margin)
}

impl Estimate {
    /// The mean of values that cannot be negative.
    pub fn of(values: &[f64]) -> Option<Estimate> {
        let (value, _) = mean_and_error(values)?;
        let interval = sectioning_margin(value, values).map(|margin| ((value - margin).max(0.0), value + margin));
        Some(Estimate { value, interval, n: values.len() })
    }

    /// A ratio of two figures, with an interval from the same ratio in each repeat. `resolution` is a relative error
    /// that is the same in every repeat, so that their spread cannot show it.
    pub fn of_ratio(value: f64, in_repeats: &[f64], resolution: f64) -> Option<Estimate> {
        if !value.is_normal() || in_repeats.is_empty() {
            return None;
        }
        let logs: Vec<f64> = in_repeats.iter().map(|ratio| ratio.ln()).collect();
        let factor =
            sectioning_margin(value.ln(), &logs).map(|margin| margin.hypot(resolution).min(MAX_LOG_MARGIN).exp());
        Some(Estimate { value, interval: factor.map(|factor| (value / factor, value * factor)), n: in_repeats.len() })
    }

    /// With room for an error that is the same in every repeat.
    pub fn widened_by(self, error: f64) -> Estimate {
        Estimate { interval: self.interval.map(|(low, high)| ((low - error).max(0.0), high + error)), ..self }
    }

    pub fn inverse(&self) -> Estimate {
        Estimate {
            value: self.value.recip(),
            interval: self.interval.map(|(low, high)| (high.recip(), low.recip())),
            n: self.n,
        }
    }
}
