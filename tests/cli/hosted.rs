//! Hosted endpoints: their URLs, their lists of models, the fields that they refuse, and their reasoning tokens.

use std::io;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{Scratch, assert_same_figure, column, float, int};
use crate::scripted::{Asked, Peer, Scripted};

/// Streams these deltas of a chat, 5 ms apart, and then `usage`.
fn stream(peer: &mut Peer, deltas: &[Value], usage: Value) -> io::Result<()> {
    peer.begin(200)?;
    for delta in deltas {
        std::thread::sleep(Duration::from_millis(5));
        peer.chunk(format!("data: {}\n\n", json!({"id": "c", "choices": [{"index": 0, "delta": delta}]})))?;
    }
    peer.chunk(format!("data: {}\n\n", json!({"choices": [], "usage": usage})))?;
    peer.finish()
}

fn words(count: u64) -> Vec<Value> {
    vec![json!({"content": " a"}); count as usize]
}

fn write_words(peer: &mut Peer, count: u64) -> io::Result<()> {
    stream(peer, &words(count), json!({"completion_tokens": count}))
}

/// Has a chat endpoint under `base`, a list of models if `has_list`, and no other path.
fn host(base: &'static str, has_list: bool) -> Scripted {
    Scripted::start(move |asked, peer| match asked.path.split('?').next().unwrap().strip_prefix(base) {
        Some("/models") if has_list => peer.whole(200, json!({"data": [{"id": "models/m"}]})),
        Some("/chat/completions") => Ok(()),
        _ => peer.whole(404, "no such path"),
    })
}

fn paths_of_load(server: &Scripted) -> Vec<String> {
    server.load().into_iter().map(|asked| asked.path).collect()
}

#[test]
fn a_whole_url_is_used_as_given() {
    let scratch = Scratch::new().with_workload();
    for (base, query, has_list, flags) in [
        ("/api", "", true, ""),
        ("/openai/deployments/mine", "?api-version=2024-10-21", false, "--model m"),
        ("/v1beta/openai", "", true, "--model m"),
        ("/openai/v1", "", true, ""),
    ] {
        let server = host(base, has_list);
        let whole = format!("{base}/chat/completions");
        scratch.replay(&format!("{}{whole}{query}", server.url), flags).exits(0);
        assert_eq!(paths_of_load(&server), vec![format!("{whole}{query}"); 4]);
        assert_eq!(server.load()[0].body["messages"][0]["role"], "user");
        assert_eq!(scratch.json("run/manifest.json")["engines"][0]["url"], format!("{}{whole}", server.url));
        scratch.assert_warning("refused_options", &["--set endpoint=chat"]);
    }
    let server = host("/api", true);
    scratch
        .replay(&format!("{}/wrong/chat/completions", server.url), "--model m")
        .exits(3)
        .says("/wrong/chat/completions");
}

#[test]
fn a_base_url_without_v1_is_found_by_its_list_of_models() {
    let scratch = Scratch::new().with_workload();
    let server = host("/v1beta/openai", true);
    scratch.replay(&format!("{}/v1beta/openai/", server.url), "--set endpoint=chat").exits(0);
    assert_eq!(paths_of_load(&server), ["/v1beta/openai/chat/completions"; 4]);
    assert_eq!(scratch.warning("refused_options"), None);
}

#[test]
fn the_model_is_taken_from_a_list_of_any_usual_shape() {
    let scratch = Scratch::new().with_workload();
    let listing = |list: Value| {
        Scripted::start(move |asked, peer| if asked.path == "/v1/models" { peer.whole(200, &list) } else { Ok(()) })
    };
    for list in [json!([{"id": "m"}]), json!(["m"]), json!({"models": [{"name": "m"}]})] {
        let server = listing(list);
        scratch.replay(&server.url, "").exits(0);
        assert_eq!(server.load()[0].body["model"], "m");
    }
    scratch.replay(&listing(json!([{"id": "m", "context_length": 49}])).url, "").exits(2).says("49");
    for empty in [json!([]), json!({"data": null})] {
        scratch.replay(&listing(empty).url, "").exits(3).says("--model");
    }
    let keyless = Scripted::start(|_, peer| peer.whole(500, "Internal Server Error"));
    scratch.replay(&keyless.url, "").exits(3).says("HTTP 500").says("ABREAST_API_KEY");
    for list in [json!({"data": []}), json!({"data": [{"id": "acme/*"}]})] {
        scratch.replay(&listing(list).url, "--model acme/m").exits(0);
    }
}

/// As OpenAI's reasoning models do.
fn refuse_max_tokens_and_temperature(asked: &Asked, peer: &mut Peer) -> io::Result<()> {
    let message = match asked.body["max_completion_tokens"].as_u64() {
        _ if asked.body.get("max_tokens").is_some() => "max_tokens is not supported; use max_completion_tokens",
        _ if asked.body.get("temperature").is_some() => "temperature does not support 0",
        _ if asked.body.get("typo").is_some() => "unknown parameter: typo",
        Some(tokens) => return write_words(peer, tokens),
        None => return Ok(()),
    };
    peer.whole(400, json!({"error": {"message": message}}))
}

#[test]
fn a_refused_limit_field_is_replaced_and_a_refused_default_is_left_out() {
    let scratch = Scratch::new().with_workload();
    let server = Scripted::start(refuse_max_tokens_and_temperature);
    scratch.replay(&server.url, "--set endpoint=chat").exits(0);
    assert_eq!(column(&scratch.requests("openai"), "output_tokens"), json!(vec![10; 4]));
    assert_eq!(server.load()[0].body["ignore_eos"], true);
    scratch.assert_warning("refused_options", &["refused max_tokens", "max_completion_tokens"]);
    scratch.assert_warning("refused_options", &["temperature"]);
    // A field that the user gave is never left out.
    scratch.replay(&server.url, "--set request.body.typo=1").exits(3).says("typo").says("request.body");
}

#[test]
fn an_ignored_limit_is_sent_under_its_other_name_or_else_gets_a_warning() {
    let scratch = Scratch::new().with_workload();
    let reading = |field: &'static str| {
        Scripted::start(move |asked, peer| match asked.path.as_str() {
            "/v1/completions" => write_words(peer, asked.body[field].as_u64().unwrap_or(30)),
            _ => Ok(()),
        })
    };
    scratch.replay(&reading("max_completion_tokens").url, "").exits(0);
    scratch.assert_warning("refused_options", &["ignored max_tokens"]);
    assert_eq!(scratch.warning("long_answers"), None);
    scratch.replay(&reading("num_predict").url, "").exits(0);
    scratch.assert_warning("long_answers", &["4 of 4", "30 tokens for 10"]);
    assert_eq!(scratch.warning("refused_options"), None);
}

fn answering_load_with(deltas: Vec<Value>, usage: Value) -> Scripted {
    Scripted::start(move |asked, peer| if asked.is_load() { stream(peer, &deltas, usage.clone()) } else { Ok(()) })
}

const ONE_ANSWER_OF_37: &str =
    "--set endpoint=chat --set lengths.output=37 --set window.requests=1 --set arrival.users=1";

#[test]
fn tpot_is_of_the_tokens_that_were_streamed() {
    let scratch = Scratch::new().with_workload();
    let usage = json!({"completion_tokens": 37, "completion_tokens_details": {"reasoning_tokens": 30}});
    let as_reasoning = [vec![json!({"reasoning_content": " a"}); 30], words(7)].concat();
    let as_summary = [vec![json!({"reasoning": " a"}); 2], words(7)].concat();
    for (deltas, hidden) in [(words(7), 30), (as_reasoning, 0), (words(37), 0), (as_summary, 30)] {
        let gaps = (37 - hidden - 1) as f64;
        scratch.replay(&answering_load_with(deltas, usage.clone()).url, ONE_ANSWER_OF_37).exits(0);
        let (row, result) = (&scratch.requests("openai")[0], &scratch.found("results")[0]);
        assert_eq!((int(&row["output_tokens"]), int(&row["hidden_reasoning_tokens"])), (37, hidden));
        let decode_ms = (float(&row["last_token_ns"]) - float(&row["first_token_ns"])) / 1e6;
        assert_same_figure(&result["tpot_ms"]["p50"]["value"], decode_ms / gaps);
        assert_eq!(scratch.warning("hidden_reasoning").is_some_and(|text| text.contains("30 of 37")), hidden > 0);
        assert_eq!(scratch.warning("uncounted_tokens"), None);
    }
}

#[test]
fn reasoning_in_every_spelling_is_a_token_and_deepseeks_cache_hits_are_cached_tokens() {
    let scratch = Scratch::new().with_workload();
    let deltas = vec![
        json!({"role": "assistant", "reasoning_details": []}),
        json!({"content": null, "reasoning_text": "a"}),
        json!({"reasoning": "a", "reasoning_content": "a"}),
        json!({"content": "", "thinking": "a"}),
        json!({"reasoning_details": [{"type": "reasoning.text", "text": "a"}]}),
        json!({"reasoning_details": [{"type": "reasoning.summary", "summary": "a"}]}),
        json!({"reasoning_details": [{"type": "reasoning.encrypted", "data": "no token"}]}),
        json!({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "a"}]}]}),
        json!({"content": "Yes"}),
    ];
    let usage = json!({"prompt_tokens": 40, "completion_tokens": 7, "prompt_cache_hit_tokens": 32});
    scratch.replay(&answering_load_with(deltas, usage).url, ONE_ANSWER_OF_37).exits(0);
    let (row, tokens) = (&scratch.requests("openai")[0], scratch.table("run/tokens.parquet"));
    assert_eq!(column(&tokens, "kind"), json!([vec!["reasoning"; 6], vec!["content"]].concat()));
    assert_eq!((&row["first_token_ns"], int(&row["cached_tokens"])), (&tokens[0]["time_ns"], 32));
}
