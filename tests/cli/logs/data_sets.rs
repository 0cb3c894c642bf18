//! The files of other load tools, and data sets of conversations.

use serde_json::{Value, json};

use super::{assumption, at, inspected, latency, read_as};
use crate::harness::{Scratch, assert_names};
use crate::record::numbers;
use crate::recordings::{jsonl, replayed, totals};

fn turn(input: u32, output: u32, ids: &[u32]) -> Value {
    json!({"session_id": "s", "delay": 1, "input_length": input, "output_length": output, "hash_ids": ids})
}

#[test]
fn a_session_of_new_turns_gets_its_history_and_one_of_whole_prompts_does_not() {
    let scratch = Scratch::new();
    scratch
        .write("deltas.jsonl", jsonl([turn(2048, 100, &[0, 1, 2, 3]), turn(500, 60, &[50]), turn(700, 40, &[51, 52])]));
    assert_eq!(totals(&scratch, "deltas.jsonl"), json!([3, 0.0, 2048 + 2648 + 3408, 200, 4696]));
    assert_names(&assumption(&scratch, "deltas.jsonl", "only its new turn"), &["2 requests", "recording.turns=whole"]);
    assert_eq!(totals(&scratch, "deltas.jsonl --set recording.turns=whole")[2], 3248);
    let rows = replayed(&scratch, "deltas.jsonl", "--ttft 0s --tpot 0s --block-tokens 1");
    assert_eq!(numbers(&rows, "input_tokens"), [2048, 2648, 3408]);
    assert_eq!(numbers(&rows, "cached_tokens"), [0, 2048, 2648]);

    // The last is compacted.
    scratch.write("whole.jsonl", jsonl([turn(1024, 9, &[0, 1]), turn(1100, 9, &[0, 1, 2]), turn(600, 9, &[7, 8])]));
    assert_eq!(totals(&scratch, "whole.jsonl"), json!([3, 0.0, 2724, 27, 1024]));
    assert_names(&assumption(&scratch, "whole.jsonl", "whole prompt"), &["2 requests", "recording.turns=delta"]);
    for (inputs, sum) in [([300, 150, 200], 300 + 460 + 670), ([300, 450, 700], 1450)] {
        scratch.write("lengths.jsonl", jsonl(inputs.map(|input| turn(input, 10, &[]))));
        assert_eq!(totals(&scratch, "lengths.jsonl")[2], sum);
    }
}

#[test]
fn lists_of_messages_are_new_turns_only_where_they_say_so() {
    let scratch = Scratch::new();
    for (mode, input) in [("delta", 10 + 10 + 7 + 5), ("history", 15)] {
        let row = |text: String| json!({"session_id": "s", "message_mode": mode, "messages": [{"role": "user", "content": text}], "output_length": 7});
        scratch.write("m.jsonl", jsonl([row("abcd".repeat(10)), row("wxyz".repeat(5))]));
        assert_eq!(totals(&scratch, "m.jsonl")[2], input);
    }
}

#[test]
fn what_is_written_for_aiperf_has_whole_prompts_and_one_length_for_each_id() {
    let scratch = Scratch::new();
    let log = |time: f64, input: u32, cached: u32| {
        json!({"request_id": time, "session_id": "s", "startTime": at(time), "prompt_tokens": input, "completion_tokens": 5,
               "response": {"usage": {"prompt_tokens_details": {"cached_tokens": cached}}}})
    };
    scratch.write("log.jsonl", jsonl([log(0.0, 700, 0), log(1.0, 600, 600), log(2.0, 1200, 600)]));
    scratch.ok("record --from log.jsonl --mooncake moon.jsonl");
    let rows: Vec<Value> = scratch.read("moon.jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let row = |time: u32, input: u32, ids: &[u32]| json!({"timestamp": time, "input_length": input, "output_length": 5, "hash_ids": ids});
    assert_eq!(rows, [row(0, 700, &[0, 1]), row(1000, 600, &[0, 2]), row(2000, 1200, &[0, 3, 4])]);
}

#[test]
fn a_sub_agent_of_weka_may_count_its_times_from_either_start() {
    let scratch = Scratch::new();
    let request = |time: u32| json!({"t": time, "in": 64, "out": 5, "hash_ids": [time]});
    for (times, words) in [([100, 240], "start of the trace"), ([0, 140], "its own start")] {
        let subagent = json!({"t": 100, "type": "subagent", "requests": times.map(request)});
        scratch
            .write("w.json", json!({"block_size": 64, "requests": [request(0), subagent, request(110)]}).to_string());
        assert_eq!(totals(&scratch, "w.json")[1], 240.0);
        assert_names(&assumption(&scratch, "w.json", words), &["2 requests"]);
    }
}

#[test]
fn aibrix_lists_the_requests_of_each_moment() {
    let scratch = Scratch::new();
    let request =
        |input: u32| json!({"Prompt Length": input, "Output Length": 25, "prompt": format!("Count to {input}.")});
    let moments = [
        json!({"timestamp": 20, "requests": [request(300), request(450)]}),
        json!({"timestamp": 1020, "requests": [request(90)]}),
    ];
    scratch.write("a.jsonl", jsonl(moments));
    assert_eq!(totals(&scratch, "a.jsonl"), json!([3, 1.0, 840, 75, 0]));
    assert_eq!(read_as(&scratch, "a.jsonl"), json!(["aibrix", null]));
    let turn = |time: u32, text: &str| json!({"timestamp": time, "requests": [{"prompt": text, "prompt_length": 4, "output_length": null, "session_id": 3}]});
    scratch.write("s.jsonl", jsonl([turn(0, "How deep is it?"), turn(500, "And how wide?")]));
    assert_eq!(totals(&scratch, "s.jsonl"), json!([2, 0.5, 4 + 4 + 256 + 4, 512, 4]));
}

#[test]
fn the_results_of_vllm_bench_give_arrivals_and_token_times() {
    let scratch = Scratch::new();
    let mut result = json!({"total_input_tokens": 300, "request_throughput": 1.0});
    scratch.write("r.json", result.to_string());
    scratch.run("inspect r.json").exits(2).says("--save-detailed");
    result["input_lens"] = json!([100, 200, 50]);
    result["output_lens"] = json!([3, 2, 0]);
    result["ttfts"] = json!([0.1, 0.3, 0.0]);
    result["itls"] = json!([[0.01, 0.03], [0.04], []]);
    scratch.write("r.json", result.to_string());
    assert_eq!(totals(&scratch, "r.json"), json!([3, null, 350, 5, 0]));
    result["start_times"] = json!([5000.5, 5000.0, 5002.0]);
    scratch.write("r.json", result.to_string());
    assert_eq!(totals(&scratch, "r.json"), json!([3, 2.0, 350, 5, 0]));
    assert_eq!(latency(&scratch, "r.json"), json!([200.0, 30.0, 240.0]));
}

#[test]
fn wildchat_and_mt_bench_give_a_request_for_each_turn() {
    let scratch = Scratch::new();
    let said = |role: &str, tokens: usize, time: Option<f64>| json!({"role": role, "content": role[..4].repeat(tokens), "timestamp": time.map(at)});
    let short = json!([said("user", 5, None), said("assistant", 9, None)]);
    let long = json!([
        said("user", 10, None),
        said("assistant", 20, Some(70.0)),
        said("user", 5, None),
        said("assistant", 3, Some(90.0))
    ]);
    scratch.write(
        "w.jsonl",
        jsonl([
            json!({"timestamp": at(0.0), "conversation": short}),
            json!({"timestamp": at(90.0), "conversation": long}),
        ]),
    );
    assert_eq!(totals(&scratch, "w.jsonl"), json!([3, 90.0, 50, 32, 10]));
    assert_eq!(read_as(&scratch, "w.jsonl"), json!(["wildchat", 2]));
    assert_names(&assumption(&scratch, "w.jsonl", "time of its answer"), &["2 requests"]);

    scratch.write("dates.jsonl", jsonl([json!({"timestamp": "01/02/2026 09:00", "conversation": short})]));
    scratch.run("inspect dates.jsonl").exits(2).says("recording.day_first");

    scratch.write("other.jsonl", jsonl([0.0, 60.0].map(|time| json!({"when": at(time), "log": {"chat": short}}))));
    let named = "other.jsonl --set recording.columns.text=log.chat --set recording.columns.time=when";
    assert_eq!(totals(&scratch, named), json!([2, 60.0, 10, 18, 5]));

    scratch.write("judged.jsonl", jsonl([json!({"question_id": 1, "conversation_a": short, "conversation_b": long})]));
    assert_eq!(totals(&scratch, "judged.jsonl"), json!([3, null, 50, 32, 10]));
    scratch.write("questions.jsonl", jsonl([json!({"question_id": 1, "turns": ["Name a knot.", "Tie it, then."]})]));
    assert_eq!(totals(&scratch, "questions.jsonl"), json!([2, null, 3 + 3 + 256 + 4, 512, 3]));
    assert_eq!(inspected(&scratch, "questions.jsonl")["recording"]["format"], "mtbench");
    assert_names(&assumption(&scratch, "questions.jsonl", "no answer length"), &["2 requests", "256"]);
}
