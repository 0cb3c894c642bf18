//! The official clients through `record`, in front of real engines whose own counts are the truth.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Output, Scratch, Server, column, int, project_path, signal};
use crate::installed;
use crate::record::{lines, recorder, stop};

const TURNS: usize = 4;
const PROTOCOLS: [&str; 3] = ["chat", "responses", "messages"];

/// What client.py plants, with the kind of break that each turn after the first has.
const SCENARIOS: [(&str, [Option<&str>; TURNS - 1]); 7] = [
    ("clean", [None; 3]),
    ("timestamp", [Some("system_changed"); 3]),
    ("reordered", [None, Some("tools_reordered"), None]),
    ("changed", [None, Some("tools_changed"), None]),
    ("reasoning", [None, Some("reasoning_dropped"), None]),
    ("edited", [None, Some("history_edited"), None]),
    ("compacted", [None, Some("history_compacted"), None]),
];

fn engine_command(kind: &str) -> (Command, toml::Table) {
    let entry = installed::entry(kind);
    (Command::new(installed::program(&entry)), entry)
}

#[test]
#[ignore = "needs llama.cpp and Python; run scripts/test"]
fn planted_breaks_are_named_and_counted_on_llama_cpp() {
    let (mut command, llama) = engine_command("llama.cpp");
    command.args(["-m", installed::model(&llama), "--host", "127.0.0.1", "-np", "1", "-c", "2048", "--jinja"]);
    command.arg("--chat-template-file").arg(project_path("tests/fixtures/templates/tools.jinja"));
    let engine = installed::serve(command.args(installed::arguments(&llama)));
    // It reuses to the token.
    record_and_replay(&engine.url, 2, &[]);
}

#[test]
#[ignore = "needs vLLM and Python; run scripts/test-slow"]
fn planted_breaks_are_named_and_counted_on_vllm() {
    let (mut command, vllm) = engine_command("vllm");
    let vllm = installed::without_worker_process(vllm);
    command.envs(vllm["env"].as_table().unwrap().iter().map(|(name, value)| (name, value.as_str().unwrap())));
    command.env("VLLM_ENABLE_RESPONSES_API_STORE", "1");
    command.args(["serve", installed::model(&vllm), "--host", "127.0.0.1", "--max-model-len", "2048"]);
    command.args(["--enable-prompt-tokens-details", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]);
    command.arg("--chat-template").arg(project_path("tests/fixtures/templates/tools.jinja"));
    let engine = EndedGently(installed::serve(command.args(installed::arguments(&vllm))));
    // llama.cpp refuses `previous_response_id`.
    record_and_replay(&engine.0.url, 32, &[("stored", 0), ("stored", 1)]);
}

/// vLLM's worker outlives a server that is killed.
struct EndedGently(Server);

impl Drop for EndedGently {
    fn drop(&mut self) {
        signal(self.0.child.id(), Signal::TERM);
        let _ = self.0.child.wait();
    }
}

/// `more` has further conversations, each as its protocol and the position of its scenario.
fn record_and_replay(url: &str, block_tokens: i64, more: &[(&'static str, usize)]) {
    let scratch = Scratch::new();
    let mut conversations: Vec<(&str, usize)> =
        PROTOCOLS.iter().flat_map(|protocol| (0..SCENARIOS.len()).map(move |scenario| (*protocol, scenario))).collect();
    conversations.extend(more);
    let names = conversations.iter().map(|(protocol, scenario)| format!("{protocol}:{}", SCENARIOS[*scenario].0));
    let recorder = recorder(&scratch, url, "");
    let mut client = Command::new(installed::variable("ABREAST_TEST_PYTHON"));
    Output::of(client.arg(project_path("tests/cli/agents/client.py")).arg(&recorder.url).args(names)).exits(0);
    let (code, said) = stop(recorder);
    assert!(code == Some(0) && said.contains("28 calls") && !said.contains("without being recorded"), "{said}");

    let rows = lines(&scratch, "rec.jsonl");
    assert_eq!(rows.len(), conversations.len() * TURNS);
    let mut clean = &rows[..0];
    for (session, (turns, (protocol, scenario))) in rows.chunks(TURNS).zip(&conversations).enumerate() {
        let (name, kinds) = SCENARIOS[*scenario];
        if name == "clean" {
            clean = turns;
        }
        assert_eq!(column(turns, "session"), json!(vec![session; TURNS]), "{protocol} {name}");
        for turn in 1..TURNS {
            let (previous, row) = (&turns[turn - 1], &turns[turn]);
            let about = format!("{protocol} {name} {turn}: {}", json!([row["cache_break"], row["estimated"]]));
            assert_eq!(row["parent"], previous["id"], "{about}");
            assert_eq!(row["cache_break"]["kind"].as_str(), kinds[turn - 1], "{about}");
            assert!(row["estimated"].is_null(), "{about}");
            // What the engine computed beyond the new messages, whose length the clean conversation shows.
            let new_tokens = int(&clean[turn]["input_tokens"]) - int(&clean[turn - 1]["input_tokens"]);
            let computed_again = (int(&row["input_tokens"]) - new_tokens - int(&row["cached_tokens"])).max(0);
            let lost = row["cache_break"]["lost_tokens"].as_i64().unwrap_or(0);
            assert!((lost - computed_again).abs() <= block_tokens, "{about}, and the engine {computed_again}");
        }
    }
    let inspected = scratch.ok("inspect rec.jsonl --json").json();
    assert_eq!(inspected["sessions"], conversations.len());
    assert_eq!(inspected["engine_misses"]["requests"], 0);
    let sections = inspected["cache_breaks"].as_array().unwrap();
    assert_eq!(column(sections, "section"), json!(["system", "tools", "history"]));
    assert!(!scratch.read("rec.jsonl").contains("Rule"));
    assert_replay_is_as_recorded(&scratch, url, &rows);
}

fn assert_replay_is_as_recorded(scratch: &Scratch, url: &str, recorded: &[Value]) {
    scratch.ok(&format!("run rec.jsonl --engine {url} --concurrency 1 --out run"));
    let mut replayed = scratch.table("run/requests.parquet");
    replayed.sort_by_key(|row| int(&row["sent_ns"]));
    for name in ["input_tokens", "output_tokens", "session"] {
        assert_eq!(column(&replayed, name), column(recorded, name), "{name}");
    }
    for (before, after) in recorded.iter().zip(&replayed) {
        assert!((int(&before["cached_tokens"]) - int(&after["cached_tokens"])).abs() <= 32, "{before} {after}");
    }
    assert!(replayed.windows(2).all(|pair| int(&pair[0]["last_token_ns"]) <= int(&pair[1]["sent_ns"])));
}
