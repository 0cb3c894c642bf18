//! `abreast predict`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::engines::new_folder;
use super::output::{Done, print};
use super::workload::WorkloadFlags;
use crate::engines::kind::Kind;
use crate::error::{Error, Exit, Result};
use crate::interrupt::Interrupt;
use crate::model::{LevelRole, Manifest};
use crate::predict::{self, Ask, Request, Source, settings};
use crate::report::render::terminal;
use crate::report::sections::workload_file;
use crate::report::{self, screens};
use crate::runner::LevelPlan;
use crate::tables::{self, Folder};
use crate::text::listed;
use crate::workload::{Suite, recording};

const EXAMPLES: &str = "\
Examples:
  abreast run profile --engine localhost:8000 --out profile     # at most five minutes
  abreast predict profile chat --rate 2,4,8
  abreast predict profile --input-len 2000 --output-len 200 --concurrency 32 --with kv_tokens=0.5x
  abreast predict profile monday.jsonl --set slo.ttft=1s --ask replicas --price-per-hour 2.5
  abreast predict log.csv --kind vllm --was slots=128 --set recording.speed=2";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("workload", |workload| workload.help(
    "A workload file, a recording or a built-in [default: the source's]"
)))]
pub struct Arguments {
    /// What the engine's speed is fitted to: a run folder, or a recording with the times of first and last tokens
    source: PathBuf,
    /// Change a setting of the engine: slots, batch_tokens, kv_tokens, block_tokens, kv_pool, replicas, routing,
    /// prefix_caching, micro_batch_tokens or host_cache_tokens. kv_tokens=0.5x halves it, and slots=4,8 predicts both
    #[arg(long, value_name = "KEY=VALUE")]
    with: Vec<String>,
    /// A setting that the source's engine had, where the source does not hold it. It takes the keys of --with
    #[arg(long, value_name = "KEY=VALUE")]
    was: Vec<String>,
    /// The source's engine, where the source does not say: llama.cpp, vllm, or an engine file
    #[arg(long)]
    kind: Option<String>,
    /// The questions to answer, at the heaviest load that you give [default: all, if the workload is small and has one case]
    #[arg(long, value_enum, value_delimiter = ',', value_name = "QUESTIONS")]
    ask: Vec<Ask>,
    /// The price of one replica's machine for an hour, in any currency [default: that of the source's lineup]
    #[arg(long, value_name = "PRICE", value_parser = price)]
    price_per_hour: Option<f64>,
    /// The run folder [default: traces/<date>-predicted-<workload>]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    workload: WorkloadFlags,
}

fn price(text: &str) -> std::result::Result<f64, &'static str> {
    crate::text::decimal(text)
        .filter(|price| (0.0..1e12).contains(price))
        .ok_or("give a number without a currency, as in 2.5")
}

pub fn main(arguments: Arguments) -> Result<Done> {
    let Arguments { source, with, was, kind, ask, price_per_hour, out, workload } = arguments;
    let with = settings::combinations("--with", &with)?;
    let [was] = &settings::combinations("--was", &was)?[..] else {
        return Err(Error::input("--was takes one value for each setting").help("--with takes lists"));
    };
    if let Some(relative) = was.iter().find(|assignment| !assignment.is_absolute()) {
        return Err(
            Error::input(format!("--was {} is a multiple of nothing", relative.label())).help("give the number itself")
        );
    }
    if !source.exists() {
        let error = Error::input(format!("there is no run or recording at {}", source.display()));
        return Err(error.help("`abreast run profile --out DIR` makes a source; the workload comes after it"));
    }
    let kind = kind.as_deref().map(open_kind).transpose()?;
    let mut is_own_workload = !workload.names_one();
    // Where another workload is named, the flags are for that one. A workload file can say how to read the source.
    let as_recording = match (Folder::is_run(&source), is_own_workload) {
        (true, _) => None,
        (false, true) => Some(workload.load_file(&source)?),
        (false, false) => Some(Suite::load(&source.to_string_lossy(), &[])?),
    };
    let reading = as_recording.as_ref().and_then(|suite| suite.cases.first()?.recording.clone());
    let reading = reading.unwrap_or_else(|| recording::Settings { path: source.clone(), ..Default::default() });
    let source = Source::open(&reading, kind.as_deref(), was)?;
    // Its three cases differ only in their lengths.
    is_own_workload &= !(workload.gives_lengths() && source.manifest.as_ref().is_some_and(|it| it.title == "profile"));
    let suite = match (is_own_workload, as_recording, &source.manifest) {
        (true, Some(suite), _) => suite,
        (true, None, Some(manifest)) => own_workload(manifest, &workload)?,
        _ => workload.load()?,
    };
    let plans = LevelPlan::all(&suite).map_err(|error| match is_own_workload && source.manifest.is_some() {
        true => error.or_help("name a workload after the source; the source itself is one too"),
        false => error,
    })?;
    let interrupt = Interrupt::install();
    let title = suite.name.clone();
    let request =
        Request { source: &source, title, plans, is_own_workload, with: &with, asked: &ask, price_per_hour, interrupt };
    let folder = predict::predict(&request, || new_folder(out.as_ref(), &format!("predicted-{}", suite.name)))?;
    drop(request);
    drop(source);
    let run = tables::open(&folder)?;
    crate::machine::release_freed_memory();
    let findings = report::derive(&folder, run)?;
    print(&terminal::render(&screens::run::document(&findings)));
    let exit = if findings.misses_slo() { Exit::GateFailed } else { Exit::Done };
    Ok(Done { exit, folder: Some(findings.run.path) })
}

fn open_kind(name: &str) -> Result<Arc<Kind>> {
    match Kind::built_in(name) {
        Some(kind) => kind,
        None if Path::new(name).is_file() => Kind::open(Path::new(name)),
        None => Err(Error::input(format!("--kind {name} is neither a built-in engine nor an engine file"))
            .help(format!("the built-in ones are {}", listed(Kind::built_in_names())))),
    }
}

/// Of a study, that is the first experiment that measures speed.
fn own_workload(manifest: &Manifest, flags: &WorkloadFlags) -> Result<Suite> {
    let levels = || (0..).zip(&manifest.levels);
    let first = levels().find(|(level, _)| manifest.role(*level) == LevelRole::Speed).or(levels().next());
    let experiment = first.map_or("", |(_, level)| &level.experiment);
    let own = manifest.levels.iter().filter(|level| level.experiment == experiment);
    let workloads: Vec<_> = own.filter_map(|level| manifest.workloads.get(level.workload).cloned()).collect();
    flags.load_text(experiment, &workload_file(&workloads, str::to_owned))
}
