//! The flags that name engines and a run folder, which every command that sends load shares.

use std::path::PathBuf;

use crate::engines::Lineup;
use crate::error::Result;
use crate::tables::Folder;

#[derive(clap::Args)]
#[command(next_help_heading = "Engines")]
pub struct Engines {
    /// A running engine; repeat it for each. Its kind and its model are detected
    #[arg(long, value_name = "[NAME=]URL", required_unless_present = "lineup", conflicts_with = "lineup")]
    engine: Vec<String>,
    /// A file of engines to launch or to attach to
    #[arg(long, value_name = "FILE", conflicts_with_all = ["model", "api_key_env"])]
    lineup: Option<PathBuf>,
    #[command(flatten)]
    access: Access,
}

/// What it takes to speak to engines that are named by their URL.
#[derive(clap::Args)]
pub struct Access {
    /// The model to ask for, where an engine serves several
    #[arg(long)]
    model: Option<String>,
    /// The environment variable that holds the API key [default: ABREAST_API_KEY, if it is set]
    #[arg(long, value_name = "NAME")]
    api_key_env: Option<String>,
}

impl Engines {
    pub fn lineup(&self) -> Result<Lineup> {
        self.lineup.as_deref().map_or_else(|| self.access.attach(&self.engine), Lineup::open)
    }
}

impl Access {
    pub fn attach(&self, engines: &[String]) -> Result<Lineup> {
        Lineup::attach(engines, self.model.as_deref(), self.api_key_env.as_deref())
    }
}

pub fn new_folder(out: Option<&PathBuf>, name: &str) -> Result<Folder> {
    out.map_or_else(|| Folder::create_dated(name), |path| Folder::create(path))
}
