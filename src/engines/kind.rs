//! Engine files: everything that abreast knows about one kind of engine.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::handicaps::BuildRules;
use super::placeholders::{PLACEHOLDERS, placeholders};
use super::tunable::{self, Tunable};
use crate::error::Result;
use crate::input::Document;
use crate::model::{Cache, Guide, KnownError, Metric, Simulation, Tokens};
use crate::probe::Probes;

/// Every file in `engines/`, with its name, as the build script lists them.
const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/engines.rs"));

/// The kind of a server that no engine file detects.
const FALLBACK: &str = "openai";

/// One kind of engine. Every part is optional.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Engine")]
pub struct Kind {
    /// By default the file's name.
    pub name: String,
    /// Its results are labelled as simulated.
    pub simulated: bool,
    pub detect: Detect,
    pub launch: Option<Launch>,
    pub request: RequestFields,
    pub tokenize: Tokenize,
    pub cache: Cache,
    /// Without it, `abreast predict` refuses this engine.
    pub simulation: Option<Simulation>,
    /// The flags that `abreast tune` tries, and what it must know of them.
    pub tuning: Vec<Tunable>,
    /// The sources of each fact, in order of preference.
    pub facts: BTreeMap<String, Vec<FactSource>>,
    /// The handicaps that the fairness check `build` looks for.
    pub build: Option<BuildRules>,
    pub metrics: Metrics,
    pub errors: Vec<KnownError>,
    /// What to try for each symptom, in this engine's own flags.
    pub advice: BTreeMap<String, String>,
    pub probes: Option<Probes>,
    /// None for a built-in kind.
    #[serde(skip)]
    pub file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Detect {
    /// Values of `owned_by` in `/v1/models`.
    pub owned_by: Vec<String>,
    /// Prefixes of the `Server` header.
    pub server: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Launch {
    pub command: Vec<String>,
    /// Each is a flag with its value. One with a placeholder that has no value is left out.
    pub args: Vec<Vec<String>>,
    pub env: BTreeMap<String, String>,
    /// Variables that are settings, so that a run stores their values. A `*` at the end matches any suffix.
    pub env_settings: Vec<String>,
    /// A path that answers 200 once the engine is ready. By default `/v1/models`.
    pub ready: Option<String>,
    /// Flags that mean the same.
    pub spellings: Vec<Vec<String>>,
    /// Pairs of flags that cancel each other.
    pub opposites: Vec<[String; 2]>,
    /// Flags that older versions refuse. If the engine refuses one, it is started again without it.
    pub optional: Vec<String>,
    /// The engine gives each slot its own part of the cache, rounded up to this.
    pub slot_multiple: Option<Tokens>,
    pub block_tokens: Option<BlockFlag>,
    /// The most slots that the engine starts with.
    pub max_slots: Option<u32>,
    pub context_margin: Option<ContextMargin>,
    /// The model's name in requests, where the engine cannot be told one.
    pub served_model: Option<String>,
    /// It leaves nothing behind if it is killed, so it is not waited for after requests were cancelled.
    pub killable: bool,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BlockFlag {
    pub flag: String,
    /// Without it, the engine chooses its block size, which is then read from its facts.
    pub default: Option<Tokens>,
}

/// With `flag`, the engine keeps up to `tokens` of each request's context for itself.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ContextMargin {
    pub flag: String,
    pub tokens: Tokens,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RequestFields {
    /// It accepts token ids as the prompt of a completion.
    pub token_ids: bool,
    /// Fields that make it report counts with each event.
    pub reporting: Map<String, Value>,
    /// Fields that make it write until `max_tokens`.
    pub fixed_length: Map<String, Value>,
    /// It ends a stream without a finish reason when it has sent one token this many times in a row.
    pub repeat_limit: Option<u32>,
    /// What differs for the Responses API.
    pub responses: EndpointFields,
    /// What differs for the Messages API.
    pub messages: EndpointFields,
}

/// Each replaces the key of the same name under `[request]`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EndpointFields {
    pub reporting: Option<Map<String, Value>>,
    pub fixed_length: Option<Map<String, Value>>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Tokenize {
    /// From `{text}` to token ids.
    pub text: Option<TokenizerCall>,
    /// From `{messages}` to token ids.
    pub chat: Option<TokenizerCall>,
    /// From `{messages}` to text, in place of `chat`.
    pub render_chat: Option<TokenizerCall>,
}

/// A POST, and where in its JSON answer the result is.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Call")]
pub struct TokenizerCall {
    pub path: String,
    pub body: Map<String, Value>,
    pub pointer: String,
}

/// One source of a fact.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FactSource {
    /// A path to GET, with `pointer` into its JSON. A `*` in the pointer adds up the numbers in all items of a list.
    pub path: Option<String>,
    pub pointer: Option<String>,
    /// Posts this to `path`, in place of a GET.
    pub body: Option<Map<String, Value>>,
    /// A pointer into the model's entry in `/v1/models`.
    pub model: Option<String>,
    /// A metric, with the `label` to read, or else its value.
    pub metric: Option<String>,
    pub label: Option<String>,
    /// In place of `label`: the fact is how many values this label of the metric has.
    pub count: Option<String>,
    /// A flag or variable of a launched engine, with the `default` that holds without it.
    pub flag: Option<String>,
    pub default: Option<String>,
    /// A regular expression over a launched engine's log, whose first group is the fact.
    pub log: Option<String>,
    /// The conda package that a launched engine's program came from.
    pub package: Option<String>,
    /// A value to ignore, so that the next source is tried.
    pub unless: Option<String>,
    /// A regular expression that the whole value must match, or the next source is tried.
    pub only: Option<String>,
    /// The fact, in place of the value that was read.
    pub value: Option<String>,
    /// Added to the number that was read.
    pub plus: Option<i64>,
    /// Shown beside a fact from this source.
    pub note: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    pub path: Option<String>,
    /// How to turn them on.
    pub enable: Option<String>,
    /// abreast's metric names, each with the engine's names for it in order of preference.
    pub names: BTreeMap<Metric, Vec<String>>,
    /// Labels that number ranks which work on the same requests, and each report all of them.
    pub copy_labels: Vec<String>,
    /// Labels that split a gauge into parts, beside its total, in which they are empty.
    pub part_labels: Vec<String>,
}

impl Kind {
    pub fn built_in_names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|(name, _)| *name)
    }

    pub fn built_in(name: &str) -> Option<Result<Arc<Kind>>> {
        let (name, text) = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
        Some(Document::built_in(name, text).and_then(|document| Kind::read(name, &document)))
    }

    pub fn open(path: &Path) -> Result<Arc<Kind>> {
        let mut kind = Kind::read(&path.file_stem().unwrap_or_default().to_string_lossy(), &Document::open(path)?)?;
        Arc::make_mut(&mut kind).file = Some(path.to_owned());
        Ok(kind)
    }

    /// The built-in kind that a server's answer to `/v1/models` points to.
    pub fn detect(owned_by: &str, server: &str) -> Result<Arc<Kind>> {
        let mut fallback = Arc::default();
        for kind in Kind::built_in_names().filter_map(Kind::built_in) {
            let kind = kind?;
            if kind.detect.owned_by.iter().any(|name| name == owned_by)
                || kind.detect.server.iter().any(|start| server.starts_with(start))
            {
                return Ok(kind);
            }
            if kind.name == FALLBACK {
                fallback = kind;
            }
        }
        Ok(fallback)
    }

    fn read(name: &str, document: &Document) -> Result<Arc<Kind>> {
        let mut kind: Kind = document.read()?;
        if kind.name.is_empty() {
            name.clone_into(&mut kind.name);
        }
        for (fact, sources) in &kind.facts {
            for (position, source) in sources.iter().enumerate() {
                source.check().map_err(|why| document.error_at(&format!("facts.{fact}.{position}"), why))?;
            }
        }
        if let Some((key, text)) = kind.paths().find(|(_, text)| !text.is_empty() && !text.starts_with('/')) {
            let error = document.error_at(&key, "a path or a pointer starts with a slash");
            return Err(error.help(format!("write \"/{text}\"")));
        }
        if let Some(launch) = &kind.launch {
            launch.check_placeholders(document)?;
        }
        tunable::validate(&kind.tuning, document)?;
        if let Some(rules) = &kind.build {
            rules.validate(document)?;
        }
        if let Some(probes) = &kind.probes {
            probes.validate().map_err(|why| document.error_at("probes", why))?;
        }
        Ok(Arc::new(kind))
    }

    /// Every URL path and JSON pointer in it, each with its key.
    fn paths(&self) -> impl Iterator<Item = (String, &String)> {
        let Tokenize { text, chat, render_chat } = &self.tokenize;
        let mut paths = vec![
            ("launch.ready".to_owned(), self.launch.as_ref().and_then(|launch| launch.ready.as_ref())),
            ("metrics.path".to_owned(), self.metrics.path.as_ref()),
        ];
        for (name, call) in [("text", text), ("chat", chat), ("render_chat", render_chat)] {
            paths.push((format!("tokenize.{name}.path"), call.as_ref().map(|call| &call.path)));
            paths.push((format!("tokenize.{name}.pointer"), call.as_ref().map(|call| &call.pointer)));
        }
        for (fact, sources) in &self.facts {
            for (position, FactSource { path, pointer, model, .. }) in sources.iter().enumerate() {
                let named = [("path", path), ("pointer", pointer), ("model", model)];
                paths.extend(named.map(|(key, text)| (format!("facts.{fact}.{position}.{key}"), text.as_ref())));
            }
        }
        paths.into_iter().filter_map(|(key, text)| Some((key, text?)))
    }

    pub fn ready_path(&self) -> &str {
        self.launch.as_ref().and_then(|launch| launch.ready.as_deref()).unwrap_or("/v1/models")
    }

    pub fn guide(&self) -> Guide {
        Guide {
            cache: self.cache,
            errors: self.errors.clone(),
            advice: self.advice.clone(),
            simulation: self.simulation.clone(),
            enable_metrics: self.metrics.enable.clone(),
        }
    }
}

impl Launch {
    /// Every flag that means the same as `flag`, itself included.
    pub fn spellings_of<'a>(&'a self, flag: &'a str) -> Vec<&'a str> {
        let group = self.spellings.iter().find(|group| group.iter().any(|spelling| spelling == flag));
        group.map_or(vec![flag], |group| group.iter().map(String::as_str).collect())
    }

    /// The flag that abreast gives one of these placeholders to.
    pub fn flag_for(&self, placeholders: &[&str]) -> Option<&str> {
        let has_one = |group: &&Vec<String>| group.iter().any(|word| placeholders.contains(&word.as_str()));
        self.args.iter().find(has_one)?.first().map(String::as_str)
    }

    fn check_placeholders(&self, document: &Document) -> Result<()> {
        let args = self
            .args
            .iter()
            .enumerate()
            .flat_map(|(position, group)| group.iter().map(move |word| (format!("launch.args.{position}"), word)));
        let env = self.env.iter().map(|(name, text)| (format!("launch.env.{name}"), text));
        let command = self.command.iter().map(|word| ("launch.command".to_owned(), word));
        let served = self.served_model.iter().map(|name| ("launch.served_model".to_owned(), name));
        for (key, text) in args.chain(env).chain(command).chain(served) {
            if let Some(unknown) = placeholders(text).find(|name| !PLACEHOLDERS.contains(name)) {
                let error = document.error_at(&key, format!("unknown placeholder `{{{unknown}}}`"));
                return Err(error.help(format!("the placeholders are {}", crate::text::listed(PLACEHOLDERS))));
            }
        }
        Ok(())
    }
}

impl FactSource {
    fn check(&self) -> std::result::Result<(), String> {
        let sources = [&self.path, &self.model, &self.metric, &self.flag, &self.log, &self.package];
        if sources.into_iter().flatten().count() != 1 || self.path.is_some() != self.pointer.is_some() {
            return Err(
                "give exactly one of `path` with `pointer`, `model`, `metric`, `flag`, `log` and `package`".into()
            );
        }
        if self.body.is_some() && self.path.is_none() {
            return Err("`body` needs a `path` to post it to".into());
        }
        for (key, pattern) in [("log", &self.log), ("only", &self.only)] {
            if let Some(Err(cause)) = pattern.as_deref().map(regex_lite::Regex::new) {
                return Err(format!("`{key}` is not a regular expression: {cause}"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fallback_knows_the_errors_of_llama_cpp_and_vllm_which_a_router_could_hide() {
        let fallback = Kind::detect("a router", "").unwrap().guide();
        let kinds = ["llama.cpp", "vllm"].map(|name| Kind::built_in(name).unwrap().unwrap());
        for known in kinds.iter().flat_map(|kind| kind.errors.clone()) {
            assert_eq!(fallback.explain(&known.contains).map(|found| found.kind), Some(known.kind), "{known:?}");
        }
    }
}
