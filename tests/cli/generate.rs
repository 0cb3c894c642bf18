//! `abreast generate`: completions, the man page and the schemas.

use std::process::Command;

use serde_json::Value;

use crate::harness::{Output, Scratch, project_path};

#[test]
fn bash_completes_commands_and_their_flags() {
    let scratch = Scratch::new();
    scratch.write("completions", scratch.ok("generate bash").stdout);
    let complete = |before: &str, word: &str| {
        let script = format!(
            ". ./completions; COMP_WORDS=(abreast {before} {word}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _abreast abreast {word} '{before}'; echo ${{COMPREPLY[@]}}"
        );
        Output::of(Command::new("bash").args(["-c", &script]).current_dir(scratch.path(""))).exits(0).stdout
    };
    assert_eq!([complete("", "wat"), complete("compare", "--thr")], ["watch\n", "--threshold\n"]);
    scratch.ok("generate zsh").says("#compdef abreast");
    scratch.ok("generate fish").says("-l threshold");
}

#[test]
fn the_man_page_has_every_command_with_its_flags() {
    let scratch = Scratch::new();
    let (page, help) = (scratch.ok("generate man").stdout, scratch.ok("--help").stdout);
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<&str> = commands.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()).collect();
    assert!(commands.contains(&"run") && page.contains(r"\-\-threshold"));
    for command in commands.into_iter().filter(|command| !["", "help"].contains(command)) {
        assert!(page.contains(&format!(".SH \"ABREAST {}\"", command.to_uppercase())), "{command}");
    }
}

#[test]
fn the_schemas_know_the_keys_of_the_shipped_files_and_no_others() {
    let scratch = Scratch::new();
    for (schema, folder) in [("workload", "workloads"), ("engine", "engines")] {
        let schema = scratch.ok(&format!("generate {schema}-schema")).json();
        assert_eq!(schema["additionalProperties"], false);
        let files = std::fs::read_dir(project_path(folder)).unwrap().flatten().map(|entry| entry.path());
        for file in files.filter(|file| file.extension().is_some_and(|extension| extension == "toml")) {
            let table: toml::Table = std::fs::read_to_string(&file).unwrap().parse().unwrap();
            assert!(table.keys().all(|key| schema["properties"][key].is_object()), "{}", file.display());
        }
    }
    assert_eq!(scratch.ok("generate lineup-schema").json()["required"], Value::from(["engine"]));
}

#[test]
fn every_file_in_the_engines_folder_is_a_kind() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("");
    for file in std::fs::read_dir(project_path("engines")).unwrap().flatten().map(|entry| entry.path()) {
        let kind = file.file_stem().unwrap().to_str().unwrap();
        scratch.write("lineup.toml", format!("engine = [{{ kind = '{kind}', url = '{}' }}]", mock.url));
        scratch.ok(&format!("run w.toml --lineup lineup.toml --out {kind}"));
        assert_eq!(scratch.json(&format!("{kind}/manifest.json"))["engines"][0]["kind"], kind);
    }
}
