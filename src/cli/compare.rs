//! `abreast compare`.

use std::path::PathBuf;

use super::output::{Done, print};
use crate::error::{Exit, Result};
use crate::findings::Findings;
use crate::findings::compare::Conclusion;
use crate::report::render::{markdown, terminal};
use crate::report::screens::{comparison, prediction_error};
use crate::report::wording::comparison::ComparisonText;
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

pub fn main(arguments: Arguments) -> Result<Done> {
    let before = Findings::of(tables::open_path(&arguments.before)?)?;
    let after = Findings::of(tables::open_path(&arguments.after)?)?;
    let compared = ComparisonText::of(&before, &after, arguments.threshold)?;
    let has_errors = !compared.comparison.prediction_errors.is_empty();
    print(&match arguments {
        Arguments { json: true, .. } => format!("{:#}\n", serde_json::json!(compared)),
        Arguments { markdown: true, .. } if has_errors => markdown::render(&prediction_error::document(&compared), 3),
        _ if has_errors => terminal::render(&prediction_error::document(&compared)),
        Arguments { markdown: true, .. } => markdown::render(&comparison::for_pull_request(&compared), 3),
        _ => terminal::render(&comparison::for_terminal(&compared)),
    });
    let exit = match compared.comparison.conclusion {
        Conclusion::Regression => Exit::GateFailed,
        Conclusion::Inconclusive if arguments.strict => Exit::GateFailed,
        Conclusion::Inconclusive | Conclusion::NoRegression => Exit::Done,
    };
    Ok(exit.into())
}
