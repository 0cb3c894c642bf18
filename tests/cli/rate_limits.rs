//! HTTP 429 is a host's limit, and says nothing of the engine's speed.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use crate::harness::{Scratch, assert_names, column};
use crate::scripted::{Peer, Scripted};

fn refuse(peer: &mut Peer, retry_after: u32) -> io::Result<()> {
    let body = "Too many requests";
    let head = format!("HTTP/1.1 429 Limited\r\nretry-after: {retry_after}\r\ncontent-length: {}\r\n\r\n", body.len());
    peer.raw([head.as_str(), body].concat().as_bytes())
}

#[test]
fn the_preflight_waits_out_a_rate_limit_and_takes_it_for_no_refused_field() {
    let scratch = Scratch::new().with_workload();
    let calls = AtomicUsize::new(0);
    let server = Scripted::start(move |asked, peer| {
        let is_counted = asked.path.starts_with("/v1/") && !asked.is_load();
        if is_counted && calls.fetch_add(1, Ordering::Relaxed).is_multiple_of(2) {
            return refuse(peer, 0);
        }
        if asked.body.get("ignore_eos").is_some() { peer.whole(400, "unknown field") } else { Ok(()) }
    });
    scratch.replay(&server.url, "").exits(0);
    assert_eq!(scratch.json("run/manifest.json")["engines"][0]["refused_options"], json!(["ignore_eos"]));

    let spent =
        Scripted::start(|asked, peer| if asked.path == "/v1/completions" { refuse(peer, 3600) } else { Ok(()) });
    scratch.replay(&spent.url, "").exits(3).says("HTTP 429").says("quota");
    assert_eq!(spent.asked().iter().filter(|asked| asked.path == "/v1/completions").count(), 1);
}

#[test]
fn refused_requests_decide_no_verdict_no_knee_and_no_capacity() {
    let scratch = Scratch::new().with_workload();
    let limited = Scripted::start(|asked, peer| {
        let is_second_level = asked.headers.get("x-request-id").is_some_and(|id| id.contains(".l1."));
        if is_second_level && asked.index().is_some_and(|index| index % 2 == 1) { refuse(peer, 1) } else { Ok(()) }
    });
    let engines = format!("limited={} --engine open={}", limited.url, Scripted::plain().url);
    scratch.replay(&engines, "--set arrival.users=[1,4] --set window.requests=20 --set slo.ttft=100s").exits(1);

    let warning = scratch.assert_warning("rate_limited", &["10 of 20", "Too many requests"]);
    assert_eq!((&warning["engine"], &warning["levels"]), (&json!("limited"), &json!([1])));
    assert_eq!(scratch.warning("failures"), None);

    let scaling = &scratch.found("scaling")[0];
    let contest = &scaling["pairs"][0]["points"][1];
    assert_eq!((&contest["verdict"], &contest["decided_by"]), (&json!("unclear"), &json!("rate_limit")));
    assert!(contest["throughput_ratio"].is_null());
    assert_eq!(scaling["engines"][0]["saturation"]["kind"], "unclear");
    assert!(scratch.found("ranking")[0]["entries"].as_array().unwrap().iter().all(|entry| entry["rank"] == 1));

    let capacity = scratch.found("capacity");
    assert_eq!(column(&capacity, "rate_limited"), json!([true, false]));
    assert_eq!(capacity[0]["misses"].as_array().unwrap().len(), 1);
    assert_names(&capacity[0]["misses"][0], &["50%", "429"]);
    assert_names(&scratch.found("answers").into(), &["host's limit", "are not compared"]);
}

#[test]
fn an_engine_that_is_also_slow_misses_the_slo_for_both_reasons() {
    let scratch = Scratch::new().with_workload();
    let server = Scripted::start(|asked, peer| if asked.index() == Some(1) { refuse(peer, 1) } else { Ok(()) });
    scratch.replay(&server.url, "--set slo.ttft=0.001ms").exits(1);
    let capacity = &scratch.found("capacity")[0];
    assert_names(&capacity["misses"], &["429", "TTFT"]);
    assert_eq!(capacity["rate_limited"], false);
}

#[test]
fn a_limit_makes_a_comparison_inconclusive_and_other_failures_make_it_a_regression() {
    let scratch = Scratch::new().with_workload();
    let run = |name: &str, server: Scripted| {
        scratch.ok(&format!("run w.toml --set window.requests=40 --engine {} --out {name}", server.url));
    };
    let failing_with = |statuses: [u64; 2]| {
        Scripted::start(move |asked, peer| match asked.index().and_then(|index| statuses.get(index % 4)) {
            Some(status) => peer.whole(*status, "refused"),
            None => Ok(()),
        })
    };
    run("before", Scripted::plain());
    run("limited", failing_with([429, 429]));
    run("broken", failing_with([429, 500]));
    let limited = scratch.ok("compare before limited --json").json();
    assert_eq!((&limited["conclusion"], &limited["obstacles"]), (&json!("inconclusive"), &json!(["rate_limited"])));
    assert_names(&limited["warnings"], &["after,", "rate limit"]);
    scratch.run("compare before limited --strict").exits(1).says("rate limit");
    assert_eq!(scratch.run("compare before broken --json").exits(1).json()["conclusion"], "regression");
}
