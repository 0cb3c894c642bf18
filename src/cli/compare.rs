//! `abreast compare`.

use std::path::{Path, PathBuf};

use super::output::{Done, print};
use crate::error::{Exit, Result};
use crate::findings::Findings;
use crate::findings::compare::{Comparison, Conclusion, Side};
use crate::model::Run;
use crate::report::comparison;
use crate::tables;

#[derive(clap::Args)]
pub struct Arguments {
    /// The run folder to compare with
    before: PathBuf,
    /// The run folder to judge
    after: PathBuf,
    /// How much worse a figure may be, beyond noise, before it is a regression
    #[arg(long, default_value = "5%", value_name = "PERCENT", value_parser = share)]
    threshold: f64,
    /// Exit with 1 also when a regression cannot be ruled out
    #[arg(long)]
    strict: bool,
    /// Print Markdown, for a pull request
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn share(text: &str) -> std::result::Result<f64, &'static str> {
    match crate::text::decimal(text.trim().trim_end_matches('%')) {
        Some(number) if number > 0.0 && number < 1.0 && !text.contains('%') => {
            Err("that could be a share or a percentage; write it with a % sign, as in 5% or 0.5%")
        }
        Some(percent @ 0.0..=1000.0) => Ok(percent / 100.0),
        _ => Err("give a percentage from 0 to 1000, as in 5%"),
    }
}

fn read(path: &Path) -> Result<(Run, Findings)> {
    let run = tables::open_path(path)?;
    Findings::of(&run).map(|findings| (run, findings))
}

pub fn main(arguments: Arguments) -> Result<Done> {
    let runs = [read(&arguments.before)?, read(&arguments.after)?];
    let [before, after] = runs.each_ref().map(|(run, findings)| Side { run, findings });
    let compared = Comparison::of(before, after, arguments.threshold)?;
    print(&match arguments {
        Arguments { json: true, .. } => format!("{:#}\n", serde_json::json!(compared)),
        Arguments { markdown: true, .. } => comparison::markdown(&compared),
        _ => comparison::screen(&compared),
    });
    let exit = match compared.conclusion {
        Conclusion::Regression => Exit::GateFailed,
        Conclusion::Inconclusive if arguments.strict => Exit::GateFailed,
        Conclusion::Inconclusive | Conclusion::NoRegression => Exit::Done,
    };
    Ok(exit.into())
}
