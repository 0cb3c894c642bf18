//! What a tuning has done so far. It is stored after every trial, so that `--resume` can go on from there.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::timing::TrialWindow;
use crate::error::{Error, Result};
use crate::model::Tuning;
use crate::secrets;
use crate::tables::Folder;

const FILE: &str = "tuning-state.json";
const MAX_FILE_BYTES: u64 = 64 << 20;

/// Strings that are read back as variants of an enum.
const IDENTIFIERS: [&str; 3] = ["objective", "search_end", "basis"];

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// What a resume must give again, by what the user calls each part.
    pub inputs: serde_json::Map<String, Value>,
    /// How often the load was doubled until the user's own settings missed the SLO.
    pub doublings: u32,
    /// None during the first trials.
    pub window: Option<TrialWindow>,
    /// The window before that, and the number of the last trial that had it.
    #[serde(default)]
    pub opening: Option<(TrialWindow, u32)>,
    pub tuning: Tuning,
}

pub fn is_resumable(folder: &std::path::Path) -> bool {
    folder.join(FILE).is_file()
}

impl State {
    pub fn new(inputs: Value) -> State {
        let mut inputs = inputs;
        secrets::redact_json(&mut inputs, &[]);
        State { inputs: inputs.as_object().cloned().unwrap_or_default(), ..State::default() }
    }

    /// The stored state of a tuning that had the same inputs as this one.
    pub fn resumed(self, folder: &Folder) -> Result<State> {
        let path = folder.path.join(FILE);
        let text = crate::input::read_text(&path, MAX_FILE_BYTES)?;
        let stored: State = serde_json::from_str(&text).map_err(|cause| Error::file("read", &path, cause))?;
        match self.inputs.iter().find(|(name, value)| stored.inputs.get(*name) != Some(value)) {
            Some((name, _)) => {
                Err(Error::input(format!("the {name} is not that of the tuning in {}", folder.path.display()))
                    .help("give the same files and flags as before; only --budget may change"))
            }
            None => Ok(stored),
        }
    }

    pub fn store(&self, folder: &Folder) -> Result<()> {
        let mut json = serde_json::to_value(self).map_err(|cause| Error::file("write", &folder.path, cause))?;
        secrets::redact_json(&mut json["tuning"], &IDENTIFIERS);
        folder.write(FILE, |file| writeln!(file, "{json}"))
    }

    pub fn remove(folder: &Folder) {
        let _ = std::fs::remove_file(folder.path.join(FILE));
    }
}
