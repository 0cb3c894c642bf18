//! The engines: who takes part, how each is started or reached, and how to speak to it.

mod address;
mod command;
mod dialect;
mod facts;
mod handicaps;
mod http;
mod identity;
pub mod keeper;
pub mod kind;
mod launch;
mod lineup;
mod preflight;
mod sizing;
mod template;
mod variables;
mod vocabulary;
mod weights;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use address::Address;
pub use command::{Command, flag_value};
pub use dialect::{Answers, Dialect};
pub use facts::{Capacity, Started};
pub use handicaps::{BuildRecord, HandicapRecord, Presence, inspect_build};
pub use http::{Http, client_tls, path_for, root_cause, tls_config};
pub use identity::{Identity, key_help};
pub use launch::{HEALTH_TIMEOUT, Running};
pub use lineup::{Entry, Lineup, LineupFile, Place, Published, Recipe, free_name};
pub use preflight::{Trial, check_fit};
pub use sizing::Sizing;
pub use variables::{KnownSettings, given_variables};
pub use vocabulary::{Vocabulary, tokenize, tokenize_chat};

use crate::time::Nanos;

/// What a run keeps about an engine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EngineRecord {
    pub name: String,
    pub kind: String,
    pub simulated: bool,
    pub url: String,
    pub is_local: bool,
    pub model: String,
    pub cpus: Option<Vec<usize>>,
    /// What the engine, its command or its files say of it, and what the user added. Like `capacity`, they are
    /// those of its first launch: each launch has its own facts, and each pass its own capacity.
    pub facts: BTreeMap<String, String>,
    pub capacity: Capacity,
    /// Of an attached engine. A launched one has it in each launch.
    pub build: Option<BuildRecord>,
    /// Whether prompts could be cut to exact lengths with its tokenizer.
    pub exact_lengths: bool,
    /// What a chat template adds to a single message.
    pub template_tokens: Option<u32>,
    /// Request options that it refused, and that were left out.
    pub refused_options: Vec<String>,
    pub guide: kind::Guide,
    /// Empty for an attached engine.
    pub launches: Vec<LaunchRecord>,
    /// The variables that its engine file calls settings. None in an older run, which stored the values of all.
    pub env_settings: Option<Vec<String>>,
    /// What an attached engine's first requests took. A router may load the model on the first.
    pub first_requests: Vec<Trial>,
    /// The end of its log, if it died during the run.
    pub died: Option<String>,
    /// What probes found and missed in it, in a run that has them.
    pub probes: Option<crate::probe::Coverage>,
}

impl EngineRecord {
    /// Without the note in brackets that says where it is from.
    pub fn fact(&self, name: &str) -> Option<&str> {
        self.facts.get(name)?.split(" (").next()
    }

    /// Hides what an older run stored of variables that are not settings, also where its `notes` quote a log.
    pub fn redact_variables(&mut self, notes: &mut [String]) {
        let settings = match &self.env_settings {
            Some(patterns) => KnownSettings { patterns: patterns.clone() },
            None => KnownSettings::of(&kind::Kind::built_in(&self.kind).and_then(Result::ok).unwrap_or_default()),
        };
        for launch in &mut self.launches {
            let hidden = settings.hidden_values(&launch.env, &launch.command);
            for text in self.died.iter_mut().chain(notes.iter_mut()) {
                *text = hidden.redact(text);
            }
            launch.env = settings.redact_env(&launch.env);
            launch.command = settings.redact_command(&launch.command);
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LaunchRecord {
    pub command: Vec<String>,
    /// Only settings have their values here.
    pub env: BTreeMap<String, String>,
    /// From the start of the process until it answered as ready.
    pub ready_after_ns: Nanos,
    /// Unrelated requests, sent one by one and discarded.
    pub first_requests: Vec<Trial>,
    /// The levels that were sent to it. This and the rest are None in older runs.
    pub levels: Option<Vec<u32>>,
    pub port: Option<u16>,
    pub facts: Option<BTreeMap<String, String>>,
    pub build: Option<BuildRecord>,
}
