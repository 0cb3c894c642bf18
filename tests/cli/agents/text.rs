//! Recordings with their text: what prompts share inside a message, and what mending them sends.

use serde_json::Value;

use super::FAST;
use crate::harness::{Scratch, Server, int};
use crate::record::{chat, recorder, stop, words};
use crate::recordings::totals;

const COMPARE: &str = "--set recording.breaks=compare --set recording.max_idle=1ms";

fn sum(rows: &[Value], name: &str) -> i64 {
    rows.iter().map(|row| int(&row[name])).sum()
}

#[track_caller]
fn assert_near(found: i64, truth: i64) {
    assert!((found - truth).abs() * 100 <= truth * 6, "{found} is far from {truth}");
}

#[test]
fn questions_on_one_document_share_the_document() {
    let scratch = Scratch::new();
    let mock = scratch.mock(FAST);
    let recorder = recorder(&scratch, &mock.url, "--keep-text");
    for question in 0..5 {
        chat(&recorder, &[("user", &format!("{} {}", words("page", 1000), words(&format!("ask{question}"), 200)))], 5);
    }
    let said = stop(recorder).1;
    assert!(said.contains("prompt tokens cached") && said.contains("no cache breaks were sought"), "{said}");
    assert_near(int(&totals(&scratch, "rec.jsonl")[4]), 4 * 1000);
    scratch.ok(&format!("run rec.jsonl --engine {} --concurrency 1 --out run", mock.url));
    let rows = scratch.table("run/requests.parquet");
    assert_near(sum(&rows, "ideal_cached_tokens"), sum(&rows, "cached_tokens"));
    scratch.ok("export run");
    for read_back in ["run", "run/otlp.jsonl"] {
        let found = totals(&scratch, read_back);
        assert_eq!(found[2], sum(&rows, "input_tokens"));
        assert_near(int(&found[4]), 4 * 1000);
    }
}

/// Four turns of 100 new words, behind the system prompt that `system` gives for each. Unless `cleared` is empty, it
/// replaces all but the last two questions.
fn record_turns(scratch: &Scratch, mock: &Server, system: impl Fn(usize) -> String, cleared: &str) {
    let recorder = recorder(scratch, &mock.url, "--keep-text");
    let mut history: Vec<(&str, String)> = Vec::new();
    for turn in 0..4 {
        if let Some(earlier) = history.iter_mut().rev().nth(3).filter(|_| !cleared.is_empty()) {
            earlier.1 = cleared.into();
        }
        history.push(("user", words(&format!("ask{turn}"), 100)));
        let system = system(turn);
        let messages = history.iter().map(|(role, text)| (*role, text.as_str()));
        let answer = chat(&recorder, &[("system", &*system)].into_iter().chain(messages).collect::<Vec<_>>(), 10);
        history.push(("assistant", answer));
    }
    stop(recorder);
}

#[test]
fn mending_moves_what_a_system_prompt_gains_and_drops_none_of_it() {
    let scratch = Scratch::new();
    let mock = scratch.mock(FAST);
    let notes = |turn| (0..=turn).map(|note| words(&format!("fyi{note}"), 300)).collect::<Vec<_>>().join("\n");
    record_turns(&scratch, &mock, notes, "");
    scratch.ok(&format!("run rec.jsonl --engine {} {COMPARE} --out run", mock.url));
    let rows = scratch.table("run/requests.parquet");
    let (broken, mended) = rows.split_at(4);
    assert_eq!(sum(mended, "input_tokens"), sum(broken, "input_tokens"));
    assert_near(sum(mended, "estimated_input_tokens"), sum(mended, "input_tokens"));
    assert_near(sum(mended, "cached_tokens"), sum(&mended[..3], "input_tokens"));
}

#[test]
fn a_mended_history_that_outgrows_the_context_is_refused_or_scaled_with_its_twin() {
    let scratch = Scratch::new();
    let mock = scratch.mock(&format!("{FAST} --context-tokens 400"));
    record_turns(&scratch, &mock, |_| words("rule", 100), "gone");
    // Each turn adds its question, an answer of 10, and the mock's template.
    assert_near(int(&totals(&scratch, "rec.jsonl --set recording.breaks=mend")[2]), 4 * 208 + 6 * 116);
    let run = format!("run rec.jsonl --engine {} {COMPARE} --out run", mock.url);
    scratch.run(&run).says("cannot fit with the cache breaks mended");
    scratch.ok(&format!("{run}2 --set recording.fit=true"));
    let rows = scratch.table("run2/requests.parquet");
    assert_eq!(rows[0]["input_tokens"], rows[4]["input_tokens"]);
}
