//! `abreast trace`.

use std::path::PathBuf;

use super::engines::{Engines, new_folder};
use super::output::Done;
use super::run;
use crate::error::{Error, Result};
use crate::findings::traced::TRACE;
use crate::model::Mode;
use crate::runner::{Options, Runner, Step};

#[derive(clap::Args)]
pub struct Arguments {
    /// What to ask [default: 128 tokens of words that no engine has cached]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The run folder [default: traces/<date>-trace]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    engines: Engines,
}

pub fn main(Arguments { prompt, out, engines }: Arguments) -> Result<Done> {
    if prompt.as_ref().is_some_and(|prompt| prompt.trim().is_empty()) {
        return Err(Error::input("--prompt is empty").help("give it some text, or leave it out"));
    }
    let (step, lineup) = (Step::trace(prompt.as_deref())?, engines.lineup()?);
    let options = Options::new(TRACE, lineup, new_folder(out.as_ref(), TRACE)?);
    // In turn, so that no engine's hand-offs wait for a core that the other has.
    let mut runner = Runner::new(Options { mode: Some(Mode::Alternate), ..options });
    let played = runner.add(vec![step]).and_then(|levels| runner.play(levels));
    Ok(run::show(runner.conclude(played)?))
}
