//! What `study --resume` refuses, and what it does again.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Output, Scratch, Server, assert_names, column};
use crate::scripted::Scripted;

/// Two levels of two repeats, which follow the two levels of the calibration.
const STUDY: &str = "study --out run --only scaling --set scaling.arrival={users=[1,2]} --set scaling.lengths.output=8 \
    --set scaling.window={warmup=\"0s\",duration=\"500ms\",repeats=2}";

const FAST: &str = "--ttft 1ms --tpot 1ms";

fn interrupt_after_the_calibration(scratch: &Scratch, line: &str) {
    let study = scratch.start(line);
    scratch.await_journal("run", "e0.l2.r0.0\"", 1);
    study.end_with(Signal::INT).exits(130);
}

fn mock_at(scratch: &Scratch, url: &str, flags: &str) -> Server {
    scratch.serve(&format!("mock --port {} {FAST} {flags}", url.rsplit(':').next().unwrap()))
}

#[test]
fn a_launched_engine_that_has_changed_is_refused_and_the_change_is_named() {
    let scratch = Scratch::new();
    let lineup = "[[engine]]\nkind = 'mock'\nmodel = 'small'\nargs = ['--tpot', '1ms']\n\
        env = { OMP_NUM_THREADS = 1, TUNING = 'first-value', HF_TOKEN = 'old-token' }";
    scratch.write("lineup.toml", lineup);
    let line = format!("{STUDY} --lineup lineup.toml");
    interrupt_after_the_calibration(&scratch, &line);
    let (manifest, resume) = (scratch.read("run/manifest.json"), format!("{line} --resume"));
    assert!(!scratch.read("run/journal-environment.json").contains("first-value"));
    for (from, to, named) in [
        ("1ms", "2ms", &["--tpot 1ms", "--tpot 2ms"][..]),
        ("small", "large", &["`small`", "`large`"]),
        ("THREADS = 1", "THREADS = 2", &["OMP_NUM_THREADS", "`1`", "`2`"]),
        ("first-value", "other-value", &["TUNING"]),
    ] {
        scratch.write("lineup.toml", lineup.replace(from, to));
        assert_names(&scratch.run(&resume).exits(2).stderr.into(), named);
    }
    scratch.write("lineup.toml", lineup.replace("old-token", "new-token"));
    Output::of(scratch.command(&resume).env("KMP_BLOCKTIME", "7")).exits(2).says("KMP_BLOCKTIME");
    assert_eq!(scratch.read("run/manifest.json"), manifest);
    scratch.ok(&resume);
    assert!(!scratch.path("run/journal-environment.json").exists());
}

#[test]
fn an_attached_engine_that_has_changed_is_refused_and_the_change_is_named() {
    let scratch = Scratch::new();
    let (first, elsewhere) = (scratch.mock(&format!("{FAST} --slots 4")), scratch.mock(&format!("{FAST} --slots 4")));
    let url = first.url.clone();
    interrupt_after_the_calibration(&scratch, &format!("{STUDY} --engine {url}"));
    let resume = |url: &str| scratch.run(&format!("{STUDY} --engine {url} --resume"));
    resume(&elsewhere.url).exits(2).says(&url);
    drop(first);
    let _changed = mock_at(&scratch, &url, "--slots 2");
    resume(&url).exits(2).says("slots").says("`4`").says("`2`");
}

#[test]
fn a_study_whose_attached_engine_dies_is_partial_and_a_resume_measures_the_lost_repeats() {
    resume_after_an_engine_died_at("e1.l2.r1.0\"", 4);
}

#[test]
fn a_study_whose_attached_engine_dies_in_the_calibration_is_resumed_from_there() {
    resume_after_an_engine_died_at("e1.l1.r0.0\"", 1);
}

fn resume_after_an_engine_died_at(first_lost: &str, kept_repeats: usize) {
    let scratch = Scratch::new();
    let (sound, dying) = (scratch.mock(FAST), scratch.mock("--ttft 100ms --tpot 1ms"));
    let url = dying.url.clone();
    // The window must outlast the time that the test needs to see the request and kill the engine.
    let line = format!("{STUDY} --set scaling.window.duration=2s --engine a={} --engine b={url}", sound.url);
    let study = scratch.start(&line);
    scratch.await_journal("run", first_lost, 1);
    drop(dying);
    study.wait().exits(3);
    assert_eq!(scratch.json("run/manifest.json")["status"], "partial");
    let first_passes = |scratch: &Scratch| {
        let mut passes = scratch.table("run/passes.parquet");
        passes.sort_by_key(|pass| pass["start_ns"].as_i64());
        passes[..2 * kept_repeats].to_vec()
    };
    let kept = first_passes(&scratch);

    let _again = mock_at(&scratch, &url, "");
    scratch.ok(&format!("{line} --resume"));
    assert_eq!(scratch.json("run/manifest.json")["status"], "complete");
    assert_eq!((scratch.table("run/passes.parquet").len(), first_passes(&scratch)), (12, kept));
    let (abandoned, counted): (Vec<_>, Vec<_>) =
        scratch.requests("b").into_iter().partition(|request| request["phase"] == "abandoned");
    assert!(counted.iter().all(|request| request["outcome"] == "ok"));
    assert!(abandoned.iter().any(|request| request["outcome"] != "ok"));
}

#[test]
fn a_run_whose_engine_dies_behind_a_proxy_is_partial() {
    let scratch = Scratch::new().with_workload();
    let is_dead = AtomicBool::new(false);
    let proxy = Scripted::start(move |asked, peer| {
        is_dead.fetch_or(asked.index() == Some(2), Ordering::Relaxed);
        let needs_the_engine = asked.path == "/v1/completions";
        if needs_the_engine && is_dead.load(Ordering::Relaxed) { peer.whole(502, "bad gateway") } else { Ok(()) }
    });
    scratch.replay(&proxy.url, "--set arrival.users=1").exits(3).says("1 user").says("repeat 1");
    assert_eq!(scratch.json("run/manifest.json")["status"], "partial");
    assert_eq!(column(&scratch.requests("openai"), "outcome"), json!(["ok", "ok", "http_error", "http_error"]));
}

#[test]
fn a_run_whose_last_request_fails_on_an_engine_that_is_up_is_complete() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock(&format!("{FAST} --fault http-error:4"));
    scratch.replay(&mock.url, "--set arrival.users=1").exits(0);
    assert_eq!(column(&scratch.requests("mock"), "outcome"), json!(["ok", "ok", "ok", "http_error"]));
    assert_eq!(scratch.json("run/manifest.json")["status"], "complete");
}

/// Each engine serves as many users as it has slots within the SLO. One more user waits for a whole answer, 1.4 s.
const SEARCH: &str = "study --out run --only scaling --set scaling.arrival={users=[2],stagger=\"0s\"} \
    --set scaling.lengths={input=16,output=8} --set scaling.window={warmup=\"0s\",duration=\"300ms\",repeats=1} \
    --set scaling.slo={ttft=\"700ms\",search=true}";

/// Interrupts the search in level 6. By then it has tried 4 users on both engines, 3 on `a` alone and 8 on `b` alone.
fn interrupt_a_search(scratch: &Scratch) -> (String, [Server; 2]) {
    let mocks = [3, 6].map(|slots| scratch.mock(&format!("--ttft 1ms --tpot 200ms --slots {slots}")));
    let line = format!("{SEARCH} --engine a={} --engine b={}", mocks[0].url, mocks[1].url);
    let study = scratch.start(&line);
    scratch.await_journal("run", "e1.l6.r0.0\"", 1);
    assert!(!scratch.path("run/requests.parquet").exists(), "the calibration or the search wrote tables");
    study.end_with(Signal::INT).exits(130);
    (format!("{line} --resume"), mocks)
}

fn users_by_level(scratch: &Scratch) -> Value {
    column(&scratch.json("run/manifest.json")["levels"].as_array().unwrap()[2..], "users")
}

#[test]
fn a_resumed_search_keeps_the_loads_that_it_measured_and_finds_each_capacity() {
    let scratch = Scratch::new();
    let (resume, _mocks) = interrupt_a_search(&scratch);
    scratch.ok(&resume);
    assert_eq!(users_by_level(&scratch), json!([2, 4, 3, 8, 6, 7]));
    assert_eq!(column(&scratch.found("capacity"), "passing_load"), json!([3.0, 6.0]));
    assert_eq!(scratch.json("run/manifest.json")["resumes"][0]["abandoned"], json!([[6, 0]]));
}

#[test]
fn a_resumed_search_that_chooses_another_load_abandons_the_levels_from_there_on() {
    let scratch = Scratch::new();
    let (resume, _mocks) = interrupt_a_search(&scratch);
    // As if an earlier result had sent the search to 16 users, where it now goes to 8.
    let mut manifest = scratch.json("run/manifest.json");
    manifest["levels"][5]["users"] = json!(16);
    manifest["levels"][5]["label"] = json!("16 users");
    scratch.write("run/manifest.json", manifest.to_string());
    scratch.ok(&resume);
    assert_eq!(users_by_level(&scratch), json!([2, 4, 3, 8, 6, 7]));
    assert_eq!(column(&scratch.found("capacity"), "passing_load"), json!([3.0, 6.0]));
    assert_eq!(scratch.json("run/manifest.json")["resumes"][0]["abandoned"], json!([[5, 0], [6, 0]]));
}
