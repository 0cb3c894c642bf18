//! The public recordings in the folder that ABREAST_TEST_RECORDINGS names: inspected, and replayed on real engines.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::harness::Scratch;
use crate::installed;
use crate::record::numbers;

/// vLLM's, as its engine file launches it.
const BLOCK: i64 = 32;

fn public_folder() -> PathBuf {
    installed::variable("ABREAST_TEST_RECORDINGS").into()
}

#[test]
#[ignore = "needs the public recordings; set ABREAST_TEST_RECORDINGS and run scripts/test"]
fn inspect_gives_the_figures_that_a_separate_script_computed() {
    let folder = public_folder();
    let scratch = Scratch::new();
    let expected: Value = serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let rounded = |value: &Value, scale: f64| value.as_f64().map(|value| (value * scale).round());
    let mut skipped = 0;
    for (name, expected) in expected.as_object().unwrap() {
        let inspect =
            |flags: &str| scratch.ok(&format!("inspect '{}' --json {flags}", folder.join(name).display())).json();
        let found = inspect("");
        assert_eq!(found["requests"], expected["requests"], "{name}");
        assert_eq!(rounded(&found["duration_s"], 1e6), rounded(&expected["duration_s"], 1e6), "{name}");
        for side in ["input_tokens", "output_tokens"] {
            for (figure, value) in expected[side].as_object().unwrap() {
                assert_eq!(rounded(&found[side][figure], 1e4), rounded(value, 1e4), "{name}: {side}.{figure}");
            }
        }
        assert_eq!(found["recording"]["block_tokens"], expected["block_tokens"], "{name}");
        assert_eq!(found["ideal_cached_tokens"], expected["ideal_cached_tokens"].as_u64().unwrap_or(0), "{name}");
        for (size, hits) in expected["lru_cached_tokens"].as_object().into_iter().flatten() {
            assert_eq!(&inspect(&format!("--cache-tokens {size}"))["lru_cached_tokens"], hits, "{name} at {size}");
        }
        skipped += found["skipped_rows"].as_u64().unwrap();
    }
    assert_eq!(skipped, 1);
    for file in std::fs::read_dir(&folder).unwrap().flatten() {
        let name = file.file_name().into_string().unwrap();
        if name.contains('_') && expected.get(&name).is_none() {
            let found = scratch.ok(&format!("inspect '{}' --json", file.path().display())).json();
            assert!(found["recording"]["format"].is_string() && found["requests"] != 0, "{name}");
        }
    }
}

/// Every engine served every request at its planned lengths. Returns vLLM's rows.
#[track_caller]
fn served_as_planned(rows: &[Value], level: i64) -> Vec<Value> {
    let of = |engine: &str| -> Vec<Value> {
        let mut rows: Vec<Value> =
            rows.iter().filter(|row| row["level"] == level && row["engine"] == engine).cloned().collect();
        rows.sort_by_key(|row| row["index"].as_i64());
        assert!(rows.len() > 3 && rows.iter().all(|row| row["outcome"] == "ok"), "{engine}: {rows:?}");
        assert_eq!(numbers(&rows, "input_tokens"), numbers(&rows, "planned_input_tokens"), "{engine}");
        assert_eq!(numbers(&rows, "output_tokens"), numbers(&rows, "planned_output_tokens"), "{engine}");
        rows
    };
    let (llama, vllm) = (of("llama.cpp"), of("vllm"));
    assert_eq!(numbers(&llama, "input_tokens"), numbers(&vllm, "input_tokens"));
    vllm
}

fn public_cases(folder: &Path) -> String {
    let case =
        |(file, keys): (&str, &str)| format!("[[case]]\nrecording = {{ path = {:?}, {keys} }}\n", folder.join(file));
    let cases = [
        ("weka_trace_0002.json", "fit = true, output_scale = 0.1, max_idle = '100ms'"),
        ("bailian_traceA_24rows.jsonl", "length_scale = 0.5, output_scale = 0.05, max_idle = '100ms'"),
        ("azure2023_conv.csv", "until = '10s', speed = 5, length_scale = 0.1"),
        ("mooncake_conversation.jsonl", "until = '1s', length_scale = 0.02"),
    ];
    cases.map(case).concat()
}

#[test]
#[ignore = "needs the public recordings and both engines; set ABREAST_TEST_RECORDINGS and run scripts/test"]
fn public_recordings_replay_on_both_engines_and_vllm_reuses_what_is_predicted() {
    let folder = public_folder();
    let scratch = Scratch::new();
    scratch.write("public.toml", public_cases(&folder));
    installed::write_lineup_of_both(&scratch);
    scratch.ok("run public.toml --lineup lineup.toml --out run");
    let rows = scratch.table("run/requests.parquet");
    for level in 0..4 {
        let vllm = served_as_planned(&rows, level);
        // vLLM reuses whole blocks, and always computes a prompt's last token.
        let reusable = numbers(&vllm, "ideal_cached_tokens").into_iter().zip(numbers(&vllm, "input_tokens"));
        let predicted: Vec<i64> = reusable.map(|(ideal, input)| ideal.min(input - 1) / BLOCK * BLOCK).collect();
        if level < 2 {
            assert!(predicted.iter().sum::<i64>() > 1000);
            assert_eq!(numbers(&vllm, "cached_tokens"), predicted, "level {level}");
        }
    }
}
