//! `trace`, `explain`, `probe` and `run --probe`. These need no engine; those on real ones are in the submodules.

pub mod operators;
mod other_versions;
mod real;
mod rig;
mod standin;

use serde_json::{Value, json};

use crate::harness::{Output, Scratch};

/// A long answer, and then a prompt whose prefill stalls that answer for two seconds.
const STALL: &str = "timestamp,input_length,output_length\n0,20,400\n700,4000,2\n";
const STALLING_MOCK: &str = "--tpot 10ms --prefill-per-token 500us --prefill-chunk 4000";

fn slices<'a>(timeline: &'a Value, category: &'a str) -> impl Iterator<Item = &'a str> {
    let events = timeline["traceEvents"].as_array().unwrap().iter();
    events.filter(move |event| event["cat"] == category).map(|event| event["name"].as_str().unwrap())
}

#[test]
fn without_probes_a_stall_is_attributed_to_the_prefill_that_ran_then() {
    let scratch = Scratch::new();
    let mock = scratch.mock(STALLING_MOCK);
    scratch.write("stall.csv", STALL);
    scratch.ok(&format!("run stall.csv --engine {} --out run", mock.url));
    let slowest = &scratch.json("run/summary.json")["slowest"][0];
    assert_eq!(json!([slowest["request_id"], slowest["evidence"]]), json!(["e0.l0.r0.0", "client"]));
    let prefill = &slowest["stalls"][0]["prefills"][0];
    assert_eq!(json!([prefill["request_id"], prefill["tokens"]]), json!(["e0.l0.r0.1", 4000]));
    scratch.ok("explain run").shows(&slowest["sentences"][0]).says("e0.l0.r0.1").says("4,000").says("inferred");
    assert!(slowest["stalls"][0]["length_ns"].as_f64().unwrap() > 1.9e9, "{slowest}");
    let stages = slowest["stages"]["stages"].as_array().unwrap();
    let request = &scratch.table("run/requests.parquet")[0];
    let took = request["end_ns"].as_i64().unwrap() - request["sent_ns"].as_i64().unwrap();
    assert_eq!(stages.iter().map(|stage| stage["time_ns"].as_i64().unwrap()).sum::<i64>(), took);
}

#[test]
fn a_requests_timeline_holds_it_and_those_beside_it_only() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--slots 1 --tpot 20ms");
    scratch.write("three.csv", "timestamp,input_length,output_length\n0,20,20\n0,20,20\n4000,20,2\n");
    scratch.ok(&format!("run three.csv --engine {} --out run", mock.url));
    scratch.ok("explain run e0.l0.r0.1").says("timeline-e0.l0.r0.1.json");
    let timeline = scratch.json("run/timeline-e0.l0.r0.1.json");
    let mut shown: Vec<&str> = slices(&timeline, "request").collect();
    shown.sort_unstable();
    assert_eq!(shown, ["request e0.l0.r0.0", "request e0.l0.r0.1"]);
    scratch.run("explain run 2").exits(2).says("`2`").says("e0.l0.r0.2");
    scratch.run("explain run ../x").exits(2).says("requests.parquet");
    scratch.run("explain nowhere").exits(2).says("nowhere");
}

#[test]
fn explain_reads_part_of_a_run_and_says_what_the_report_says_from_all_of_it() {
    let scratch = Scratch::new();
    scratch.ok(&format!("report {} --out run", crate::harness::project_path("traces/example").display()));
    let slowest = scratch.found("slowest");
    assert_eq!(slowest.len(), 6);
    for (rank, request) in slowest.iter().enumerate() {
        let id = if rank == 0 { "" } else { request["request_id"].as_str().unwrap() };
        let sentences = request["sentences"].as_array().unwrap();
        sentences.iter().fold(scratch.ok(&format!("explain run {id}")), |output, sentence| output.shows(sentence));
    }
}

#[test]
fn a_failed_request_is_explained_with_its_error() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--fault http-error:1");
    scratch.run(&format!("trace --engine {} --out run", mock.url)).exits(3);
    scratch.ok("explain run").says("http_error").says("HTTP 500");
}

#[test]
fn an_engine_without_probes_is_traced_as_far_as_the_client_sees() {
    let scratch = Scratch::new();
    let mock = scratch.mock("");
    let traced = scratch.ok(&format!("trace --engine {} --prompt 'Why is the sky blue?' --out run", mock.url));
    let traced = traced.says("[probes]").says("decode");
    assert_eq!((scratch.found("paths").len(), &scratch.found("slowest")[0]["evidence"]), (0, &json!("client")));
    assert_eq!(scratch.table("run/requests.parquet").len(), 1);
    assert!(traced.stdout.contains(scratch.ok("report run").stdout.trim()));
    scratch.run(&format!("trace --engine {} --prompt ' '", mock.url)).exits(2).says("--prompt");
}

#[test]
fn a_probe_folder_that_is_not_one_is_refused_before_any_load() {
    let scratch = Scratch::new();
    let mock = scratch.mock("");
    scratch.write("lineup.toml", format!("[[engine]]\nurl = '{}'\nprobe_dir = 'absent'", mock.url));
    scratch.run("trace --lineup lineup.toml --out run").exits(2).says("`abreast probe`");
    assert!(!scratch.path("run").exists());
}

#[test]
fn the_wrapper_becomes_the_command_and_keeps_its_environment() {
    let scratch = Scratch::new();
    let mut command = scratch.command("probe --kind vllm --dir events -- sh -c 'echo $PYTHONPATH; exit 7'");
    Output::of(command.env("PYTHONPATH", "/theirs")).exits(7).says("events/python:/theirs");
}

#[test]
fn the_wrapper_takes_the_port_from_a_flag_or_the_engines_variable_and_never_guesses_it() {
    let scratch = Scratch::new();
    let said = |command: &str, inherited: &str| {
        let mut wrapper = scratch.command(&format!("probe --kind llama.cpp -- {command}"));
        wrapper.env("TMPDIR", scratch.path("")).env_remove("LLAMA_ARG_PORT");
        Output::of(wrapper.envs(inherited.split_once('=')))
    };
    said("true", "LLAMA_ARG_PORT=7001").says("port-7001");
    said("env LLAMA_ARG_PORT=7002 true", "LLAMA_ARG_PORT=7001").says("port-7002");
    said("true --port 7003", "LLAMA_ARG_PORT=7001").says("port-7003");
    assert!(!said("true llama-server", "").stderr.contains("port-"));
}

#[test]
fn the_wrapper_says_what_it_cannot_do() {
    let scratch = Scratch::new();
    scratch.run("probe -- sh").exits(2).says("--kind");
    scratch.run("probe --kind vlm -- sh").exits(2).says("vllm");
    scratch.run("probe --kind mock -- sh").exits(2).says("[probes]");
    scratch.run("probe -- vllm serve --port any").exits(2).says("--dir");
    scratch.run("probe --dir events -- ./absent/llama-server").exits(3).says("./absent/llama-server");
}

#[test]
fn probes_stay_out_of_a_folder_that_others_may_change() {
    use std::os::unix::fs::PermissionsExt;
    let scratch = Scratch::new();
    let home = scratch.path(&format!("abreast-probes-{}", rustix::process::geteuid().as_raw()));
    std::fs::create_dir(&home).unwrap();
    std::fs::set_permissions(&home, std::fs::Permissions::from_mode(0o777)).unwrap();
    let mut command = scratch.command("probe --kind vllm -- true");
    Output::of(command.env("TMPDIR", scratch.path(""))).exits(2).says(home.to_str().unwrap());
}
