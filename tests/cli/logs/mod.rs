//! The logs that people already have, read as recordings. Every sample here is made up, in the shape of a real one.

mod agents;
mod columns;
mod data_sets;
mod tracing_tools;

use serde_json::{Value, json};

use crate::harness::Scratch;

/// A date on one morning, this many seconds after 08:00.
fn at(seconds: f64) -> String {
    format!("2026-03-02T08:{:02}:{:06.3}Z", (seconds / 60.0).floor(), seconds % 60.0)
}

#[track_caller]
fn inspected(scratch: &Scratch, arguments: &str) -> Value {
    scratch.ok(&format!("inspect {arguments} --json")).json()
}

/// The format and the number of sessions.
#[track_caller]
fn read_as(scratch: &Scratch, arguments: &str) -> Value {
    let found = inspected(scratch, arguments);
    json!([found["recording"]["format"], found["levels"][0]["sessions"]])
}

/// The one assumption that has these words.
#[track_caller]
fn assumption(scratch: &Scratch, arguments: &str, words: &str) -> Value {
    let assumed = inspected(scratch, arguments)["assumed"].take();
    let has_words = |sentence: &&Value| sentence.as_str().unwrap().contains(words);
    let found: Vec<&Value> = assumed.as_array().unwrap().iter().filter(has_words).collect();
    assert_eq!(found.len(), 1, "`{words}` in {assumed:#}");
    found[0].clone()
}

/// The mean TTFT, TPOT and time to the last token that the file records, in milliseconds.
#[track_caller]
fn latency(scratch: &Scratch, arguments: &str) -> Value {
    let recorded = inspected(scratch, arguments)["recorded_latency"].take();
    json!(["ttft", "tpot", "last_token"].map(|name| recorded[name]["mean_ms"].as_f64().map(f64::round)))
}
