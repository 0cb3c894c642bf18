//! `abreast tune`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use super::engines::new_folder;
use super::output::{Done, print, show_error};
use super::workload::WorkloadFlags;
use crate::engines::Lineup;
use crate::error::{Error, Exit, Result};
use crate::findings::Findings;
use crate::report::render::terminal;
use crate::report::screens;
use crate::runner::{FinishedRun, LevelPlan};
use crate::tables::{Access, Folder};
use crate::time::{Nanos, Period};
use crate::tune::{self, MAX_SETTINGS, Request, Tuner, is_resumable};

const MIN_BUDGET: Nanos = Nanos::secs(5);

const EXAMPLES: &str = "\
Examples:
  abreast tune chat --concurrency 32 --lineup lineup.toml
  abreast tune monday.jsonl --set slo.ttft=1s --set slo.tpot=50ms --lineup lineup.toml --budget 1h --out tuning
  abreast run chat --lineup tuning/tuned.toml

The lineup's `args` are your own settings. Its `vary` is the space to search, as in
vary = { \"--parallel\" = [4, 16], \"--flash-attn\" = [\"on\", \"off\"] }; without one, the engine file's list is.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// A file of engines to launch. The best settings of any of them win
    #[arg(long, value_name = "FILE")]
    lineup: PathBuf,
    /// The longest that it may take, with the launches and the final round
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = budget)]
    budget: Nanos,
    /// Also try the engine file's settings that can change answers, such as a quantized KV cache or speculation
    #[arg(long)]
    allow_changed_answers: bool,
    /// Go on with the unfinished tuning in --out, or else with the latest in traces/. Give the same flags as before;
    /// --budget may be larger, and counts the time already spent
    #[arg(long)]
    resume: bool,
    /// The run folder [default: traces/<date>-tuned-<workload>]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    workload: WorkloadFlags,
}

fn budget(text: &str) -> std::result::Result<Nanos, String> {
    let Period(budget) = text.parse()?;
    if budget < MIN_BUDGET { Err(format!("give at least {MIN_BUDGET}, as in 15m")) } else { Ok(budget) }
}

pub fn main(arguments: Arguments) -> Result<Done> {
    let began = Instant::now();
    let Arguments { lineup, budget, allow_changed_answers, resume, out, workload } = arguments;
    let suite = workload.load()?;
    let (lineup, varies) = Lineup::open_for_tuning(&lineup, MAX_SETTINGS)?;
    let plans = LevelPlan::all(&suite)?;
    let request = Request { lineup, varies, plans, budget, allows_changed_answers: allow_changed_answers, began };
    let folder = || match (resume, &out) {
        (false, Some(path)) if is_resumable(path) => {
            Err(Error::input(format!("{} holds an unfinished tuning", path.display()))
                .help("add --resume to go on with it, or choose another --out"))
        }
        (false, _) => new_folder(out.as_ref(), &format!("tuned-{}", suite.name)),
        (true, Some(path)) => unfinished(path),
        (true, None) => unfinished(&latest_unfinished()?),
    };
    let FinishedRun { findings, error } = tune::tune(Tuner::new(request, resume, folder)?)?;
    print(&format!("\n{}", terminal::render(&screens::run::document(&findings))));
    let exit = match error {
        Some(error) => show_error(&error),
        None if winner_misses_slo(&findings) => Exit::GateFailed,
        None => Exit::Done,
    };
    Ok(Done { exit, folder: Some(findings.run.path) })
}

fn winner_misses_slo(findings: &Findings) -> bool {
    let winner = findings.tuned().and_then(|tuned| findings.result(tuned.winner.as_ref()?, 0));
    winner.and_then(|result| result.slo.as_ref()).is_some_and(|slo| !slo.passed)
}

fn unfinished(path: &Path) -> Result<Folder> {
    if !is_resumable(path) {
        let error = Error::input(format!("{} holds no unfinished tuning", path.display()));
        return Err(error.help("leave out --resume, and choose another --out"));
    }
    Folder::unlocked(path.to_owned()).locked(Access::Exclusive)
}

/// Their names begin with the date.
fn latest_unfinished() -> Result<PathBuf> {
    let paths = Path::new(Folder::DEFAULT_PARENT).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let missing = || Error::input("traces/ holds no unfinished tuning").help("name its folder with --out");
    paths.filter(|path| is_resumable(path)).max().ok_or_else(missing)
}
