//! `abreast doctor` measures, and finds the faults that were planted in its surroundings.

use std::os::unix::fs::PermissionsExt;

use crate::harness::{Scratch, assert_names};

#[test]
fn it_measures_each_token_and_names_a_low_file_limit_and_an_old_python() {
    let scratch = Scratch::new();
    scratch.write("old-python", "#!/bin/sh\necho 3.11.2\n");
    scratch.write("vllm", format!("#!{}\n", scratch.path("old-python").display()));
    std::fs::set_permissions(scratch.path("old-python"), std::fs::Permissions::from_mode(0o755)).unwrap();
    scratch.write("lineup.toml", "[[engine]]\nkind = \"vllm\"\nmodel = \"any\"\ncommand = [\"./vllm\"]\n");
    let found = scratch.run_limited("-n 900", "doctor --json --lineup lineup.toml").exits(0).json();
    let check = |name: &str| found["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap();
    assert_names(check("Open files"), &["900", "ulimit"]);
    assert_names(check("Probes for vllm"), &["3.11.2", "3.12"]);
    assert_eq!(
        (&found["token_error_ms"]["n"], &found["kernel_stamps"]),
        (&10_000.into(), &cfg!(target_os = "linux").into())
    );
}
