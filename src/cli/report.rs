//! `abreast report`.

use std::path::PathBuf;

use super::engines::new_folder;
use super::output::{Done, print};
use super::percentiles::Percentiles;
use crate::error::{Exit, Result};
use crate::report::render::terminal;
use crate::report::{self, screens};
use crate::tables::{self, Folder, Shards};

#[derive(clap::Args)]
pub struct Arguments {
    /// A run folder, or the folders of a run's shards
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Write to this new folder, and leave the runs as they are [default for shards: traces/<date>-<workload>]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    percentiles: Percentiles,
}

pub fn main(arguments: &Arguments) -> Result<Done> {
    let sources = arguments.runs.iter().map(|path| Folder::open(path)).collect::<Result<Vec<_>>>()?;
    let folder = match &sources[..] {
        [source] => tables::gather(source, arguments.out.as_deref())?,
        _ => {
            let shards = Shards::open(&sources)?;
            let folder = new_folder(arguments.out.as_ref(), shards.title())?;
            shards.merge(&folder)?;
            folder
        }
    };
    let mut run = tables::open(&folder)?;
    if let Some(percentiles) = arguments.percentiles.asked() {
        run.manifest.percentiles = percentiles;
    }
    let findings = report::derive(&folder, run)?;
    print(&terminal::render(&screens::run::document(&findings)));
    Ok(Done { exit: Exit::Done, folder: Some(folder.path) })
}
