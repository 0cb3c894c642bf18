//! Each shape on real llama.cpp and real vLLM. vLLM chooses its own block size, so it starts twice for each.

use serde_json::{Value, json};

use super::operators::{QUANTIZED, UNQUANTIZED, check_shapes};
use super::{entry, of_engine, shared_prefix_on, with_args};
use crate::harness::{Scratch, assert_names, assert_same_figure, int};
use crate::installed;

/// Four requests of 1,023 tokens fill a cache of 4,096, and six are too many.
const FILL: &str = "
cache = { kv_tokens = 4096, kv_pool = 'unified', slots = 6 }
lengths = { input = 223, output = 800 }

[[case]]
name = 'alone'
arrival.users = 1
window.requests = 1

[[case]]
name = 'full'
arrival.users = 4
window.requests = 4

[[case]]
name = 'beyond'
overload = true
arrival.users = 6
window.requests = 6
";

pub const EMBEDDING: u64 = 49_152 * 128;
pub const ATTENTION: u64 = 2 * 128 * 128 + 2 * 64 * 128;
pub const MLP: u64 = 3 * 256 * 128;

fn vllm(shape: &str) -> toml::Table {
    let mut vllm = installed::without_worker_process(entry("vllm", shape));
    let dtype = if shape == "quantized" { "bfloat16" } else { "float32" };
    vllm["args"] = ["--dtype", dtype, "--kv-cache-memory-bytes", "100000000", "--enforce-eager"].to_vec().into();
    vllm
}

/// Checks that each engine ran four requests at once to their end in the 4,096 tokens that are reported.
fn fill(shape: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("w.toml", FILL);
    installed::write_lineup(&scratch, vec![entry("llama.cpp", shape), vllm(shape)]);
    scratch.write("lineup.toml", format!("memory_bandwidth_gb_s = 1000\n{}", scratch.read("lineup.toml")));
    scratch.ok("run w.toml --out run --lineup lineup.toml --mode alternate");
    assert!(scratch.table("run/passes.parquet").iter().all(|pass| pass["kv_tokens"] == 4096));
    for engine in ["llama.cpp", "vllm"] {
        let mut full = scratch.requests(engine);
        full.retain(|request| request["level"] == 1);
        assert!(full.iter().all(|request| request["output_tokens"] == 800), "{full:?}");
        let times = |name: &'static str| full.iter().map(move |request| int(&request[name]));
        assert!(times("first_token_ns").max() < times("last_token_ns").min(), "{full:?}");
    }
    let ran_out = scratch.found("kv_exhaustion");
    assert!(ran_out.iter().all(|found| found["level"] == 2), "{ran_out:?}");
    assert_eq!(beyond(&scratch, "llama.cpp"), json!(["failed"]));
    scratch
}

fn beyond(scratch: &Scratch, engine: &str) -> Value {
    of_engine(scratch.found("kv_exhaustion"), engine)["behaviour"].take()
}

fn facts(scratch: &Scratch, name: &str) -> Value {
    let engines = scratch.json("run/manifest.json")["engines"].take();
    engines.as_array().unwrap().iter().map(|engine| engine["facts"][name].clone()).collect()
}

fn statuses(scratch: &Scratch) -> Value {
    json!([scratch.check("kv_size")["status"], scratch.check("precision")["status"]])
}

/// The bytes that a token reads on llama.cpp and on vLLM, by the ceilings at 1,000 GB/s.
fn assert_bytes_read(scratch: &Scratch, expected: [u64; 2]) {
    let levels = "--set arrival.users=[1,2] --set window.requests=2 --set lengths={input=8,output=8}";
    scratch.write("sweep.toml", "cache.kv_tokens = 4096");
    scratch.ok(&format!("run sweep.toml {levels} --out sweep --lineup lineup.toml --mode alternate"));
    let curves = scratch.json("sweep/summary.json")["scaling"][0]["engines"].take();
    for (curve, bytes) in curves.as_array().unwrap().iter().zip(expected) {
        assert_same_figure(&curve["ceiling_tokens_per_s"], 1e12 / bytes as f64);
    }
}

#[test]
#[ignore = "needs llama.cpp and vLLM; run scripts/test-slow"]
fn a_sliding_window_model_holds_at_least_the_reported_size() {
    let scratch = fill("sliding");
    assert_eq!(beyond(&scratch, "vllm"), json!([]));
    assert_eq!(facts(&scratch, "attention"), json!(["sliding window", "sliding window"]));
    assert_eq!(statuses(&scratch), json!(["unknown", "fair"]));
    assert_names(&json!(scratch.answer("exhaustion").to_string()), &["holds more"]);
}

#[test]
#[ignore = "needs llama.cpp and vLLM; run scripts/test-slow"]
fn a_recurrent_hybrid_holds_the_reported_size_in_blocks_that_vllm_enlarged() {
    let scratch = fill("hybrid");
    assert_eq!(facts(&scratch, "block_tokens")[1], "384");
    assert_eq!(facts(&scratch, "attention"), json!(["recurrent", "recurrent"]));
    assert_eq!(statuses(&scratch), json!(["unknown", "fair"]));
}

#[test]
#[ignore = "needs llama.cpp and vLLM; run scripts/test-slow"]
fn a_mixture_of_experts_reads_two_of_its_eight() {
    let scratch = fill("moe");
    assert_ne!(beyond(&scratch, "vllm"), json!([]));
    assert_eq!(statuses(&scratch), json!(["fair", "fair"]));
    let norms = 2 * 128 + 2 * 64;
    let read = EMBEDDING + 128 + 2 * (ATTENTION + norms + 8 * 128 + 2 * MLP);
    assert_bytes_read(&scratch, [4 * read, 4 * read]);
}

#[test]
#[ignore = "needs llama.cpp and vLLM, and a CPU with AVX-512; run scripts/test-slow"]
fn two_quantizations_are_one_model_at_two_precisions() {
    let scratch = fill("quantized");
    assert_ne!(beyond(&scratch, "vllm"), json!([]));
    let (matrices, others) = (4 * (ATTENTION + MLP), EMBEDDING + 9 * 128);
    let parameters = (matrices + others).to_string();
    assert_eq!(facts(&scratch, "parameters"), json!([parameters, parameters]));
    assert_eq!(statuses(&scratch), json!(["fair", "unfair"]));
    assert_names(&scratch.check("precision")["detail"], &["q4_0", "awq 4-bit"]);
    // Q4_0 has 18 bytes for 32 weights. AWQ has 64 for 128, with a scale of two bytes and a zero of half a byte.
    assert_bytes_read(&scratch, [matrices / 32 * 18 + 4 * others, matrices / 256 * 133 + 2 * others]);
}

#[test]
#[ignore = "needs vLLM; run scripts/test-slow"]
fn vllm_computes_a_prefix_again_without_a_context_checkpoint_and_the_advised_flag_mends_that() {
    // On CPUs, vLLM 0.32 crashes when it saves a Mamba-2 state within a step, so those steps are one block long.
    for (shape, block, common) in [("sliding", 128, ""), ("hybrid", 384, "--max-num-batched-tokens 384")] {
        let plain = with_args(vllm(shape), "vllm", common);
        let flag = format!("--prefix-cache-retention-interval {block}");
        let scratch = shared_prefix_on(vec![plain.clone(), with_args(plain, "advised", &flag)]);
        let [plain, mended] = ["vllm", "advised"].map(|engine| of_engine(scratch.found("reuse"), engine));
        let missed = &plain["missed_tokens"];
        assert!(int(&missed["no_checkpoint"]) >= 768 && missed["unexplained"] == 0, "{plain}");
        assert_eq!(mended["cached_tokens"], 2 * 768, "{mended}");
        assert_names(&json!(scratch.answer("reuse").to_string()), &["--prefix-cache-retention-interval"]);
    }
}

fn vllm_with_a_short_context(shape: &str) -> toml::Table {
    with_args(vllm(shape), "vllm", "--max-model-len 1024")
}

#[test]
#[ignore = "needs vLLM; run scripts/test-slow"]
fn vllms_operators_have_their_classes_layers_and_arithmetic_in_each_shape() {
    check_shapes("vllm", &UNQUANTIZED, vllm_with_a_short_context);
}

#[test]
#[ignore = "needs vLLM, and a CPU with AVX-512; run scripts/test-slow"]
fn vllms_awq_operators_have_their_classes_layers_and_arithmetic() {
    check_shapes("vllm", &[QUANTIZED], vllm_with_a_short_context);
}
