//! `abreast report`.

use std::path::PathBuf;

use super::{Done, print};
use crate::error::{Exit, Result};
use crate::report::{self, screen};
use crate::tables::{self, Folder};

#[derive(clap::Args)]
pub struct Arguments {
    /// A run folder, or the folders of a run's shards
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// Write to this new folder, and leave the runs as they are
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn main(arguments: &Arguments) -> Result<Done> {
    let sources = arguments.runs.iter().map(|path| Folder::open(path)).collect::<Result<Vec<_>>>()?;
    let folder = tables::gather(&sources, arguments.out.as_deref())?;
    let (run, findings) = report::derive(&folder)?;
    print(&screen::render(&run, &findings));
    Ok(Done { exit: Exit::Done, folder: Some(folder.path) })
}
