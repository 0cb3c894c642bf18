//! The part of an engine file that a run keeps: how the engine caches and schedules, its known errors, and advice.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Tokens;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SchedulerKind {
    /// As in vLLM: a token budget for each step, chunked prefill, a prefix cache of blocks, and preemption.
    TokenBudget,
    /// As in llama.cpp: a slot for each request, chosen by its prompt, with a host cache behind the slots.
    Slots,
}

/// The scheduler that `predict` simulates for an engine, and what the engine uses for a setting that is not given.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Simulation {
    pub scheduler: SchedulerKind,
    pub slots: u32,
    pub batch_tokens: Tokens,
    /// The most tokens in one forward pass, if a step can have several.
    pub micro_batch_tokens: Option<Tokens>,
    /// The KV cache is given out in multiples of this: a block, or a slot's share.
    pub block_tokens: Tokens,
    #[serde(default)]
    pub host_cache_mib: u32,
    /// Other defaults on a GPU with much memory.
    pub large_gpu: Option<LargeGpu>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LargeGpu {
    pub from_gib: u64,
    /// Not for a GPU whose name contains this.
    pub except: String,
    pub slots: u32,
    pub batch_tokens: Tokens,
}
