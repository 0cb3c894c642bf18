//! The public recordings in the folder that ABREAST_TEST_RECORDINGS names, and recordings on real engines.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::harness::{Scratch, installed};
use crate::record::{lines, numbers, recorder, stop};

/// vLLM's, as its engine file launches it.
const BLOCK: i64 = 32;

fn public_folder(test: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("ABREAST_TEST_RECORDINGS").map(PathBuf::from);
    if folder.is_none() {
        // The test runner would swallow `eprintln!`.
        let _ = writeln!(std::io::stderr(), "skipped {test}: ABREAST_TEST_RECORDINGS is not set");
    }
    folder
}

#[test]
fn inspect_gives_the_figures_that_a_separate_script_computed() {
    let Some(folder) = public_folder("the figures of public recordings") else { return };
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

/// Every engine served every request at its planned lengths. Gives vLLM's rows.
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
#[ignore = "needs real engines; run scripts/test"]
fn public_recordings_replay_on_both_engines_and_vllm_reuses_what_is_predicted() {
    let Some(folder) = public_folder("the replay of public recordings") else { return };
    let scratch = Scratch::alone();
    scratch.write("public.toml", public_cases(&folder));
    scratch.ok(&format!("run public.toml --lineup '{}' --out run", installed("ABREAST_TEST_LINEUP")));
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

/// Chats that are streamed and not, with usage and without, and a completion.
const CLIENT: &str = r#"
import openai
client = openai.OpenAI(base_url=URL, api_key="sk-not-for-the-file")
model = client.models.list().data[0].id
rules = " ".join(f"Rule {number}: answer briefly." for number in range(30))
for user, streams in enumerate([False, True]):
    messages = [{"role": "system", "content": rules}]
    for turn in range(3):
        messages.append({"role": "user", "content": f"{user} asks for the {turn}th time. " * 12})
        ask = dict(model=model, messages=messages, max_tokens=6 + turn, temperature=0)
        if streams:
            chunks = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": turn > 0})
            answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        else:
            answer = client.chat.completions.create(**ask).choices[0].message.content
        messages.append({"role": "assistant", "content": answer})
client.completions.create(model=model, prompt="Once upon a time " * 20, max_tokens=5, temperature=0)
"#;

#[test]
#[ignore = "needs llama.cpp and Python; run scripts/test"]
fn the_openai_client_recorded_and_replayed_gives_the_same_lengths_and_reuse() {
    let scratch = Scratch::alone();
    let engine = llama_server(&scratch);
    let recorder = recorder(&scratch, &engine.url, "");
    scratch.python(&CLIENT.replace("URL", &format!("{:?}", recorder.url)));
    assert_eq!(stop(recorder).0, Some(0));
    scratch.ok(&format!("run rec.jsonl --engine {} --set arrival.users=1 --out run", engine.url));
    let (recorded, replayed) = (lines(&scratch, "rec.jsonl"), scratch.table("run/requests.parquet"));
    assert_eq!(numbers(&recorded, "session"), [0, 0, 0, 1, 1, 1, 2]);
    assert!(recorded.iter().all(|row| row["estimated"].is_null()), "{recorded:?}");
    for column in ["input_tokens", "output_tokens"] {
        assert_eq!(numbers(&replayed, column), numbers(&recorded, column));
    }
    let (before, after) = (numbers(&recorded, "cached_tokens"), numbers(&replayed, "cached_tokens"));
    assert!(before[2] > 300 && before.iter().zip(&after).all(|(a, b)| (a - b).abs() < BLOCK), "{before:?} {after:?}");
}

/// The test lineup's llama.cpp, with one slot.
fn llama_server(scratch: &Scratch) -> crate::harness::Server {
    let lineup: toml::Table = std::fs::read_to_string(installed("ABREAST_TEST_LINEUP")).unwrap().parse().unwrap();
    let entry = &lineup["engine"][0];
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let mut command = std::process::Command::new(entry["command"][0].as_str().unwrap());
    command.args(["-m", entry["model"].as_str().unwrap(), "--host", "127.0.0.1", "--port", &port, "-np", "1"]);
    command.args(["-c", "2048"]).args(entry["args"].as_array().unwrap().iter().filter_map(toml::Value::as_str));
    let child = command.stderr(std::fs::File::create(scratch.path("llama.log")).unwrap()).spawn().unwrap();
    let server = crate::harness::Server { child, url: format!("http://127.0.0.1:{port}") };
    let is_ready = |_| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        scratch.read("llama.log").contains("listening on")
    };
    assert!((0..600).any(is_ready), "{}", scratch.read("llama.log"));
    server
}
