//! How an engine was set up at each level. A launched engine is started anew, with other flags, when a level needs it.

use std::collections::BTreeMap;

use crate::model::{EngineRecord, FOLDER_VARIABLE, LaunchRecord, Manifest};
use crate::text::{listed, shell_line};

/// Stands for the port, which is new at every launch.
const PORT: &str = "PORT";

/// With a semicolon, since a Markdown table runs a cell's lines together.
const LINE_BREAK: &str = ";\n";

/// Runs from before launches named their levels do not say which launch served which level.
fn has_levels(engine: &EngineRecord) -> bool {
    engine.launches.iter().all(|launch| launch.levels.is_some())
}

/// The launches that figures come from: not those that served only the preflight or a study's calibration.
pub fn measured<'a>(manifest: &Manifest, engine: &'a EngineRecord) -> Vec<&'a LaunchRecord> {
    let all = || engine.launches.iter();
    let measured: Vec<_> = all().filter(|launch| !measured_levels(manifest, launch).is_empty()).collect();
    if has_levels(engine) && !measured.is_empty() { measured } else { all().collect() }
}

pub fn at_level(engine: &EngineRecord, level: u32) -> Vec<&LaunchRecord> {
    engine.launches.iter().filter(|launch| launch.levels.iter().flatten().any(|served| *served == level)).collect()
}

fn measured_levels(manifest: &Manifest, launch: &LaunchRecord) -> Vec<u32> {
    let is_measured = |level: &u32| manifest.level(*level).is_some() && !manifest.is_calibration(*level);
    launch.levels.iter().flatten().copied().filter(is_measured).collect()
}

/// The program, and then each flag with its values, as a shell would read them. The port is replaced by a word.
pub fn flags(launch: &LaunchRecord) -> Vec<String> {
    let words: Vec<String> = launch.command.iter().map(|word| without_port(launch, word)).collect();
    let flags = words.chunk_by(|_, next| !next.starts_with('-') || next.parse::<f64>().is_ok());
    flags.map(|flag| if flag[0] == "--port" { format!("--port {PORT}") } else { shell_line(flag) }).collect()
}

/// The port and the probes' folder, which are new at every launch, are replaced by words.
pub fn environment(launch: &LaunchRecord) -> BTreeMap<String, String> {
    let mut environment = BTreeMap::new();
    for (name, value) in &launch.env {
        let value = match launch.env.get(FOLDER_VARIABLE).filter(|folder| folder.starts_with('/')) {
            Some(folder) => value.replace(folder, "FOLDER"),
            None => value.clone(),
        };
        environment.insert(name.clone(), without_port(launch, &value));
    }
    environment
}

/// Each variable as `NAME=value`, as a shell would read it.
pub fn variables(launch: &LaunchRecord) -> Vec<String> {
    environment(launch).iter().map(|(name, value)| shell_line(&[format!("{name}={value}")])).collect()
}

fn without_port(launch: &LaunchRecord, word: &str) -> String {
    let (before, number) = word.split_at(word.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let is_port = match launch.port {
        Some(port) => number == port.to_string() && (before.is_empty() || before.ends_with([':', '='])),
        None => !number.is_empty() && before.ends_with("127.0.0.1:"),
    };
    if is_port { format!("{before}{PORT}") } else { word.to_owned() }
}

/// An older run has the facts of its first launch only.
pub fn facts<'a>(engine: &'a EngineRecord, launch: &'a LaunchRecord) -> &'a BTreeMap<String, String> {
    launch.facts.as_ref().unwrap_or(&engine.facts)
}

/// An older run kept the facts of its first launch only, and its later launches may have had other flags.
pub fn lacks_later_facts(engine: &EngineRecord) -> bool {
    !has_levels(engine) && engine.launches.windows(2).any(|pair| flags(&pair[0]) != flags(&pair[1]))
}

/// Launches for which something had the same value.
pub struct Group<T> {
    pub value: T,
    /// Such as "at 8 users and 16 users", or "in launch 2" if the run does not name the levels.
    pub scope: String,
}

/// Each value that the measured launches had, in the order in which they first had it.
pub fn group_by<T: PartialEq>(
    manifest: &Manifest,
    engine: &EngineRecord,
    value_of: impl Fn(&LaunchRecord) -> T,
) -> Vec<Group<T>> {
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
    groups.into_iter().map(|(value, members)| Group { value, scope: scope(&members) }).collect()
}

/// By their labels. In a run with several experiments, one that is there whole is named alone.
pub fn name_levels(manifest: &Manifest, levels: &[u32]) -> String {
    let numbered: Vec<_> = (0..).zip(&manifest.levels).collect();
    let experiments: Vec<_> = numbered.chunk_by(|(_, a), (_, b)| a.experiment == b.experiment).collect();
    let mut names = Vec::new();
    for experiment in &experiments {
        let chosen = experiment.iter().filter(|(number, _)| levels.contains(number));
        let labels: Vec<&str> = chosen.map(|(_, level)| level.label.as_str()).collect();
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
            let line = |group: &Group<Option<String>>| {
                format!("{}: {}", group.scope, group.value.as_deref().unwrap_or("unknown"))
            };
            Some(groups.iter().map(line).collect::<Vec<_>>().join(LINE_BREAK))
        }
    }
}

/// Each word that any of `launches` had, once. Flags that changed between them come side by side.
pub fn all_words(launches: &[&LaunchRecord], words_of: fn(&LaunchRecord) -> Vec<String>) -> Vec<String> {
    let each: Vec<Vec<String>> = launches.iter().map(|launch| words_of(launch)).collect();
    let is_common = |word: &String| each.iter().all(|words| words.contains(word));
    let name = |word: &str| word.split([' ', '=']).next().unwrap_or_default().to_owned();
    let mut groups: Vec<Vec<&String>> = Vec::new();
    for word in each.iter().flatten() {
        if groups.iter().flatten().any(|known| *known == word) {
            continue;
        }
        let is_variant = |group: &&mut Vec<&String>| !is_common(group[0]) && name(group[0]) == name(word);
        match groups.iter_mut().find(is_variant).filter(|_| !is_common(word)) {
            Some(group) => group.push(word),
            None => groups.push(vec![word]),
        }
    }
    let describe = |group: &Vec<&String>| match &group[..] {
        [word] if is_common(word) => (*word).clone(),
        [word] => format!("{word} (at some levels)"),
        _ => format!("{} (by level)", group.iter().map(|word| word.as_str()).collect::<Vec<_>>().join(" or ")),
    };
    groups.iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launches_that_differ_only_in_their_port_and_probe_folder_have_the_same_variables() {
        let launch = |port: u16, folder: &str| {
            let env = [
                (FOLDER_VARIABLE.to_owned(), folder.to_owned()),
                ("HOST".to_owned(), format!("localhost:{port}")),
                ("LD_PRELOAD".to_owned(), format!("{folder}/probe.so")),
            ];
            LaunchRecord { env: env.into(), port: Some(port), ..LaunchRecord::default() }
        };
        let expected = ["ABREAST_PROBE_FOLDER=FOLDER", "HOST=localhost:PORT", "LD_PRELOAD=FOLDER/probe.so"];
        assert_eq!(variables(&launch(40001, "/tmp/run-1")), expected);
        assert_eq!(variables(&launch(40002, "/tmp/run-2")), expected);
    }
}
