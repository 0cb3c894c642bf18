//! What differed in the set-up of two runs, as a list of settings with their values before and after.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use super::launches::name_levels;
use crate::findings::launches;
use crate::model::{EngineRecord, LaunchRecord, Manifest, Presence};
use crate::text::listed;

#[derive(PartialEq, Serialize)]
pub struct Difference {
    pub what: String,
    pub before: Option<String>,
    pub after: Option<String>,
}

/// `engines` and `levels` pair each position in the first manifest with its position in the second.
pub fn differences(
    before: &Manifest,
    after: &Manifest,
    engines: &[(usize, usize)],
    levels: &[(usize, usize)],
) -> Vec<Difference> {
    let mut found = between("", &of_run(before), &of_run(after));
    for (old, new) in engines.iter().map(|(old, new)| (&before.engines[*old], &after.engines[*new])) {
        let by_level = level_by_level(after, old, new, levels);
        found.extend(by_level.unwrap_or_else(|| {
            let old_launches = launches::measured(before, old);
            let new_launches = launches::measured(after, new);
            between_engines(&Setup::new(old, old_launches), &Setup::new(new, new_launches))
        }));
    }
    found
}

/// Compares the launches that served the same level, and names the levels of a difference that not all have.
/// None if either run does not say which launch served which level.
fn level_by_level(
    after: &Manifest,
    old: &EngineRecord,
    new: &EngineRecord,
    levels: &[(usize, usize)],
) -> Option<Vec<Difference>> {
    let mut found: Vec<(Difference, Vec<u32>)> = Vec::new();
    let mut compared = 0;
    for (old_level, new_level) in levels.iter().map(|(old, new)| (*old as u32, *new as u32)) {
        let old_launches = launches::at_level(old, old_level);
        let new_launches = launches::at_level(new, new_level);
        if old_launches.is_empty() || new_launches.is_empty() {
            continue;
        }
        compared += 1;
        for difference in between_engines(&Setup::new(old, old_launches), &Setup::new(new, new_launches)) {
            match found.iter_mut().find(|(known, _)| *known == difference) {
                Some((_, levels)) => levels.push(new_level),
                None => found.push((difference, vec![new_level])),
            }
        }
    }
    let with_levels = |(mut difference, levels): (Difference, Vec<u32>)| {
        if levels.len() < compared {
            difference.what += &format!(" at {}", name_levels(after, &levels));
        }
        difference
    };
    (compared > 0).then(|| found.into_iter().map(with_levels).collect())
}

/// An engine as it was in some of its launches, or in none if it was attached.
struct Setup<'a> {
    engine: &'a EngineRecord,
    launches: Vec<&'a LaunchRecord>,
}

fn between_engines(old: &Setup, new: &Setup) -> Vec<Difference> {
    let prefix = format!("{} ", new.engine.name);
    let mut found = between(&prefix, &old.fields(), &new.fields());
    if launches::lacks_later_facts(old.engine) || launches::lacks_later_facts(new.engine) {
        let of_first_launch = between(&prefix, &json!(old.engine.facts), &json!(new.engine.facts));
        let labelled = |difference: Difference| Difference {
            what: format!("{} at the first launch", difference.what),
            ..difference
        };
        found.extend(of_first_launch.into_iter().map(labelled));
    } else {
        found.extend(between(&prefix, &old.facts(), &new.facts()));
    }
    if let Some((before, after)) = old.handicaps().zip(new.handicaps()).filter(|(before, after)| before != after) {
        found.push(Difference { what: format!("{prefix}handicaps"), before: Some(before), after: Some(after) });
    }
    let only = |these: &[String], those: &[String]| {
        let own: Vec<&str> = these.iter().filter(|flag| !those.contains(flag)).map(String::as_str).collect();
        (!own.is_empty()).then(|| own.join(" "))
    };
    let (old_flags, new_flags) = (old.flags(), new.flags());
    let (before, after) = (only(&old_flags, &new_flags), only(&new_flags, &old_flags));
    found.extend((before != after).then(|| Difference { what: format!("{prefix}command"), before, after }));
    found
}

impl<'a> Setup<'a> {
    fn new(engine: &'a EngineRecord, launches: Vec<&'a LaunchRecord>) -> Setup<'a> {
        Setup { engine, launches }
    }

    fn fields(&self) -> Value {
        let engine = self.engine;
        let env = merged(self.launches.iter().map(|launch| launches::environment(launch)));
        let url = self.launches.is_empty().then_some(&engine.url);
        json!({"kind": engine.kind, "model": engine.model, "url": url, "cpus": engine.cpus, "env": env})
    }

    fn facts(&self) -> Value {
        if self.launches.is_empty() {
            return json!(self.engine.facts);
        }
        merged(self.launches.iter().map(|launch| launches::facts(self.engine, launch).clone()))
    }

    fn flags(&self) -> Vec<String> {
        launches::options(&self.launches, launches::flags).iter().map(ToString::to_string).collect()
    }

    /// None if the run did not record them.
    fn handicaps(&self) -> Option<String> {
        let builds: Vec<_> = self.launches.iter().flat_map(|launch| &launch.build).chain(&self.engine.build).collect();
        let mut phrases = BTreeSet::new();
        for handicap in builds.iter().flat_map(|build| &build.handicaps) {
            if let Presence::Present { phrase, .. } = &handicap.presence {
                phrases.insert(phrase);
            }
        }
        (!builds.is_empty()).then(|| if phrases.is_empty() { "none seen".into() } else { listed(phrases) })
    }
}

/// Each name with every value that it has in any of the maps.
fn merged(maps: impl Iterator<Item = BTreeMap<String, String>>) -> Value {
    let mut merged: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (name, value) in maps.flatten() {
        let values = merged.entry(name).or_default();
        if !values.contains(&value) {
            values.push(value);
        }
    }
    merged.into_iter().map(|(name, values)| (name, Value::from(values.join(" or ")))).collect()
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
            items.iter().enumerate().flat_map(|(position, value)| inner(&position.to_string(), value)).collect()
        }
        Value::String(text) => vec![(key.to_owned(), text.clone())],
        other => vec![(key.to_owned(), other.to_string())],
    }
}
