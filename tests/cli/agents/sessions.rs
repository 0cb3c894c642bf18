//! Which turn a request continues, where that shows only in the answers that `record` saw.

use serde_json::{Value, json};

use crate::harness::{Scratch, Server, column};
use crate::record::{Upstream, lines, numbers, recorder, stop, words};

/// A recorder in front of an upstream that answers as it is told, and counts a token for every four bytes.
struct Traffic {
    scratch: Scratch,
    upstream: Upstream,
    recorder: Server,
}

impl Traffic {
    fn new() -> Traffic {
        let (scratch, upstream) = (Scratch::new(), Upstream::new());
        let recorder = recorder(&scratch, &upstream.address(), "");
        Traffic { scratch, upstream, recorder }
    }

    fn turn(&self, messages: &[&Value], answer: &Value) {
        let request = json!({"messages": messages}).to_string();
        let usage = json!({"prompt_tokens": request.len() / 4, "completion_tokens": 9});
        let reply = json!({"choices": [{"message": answer, "finish_reason": "stop"}], "usage": usage});
        self.upstream.exchange(&self.recorder, "/v1/chat/completions", &request, "200 OK", &reply.to_string());
    }

    fn rows(self) -> Vec<Value> {
        drop(self.upstream);
        stop(self.recorder);
        lines(&self.scratch, "rec.jsonl")
    }
}

fn message(role: &str, stem: &str) -> Value {
    json!({"role": role, "content": words(stem, 40)})
}

fn kinds(rows: &[Value]) -> Value {
    rows.iter().map(|row| row["cache_break"]["kind"].clone()).collect()
}

#[test]
fn a_subagent_joins_the_session_and_the_next_turn_waits_for_it() {
    let traffic = Traffic::new();
    let [system, helper_system] = ["rule", "helper"].map(|stem| message("system", stem));
    let [task, more] = ["task", "more"].map(|stem| message("user", stem));
    let [looking, found, done] = ["looking", "found", "done"].map(|stem| message("assistant", stem));
    let brief = format!("{}\n\"{}\"", words("brief", 15), words("detail", 15));
    let arguments = json!({"description": "search", "prompt": brief}).to_string();
    let function = json!({"name": "Task", "arguments": arguments});
    let call = json!({"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]});
    let brief = json!({"role": "user", "content": format!("Context: none. {brief}")});
    let result = json!({"role": "tool", "tool_call_id": "a", "content": found["content"]});
    traffic.turn(&[&system, &task], &call);
    traffic.turn(&[&helper_system, &brief], &looking);
    traffic.turn(&[&helper_system, &message("user", "stranger")], &done);
    traffic.turn(&[&helper_system, &brief, &looking, &more], &found);
    traffic.turn(&[&system, &task, &call, &result], &done);
    let rows = traffic.rows();
    assert_eq!(numbers(&rows, "session"), [0, 0, 1, 0, 0]);
    assert_eq!(numbers(&rows, "parent"), [-1, 0, -1, 1, 3]);
    assert_eq!(numbers(&rows, "previous"), [-1, -1, -1, 1, 0]);
    assert_eq!(kinds(&rows), json!([null, null, null, null, null]));
}

#[test]
fn a_summary_that_the_model_wrote_continues_the_session() {
    let traffic = Traffic::new();
    let system = message("system", "rule");
    let [task, shorten, next] = ["task", "shorten", "next"].map(|stem| message("user", stem));
    let [first, summary, last] = ["first", "gist", "last"].map(|stem| message("assistant", stem));
    let recap = json!({"role": "user", "content": format!("Bisher: {}", summary["content"].as_str().unwrap())});
    traffic.turn(&[&system, &task], &first);
    traffic.turn(&[&system, &task, &first, &shorten], &summary);
    traffic.turn(&[&system, &recap], &last);
    traffic.turn(&[&system, &recap, &last, &next], &first);
    let rows = traffic.rows();
    assert_eq!(numbers(&rows, "parent"), [-1, 0, 1, 2]);
    assert_eq!(kinds(&rows), json!([null, null, "history_compacted", null]));
}

#[test]
fn two_users_who_ask_the_same_are_told_apart_by_their_answers_and_a_retry_breaks_nothing() {
    let traffic = Traffic::new();
    let [question, more] = ["same", "more"].map(|stem| message("user", stem));
    let [one, two, three] = ["one", "two", "three"].map(|stem| message("assistant", stem));
    traffic.turn(&[&question], &one);
    traffic.turn(&[&question], &two);
    traffic.turn(&[&question, &one, &more], &three);
    traffic.turn(&[&question, &one, &more], &three);
    traffic.turn(&[&question, &two, &more], &three);
    let rows = traffic.rows();
    assert_eq!(numbers(&rows, "session"), [0, 1, 0, 0, 1]);
    assert_eq!(numbers(&rows, "parent"), [-1, -1, 0, 2, 1]);
    assert_eq!(kinds(&rows), json!([null, null, null, null, null]));
}

#[test]
fn a_response_id_stands_for_its_history() {
    let traffic = Traffic::new();
    let ask = |previous: Option<&str>, id: &str, input_tokens: u32| {
        let request = json!({"instructions": words("rule", 100), "input": "go on", "previous_response_id": previous});
        let output = json!([{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": words(id, 50)}]}]);
        let usage = json!({"input_tokens": input_tokens, "output_tokens": 50});
        let reply = json!({"id": id, "status": "completed", "output": output, "usage": usage});
        traffic.upstream.exchange(
            &traffic.recorder,
            "/v1/responses",
            &request.to_string(),
            "200 OK",
            &reply.to_string(),
        );
    };
    ask(None, "first", 160);
    ask(Some("unknown"), "stranger", 900);
    ask(Some("first"), "second", 224);
    ask(Some("second"), "third", 288);
    let rows = traffic.rows();
    assert_eq!(numbers(&rows, "parent"), [-1, -1, 0, 2]);
    assert_eq!(column(&rows, "input_tokens"), json!([160, 900, 224, 288]));
    let blocks = |row: usize| rows[row]["hash_ids"].as_array().unwrap();
    assert!(blocks(2).starts_with(blocks(0)) && blocks(3).starts_with(blocks(2)));
    assert_eq!(kinds(&rows), json!([null, null, null, null]));
}

#[test]
fn a_side_call_with_its_own_system_prompt_breaks_nothing() {
    let traffic = Traffic::new();
    let system = message("system", "rule");
    let side = json!({"role": "system", "content": "Suggest a title."});
    let [task, more, now] = ["task", "more", "now"].map(|stem| message("user", stem));
    let [first, second, title] = ["first", "second", "title"].map(|stem| message("assistant", stem));
    traffic.turn(&[&system, &task], &first);
    traffic.turn(&[&side, &task, &first, &now], &title);
    traffic.turn(&[&system, &task, &first, &more], &second);
    traffic.turn(&[&side, &task, &first, &more, &second, &now], &title);
    let rows = traffic.rows();
    assert_eq!(numbers(&rows, "session"), [0, 0, 0, 0]);
    assert_eq!(numbers(&rows, "previous"), [-1, -1, 0, -1]);
    assert_eq!(kinds(&rows), json!([null, null, null, null]));
}

#[test]
fn another_user_who_asks_for_a_summary_is_no_compaction() {
    let traffic = Traffic::new();
    let system = message("system", "rule");
    let [task, more] = ["task", "more"].map(|stem| message("user", stem));
    let [first, second] = ["first", "second"].map(|stem| message("assistant", stem));
    let asking = format!("Please write a summary of the conversation below. {}", words("chat", 40));
    traffic.turn(&[&system, &task], &first);
    traffic.turn(&[&system, &task, &first, &more], &second);
    traffic.turn(&[&system, &json!({"role": "user", "content": asking})], &first);
    let rows = traffic.rows();
    assert_eq!(numbers(&rows, "session"), [0, 0, 1]);
    assert_eq!(kinds(&rows), json!([null, null, null]));
}
