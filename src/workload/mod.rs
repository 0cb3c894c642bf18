//! Workloads: what to send, as a file describes it. Nothing here is random or depends on an engine.

mod arrival;
pub mod chat_form;
mod check;
mod length;
mod load;
mod pieces;
mod prompt;
pub mod recording;
mod sweep;
pub mod turns;

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use arrival::{Arrival, ArrivalProcess, Pause, RateStage};
pub use length::{Length, LengthDistribution, MAX_TOKENS};
pub use load::{Suite, built_in_names};
pub use pieces::{piece_scale, piece_tokens, pieces};
pub use prompt::{Prompt, Role, Segment, TextSource, total_tokens};
pub use sweep::Sweep;

use crate::model::{KvPool, Slo, Tokens};
use crate::time::{Nanos, Period};

/// What to send. Everything but `lengths` and `arrival`, or else a `recording`, has a default.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Workload {
    /// What to call this case in the results.
    pub name: Option<String>,
    /// Decides lengths, groups and arrival times. The salt decides the words.
    pub seed: u64,
    /// By default `completions`, or `chat` for a recording that holds messages.
    pub endpoint: Endpoint,
    #[serde(skip)]
    pub endpoint_is_given: bool,
    /// The longest wait for a token.
    pub stall_timeout: Period,
    /// How often the engines' metrics are read.
    pub scrape_interval: Period,
    /// Store the text of prompts and answers.
    pub keep_text: bool,
    /// Send requests even if they cannot fit, and exit with 0 even if every request fails.
    pub overload: bool,
    pub lengths: Option<Lengths>,
    pub prefix: Prefix,
    pub prompts: Prompts,
    pub conversation: Option<Conversation>,
    pub recording: Option<recording::Settings>,
    pub arrival: Option<Arrival>,
    pub window: Window,
    pub request: RequestOptions,
    pub cancel: Cancel,
    pub cache: CacheRequest,
    pub slo: Slo,
    /// Variants that run one after another. Each holds a `name` and the keys in which it differs.
    #[serde(skip_serializing)]
    #[schemars(with = "Vec<serde_json::Map<String, serde_json::Value>>")]
    pub case: (),
}

impl Default for Workload {
    fn default() -> Self {
        Workload {
            name: None,
            seed: 0,
            endpoint: Endpoint::Completions,
            endpoint_is_given: false,
            stall_timeout: Period(Nanos::secs(300)),
            scrape_interval: Period(Nanos::secs(1)),
            keep_text: false,
            overload: false,
            lengths: None,
            prefix: Prefix::default(),
            prompts: Prompts::default(),
            conversation: None,
            recording: None,
            arrival: None,
            window: Window::default(),
            request: RequestOptions::default(),
            cancel: Cancel::default(),
            cache: CacheRequest::default(),
            slo: Slo::default(),
            case: (),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Endpoint {
    Completions,
    Chat,
    /// OpenAI's Responses API.
    Responses,
    /// Anthropic's Messages API.
    Messages,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Lengths {
    /// Prompt tokens as the server counts them, with the shared prefix and the chat template.
    pub input: Option<Length>,
    pub output: Length,
}

/// The prefix that prompts share.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Prefix {
    /// The share of each prompt that its group has in common, from 0 to 1.
    pub ratio: f64,
    /// A fixed number of shared tokens, in place of `ratio`.
    pub tokens: Option<Tokens>,
    pub groups: u32,
    pub popularity: Popularity,
    /// With Zipf popularity, the group of rank k is chosen in proportion to 1 / k^exponent.
    pub exponent: f64,
    /// Unique tokens before each prompt's shared part, such as a timestamp in a system prompt.
    pub unique_head: Tokens,
    /// Send each group's prefix once before the level, so that it starts cached.
    pub prime: bool,
}

impl Default for Prefix {
    fn default() -> Self {
        Prefix {
            ratio: 0.0,
            tokens: None,
            groups: 1,
            popularity: Popularity::Equal,
            exponent: 1.0,
            unique_head: 0,
            prime: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Popularity {
    /// The groups take turns.
    #[serde(alias = "uniform")]
    Equal,
    Zipf,
}

/// Where the words come from. By default they are random common words.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Prompts {
    /// A text file to cut prompts from.
    pub corpus: Option<PathBuf>,
    /// Whole prompts, sent in turn as they are, without a salt. They replace `lengths.input`.
    pub texts: Vec<String>,
}

/// Makes each arrival a conversation, in which a turn waits for the one before it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Conversation {
    pub turns: Length,
    /// Tokens of system prompt, shared within each of `prefix.groups`, ahead of the first `lengths.input`.
    pub system: Tokens,
    /// Tokens of tool definitions after the system prompt, shared as that is. With them, each scripted answer is a
    /// tool call, and what the next turn adds is its result.
    pub tools: Tokens,
    /// The tokens that each later turn adds. By default as `lengths.input`.
    pub followup: Option<Length>,
    /// From the end of an answer to the next turn.
    pub think_time: Pause,
    pub history: History,
    /// The number of parallel sub-conversations that start after the first turn. The second turn waits for them.
    pub subagents: u32,
    pub subagent_turns: Length,
}

impl Default for Conversation {
    fn default() -> Self {
        Conversation {
            turns: Length::fixed(1),
            system: 0,
            tools: 0,
            followup: None,
            think_time: Pause::default(),
            history: History::Scripted,
            subagents: 0,
            subagent_turns: Length::fixed(1),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum History {
    /// Earlier answers are generated text of the planned length, so that every engine gets the same bytes.
    Scripted,
    /// Each engine gets its own earlier answers.
    Live,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Window {
    /// Unrelated load ahead of the window, which no figure counts.
    pub warmup: Period,
    /// How long requests are started for. 60 s if `requests` is absent too; a recording plays to its end.
    pub duration: Option<Period>,
    /// The total for each engine, level and repeat. With `duration`, whichever comes first ends the window.
    pub requests: Option<u64>,
    pub repeats: u32,
    /// Keep unrelated load on until the window's last request has ended.
    pub cooldown: bool,
    /// The longest wait for requests still open at the window's end. By default they all finish.
    pub drain: Option<Period>,
}

impl Default for Window {
    fn default() -> Self {
        Window { warmup: Period::default(), duration: None, requests: None, repeats: 1, cooldown: false, drain: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RequestOptions {
    /// Ask the engines to go on past the end-of-sequence token, so that every answer has its planned length.
    pub fixed_length: bool,
    /// Fields added to every request's JSON. They replace abreast's defaults, such as `temperature = 0`.
    pub body: serde_json::Map<String, serde_json::Value>,
    /// Headers added to every request. Their values are never stored.
    #[serde(serialize_with = "names_only")]
    pub headers: BTreeMap<String, String>,
    /// Give each request a W3C `traceparent` header, with the ids that `abreast export` gives its span.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub traceparent: bool,
}

impl Default for RequestOptions {
    fn default() -> Self {
        RequestOptions {
            fixed_length: true,
            body: serde_json::Map::new(),
            headers: BTreeMap::new(),
            traceparent: false,
        }
    }
}

fn names_only<S: serde::Serializer>(headers: &BTreeMap<String, String>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(headers.keys().map(|name| (name, crate::secrets::HIDDEN)))
}

/// Requests that the client cancels in the middle of the answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Cancel {
    /// The share of requests, from 0 to 1. Each is cancelled after a random number of tokens.
    pub share: f64,
}

/// The KV cache that launched engines get for this workload. It overrides the lineup.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CacheRequest {
    pub kv_tokens: Option<Tokens>,
    pub kv_pool: Option<KvPool>,
    /// How many requests an engine with slots may run at once. By default one for each user.
    pub slots: Option<u32>,
}

impl Workload {
    pub fn history(&self) -> History {
        self.conversation.as_ref().map_or(History::Scripted, |conversation| conversation.history)
    }
}
