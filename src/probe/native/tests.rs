//! Runs the real library in a small C++ program.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::*;
use crate::model::Means;
use crate::probe::{ProbeResults, collect};
use crate::time::Nanos;

const POINTS: &str = "
    { name = 'recv', action = 'read_http' },
    { name = 'post(task const*', file = 'native/fixture.cpp', ids = 'context', value = 'arg0[0]' },
    { name = 'mixed', file = 'native/fixture.cpp', ids = 'context' },
    { name = 'fflush', file = 'libc.c', ids = 'context' }";

fn probed(flags: &[&str]) -> ProbeResults {
    let scratch = tempfile::tempdir().unwrap();
    let (program, folder) = (scratch.path().join("engine"), scratch.path().join("with space"));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/probe/native/fixture.cpp");
    assert!(Command::new("c++").args(["-O2", source, "-o"]).arg(&program).args(flags).status().unwrap().success());
    let command = [program.display().to_string()];
    let setup =
        crate::probe::prepare(&Probes::planted("native", POINTS), &command, &BTreeMap::new(), &folder, None).unwrap();

    // The test program cannot answer as the planner, so a script gives its answer.
    let plan = plan::make(&ProbeManifest::read(&folder).unwrap(), std::slice::from_ref(&program)).unwrap_or_default();
    let (draft, planner) = (scratch.path().join("draft"), scratch.path().join("planner"));
    fs::write(&draft, format!("#!/bin/sh\ncat <<'END'\n{plan}END\n")).unwrap();
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o755)).unwrap();
    // Copied by another process: a child of another test could still hold our own file open, which stops it running.
    assert!(Command::new("cp").arg(&draft).arg(&planner).status().unwrap().success());

    let mut through_shell = Command::new("sh");
    through_shell.args(["-c", "exec \"$0\"", &command[0]]).envs(setup.env).env("ABREAST_PROBE_PLANNER", planner);
    let output = through_shell.output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "bad request, 102.0", "{output:?}");
    let ring = fs::read(folder.join("0.ring")).unwrap_or_default();
    assert!(!ring.windows(6).any(|bytes| bytes == b"secret"));
    collect(&folder, Nanos::ZERO).unwrap()
}

#[test]
fn calls_are_recorded_and_left_unchanged() {
    let observed = probed(&["-g"]);
    let seen: Vec<_> = observed.spans.iter().map(|span| (&*span.name, span.line, span.value)).collect();
    let flush = ("fflush", None, None);
    let expected = [
        ("recv", None, None),
        ("post", Some(14), Some(77)),
        flush,
        ("post", Some(14), None),
        flush,
        ("mixed", Some(10), None),
    ];
    assert_eq!(seen, expected);
    assert!(observed.spans.iter().all(|span| span.request_ids == ["r-1"]));
    assert_eq!(observed.spans[1].file.as_deref(), Some("native/fixture.cpp"));
    assert_eq!(observed.coverage.mechanism, Some(Means::Hooks));
}

#[test]
fn a_stripped_program_keeps_its_imports() {
    let ProbeResults { spans, coverage } = probed(&["-s", "-Wl,-z,now"]);
    assert_eq!(spans.iter().map(|span| &*span.name).collect::<Vec<_>>(), ["recv", "fflush", "fflush"]);
    assert_eq!(coverage.mechanism, Some(Means::Interposition));
    assert!(coverage.missed.iter().all(|missed| missed.reason.contains("stripped")), "{coverage:?}");
}

#[test]
fn a_static_program_runs_without_probes_and_says_so() {
    let coverage = probed(&["-static"]).coverage;
    assert_eq!((coverage.mechanism, coverage.missed.len()), (None, 4));
    assert!(coverage.notes[0].contains("statically linked"), "{coverage:?}");
}
