//! The part of an engine file that a run keeps: how the engine caches, its known errors, and advice.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Simulation;

/// The part of an engine file that a run keeps, so that its findings need nothing else.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Guide {
    pub cache: Cache,
    pub errors: Vec<KnownError>,
    pub advice: BTreeMap<String, String>,
    pub enable_metrics: Option<String>,
    pub simulation: Option<Simulation>,
}

impl Guide {
    pub fn explain(&self, message: &str) -> Option<&KnownError> {
        self.errors.iter().find(|known| message.contains(&known.contains))
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cache {
    pub reuse: Option<Reuse>,
    /// Blocks that hold no request's tokens.
    pub reserved_blocks: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reuse {
    /// Whole blocks, shared between all requests.
    Blocks,
    /// To the token, but only from what the request's own slot holds.
    Slots,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KnownError {
    pub contains: String,
    pub kind: ErrorKind,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    KvExhausted,
    TooLong,
    Overloaded,
    InvalidUtf8,
    /// The engine ended an answer that repeated itself.
    Repetition,
    Crashed,
}
