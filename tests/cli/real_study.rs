//! The study's analyses on real llama.cpp and real vLLM, against what the engines count themselves.

use serde_json::{Value, json};

use crate::harness::{Scratch, column, int};
use crate::installed;

/// The entry of the list `key` in `summary.json` for one engine and level.
fn of(scratch: &Scratch, key: &str, engine: &str, label: &str) -> Value {
    let levels = scratch.json("run/manifest.json")["levels"].take();
    let is_it = |found: &Value| found["engine"] == engine && levels[int(&found["level"]) as usize]["label"] == label;
    scratch.found(key).into_iter().find(is_it).unwrap_or_else(|| panic!("no {key} for {engine} at {label}"))
}

/// llama.cpp reuses single tokens, and two unrelated prompts may begin with the same word or two.
fn without_chance(tokens: &Value, planned: i64) -> i64 {
    if (int(tokens) - planned).abs() <= 4 { planned } else { int(tokens) }
}

#[test]
#[ignore = "needs llama.cpp and vLLM; run scripts/test"]
fn reuse_and_exhaustion_agree_with_the_engines_own_counts() {
    let scratch = Scratch::new();
    let sizes = "--set reuse.lengths.input=600 --set exhaustion.cache.kv_tokens=1024 --set exhaustion.arrival.users=[2,4] \
        --set exhaustion.lengths={input=160,output=160} --set exhaustion.window.requests=5";
    // Pinned, for the fairness check `device`.
    let vllm = installed::without_worker_process(installed::pinned_entry("vllm"));
    installed::write_lineup(&scratch, vec![installed::pinned_entry("llama.cpp"), vllm]);
    // 4, 6 and 8 slots all divide this pool evenly, so only the exhaustion experiment launches vLLM again.
    scratch.write("lineup.toml", scratch.read("lineup.toml").replace("kv_tokens = 16384", "kv_tokens = 12288"));
    scratch.ok(&format!("study --quick --only greedy,reuse,exhaustion,trace --lineup lineup.toml --out run {sizes}"));

    let mut rows = scratch.table("run/reuse.parquet");
    let levels = scratch.json("run/manifest.json")["levels"].take();
    rows.retain(|row| row["engine"] == "vllm" && levels[int(&row["level"]) as usize]["experiment"] == "reuse");
    assert_eq!((rows.len(), column(&rows, "cached_tokens")), (24, column(&rows, "attainable_tokens")));
    assert_eq!(of(&scratch, "reuse", "vllm", "exact repeat, 1 user")["cached_tokens"], 3 * 576);
    let repeated = of(&scratch, "reuse", "llama.cpp", "exact repeat, 1 user");
    assert_eq!(without_chance(&repeated["cached_tokens"], 3 * 599), 3 * 599);
    let at_once = of(&scratch, "reuse", "llama.cpp", "the same at once, 4 users");
    let across_slots = ["in_flight", "other_slot"].map(|cause| int(&at_once["missed_tokens"][cause]));
    let missed = json!(across_slots.iter().sum::<i64>());
    assert_eq!((without_chance(&at_once["cached_tokens"], 0), without_chance(&missed, 1440)), (0, 1440), "{at_once}");
    assert!(scratch.found("reuse").iter().all(|found| found["missed_tokens"]["unexplained"] == 0));

    let exhaustion = |engine, label| of(&scratch, "kv_exhaustion", engine, label);
    let (failed, preempted) =
        (exhaustion("llama.cpp", "unified pool, 4 users"), exhaustion("vllm", "unified pool, 4 users"));
    assert_eq!(exhaustion("llama.cpp", "unified pool, 2 users")["behaviour"], json!([]));
    assert_eq!(exhaustion("llama.cpp", "split pool, 4 users")["behaviour"], json!(["cut"]));
    assert_eq!(
        json!([failed["behaviour"], failed["affected"], failed["recovered"]]),
        json!([["failed"], [4], true]),
        "{failed}"
    );
    assert_eq!(
        (&failed["capacity_tokens"], &failed["peak_kv_usage_basis"]),
        (&preempted["capacity_tokens"], &json!("derived"))
    );
    let counted = of(&scratch, "results", "vllm", "unified pool, 4 users");
    assert_eq!(preempted["preemptions"].as_f64(), counted["gauges"]["preemptions"]["increase"].as_f64(), "{preempted}");
    assert!(
        int(&preempted["preemptions"]) > 0 && preempted["lost_tokens"] == 0 && counted["requests"]["completed"] == 5
    );

    assert_eq!((scratch.found("greedy").len(), scratch.found("paths").len()), (4, 2));
    let (build, others): (Vec<_>, Vec<_>) =
        scratch.found("fairness").into_iter().partition(|check| check["check"] == "build");
    assert!(others.iter().all(|check| check["status"] == "fair"), "{others:?}");
    // The tests' engines are chosen to install and start quickly, so they have handicaps. Those must be seen.
    assert_ne!(build[0]["status"], "unknown", "{build:?}");

    let page = scratch.browse("run/report.html", &[])["text"].take();
    let choice = scratch.answer("choice");
    for shown in [choice["title"].as_str().unwrap(), "unified pool, 4 users", "preempted", "scheduler.py:"] {
        assert!(page.as_str().unwrap().contains(shown), "the report lacks `{shown}`");
    }
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn llama_cpp_misses_a_warm_prefix_that_another_slot_holds() {
    let scratch = Scratch::new();
    installed::write_lineup(&scratch, vec![installed::entry("llama.cpp")]);
    scratch.write("w.toml", "lengths = { input = 600, output = 64 }\nprefix = { tokens = 512, prime = true }\narrival.users = 4\nwindow.requests = 4\n");
    scratch.ok("run w.toml --lineup lineup.toml --out run");
    let mut rows = scratch.table("run/reuse.parquet");
    rows.sort_by_key(|row| int(&row["cached_tokens"]));
    let near = |name: &str, planned: [i64; 4]| {
        let found: Vec<i64> =
            rows.iter().zip(planned).map(|(row, planned)| without_chance(&row[name], planned)).collect();
        assert_eq!(found, planned, "{name}");
    };
    near("cached_tokens", [0, 0, 0, 512]);
    near("missed_other_slot", [512, 512, 512, 0]);
}
