//! One observed call: the row that probes yield, and all that later stages know of them.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::time::Nanos;

/// A call, or one stretch of a coroutine between two suspensions. Spans of one thread nest.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Span {
    /// The pass that it belongs to, once a run has taken it.
    pub engine: Arc<str>,
    pub level: u32,
    pub repeat: u32,
    pub name: Arc<str>,
    /// Relative to the source root or to `site-packages`.
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    pub pid: u32,
    pub tid: u32,
    pub process: Option<Arc<str>>,
    pub thread: Option<Arc<str>>,
    pub start_ns: Nanos,
    pub end_ns: Nanos,
    /// Whether this carries on a call that an earlier span began.
    pub resumed: bool,
    /// The clients' `X-Request-Id` values. In a batch, a request without one is `task:…` or `slot:…`.
    pub request_ids: Vec<String>,
    pub stage: Work,
    pub mark: Option<Mark>,
    /// The slot under [`Mark::Slot`], else what the engine file reads.
    pub value: Option<i64>,
    /// What the function hands its requests on through.
    pub sends: Option<Arc<str>>,
    /// Whether it does so once it has returned, and not while it runs.
    pub sends_after: bool,
    /// What it is handed them through: as it starts, or as it returns if all it does is wait.
    pub receives: Option<Arc<str>>,
    /// In a batch, each request's tokens, in the order of `request_ids`. Else empty, as are the next two.
    pub tokens: Vec<u32>,
    /// How many of those are prefill.
    pub prefill_tokens: Vec<u32>,
    /// How many tokens each request had in the KV cache before. Empty unless all are known.
    pub positions: Vec<u32>,
    /// Of a span marked as a batch: its number in the pass, from 0.
    pub step: Option<u32>,
    /// Of a batch whose operators were timed: from before the profiler started until it had stopped.
    pub sampling_start_ns: Option<Nanos>,
    pub sampling_end_ns: Option<Nanos>,
}

/// What a function does with the time that it does not spend in other probed functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Http,
    Template,
    Tokenize,
    Queue,
    CacheLookup,
    Schedule,
    /// The model runs: prefill or decode, as the batch says for each request.
    Forward,
    /// Speculative decoding guesses tokens. What runs inside it, a draft model included, has no spans of its own.
    Draft,
    Sample,
    Detokenize,
    Write,
    /// Passing work to another thread or process.
    HandOff,
    /// Blocked while others work. This time is never charged to the function.
    #[default]
    Wait,
}

/// What a call means for its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    /// They were put in a batch.
    Batch,
    /// The prefix cache was searched. The value is the tokens found, which a waiting request may yet lose.
    CacheLookup,
    /// It was given a slot.
    Slot,
    /// It got a token, so its prefill is over.
    Token,
    Preempted,
    /// It was set aside for want of a slot.
    Deferred,
    /// The KV cache had no room for them.
    KvFailure,
    /// The engine ended it with an error.
    Failed,
}

impl Span {
    pub fn duration(&self) -> Nanos {
        self.end_ns - self.start_ns
    }

    /// `file:line`, or as much of it as is known.
    pub fn source_location(&self) -> Option<String> {
        let file = self.file.as_deref()?;
        Some(self.line.map_or_else(|| file.to_owned(), |line| format!("{file}:{line}")))
    }
}

/// Gives an enum the names that serde uses for it, for tables to store.
macro_rules! stored_by_name {
    ($kind:ident { $($variant:ident = $name:literal),* }) => {
        impl $kind {
            pub fn name(self) -> &'static str {
                match self {
                    $($kind::$variant => $name),*
                }
            }

            pub fn from_name(name: &str) -> Option<$kind> {
                [$($kind::$variant),*].into_iter().find(|variant| variant.name() == name)
            }
        }
    };
}

stored_by_name!(Work {
    Http = "http", Template = "template", Tokenize = "tokenize", Queue = "queue", CacheLookup = "cache_lookup",
    Schedule = "schedule", Forward = "forward", Sample = "sample", Detokenize = "detokenize", Write = "write",
    Draft = "draft", HandOff = "hand_off", Wait = "wait"
});
stored_by_name!(Mark {
    Batch = "batch", CacheLookup = "cache_lookup", Slot = "slot", Token = "token", Preempted = "preempted",
    Deferred = "deferred", KvFailure = "kv_failure", Failed = "failed"
});
