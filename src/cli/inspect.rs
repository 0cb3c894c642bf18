//! `abreast inspect`.

use super::output::{Done, print};
use super::workload::WorkloadFlags;
use crate::error::{Error, Exit, Result};
use crate::report::render::terminal;
use crate::report::screens::inspect::Inspection;
use crate::runner::levels_of;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also give the hits of an LRU cache of this many tokens
    #[arg(long, value_name = "N")]
    cache_tokens: Option<u64>,
    #[command(flatten)]
    workload: WorkloadFlags,
}

pub fn main(arguments: &Arguments) -> Result<Done> {
    let suite = arguments.workload.load()?;
    let levels = levels_of(&suite)?;
    let inspection = Inspection::new(&suite.name, &levels, arguments.cache_tokens)?;
    if let Some(broken) = levels.iter().find_map(|level| level.recorded.as_ref()?.read_problems().broken) {
        return Err(Error::input(broken));
    }
    print(&if arguments.json {
        format!("{:#}\n", serde_json::json!(inspection))
    } else {
        terminal::render(&inspection.document())
    });
    Ok(Exit::Done.into())
}
