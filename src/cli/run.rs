//! `abreast run`.

use std::path::PathBuf;

use super::announce::announce;
use super::engines::{Engines, new_folder};
use super::output::{Done, print, show_error};
use super::percentiles::Percentiles;
use super::shard::Sharding;
use super::vllm_bench;
use super::workload::WorkloadFlags;
use crate::error::{Exit, Result};
use crate::interrupt::Interrupt;
use crate::model::Mode;
use crate::report::render::terminal;
use crate::report::screens;
use crate::runner::{FinishedRun, LevelPlan, RunOptions, Runner, play_and_search};

const EXAMPLES: &str = "\
Examples:
  abreast run --engine localhost:8000 --input-len 512 --output-len 128 --concurrency 1,4,16
  abreast run --engine localhost:8000 --rate 2,4 --num-prompts 200 --set slo.ttft=500ms
  abreast run chat --engine localhost:8080 --engine localhost:8000 --repeats 3
  abreast run traffic.jsonl --engine localhost:8000 --set slo.ttft=1s --set slo.search=true";

#[derive(clap::Args)]
#[command(after_help = format!("{EXAMPLES}\n\n{}", vllm_bench::HELP))]
pub struct Arguments {
    /// The run folder [default: traces/<date>-<workload>]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    percentiles: Percentiles,
    /// Whether the engines run at the same time [default: together, or in turn for a lineup with `vary`]
    #[arg(long, value_enum)]
    mode: Option<Mode>,
    /// Restart launched engines before each repeat of each level. With --mode alternate, only one is up at a time
    #[arg(long)]
    restart: bool,
    /// Follow each request through the engines' source, into spans.parquet and the timeline
    #[arg(long)]
    probe: bool,
    /// Also time every operator of some steps, into operators.parquet. Implies --probe
    #[arg(long)]
    operators: bool,
    /// The share of each pass's time that --operators may take, in percent [default: 2]
    #[arg(long, value_name = "PERCENT", requires = "operators", value_parser = budget)]
    operator_budget: Option<f64>,
    /// Send the same prompts as the run that had this salt; an engine that has seen them may have them cached
    #[arg(long)]
    salt: Option<u64>,
    /// Replay threads for each engine [default: one for every 2,000 users, or requests a second]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
    threads: Option<u32>,
    #[command(flatten)]
    engines: Engines,
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    sharding: Sharding,
}

pub fn main(arguments: Arguments) -> Result<Done> {
    let Arguments { probe, operators, operator_budget, .. } = arguments;
    let Arguments { workload, out, percentiles, mode, restart, salt, threads, engines, sharding, .. } = arguments;
    let (shard, out) = sharding.resolve(out)?;
    let suite = workload.load()?;
    let lineup = engines.lineup()?;
    let budget = operator_budget.unwrap_or(LevelPlan::OPERATOR_BUDGET);
    let with_probes =
        |plan: LevelPlan| if operators { plan.with_operators(budget) } else { LevelPlan { probe, ..plan } };
    let plans = LevelPlan::all(&suite)?.into_iter().map(with_probes).collect();
    let folder = new_folder(out.as_ref(), &suite.name)?;
    let defaults = RunOptions::new(&suite.name, lineup, folder);
    let percentiles = percentiles.asked().unwrap_or_default();
    let options = RunOptions { percentiles, mode, restart, salt, threads, shard, start: sharding.start, ..defaults };
    let mut runner = Runner::new(options, Interrupt::install());
    let played = runner.add(plans).and_then(|levels| {
        announce(&runner, levels.clone());
        play_and_search(&mut runner, levels)
    });
    Ok(show(runner.finish(played)?))
}

fn budget(percent: &str) -> std::result::Result<f64, &'static str> {
    let share = percent.trim_end_matches('%').parse::<f64>().map(|percent| percent / 100.0);
    share.ok().filter(|share| *share > 0.0 && *share <= 1.0).ok_or("give a percentage above 0 and up to 100, such as 5")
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
