//! The environment variables that load probes into an engine.

use std::collections::BTreeMap;

/// The result of preparing a probe folder.
#[derive(Debug, Default, PartialEq)]
pub struct ProbeSetup {
    /// Variables to set on top of the engine's own. Search paths include their earlier entries.
    pub env: Vec<(String, String)>,
    /// Why the engine will record nothing, where that is known already. `env` is then empty.
    pub obstacle: Option<String>,
}

/// The environment that an engine is about to get.
pub struct Environment<'a>(pub &'a BTreeMap<String, String>);

impl Environment<'_> {
    pub fn get(&self, name: &str) -> Option<String> {
        self.0.get(name).cloned().or_else(|| std::env::var(name).ok()).filter(|value| !value.is_empty())
    }

    pub fn prepended(&self, name: &str, entry: &str) -> (String, String) {
        (name.to_owned(), self.get(name).map_or_else(|| entry.to_owned(), |rest| format!("{entry}:{rest}")))
    }

    pub fn appended(&self, name: &str, entry: &str) -> (String, String) {
        (name.to_owned(), self.get(name).map_or_else(|| entry.to_owned(), |rest| format!("{rest}:{entry}")))
    }
}
