//! `abreast study`.

use std::path::{Path, PathBuf};

use super::engines::{Engines, new_folder};
use super::output::Done;
use super::run;
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::model::{Mode, Status};
use crate::runner::{RunOptions, Runner};
use crate::study::{self, Design, Experiment};
use crate::tables::Folder;

#[derive(clap::Args)]
pub struct Arguments {
    /// Size the study to the engines' speed, without restarts, so that it takes about ten minutes
    #[arg(long)]
    quick: bool,
    /// Go on with the interrupted study in --out, or else with the latest in traces/. Give the same flags as before
    #[arg(long)]
    resume: bool,
    /// The run folder [default: traces/<date>-study]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Whether the engines run at the same time. In turn, the full study keeps only one up
    /// [default: together, or in turn where the lineup is exclusive]
    #[arg(long, value_enum)]
    mode: Option<Mode>,
    /// Run just these experiments
    #[arg(long, value_enum, value_delimiter = ',', value_name = "EXPERIMENTS")]
    only: Vec<Experiment>,
    /// Change a key of one experiment's workload, as in --set scaling.arrival.users=[1,4]
    #[arg(long, value_name = "EXPERIMENT.KEY=VALUE")]
    set: Vec<String>,
    #[command(flatten)]
    engines: Engines,
}

pub fn main(arguments: Arguments) -> Result<Done> {
    let Arguments { quick, resume, out, mode, only, set, engines } = arguments;
    let design = Design::new(engines.lineup()?, quick, &only, &set)?;
    let folder = match (resume, &out) {
        (false, _) => new_folder(out.as_ref(), design.title())?,
        (true, Some(path)) => Folder::open(path)?,
        (true, None) => latest_interrupted(design.title())?,
    };
    let options = RunOptions {
        mode,
        restart: design.restarts(),
        can_resume: true,
        ..RunOptions::new(design.title(), design.lineup.clone(), folder)
    };
    let interrupt = Interrupt::install();
    let mut runner = if resume { Runner::resume(options, interrupt)? } else { Runner::new(options, interrupt) };
    let played = study::play(&design, &mut runner);
    Ok(run::show(runner.finish(played)?))
}

fn latest_interrupted(title: &str) -> Result<Folder> {
    let folders = Path::new(Folder::DEFAULT_PARENT).read_dir().into_iter().flatten().flatten();
    let interrupted = folders.filter_map(|entry| {
        let folder = Folder::open(&entry.path()).ok().filter(Folder::has_journal)?;
        let manifest = folder.read_manifest().ok()?;
        (manifest.title == title && manifest.status == Status::Partial).then_some((manifest.epoch.unix_ns, folder))
    });
    let missing = || Error::input(format!("traces/ holds no interrupted {title}")).help("name its folder with --out");
    interrupted.max_by_key(|(began, _)| *began).map(|(_, folder)| folder).ok_or_else(missing)
}
