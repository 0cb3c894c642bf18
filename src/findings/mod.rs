//! What a run means: figures, their intervals, and the doubts about them. The run folder is the only input, and no
//! analysis asks for an engine's name.

pub mod compare;
pub mod diagnosis;
pub mod explanation;
mod flow;
pub mod gauges;
pub mod path;
mod results;
mod slo;
pub mod stats;
pub mod traced;
pub mod warnings;

use serde::Serialize;

pub use flow::{PassFlow, RequestFlow};
pub use results::{LevelResult, in_flight};
pub use stats::{Basis, Distribution, Estimate};
pub use warnings::{Doubt, Warning, outcome_name};

use crate::error::Result;
use crate::tables::{FORMAT, Mode, Run, Status};

/// `summary.json`.
#[derive(Serialize)]
pub struct Findings {
    pub format: u32,
    pub title: String,
    pub status: Status,
    pub mode: Mode,
    pub simulated: bool,
    pub warnings: Vec<Warning>,
    pub diagnoses: Vec<diagnosis::Diagnosis>,
    pub results: Vec<LevelResult>,
    /// Each engine's slowest requests, the slowest of all first.
    pub slowest: Vec<explanation::Explanation>,
    /// With probes: one request's path through each engine, and what they saw at each level.
    pub paths: Vec<traced::EnginePath>,
    pub probed: Vec<traced::ProbedLevel>,
    /// What probes saw the engine decide about each of the run's requests, in their order, where they can be trusted.
    #[serde(skip)]
    pub observed: Vec<Option<path::Facts>>,
    /// In the order of the run's requests, and of its passes.
    #[serde(skip)]
    pub request_flows: Vec<RequestFlow>,
    #[serde(skip)]
    pub pass_flows: Vec<PassFlow>,
}

impl Findings {
    pub fn of(run: &Run) -> Result<Findings> {
        let mut flows = flow::Flows::read(run)?;
        let _span = tracing::info_span!("find").entered();
        let cells = results::Cell::all(run);
        let results: Vec<LevelResult> = cells.iter().map(|cell| cell.result(&mut flows)).collect();
        let mut warnings = warnings::find(run, &results);
        let traced = traced::Traced::of(run)?;
        warnings.extend(traced.warnings);
        warnings.sort_by_key(|warning| warning.code);
        let mut findings = Findings {
            format: FORMAT,
            title: run.manifest.title.clone(),
            status: run.manifest.status,
            mode: run.manifest.mode,
            simulated: run.manifest.engines.iter().any(|engine| engine.simulated),
            warnings,
            diagnoses: Vec::new(),
            results,
            slowest: traced.slowest,
            paths: traced.paths,
            probed: traced.levels,
            observed: traced.observed,
            request_flows: flows.requests,
            pass_flows: flows.passes,
        };
        findings.diagnoses = diagnosis::find(run, &findings);
        Ok(findings)
    }

    pub fn result(&self, engine: &str, level: u32) -> Option<&LevelResult> {
        self.results.iter().find(|result| result.engine == engine && result.level == level)
    }
}
