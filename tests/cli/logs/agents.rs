//! The session logs of Claude Code and Codex.

use serde_json::{Value, json};

use super::{assumption, at, inspected, read_as};
use crate::harness::{Scratch, assert_names};
use crate::record::numbers;
use crate::recordings::{jsonl, replayed, seconds_between, skipped_lines, totals};

/// Writes the lines of a Claude Code session, each the child of the one before it.
#[derive(Clone)]
struct Claude {
    session: &'static str,
    agent: Option<&'static str>,
    lines: Vec<Value>,
}

impl Claude {
    fn new(session: &'static str, agent: Option<&'static str>) -> Claude {
        Claude { session, agent, lines: Vec::new() }
    }

    fn line(mut self, time: f64, mut line: Value) -> Claude {
        line["parentUuid"] = self.lines.last().map_or(Value::Null, |last| last["uuid"].clone());
        line["uuid"] = format!("{}-{:?}-{}", self.session, self.agent, self.lines.len()).into();
        line["sessionId"] = self.session.into();
        line["isSidechain"] = self.agent.is_some().into();
        line["agentId"] = self.agent.into();
        line["timestamp"] = at(time).into();
        self.lines.push(line);
        self
    }

    fn user(self, time: f64) -> Claude {
        self.line(time, json!({"type": "user", "message": {"role": "user", "content": "Go on."}}))
    }

    /// `usage` is the uncached, written, read and output tokens.
    fn block(self, time: f64, id: &str, usage: [u32; 4]) -> Claude {
        let usage = json!({"input_tokens": usage[0], "cache_creation_input_tokens": usage[1],
                           "cache_read_input_tokens": usage[2], "output_tokens": usage[3]});
        let content = json!([{"type": "text", "text": "Done."}]);
        let message = json!({"id": id, "model": "m", "role": "assistant", "content": content, "usage": usage});
        self.line(time, json!({"type": "assistant", "message": message}))
    }

    fn text(&self) -> String {
        jsonl([json!({"type": "summary", "summary": "Tides"})].into_iter().chain(self.lines.clone()))
    }
}

/// Two calls. The first takes three lines, and a tool's result comes between them.
fn two_calls() -> Claude {
    let first = Claude::new("s1", None).user(0.0).block(0.1, "a", [10, 990, 0, 1]).block(0.15, "a", [10, 990, 0, 1]);
    first.user(0.16).block(0.2, "a", [10, 990, 0, 40]).user(0.7).block(0.8, "b", [5, 205, 990, 20])
}

#[test]
fn a_call_of_claude_code_counts_once_with_its_cached_tokens() {
    let scratch = Scratch::new();
    let notice = json!({"type": "assistant", "message": {"id": "x", "model": "<synthetic>", "content": "No reply."}});
    scratch.write("s1.jsonl", two_calls().line(0.9, notice).text());
    assert_eq!(totals(&scratch, "s1.jsonl"), json!([2, 0.7, 2200, 60, 1000]));
    assert_eq!(read_as(&scratch, "s1.jsonl"), json!(["claude_code", 1]));
    assert_eq!(inspected(&scratch, "s1.jsonl")["skipped_rows"], 0);
    let sentence = assumption(&scratch, "s1.jsonl", "cache reads");
    scratch.ok("inspect s1.jsonl").shows(&sentence);

    let mock = scratch.mock("--ttft 400ms --tpot 0s --block-tokens 1");
    scratch.ok(&format!("run s1.jsonl --engine {} --out run", mock.url)).shows(&sentence);
    assert!(
        scratch.json("run/manifest.json")["levels"][0]["recording"]["assumed"].as_array().unwrap().contains(&sentence)
    );
    let rows = scratch.table("run/requests.parquet");
    assert_eq!((numbers(&rows, "input_tokens"), numbers(&rows, "cached_tokens")), (vec![1000, 1200], vec![0, 1000]));
    assert_eq!(seconds_between(&rows[0]["end_ns"], &rows[1]["due_ns"]), 0.5);
    scratch.run("inspect s1.jsonl --set recording.columns.time=timestamp").exits(2).says("`timestamp`");
}

#[test]
fn a_prompt_extends_the_one_before_unless_the_log_shows_that_it_changed() {
    let scratch = Scratch::new();
    let start = Claude::new("s", None).user(0.0).block(1.0, "a", [0, 1000, 0, 9]);
    let compacted = start.clone().line(2.0, json!({"type": "system", "subtype": "compact_boundary"}));
    for (before, time, usage, shared) in [
        (&start, 5.0, [0, 800, 400, 9], 400),
        // After five minutes, the provider has dropped the prefix.
        (&start, 400.0, [0, 1200, 0, 9], 1000),
        (&start, 400.0, [0, 600, 300, 9], 300),
        (&compacted, 400.0, [0, 1000, 200, 9], 200),
    ] {
        scratch.write("s.jsonl", before.clone().user(time).block(time + 1.0, "b", usage).text());
        assert_eq!(totals(&scratch, "s.jsonl")[4], shared, "{usage:?}");
        let assumed = inspected(&scratch, "s.jsonl")["assumed"].to_string();
        assert_eq!(assumed.contains("line 5, with 400 of 1,000 tokens"), time < 300.0, "{assumed}");
        assert_eq!(assumed.contains("changed its prompt"), time < 300.0, "{assumed}");
    }
}

#[test]
fn an_output_count_from_the_start_of_the_stream_is_replaced_by_an_estimate() {
    let scratch = Scratch::new();
    let mut log = Claude::new("s", None).user(0.0).block(1.0, "a", [50, 0, 0, 1]);
    log.lines[1]["message"]["content"][0]["text"] = "word".repeat(300).into();
    scratch.write("s.jsonl", log.text());
    assert_eq!(totals(&scratch, "s.jsonl")[3], 300);
    assert_names(&assumption(&scratch, "s.jsonl", "answer's length"), &["1 request", "estimated"]);
}

#[test]
fn sub_agents_are_read_with_their_session_wherever_they_are_logged() {
    let main =
        Claude::new("s1", None).user(0.0).block(0.05, "a", [0, 300, 0, 5]).user(0.3).block(0.4, "b", [0, 50, 300, 5]);
    let agent = Claude::new("s1", Some("x")).user(0.06).block(0.1, "c", [0, 100, 0, 5]).user(0.1).block(
        0.2,
        "d",
        [0, 20, 100, 5],
    );
    let mut inline = agent.clone();
    inline.lines.iter_mut().for_each(|line| line["agentId"] = Value::Null);
    for (agent_file, main_text) in [
        (Some("s1/subagents/agent-x.jsonl"), main.text()),
        (Some("agent-x.jsonl"), main.text()),
        (None, main.text() + &inline.text()),
    ] {
        let scratch = Scratch::new();
        std::fs::create_dir_all(scratch.path("s1/subagents")).unwrap();
        scratch.write("s1.jsonl", main_text);
        scratch.write("agent-y.jsonl", Claude::new("s2", Some("y")).user(0.0).block(1.0, "z", [7, 0, 0, 7]).text());
        agent_file.inspect(|name| scratch.write(name, agent.text()));
        assert_eq!(totals(&scratch, "s1.jsonl"), json!([4, 0.3, 870, 20, 400]), "{agent_file:?}");
        if agent_file.is_none() {
            let rows = replayed(&scratch, "s1.jsonl", "--ttft 150ms --tpot 0s");
            let pauses = rows.windows(2).map(|pair| seconds_between(&pair[0]["end_ns"], &pair[1]["due_ns"]));
            assert_eq!(pauses.collect::<Vec<_>>(), [0.01, 0.0, 0.1]);
        }
    }
}

#[test]
fn a_folder_of_sessions_counts_resumed_lines_once_and_names_a_log_of_another_kind() {
    let scratch = Scratch::new();
    std::fs::create_dir_all(scratch.path("projects/harbour")).unwrap();
    scratch.write("projects/harbour/s1.jsonl", two_calls().text());
    let resumed = two_calls().user(30.0).block(31.0, "c", [5, 100, 1195, 10]);
    scratch.write("projects/harbour/s2.jsonl", resumed.text());
    // Another session finds the system prompt in the cache.
    scratch.write("projects/s3.jsonl", Claude::new("s3", None).user(60.0).block(61.0, "d", [5, 95, 800, 10]).text());
    scratch.write("projects/settings.json", "{\"theme\": \"dark\"}");
    scratch.write("projects/cut.jsonl", "{\"type\": \"us");
    scratch.write("projects/empty.jsonl", "");
    scratch.write("projects/z.jsonl", jsonl(rollout("t", json!({}), 0.0)));
    assert_eq!(totals(&scratch, "projects"), json!([4, 60.0, 4400, 80, 1000 + 1200 + 800]));
    assert_eq!(skipped_lines(&inspected(&scratch, "projects")), [1, 1]);
    scratch.ok("inspect projects").says("z.jsonl").says("Codex").says("cut.jsonl");
}

fn event(time: f64, kind: &str, payload: Value) -> Value {
    json!({"timestamp": at(time), "type": kind, "payload": payload})
}

/// `usage` is the input, cached and output tokens, and `total` the input tokens of all calls so far.
fn token_count(time: f64, usage: [u32; 3], total: u32) -> Value {
    let last = json!({"input_tokens": usage[0], "cached_input_tokens": usage[1], "output_tokens": usage[2]});
    let info = json!({"total_token_usage": {"input_tokens": total}, "last_token_usage": last});
    event(time, "event_msg", json!({"type": "token_count", "info": info}))
}

/// Two calls. The first one's usage comes after its tool's result, and is repeated.
fn rollout(id: &str, mut meta: Value, start: f64) -> Vec<Value> {
    meta["id"] = id.into();
    let item = |time: f64, payload| event(start + time, "response_item", payload);
    vec![
        event(start, "session_meta", meta),
        item(1.0, json!({"type": "message", "role": "user"})),
        event(start + 1.1, "event_msg", json!({"type": "token_count", "info": null})),
        item(2.0, json!({"type": "reasoning"})),
        item(3.0, json!({"type": "function_call"})),
        item(5.0, json!({"type": "function_call_output"})),
        token_count(start + 5.1, [900, 0, 70], 900),
        token_count(start + 5.2, [900, 0, 70], 900),
        item(6.0, json!({"type": "message", "role": "assistant"})),
        token_count(start + 6.1, [1100, 256, 30], 2000),
    ]
}

#[test]
fn a_call_of_codex_starts_at_its_last_input_and_copied_history_is_not_counted() {
    let scratch = Scratch::new();
    std::fs::create_dir_all(scratch.path("sessions/03")).unwrap();
    let parent = rollout("p", json!({"source": "cli"}), 0.0);
    scratch.write("sessions/03/rollout-1.jsonl", jsonl(parent.clone()));
    assert_eq!(totals(&scratch, "sessions/03/rollout-1.jsonl"), json!([2, 4.0, 2000, 100, 900]));
    assert_eq!(super::latency(&scratch, "sessions"), json!([null, null, 1500.0]));

    let meta = json!({"id": "c", "source": {"subagent": {"thread_spawn": {"parent_thread_id": "p"}}}});
    let copied = parent.into_iter().map(|mut line| {
        line["timestamp"] = at(10.01).into();
        line
    });
    let own = [
        event(11.0, "response_item", json!({"type": "message", "role": "user"})),
        event(12.0, "response_item", json!({"type": "message", "role": "assistant"})),
        token_count(12.0, [1300, 1024, 10], 3300),
    ];
    scratch.write(
        "sessions/03/rollout-2.jsonl",
        jsonl([event(10.0, "session_meta", meta)].into_iter().chain(copied).chain(own)),
    );
    assert_eq!(totals(&scratch, "sessions/03/rollout-2.jsonl"), json!([1, 0.0, 1300, 10, 0]));
    assert_eq!(totals(&scratch, "sessions"), json!([3, 10.0, 3300, 110, 900 + 1024]));
    assert_eq!(read_as(&scratch, "sessions"), json!(["codex", 1]));
}

#[test]
fn a_rewound_session_shares_only_the_prompt_that_it_goes_back_to() {
    let scratch = Scratch::new();
    let first = Claude::new("s", None).user(0.0).block(2.0, "m1", [3, 1000, 0, 50]);
    let second = first.user(5.0).block(7.0, "m2", [3, 5000, 1000, 50]);
    let mut session = second.user(900.0).block(903.0, "m3", [3, 7000, 0, 50]);
    session.lines[4]["parentUuid"] = session.lines[1]["uuid"].clone();
    scratch.write("s.jsonl", session.text());
    assert_eq!(totals(&scratch, "s.jsonl")[4], 2 * 1003);
}
