//! The search for the highest load that meets the SLO: double the load until it misses, then bisect.

use std::ops::Range;

use super::level_plan::LevelPlan;
use super::run::Runner;
use crate::error::Result;
use crate::findings::{self, capacity};
use crate::model::Caveat;
use crate::plan::{Level, Load};

/// The search ends when the lowest load that misses is at most this multiple of the highest that passes.
const RESOLUTION: f64 = 1.1;

/// The search stays between the sweep's first load divided by the one and multiplied by the other.
const MAX_DECREASE: f64 = 16.0;
const MAX_INCREASE: f64 = 1024.0;

/// Plays `levels`, and then searches from each sweep among them that has `slo.search`.
pub fn play_and_search(runner: &mut Runner, levels: Range<usize>) -> Result<()> {
    runner.play(levels.clone())?;
    let searched: Vec<usize> = levels.filter(|level| runner.level(*level).level.workload.slo.search).collect();
    let case = |level: &usize| (&runner.level(*level).experiment, &runner.level(*level).level.workload.name);
    let sweeps: Vec<&[usize]> = searched.chunk_by(|a, b| case(a) == case(b)).collect();
    for sweep in sweeps {
        search(runner, sweep)?;
    }
    runner.discard_unchosen_levels();
    Ok(())
}

/// Each load is chosen only from the results before it. So a resumed search chooses the same loads again, and skips
/// those that it has measured.
fn search(runner: &mut Runner, sweep: &[usize]) -> Result<()> {
    let first = runner.level(sweep[0]).clone();
    let mut run = runner.results(sweep.iter().copied())?;
    let mut results = findings::results::measure(&run)?.results;
    // An engine that has dropped out gives no new result, and would otherwise get the same load for ever.
    let mut tried: Vec<(String, Load)> = Vec::new();
    loop {
        let mut wanted = Vec::new();
        for capacity in capacity::find(&run, &results) {
            let load = next_load(first.level.load, capacity.passing_load, capacity.failing_load);
            wanted.extend(load.map(|load| (capacity.engine, load)).filter(|trial| !tried.contains(trial)));
        }
        let Some(&(_, load)) = wanted.first() else { return Ok(()) };
        wanted.retain(|(_, wanted_load)| *wanted_load == load);
        let engines = wanted.iter().map(|(engine, _)| engine.clone()).collect();
        tried.extend(wanted);
        let plan = LevelPlan::unless_empty(&first.experiment, Level { load, ..first.level.clone() })
            .map_err(|error| error.about(&format!("the search could not plan {load}")))?;
        match plan {
            Some(plan) => {
                run = runner.measure(vec![LevelPlan { chosen_for: Some(engines), ..plan }])?;
                results.extend(findings::results::measure(&run)?.results);
            }
            None => runner.add_caveats(vec![empty_window_caveat(&first, load)]),
        }
    }
}

fn empty_window_caveat(first: &LevelPlan, load: Load) -> Caveat {
    let name = first.level.workload.name.as_ref().unwrap_or(&first.experiment);
    Caveat {
        message: format!("the search of {name} stopped before {load}, where no request falls inside the window"),
        remedy: "raise window.duration, or set window.requests".into(),
    }
}

/// The load to try after the highest that passed and the lowest that missed. None when the search is over.
pub fn next_load(first: Load, passing: Option<f64>, failing: Option<f64>) -> Option<Load> {
    let (start, as_load): (f64, fn(f64) -> Load) = match first {
        Load::Users(users) => (users.into(), |users| Load::Users(users as u32)),
        Load::Rate(rate) => (rate, Load::Rate),
        Load::Recorded { speed } => (speed?, |speed| Load::Recorded { speed: Some(speed) }),
        Load::Stages => return None,
    };
    let next = match (passing, failing) {
        (Some(passing), None) if passing * 2.0 <= start * MAX_INCREASE => passing * 2.0,
        (None, Some(failing)) if failing / 2.0 >= start / MAX_DECREASE => failing / 2.0,
        (Some(passing), Some(failing)) if failing > passing * RESOLUTION => passing.midpoint(failing),
        _ => return None,
    };
    // Rounding down to whole users can give a load that is known, or none at all.
    let next = as_load(next);
    (Some(next) != passing.map(as_load) && next != Load::Users(0)).then_some(next)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The loads that are tried after `first`, on an engine that passes up to `capacity`.
    fn loads_tried(first: Load, capacity: f64) -> Vec<f64> {
        let mut passing = None;
        let mut failing = None;
        let mut tried = Vec::new();
        let mut next = Some(first);
        while let Some(load) = next {
            let load = match load {
                Load::Users(users) => users.into(),
                Load::Rate(rate) => rate,
                other => other.speed().unwrap(),
            };
            tried.push(load);
            *(if load <= capacity { &mut passing } else { &mut failing }) = Some(load);
            next = next_load(first, passing, failing);
        }
        tried.split_off(1)
    }

    #[test]
    fn the_load_doubles_until_it_misses_and_is_then_bisected_to_a_tenth_or_one_user() {
        assert_eq!(loads_tried(Load::Rate(4.0), 11.5), [8.0, 16.0, 12.0, 10.0, 11.0]);
        assert_eq!(loads_tried(Load::Recorded { speed: Some(1.0) }, 2.8), [2.0, 4.0, 3.0, 2.5, 2.75]);
        assert_eq!(loads_tried(Load::Users(1), 5.0), [2.0, 4.0, 8.0, 6.0, 5.0]);
    }

    #[test]
    fn the_search_ends_when_every_load_passes_or_none_does() {
        assert_eq!(loads_tried(Load::Rate(1.0), f64::INFINITY).last(), Some(&1024.0));
        assert_eq!(loads_tried(Load::Rate(16.0), 0.0), [8.0, 4.0, 2.0, 1.0]);
        assert_eq!(loads_tried(Load::Users(3), 0.0), [1.0]);
    }
}
