//! `abreast doctor`.

use std::path::PathBuf;

use super::output::{Done, print};
use crate::doctor::{self, DoctorCheck};
use crate::engines::Lineup;
use crate::error::{Exit, Result};
use crate::interrupt::Interrupt;
use crate::report::document::Tone;
use crate::report::render::terminal::paragraph;

#[derive(clap::Args)]
pub struct Arguments {
    /// Check probing for this lineup's engines, without starting them [default: those on PATH]
    #[arg(long, value_name = "FILE")]
    lineup: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(Arguments { lineup, json }: Arguments) -> Result<Done> {
    let lineup = lineup.as_deref().map(Lineup::open).transpose()?;
    let checkup = doctor::examine(lineup.as_ref(), Interrupt::install())?;
    let width = checkup.checks.iter().map(|check| check.name.chars().count()).max().unwrap_or(0);
    let line = |DoctorCheck { name, finding, remedy }: &DoctorCheck| {
        let (mark, tone) = if remedy.is_none() { ("ok", Tone::Good) } else { ("!!", Tone::Warning) };
        let remedy =
            remedy.as_ref().map(|remedy| paragraph(&Tone::Faint.cell(format!("{:width$}      → ", "")), remedy));
        paragraph(&tone.cell(format!("{mark}  {name:<width$}  ")), finding) + &remedy.unwrap_or_default()
    };
    print(&if json {
        format!("{:#}\n", serde_json::json!(checkup))
    } else {
        checkup.checks.iter().map(line).collect()
    });
    Ok(Exit::Done.into())
}
