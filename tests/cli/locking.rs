//! One process at a time writes a run folder.

use std::collections::BTreeMap;

use rustix::process::Signal;

use crate::harness::{Scratch, eventually};

/// Every file of the folder except the journal, which a live run goes on writing.
fn files(scratch: &Scratch) -> BTreeMap<String, Vec<u8>> {
    let entries = scratch.path("run").read_dir().unwrap().map(Result::unwrap);
    let contents = entries.map(|entry| (entry.file_name().into_string().unwrap(), std::fs::read(entry.path())));
    contents.filter(|(name, _)| name != "journal.bin").map(|(name, bytes)| (name, bytes.unwrap_or_default())).collect()
}

#[test]
fn no_command_writes_into_a_live_study_and_a_kill_releases_the_lock() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    let window = "--set scaling.window={warmup=\"0s\",duration=\"1h\",repeats=1}";
    let line = format!("study --engine {} --out run --only scaling {window}", mock.url);
    let study = scratch.start(&line);
    scratch.await_journal("run", "e0.l2.r0.1\"", 1);
    let before = files(&scratch);
    let run = format!("run w.toml --engine {} --out run", mock.url);
    for refused in [&format!("{line} --resume"), &line, &run, "report run", "report run --out run"] {
        scratch.run(refused).exits(2).says("in use");
    }
    scratch.run("explain run").exits(2).says("no tables yet");
    scratch.ok("report run --out copy");
    assert!(files(&scratch) == before);
    study.end_with(Signal::KILL);
    scratch.ok("report run");
}

#[test]
fn a_folder_is_locked_while_its_engines_start() {
    let scratch = Scratch::new().with_workload().with_mocks(&[("a", "")]);
    scratch.write("slow.toml", "[[engine]]\nkind = 'mock'\ncommand = ['sh', '-c', 'exec sleep 600']");
    let _first = scratch.start("run w.toml --lineup slow.toml --out run");
    eventually("the engine's log", || scratch.path("run/logs/0-mock.log").exists());
    scratch.run("run w.toml --lineup mocks.toml --out run").exits(2).says("in use");
}
