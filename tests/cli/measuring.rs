//! What the mock plants is what is measured. A loaded machine can delay a token but never hasten it, so times have
//! only lower bounds. That a token's time is its true arrival is tested in `streams`.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::harness::{Scratch, column, eventually, float, int};
use crate::scripted::Scripted;

const MS: i64 = 1_000_000;

fn result(scratch: &Scratch) -> Value {
    scratch.json("run/summary.json")["results"][0].clone()
}

fn between(row: &Value, from: &str, until: &str) -> i64 {
    int(&row[until]) - int(&row[from])
}

#[track_caller]
fn assert_near(found: &Value, expected: f64, share: f64) {
    assert!((found.as_f64().unwrap() / expected - 1.0).abs() <= share, "{found} is not {expected}");
}

#[test]
fn planted_speeds_and_lengths_are_measured_on_each_engine() {
    let scratch = Scratch::new().with_workload();
    let (fast, slow) = (scratch.mock("--ttft 100ms --tpot 20ms"), scratch.mock("--ttft 300ms --tpot 50ms"));
    let flags = "--set window.requests=15 --set arrival.users=5 --set lengths.output=16";
    scratch.replay(&format!("fast={} --engine slow={}", fast.url, slow.url), flags).exits(0).says("simulated");
    let summary = scratch.json("run/summary.json");
    for (place, (engine, ttft, tpot)) in [("fast", 100, 20), ("slow", 300, 50)].into_iter().enumerate() {
        let (rows, result) = (scratch.requests(engine), &summary["results"][place]);
        assert_eq!(column(&rows, "input_tokens"), json!(vec![40; 15]));
        assert_eq!(column(&rows, "output_tokens"), json!(vec![16; 15]));
        let mut ttfts: Vec<i64> = rows.iter().map(|row| between(row, "sent_ns", "first_token_ns")).collect();
        ttfts.sort_unstable();
        assert!(ttfts[0] >= ttft * MS, "{ttfts:?}");
        assert!(rows.iter().all(|row| between(row, "sent_ns", "last_token_ns") >= (ttft + 15 * tpot) * MS));
        let mut spans: Vec<i64> = rows.iter().map(|row| between(row, "first_token_ns", "last_token_ns")).collect();
        spans.sort_unstable();
        assert_near(&result["ttft_ms"]["p50"]["value"], ttfts[7] as f64 / 1e6, 0.001);
        assert_near(&result["tpot_ms"]["p50"]["value"], spans[7] as f64 / 15e6, 0.001);

        assert_eq!((&result["ttft_ms"]["n"], &result["peak_in_flight"]), (&json!(15), &json!(5)));
    }
    for figure in ["ttft_ms", "tpot_ms"] {
        let [fast, slow] = [0, 1].map(|engine| float(&summary["results"][engine][figure]["p50"]["value"]));
        assert!(fast < slow, "{figure}: {fast} and {slow}");
    }
    assert_eq!(scratch.table("run/tokens.parquet").len(), 2 * 15 * 16);
}

#[test]
fn each_planted_fault_has_its_outcome_and_stays_out_of_the_success_figures() {
    let scratch = Scratch::new().with_workload();
    // The first fault whose number divides a request's applies.
    let faults = ["short:8", "stall:7", "garbage:6", "reset:5", "truncate:4", "engine-error:3", "http-error:2"];
    let mock = scratch.mock(&faults.map(|fault| format!("--fault {fault} ")).concat());
    let flags = "--set window.requests=8 --set arrival.users=1 --set stall_timeout=3s";
    scratch.replay(&mock.url, flags).exits(0);
    scratch.assert_warning("failures", &["a planted fault"]);
    let (rows, result) = (scratch.requests("mock"), result(&scratch));
    let outcomes = ["ok", "http_error", "engine_error", "truncated", "truncated", "protocol_error", "timeout", "ok"];
    assert_eq!(column(&rows, "outcome"), json!(outcomes));
    let tokens = [0, 1, 2, 3, 5, 6, 7].map(|place| rows[place]["output_tokens"].clone());
    assert_eq!(json!(tokens), json!([10, null, 5, 5, 5, 5, 5]));
    let counts = ["started", "completed", "short", "failed"].map(|name| int(&result["requests"][name]));
    assert_eq!((counts, int(&result["ttft_ms"]["n"])), ([8, 2, 1, 6], 2));
    assert_near(&result["output_tokens_per_s"]["value"], 15.0 / result["window_s"].as_f64().unwrap(), 1e-6);
    assert!(result["failed_output_tokens_per_s"]["value"].as_f64().unwrap() > 0.0);
}

#[test]
fn warm_up_is_left_out_and_throughput_counts_tokens_by_their_own_times() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--tpot 50ms");
    let flags = "--set arrival.process=constant --set arrival.rate=10 --set window.warmup=1s --set window.duration=1s";
    scratch.replay(&mock.url, flags).exits(0);
    let (rows, result, pass) = (scratch.requests("mock"), result(&scratch), &scratch.table("run/passes.parquet")[0]);
    let window = int(&pass["window_start_ns"])..int(&pass["window_end_ns"]);
    assert_eq!((window.start - int(&pass["start_ns"]), window.end - window.start), (1000 * MS, 1000 * MS));
    assert!(rows.iter().all(|row| (row["phase"] == "measured") == window.contains(&int(&row["due_ns"]))));
    assert_eq!(column(&rows, "outcome"), json!(vec!["ok"; 20]));
    assert_eq!(result["end_to_end_ms"]["n"], 10);
    assert!(int(&result["requests"]["open_at_window_end"]) >= 4, "an answer takes 470 ms");
    let inside =
        scratch.table("run/tokens.parquet").iter().filter(|row| window.contains(&int(&row["time_ns"]))).count();
    assert_eq!(result["output_tokens_per_s"]["value"], inside as f64);
}

#[test]
fn an_open_loop_keeps_its_schedule_behind_a_slow_engine_and_counts_from_when_it_was_due() {
    let scratch = Scratch::new().with_workload();
    let (free, queued) = (scratch.mock(""), scratch.mock("--slots 1 --ttft 100ms"));
    let flags = "--set arrival.rate=200 --set window.requests=9";
    scratch.replay(&format!("queued={} --engine free={}", queued.url, free.url), flags).exits(0);
    let rows = scratch.requests("queued");
    assert_eq!(column(&rows, "due_ns"), column(&scratch.requests("free"), "due_ns"));
    assert!(rows.iter().all(|row| between(row, "due_ns", "sent_ns") >= 0), "none is early");
    let last = |name: &str| rows.iter().map(|row| int(&row[name])).max().unwrap();
    assert!(last("end_ns") - int(&rows[0]["due_ns"]) >= 9 * 190 * MS);
    let open_at_last_send = rows.iter().filter(|row| int(&row["end_ns"]) > last("sent_ns")).count();
    assert!(open_at_last_send > 2, "it waited for answers before it sent: {rows:?}");
    let longest = rows.iter().map(|row| between(row, "due_ns", "first_token_ns")).max().unwrap();
    assert_near(&result(&scratch)["ttft_ms"]["max"], longest as f64 / 1e6, 1e-6);
}

#[test]
fn engines_get_the_same_bytes_user_by_user_and_no_level_repeats_a_prompt() {
    let scratch = Scratch::new().with_workload();
    let (a, b) = (Scripted::plain(), Scripted::plain());
    let flags = "--set arrival.users=[2,3] --set window.repeats=2 --set window.requests=6 --threads 2 \
                 --set 'lengths.input={dist=\"uniform\",min=10,max=90}' --set request.body.top_k=7 \
                 --set request.headers.X-Team=blue --mode alternate";
    scratch.replay(&format!("a={} --engine b={}", a.url, b.url), flags).exits(0);
    let bodies = |server: &Scripted| server.load().iter().map(|asked| asked.body.to_string()).collect::<BTreeSet<_>>();
    assert_eq!((bodies(&a).len(), bodies(&a)), (24, bodies(&b)));
    assert_eq!(column(&scratch.requests("a"), "user"), column(&scratch.requests("b"), "user"));
    for asked in a.load() {
        let fields = ["max_tokens", "temperature", "ignore_eos", "top_k"].map(|name| &asked.body[name]);
        assert_eq!((json!(fields), &*asked.headers["x-team"]), (json!([10, 0, true, 7]), "blue"));
    }
    assert!(a.asked().iter().all(|asked| asked.is_load() || asked.body["max_tokens"].as_u64() <= Some(16)));
    let ids: BTreeSet<_> =
        [a.load(), b.load()].concat().iter().map(|asked| asked.headers["x-request-id"].clone()).collect();
    let recorded = scratch.table("run/requests.parquet");
    assert_eq!((ids.len(), ids), (48, recorded.iter().map(|row| row["request_id"].as_str().unwrap().into()).collect()));
    let mut passes = scratch.table("run/passes.parquet");
    passes.sort_by_key(|pass| int(&pass["start_ns"]));
    assert_eq!(column(&passes, "engine"), json!(["a", "b", "a", "b", "b", "a", "b", "a"]));
}

#[test]
fn the_only_cache_hits_are_the_planned_ones() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    let flags = "--set lengths.input=64 --set prefix.ratio=0.5 --set prefix.groups=2 --set arrival.users=1 \
                 --set window.repeats=2 --set window.warmup=100ms";
    for endpoint in ["completions", "chat", "completions"] {
        scratch.replay(&mock.url, &format!("{flags} --set endpoint={endpoint}")).exits(0);
        let mut rows = scratch.requests("mock");
        rows.retain(|row| row["phase"] == "measured");
        assert_eq!(column(&rows, "input_tokens"), json!(vec![64; 8]), "{endpoint}");
        assert_eq!(column(&rows, "cached_tokens"), json!([0, 0, 32, 32, 0, 0, 32, 32]), "{endpoint}");
        assert_eq!(result(&scratch)["cached_share"], 0.25);
    }
}

#[test]
fn each_policy_for_a_full_cache_shows_in_the_requests() {
    let scratch = Scratch::new().with_workload();
    let ways = ["queue", "preempt", "cut", "reject", "fail"];
    // Either request fits, and the two together do not.
    let mocks = ways.map(|way| scratch.mock(&format!("--kv-tokens 128 --tpot 40ms --when-full {way}")));
    let engines: Vec<String> = ways.iter().zip(&mocks).map(|(way, mock)| format!("{way}={}", mock.url)).collect();
    scratch
        .replay(&engines.join(" --engine "), "--set lengths.output=60 --set window.requests=2 --set overload=true")
        .exits(0);
    let results = scratch.json("run/summary.json")["results"].as_array().unwrap().clone();
    let counts = |result: &Value| ["completed", "short", "failed"].map(|name| int(&result["requests"][name]));
    assert_eq!(results.iter().map(counts).collect::<Vec<_>>(), [[2, 0, 0], [2, 0, 0], [2, 1, 0], [1, 0, 1], [0, 0, 2]]);
    assert!(results[0]["ttft_ms"]["max"].as_f64().unwrap() > 1000.0);
    assert!(results[1]["gauges"]["preemptions"]["increase"].as_f64().unwrap() >= 1.0);
}

#[test]
fn gaps_between_events_of_several_tokens_are_not_reported_as_itl() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--tokens-per-event 5 --tpot 40ms");
    scratch.replay(&mock.url, "").exits(0);
    assert_eq!(column(&scratch.table("run/tokens.parquet"), "tokens"), json!(vec![5; 8]));
    let result = result(&scratch);
    assert!(result["token_gap_ms"].is_null() && result["event_gap_ms"].is_object(), "{result}");
}

#[test]
fn what_a_bare_server_does_not_say_is_null_and_not_zero() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--hide tokenizer,metrics,usage,identity");
    scratch.replay(&mock.url, "").exits(0);
    scratch.assert_warning("approximate_lengths", &[]);
    scratch.assert_warning("uncounted_tokens", &["4 of 4"]);
    let (row, result) = (&scratch.requests("openai")[0], result(&scratch));
    let columns = ["input_tokens", "cached_tokens", "output_tokens", "output_tokens_source"].map(|name| &row[name]);
    assert_eq!(json!(columns), json!([null, null, 10, "events"]));
    assert_eq!(column(&scratch.table("run/tokens.parquet"), "assumed"), json!(vec![true; 40]));
    assert!(result["cached_share"].is_null() && result["gauges"]["waiting"].is_null(), "{result}");
}

#[test]
fn the_engines_own_counters_agree_with_the_requests() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--slots 1 --tpot 40ms");
    scratch.replay(&mock.url, "--set scrape_interval=100ms").exits(0);
    let gauges = &result(&scratch)["gauges"];
    let figures =
        [&gauges["output_tokens"]["increase"], &gauges["prompt_tokens"]["increase"], &gauges["waiting"]["max"]];
    assert_eq!(json!(figures), json!([40.0, 160.0, 1.0]));
}

#[test]
fn counters_become_rates_across_a_reset_and_a_failed_scrape_is_no_zero() {
    static SCRAPES: AtomicUsize = AtomicUsize::new(0);
    let scratch = Scratch::new().with_workload();
    let server = Scripted::start(|asked, peer| match asked.path.as_str() {
        "/metrics" => match [100, 130, 0, 20, 50].get(SCRAPES.fetch_add(1, Ordering::Relaxed)) {
            Some(0) | None => peer.whole(503, "restarting"),
            Some(value) => {
                peer.whole(200, format!("# TYPE our:made_total counter\nour:made_total{{a=\"b\"}} {value}\n"))
            }
        },
        _ if asked.is_load() => {
            eventually("six scrapes", || SCRAPES.load(Ordering::Relaxed) > 5);
            Ok(())
        }
        _ => Ok(()),
    });
    scratch.replay(&server.url, "--set scrape_interval=100ms").exits(0);
    let mut rows = scratch.table("run/metrics.parquet");
    rows.retain(|row| row["source_name"] == "our:made_total");
    assert_eq!(column(&rows, "value"), json!([100.0, 130.0, 20.0, 50.0]));
    assert_eq!(column(&rows, "increase"), json!([null, 30.0, 20.0, 30.0]));
    assert_near(&rows[2]["rate"], 20e9 / (int(&rows[2]["time_ns"]) - int(&rows[1]["time_ns"])) as f64, 1e-9);
}

#[test]
fn a_scrape_that_never_answers_holds_up_no_request() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--scrape-delay 1h");
    scratch.replay(&mock.url, "--set scrape_interval=100ms").exits(0);
    let rows = scratch.requests("mock");
    assert_eq!(column(&rows, "outcome"), json!(vec!["ok"; 4]));
    assert!(rows.iter().all(|row| int(&row["end_ns"]) < 30_000 * MS), "the scrape's own timeout was waited for");
}

#[test]
fn requests_that_outlast_the_drain_are_cancelled_and_the_next_level_waits_for_the_queue() {
    let scratch = Scratch::new().with_workload();
    let server = Scripted::start(|asked, peer| if asked.is_load() { peer.hang() } else { Ok(()) });
    let flags = "--set window.duration=1s --set window.drain=100ms --set arrival.users=[1,1] --set overload=true";
    scratch.replay(&server.url, flags).exits(0);
    scratch.assert_warning("unfinished", &["window.drain"]);
    assert_eq!(column(&scratch.requests("openai"), "outcome"), json!(vec!["cancelled"; 2]));
    let generations = server.asked().into_iter().filter(|asked| asked.path == "/v1/completions");
    assert_eq!(generations.map(|asked| asked.is_load()).collect::<Vec<_>>(), [false, true, false, true]);
}
