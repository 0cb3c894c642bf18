//! `tuned.toml`: a lineup with the one entry that a tuning recommends.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::engines::{Deployment, Lineup};
use crate::model::KvPool;
use crate::runner::entry_record;
use crate::secrets::HIDDEN;
use crate::text::{listed, printable};
use crate::time::Period;

pub const FILE: &str = "tuned.toml";

pub struct LineupText {
    pub text: String,
    /// What the user's own lineup has, and a run folder may not.
    pub withheld: Vec<String>,
}

/// `lineup` has one entry. Its paths are made absolute, since the file lies elsewhere than the user's own.
pub fn text(lineup: &Lineup, comment: &str) -> Result<LineupText, toml::ser::Error> {
    let entry = &lineup.entries[0];
    let mut record = entry_record(entry);
    let absolute = |path: &Path| std::path::absolute(path).unwrap_or(path.to_owned()).to_string_lossy().into_owned();
    let mut withheld: Vec<String> =
        record.env.extract_if(.., |_, value| value.contains(HIDDEN)).map(|(name, _)| name).collect();
    let words =
        [("command", record.command.as_deref().unwrap_or_default()), ("container_args", &record.container_args)];
    let with_secrets = words.into_iter().chain([("args", &record.args[..])]);
    let with_secrets = with_secrets.filter(|(_, words)| words.iter().any(|word| word.contains(HIDDEN)));
    withheld.extend(with_secrets.map(|(key, _)| format!("each {HIDDEN} in `{key}`")));
    let cpus = if let Deployment::Launched(settings) = &entry.deployment { settings.cpus.as_deref() } else { None };
    let kind_file = entry.kind.as_ref().and_then(|kind| kind.file.as_deref());
    let engine = given(json!({
        "name": record.name,
        "kind": kind_file.map(absolute).or(record.kind),
        "model": record.model,
        "image": record.image,
        "container": record.container,
        "container_args": record.container_args,
        "command": record.command,
        "args": record.args,
        "cpus": cpus.map(|cpus| cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")),
        "api_key_env": entry.key_variable,
        "ready_timeout": record.ready_timeout_ns.map(Period),
        "source": entry.source.as_deref().map(absolute),
        "price_per_hour": record.price_per_hour,
        "env": record.env,
        "disclosure": record.disclosure,
    }));
    let mut file = Value::Object(given(json!({
        "kv_tokens": lineup.kv_tokens,
        "kv_pool": Some(lineup.kv_pool).filter(|pool| *pool != KvPool::default()),
        "memory_bandwidth_gb_s": lineup.memory_bandwidth_gb_s,
        "peak_tflop_s": lineup.peak_tflop_s,
        "price_per_hour": lineup.price_per_hour,
        "engine": [engine],
    })));
    crate::secrets::redact_json(&mut file, &["name", "kind", "kv_pool", "api_key_env", "container"]);
    let to_add = (!withheld.is_empty()).then(|| format!("Copy these from your own lineup: {}.", listed(&withheld)));
    let comments: String =
        [comment.to_owned()].into_iter().chain(to_add).map(|it| format!("# {}\n", printable(&it))).collect();
    Ok(LineupText { text: comments + &toml::to_string(&file)?, withheld })
}

/// The keys that are neither null nor empty.
fn given(object: Value) -> Map<String, Value> {
    let Value::Object(mut keys) = object else { return Map::new() };
    keys.retain(|_, value| ![Value::Null, json!([]), json!({})].contains(value));
    keys
}
