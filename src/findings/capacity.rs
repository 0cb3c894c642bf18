//! The highest load at which each engine met the service level.

use serde::Serialize;

use super::results::LevelResult;
use super::slo::SloMiss;
use super::sweep::Sweep;
use crate::model::Run;

#[derive(Clone, Debug, Serialize)]
pub struct SloCapacity {
    pub name: String,
    pub engine: String,
    /// The heaviest that passed, of those lighter than any that missed.
    pub passing_level: Option<u32>,
    /// That level's users, requests a second, or recording's speed.
    pub passing_load: Option<f64>,
    pub goodput_requests_per_s: Option<f64>,
    pub goodput_tokens_per_s: Option<f64>,
    /// The lightest that missed. None if the engine's limit lies beyond what was tried.
    pub failing_level: Option<u32>,
    pub failing_load: Option<f64>,
    pub misses: Vec<SloMiss>,
    /// That level missed only because its host refused requests, so the engine's own capacity was not reached.
    pub rate_limited: bool,
}

pub fn find(run: &Run, results: &[LevelResult]) -> Vec<SloCapacity> {
    let sweeps = Sweep::all(run, results);
    let judged = sweeps.iter().filter(|sweep| sweep.first.slo.is_some());
    judged.flat_map(|sweep| sweep.engines().into_iter().map(|engine| capacity(run, results, sweep, engine))).collect()
}

fn capacity(run: &Run, results: &[LevelResult], sweep: &Sweep, engine: &str) -> SloCapacity {
    let judged = || {
        let own = sweep
            .levels
            .iter()
            .filter_map(|level| results.iter().find(|result| result.engine == engine && result.level == *level));
        own.filter_map(|result| Some((result.level, result.slo.as_ref()?)))
    };
    let (passing, failing) = (judged().take_while(|(_, slo)| slo.passed).last(), judged().find(|(_, slo)| !slo.passed));
    let load = |level: u32| run.manifest.level(level)?.load();
    SloCapacity {
        name: sweep.name(),
        engine: engine.to_owned(),
        passing_level: passing.map(|(level, _)| level),
        passing_load: passing.and_then(|(level, _)| load(level)),
        goodput_requests_per_s: passing.and_then(|(_, slo)| slo.goodput_requests_per_s),
        goodput_tokens_per_s: passing.and_then(|(_, slo)| slo.goodput_tokens_per_s),
        failing_level: failing.map(|(level, _)| level),
        failing_load: failing.and_then(|(level, _)| load(level)),
        misses: failing.map(|(_, slo)| slo.misses.clone()).unwrap_or_default(),
        rate_limited: failing.is_some_and(|(_, slo)| slo.misses_only_by_rate_limit()),
    }
}

/// Whether the run fails its gate. With a matrix it fails only if no engine meets the SLO.
pub fn misses_slo(run: &Run, capacities: &[SloCapacity]) -> bool {
    if run.manifest.matrices.is_empty() || capacities.is_empty() {
        return capacities.iter().any(|capacity| fails(run, capacity));
    }
    !run.manifest.engines.iter().any(|engine| meets_slo(run, capacities, &engine.name))
}

/// Whether an engine was measured at every load that has an SLO, or in a search at any, and fails nowhere.
pub fn meets_slo(run: &Run, capacities: &[SloCapacity], engine: &str) -> bool {
    let own = || capacities.iter().filter(|capacity| capacity.engine == engine);
    let was_played = |level: u32, by: Option<&str>| {
        run.passes.iter().any(|pass| pass.level == level && by.is_none_or(|engine| *pass.engine == *engine))
    };
    let mut required =
        run.manifest.levels.iter().zip(0..).filter(|(level, _)| level.slo.as_ref().is_some_and(|slo| !slo.search));
    let has_every_level = required.all(|(_, level)| was_played(level, Some(engine)) || !was_played(level, None));
    has_every_level && own().next().is_some() && !own().any(|capacity| fails(run, capacity))
}

/// A search looks for the load that misses, so it fails only if no load passes.
fn fails(run: &Run, capacity: &SloCapacity) -> bool {
    let slo = capacity.failing_level.and_then(|level| run.manifest.level(level)?.slo.as_ref());
    slo.is_some_and(|slo| !slo.search || capacity.passing_level.is_none())
}
