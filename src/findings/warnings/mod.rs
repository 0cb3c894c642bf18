//! Reasons to doubt a run's figures.

mod engine;
mod load;
mod probes;
mod run;
mod warning;

pub use warning::{Affected, Problem, Warning, WarningKind};

use super::drift::Drift;
use super::fairness::FairnessCheck;
use super::probes::ProbeFindings;
use super::results::LevelResult;
use crate::model::Run;

/// In the order of [`WarningKind`], which puts the most serious first.
pub fn find(
    run: &Run,
    results: &[LevelResult],
    drift: &[Drift],
    probes: &ProbeFindings,
    fairness: &[FairnessCheck],
) -> Vec<Warning> {
    let mut warnings = run::find(&run.manifest, fairness);
    for engine in &run.manifest.engines {
        let mut own = engine::find(run, engine, results);
        own.extend(load::find(run, engine, results, drift));
        own.extend(probes::find(engine, probes));
        warnings.extend(own.into_iter().map(|warning| Warning { engine: Some(engine.name.clone()), ..warning }));
    }
    warnings.sort_by_key(|warning| warning.problem.kind());
    warnings
}
