//! Real llama.cpp and real vLLM. vLLM is slow to start, so each test starts it once at most.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Scratch, column, eventually, int, is_alive, signal};
use crate::installed;
use crate::record::{lines, numbers, recorder, stop};

const CASES: &str = r#"
keep_text = true
window.requests = 8
lengths.input = { dist = "uniform", min = 120, max = 300 }
lengths.output = { dist = "uniform", min = 4, max = 24 }

[[case]]
name = "token ids"
arrival.rate = 10

[[case]]
name = "chat"
endpoint = "chat"
arrival.users = 3

[[case]]
name = "conversations"
endpoint = "chat"
conversation = { turns = 2, system = 64, followup = 40 }
arrival.users = 2

[[case]]
name = "shared prefix"
prefix.tokens = 96
arrival.users = 1

[[case]]
name = "shared prefix in chat"
endpoint = "chat"
prefix.tokens = 96
arrival.users = 1
"#;

const RUN: &str = "run w.toml --out run --lineup lineup.toml";

#[test]
#[ignore = "needs llama.cpp and vLLM; run scripts/test"]
fn both_engines_get_the_same_requests_with_exact_token_counts() {
    let scratch = Scratch::new();
    scratch.write("w.toml", CASES);
    installed::write_lineup_of_both(&scratch);
    scratch.ok(RUN);
    let (llama, vllm, tokens) =
        (scratch.requests("llama.cpp"), scratch.requests("vllm"), scratch.table("run/tokens.parquet"));
    for name in ["level", "index", "user", "prompt", "input_tokens", "output_tokens"] {
        assert_eq!(column(&llama, name), column(&vllm, name), "{name}");
    }
    assert_eq!((llama.len(), column(&llama[..8], "due_ns")), (40, column(&vllm[..8], "due_ns")));
    for row in llama.iter().chain(&vllm) {
        let counted = [&row["outcome"], &row["output_tokens_source"], &row["input_tokens"], &row["output_tokens"]];
        assert_eq!(json!(counted), json!(["ok", "server", row["planned_input_tokens"], row["planned_output_tokens"]]));
        let events: Vec<&Value> = tokens.iter().filter(|event| event["request_id"] == row["request_id"]).collect();
        assert_eq!(events.iter().map(|event| int(&event["tokens"])).sum::<i64>(), int(&row["output_tokens"]));
        assert!(events.iter().all(|event| event["assumed"] == false));
        let times = ["due_ns", "sent_ns", "first_token_ns", "last_token_ns", "end_ns"].map(|name| int(&row[name]));
        assert!(times.is_sorted(), "{row}");
    }
    // llama.cpp reuses to the token, so chance may add a word or two. vLLM reuses whole blocks of 32.
    for shared in [25..32, 33..40] {
        assert!(llama[shared.clone()].iter().all(|row| (96..99).contains(&int(&row["cached_tokens"]))));
        assert_eq!(column(&vllm[shared], "cached_tokens"), json!(vec![96; 7]));
    }
    assert_eq!(column(&vllm[..8], "cached_tokens"), json!(vec![0; 8]));
    let (summary, written) =
        (scratch.json("run/summary.json"), llama[..8].iter().map(|row| int(&row["output_tokens"])));
    let counters =
        [&summary["results"][0]["gauges"]["finished_output_tokens"], &summary["results"][1]["gauges"]["output_tokens"]];
    assert_eq!(counters.map(|counter| counter["increase"].as_f64()), [Some(written.sum::<i64>() as f64); 2]);
    let manifest = scratch.json("run/manifest.json");
    assert_eq!(manifest["engines"][0]["capacity"]["kv_tokens"], manifest["engines"][1]["capacity"]["kv_tokens"]);
}

#[test]
#[ignore = "needs llama.cpp and vLLM; run scripts/test"]
fn a_killed_engine_is_restarted_and_a_killed_abreast_leaves_its_run_and_no_process() {
    let scratch = Scratch::new();
    let cases = "[[case]]\nname = 'a'\nwindow.duration = '8s'\n[[case]]\nname = 'b'\nwindow.duration = '1h'";
    scratch.write("w.toml", format!("lengths = {{ input = 64, output = 200 }}\narrival.users = 2\n{cases}"));
    installed::write_lineup_of_both(&scratch);
    let run = scratch.start(RUN);
    scratch.await_journal("run", "e0.l0.r0.1\"", 1);
    let is_llama = |(_, command): &(u32, String)| command.split(' ').next().unwrap().ends_with("llama-server");
    signal(run.descendants().into_iter().find(is_llama).unwrap().0, Signal::KILL);
    ["e0.l1.r0.2\"", "e1.l1.r0.2\""].iter().for_each(|id| scratch.await_journal("run", id, 1));
    let processes = run.descendants();
    assert!(processes.len() >= 5, "two supervisors, llama.cpp and vLLM's several: {processes:?}");
    assert_watch_shows_both_busy(&scratch, &processes);
    run.end_with(Signal::KILL);
    eventually("the end of every process", || !processes.iter().any(|(pid, _)| is_alive(*pid)));

    scratch.ok("report run");
    assert_eq!(scratch.assert_warning("engine_died", &["signal 9"])["engine"], "llama.cpp");
    let count = |engine: &str, level: i64, outcome: &str| {
        scratch.requests(engine).iter().filter(|row| row["level"] == level && row["outcome"] == outcome).count()
    };
    assert!(count("llama.cpp", 0, "truncated") > 0 && count("llama.cpp", 0, "connect_error") > 0);
    assert!(count("llama.cpp", 1, "ok") > 0 && count("vllm", 0, "ok") > 0 && count("vllm", 1, "ok") > 0);
    let unharmed = |row: &Value| ["ok", "cancelled", "not_sent"].contains(&row["outcome"].as_str().unwrap());
    assert!(scratch.requests("vllm").iter().all(unharmed));
}

/// Both have two users, and have answered some.
fn assert_watch_shows_both_busy(scratch: &Scratch, processes: &[(u32, String)]) {
    let url = |program: &str| {
        let (_, command) = processes.iter().find(|(_, command)| command.contains(program)).unwrap();
        format!("127.0.0.1:{}", command.split(' ').skip_while(|word| *word != "--port").nth(1).unwrap())
    };
    eventually("a reading of both at work", || {
        let readings =
            scratch.ok(&format!("watch {} {} --json --count 2", url("llama-server"), url("vllm serve"))).stdout;
        let reading: Value = serde_json::from_str(readings.lines().last().unwrap()).unwrap();
        let (llama, vllm) = (&reading["engines"][0], &reading["engines"][1]);
        let moving = [
            &llama["rates"]["steps_per_s"],
            &llama["lifetime"]["output_tokens"],
            &vllm["rates"]["output_tokens_per_s"],
            &vllm["now"]["kv_usage"],
        ];
        json!([llama["now"]["running"], llama["now"]["slots"], vllm["now"]["running"]]) == json!([2.0, 2, 2.0])
            && moving.iter().all(|figure| figure.as_f64() > Some(0.0))
    });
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
    let scratch = Scratch::new();
    let llama = installed::entry("llama.cpp");
    let mut command = Command::new(installed::program(&llama));
    command.args(["-m", installed::model(&llama), "--host", "127.0.0.1", "-np", "1", "-c", "2048"]);
    let engine = installed::serve(command.args(installed::arguments(&llama)));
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
    assert!(before[2] > 300 && before.iter().zip(&after).all(|(a, b)| (a - b).abs() < 32), "{before:?} {after:?}");
}
