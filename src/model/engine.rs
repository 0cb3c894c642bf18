//! What a run keeps about each engine and each of its launches.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Attention, BuildRecord, Coverage, DevicePeak, Guide, Tokens};
use crate::text::without_note;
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
    /// The GPUs that it was seen to compute on, by their positions in the hardware's list. None in an older run.
    pub gpus: Option<Vec<u32>>,
    /// Only in a run that timed operators.
    pub peak: Option<DevicePeak>,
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
    /// What else the preflight changed in its requests.
    pub request_changes: Vec<RequestChange>,
    pub guide: Guide,
    /// None in an older run.
    pub entry: Option<EntryRecord>,
    /// Empty for an attached engine.
    pub launches: Vec<LaunchRecord>,
    /// The variables that its engine file calls settings. None in an older run, which stored the values of all.
    pub env_settings: Option<Vec<String>>,
    /// What an attached engine's first requests took. A router may load the model on the first.
    pub first_requests: Vec<Trial>,
    /// The end of its log, if it died during the run.
    pub died: Option<String>,
    /// What probes found and missed in it, in a run that has them.
    pub probes: Option<Coverage>,
}

impl EngineRecord {
    /// Without the note in brackets that says where it is from.
    pub fn fact(&self, name: &str) -> Option<&str> {
        self.facts.get(name).map(|fact| without_note(fact))
    }

    /// Whether it is known to have speculative decoding turned on.
    pub fn speculates(&self) -> bool {
        self.fact("speculation").is_some_and(|method| !method.eq_ignore_ascii_case("none"))
    }

    /// Whether abreast is to launch it, and has not yet seen it ready.
    pub fn is_waiting_for_launch(&self) -> bool {
        self.url.is_empty() && self.entry.as_ref().is_some_and(|entry| !entry.is_attached)
    }

    /// An earlier launch, which got no request, may have served only to show the size of its KV cache.
    pub fn first_used_launch(&self) -> Option<&LaunchRecord> {
        self.launches.iter().find(|launch| !launch.first_requests.is_empty()).or(self.launches.last())
    }

    /// Its KV cache holds more or fewer tokens than its size, in requests that are shorter than its longest.
    pub fn kv_size_depends_on_length(&self) -> bool {
        self.facts.contains_key("kv_request_tokens")
    }

    /// Whether a prompt can resume only where the engine has saved the state of some layers. None if unknown.
    pub fn needs_context_checkpoints(&self) -> Option<bool> {
        let keeps_all_tokens = self.fact("keeps_past_window").is_some_and(|on| ["true", "1", "on"].contains(&on));
        Some(match Attention::from_facts(&self.facts)? {
            Attention::Full => false,
            Attention::SlidingWindow => !keeps_all_tokens,
            Attention::Recurrent => true,
        })
    }

    /// What its engine file advises for more context checkpoints, if its model needs them.
    pub fn checkpoint_advice(&self) -> Option<&String> {
        self.needs_context_checkpoints().filter(|needs| *needs)?;
        let is_recurrent = Attention::from_facts(&self.facts)? == Attention::Recurrent;
        self.guide.advice.get(if is_recurrent { "no_checkpoint_recurrent" } else { "no_checkpoint_sliding_window" })
    }

    /// A loopback address may lead through a tunnel, and a GPU that NVML does not know may do the work.
    pub fn computes_on_cpus_here(&self) -> bool {
        let of_launches = self.launches.iter().filter_map(|launch| launch.build.as_ref());
        let mut builds = self.build.iter().chain(of_launches).peekable();
        builds.peek().is_some()
            && builds.all(|build| {
                build.not_seen_here.is_none() && build.gpu.as_ref().is_some_and(|gpu| gpu.is_used == Some(false))
            })
    }

    pub fn has_prefix_caching_off(&self) -> bool {
        self.fact("prefix_caching").is_some_and(|on| on.eq_ignore_ascii_case("false"))
    }
}

/// A fact that is a positive count, without the note in brackets that says where it is from.
pub fn fact_number(facts: &BTreeMap<String, String>, name: &str) -> Option<u32> {
    let number: f64 = without_note(facts.get(name)?).parse().ok()?;
    (1.0..4e9).contains(&number).then_some(number as u32)
}

/// A way in which an engine's requests differ from the workload's usual ones.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestChange {
    /// Both of these got `max_completion_tokens` instead.
    MaxTokensRefused,
    MaxTokensIgnored,
    /// The endpoint that its URL names, in place of the workload's.
    ChatEndpoint,
    CompletionsEndpoint,
    ResponsesEndpoint,
    MessagesEndpoint,
    /// Both of these got tools' definitions, calls and results as the text of ordinary messages.
    ToolsRefused,
    ToolsNotRendered,
    /// Earlier answers were sent without their reasoning.
    ReasoningRefused,
}

/// What the lineup or the command line gave for an engine, without its secrets.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EntryRecord {
    pub name: Option<String>,
    /// None where it was detected.
    pub kind: Option<String>,
    pub is_attached: bool,
    /// It was sent an API key.
    pub is_authenticated: bool,
    pub model: Option<String>,
    pub image: Option<String>,
    pub container: Option<ContainerRuntime>,
    pub container_args: Vec<String>,
    pub command: Option<Vec<String>>,
    pub args: Vec<String>,
    /// Only settings have their values here.
    pub env: BTreeMap<String, String>,
    /// Each engine of a matrix has the whole `[[engine]]`, before its values were added to `args` and `env`.
    pub vary: serde_json::Map<String, serde_json::Value>,
    /// None for the default.
    pub ready_timeout_ns: Option<Nanos>,
    pub source: Option<String>,
    pub probe_dir: Option<String>,
    /// In place of the lineup's.
    pub price_per_hour: Option<f64>,
    pub disclosure: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ContainerRuntime {
    Docker,
    Podman,
}

impl ContainerRuntime {
    /// In order of preference.
    pub const ALL: [ContainerRuntime; 2] = [ContainerRuntime::Docker, ContainerRuntime::Podman];

    pub fn program(self) -> &'static str {
        match self {
            ContainerRuntime::Docker => "docker",
            ContainerRuntime::Podman => "podman",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LaunchRecord {
    /// In a container, the command inside it.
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Capacity {
    /// The longest request, prompt and answer together.
    pub context_tokens: Option<Tokens>,
    pub slots: Option<u32>,
    pub block_tokens: Option<Tokens>,
    /// The tokens that requests can hold in the KV cache at once.
    pub kv_tokens: Option<u64>,
    pub kv_pool: Option<KvPool>,
}

impl Capacity {
    /// The longest request that can run at all.
    pub fn longest_request(&self) -> Option<Tokens> {
        self.context_tokens.into_iter().chain(self.kv_tokens.and_then(|tokens| tokens.try_into().ok())).min()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum KvPool {
    /// Each slot has its own share.
    #[default]
    Split,
    /// All requests draw on one pool.
    Unified,
}

/// One request outside any level.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Trial {
    pub input_tokens: Option<Tokens>,
    pub output_tokens: Option<Tokens>,
    pub ttft_ns: Option<Nanos>,
    /// From the first token to the last.
    pub decode_ns: Option<Nanos>,
    /// As the engine reports it. The rest of the TTFT went to waiting, or to loading the model.
    pub prefill_ns: Option<Nanos>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Published {
    pub engine: String,
    pub users: u32,
    /// In total over all users.
    pub output_tokens_per_s: f64,
    pub source: String,
}
