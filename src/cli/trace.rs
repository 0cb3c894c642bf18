//! `abreast trace`.

use std::path::PathBuf;

use super::engines::{Engines, new_folder};
use super::output::Done;
use super::run;
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::model::Mode;
use crate::model::TRACE;
use crate::runner::{LevelPlan, RunOptions, Runner};
use crate::workload::Endpoint;

#[derive(clap::Args)]
pub struct Arguments {
    /// What to ask [default: 128 tokens of words that no engine has cached]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The API to send it through
    #[arg(long, value_enum, default_value = "chat")]
    endpoint: Endpoint,
    /// Also time every operator of its prefill and of some decode steps, into operators.parquet
    #[arg(long)]
    operators: bool,
    /// The run folder [default: traces/<date>-trace]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    engines: Engines,
}

pub fn main(Arguments { prompt, endpoint, operators, out, engines }: Arguments) -> Result<Done> {
    if prompt.as_ref().is_some_and(|prompt| prompt.trim().is_empty()) {
        return Err(Error::input("--prompt is empty").help("give it some text, or leave it out"));
    }
    let plan = LevelPlan::trace(prompt.as_deref(), endpoint)?;
    // One request is too short for a budget. Most of its decode steps stay plain all the same.
    let plan = if operators { plan.with_operators(1.0) } else { plan };
    let lineup = engines.lineup()?;
    let options = RunOptions::new(TRACE, lineup, new_folder(out.as_ref(), TRACE)?);
    // The engines run in turn, so that neither waits for a core that the other is using.
    let mut runner = Runner::new(RunOptions { mode: Some(Mode::Alternate), ..options }, Interrupt::install());
    let played = runner.add(vec![plan]).and_then(|levels| runner.play(levels));
    Ok(run::show(runner.finish(played)?))
}
