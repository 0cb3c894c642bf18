//! llama.cpp in an image that `scripts/test-slow` makes, under the real Podman.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::disclosed;
use crate::harness::{Output, Scratch, Started, assert_names, column, eventually, float, is_alive};
use crate::installed;

/// With `lineup.toml`: the image, pinned to one CPU.
fn scratch() -> Scratch {
    let scratch = Scratch::new().with_workload();
    let mut entry = installed::pinned_entry("llama.cpp");
    entry.remove("command");
    entry.insert("image".into(), installed::variable("ABREAST_TEST_IMAGE").into());
    entry.insert("container".into(), "podman".into());
    entry.insert("cpus".into(), "0".into());
    entry.insert("env".into(), toml::toml! { LLAMA_ARG_BATCH = "256" HF_TOKEN = "hf_planted" }.into());
    installed::write_lineup(&scratch, vec![entry]);
    scratch
}

fn with_flag(flag: &str) -> Scratch {
    let scratch = scratch();
    let keys = format!("[[engine]]\ncontainer_args = ['{flag}']");
    scratch.write("lineup.toml", scratch.read("lineup.toml").replace("[[engine]]", &keys));
    scratch
}

fn podman(args: &[&str]) -> String {
    Output::of(Command::new("podman").args(args)).exits(0).stdout.trim().to_owned()
}

/// Those that one abreast process started, running or not.
fn containers_of(abreast: u32) -> String {
    podman(&["ps", "--all", "--quiet", "--filter", &format!("name=^abreast-{abreast}-")])
}

fn start_long_run(scratch: &Scratch) -> (Started, u32) {
    let run = scratch.start("run w.toml --lineup lineup.toml --out run --duration 10m --num-prompts 1000000");
    scratch.await_journal("run", r#""outcome":"ok""#, 1);
    let engine = podman(&["inspect", "--format", "{{.State.Pid}}", &containers_of(run.pid())]).parse().unwrap();
    (run, engine)
}

#[test]
#[ignore = "needs Podman; run scripts/test-slow"]
fn llama_cpp_serves_from_a_container_whose_own_cpu_and_memory_are_measured() {
    let scratch = scratch();
    let load = "--duration 2s --num-prompts 100000 --set scrape_interval=100ms";
    let run = scratch.start(&format!("run w.toml --lineup lineup.toml --out run {load}"));
    let abreast = run.pid();
    run.wait().exits(0);
    assert_eq!(containers_of(abreast), "");
    let requests = &scratch.found("results")[0]["requests"];
    assert!(requests["completed"] != 0 && requests["completed"] == requests["started"], "{requests}");
    assert_names(&disclosed(&scratch, "container"), &["podman", "abreast-test-llama.cpp"]);
    let engine = scratch.json("run/manifest.json")["engines"][0].take();
    assert_eq!(json!([engine["cpus"], engine["facts"]["batch_tokens"]]), json!([[0], "256"]));
    assert_eq!(engine["launches"][0]["build"]["not_seen_here"], Value::Null, "its process is read through its root");
    // Podman's client takes no CPU time while it waits.
    let gauges = &scratch.found("results")[0]["gauges"];
    assert!(float(&gauges["cpu_seconds"]["increase"]) > 0.05, "{gauges}");
    let model_bytes = std::fs::metadata(installed::model(&installed::entry("llama.cpp"))).unwrap().len();
    assert!(float(&gauges["memory_bytes"]["max"]) > model_bytes as f64, "{gauges}");
}

#[test]
#[ignore = "needs Podman; run scripts/test-slow"]
fn probes_follow_a_request_inside_a_container_of_another_user() {
    let scratch = with_flag("--user=1234");
    scratch.ok("trace --lineup lineup.toml --out run");
    assert_eq!(scratch.found("slowest")[0]["evidence"], "probes");
    assert_names(&column(&scratch.table("run/spans.parquet"), "name"), &["llama_decode", "update_slots"]);
}

#[test]
#[ignore = "needs Podman; run scripts/test-slow"]
fn an_image_in_which_abreast_cannot_start_is_traced_without_probes_and_told_why() {
    // llama.cpp has its own copy of this library.
    let scratch = with_flag("--volume=/dev/null:/usr/lib/libgcc_s.so.1");
    scratch.ok("trace --lineup lineup.toml --out run").says("does not start there");
    assert_eq!(scratch.found("slowest")[0]["evidence"], "reported");
}

#[test]
#[ignore = "needs Podman and vLLM; run scripts/test-slow"]
fn python_probes_follow_a_request_through_vllm_in_a_container() {
    let scratch = Scratch::new();
    let mut entry = installed::without_worker_process(installed::entry("vllm"));
    // The image is only a root to mount vLLM and this machine's system files on.
    let environment = installed::program(&entry).ancestors().nth(2).unwrap().display().to_string();
    let folders = [environment.as_str(), "/usr", "/lib", "/bin", "/etc/passwd"];
    let mut flags = Vec::from(folders.map(|folder| format!("--volume={folder}:{folder}:ro")));
    flags.push("--tmpfs=/tmp".into());
    entry.insert("container_args".into(), flags.into());
    entry.insert("image".into(), installed::variable("ABREAST_TEST_IMAGE").into());
    entry.insert("container".into(), "podman".into());
    installed::write_lineup(&scratch, vec![entry]);
    scratch.ok("trace --lineup lineup.toml --out run");
    assert_eq!(scratch.found("slowest")[0]["evidence"], "probes");
    assert_names(&column(&scratch.table("run/spans.parquet"), "name"), &["Scheduler.schedule", "execute_model"]);
}

#[test]
#[ignore = "needs Podman; run scripts/test-slow"]
fn the_container_has_its_variables_and_cpus_and_is_gone_after_a_signal() {
    for signal in [Signal::INT, Signal::KILL] {
        let scratch = scratch();
        let (run, engine) = start_long_run(&scratch);
        let read = |file: &str| json!(std::fs::read_to_string(format!("/proc/{engine}/{file}")).unwrap());
        assert_names(&read("cmdline"), &["/app/bin/llama-server"]);
        assert_names(&read("environ"), &["LLAMA_ARG_BATCH=256", "HF_TOKEN=hf_planted"]);
        assert_names(&read("status"), &["Cpus_allowed_list:\t0\n"]);
        assert!(run.descendants().iter().all(|(_, words)| !words.contains("hf_planted")));
        let abreast = run.pid();
        run.end_with(signal);
        eventually("the container to be removed", || containers_of(abreast).is_empty());
        assert!(!is_alive(engine));
    }
}

#[test]
#[ignore = "needs Podman; run scripts/test-slow"]
fn podman_run_as_the_command_has_unknown_figures() {
    let scratch = Scratch::new().with_workload();
    let mut entry = installed::entry("llama.cpp");
    let volume = format!("--volume={0}:{0}:ro", installed::model(&entry));
    let image = installed::variable("ABREAST_TEST_IMAGE");
    entry.insert(
        "command".into(),
        vec!["podman", "run", "--rm", "--pull=never", "--network=host", &volume, &image].into(),
    );
    installed::write_lineup(&scratch, vec![entry]);
    scratch.ok("run w.toml --lineup lineup.toml --out run").says("through podman");
    assert_eq!(disclosed(&scratch, "peak_memory"), Value::Null);
}
