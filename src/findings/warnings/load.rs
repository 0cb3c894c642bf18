//! Warnings that an engine was not in a steady state: it was overloaded, it stalled, or its speed drifted.

use super::{Doubt, Warning};
use crate::findings::LevelResult;
use crate::findings::drift::Drift;
use crate::tables::Run;
use crate::text::{counted, figure, percent};
use crate::time::Nanos;

pub fn find(run: &Run, results: &[LevelResult], drift: &[Drift]) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for engine in &run.manifest.engines {
        let is_own = |result: &&LevelResult| {
            result.engine == engine.name && run.manifest.level(result.level).is_some_and(|level| !level.overload)
        };
        let own: Vec<&LevelResult> = results.iter().filter(is_own).collect();
        let drifted = drift.iter().find(|drift| drift.engine == engine.name).map(drifted);
        for warning in [stalled(&own), overloaded(&own), drifted].into_iter().flatten() {
            warnings.push(Warning { engine: Some(engine.name.clone()), ..warning });
        }
    }
    warnings
}

/// Names the level that the figures are of, where the warning is about several.
fn example(result: &LevelResult, levels: usize) -> String {
    if levels > 1 { format!("at {}, ", result.label) } else { String::new() }
}

fn stalled(results: &[&LevelResult]) -> Option<Warning> {
    let stalled: Vec<&LevelResult> = results.iter().copied().filter(|result| result.has_stalled()).collect();
    let with_stalls = stalled.iter().filter_map(|result| Some((result, result.stalls.as_ref()?)));
    let (worst, stalls) = with_stalls.max_by(|a, b| a.1.share.total_cmp(&b.1.share))?;
    let message = format!(
        "{}it wrote no token for {} of the window while requests were open ({}, {} in all)",
        example(worst, stalled.len()),
        percent(stalls.share),
        counted(stalls.seconds.len(), "stall"),
        Nanos::from_secs(stalls.seconds.iter().sum()),
    );
    let remedy =
        "see its log for that time; the latency percentiles show little of a stall, since few requests were in it";
    Some(Warning::new(Doubt::Stalled, message, remedy).at(stalled.iter().map(|result| result.level)))
}

/// A queue that grew behind a stall says nothing of the engine's capacity.
fn overloaded(results: &[&LevelResult]) -> Option<Warning> {
    let is_overloaded = |result: &&LevelResult| result.overload.is_some() && !result.has_stalled();
    let overloaded: Vec<&LevelResult> = results.iter().copied().filter(is_overloaded).collect();
    let with_overload = overloaded.iter().filter_map(|result| Some((result, result.overload.as_ref()?)));
    let (lightest, overload) = with_overload.min_by(|a, b| a.1.arrivals_per_s.total_cmp(&b.1.arrivals_per_s))?;
    let served = lightest.requests_per_s.as_ref().map_or(0.0, |rate| rate.value);
    let message = format!(
        "overloaded: {}{} requests/s arrived and {} completed, so the backlog grew from {} to {} requests. \
         Its latencies depend on how long the level ran, and have no intervals",
        example(lightest, overloaded.len()),
        figure(overload.arrivals_per_s),
        figure(served),
        figure(overload.backlog.0),
        figure(overload.backlog.1),
    );
    let remedy = "offer a lower rate or add capacity; `abreast run capacity` finds the highest load that meets an SLO";
    Some(Warning::new(Doubt::Overloaded, message, remedy).at(overloaded.iter().map(|result| result.level)))
}

fn drifted(drift: &Drift) -> Warning {
    let message = format!(
        "its speed changed during the run: at the same loads, TPOT was {} times as long in repeat {} as in repeat {}",
        figure(drift.tpot_ratio),
        drift.slowest_repeat + 1,
        drift.fastest_repeat + 1,
    );
    let remedy = "look for other work on the machine, heat or a shared host; the intervals include this change, \
                  but another run may differ by more";
    Warning::new(Doubt::Drift, message, remedy)
}
