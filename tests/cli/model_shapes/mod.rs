//! Models with sliding-window layers, recurrent layers, experts or quantized weights.

mod both_engines;
mod operators;

use serde_json::{Value, json};

use crate::harness::{Scratch, assert_names, int};
use crate::installed;
use crate::scripted::Scripted;

/// The test engine of this kind, with the tiny model of this shape.
fn entry(kind: &str, shape: &str) -> toml::Table {
    let mut entry = installed::entry(kind);
    let extension = if kind == "llama.cpp" { ".gguf" } else { "" };
    entry["model"] = format!("{}/{shape}{extension}", installed::variable("ABREAST_TEST_SHAPES")).into();
    entry
}

/// One user, whose second and later prompts share their first 800 tokens of 3,200 with the one before.
const SHARED_PREFIX: &str = "
arrival.users = 1
window.requests = 3
prefix.tokens = 800
lengths = { input = 3200, output = 4 }
";

fn shared_prefix_on(entries: Vec<toml::Table>) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("w.toml", SHARED_PREFIX);
    installed::write_lineup(&scratch, entries);
    scratch.ok("run w.toml --out run --lineup lineup.toml --mode alternate");
    scratch
}

fn with_args(mut entry: toml::Table, name: &str, args: &str) -> toml::Table {
    entry["name"] = name.into();
    entry["args"].as_array_mut().unwrap().extend(args.split_whitespace().map(toml::Value::from));
    entry
}

fn of_engine(rows: Vec<Value>, engine: &str) -> Value {
    rows.into_iter().find(|row| row["engine"] == engine).unwrap()
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn llama_cpp_computes_a_prefix_again_without_a_context_checkpoint_and_the_advised_flags_mend_that() {
    for (shape, advised, flags) in [
        ("sliding", "--swa-full", "--swa-full"),
        ("hybrid", "--checkpoint-every-n-tokens", "--checkpoint-every-n-tokens 256 --batch-size 256"),
    ] {
        let llama = entry("llama.cpp", shape);
        let scratch = shared_prefix_on(vec![llama.clone(), with_args(llama, "advised", flags)]);
        let [plain, mended] = ["llama.cpp", "advised"].map(|engine| of_engine(scratch.found("reuse"), engine));
        let missed = &plain["missed_tokens"];
        assert_eq!(
            json!([plain["cached_tokens"], missed["other_slot"], missed["evicted"]]),
            json!([0, 0, 0]),
            "{plain}"
        );
        assert!(int(&missed["no_checkpoint"]) >= 2 * 800, "{plain}");
        assert!(int(&mended["cached_tokens"]) >= 2 * 768, "{mended}");
        assert_names(&json!(scratch.answer("reuse").to_string()), &[advised]);
    }
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn with_prompt_caching_off_no_other_cause_is_given() {
    let scratch = shared_prefix_on(vec![with_args(entry("llama.cpp", "hybrid"), "off", "--no-cache-prompt")]);
    let missed = scratch.found("reuse")[0]["missed_tokens"].take();
    assert_eq!(json!([missed["no_checkpoint"], missed["other_slot"], missed["evicted"]]), json!([0, 0, 0]));
    assert_names(&json!(scratch.answer("reuse").to_string()), &["prefix caching off"]);
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn the_model_of_an_attached_llama_cpp_is_read_from_its_own_folder() {
    let llama = installed::entry("llama.cpp");
    let mut command = std::process::Command::new(installed::program(&llama));
    command.current_dir(installed::variable("ABREAST_TEST_SHAPES")).args(["--model", "moe.gguf", "-c", "2048"]);
    let server = installed::serve(command.args(installed::arguments(&llama)));
    let scratch = Scratch::new().with_workload();
    scratch.replay(&server.url, "");
    let facts = scratch.json("run/manifest.json")["engines"][0]["facts"].take();
    assert_eq!(json!([facts["experts"], facts["attention"], facts["precision"]]), json!(["2 of 8", "full", "f32"]));
}

#[test]
fn the_kv_size_of_a_hybrid_model_is_the_one_that_vllm_states_on_all_its_ranks() {
    for (ranks, expected) in [(1, 900_000), (2, 1_800_000)] {
        let server = Scripted::start(move |asked, peer| {
            let series = |rank| {
                let blocks = 12_000 * ranks;
                format!(
                    "vllm:cache_config_info{{block_size=\"4\",engine=\"{rank}\",kv_cache_size_tokens=\"900000\",\
                     num_gpu_blocks=\"{blocks}\"}} 1.0\n"
                )
            };
            match asked.path.as_str() {
                "/metrics" => peer.whole(200, (0..ranks).map(series).collect::<String>()),
                "/v1/models" => {
                    peer.whole(200, json!({"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 262_144}]}))
                }
                _ => Ok(()),
            }
        });
        let scratch = Scratch::new();
        scratch.ok(&format!("run --engine {} --input-len 100000 --output-len 2 --num-prompts 1 --out run", server.url));
        let held = int(&scratch.table("run/passes.parquet")[0]["kv_tokens"]);
        assert!((expected - 100 * ranks..=expected).contains(&held), "{held}");
        assert_eq!(scratch.table("run/requests.parquet")[0]["outcome"], "ok");
    }
}
