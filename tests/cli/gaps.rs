//! Why one engine is slower: differences that are planted in the mock, between engines and between runs.

use serde_json::Value;

use crate::harness::{Scratch, assert_names, float};

const LOAD: &str = "--input-len 100 --output-len 6 --concurrency 4 --num-prompts 12";

#[track_caller]
fn assert_largest_part(gap: &Value, name: &str, planted_ms: f64) {
    let parts = gap["parts"].as_array().unwrap();
    assert_eq!(parts[0]["name"], name, "{gap}");
    assert!((float(&parts[0]["ms"]) / planted_ms - 1.0).abs() < 0.2, "{gap}");
    let sum: f64 = parts.iter().map(|part| float(&part["ms"])).sum();
    assert!((sum - (float(&gap["slower_ms"]) - float(&gap["faster_ms"]))).abs() < 0.01, "{gap}");
}

#[test]
fn each_engines_difference_is_blamed_on_its_part_and_an_equal_one_gets_no_blame() {
    let scratch = Scratch::new().with_mocks(&[
        ("quick", "--ttft 100ms --tpot 80ms"),
        ("same", "--ttft 100ms --tpot 80ms"),
        ("decode", "--ttft 100ms --tpot 200ms"),
        ("prefill", "--ttft 100ms --tpot 80ms --prefill-per-token 6ms"),
        ("slot", "--ttft 100ms --tpot 80ms --slots 1"),
    ]);
    let output = scratch.ok(&format!("run --lineup mocks.toml {LOAD} --out run"));
    let gaps = scratch.found("gaps");
    let of = |engine: &str| gaps.iter().find(|gap| gap["slower"] == engine).unwrap_or_else(|| panic!("{gaps:?}"));
    assert_eq!(gaps.len(), 3, "{gaps:?}");
    assert_largest_part(of("decode"), "decode", 600.0);
    assert_largest_part(of("prefill"), "prefill", 600.0);
    // The first four wait for 0, 1, 2 and 3 requests of 500 ms, and the other eight for 3.
    assert_largest_part(of("slot"), "waiting", 500.0 * 30.0 / 12.0);
    assert_names(&scratch.answer("gap")["sentences"], &["slot has 1 slot for up to 4 requests", "raise --slots"]);
    output.says("Why is one slower?");
    assert!(scratch.path("run/charts/gap-1.svg").is_file());
}

#[test]
fn a_prefill_that_holds_up_other_answers_is_told_from_slow_decode() {
    let flags = "--ttft 1ms --tpot 30ms --prefill-per-token 2ms";
    let scratch = Scratch::new().with_mocks(&[("apart", flags), ("blocking", &format!("{flags} --prefill-chunk 100"))]);
    scratch.ok("run --lineup mocks.toml --input-len 100 --output-len 20 --concurrency 3 --num-prompts 12 --set arrival.stagger=900ms --out run");
    let gap = &scratch.found("gaps")[0];
    assert_eq!((&gap["slower"], &gap["parts"][0]["name"]), (&"blocking".into(), &"others_prefill".into()), "{gap}");
}

#[test]
fn compare_splits_the_difference_between_two_runs() {
    let scratch = Scratch::new();
    for (run, tpot) in [("before", "80ms"), ("after", "200ms")] {
        let mock = scratch.mock(&format!("--ttft 100ms --tpot {tpot}"));
        scratch.ok(&format!("run --engine mock={} {LOAD} --out {run}", mock.url));
    }
    for (order, slower) in [("before after", "after"), ("after before", "before")] {
        let gap = scratch.run(&format!("compare {order} --json")).json()["gaps"][0].take();
        assert_eq!(gap["slower"], slower);
        assert_largest_part(&gap, "decode", 600.0);
    }
    scratch.run("compare before after").says("Where the time went").says("on the second run");
    assert_eq!(scratch.ok("compare before before --json").json()["gaps"], serde_json::json!([]));
}

#[test]
fn only_what_explains_a_gap_is_named_as_its_cause() {
    let quick = "--ttft 100ms --tpot 80ms --prefill-per-token 0.05ms";
    let scratch = Scratch::new().with_mocks(&[
        ("quick", quick),
        ("small", &format!("{quick} --slots 3 --kv-tokens 128 --no-prefix-cache")),
        ("uncached", "--ttft 1600ms --tpot 80ms --prefill-per-token 0.05ms --no-prefix-cache"),
        ("bundled", "--ttft 100ms --tpot 280ms --prefill-per-token 0.05ms --tokens-per-event 3"),
    ]);
    scratch.ok(&format!("run --lineup mocks.toml {LOAD} --set prefix.ratio=0.9 --out run"));
    let gaps = scratch.found("gaps");
    assert_largest_part(gaps.iter().find(|gap| gap["slower"] == "bundled").unwrap(), "decode", 1000.0);
    let sentences = scratch.answer("gap")["sentences"].to_string();
    assert!(sentences.contains("small's KV cache was full") && !sentences.contains("3 slots"), "{sentences}");
    assert!(!sentences.contains("uncached computes"), "reuse would save it 5 ms of 1,500: {sentences}");
}
