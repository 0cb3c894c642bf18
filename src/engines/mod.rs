//! The engines: who takes part, how each is started or reached, and how to speak to it.

mod address;
mod command;
mod encoder;
mod facts;
mod handicaps;
mod http;
mod identity;
pub mod kind;
mod launch;
mod lineup;
mod preflight;
mod sizing;
pub mod supervisor;
mod template;
mod variables;
mod vocabulary;
mod weights;

pub use address::Address;
pub use command::{Command, flag_value};
pub use encoder::{Answers, RequestEncoder};
pub use facts::Started;
pub use handicaps::inspect_build;
pub use http::{Http, client_tls, path_for, root_cause, tls_config};
pub use identity::{Identity, key_help};
pub use launch::{HEALTH_TIMEOUT, Running};
pub use lineup::{Entry, Lineup, LineupFile, Place, Recipe, free_name};
pub use preflight::check_fit;
pub use sizing::Sizing;
pub use variables::{KnownSettings, given_variables};
pub use vocabulary::{Vocabulary, tokenize, tokenize_chat};

use crate::model::EngineRecord;

impl EngineRecord {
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
