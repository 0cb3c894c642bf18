//! Each symptom is planted in one mock, and must not be found in its twin beside it.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Scratch, assert_names, is_alive, signal};

fn found<'a>(summary: &'a Value, code: &str) -> Vec<&'a Value> {
    summary["diagnoses"].as_array().unwrap().iter().filter(|diagnosis| diagnosis["code"] == code).collect()
}

/// Runs `workload` on both mocks. Returns the diagnosis `code`, which the first must have and the second must not.
#[track_caller]
fn diagnose_only_the_first(code: &str, workload: &str, flags: [&str; 2]) -> Value {
    let scratch = Scratch::new();
    scratch.write("load.toml", workload);
    let [ill, well] = flags.map(|flags| scratch.mock(flags));
    let output = scratch.ok(&format!("run load.toml --engine ill={} --engine well={} --out run", ill.url, well.url));
    let summary = scratch.json("run/summary.json");
    let engines: Vec<&Value> = found(&summary, code).into_iter().map(|diagnosis| &diagnosis["engine"]).collect();
    assert_eq!(engines, ["ill"], "{}", output.stdout);
    let diagnosis = found(&summary, code)[0].clone();
    output.shows(&diagnosis["evidence"]).shows(&diagnosis["advice"]);
    diagnosis
}

fn closed(users: u32, input: u32, output: u32, rest: &str) -> String {
    format!(
        "scrape_interval = '100ms'\nlengths = {{ input = {input}, output = {output} }}\n\
         arrival = {{ process = 'closed', users = {users} }}\n{rest}"
    )
}

#[test]
fn requests_wait_with_all_slots_busy_whether_or_not_the_engine_has_metrics() {
    for flags in ["--slots 2", "--slots 2 --hide metrics"] {
        let found =
            diagnose_only_the_first("slots_busy", &closed(6, 32, 30, "window.requests = 12"), [flags, "--slots 6"]);
        assert_names(&found["evidence"], &["2 ", "4 "]);
        assert_names(&found["advice"], &["--slots"]);
    }
}

#[test]
fn the_kv_cache_is_above_nine_tenths() {
    // Four requests of 256 tokens each take all of 1,024, and a quarter of 4,096.
    let workload = closed(4, 226, 30, "window.requests = 16");
    let found = diagnose_only_the_first("kv_full", &workload, ["--kv-tokens 1024", "--kv-tokens 4096"]);
    assert_names(&found["evidence"], &["90%"]);
    assert_names(&found["advice"], &["--kv-tokens"]);
}

#[test]
fn a_full_kv_cache_shows_in_preemptions_too() {
    let flags = ["--kv-tokens 256 --when-full preempt", "--when-full preempt"];
    let found = diagnose_only_the_first("kv_full", &closed(4, 32, 60, "window.requests = 4"), flags);
    assert_names(&found["evidence"], &["preempt"]);
}

#[test]
fn long_prompts_that_share_their_start_are_not_reused() {
    let workload = closed(1, 1000, 2, "prefix = { ratio = 0.8, groups = 1 }\nwindow.requests = 10");
    // Nine of the ten prompts could have had 800 of their 1,000 tokens from the cache.
    let found = diagnose_only_the_first("no_reuse", &workload, ["--no-prefix-cache", ""]);
    assert_names(&found["evidence"], &["0%", "72%"]);
    assert_names(&found["advice"], &["--no-prefix-cache"]);
}

#[test]
fn prompts_that_share_nothing_are_no_fault_of_the_engine() {
    let scratch = Scratch::new();
    scratch.write("load.toml", closed(1, 1000, 2, "window.requests = 10"));
    let mock = scratch.mock("--no-prefix-cache");
    scratch.ok(&format!("run load.toml --engine {} --out run", mock.url));
    assert!(found(&scratch.json("run/summary.json"), "no_reuse").is_empty());
}

#[test]
fn a_few_long_prompts_make_the_tail() {
    let workload = "lengths = { input = { dist = 'histogram', values = [50, 2000], weights = [9, 1] }, output = 2 }\n\
                    arrival = { process = 'closed', users = 8 }\nwindow.requests = 64";
    let flags = ["--ttft 200ms --prefill-per-token 1ms", "--ttft 400ms"];
    assert_names(&diagnose_only_the_first("long_prompts", workload, flags)["evidence"], &["50", "2,000"]);
}

#[test]
fn speed_falls_under_steady_load() {
    let flags = ["--tpot 10ms --slowdown 20ms", "--tpot 20ms"];
    let found = diagnose_only_the_first("slowing", &closed(8, 32, 20, "window.requests = 64"), flags);
    assert_names(&found["advice"], &["--slowdown"]);
}

/// There is no GPU to idle, so an engine file passes the mock's nearly empty KV cache off as one.
#[test]
fn speed_is_low_on_an_idle_gpu() {
    let scratch = Scratch::new();
    scratch.write("load.toml", closed(2, 32, 20, "window.duration = '1s'"));
    let kind = "metrics = { path = '/metrics', names.gpu_usage = ['mock:kv_usage'] }\nadvice.idle_gpu = 'offload'";
    scratch.write("kind.toml", kind);
    let (slow, fast) = (scratch.mock("--tpot 100ms"), scratch.mock("--tpot 2ms"));
    let entry = |name, url| format!("[[engine]]\nname = '{name}'\nurl = '{url}'\nkind = 'kind.toml'\n");
    scratch.write("lineup.toml", entry("slow", &slow.url) + &entry("fast", &fast.url));
    scratch.ok("run load.toml --lineup lineup.toml --out run");
    let summary = scratch.json("run/summary.json");
    let idle: Vec<_> = found(&summary, "idle_gpu").iter().map(|found| [&found["engine"], &found["advice"]]).collect();
    assert_eq!(idle, [["slow", "offload"]]);
}

#[test]
fn the_client_is_the_limit_when_it_cannot_send_on_time() {
    let scratch = Scratch::new();
    let open =
        "lengths = { input = 8, output = 2 }\narrival = { process = 'constant', rate = 20 }\nwindow.duration = '2s'";
    scratch.write("open.toml", open);
    let (quick, slow) = (scratch.mock(""), scratch.mock("--tpot 400ms"));
    let run = scratch.start(&format!("run open.toml --engine {} --out held", quick.url));
    while is_alive(run.pid()) {
        for turn in [Signal::STOP, Signal::CONT] {
            signal(run.pid(), turn);
            std::thread::sleep(Duration::from_millis(150));
        }
    }
    run.wait().exits(0);
    assert_eq!(found(&scratch.json("held/summary.json"), "client_limit").len(), 1);

    scratch.write("calm.toml", closed(2, 8, 8, "window.requests = 2"));
    scratch.ok(&format!("run calm.toml --engine {} --out calm", slow.url));
    assert_eq!(scratch.json("calm/summary.json")["diagnoses"], serde_json::json!([]));
}
