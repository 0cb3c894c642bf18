//! `abreast watch`, on a server that plays back pages of metrics, among them ones captured from the real engines.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::harness::{Scratch, project_path};
use crate::scripted::Scripted;

type Page = Option<(u64, String)>;

/// Answers as the engine that `owner` names, and each scrape with `page(number)`. For None it hangs up.
fn play(owner: &'static str, page: impl Fn(usize) -> Page + Send + Sync + 'static) -> Scripted {
    let scrapes = AtomicUsize::new(0);
    Scripted::start(move |asked, peer| match asked.path.split('?').next().unwrap() {
        "/v1/models" => peer.whole(200, json!({"data": [{"id": "tiny\u{1b}[2J", "owned_by": owner}]})),
        "/props" => peer.whole(200, json!({"total_slots": 4})),
        "/metrics" => match page(scrapes.fetch_add(1, Ordering::Relaxed)) {
            Some((status, body)) => peer.whole(status, body),
            None => peer.raw(b""),
        },
        _ => Ok(()),
    })
}

fn capture(name: &str) -> Page {
    Some((200, std::fs::read_to_string(project_path("tests/fixtures/captures").join(name)).unwrap()))
}

/// The first engine in each of `count` readings.
fn readings(scratch: &Scratch, url: &str, count: usize) -> Vec<Value> {
    let output = scratch.ok(&format!("watch {url} --json --interval 100ms --count {count}"));
    output.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["engines"][0].take()).collect()
}

fn codes(reading: &Value) -> Vec<&str> {
    reading["diagnoses"].as_array().unwrap().iter().filter_map(|diagnosis| diagnosis["code"].as_str()).collect()
}

#[test]
fn the_card_of_the_real_engines_pages_sends_no_load_and_shows_no_zero_for_what_is_unknown() {
    let scratch = Scratch::new();
    let llama = play("llamacpp", |_| capture("llama.cpp-b9222/metrics-busy.prom"));
    let vllm = play("vllm", |_| capture("vllm-0.32.0/metrics-preempting.prom"));
    let card = scratch.ok(&format!("watch {} {} --count 1", llama.url, vllm.url));
    assert!(!card.stdout.contains('\u{1b}'));
    card.says("llama.cpp vllm")
        .says("Running 2 of 4 3 Waiting 1 1")
        .says("KV use not exposed 78.1%")
        .says("Output tokens/s measuring measuring");
    assert!(llama.asked().iter().chain(&vllm.asked()).all(|asked| asked.body.is_null()));
}

#[test]
fn an_engine_without_metrics_names_the_flag_or_the_key_that_would_give_them() {
    let scratch = Scratch::new();
    let (off, locked) =
        (play("llamacpp", |_| Some((501, "{}".into()))), play("llamacpp", |_| Some((401, "{}".into()))));
    let card =
        scratch.ok(&format!("watch {} {} --count 1", off.url, locked.url)).says("Waiting not exposed not exposed");
    card.says("--metrics").says("llama.cpp-2").says("key");
}

#[test]
fn rates_come_from_differences_and_never_span_a_restart() {
    let scratch = Scratch::new();
    let counts = [Some(9000), Some(9100), None, Some(20), Some(70), Some(5), Some(5)];
    // The first six scrapes look for replicas, and are not shown.
    let page =
        move |scrape: usize| Some(format!("llamacpp:tokens_predicted_total {}", counts[scrape.saturating_sub(6)]?));
    let engine = play("llamacpp", move |scrape| Some((200, page(scrape)?)));
    let readings = readings(&scratch, &engine.url, counts.len());
    let written = |reading: &Value| {
        let tokens = reading["rates"]["output_tokens_per_s"].as_f64().zip(reading["rates"]["span_s"].as_f64());
        json!([reading["state"], tokens.map(|(rate, span)| (rate * span).round() as i64), reading["restarts"]])
    };
    let expected = json!([
        ["measuring", null, 0],
        ["up", 100, 0],
        ["down", null, 0],
        ["measuring", null, 1],
        ["up", 50, 1],
        ["measuring", null, 2],
        ["up", 0, 2]
    ]);
    assert_eq!(readings.iter().map(written).collect::<Value>(), expected);
    assert_eq!(readings[1]["lifetime"]["output_tokens"], 9100.0);
}

/// A vLLM that has had ten more requests at each scrape, one of them with the given prompt length and TTFT.
fn vllm_page(scrape: usize, gauges: [f64; 3], cached: usize, (long, slow): (f64, f64)) -> Page {
    let [running, waiting, kv_usage] = gauges;
    let mut page = format!(
        "vllm:num_requests_running {running}\nvllm:num_requests_waiting {waiting}\nvllm:kv_cache_usage_perc {kv_usage}\n\
         vllm:prompt_tokens_total {}\nvllm:prompt_tokens_cached_total {}\n",
        scrape * 15_000,
        scrape * cached
    );
    let mut histogram = |name: &str, bounds: [f64; 4], odd_one: f64| {
        for bound in bounds {
            let count = scrape * (9 * usize::from(bound >= bounds[1]) + usize::from(odd_one <= bound));
            page += &format!("vllm:{name}_bucket{{le=\"{bound}\"}} {count}\n");
        }
    };
    histogram("time_to_first_token_seconds", [0.1, 0.25, 1.0, 2.5], slow);
    histogram("request_prompt_tokens", [500.0, 1000.0, 5000.0, 10_000.0], long);
    Some((200, page))
}

#[test]
fn the_card_diagnoses_by_the_same_rules_and_is_silent_about_a_healthy_engine() {
    let scratch = Scratch::new();
    let last = |gauges, cached, odd_one| {
        let engine = play("vllm", move |scrape| vllm_page(scrape, gauges, cached, odd_one));
        readings(&scratch, &engine.url, 4).remove(3)
    };
    let (calm, usual) = ([8.0, 0.0, 0.5], (900.0, 0.2));
    assert_eq!(codes(&last(calm, 9000, usual)), [""; 0]);
    assert_eq!(codes(&last([8.0, 3.0, 0.5], 9000, usual)), ["slots_busy"]);
    assert_eq!(codes(&last([8.0, 3.0, 0.95], 9000, usual)), ["kv_full"]);
    assert_eq!(codes(&last(calm, 0, usual)), ["no_reuse"]);
    assert_eq!(codes(&last(calm, 9000, (900.0, 2.0))), [""; 0]);
    assert_eq!(codes(&last([8.0, 3.0, 0.5], 9000, (8000.0, 2.0))), ["slots_busy"]);
    let tail = last(calm, 9000, (8000.0, 2.0));
    assert_eq!(codes(&tail), ["long_prompts"]);
    assert!(tail["diagnoses"][0]["advice"].as_str().unwrap().contains("--max-num-batched-tokens"));
    assert_eq!(tail["recent"]["ttft_p50_s"], json!({"above": 0.1, "up_to": 0.25}));
    assert_eq!(tail["recent"]["ttft_p95_s"], json!({"above": 1.0, "up_to": 2.5}));
}

#[test]
fn one_engine_may_be_down_but_not_all() {
    let scratch = Scratch::new();
    let (up, down) = (scratch.mock(""), play("llamacpp", |_| None));
    scratch.ok(&format!("watch {} gone={} --count 1", up.url, down.url)).says("State up down").says("simulated");
    scratch.run(&format!("watch {}", down.url)).exits(3).says("metrics");
    scratch.run(&format!("watch {} --interval 1ms", up.url)).exits(2).says("100 ms");
}

#[test]
fn it_ends_when_its_reader_does() {
    let scratch = Scratch::new();
    let mock = scratch.mock("");
    let mut watch =
        scratch.command(&format!("watch {} --json --interval 100ms", mock.url)).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(watch.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    assert!(watch.wait().unwrap().success());
}
