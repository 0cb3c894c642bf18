//! The flags that name engines and a run folder, which every command that sends load shares.

use std::path::PathBuf;

use crate::engines::Lineup;
use crate::error::Result;
use crate::tables::Folder;

#[derive(clap::Args)]
#[command(next_help_heading = "Engines")]
pub struct Engines {
    /// A running engine, as in localhost:8000; repeat it for each. Its kind and its model are detected
    #[arg(long, value_name = "[NAME=]URL", visible_alias = "base-url")]
    #[arg(required_unless_present_any = ["lineup", "host", "port"], conflicts_with_all = ["lineup", "host", "port"])]
    engine: Vec<String>,
    /// A file of engines to launch or to attach to
    #[arg(long, value_name = "FILE", conflicts_with_all = ["model", "api_key_env", "host", "port", "served_model_name"])]
    lineup: Option<PathBuf>,
    // These three are vllm bench's.
    #[arg(long, hide = true)]
    host: Option<String>,
    #[arg(long, hide = true)]
    port: Option<u16>,
    #[arg(long, hide = true)]
    served_model_name: Option<String>,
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
        if let Some(path) = &self.lineup {
            return Lineup::open(path);
        }
        let by_parts = [format!("{}:{}", self.host.as_deref().unwrap_or("127.0.0.1"), self.port.unwrap_or(8000))];
        let engines = if self.engine.is_empty() { &by_parts[..] } else { &self.engine };
        let model = self.served_model_name.as_ref().or(self.access.model.as_ref());
        Lineup::attach(engines, model.map(String::as_str), self.access.api_key_env.as_deref())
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
