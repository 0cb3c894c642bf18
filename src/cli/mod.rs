//! The command line: one file for each command, and the one place where errors become exit codes.

mod announce;
mod compare;
mod doctor;
mod engines;
mod explain;
mod export;
mod generate;
mod inspect;
mod open;
mod output;
mod percentiles;
mod predict;
mod probe;
mod record;
mod report;
mod run;
mod self_trace;
mod shard;
mod study;
mod trace;
mod tune;
mod vllm_bench;
mod watch;
mod workload;

use std::io::Write;
use std::path::PathBuf;

use clap::{Parser, Subcommand};

use self::output::{Done, print, show_error, stdout_error};
use crate::engines::supervisor;
use crate::error::{Exit, Result};
use crate::interrupt::Interrupt;
use crate::{mock, secrets};

const AFTER_HELP: &str = "\
A benchmark:   abreast run --engine localhost:8000 --input-len 512 --output-len 128 --concurrency 1,4,16
Two engines:   abreast run chat --engine localhost:8080 --engine localhost:8000 --repeats 3

Exit codes: 0 done; 1 a gate failed; 2 bad usage or input; 3 an engine could not be reached or started, stopped
answering, or completed no request; 130 interrupted. Whatever was measured is written in every case.";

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
    /// Benchmark one or more engines, with fixed lengths, a workload or a recording
    Run(Box<run::Arguments>),
    /// Answer the four questions in one report: scaling, prefix reuse, the request's path and KV exhaustion
    Study(study::Arguments),
    /// Predict another load, setting or number of replicas from one run or a timed log, without any engine
    Predict(Box<predict::Arguments>),
    /// Find the flags with the highest goodput or throughput, and measure them against your own
    Tune(Box<tune::Arguments>),
    /// Follow one chat request through each engine's source: functions, threads and hand-offs
    Trace(trace::Arguments),
    /// Say where one request's time went, and why
    Explain(explain::Arguments),
    /// Start an engine with probes in it, for `trace` and `run --probe` to attach to
    Probe(probe::Arguments),
    /// Show what a workload or a recording would send, without any engine
    Inspect(Box<inspect::Arguments>),
    /// Rebuild everything derived from a run; this also recovers a crashed one, and merges shards
    Report(report::Arguments),
    /// Serve a run's report on loopback, with its timeline one click from Perfetto
    Open(open::Arguments),
    /// Write a run's requests and engine spans as OpenTelemetry traces, in OTLP JSON
    Export(export::Arguments),
    /// Show the change from one run to another, and exit with 1 on a regression; or the error of a prediction
    Compare(compare::Arguments),
    /// Show a live dashboard of running engines, without sending any load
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

pub fn main() -> u8 {
    let words: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    if let Some(rest) = words.strip_prefix(&[supervisor::NAME.to_owned()]) {
        return supervisor::main(rest);
    }
    secrets::redact_command(&words);
    let command_line = match vllm_bench::respelled(std::env::args_os()) {
        Ok(command_line) => command_line,
        Err(error) => return show_error(&error) as u8,
    };
    let Arguments { command, self_trace } = match Arguments::try_parse_from(command_line) {
        Ok(arguments) => arguments,
        Err(error) if error.use_stderr() => {
            let _ = write!(anstream::stderr(), "{}", secrets::redact(&error.render().ansi().to_string()));
            return Exit::BadInput as u8;
        }
        Err(help) => return help.print().map_or(0, |()| 0),
    };
    let done = match self_trace {
        Some(path) => self_trace::profiled(path, || execute(command)),
        None => execute(command),
    };
    let exit = done.map_or_else(|error| show_error(&error), |done| done.exit);
    let stdout_exit = stdout_error().map(|error| show_error(&error));
    stdout_exit.filter(|_| exit == Exit::Done).unwrap_or(exit) as u8
}

fn execute(command: Command) -> Result<Done> {
    match command {
        Command::Run(arguments) => run::main(*arguments),
        Command::Study(arguments) => study::main(arguments),
        Command::Predict(arguments) => predict::main(*arguments),
        Command::Tune(arguments) => tune::main(*arguments),
        Command::Trace(arguments) => trace::main(arguments),
        Command::Explain(arguments) => explain::main(&arguments),
        Command::Probe(arguments) => probe::main(arguments),
        Command::Inspect(arguments) => inspect::main(&arguments),
        Command::Report(arguments) => report::main(&arguments),
        Command::Open(arguments) => open::main(arguments),
        Command::Export(arguments) => export::main(&arguments),
        Command::Compare(arguments) => compare::main(arguments),
        Command::Watch(arguments) => watch::main(arguments),
        Command::Record(arguments) => record::main(arguments),
        Command::Generate(arguments) => generate::main(&arguments, <Arguments as clap::CommandFactory>::command()),
        Command::Doctor(arguments) => doctor::main(arguments),
        Command::Mock(settings) => mock::serve(settings, Interrupt::install(), |port| {
            print(&format!("listening on http://127.0.0.1:{port}\n"))
        })
        .map(|()| Exit::Done.into()),
    }
}
