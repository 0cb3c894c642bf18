//! `abreast mock`: a simulated engine with configured speeds, cache and faults, so that measurements can be checked
//! against known values.

mod cache;
mod events;
mod model;
mod scheduler;
mod server;

use std::str::FromStr;

use clap::ValueEnum;

pub use server::serve;

use crate::model::Tokens;
use crate::time::Period;

#[derive(Clone, Debug, clap::Args)]
pub struct Settings {
    /// The port on 127.0.0.1; 0 picks a free one
    #[arg(long, default_value_t = 8900)]
    pub port: u16,
    /// The model's name
    #[arg(long, default_value = "mock")]
    pub model: String,
    /// Require this API key
    #[arg(long, value_name = "KEY")]
    pub api_key: Option<String>,

    /// The time from getting a slot to the first token, not counting the prefill
    #[arg(long, default_value = "20ms", help_heading = "Speed")]
    pub ttft: Period,
    /// The time between tokens, for a request that runs alone
    #[arg(long, default_value = "10ms", help_heading = "Speed")]
    pub tpot: Period,
    /// The prefill time for each prompt token that is not cached
    #[arg(long, default_value = "0s", help_heading = "Speed")]
    pub prefill_per_token: Period,
    /// Added to each token's time for every other running request
    #[arg(long, default_value = "0s", help_heading = "Speed")]
    pub batch_cost: Period,
    /// A prefill delays the running requests by the time of at most this many tokens
    #[arg(long, default_value_t = 0, value_name = "TOKENS", help_heading = "Speed")]
    pub prefill_chunk: Tokens,
    /// Added to each token's time for every 1,000 tokens written so far, as when a device overheats
    #[arg(long, default_value = "0s", help_heading = "Speed")]
    pub slowdown: Period,
    /// Added to the first request, as when a model is loaded on demand
    #[arg(long, default_value = "0s", help_heading = "Speed")]
    pub load_time: Period,
    /// Tokens in each event, as under speculative decoding
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..), help_heading = "Speed")]
    pub tokens_per_event: Tokens,

    /// Requests that run at once; the others wait
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..), help_heading = "Capacity")]
    pub slots: u32,
    /// The longest request
    #[arg(long, default_value_t = 1 << 20, help_heading = "Capacity")]
    pub context_tokens: Tokens,
    /// The size of the KV cache
    #[arg(long, default_value_t = 1 << 24, help_heading = "Capacity")]
    pub kv_tokens: Tokens,
    /// The cache is kept and reused in blocks of this size
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(1..), help_heading = "Capacity")]
    pub block_tokens: Tokens,
    /// Turn prefix caching off
    #[arg(long, help_heading = "Capacity")]
    pub no_prefix_cache: bool,
    /// What happens when the KV cache runs out
    #[arg(long, value_enum, default_value_t = WhenFull::Queue, help_heading = "Capacity")]
    pub when_full: WhenFull,

    /// Inject a fault into every Nth request that has an X-Request-Id: http-error, engine-error, truncate, reset, garbage, stall or short
    #[arg(long, value_name = "KIND:N", help_heading = "Faults")]
    pub fault: Vec<Fault>,
    /// Do not expose these, like a minimal server
    #[arg(long, value_enum, value_delimiter = ',', help_heading = "Faults")]
    pub hide: Vec<Hidden>,
    /// Write other words from this token of each answer on
    #[arg(long, value_name = "TOKEN", help_heading = "Faults")]
    pub diverge_at: Option<Tokens>,
    /// Answer /metrics only after this long
    #[arg(long, default_value = "0s", help_heading = "Faults")]
    pub scrape_delay: Period,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum WhenFull {
    /// A request waits until there is room for its whole answer
    Queue,
    /// The newest running request is preempted, and computed again later
    Preempt,
    /// An answer ends early when there is no room for its next token
    Cut,
    /// A request gets HTTP 503 if there is no room for its whole answer
    Reject,
    /// Every running request fails
    Fail,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Hidden {
    Tokenizer,
    Metrics,
    /// All counts in the stream
    Usage,
    /// The count of cached tokens in the stream
    Cached,
    /// Its kind and its limits
    Identity,
    /// Tools' definitions and calls, which its chat template then leaves out
    Tools,
}

/// Every fault except an HTTP error occurs halfway through the answer.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum FaultKind {
    HttpError,
    EngineError,
    Truncate,
    Reset,
    Garbage,
    Stall,
    Short,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    kind: FaultKind,
    every: std::num::NonZeroU64,
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(text: &str) -> Result<Fault, String> {
        let (kind, every) = text.split_once(':').unwrap_or((text, "1"));
        let kind = FaultKind::from_str(kind, true)
            .map_err(|_| "the kinds are http-error, engine-error, truncate, reset, garbage, stall and short")?;
        Ok(Fault { kind, every: every.parse().map_err(|_| "N is a whole number from 1 up, as in stall:10")? })
    }
}
