//! The simulated schedulers beside the real ones, given the arrivals that probes saw. No time is compared, so the
//! machine's speed does not matter.

use serde_json::Value;

use crate::harness::{Scratch, int};
use crate::installed;

/// Below the cliff, past it with a split pool, and past it with a unified one. Prompts share prefixes, and take several
/// batches.
const CASES: &str = r#"
overload = true
arrival.users = 6
lengths.input = { dist = "uniform", min = 100, max = 280 }
lengths.output = { dist = "uniform", min = 40, max = 140 }
prefix = { ratio = 0.4, groups = 2 }
window.requests = 18
cache = { kv_tokens = 1024, slots = 4 }

[[case]]
name = "below"
lengths.input = { dist = "uniform", min = 40, max = 160 }
lengths.output = { dist = "uniform", min = 4, max = 32 }
prefix = { ratio = 0.7, groups = 5 }
arrival.users = 5

[[case]]
name = "split"

[[case]]
name = "unified"
cache.kv_pool = "unified"
"#;

fn agreement(mut engine: toml::Table, batch_flags: &[&str]) -> Value {
    let scratch = Scratch::new();
    engine["args"].as_array_mut().unwrap().extend(batch_flags.iter().map(|flag| toml::Value::from(*flag)));
    installed::write_lineup(&scratch, vec![engine]);
    scratch.write("w.toml", CASES);
    // With another salt, two unrelated prompts might begin with the same word.
    scratch.ok("run w.toml --lineup lineup.toml --probe --salt 1 --out source");
    scratch.ok("predict source --out run");
    let fit = scratch.json("run/manifest.json")["prediction"]["fits"][0].take();
    let found = &fit["agreement"];
    assert_eq!(fit["evidence"], "batches");
    assert!(int(&found["steps"]) > 300 && 100 * int(&found["same_steps"]) >= 99 * int(&found["steps"]), "{found}");
    assert_eq!((int(&found["requests"]), int(&found["same_requests"])), (54, 54), "{found}");
    assert!(int(&found["cached_tokens"]) > 0, "{found}");
    found.clone()
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn llama_cpp_makes_the_same_batches_cuts_and_failures() {
    let found = agreement(installed::entry("llama.cpp"), &["-b", "128", "-ub", "64"]);
    assert!(int(&found["cut"]) > 0 && int(&found["failed"]) > 0, "{found}");
}

#[test]
#[ignore = "needs vLLM; run scripts/test-slow"]
fn vllm_makes_the_same_batches_and_preemptions() {
    let found =
        agreement(installed::without_worker_process(installed::entry("vllm")), &["--max-num-batched-tokens", "128"]);
    assert!(int(&found["preemptions"]) > 0, "{found}");
}
