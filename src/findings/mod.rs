//! What a run means: figures, their intervals, and the doubts about them. The run folder is the only input, and no
//! analysis asks for an engine's name.

pub mod compare;
pub mod diagnosis;
mod flow;
pub mod gauges;
mod results;
mod slo;
pub mod stats;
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
