//! Where the KV cache runs out: the smallest cache for a load, and the heaviest load for a cache.

use super::trial::Trial;
use crate::error::Result;
use crate::model::{Cliff, Predicted, ServerSettings};
use crate::simulator::Slowdown;

/// A search ends when its two ends are within this factor.
const RESOLUTION: f64 = 1.03;

/// How far from the present cache and load it looks.
const MAX_CACHE_FACTOR: f64 = 65_536.0;
const MAX_LOAD_FACTOR: f64 = 16.0;

/// The sizes of the curve, as multiples of the smallest cache that does not fill.
const CURVE: [f64; 6] = [0.25, 0.5, 0.7, 0.85, 1.0, 1.5];

/// The factors on either side of where `holds` stops being true, starting from 1. An end is None beyond `limit`.
fn bracket(limit: f64, mut holds: impl FnMut(f64) -> Result<bool>) -> Result<(Option<f64>, Option<f64>)> {
    let (mut holding, mut failing) = (None, None);
    let mut factor: f64 = 1.0;
    while (1.0 / limit..=limit).contains(&factor) {
        *(if holds(factor)? { &mut holding } else { &mut failing }) = Some(factor);
        factor = match (holding, failing) {
            (Some(low), Some(high)) if high / low <= RESOLUTION => break,
            (Some(low), Some(high)) => f64::sqrt(low * high),
            (Some(_), None) => factor * 2.0,
            _ => factor / 2.0,
        };
    }
    Ok((holding, failing))
}

fn with_kv_tokens<'a>(trial: &Trial<'a>, tokens: f64) -> Option<Trial<'a>> {
    trial.with_settings(ServerSettings { kv_tokens: (tokens as u64).min(1 << 31), ..trial.settings })
}

/// As the engine rounds it.
fn least_kv_tokens(trial: &Trial, from: f64, slowdown: Slowdown) -> Result<Option<f64>> {
    let fills = |factor: f64| {
        with_kv_tokens(trial, from * factor)
            .map_or(Ok(true), |trial| Ok(trial.result(slowdown, None)?.fills_kv_cache()))
    };
    let (_, fitting) = bracket(MAX_CACHE_FACTOR, fills)?;
    Ok(fitting.and_then(|factor| with_kv_tokens(trial, from * factor)).map(|trial| trial.settings.pool_tokens() as f64))
}

/// Without `has_kv_size`, no load is sought.
pub fn find(trial: &Trial, engine: &str, level: u32, has_kv_size: bool) -> Result<Cliff> {
    let mut cliff = Cliff {
        engine: engine.to_owned(),
        level,
        least_kv_tokens: None,
        fitting_load: None,
        filling_load: None,
        curve: Vec::new(),
    };
    if let Some(value) = least_kv_tokens(trial, trial.settings.kv_tokens as f64, Slowdown::NONE)? {
        let mut interval = (value, value);
        let sized = with_kv_tokens(trial, value).unwrap_or_else(|| trial.clone());
        let margin = sized.margin(&sized.result(Slowdown::NONE, None)?);
        for shift in [-1.0, 1.0] {
            let other = least_kv_tokens(trial, value, margin.times(shift))?.unwrap_or(value);
            interval = (interval.0.min(other), interval.1.max(other));
        }
        cliff.least_kv_tokens = Some(Predicted { value, interval });
        for sized in CURVE.into_iter().filter_map(|factor| with_kv_tokens(trial, value * factor)) {
            if cliff.curve.last().is_none_or(|last| last.settings.pool_tokens() != sized.settings.pool_tokens()) {
                cliff.curve.push(sized.forecast(None)?.forecast);
            }
        }
    }
    if has_kv_size {
        let at = |factor: f64| {
            let has_users = trial.record.users.is_none_or(|users| f64::from(users) * factor >= 0.5);
            trial.times_the_load(factor).or_else(|| has_users.then(|| trial.clone()))
        };
        let fits = |factor: f64| {
            Ok(at(factor)
                .and_then(|loaded| loaded.result(Slowdown::NONE, None).ok())
                .is_some_and(|result| !result.fills_kv_cache()))
        };
        let (fitting, filling) = bracket(MAX_LOAD_FACTOR, fits)?;
        let label = |factor: Option<f64>| Some(at(factor?)?.level.load.to_string());
        trial.interrupt.check()?;
        cliff.fitting_load = label(fitting);
        cliff.filling_load = label(filling);
    }
    Ok(cliff)
}
