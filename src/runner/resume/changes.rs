//! What has changed about an engine since its study began. A change is refused, since figures from before and after
//! it would be averaged.

use std::collections::{BTreeMap, BTreeSet};

use crate::engines::flag_value;
use crate::error::{Error, Result};
use crate::model::{EngineRecord, Hardware, LaunchRecord};
use crate::secrets;
use crate::text::{clipped, flags_with_values, listed, shell_line};

/// Fails with every change named, if there is any.
pub fn refuse(changes: &[String]) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let error = Error::input(format!("it has changed since the study began: {}", changes.join("; ")));
    Err(error.help("put it back as it was and resume, or start a new study with another --out"))
}

/// The first launch of `earlier` and the last of `now` are both for the study's first level, so they are sized alike.
pub fn of_engine(earlier: &EngineRecord, now: &EngineRecord) -> Vec<String> {
    let mut changes = Vec::new();
    changes.extend(of_value("its kind", Some(&earlier.kind), Some(&now.kind)));
    changes.extend(of_value("its model", Some(&earlier.model), Some(&secrets::redact(&now.model))));
    changes.extend(of_facts(earlier, now));
    match earlier.first_used_launch().zip(now.launches.last()) {
        Some((first, last)) => {
            let first = without_port(first, &earlier.url);
            let last = without_port(last, &now.url);
            changes.extend(of_command(&first.command, &last.command));
            changes.extend(of_map(&first.env, &last.env, "its variable"));
            let cpus = |engine: &EngineRecord| engine.cpus.as_ref().map(listed);
            changes.extend(of_value("its list of CPUs", cpus(earlier).as_ref(), cpus(now).as_ref()));
        }
        None => changes.extend(of_value("its URL", Some(&earlier.url), Some(&secrets::redact(&now.url)))),
    }
    changes
}

pub fn of_hardware(earlier: &Hardware, now: &Hardware) -> Vec<String> {
    let gpus = |hardware: &Hardware| {
        (!hardware.gpus.is_empty()).then(|| listed(hardware.gpus.iter().filter_map(|gpu| gpu.model.as_ref())))
    };
    let cpu = of_value("its CPU", earlier.cpu.as_ref(), now.cpu.as_ref());
    cpu.into_iter().chain(of_value("its GPU", gpus(earlier).as_ref(), gpus(now).as_ref())).collect()
}

pub fn of_value(what: &str, earlier: Option<&String>, now: Option<&String>) -> Option<String> {
    let shown = |value: Option<&String>| value.map_or("absent".into(), |value| format!("`{}`", clipped(value, 200)));
    (earlier != now).then(|| format!("{what} was {} and is now {}", shown(earlier), shown(now)))
}

fn of_map(earlier: &BTreeMap<String, String>, now: &BTreeMap<String, String>, what: &str) -> Vec<String> {
    let names: BTreeSet<&String> = earlier.keys().chain(now.keys()).collect();
    let change = |name| of_value(&format!("{what} {name}"), earlier.get(name), now.get(name));
    names.into_iter().filter_map(|name: &String| change(name)).collect()
}

fn of_facts(earlier: &EngineRecord, now: &EngineRecord) -> Vec<String> {
    let mut earlier_facts = earlier.facts.clone();
    let mut facts: BTreeMap<String, String> =
        now.facts.iter().map(|(fact, value)| (fact.clone(), secrets::redact_named(fact, value))).collect();
    // A router reports nothing about a model that it has not loaded, not even the version. That is not a change.
    if now.launches.is_empty() && earlier_facts.contains_key("version") != facts.contains_key("version") {
        earlier_facts.retain(|fact, _| facts.contains_key(fact));
    }
    // A later release of abreast may read facts that the one which began the study did not.
    facts.retain(|fact, _| earlier_facts.contains_key(fact));
    of_map(&earlier_facts, &facts, "its fact")
}

fn of_command(earlier: &[String], now: &[String]) -> Option<String> {
    if earlier == now {
        return None;
    }
    let earlier = flags(earlier);
    let now = flags(now);
    let only_in = |these: &[String], those: &[String]| -> Vec<String> {
        these.iter().filter(|flag| !those.contains(flag)).map(|flag| format!("`{flag}`")).collect()
    };
    let removed = only_in(&earlier, &now);
    let added = only_in(&now, &earlier);
    // The order matters only among several uses of one flag.
    let names: BTreeSet<_> = now.iter().map(|flag| flag.split([' ', '=']).next()).collect();
    Some(match (removed.is_empty(), added.is_empty()) {
        (true, true) if names.len() == now.len() && earlier.len() == now.len() => return None,
        (true, true) => "its command has its flags in another order".into(),
        (true, false) => format!("its command now has {}", listed(added)),
        (false, true) => format!("its command no longer has {}", listed(removed)),
        (false, false) => format!("its command had {} and now has {}", listed(removed), listed(added)),
    })
}

/// The program, and each flag with its values.
fn flags(words: &[String]) -> Vec<String> {
    flags_with_values(words).map(shell_line).collect()
}

/// The port is new at every launch.
fn without_port(launch: &LaunchRecord, url: &str) -> LaunchRecord {
    let in_url = url.trim_end_matches('/').rsplit(':').next().unwrap_or_default();
    let port = flag_value(&launch.command, &["--port"]).unwrap_or(in_url.to_owned());
    let replace_port = |word: &String| {
        let parts = word.split_inclusive(|c: char| !c.is_ascii_digit());
        let is_port = |part: &str| part.trim_end_matches(|c: char| !c.is_ascii_digit()) == port;
        parts.map(|part| if is_port(part) { part.replacen(&port, "PORT", 1) } else { part.to_owned() }).collect()
    };
    LaunchRecord {
        command: launch.command.iter().map(replace_port).collect(),
        env: launch.env.iter().map(|(name, value)| (name.clone(), replace_port(value))).collect(),
        ..LaunchRecord::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attached(facts: &[(&str, &str)]) -> EngineRecord {
        let facts = facts.iter().map(|(fact, value)| (fact.to_string(), value.to_string())).collect();
        EngineRecord { facts, ..EngineRecord::default() }
    }

    #[test]
    fn a_new_version_is_a_change_and_a_model_that_a_router_has_unloaded_is_not() {
        let earlier = attached(&[("version", "b1"), ("slots", "4")]);
        let changes = of_engine(&earlier, &attached(&[("version", "b2")]));
        assert_eq!(changes, ["its fact slots was `4` and is now absent", "its fact version was `b1` and is now `b2`"]);
        assert!(of_engine(&earlier, &attached(&[])).is_empty());
        let with_a_new_fact = attached(&[("version", "b1"), ("slots", "4"), ("v_precision", "f16")]);
        assert!(of_engine(&earlier, &with_a_new_fact).is_empty());
    }

    #[test]
    fn a_new_port_is_no_change() {
        let on_port = |port: u16| {
            let env = BTreeMap::from([("OLLAMA_HOST".to_owned(), format!("127.0.0.1:{port}"))]);
            let launch = LaunchRecord { command: vec![format!("-p{port}:80")], env, ..LaunchRecord::default() };
            EngineRecord { url: format!("http://127.0.0.1:{port}"), launches: vec![launch], ..EngineRecord::default() }
        };
        assert!(of_engine(&on_port(40001), &on_port(40002)).is_empty());
    }
}
