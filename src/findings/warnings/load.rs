//! Warnings that an engine was not in a steady state: it was overloaded, it stalled, its speed drifted, or the window
//! was too short.

use super::{Warning, WarningKind};
use crate::findings::LevelResult;
use crate::findings::drift::Drift;
use crate::model::Run;
use crate::text::{counted, figure, percent};
use crate::time::Nanos;

const NOTABLE_EDGE_ERROR: f64 = 0.05;

pub fn find(run: &Run, results: &[LevelResult], drift: &[Drift]) -> Vec<Warning> {
    let mut warnings = Vec::new();
    for engine in &run.manifest.engines {
        let is_own = |result: &&LevelResult| {
            result.engine == engine.name && run.manifest.level(result.level).is_some_and(|level| !level.overload)
        };
        let own: Vec<&LevelResult> = results.iter().filter(is_own).collect();
        let drifted = drift.iter().find(|drift| drift.engine == engine.name).map(drifted);
        for warning in
            [stalled(&own), overloaded(&own), unsettled(&own), cut_rounds(&own), drifted].into_iter().flatten()
        {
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
    Some(Warning::new(WarningKind::Stalled, message, remedy).at(stalled.iter().map(|result| result.level)))
}

/// A queue that grew behind a stall says nothing of the engine's capacity.
fn overloaded(results: &[&LevelResult]) -> Option<Warning> {
    let is_overloaded = |result: &&LevelResult| result.is_overloaded() && !result.has_stalled();
    let overloaded: Vec<&LevelResult> = results.iter().copied().filter(is_overloaded).collect();
    let with_overload = overloaded.iter().filter_map(|result| Some((result, result.overload.as_ref()?)));
    let (lightest, overload) = with_overload.min_by(|a, b| a.1.arrivals_per_s.total_cmp(&b.1.arrivals_per_s))?;
    let served = lightest.served_per_s();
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
    Some(Warning::new(WarningKind::Overloaded, message, remedy).at(overloaded.iter().map(|result| result.level)))
}

fn unsettled(results: &[&LevelResult]) -> Option<Warning> {
    let is_unsettled =
        |result: &&&LevelResult| result.overload.is_some() && !result.is_overloaded() && !result.has_stalled();
    let levels: Vec<u32> = results.iter().filter(is_unsettled).map(|result| result.level).collect();
    let message = "the requests in flight were still rising when the window ended, so it is too short to show whether \
                   the engine can sustain this load";
    let remedy = "make window.warmup and window.duration each several times as long as a request";
    (!levels.is_empty()).then(|| Warning::new(WarningKind::ShortWindow, message, remedy).at(levels))
}

/// In a closed loop, throughput is the result. In an open one it follows the arrivals.
fn cut_rounds(results: &[&LevelResult]) -> Option<Warning> {
    let is_cut = |result: &&LevelResult| {
        result.users.is_some() && result.edge_error().abs() >= NOTABLE_EDGE_ERROR && !result.has_stalled()
    };
    let cut: Vec<&LevelResult> = results.iter().copied().filter(is_cut).collect();
    let worst = cut.iter().max_by(|a, b| a.edge_error().abs().total_cmp(&b.edge_error().abs()))?;
    let message = format!(
        "its throughput depends on where the window cuts its requests: {}{} tokens/s fell inside, and {} with each \
         request spread over its whole cycle",
        example(worst, cut.len()),
        figure(worst.throughput()?),
        figure(worst.spread_output_tokens_per_s?),
    );
    let remedy = "lengthen window.duration, or set arrival.stagger so that users are not in step";
    Some(Warning::new(WarningKind::ShortWindow, message, remedy).at(cut.iter().map(|result| result.level)))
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
    Warning::new(WarningKind::Drift, message, remedy)
}
