//! Sessions and cache breaks in a log of request bodies.

use serde_json::{Value, json};

use crate::harness::{Scratch, int};
use crate::record::words;

fn message(role: &str, stem: &str) -> Value {
    json!({"role": role, "content": words(stem, 40)})
}

fn tool(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name, "description": words(name, 20), "parameters": {"type": "object"}}})
}

/// The bodies of five turns of one agent. `change` gets each turn's number and body.
fn conversation(agent: &str, change: impl Fn(usize, &mut Value)) -> Vec<Value> {
    let mut messages = vec![message("system", "rule"), message("user", agent)];
    let turn = |turn: usize| {
        let mut body = json!({"messages": messages, "tools": [tool("read"), tool("write")], "max_tokens": 5});
        change(turn, &mut body);
        let mut answer = message("assistant", &format!("{agent}-answer{turn}-"));
        answer["reasoning_content"] = words("thought", 30).into();
        messages.extend([answer, message("user", &format!("{agent}-ask{turn}-"))]);
        body
    };
    (0..5).map(turn).collect()
}

fn write_log(scratch: &Scratch, bodies: &[Value]) {
    let line =
        |(body, second): (&Value, u64)| format!("{}\n", json!({"timestamp": 1_800_000_000 + second, "request": body}));
    scratch.write("log.jsonl", bodies.iter().zip(0..).map(line).collect::<String>());
}

/// The sessions, and the section, kind and count of each break.
fn inspect(bodies: &[Value]) -> Value {
    let scratch = Scratch::new();
    write_log(&scratch, bodies);
    let inspected = scratch.ok("inspect log.jsonl --json").json();
    let mut found = vec![inspected["sessions"].clone()];
    for section in inspected["cache_breaks"].as_array().unwrap() {
        let kinds = section["kinds"].as_array().unwrap().iter();
        found.extend(kinds.map(|total| json!([section["section"], total["kind"], total["requests"]])));
    }
    found.into()
}

fn messages(body: &mut Value) -> &mut Vec<Value> {
    body["messages"].as_array_mut().unwrap()
}

#[test]
fn each_kind_of_break_is_named_beside_a_clean_agent_and_no_session_is_split() {
    type Change = fn(usize, &mut Value);
    let cases: [(Change, Value); 11] = [
        (|_, _| {}, json!([2])),
        (
            |turn, body| body["messages"][0]["content"] = format!("Day {turn}\n{}", words("rule", 40)).into(),
            json!([2, ["system", "system_changed", 4]]),
        ),
        (
            |turn, body| body["tools"].as_array_mut().unwrap().rotate_left(usize::from(turn >= 2)),
            json!([2, ["tools", "tools_reordered", 1]]),
        ),
        (
            |turn, body| {
                if turn >= 2 {
                    body["tools"][0].sort_all_objects();
                }
            },
            json!([2, ["tools", "tools_reordered", 1]]),
        ),
        (
            |turn, body| body["tools"].as_array_mut().unwrap().extend((turn >= 3).then(|| tool("search"))),
            json!([2, ["tools", "tools_changed", 1]]),
        ),
        // Only the latest answer keeps its reasoning.
        (
            |_, body| {
                messages(body).iter_mut().rev().skip(2).for_each(|message| message["reasoning_content"] = "".into())
            },
            json!([2, ["history", "reasoning_dropped", 3]]),
        ),
        (
            |turn, body| {
                if turn >= 3 {
                    body["messages"][3]["content"] = "(cleared)".into();
                }
            },
            json!([2, ["history", "history_edited", 1]]),
        ),
        // A reminder is put before the newest message, and taken off again on the next turn.
        (
            |turn, body| {
                let last = messages(body).last_mut().unwrap();
                if turn > 0 {
                    last["content"] = format!("Be brief. {}", last["content"].as_str().unwrap()).into();
                }
            },
            json!([2, ["history", "history_edited", 3]]),
        ),
        // A window of the latest five messages.
        (
            |turn, body| drop(messages(body).drain(1..1 + 2 * turn.saturating_sub(2))),
            json!([2, ["history", "history_compacted", 2]]),
        ),
        (
            |turn, body| {
                let summary = format!("Summary of the conversation so far: {}", words("gist", 30));
                if turn >= 3 {
                    messages(body).splice(1..7, [json!({"role": "user", "content": summary})]);
                }
            },
            json!([2, ["history", "history_compacted", 1]]),
        ),
        (
            |turn, body| {
                if turn >= 3 {
                    let summary = json!({"role": "user", "content": format!("Summary: {}", words("gist", 30))});
                    messages(body).splice(2..7, [summary]);
                }
            },
            json!([2, ["history", "history_compacted", 1]]),
        ),
    ];
    for (change, expected) in cases {
        let turns = conversation("clean", |_, _| {}).into_iter().zip(conversation("broken", change));
        let bodies: Vec<Value> = turns.flat_map(|(clean, broken)| [broken, clean]).collect();
        assert_eq!(inspect(&bodies), expected);
    }
}

#[test]
fn few_shot_prompts_are_not_one_conversation() {
    let shots = [message("system", "rule"), message("user", "example"), message("assistant", "label")];
    let ask = |number| json!({"messages": [shots[0], shots[1], shots[2], message("user", &format!("case{number}-"))]});
    assert_eq!(inspect(&(0..4).map(ask).collect::<Vec<_>>()), json!([4]));
}

#[test]
fn a_change_behind_the_first_is_named_too() {
    let scratch = Scratch::new();
    let bodies = conversation("agent", |turn, body| {
        body["messages"][0]["content"] = format!("Day {turn}").into();
        body["tools"].as_array_mut().unwrap().rotate_left(turn % 2);
    });
    write_log(&scratch, &bodies);
    let found = scratch.ok("inspect log.jsonl --json").json()["cache_breaks"][0]["kinds"][0].take();
    assert_eq!(found["also"], json!({"tools_reordered": 4}));
    assert_eq!(found["words"], json!({"before": "Day 0", "after": "Day 1"}));
}

#[test]
fn logged_turns_are_replayed_one_after_another() {
    let scratch = Scratch::new();
    let mut bodies = conversation("agent", |turn, body| body["messages"][0]["content"] = format!("Day {turn}").into());
    bodies.iter_mut().for_each(|body| body["tools"] = json!([]));
    write_log(&scratch, &bodies);
    let mock = scratch.mock("--ttft 30ms --tpot 0s");
    scratch.ok(&format!("run log.jsonl --engine {} --set recording.speed=1000 --out run", mock.url));
    let rows = scratch.table("run/requests.parquet");
    assert!(rows.len() == 5 && rows.windows(2).all(|pair| int(&pair[0]["last_token_ns"]) <= int(&pair[1]["sent_ns"])));
}
