//! What engine files know of their engines, against servers that answer as those engines' source has it.

use std::io;

use serde_json::{Value, json};

use crate::harness::{Scratch, column};
use crate::scripted::{Asked, Peer, Scripted};

/// `script` answers every path but the list of models.
fn owned_by(
    owner: &'static str,
    script: impl Fn(&Asked, &mut Peer) -> io::Result<()> + Send + Sync + 'static,
) -> Scripted {
    Scripted::start(move |asked, peer| match asked.path.as_str() {
        "/v1/models" => peer.whole(200, json!({"data": [{"id": "m", "owned_by": owner, "max_model_len": 4096}]})),
        _ => script(asked, peer),
    })
}

fn with_page(owner: &'static str, path: &'static str, page: String) -> Scripted {
    owned_by(owner, move |asked, peer| if asked.path == path { peer.whole(200, &page) } else { Ok(()) })
}

fn engine(scratch: &Scratch) -> Value {
    scratch.json("run/manifest.json")["engines"][0].take()
}

/// `watch`'s reading of an SGLang with these series.
fn watch_sglang(series: impl Iterator<Item = String>) -> Value {
    let server = with_page("sglang", "/metrics", series.map(|line| format!("sglang:{line}\n")).collect());
    let line = format!("watch {} --json --count 1", server.url);
    Scratch::new().ok(&line).json()["engines"][0].take()
}

#[test]
fn ranks_that_serve_the_same_requests_count_once_and_data_parallel_ranks_add_up() {
    let tensor_parallel = (0..8).flat_map(|rank| {
        [("num_running_reqs", 3), ("num_queue_reqs", 2)]
            .map(|(name, value)| format!(r#"{name}{{pp_rank="0",tp_rank="{rank}"}} {value}"#))
    });
    let now = &watch_sglang(tensor_parallel)["now"];
    assert_eq!(json!([now["running"], now["waiting"]]), json!([3.0, 2.0]));

    let both = (0..16)
        .rev()
        .map(|rank| format!(r#"num_running_reqs{{dp_rank="{}",tp_rank="{rank}"}} {}"#, rank / 8, [3, 4][rank / 8]));
    assert_eq!(watch_sglang(both)["now"]["running"], 7.0);
}

#[test]
fn a_gauges_parts_by_priority_are_not_added_to_its_total_and_a_counters_are_all_counted() {
    let series = [("", 5), ("1", 2), ("9", 3)].into_iter().flat_map(|(priority, value)| {
        ["num_running_reqs", "generation_tokens_total"]
            .map(|name| format!(r#"{name}{{priority="{priority}"}} {value}"#))
    });
    let status = watch_sglang(series);
    assert_eq!(json!([status["now"]["running"], status["lifetime"]["output_tokens"]]), json!([5.0, 10.0]));
}

#[test]
fn sglangs_limits_are_those_of_all_its_ranks_less_what_speculation_reserves() {
    let scratch = Scratch::new().with_workload();
    let rank = json!({"effective_max_running_requests_per_dp": 48, "memory_usage": {"token_capacity": 9000}});
    // EAGLE reserves 32 of the 4,096 tokens.
    let info = json!({
        "dtype": "auto", "kv_cache_dtype": "auto", "quantization": null, "max_running_requests": null,
        "max_total_num_tokens": 9000, "max_req_input_len": 4058, "internal_states": [rank, rank],
    });
    let server = with_page("sglang", "/server_info", info.to_string());
    scratch.replay(&server.url, "--set lengths.input=4054").exits(0);
    let found = engine(&scratch);
    assert_eq!(json!([found["capacity"]["slots"], found["capacity"]["kv_tokens"]]), json!([96, 18000]));
    assert_eq!(json!([found["facts"]["precision"], found["facts"]["kv_precision"]]), json!([null, null]));
    scratch.replay(&server.url, "--set lengths.input=4055").exits(2).says("4,064");
}

#[test]
fn ollama_has_one_slot_for_the_architectures_that_it_runs_one_at_a_time() {
    let scratch = Scratch::new().with_workload();
    for (family, slots) in [("qwen35moe", json!(1)), ("qwen3", Value::Null)] {
        let server =
            owned_by("library", move |asked, peer| match (asked.path.as_str(), asked.body["model"].as_str()) {
                ("/api/show", Some("m")) => peer.whole(200, json!({"details": {"family": family}})),
                _ => Ok(()),
            });
        scratch.replay(&server.url, "").exits(0);
        assert_eq!(engine(&scratch)["capacity"]["slots"], slots);
    }
}

#[test]
fn only_ollamas_own_stop_after_30_repeats_is_a_whole_answer() {
    let scratch = Scratch::new().with_workload();
    // Each stream ends without a finish reason: after repeats, after too few, after other tokens, and cut off.
    let script = |asked: &Asked, peer: &mut Peer| {
        let Some(index) = asked.index() else { return Ok(()) };
        let tokens = [["b", " b\n"].repeat(16), ["b"; 20].into(), ["b", "c"].repeat(16), ["b"; 32].into()];
        peer.begin(200)?;
        ["a"].iter().chain(&tokens[index]).try_for_each(|token| peer.token(token))?;
        if index < 3 { peer.chunk("") } else { Ok(()) }
    };
    scratch.replay(&owned_by("library", script).url, "--set lengths.output=50").exits(0);
    let rows = scratch.requests("ollama");
    assert_eq!(column(&rows, "outcome"), json!(["ok", "truncated", "truncated", "truncated"]));
    assert_eq!(json!([rows[0]["finish_reason"], rows[0]["output_tokens"]]), json!(["repetition", 33]));
    scratch.assert_warning("short_answers", &["1 of 4", "repeated"]);
    scratch.replay(&owned_by("acme", script).url, "--set lengths.output=50").exits(3);
}

#[test]
fn a_refusal_gets_the_remedy_for_its_cause() {
    let scratch = Scratch::new().with_workload();
    for (owner, status, message, code, setting) in [
        ("llama-swap", 429, "Too many requests", "rate_limited", "concurrencyLimit"),
        (
            "vllm",
            503,
            "The engine is currently busy and cannot accept new requests.",
            "failures",
            "--max-num-queued-reqs",
        ),
        ("vllm", 503, "The engine has faulted and cannot accept new requests.", "failures", "its log says why"),
        (
            "vllm-frontend-rs",
            503,
            "The engine has reached its prefill token backlog limit.",
            "failures",
            "queued-tokens",
        ),
    ] {
        let server = owned_by(owner, move |asked, peer| match asked.index() {
            Some(1) => peer.whole(status, json!({"error": {"message": message}})),
            _ => Ok(()),
        });
        scratch.replay(&server.url, "").exits(0);
        scratch.assert_warning(code, &[setting]);
        assert_eq!(engine(&scratch)["kind"], owner.trim_end_matches("-frontend-rs"));
    }
}

#[test]
fn an_ollama_that_reports_its_stop_after_repeats_gets_the_remedy() {
    let scratch = Scratch::new().with_workload();
    let server = owned_by("library", |asked, peer| match asked.index() {
        Some(1) => peer.whole(500, json!({"error": {"message": "prediction aborted, token repeat limit reached"}})),
        _ => Ok(()),
    });
    scratch.replay(&server.url, "").exits(0);
    scratch.assert_warning("failures", &["1 of 4", "prompts.corpus"]);
}

#[test]
fn more_slots_than_llama_cpp_takes_are_refused_before_it_is_launched() {
    let scratch = Scratch::new().with_workload();
    scratch.write("m.gguf", "");
    scratch.write("lineup.toml", "[[engine]]\nkind = 'llama.cpp'\nmodel = 'm.gguf'\ncommand = ['true']");
    scratch.run("run w.toml --lineup lineup.toml --set cache.slots=257").exits(2).says("cache.slots").says("256");
}
