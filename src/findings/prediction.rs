//! A prediction against a later measurement.

use serde::Serialize;

use super::results::LevelResult;
use crate::model::{Figure, Forecast, Predicted};

#[derive(Clone, Debug, Serialize)]
pub struct PredictionError {
    pub engine: String,
    pub label: String,
    pub figure: Figure,
    pub predicted: f64,
    pub interval: (f64, f64),
    pub measured: f64,
    /// 0.02 where the prediction is 2% above the measurement.
    pub error: f64,
    pub is_in_interval: bool,
}

impl Figure {
    pub fn of(self, result: &LevelResult) -> Option<f64> {
        match self {
            Figure::OutputTokensPerS => result.throughput(),
            Figure::TtftMeanMs => Some(result.ttft_ms.as_ref()?.mean),
            Figure::TtftP99Ms => Some(result.ttft_ms.as_ref()?.p99.value),
            Figure::TpotMeanMs => Some(result.tpot_ms.as_ref()?.mean),
            Figure::EndToEndMeanMs => Some(result.end_to_end_ms.as_ref()?.mean),
        }
    }
}

/// For each figure that both have.
pub fn errors(forecast: &Forecast, measured: &LevelResult) -> Vec<PredictionError> {
    let error = |(figure, predicted): (&Figure, &Predicted)| {
        let value = figure.of(measured).filter(|value| *value > 0.0)?;
        let (low, high) = predicted.interval;
        Some(PredictionError {
            engine: measured.engine.clone(),
            label: measured.label.clone(),
            figure: *figure,
            predicted: predicted.value,
            interval: predicted.interval,
            measured: value,
            error: predicted.value / value - 1.0,
            is_in_interval: (low..=high).contains(&value),
        })
    };
    forecast.figures.iter().filter_map(error).collect()
}
