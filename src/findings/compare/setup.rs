//! What differed between two runs apart from their results, and which of that makes them not comparable.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use crate::engines::EngineRecord;
use crate::tables::{LevelRecord, Manifest};
use crate::text::{listed, shell_line};

#[derive(Serialize)]
pub struct Difference {
    pub what: String,
    pub before: Option<String>,
    pub after: Option<String>,
}

type Engines<'a> = [(&'a EngineRecord, &'a EngineRecord)];

pub fn differences(before: &Manifest, after: &Manifest, engines: &Engines) -> Vec<Difference> {
    let mut found = between("", &of_run(before), &of_run(after));
    for (old, new) in engines {
        found.extend(between(&format!("{} ", new.name), &of_engine(old), &of_engine(new)));
        let (old_flags, new_flags) = (flags(old), flags(new));
        let only = |these: &[String], those: &[String]| {
            let own: Vec<&str> = these.iter().filter(|flag| !those.contains(flag)).map(String::as_str).collect();
            (!own.is_empty()).then(|| own.join(" "))
        };
        let (before, after) = (only(&old_flags, &new_flags), only(&new_flags, &old_flags));
        found.extend((before != after).then(|| Difference { what: format!("{} command", new.name), before, after }));
    }
    found
}

/// A new build, setting or model is what a comparison is usually for. These are the differences that blur it.
pub fn doubts(
    before: &Manifest,
    after: &Manifest,
    engines: &Engines,
    levels: &[(&LevelRecord, &LevelRecord)],
) -> Vec<String> {
    let machine = |manifest: &Manifest| {
        let hardware = &manifest.hardware;
        (
            hardware.cpu.clone(),
            hardware.cpu_count,
            hardware.gpus.iter().map(|gpu| gpu.model.clone()).collect::<Vec<_>>(),
        )
    };
    let company = |manifest: &Manifest| (manifest.engines.len() > 1).then_some((manifest.mode, manifest.engines.len()));
    let any = |differs: fn(&EngineRecord, &EngineRecord) -> bool| engines.iter().any(|(old, new)| differs(old, new));
    let reasons = [
        (sent_different_requests(before, after, levels), "their workloads sent different requests"),
        (any(|old, new| old.model != new.model), "an engine served another model"),
        (machine(before) != machine(after), "they ran on different hardware"),
        (company(before) != company(after), "an engine had other company, in number or in --mode"),
        (any(|old, new| old.simulated != new.simulated), "only one is simulated"),
    ];
    let reasons: Vec<&str> = reasons.into_iter().filter(|(holds, _)| *holds).map(|(_, reason)| reason).collect();
    let mut doubts = Vec::new();
    if !reasons.is_empty() {
        doubts.push(format!("the runs are not comparable: {}, so a change may be due to that alone", listed(reasons)));
    }
    if before.salt == after.salt && before.epoch != after.epoch && any(|_, new| new.launches.is_empty()) {
        doubts.push("both had the same --salt, so an engine that stayed up may have had the prompts cached".into());
    }
    doubts
}

pub fn sent_different_requests(before: &Manifest, after: &Manifest, levels: &[(&LevelRecord, &LevelRecord)]) -> bool {
    let sent = |manifest: &Manifest, level: &LevelRecord| {
        let workload = manifest.workloads.get(level.workload).unwrap_or(&Value::Null);
        let wording = (workload["endpoint"].clone(), workload["request"]["body"].clone());
        (level.digest, level.rate, level.fixed_length, wording)
    };
    // Runs of earlier releases sent the first repeat's arrivals and lengths in every repeat.
    let draws_differ = |old: &LevelRecord, new: &LevelRecord| {
        old.independent_repeats != new.independent_repeats && old.repeats.min(new.repeats) > 1 && old.users.is_none()
    };
    levels.iter().any(|(old, new)| sent(before, old) != sent(after, new) || draws_differ(old, new))
}

fn of_run(manifest: &Manifest) -> Value {
    let workloads = if let [only] = &manifest.workloads[..] { only.clone() } else { json!(manifest.workloads) };
    let mut hardware = json!(manifest.hardware);
    // It follows the load of the moment.
    hardware["gpus"].as_array_mut().into_iter().flatten().for_each(|gpu| gpu["power_state"] = Value::Null);
    json!({
        "abreast": manifest.abreast_version,
        "mode": manifest.mode,
        "restart": manifest.restarts,
        "workload": workloads,
        "hardware": hardware,
    })
}

fn of_engine(engine: &EngineRecord) -> Value {
    let port = engine.url.rsplit(':').next().unwrap_or_default();
    let env = engine.launches.first().map(|launch| {
        let portless = |(name, value): (&String, &String)| (name.clone(), value.replace(&format!(":{port}"), ":PORT"));
        launch.env.iter().map(portless).collect::<BTreeMap<_, _>>()
    });
    let url = engine.launches.is_empty().then_some(&engine.url);
    let mut fields = json!({"kind": engine.kind, "model": engine.model, "url": url, "cpus": engine.cpus, "env": env});
    engine.facts.iter().for_each(|(fact, value)| fields[fact] = json!(value));
    fields
}

/// The program, and each flag with its values. The port is new at every launch.
fn flags(engine: &EngineRecord) -> Vec<String> {
    let words = engine.launches.first().map_or(&[][..], |launch| &launch.command);
    let flags = words.chunk_by(|_, next| !next.starts_with('-') || next.parse::<f64>().is_ok());
    flags.filter(|flag| flag[0] != "--port").map(shell_line).collect()
}

fn between(prefix: &str, before: &Value, after: &Value) -> Vec<Difference> {
    let [before, after] = [before, after].map(|value| BTreeMap::from_iter(leaves("", value)));
    let differing = before.keys().chain(after.keys()).filter(|key| before.get(*key) != after.get(*key));
    let difference = |key: &String| Difference {
        what: format!("{prefix}{key}"),
        before: before.get(key).cloned(),
        after: after.get(key).cloned(),
    };
    BTreeSet::from_iter(differing).into_iter().map(difference).collect()
}

/// Each plain value or list of them, under its dotted key.
fn leaves(key: &str, value: &Value) -> Vec<(String, String)> {
    let inner = |name: &str, value| leaves(format!("{key}.{name}").trim_start_matches('.'), value);
    match value {
        Value::Null => Vec::new(),
        Value::Object(fields) => fields.iter().flat_map(|(name, value)| inner(name, value)).collect(),
        Value::Array(items) if items.iter().all(Value::is_object) => {
            items.iter().enumerate().flat_map(|(place, value)| inner(&place.to_string(), value)).collect()
        }
        Value::String(text) => vec![(key.to_owned(), text.clone())],
        other => vec![(key.to_owned(), other.to_string())],
    }
}
