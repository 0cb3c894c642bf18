//! The study: the built-in experiments as the levels of one run, sized to the engines that take part.

mod design;
mod experiment;
mod operators;
mod sizes;
mod speed;

use std::ops::Range;

pub use design::Design;
pub use experiment::Experiment;

use self::speed::{Speeds, roughly};
use crate::error::{Exit, Result};
use crate::model::{CALIBRATION, OPERATORS};
use crate::runner::{LevelPlan, Runner, play_and_search};
use crate::text::listed;
use crate::time::Nanos;
use crate::workload::Suite;

/// Measures the engines' speed, sizes the experiments by it, and plays them.
pub fn play(design: &Design, runner: &mut Runner) -> Result<()> {
    let largest = design.plan(&Speeds::default(), &[])?.levels;
    runner.say(&design.introduction(&largest));
    runner.reserve(&largest);
    let calibration = runner.add(LevelPlan::all(&Suite::built_in(CALIBRATION, &[])?)?)?;
    runner.warm_up(calibration.start)?;
    runner.play(calibration.clone())?;
    let run = runner.results(calibration)?;
    let speeds = Speeds::of(&run)?;
    let plan = design.plan(&speeds, &run.manifest.engines)?;
    runner.clear_caveats();
    runner.add_caveats(plan.caveats);
    let levels = runner.add(plan.levels).map_err(|error| match error.exit {
        Exit::BadInput => error.or_help("--only leaves out an experiment, and --set changes one"),
        _ => error,
    })?;
    announce_time_left(runner, &speeds, levels.clone());
    play_and_search(runner, levels)
}

fn announce_time_left(runner: &Runner, speeds: &Speeds, levels: Range<usize>) {
    let mut time = Nanos::ZERO;
    let mut repeats = 0;
    let mut experiments: Vec<&str> = Vec::new();
    for level in levels {
        let plan = runner.level(level);
        let left = (0..plan.level.workload.window.repeats).filter(|repeat| !runner.is_done(level, *repeat)).count();
        if left > 0 {
            time = time + speeds.time_of(plan).times(left as f64);
            repeats += left;
            experiments.push(&plan.experiment);
        }
    }
    experiments.dedup();
    // A resumed study may have only a search left, whose length is not known.
    if experiments.is_empty() {
        return;
    }
    let launches = if runner.launches_for_each_pass() {
        repeats
    } else {
        experiments.iter().filter(|name| ["exhaustion", OPERATORS].contains(name)).count()
    };
    time = time + speeds.launch.times(launches as f64);
    runner.say(&format!("About {} to go, for {}.", roughly(time), listed(experiments)));
}
