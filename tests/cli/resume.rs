//! What `study --resume` refuses, and what it does again.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;
use serde_json::json;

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
    for (first_lost, kept_repeats) in [("e1.l2.r1.0\"", 4), ("e1.l1.r0.0\"", 1)] {
        let scratch = Scratch::new();
        let (sound, dying) = (scratch.mock(FAST), scratch.mock("--ttft 100ms --tpot 1ms"));
        let (url, line) = (dying.url.clone(), format!("{STUDY} --engine a={} --engine b={}", sound.url, dying.url));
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
