//! How an engine was set up at each level. A launched engine is started anew, with other flags, when a level needs it.

use std::collections::BTreeMap;
use std::slice::from_ref;

use crate::model::{EngineRecord, FOLDER_VARIABLE, LaunchRecord, LevelRole, Manifest};
use crate::text::{flags_with_values, shell_line};

/// Stands for the port, which is new at every launch.
const PORT: &str = "PORT";

/// Runs from before launches named their levels do not say which launch served which level.
pub fn has_levels(engine: &EngineRecord) -> bool {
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

/// The position of the launch that served each pass. `levels` are those of the engine's passes, in order of time. A
/// level that is repeated may have been served by several launches, which list their levels in order of first use.
pub fn of_passes(engine: &EngineRecord, levels: impl Iterator<Item = u32>) -> Vec<Option<usize>> {
    let levels_of = |launch: usize| engine.launches.get(launch).and_then(|it| it.levels.as_deref()).unwrap_or_default();
    let (mut current, mut seen) = (0, Vec::new());
    let launch_of = |level: u32| {
        let mut later = (current + 1..engine.launches.len()).filter(|launch| !levels_of(*launch).is_empty());
        let next = match levels_of(current).contains(&level) {
            false => Some(later.find(|launch| levels_of(*launch).contains(&level))?),
            true if seen.len() < levels_of(current).len() => None,
            true => later.next().filter(|launch| levels_of(*launch)[0] == level),
        };
        if let Some(next) = next {
            (current, seen) = (next, Vec::new());
        }
        if !seen.contains(&level) {
            seen.push(level);
        }
        Some(current)
    };
    levels.map(launch_of).collect()
}

pub fn measured_levels(manifest: &Manifest, launch: &LaunchRecord) -> Vec<u32> {
    let is_measured = |level: &u32| manifest.level(*level).is_some() && manifest.role(*level) != LevelRole::Calibration;
    launch.levels.iter().flatten().copied().filter(is_measured).collect()
}

/// The program, and then each flag with its values, as a shell would read them. The port is replaced by a word.
pub fn flags(launch: &LaunchRecord) -> Vec<String> {
    let words: Vec<String> = launch.command.iter().map(|word| without_port(launch, word)).collect();
    flags_with_values(&words)
        .map(|flag| if flag[0] == "--port" { format!("--port {PORT}") } else { shell_line(flag) })
        .collect()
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

/// A line that starts the engine in a shell with the same settings, on its default port and without probes.
pub fn command_line(launch: &LaunchRecord) -> String {
    let folder = launch.env.get(FOLDER_VARIABLE);
    let is_setting = |value: &String| folder.is_none_or(|folder| !value.contains(folder.as_str()));
    let variables = launch.env.iter().filter(|(name, value)| is_setting(value) && !name.starts_with("ABREAST_PROBE_"));
    let variables =
        variables.map(|(name, value)| format!("{}={}", shell_line(from_ref(name)), shell_line(from_ref(value))));
    let flags = flags_with_values(&launch.command).filter(|flag| flag[0] != "--port").map(shell_line);
    variables.chain(flags).collect::<Vec<_>>().join(" ")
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

/// A flag with its values, or a variable, over several launches of one engine.
#[derive(Clone, Debug, PartialEq)]
pub enum LaunchOption {
    InAll(String),
    InSome(String),
    /// Each value that it had.
    Varying(Vec<String>),
}

/// Each flag or variable that any of `launches` had, once.
pub fn options(launches: &[&LaunchRecord], words_of: fn(&LaunchRecord) -> Vec<String>) -> Vec<LaunchOption> {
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
    let option = |group: &Vec<&String>| match &group[..] {
        [word] if is_common(word) => LaunchOption::InAll((*word).clone()),
        [word] => LaunchOption::InSome((*word).clone()),
        _ => LaunchOption::Varying(group.iter().map(|word| (*word).clone()).collect()),
    };
    groups.iter().map(option).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_of_a_probed_launch_has_no_probes() {
        let env = [("ABREAST_PROBE_MODULES", "llama"), ("OMP_NUM_THREADS", "1")]
            .map(|(name, value)| (name.into(), value.into()));
        let launch = LaunchRecord { env: env.into(), command: vec!["server".into()], ..LaunchRecord::default() };
        assert_eq!(command_line(&launch), "OMP_NUM_THREADS=1 server");
    }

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

    fn launches(lists: &[&[u32]], passes: &[u32]) -> Vec<usize> {
        let launch = |levels: &&[u32]| LaunchRecord { levels: Some(levels.to_vec()), ..LaunchRecord::default() };
        let engine = EngineRecord { launches: lists.iter().map(launch).collect(), ..EngineRecord::default() };
        of_passes(&engine, passes.iter().copied()).into_iter().flatten().collect()
    }

    #[test]
    fn a_repeated_level_belongs_to_the_launch_that_was_up_then() {
        assert_eq!(launches(&[&[0, 1, 2]], &[0, 1, 2, 2, 1, 0]), [0; 6]);
        assert_eq!(launches(&[&[0, 1], &[2, 1, 0]], &[0, 1, 2, 2, 1, 0]), [0, 0, 1, 1, 1, 1]);
        assert_eq!(launches(&[&[], &[0], &[1], &[0]], &[0, 1, 1, 0]), [1, 2, 2, 3]);
        assert_eq!(launches(&[&[0], &[0], &[0]], &[0, 0, 0]), [0, 1, 2]);
    }
}
