//! `abreast run`.

use std::path::PathBuf;

use super::engines::{Engines, new_folder};
use super::output::{Done, print, show_error};
use super::shard::Sharding;
use crate::error::{Exit, Result};
use crate::interrupt::Interrupt;
use crate::model::Mode;
use crate::report::render::terminal;
use crate::report::screens;
use crate::runner::{FinishedRun, LevelPlan, RunOptions, Runner, play_and_search};
use crate::text::{counted, listed};
use crate::time::Nanos;
use crate::workload::Suite;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    workload: NamedWorkload,
    /// The run folder [default: traces/<date>-<workload>]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Whether the engines run at the same time [default: together]
    #[arg(long, value_enum)]
    mode: Option<Mode>,
    /// Restart launched engines before each repeat of each level. With --mode alternate, only one is up at a time
    #[arg(long)]
    restart: bool,
    /// Follow each request through the engines' source, into spans.parquet and the timeline
    #[arg(long)]
    probe: bool,
    /// Send the same prompts as the run that had this salt; an engine that has seen them may have them cached
    #[arg(long)]
    salt: Option<u64>,
    /// Replay threads for each engine [default: one for every 2,000 users, or requests a second]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
    threads: Option<u32>,
    #[command(flatten)]
    engines: Engines,
    #[command(flatten)]
    sharding: Sharding,
}

#[derive(clap::Args)]
pub struct NamedWorkload {
    #[arg(help = format!("A workload file, a recording, or a built-in: {}", listed(crate::workload::built_in_names())))]
    workload: String,
    /// Change a key of the workload, as in --set arrival.users=[1,4] --set window.warmup=0s
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl NamedWorkload {
    pub fn load(&self) -> Result<Suite> {
        Suite::load(&self.workload, &self.set)
    }
}

pub fn main(arguments: Arguments) -> Result<Done> {
    let Arguments { workload, out, mode, restart, probe, salt, threads, engines, sharding } = arguments;
    let (shard, out) = sharding.resolve(out)?;
    let suite = workload.load()?;
    let lineup = engines.lineup()?;
    let plans = LevelPlan::all(&suite)?.into_iter().map(|plan| LevelPlan { probe, ..plan }).collect();
    let passes_per_repeat = if mode == Some(Mode::Alternate) { lineup.entries.len() } else { 1 };
    let folder = new_folder(out.as_ref(), &suite.name)?;
    let defaults = RunOptions::new(&suite.name, lineup, folder);
    let options = RunOptions { mode, restart, salt, threads, shard, start: sharding.start, ..defaults };
    let mut runner = Runner::new(options, Interrupt::install());
    let played = runner.add(plans).and_then(|levels| {
        announce(&runner, levels.clone(), passes_per_repeat);
        play_and_search(&mut runner, levels)
    });
    Ok(show(runner.finish(played)?))
}

/// Says what will be sent and for how long, before it is.
fn announce(runner: &Runner, levels: std::ops::Range<usize>, passes_per_repeat: usize) {
    let plans: Vec<&LevelPlan> = levels.map(|level| runner.level(level)).collect();
    if let Some(recorded) = plans.iter().find_map(|plan| plan.level.recorded.as_ref()) {
        let changes = recorded.changes();
        let changes = if changes.is_empty() { String::new() } else { format!(" Sending {}.", listed(changes)) };
        runner.say(&format!("Read as {}.{changes}", recorded.reading()));
        recorded.read_problems().skipped.sentences().for_each(|sentence| runner.say(&sentence));
    }
    let requests: Option<u64> =
        plans.iter().map(|plan| plan.demand.is_whole.then_some(plan.demand.requests_in_all_repeats)).sum();
    let requests =
        requests.map_or(String::new(), |requests| format!(", {} for each engine", counted(requests, "request")));
    let duration = plans.iter().try_fold(Nanos::ZERO, |sum, plan| Some(sum + plan.duration()?));
    let duration = duration.map_or("as long as the engines take".into(), |duration| {
        format!("{}, and the wait for the last answers", duration.times(passes_per_repeat as f64))
    });
    runner.say(&format!("{}{requests}: {duration}. Ctrl-C keeps what was measured.", counted(plans.len(), "level")));
}

pub fn show(FinishedRun { findings, error }: FinishedRun) -> Done {
    print(&format!("\n{}", terminal::render(&screens::run::document(&findings))));
    let exit = match error {
        Some(error) => show_error(&error),
        None if findings.misses_slo() => Exit::GateFailed,
        None => Exit::Done,
    };
    Done { exit, folder: Some(findings.run.path) }
}
