//! Warnings that an engine was not in a steady state: it was overloaded, it stalled, its speed drifted, or the window
//! was too short.

use super::warning::{Problem, Warning};
use crate::findings::drift::Drift;
use crate::findings::results::LevelResult;
use crate::model::{EngineRecord, LevelRole, Run};

pub fn find(run: &Run, engine: &EngineRecord, results: &[LevelResult], drift: &[Drift]) -> Vec<Warning> {
    let own = results.iter().filter(|result| result.engine == engine.name);
    let judged = own.filter(|result| run.manifest.role(result.level) != LevelRole::Overload);
    // A queue that grew behind a stall says nothing of the engine's capacity.
    let (with_stalls, steady): (Vec<&LevelResult>, Vec<&LevelResult>) = judged.partition(|result| result.has_stalled());
    let drift = drift.iter().find(|drift| drift.engine == engine.name);
    let drifted = drift.map(|drift| Warning::new(Problem::Drift(drift.clone())));
    let warnings = [stalled(&with_stalls), overloaded(&steady), still_filling(&steady), window_edges(&steady), drifted];
    warnings.into_iter().flatten().collect()
}

fn warning_at(results: &[&LevelResult], problem: Problem) -> Warning {
    Warning::at(results.iter().map(|result| result.level), problem)
}

fn stalled(results: &[&LevelResult]) -> Option<Warning> {
    let stalls = results.iter().filter_map(|result| Some((result.level, result.stalls.as_ref()?)));
    let (level, worst) = stalls.max_by(|a, b| a.1.share.total_cmp(&b.1.share))?;
    Some(warning_at(results, Problem::Stalled { level, stalls: worst.clone() }))
}

fn overloaded(results: &[&LevelResult]) -> Option<Warning> {
    let overloaded: Vec<&LevelResult> = results.iter().copied().filter(|result| result.is_overloaded()).collect();
    let overloads = overloaded.iter().filter_map(|result| Some((result, result.overload.clone()?)));
    let (lightest, overload) = overloads.min_by(|a, b| a.1.arrivals_per_s.total_cmp(&b.1.arrivals_per_s))?;
    let problem = Problem::Overloaded { level: lightest.level, overload, served_per_s: lightest.served_per_s() };
    Some(warning_at(&overloaded, problem))
}

fn still_filling(results: &[&LevelResult]) -> Option<Warning> {
    let is_filling = |result: &&LevelResult| result.overload.is_some() && !result.is_overloaded();
    let filling: Vec<&LevelResult> = results.iter().copied().filter(is_filling).collect();
    (!filling.is_empty()).then(|| warning_at(&filling, Problem::StillFilling))
}

fn window_edges(results: &[&LevelResult]) -> Option<Warning> {
    let affected: Vec<&LevelResult> = results.iter().copied().filter(|result| result.depends_on_edges()).collect();
    let worst = affected.iter().max_by(|a, b| a.edge_error().abs().total_cmp(&b.edge_error().abs()))?;
    let (counted, spread) = worst.throughput().zip(worst.spread_output_tokens_per_s)?;
    Some(warning_at(&affected, Problem::WindowEdges { level: worst.level, counted, spread }))
}
