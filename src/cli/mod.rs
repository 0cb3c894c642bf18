//! The command line: one file for each command, and the one place where errors become exit codes.

mod compare;
mod doctor;
mod engines;
mod explain;
mod generate;
mod inspect;
mod open;
mod probe;
mod record;
mod report;
mod run;
mod shard;
mod study;
mod trace;
mod watch;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::sync::OnceLock;

use clap::{Parser, Subcommand};
use tracing_subscriber::layer::SubscriberExt;

use crate::engines::supervisor;
use crate::error::{Error, Exit, Result};
use crate::{mock, secrets};

const AFTER_HELP: &str = "\
A first try:  abreast run chat --engine localhost:8080 --engine localhost:8000

Exit codes: 0 done; 1 a gate failed; 2 bad usage or input; 3 an engine could not be reached or started, stopped
answering, or completed no request; 130 interrupted. Whatever was measured is written in every case.";

/// Why results could not be printed, such as a full disk. The command goes on, since it may be measuring.
static LOST_OUTPUT: OnceLock<String> = OnceLock::new();

/// Replays one workload on several LLM engines at once, and records every token
#[derive(Parser)]
#[command(name = "abreast", version, after_help = AFTER_HELP, max_term_width = 110)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Write a profile of abreast itself, as a Chrome trace [default: self-trace.json, in the run folder if there is one]
    #[arg(long, global = true, value_name = "FILE", num_args = 0..=1, require_equals = true)]
    self_trace: Option<Option<PathBuf>>,
}

#[derive(Subcommand)]
enum Command {
    /// Replay a workload or a recording, and report
    Run(run::Arguments),
    /// Answer the four questions in one report: scaling, prefix reuse, the request's path and KV exhaustion
    Study(study::Arguments),
    /// Follow one chat request through each engine's source: functions, threads and hand-offs
    Trace(trace::Arguments),
    /// Say where one request's time went, and why
    Explain(explain::Arguments),
    /// Start an engine with probes in it, for `trace` and `run --probe` to attach to
    Probe(probe::Arguments),
    /// Show what a workload or a recording would send, without any engine
    Inspect(inspect::Arguments),
    /// Rebuild everything derived from a run; this also recovers a crashed one, and merges shards
    Report(report::Arguments),
    /// Serve a run's report on loopback, with its timeline one click from Perfetto
    Open(open::Arguments),
    /// Show the change from one run to another, and exit with 1 on a regression
    Compare(compare::Arguments),
    /// Show a live card of running engines, without sending any load
    Watch(watch::Arguments),
    /// Pass traffic through to an engine, and write it down as a recording
    Record(record::Arguments),
    /// Check this machine's limits and clock, and measure abreast's own error and highest rate on it
    Doctor(doctor::Arguments),
    /// Serve a simulated engine with known speeds, cache and faults
    Mock(mock::Settings),
    /// Print shell completions, the man page, or a JSON Schema for editors
    Generate(generate::Arguments),
}

/// How a command ended.
struct Done {
    exit: Exit,
    /// The run folder that it wrote.
    folder: Option<PathBuf>,
}

impl From<Exit> for Done {
    fn from(exit: Exit) -> Done {
        Done { exit, folder: None }
    }
}

pub fn main() -> u8 {
    let words: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    if let Some(rest) = words.strip_prefix(&[supervisor::NAME.to_owned()]) {
        return supervisor::main(rest);
    }
    secrets::redact_command(&words);
    let Arguments { command, self_trace } = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) if error.use_stderr() => {
            let _ = write!(anstream::stderr(), "{}", secrets::redact(&error.render().ansi().to_string()));
            return Exit::BadInput as u8;
        }
        Err(help) => return help.print().map_or(0, |()| 0),
    };
    let done = match self_trace {
        Some(path) => profiled(path, || dispatch(command)),
        None => dispatch(command),
    };
    let exit = done.map_or_else(|error| show_error(&error), |done| done.exit);
    let lost = LOST_OUTPUT.get().map(|cause| show_error(&Error::input(format!("cannot write to stdout: {cause}"))));
    lost.filter(|_| exit == Exit::Done).unwrap_or(exit) as u8
}

fn dispatch(command: Command) -> Result<Done> {
    match command {
        Command::Run(arguments) => run::main(arguments),
        Command::Study(arguments) => study::main(arguments),
        Command::Trace(arguments) => trace::main(arguments),
        Command::Explain(arguments) => explain::main(&arguments),
        Command::Probe(arguments) => probe::main(arguments),
        Command::Inspect(arguments) => inspect::main(&arguments),
        Command::Report(arguments) => report::main(&arguments),
        Command::Open(arguments) => open::main(arguments),
        Command::Compare(arguments) => compare::main(arguments),
        Command::Watch(arguments) => watch::main(arguments),
        Command::Record(arguments) => record::main(arguments),
        Command::Generate(arguments) => generate::main(&arguments),
        Command::Doctor(arguments) => doctor::main(arguments),
        Command::Mock(settings) => {
            mock::serve(settings, |port| print(&format!("listening on http://127.0.0.1:{port}\n")))
                .map(|()| Exit::Done.into())
        }
    }
}

/// Results go to stdout. A reader that has closed the pipe has had all that it wants.
fn print(text: &str) {
    try_print(text);
}

/// False once there is no use in printing more.
fn try_print(text: &str) -> bool {
    let mut out = anstream::stdout().lock();
    let written = out.write_all(secrets::redact(text).as_bytes()).and_then(|()| out.flush());
    if let Some(cause) = written.as_ref().err().filter(|cause| cause.kind() != ErrorKind::BrokenPipe) {
        LOST_OUTPUT.get_or_init(|| cause.to_string());
    }
    written.is_ok()
}

fn show_error(error: &Error) -> Exit {
    if error.exit != Exit::Interrupted {
        let _ = writeln!(anstream::stderr(), "{}", secrets::redact(&error.render()));
    }
    error.exit
}

/// The profile is held in memory until the run folder is known.
fn profiled(path: Option<PathBuf>, work: impl FnOnce() -> Result<Done>) -> Result<Done> {
    let failed = |cause: std::io::Error| Error::input(format!("cannot write the profile: {cause}"));
    let (mut reader, writer) = std::io::pipe().map_err(failed)?;
    let collector = std::thread::spawn(move || std::io::read_to_string(&mut reader));
    let (layer, flush) =
        tracing_chrome::ChromeLayerBuilder::new().writer(writer).include_args(true).include_locations(false).build();
    let ours = tracing_subscriber::filter::filter_fn(|metadata| metadata.target().starts_with("abreast"));
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer).with(ours));
    // tracing-chrome numbers threads from 0, and Perfetto takes 0 and 1 for one thread. So 0 goes to one that ends at once.
    let _ = std::thread::spawn(|| tracing::info_span!("start").in_scope(|| ())).join();
    let done = tracing::info_span!("abreast").in_scope(work);
    drop(flush);
    let profile = collector.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(failed)?;
    let done = done?;
    let path = path.unwrap_or_else(|| done.folder.clone().unwrap_or_default().join("self-trace.json"));
    std::fs::write(&path, profile).map_err(|cause| Error::file("write", &path, cause))?;
    Ok(done)
}
