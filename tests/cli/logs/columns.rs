//! Named columns and their paths, the times of tokens, and what is said of a file that leaves something open.

use serde_json::json;

use super::{assumption, at, inspected, latency, read_as};
use crate::harness::{Scratch, assert_names};
use crate::recordings::{jsonl, totals};

#[test]
fn a_path_reaches_any_depth_into_lists_and_into_json_in_a_string() {
    let scratch = Scratch::new();
    let row = |time: u32| {
        let calls = [10, 20].map(|size| json!({"use": {"gen.in": size, "out": [1, 2, size / 2]}}));
        json!({"a": {"b": {"c": {"d": {"at_s": time}}}}, "calls": calls, "packed": json!({"n": [7, 8]}).to_string()})
    };
    scratch.write("log.jsonl", jsonl([0, 5].map(row)));
    for (input, output, expected) in [
        ("calls[0].use.gen.in", "calls.1.use.out.0", json!([2, 5.0, 20, 2, 0])),
        ("calls[].use.gen.in", "calls[*].use.out[-1]", json!([4, 5.0, 60, 30, 0])),
        ("calls.use.gen.in", "calls.use.out[]", json!([12, 5.0, 180, 42, 0])),
        ("packed.n[0]", "packed.n[1]", json!([2, 5.0, 14, 16, 0])),
    ] {
        let named = format!(r#"--set 'recording.columns={{time="a.b.c.d.at_s",input="{input}",output="{output}"}}'"#);
        assert_eq!(totals(&scratch, &format!("log.jsonl {named}")), expected, "{input}");
    }
    scratch.write("log.csv", "at_s,usage\n0,\"{\"\"in\"\": 5, \"\"out\"\": 2}\"\n");
    let named = "--set recording.columns.input=usage.in --set recording.columns.output=usage.out";
    assert_eq!(totals(&scratch, &format!("log.csv {named}")), json!([1, null, 5, 2, 0]));
}

#[test]
fn the_advice_for_a_nested_log_works() {
    let scratch = Scratch::new();
    let batch =
        json!([{"prompt": "Hi", "prompt_size": 30, "completion_size": 4}, {"prompt_size": 50, "completion_size": 6}]);
    scratch.write("log.jsonl", jsonl([0.0, 2.0].map(|time| json!({"started": at(time), "batch": batch}))));
    let refusal = scratch.run("inspect log.jsonl").exits(2).stderr;
    let advice = refusal.split("name them: ").nth(1).unwrap().lines().next().unwrap();
    assert_eq!(totals(&scratch, &format!("log.jsonl {advice}")), json!([4, 2.0, 160, 20, 0]));
}

#[test]
fn a_named_column_is_used_in_any_format_or_refused() {
    let scratch = Scratch::new();
    let row = |time: f64| json!({"began": at(time), "who": "ann", "wrote": 40, "messages": [{"role": "user", "content": format!("At {time:04}?")}]});
    scratch.write("log.jsonl", jsonl([1.0, 5.0, 13.0].map(row)));
    assert_eq!(totals(&scratch, "log.jsonl"), json!([3, null, 6, 768, 0]));
    assert_names(&assumption(&scratch, "log.jsonl", "no answer length"), &["3 requests", "256"]);
    let named = r#"log.jsonl --set 'recording.columns={time="began",session="who",output="wrote"}'"#;
    assert_eq!(totals(&scratch, named), json!([3, 12.0, 6, 120, 0]));
    assert_eq!(read_as(&scratch, named), json!(["openai", 1]));
    assert!(!inspected(&scratch, named)["assumed"].to_string().contains("256"));
    scratch.run("inspect log.jsonl --set recording.columns.time=begun").exits(2).says("did you mean `began`?");
    scratch.run("inspect log.jsonl --set recording.columns.hash_ids=wrote").exits(2).says("`wrote`");
}

#[test]
fn a_data_set_of_prompts_gives_its_answers_lengths() {
    let scratch = Scratch::new();
    scratch.write(
        "p.jsonl",
        jsonl([40, 900].map(|tokens| json!({"prompt": format!("Say {tokens}."), "output_tokens_count": tokens}))),
    );
    assert_eq!(totals(&scratch, "p.jsonl")[3], 940);
    assert_names(&assumption(&scratch, "p.jsonl", "estimated"), &["2 requests", "prompt's length"]);
}

#[test]
fn tools_beside_a_column_of_messages_are_counted() {
    let scratch = Scratch::new();
    let tool = json!({"type": "function", "function": {"name": "count", "description": "word".repeat(500)}});
    let row = json!({"timestamp": 0, "messages": [{"role": "user", "content": "How many?"}], "tools": [tool], "output_length": 9});
    scratch.write("t.jsonl", jsonl([row]));
    assert!((503..540).contains(&totals(&scratch, "t.jsonl")[2].as_i64().unwrap()));
}

#[test]
fn the_times_of_tokens_are_read_on_the_clock_of_the_arrivals_or_as_durations() {
    let scratch = Scratch::new();
    let header = "arrival_s,input_tokens,output_tokens,first_token_s,last_token_s\n";
    scratch
        .write("timed.csv", format!("{header}10,100,11,10.25,10.75\n12,100,21,12.75,14.75\n13,5,5,,\n14,5,5,13,15\n"));
    assert_eq!(totals(&scratch, "timed.csv"), json!([4, 4.0, 210, 42, 0]));
    assert_eq!(inspected(&scratch, "timed.csv")["recording"]["format"], "timed");
    assert_eq!(latency(&scratch, "timed.csv"), json!([500.0, 75.0, 1750.0]));
    assert_names(&assumption(&scratch, "timed.csv", "out of order"), &["1 request", "line 5"]);
    scratch.ok("inspect timed.csv").says("TTFT 500 ms").says("TPOT 75");

    let row = |time: f64| json!({"at": at(time), "in": 9, "out": 11, "first_ms": 250, "done": at(time + 0.75)});
    scratch.write("log.jsonl", jsonl([0.0, 5.0].map(row)));
    let named = r#"log.jsonl --set 'recording.columns={time="at",input="in",output="out",first_token="first_ms",last_token="done"}'"#;
    assert_eq!(latency(&scratch, named), json!([250.0, 50.0, 750.0]));
    assumption(&scratch, named, "count from the request's arrival");
}

#[test]
fn a_row_with_too_many_hashes_is_named_and_kept() {
    let scratch = Scratch::new();
    let row = |ids: u32| json!({"timestamp": 0, "input_length": 1300, "output_length": 5, "hash_ids": Vec::from_iter(0..ids)});
    for rows in [2, 200] {
        scratch.write("m.jsonl", jsonl((1..=rows).map(|line| row(if line == 2 { 8 } else { 3 }))));
        assert_eq!(totals(&scratch, "m.jsonl"), json!([rows, 0.0, rows * 1300, rows * 5, (rows - 1) * 1300]));
        assert_names(&assumption(&scratch, "m.jsonl", "hashes"), &["line 2", "8 hashes where 3 fit"]);
    }
}

#[test]
fn a_git_lfs_pointer_is_told_from_its_file() {
    let scratch = Scratch::new();
    scratch.write(
        "t.jsonl",
        format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 9\n", "0f".repeat(32)),
    );
    scratch.run("inspect t.jsonl").exits(2).says("Git LFS pointer").says("git lfs pull");
}
