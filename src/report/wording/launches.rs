//! How an engine's flags, variables and facts differed between its launches, in words.

use std::collections::BTreeMap;
use std::fmt;

use crate::findings::launches::{LaunchOption, facts, has_levels, measured, measured_levels};
use crate::findings::ranking::Setting;
use crate::model::{EngineRecord, LaunchRecord, Manifest, load_name};
use crate::text::{counted, listed};

/// With a semicolon, since a Markdown table runs a cell's lines together.
const LINE_BREAK: &str = ";\n";

impl fmt::Display for LaunchOption {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            LaunchOption::InAll(option) => f.write_str(option),
            LaunchOption::InSome(option) => write!(f, "{option} (at some levels)"),
            LaunchOption::Varying(values) => write!(f, "{} (by level)", values.join(" or ")),
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Setting::Launch(option) => option.fmt(f),
            Setting::Fact { name, value } => write!(f, "{name} {value}"),
            Setting::Model(model) => write!(f, "model {model}"),
            Setting::Cpus(cpus) => f.write_str(&counted(*cpus, "CPU")),
        }
    }
}

impl serde::Serialize for Setting {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Launches for which something had the same value.
struct LaunchGroup<T> {
    value: T,
    /// Such as "at 8 users and 16 users", or "in launch 2" if the run does not name the levels.
    scope: String,
}

/// Each value that the measured launches had, in the order in which they first had it.
fn group_by<T: PartialEq>(
    manifest: &Manifest,
    engine: &EngineRecord,
    value_of: impl Fn(&LaunchRecord) -> T,
) -> Vec<LaunchGroup<T>> {
    let launches = measured(manifest, engine);
    let mut groups: Vec<(T, Vec<usize>)> = Vec::new();
    for (index, launch) in launches.iter().enumerate() {
        let value = value_of(launch);
        match groups.iter_mut().find(|(known, _)| *known == value) {
            Some((_, members)) => members.push(index),
            None => groups.push((value, vec![index])),
        }
    }
    let scope = |members: &[usize]| {
        let levels: Vec<u32> = members.iter().flat_map(|index| measured_levels(manifest, launches[*index])).collect();
        if has_levels(engine) && !levels.is_empty() {
            return format!("at {}", name_levels(manifest, &levels));
        }
        let noun = if members.len() == 1 { "launch" } else { "launches" };
        format!("in {noun} {}", listed(members.iter().map(|index| index + 1)))
    };
    groups.into_iter().map(|(value, members)| LaunchGroup { value, scope: scope(&members) }).collect()
}

/// By their labels. In a run with several experiments, one that is there whole is named alone.
pub fn name_levels(manifest: &Manifest, levels: &[u32]) -> String {
    let numbered: Vec<_> = (0..).zip(&manifest.levels).collect();
    let experiments: Vec<_> = numbered.chunk_by(|(_, a), (_, b)| a.experiment == b.experiment).collect();
    let mut names = Vec::new();
    for experiment in &experiments {
        let chosen = experiment.iter().filter(|(number, _)| levels.contains(number));
        let labels: Vec<&str> = chosen.map(|(_, level)| load_name(&level.label)).collect();
        let joined = if labels.iter().any(|label| label.contains(',')) { labels.join("; ") } else { listed(&labels) };
        let name = &experiment[0].1.experiment;
        match labels.len() {
            0 => {}
            _ if experiments.len() == 1 => names.push(joined),
            all if all == experiment.len() => names.push(name.clone()),
            _ => names.push(format!("{name} ({joined})")),
        }
    }
    listed(names)
}

/// The words that every launch had, and then a line for each set of launches with the words that only they had.
pub fn describe_words(
    manifest: &Manifest,
    engine: &EngineRecord,
    words_of: fn(&LaunchRecord) -> Vec<String>,
) -> Option<String> {
    let groups = group_by(manifest, engine, words_of);
    let is_common = |word: &String| groups.iter().all(|group| group.value.contains(word));
    let join = |words: &[String], common: bool| {
        words.iter().filter(|word| is_common(word) == common).cloned().collect::<Vec<_>>().join(" ")
    };
    let mut lines = vec![join(&groups.first()?.value, true)];
    for group in &groups {
        let own = join(&group.value, false);
        if !own.is_empty() {
            lines.push(format!("{}: {own}", group.scope));
        }
    }
    lines.retain(|line| !line.is_empty());
    Some(if lines.is_empty() { "none".into() } else { lines.join(LINE_BREAK) })
}

/// One value if every launch had it, and otherwise a line for each value with its levels.
pub fn describe_facts(
    manifest: &Manifest,
    engine: &EngineRecord,
    value_of: impl Fn(&BTreeMap<String, String>) -> Option<String>,
) -> Option<String> {
    let groups = group_by(manifest, engine, |launch| value_of(facts(engine, launch)));
    match &groups[..] {
        [] => value_of(&engine.facts),
        [only] => only.value.clone(),
        _ => {
            let line = |group: &LaunchGroup<Option<String>>| {
                format!("{}: {}", group.scope, group.value.as_deref().unwrap_or("unknown"))
            };
            Some(groups.iter().map(line).collect::<Vec<_>>().join(LINE_BREAK))
        }
    }
}
