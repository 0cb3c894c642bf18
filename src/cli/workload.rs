//! The workload that `run` and `inspect` take, with the flags that are short for its keys.

use std::path::Path;

use super::vllm_bench::{self, BenchFlags};
use crate::error::{Error, Result};
use crate::input::Override;
use crate::model::Tokens;
use crate::text::listed;
use crate::time::Period;
use crate::workload::{MAX_TOKENS, Suite, Sweep, built_in_names};

/// The built-in that is used when no workload is named.
const DEFAULT_WORKLOAD: &str = "random";

#[derive(clap::Args)]
#[command(next_help_heading = "Load")]
pub struct WorkloadFlags {
    #[arg(help_heading = None, help = format!(
        "A workload file, a recording, or a built-in: {} [default: {DEFAULT_WORKLOAD}, whose prompts share no prefix]",
        listed(built_in_names())
    ))]
    workload: Option<String>,
    /// Tokens in each prompt [default: the workload's, or 1024]
    #[arg(long, value_name = "N", visible_alias = "random-input-len", value_parser = tokens())]
    input_len: Option<Tokens>,
    /// Tokens in each answer [default: the workload's, or 128]
    #[arg(long, value_name = "N", visible_alias = "random-output-len", value_parser = tokens())]
    output_len: Option<Tokens>,
    /// Requests in flight, in a closed loop. A list like 1,4,16 gives a level for each [default: the workload's, or
    /// all of --num-prompts at once, or 1]
    #[arg(long, value_name = "LIST", visible_alias = "max-concurrency", alias = "users")]
    concurrency: Option<Sweep<u32>>,
    /// Requests a second with Poisson arrivals, in place of --concurrency. A list like 2,4 gives a level for each
    #[arg(long, value_name = "LIST", visible_alias = "request-rate")]
    rate: Option<Sweep<f64>>,
    /// Requests for each engine, level and repeat, in place of a duration
    #[arg(long, value_name = "N", alias = "requests")]
    num_prompts: Option<u64>,
    /// How long each level starts requests for, as in 30s or 2m [default: the workload's, or 30s]
    #[arg(long, value_name = "TIME", value_parser = seconds_or_period)]
    duration: Option<Period>,
    /// How long to send load before each level that no figure counts [default: the workload's, or 0s]
    #[arg(long, value_name = "TIME", value_parser = seconds_or_period)]
    warmup: Option<Period>,
    /// How often each level is measured. Three or more tell a real difference from noise [default: the workload's, or 1]
    #[arg(long, value_name = "N")]
    repeats: Option<u32>,
    /// Change any key of the workload, as in --set prefix.ratio=0.5 --set slo.ttft=500ms --set recording.speed=1,2,4
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    #[command(flatten)]
    bench: BenchFlags,
}

/// At most one of the two is given.
type LoadFlags<'a> = (Option<Sweep<u32>>, Option<&'a Sweep<f64>>);

fn tokens() -> clap::builder::RangedI64ValueParser<Tokens> {
    clap::value_parser!(Tokens).range(1..=i64::from(MAX_TOKENS))
}

/// Other load generators take a plain number of seconds.
fn seconds_or_period(text: &str) -> std::result::Result<Period, String> {
    if text.trim().parse::<f64>().is_ok() { format!("{text}s").parse() } else { text.parse() }
}

impl WorkloadFlags {
    pub fn load(&self) -> Result<Suite> {
        let named = self.bench.workload(self.workload.as_deref())?;
        let overrides = self.overrides(named.is_none())?;
        match named {
            Some(named) => Suite::load(named, &overrides),
            None => Suite::built_in(DEFAULT_WORKLOAD, &overrides),
        }
    }

    pub fn names_one(&self) -> bool {
        self.workload.is_some() || self.bench.names_dataset()
    }

    pub fn gives_lengths(&self) -> bool {
        self.input_len.is_some() || self.output_len.is_some()
    }

    /// This file in place of a workload that the flags name.
    pub fn load_file(&self, path: &Path) -> Result<Suite> {
        Suite::load(&path.to_string_lossy(), &self.overrides(false)?)
    }

    /// The same for the text of a workload file.
    pub fn load_text(&self, name: &str, text: &str) -> Result<Suite> {
        Suite::from_text(name, text, &self.overrides(false)?)
    }

    fn overrides(&self, is_default_workload: bool) -> Result<Vec<Override>> {
        let mut overrides = Vec::new();
        let mut set = |flag, key: &str, value: Option<String>| {
            overrides.extend(value.map(|value| Override { flag, text: format!("{key}={value}") }));
        };
        let (concurrency, rate) = self.concurrency_or_rate(is_default_workload)?;
        let period = |period: Period| format!("{}s", period.0.as_secs());
        set("--input-len", "lengths.input", self.input_len.map(|tokens| tokens.to_string()));
        set("--output-len", "lengths.output", self.output_len.map(|tokens| tokens.to_string()));
        set("--concurrency", "arrival.users", concurrency.as_ref().map(as_toml));
        set("--rate", "arrival.rate", rate.map(as_toml));
        set("--num-prompts", "window.requests", self.num_prompts.map(|requests| requests.to_string()));
        set("--duration", "window.duration", self.duration.map(period));
        set("--warmup", "window.warmup", self.warmup.map(period));
        set("--repeats", "window.repeats", self.repeats.map(|repeats| repeats.to_string()));
        let lengths = vllm_bench::Lengths { input: self.input_len, output: self.output_len, is_default_workload };
        overrides.extend(self.bench.overrides(lengths, rate.is_some())?);
        overrides.extend(Override::all(&self.set));
        Ok(overrides)
    }

    /// As in vllm bench, an infinite rate sends as fast as the concurrency allows, and without one all prompts at once.
    fn concurrency_or_rate(&self, is_default_workload: bool) -> Result<LoadFlags<'_>> {
        let is_infinite = self.rate.as_ref().is_some_and(|rate| rate.values() == [f64::INFINITY]);
        let rate = self.rate.as_ref().filter(|_| !is_infinite);
        if rate.is_some_and(|rate| rate.values().contains(&f64::INFINITY)) {
            return Err(Error::input("--rate inf is a closed loop, so it cannot be in a list of rates")
                .help("give the other rates in one run, and --rate inf in another"));
        }
        let sets_load = |setting: &String| {
            let key = setting.split('=').next().unwrap_or_default().to_lowercase();
            ["users", "concurrency", "rate", "stages", "process"].iter().any(|load| key.trim().ends_with(load))
                && !key.contains("error")
        };
        let has_no_load = (is_default_workload || self.bench.names_dataset()) && !self.set.iter().any(sets_load);
        match (&self.concurrency, rate, self.num_prompts) {
            (Some(_), Some(_), _) => Err(Error::input("--concurrency and --rate both set the load").help(
                "give --concurrency for a closed loop, or --rate for an open one. abreast does not hold arrivals back \
                 at a limit, since their wait would be missing from the latencies",
            )),
            (None, None, Some(prompts)) if is_infinite || has_no_load => {
                Ok((Some(Sweep::One(prompts.try_into().unwrap_or(u32::MAX))), None))
            }
            (None, None, None) if is_infinite => {
                Err(Error::input("--rate inf has no limit").help("add --concurrency N, or --num-prompts N"))
            }
            (concurrency, rate, _) => Ok((concurrency.clone(), rate)),
        }
    }
}

fn as_toml<T: std::fmt::Debug>(sweep: &Sweep<T>) -> String {
    match sweep {
        Sweep::One(value) => format!("{value:?}"),
        Sweep::Many(values) => format!("{values:?}"),
    }
}
