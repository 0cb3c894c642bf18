//! What a run means: figures, their intervals, and the doubts about them. The run folder is the only input, and no
//! analysis asks for an engine's name.

pub mod answers;
pub mod capacity;
pub mod cold_start;
pub mod compare;
pub mod depth;
pub mod diagnosis;
pub mod disclosure;
pub mod drift;
mod edges;
pub mod exhaustion;
pub mod explanation;
pub mod fairness;
mod flow;
mod footprint;
pub mod gauges;
pub mod greedy;
mod handicaps;
mod launches;
mod overload;
pub mod path;
pub mod ranking;
mod results;
pub mod reuse;
pub mod saturation;
pub mod scaling;
mod sections;
mod slo;
mod stalls;
pub mod stats;
pub mod sweep;
#[cfg(test)]
mod tests;
pub mod traced;
pub mod verdict;
pub mod warnings;

use serde::Serialize;

pub use flow::{PassFlow, RequestFlow};
pub use results::{LevelResult, in_flight, of as level_results};
pub use stats::{Basis, Distribution, Estimate};
pub use verdict::Verdict;
pub use warnings::{Warning, WarningKind, outcome_name};

use crate::error::Result;
use crate::model::{FORMAT, Mode, ReuseRow, Run, Status};

/// `summary.json`.
#[derive(Serialize)]
pub struct Findings {
    pub format: u32,
    pub title: String,
    pub status: Status,
    pub mode: Mode,
    pub simulated: bool,
    pub answers: Vec<answers::Answer>,
    pub warnings: Vec<Warning>,
    pub diagnoses: Vec<diagnosis::Diagnosis>,
    pub scaling: Vec<scaling::Scaling>,
    pub greedy: Vec<greedy::Agreement>,
    pub reuse: Vec<reuse::ReuseResult>,
    pub kv_exhaustion: Vec<exhaustion::Exhaustion>,
    pub depth: Vec<depth::Depth>,
    pub cold_start: Vec<cold_start::ColdStart>,
    pub ranking: Vec<ranking::Ranking>,
    pub capacity: Vec<capacity::Capacity>,
    pub drift: Vec<drift::Drift>,
    pub fairness: Vec<fairness::Check>,
    pub disclosure: Vec<disclosure::Disclosure>,
    pub results: Vec<LevelResult>,
    /// Each engine's slowest requests, the slowest of all first.
    pub slowest: Vec<explanation::Explanation>,
    /// With probes: one request's path through each engine, and what they saw at each level.
    pub paths: Vec<traced::EnginePath>,
    pub probed: Vec<traced::ProbedLevel>,
    #[serde(skip)]
    pub reuse_rows: Vec<ReuseRow>,
    /// In the order of the run's requests, and of its passes.
    #[serde(skip)]
    pub request_flows: Vec<RequestFlow>,
    #[serde(skip)]
    pub pass_flows: Vec<PassFlow>,
}

impl Findings {
    pub fn of(run: &Run) -> Result<Findings> {
        let engine_levels = results::EngineLevel::all(run);
        let mut flows = flow::Flows::read(run, &engine_levels)?;
        let _span = tracing::info_span!("find").entered();
        let results: Vec<LevelResult> =
            engine_levels.iter().map(|engine_level| engine_level.result(&mut flows)).collect();
        let drift = drift::find(run, &engine_levels);
        let mut warnings = warnings::find(run, &results, &drift);
        let traced = traced::Traced::of(run)?;
        warnings.extend(traced.warnings);
        let (reuse_rows, reuse) = reuse::find(run, &engine_levels, &traced.observed);
        let fairness = fairness::check(run, &reuse_rows);
        warnings.extend(fairness.iter().flat_map(fairness::Check::warnings));
        warnings.sort_by_key(|warning| warning.code);
        let mut findings = Findings {
            format: FORMAT,
            title: run.manifest.title.clone(),
            status: run.manifest.status,
            mode: run.manifest.mode,
            simulated: run.manifest.engines.iter().any(|engine| engine.simulated),
            answers: Vec::new(),
            warnings,
            diagnoses: Vec::new(),
            scaling: scaling::find(run, &results),
            greedy: greedy::find(run, &flows.texts),
            reuse,
            kv_exhaustion: exhaustion::find(&engine_levels, &flows, &traced.observed),
            depth: depth::find(&engine_levels, &flows.requests),
            cold_start: cold_start::find(run),
            ranking: ranking::find(run, &results),
            capacity: capacity::find(run, &results),
            drift,
            fairness,
            disclosure: disclosure::find(run, &results),
            results,
            reuse_rows,
            slowest: traced.slowest,
            paths: traced.paths,
            probed: traced.levels,
            request_flows: flows.requests,
            pass_flows: flows.passes,
        };
        findings.diagnoses = diagnosis::find(run, &findings);
        findings.answers = answers::find(run, &findings);
        Ok(findings)
    }

    /// A search sets out to find the load that misses, so there only an engine that passes at none counts.
    pub fn misses_slo(&self, run: &Run) -> bool {
        self.capacity.iter().any(|capacity| {
            let slo = capacity.failing_level.and_then(|level| run.manifest.level(level)?.slo.as_ref());
            slo.is_some_and(|slo| !slo.search || capacity.passing_level.is_none())
        })
    }

    pub fn result(&self, engine: &str, level: u32) -> Option<&LevelResult> {
        self.results.iter().find(|result| result.engine == engine && result.level == level)
    }
}
