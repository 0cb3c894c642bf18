//! The study: the built-in experiments as the levels of one run, sized to the engines that take part.

mod design;
mod sizes;
mod speed;

pub use design::{Design, Experiment};

use self::speed::Speeds;
use crate::error::{Exit, Result};
use crate::model::CALIBRATION;
use crate::runner::{Runner, Step};
use crate::text::{counted, listed};
use crate::time::Nanos;
use crate::workload::Suite;

/// Measures the engines' speed, plans the experiments by it, and plays them.
pub fn play(design: &Design, runner: &mut Runner) -> Result<()> {
    let unhurried = design.plan(&Speeds::default(), &[])?.steps;
    runner.say(&design.opening(&unhurried));
    runner.reserve(&unhurried);
    let calibration = Step::all(&Suite::built_in(CALIBRATION, &[])?)?;
    let levels = runner.add(calibration)?;
    runner.warm_up(levels.start)?;
    runner.play(levels)?;
    let (run, findings) = runner.findings_so_far()?;
    let speeds = Speeds::of(&run, &findings)?;
    let plan = design.plan(&speeds, &run.manifest.engines)?;
    runner.disclose(plan.caveats);
    let levels = runner.add(plan.steps).map_err(|error| match error.exit {
        Exit::BadInput => error.or_help("--only leaves out an experiment, and --set changes one"),
        _ => error,
    })?;
    let left = levels.clone().flat_map(|level| {
        let (step, runner) = (runner.step(level), &*runner);
        (0..step.level.workload.window.repeats).filter(move |repeat| !runner.is_done(level, *repeat)).map(move |_| step)
    });
    let left: Vec<&Step> = left.collect();
    let mut experiments: Vec<&str> = left.iter().map(|step| &*step.experiment).collect();
    experiments.dedup();
    let launches = if design.restarts() { left.len() } else { usize::from(experiments.contains(&"exhaustion")) };
    let time = left.iter().fold(speeds.launch.times(launches as f64), |sum, step| sum + speeds.time_of(step));
    runner.say(&format!("About {} to go, for {}.", roughly(time), listed(experiments)));
    runner.play_and_search(levels)
}

fn roughly(time: Nanos) -> String {
    match (time.as_secs() / 60.0).round() as u64 {
        0 => format!("{} s", time.as_secs().ceil()),
        minutes @ ..120 => counted(minutes, "minute"),
        minutes => format!("{} h {} min", minutes / 60, minutes % 60),
    }
}
