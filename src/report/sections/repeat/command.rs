//! The command line that repeats a run with the files that the report shows.

use crate::model::{Manifest, Mode};
use crate::report::sections::local_paths::LocalPaths;
use crate::secrets::HIDDEN;

pub const LINEUP_FILE: &str = "lineup.toml";

/// The command of a study or a trace, which choose their own workloads. None for any other run.
pub fn with_own_workloads(manifest: &Manifest, paths: &mut LocalPaths) -> Option<Vec<String>> {
    let stored = &manifest.command;
    let name = stored.iter().skip(1).find(|word| ["run", "study", "trace"].contains(&word.as_str()))?;
    let mut words = vec!["abreast".to_owned(), name.clone()];
    match name.as_str() {
        "study" => {
            words.extend(stored.iter().find(|word| *word == "--quick").cloned());
            words.extend(given(stored, "--only").chain(given(stored, "--mode")).flatten());
            for [flag, setting] in given(stored, "--set") {
                words.extend([flag, paths.in_word(&without_header_value(&setting))]);
            }
        }
        "trace" => {
            words.extend(given(stored, "--prompt").flatten());
            words.extend(operator_flags(stored));
        }
        _ => return None,
    }
    words.extend(["--lineup", LINEUP_FILE].map(String::from));
    Some(words)
}

/// Every flag that changed the workload or named an engine is in the two files.
pub fn of_workload(manifest: &Manifest, workload_file: &str, has_probes: bool) -> Vec<String> {
    let mut words = Vec::from(["abreast", "run", workload_file, "--lineup", LINEUP_FILE]);
    match manifest.mode {
        Mode::Alternate => words.extend(["--mode", "alternate"]),
        Mode::Together if !manifest.matrices.is_empty() => words.extend(["--mode", "together"]),
        Mode::Together => {}
    }
    words.extend(manifest.restarts.then_some("--restart"));
    words.extend(has_probes.then_some("--probe"));
    let mut words: Vec<String> = words.into_iter().map(String::from).collect();
    words.extend(operator_flags(&manifest.command));
    words.extend(given(&manifest.command, "--threads").flatten());
    if !manifest.percentiles.is_empty() {
        let percentiles: Vec<String> = manifest.percentiles.iter().map(f64::to_string).collect();
        words.extend(["--percentiles".to_owned(), percentiles.join(",")]);
    }
    words
}

fn operator_flags(command: &[String]) -> impl Iterator<Item = String> {
    let flag = command.iter().find(|word| *word == "--operators").cloned();
    flag.into_iter().chain(given(command, "--operator-budget").flatten())
}

/// Each use of a flag with its value, whether it was written as one word or two.
fn given<'a>(command: &'a [String], flag: &'a str) -> impl Iterator<Item = [String; 2]> + use<'a> {
    command.iter().enumerate().filter_map(move |(position, word)| {
        let value = match word.strip_prefix(flag)? {
            "" => command.get(position + 1)?,
            rest => rest.strip_prefix('=')?,
        };
        Some([flag.to_owned(), value.to_owned()])
    })
}

fn without_header_value(setting: &str) -> String {
    match setting.split_once('=') {
        Some((key, _)) if key.contains("request.headers") => format!("{key}=\"{HIDDEN}\""),
        _ => setting.to_owned(),
    }
}
