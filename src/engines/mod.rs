//! The engines of a run: lineups and engine files, launching and attaching, and the preflight.

mod address;
mod command;
mod devices;
mod encoder;
mod facts;
mod flags;
mod handicaps;
mod http;
mod identity;
pub mod kind;
mod launch;
mod lineup;
mod matrix;
mod placeholders;
mod preflight;
mod sizing;
pub mod supervisor;
mod template;
mod variables;
mod vocabulary;
mod weights;

pub use address::Address;
pub use command::LaunchCommand;
pub use devices::possible_gpus;
pub use encoder::{LiveAnswers, RequestEncoder};
pub use facts::LaunchInfo;
pub use flags::flag_value;
pub use handicaps::inspect_build;
pub use http::{Http, client_tls, path_for, root_cause, tls_config};
pub use identity::{Identity, key_help};
pub use launch::{EngineProcess, HEALTH_TIMEOUT};
pub use lineup::{Deployment, LaunchSettings, Lineup, LineupEntry, LineupFile, unused_name};
pub use preflight::check_fit;
pub use sizing::Sizing;
pub use variables::{KnownSettings, given_variables};
pub use vocabulary::{Vocabulary, tokenize, tokenize_chat};
