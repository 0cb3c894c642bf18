//! A probe folder's manifest.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::files::replace_file;
use super::table::Probes;
use crate::error::{Error, Result};

/// Everything that is needed to read the folder, apart from the events.
#[derive(Serialize, Deserialize)]
pub struct ProbeManifest {
    pub probes: Probes,
    pub source: Option<PathBuf>,
    pub obstacle: Option<String>,
}

const MANIFEST: &str = "probes.json";

impl ProbeManifest {
    pub fn write(&self, folder: &Path) -> Result<()> {
        let path = folder.join(MANIFEST);
        let json = serde_json::to_vec(self).map_err(|error| Error::file("write", &path, error))?;
        replace_file(&path, &json)
    }

    pub fn read(folder: &Path) -> Result<ProbeManifest> {
        let path = folder.join(MANIFEST);
        let help = "a probe folder is made by `abreast probe`";
        let text = fs::read(&path).map_err(|error| Error::file("read", &path, error).help(help))?;
        serde_json::from_slice(&text).map_err(|error| Error::file("understand", &path, error).help(help))
    }
}

/// Refuses a folder that was not prepared for probes.
pub fn check_folder(folder: &Path) -> Result<()> {
    ProbeManifest::read(folder).map(drop)
}
