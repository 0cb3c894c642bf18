//! "Repeat this run": a lineup, a workload and a command, made from the manifest, without local paths or keys.

mod command;
mod launch_commands;
mod lineup;
mod toml_text;
pub mod workload;

use serde_json::{Value, json};

use self::command::LINEUP_FILE;
use self::lineup::LineupText;
use super::local_paths::LocalPaths;
use crate::findings::Findings;
use crate::model::{LevelRecord, LevelRole, Manifest};
use crate::report::document::Block;
use crate::secrets::HIDDEN;
use crate::text::{listed, shell_line};

pub fn blocks(findings: &Findings) -> Vec<Block> {
    let manifest = &findings.run.manifest;
    let made_by =
        format!("It ran with abreast {}, seed {} and salt {}.", manifest.abreast_version, manifest.seed, manifest.salt);
    if manifest.workloads.is_empty() || manifest.engines.is_empty() {
        return vec![Block::Text(format!("This run stored no workload to send again. {made_by}"))];
    }
    let paths = &mut LocalPaths::new("./");
    let lineup = lineup::file(&findings.run, paths);
    let mut shown = vec![(LINEUP_FILE.to_owned(), lineup.text.clone())];
    let (command, experiments) = match command::with_own_workloads(manifest, paths) {
        Some(command) => (command, Some(experiments(findings, paths))),
        None => {
            let name = file_name(&manifest.title);
            let has_probes = manifest.engines.iter().any(|engine| engine.probes.is_some());
            let command = command::of_workload(manifest, &name, has_probes);
            shown.push((name, workload::file(&manifest.workloads, |path| paths.name(path))));
            (command, None)
        }
    };
    let files = listed(shown.iter().map(|(name, _)| name));
    shown.push(("Command".to_owned(), shell_line(&command)));

    let mut steps = vec![format!("Save {files} in a new folder, and run the command there.")];
    steps.extend(requirements(manifest, &lineup, paths));
    if shown.iter().any(|(_, text)| text.contains(HIDDEN)) {
        steps.push(format!("Replace each {HIDDEN} with your own value, since it was not stored."));
    }
    let mut blocks = vec![Block::Text(steps.join(" "))];
    blocks.extend(shown.into_iter().flat_map(|(name, text)| [Block::Heading(name), Block::Verbatim(text)]));
    blocks.extend(experiments);
    blocks.push(Block::Aside([vec![made_by], differences(manifest, &lineup)].concat().join(" ")));
    blocks
}

/// A run is named after its workload file.
fn file_name(title: &str) -> String {
    let is_plain = title.starts_with(char::is_alphanumeric)
        && title.chars().all(|c| c.is_alphanumeric() || c == '-' || c == '_')
        && !title.eq_ignore_ascii_case("lineup");
    format!("{}.toml", if is_plain { title } else { "workload" })
}

/// What the reader must provide beside the text on the page.
fn requirements(manifest: &Manifest, lineup: &LineupText, paths: &LocalPaths) -> Vec<String> {
    let distinct = |names: Vec<&str>| listed(std::collections::BTreeSet::from_iter(names));
    let programs: Vec<&str> = lineup.programs.iter().map(String::as_str).collect();
    let files =
        paths.names().filter(|name| !programs.contains(name)).chain(lineup.engine_files.iter().map(String::as_str));
    let attached = || manifest.engines.iter().filter(|engine| engine.launches.is_empty());
    let with_key = attached().filter(|engine| engine.entry.as_ref().is_some_and(|entry| entry.is_authenticated));
    let lists = [
        ("Local paths are shortened to these names, which are looked for in that folder", distinct(files.collect())),
        ("These programs must be on PATH", distinct(programs)),
        ("These engines were already running, so start them first", listed(attached().map(|engine| &engine.name))),
        (
            "These were sent an API key, so export yours as ABREAST_API_KEY, or give each an api_key_env",
            listed(with_key.map(|engine| &engine.name)),
        ),
    ];
    lists.into_iter().filter(|(_, names)| !names.is_empty()).map(|(what, names)| format!("{what}: {names}.")).collect()
}

/// How the repeated run will differ from this one.
fn differences(manifest: &Manifest, lineup: &LineupText) -> Vec<String> {
    let sentences = [
        (true, "A new run draws a new salt, so that no engine has its prompts cached."),
        (
            manifest.merged.is_some() || manifest.shard.is_some(),
            "It was sent in shards, and the command sends the whole load from one process.",
        ),
        (lineup.is_reconstructed, "The lineup is worked out from the commands that launched the engines."),
    ];
    sentences.into_iter().filter(|(holds, _)| *holds).map(|(_, sentence)| sentence.to_owned()).collect()
}

/// A study sizes its workloads to the engines' speed, so on another machine only these files send the same load.
fn experiments(findings: &Findings, paths: &mut LocalPaths) -> Block {
    let manifest = &findings.run.manifest;
    let levels = (0..).zip(&manifest.levels).filter(|(number, _)| manifest.role(*number) != LevelRole::Calibration);
    let levels: Vec<(u32, &LevelRecord)> = levels.collect();
    let mut blocks = vec![Block::Text(
        "The command chooses its workloads itself, and a study sizes them to the engines' speed. \
         Each file below is one of them as it was sent here."
            .into(),
    )];
    let mut names: Vec<&str> = Vec::new();
    for (_, level) in &levels {
        if !names.contains(&level.experiment.as_str()) {
            names.push(&level.experiment);
        }
    }
    for name in names {
        let (numbers, records): (Vec<u32>, Vec<&LevelRecord>) =
            levels.iter().copied().filter(|(_, level)| level.experiment == name).unzip();
        let workloads = records.chunk_by(|a, b| a.workload == b.workload).filter_map(|same| as_sent(manifest, same));
        let has_probes = findings.probes.levels.iter().any(|probed| numbers.contains(&probed.level));
        let file = file_name(name);
        let command = shell_line(&command::of_workload(manifest, &file, has_probes));
        let text = format!(
            "# {}\n{}",
            crate::text::printable(&command),
            workload::file(&Vec::from_iter(workloads), |path| paths.name(path))
        );
        blocks.extend([Block::Heading(file), Block::Verbatim(text)]);
    }
    Block::folded("The workloads as they were sent", blocks)
}

/// A study may send only some of a workload's numbers of users, and the others with another workload.
fn as_sent(manifest: &Manifest, levels: &[&LevelRecord]) -> Option<Value> {
    let mut workload = manifest.workloads.get(levels.first()?.workload)?.clone();
    // A trace is planned without the `[arrival]` that a file needs.
    if let Some(arrival @ Value::Null) = workload.get_mut("arrival").filter(|_| levels[0].recording.is_none()) {
        *arrival = json!({"users": levels[0].users});
    }
    let is_search = workload["slo"]["search"] == true;
    if let Some(users) = workload.pointer_mut("/arrival/users").filter(|users| users.is_array() && !is_search) {
        *users = json!(Vec::from_iter(levels.iter().filter_map(|level| level.users)));
    }
    Some(workload)
}
