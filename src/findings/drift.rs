//! Whether an engine's speed changed from one repeat to another, at the same loads.

use std::collections::BTreeMap;

use serde::Serialize;

use super::engine_level::EngineLevel;
use super::stats::{mean_and_error, median, t_95};
use crate::model::{PassRow, RequestRow, Run};

const MIN_DRIFT: f64 = 1.1;

/// The fastest and the slowest repeat are picked after the fact, so their difference must clear a wider margin than
/// that of two repeats named beforehand. This is the studentized range over Student's t for up to five repeats.
const RANGE_ALLOWANCE: f64 = 1.5;

#[derive(Clone, Debug, Serialize)]
pub struct Drift {
    pub engine: String,
    pub levels: Vec<u32>,
    pub fastest_repeat: u32,
    pub slowest_repeat: u32,
    /// The slowest repeat's TPOT over the fastest's: the geometric mean over the levels.
    pub tpot_ratio: f64,
}

pub fn find(run: &Run) -> Vec<Drift> {
    let engine_levels = EngineLevel::all(run);
    let of_engine = |engine: &str| {
        let own: Vec<&EngineLevel> =
            engine_levels.iter().filter(|engine_level| **engine_level.engine == *engine).collect();
        drift(engine, &own)
    };
    run.manifest.engines.iter().filter_map(|engine| of_engine(&engine.name)).collect()
}

fn drift(engine: &str, engine_levels: &[&EngineLevel]) -> Option<Drift> {
    // By repeat: the logarithm of the TPOT in each half of each pass, less its level's mean.
    let mut deviations: BTreeMap<u32, Vec<f64>> = BTreeMap::new();
    let mut levels = Vec::new();
    for engine_level in engine_levels {
        let passes: Vec<&PassRow> =
            engine_level.passes.iter().map(|(_, pass)| *pass).filter(|pass| pass.complete).collect();
        let logs: Vec<(u32, f64)> = passes.iter().flat_map(|pass| log_tpots(engine_level.run, pass)).collect();
        if logs.iter().all(|(repeat, _)| *repeat == logs[0].0) {
            continue;
        }
        let level_mean = logs.iter().map(|(_, log)| log).sum::<f64>() / logs.len() as f64;
        for (repeat, log) in logs {
            deviations.entry(repeat).or_default().push(log - level_mean);
        }
        levels.push(engine_level.level);
    }
    let mut means = Vec::new();
    let (mut squares, mut degrees) = (0.0, 0.0);
    for (repeat, values) in &deviations {
        let (mean, _) = mean_and_error(values)?;
        squares += values.iter().map(|value| (value - mean).powi(2)).sum::<f64>();
        degrees += values.len() as f64 - 1.0;
        means.push((*repeat, mean, values.len() as f64));
    }
    // Each level's mean took one degree of freedom, of which the repeats' means account for one.
    degrees -= levels.len() as f64 - 1.0;
    let (fastest_repeat, low, low_count) = means.iter().copied().min_by(|a, b| a.1.total_cmp(&b.1))?;
    let (slowest_repeat, high, high_count) = means.iter().copied().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let error = (squares / degrees * (1.0 / low_count + 1.0 / high_count)).sqrt();
    let is_real = degrees >= 1.0 && high - low > RANGE_ALLOWANCE * t_95(degrees) * error;
    let tpot_ratio = (high - low).exp();
    (is_real && tpot_ratio >= MIN_DRIFT).then(|| Drift {
        engine: engine.to_owned(),
        levels,
        fastest_repeat,
        slowest_repeat,
        tpot_ratio,
    })
}

/// The median TPOT in each half of a pass. Requests that all ran at once are one sample, not two.
fn log_tpots(run: &Run, pass: &PassRow) -> Vec<(u32, f64)> {
    let requests = run.requests_of(pass).1.iter();
    let timed: Vec<&RequestRow> = requests.filter(|request| request.counts_for_latency()).collect();
    let ran_at_once = timed.first().zip(timed.last()).is_none_or(|(first, last)| last.due_ns < first.last_seen());
    let part_length = if ran_at_once { timed.len() } else { timed.len().div_ceil(2) };
    let log_tpot = |part: &[&RequestRow]| {
        let tpot = median(part.iter().filter_map(|request| Some(request.tpot()?.as_secs())))?;
        Some((pass.repeat, tpot.max(1e-9).ln()))
    };
    timed.chunks(part_length.max(1)).filter_map(log_tpot).collect()
}
