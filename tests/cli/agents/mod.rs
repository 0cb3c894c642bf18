//! Agents' traffic: its sessions, its cache breaks, and the gain of mending them.

mod logs;
mod options;
mod real;
mod sessions;
mod text;

use serde_json::{Value, json};

use crate::harness::{Scratch, Server, assert_names, float, int};
use crate::record::{chat, lines, numbers, recorder, stop, words};

const FAST: &str = "--ttft 0s --tpot 0s";

/// Six turns behind a system prompt of 642 words, of which the 32nd is what `time` gives for the turn. The mock puts two
/// tokens before it.
fn six_turns(recorder: &Server, time: impl Fn(usize) -> String) {
    let mut history: Vec<(&str, String)> = Vec::new();
    for turn in 0..6 {
        let system = format!("{}\nNow: {}\n{}", words("intro", 30), time(turn), words("rule", 610));
        history.push(("user", words(&format!("ask{turn}-"), 40)));
        let messages = history.iter().map(|(role, text)| (*role, text.as_str()));
        let answer = chat(recorder, &[("system", system.as_str())].into_iter().chain(messages).collect::<Vec<_>>(), 20);
        history.push(("assistant", answer));
    }
}

fn record_timestamps(scratch: &Scratch, mock: &Server, flags: &str) -> String {
    let recorder = recorder(scratch, &mock.url, flags);
    six_turns(&recorder, |turn| format!("10:0{turn}\u{1b}[2J<b>"));
    stop(recorder).1
}

/// Each of the first five prompts, less the 33 tokens before the time. The first has 690, and a turn adds 66.
const LOST_TOKENS: i64 = 5 * (690 - 33) + 10 * 66;

#[test]
fn a_timestamp_in_the_system_prompt_is_named_with_its_place_and_its_cost() {
    let scratch = Scratch::new();
    let mock = scratch.mock(&format!("{FAST} --prefill-per-token 100us"));
    let said = record_timestamps(&scratch, &mock, "").split_whitespace().collect::<Vec<_>>().join(" ");
    assert_names(&json!(said), &["1 session", "system prompt changes at token 33 (line 2)", "3,945 tokens"]);
    let rows = lines(&scratch, "rec.jsonl");
    assert_eq!(numbers(&rows, "parent"), [-1, 0, 1, 2, 3, 4]);
    assert!(!["10:0", "Now", "intro", "words"].iter().any(|word| scratch.read("rec.jsonl").contains(word)));

    let inspected = scratch.ok("inspect rec.jsonl --json").json();
    let [found] = &inspected["cache_breaks"].as_array().unwrap()[..] else { panic!("{inspected}") };
    let figures = json!([inspected["sessions"], found["section"], found["requests"], found["lost_tokens"]]);
    assert_eq!(figures, json!([1, "system", 5, LOST_TOKENS]));
    assert_eq!(inspected["engine_misses"]["requests"], 0);
    // A busy machine can only lengthen the mock's prefill, or make the recorder see two turns at once.
    let timed = rows.iter().map(|row| &row["cache_break"]).filter(|found| !found["lost_ms"].is_null());
    assert!(timed.clone().count() > 0);
    assert!(timed.into_iter().all(|found| float(&found["lost_ms"]) >= 0.099 * float(&found["lost_tokens"])));
    let halved = scratch.ok("inspect rec.jsonl --json --set recording.length_scale=0.5").json();
    assert!((int(&halved["cache_breaks"][0]["lost_tokens"]) - LOST_TOKENS / 2).abs() <= 5);
}

#[test]
fn a_clean_conversation_has_no_break_and_nothing_to_mend() {
    let scratch = Scratch::new();
    let mock = scratch.mock(FAST);
    let recorder = recorder(&scratch, &mock.url, "");
    six_turns(&recorder, |_| "noon".into());
    stop(recorder);
    let inspected = scratch.ok("inspect rec.jsonl --json").json();
    assert_eq!(json!([inspected["sessions"], inspected["cache_breaks"]]), json!([1, []]));
    assert_eq!(inspected["engine_misses"], json!({"reported_requests": 5, "requests": 0, "tokens": 0}));
    scratch.run("inspect rec.jsonl --set recording.breaks=compare").exits(2).says("no cache break");
}

#[test]
fn an_engine_that_forgets_is_blamed_and_not_the_client() {
    let scratch = Scratch::new();
    let mock = scratch.mock(&format!("{FAST} --no-prefix-cache"));
    let recorder = recorder(&scratch, &mock.url, "");
    six_turns(&recorder, |_| "noon".into());
    stop(recorder);
    let inspected = scratch.ok("inspect rec.jsonl --json").json();
    assert_eq!(inspected["cache_breaks"], json!([]));
    assert_eq!(inspected["engine_misses"], json!({"reported_requests": 5, "requests": 5, "tokens": 5 * 690 + 10 * 66}));
}

#[test]
fn without_a_tokenizer_the_break_is_estimated() {
    let scratch = Scratch::new();
    let mock = scratch.mock(&format!("{FAST} --hide tokenizer"));
    record_timestamps(&scratch, &mock, "");
    let found = scratch.ok("inspect rec.jsonl --json").json()["cache_breaks"][0].take();
    assert_eq!(
        json!([found["section"], found["requests"], found["kinds"][0]["is_estimated"]]),
        json!(["system", 5, true])
    );
    assert!((int(&found["lost_tokens"]) - LOST_TOKENS).abs() < 5 * 16, "{found}");
}

#[test]
fn kept_text_shows_the_words_as_inert_text_and_a_run_keeps_them_only_on_request() {
    let scratch = Scratch::new();
    let mock = scratch.mock(FAST);
    let said = record_timestamps(&scratch, &mock, "--keep-text");
    let shown = scratch.ok("inspect rec.jsonl").says("“Now: 10:00").says("“Now: 10:01").stdout;
    assert!(said.contains("10:01") && !said.contains('\u{1b}') && !shown.contains('\u{1b}'));
    let run = format!("run rec.jsonl --engine {} --set recording.max_idle=1ms", mock.url);
    scratch.ok(&format!("{run} --out plain"));
    assert!(
        ["manifest.json", "summary.json"].iter().all(|file| !scratch.read(&format!("plain/{file}")).contains("Now:"))
    );
    scratch.ok(&format!("{run} --out kept --set keep_text=true"));
    let page = scratch.read("kept/report.html");
    assert!(page.contains("[2J&lt;b&gt;") && !page.contains("[2J<b>"));
}

#[test]
fn a_replay_with_and_without_the_breaks_shows_the_gain() {
    for flags in ["", "--keep-text"] {
        let scratch = Scratch::new();
        let mock = scratch.mock(&format!("{FAST} --slots 1"));
        record_timestamps(&scratch, &mock, flags);
        let compare = "--set recording.breaks=compare --set recording.max_idle=1ms";
        scratch.ok(&format!("run rec.jsonl --engine {} {compare} --out run", mock.url)).says("system prompt changes");
        let mut rows = scratch.table("run/requests.parquet");
        rows.sort_by_key(|row| int(&row["sent_ns"]));
        let (broken, mended) = rows.split_at(6);
        // With text, each turn's time is moved to its newest message, and stays in the history.
        let added = |turn: usize| int(&mended[turn]["input_tokens"]) - int(&broken[turn]["input_tokens"]);
        assert!((0..6).all(|turn| added(turn) == if flags.is_empty() { 0 } else { turn as i64 }));
        assert!(rows.windows(2).all(|pair| int(&pair[0]["last_token_ns"]) <= int(&pair[1]["sent_ns"])));
        for turn in 1..6 {
            assert!(int(&broken[turn]["cached_tokens"]) <= 48);
            assert!(int(&mended[turn]["cached_tokens"]) > int(&mended[turn - 1]["input_tokens"]) - 16, "{flags}");
        }
        let gain = &scratch.found("cache_breaks")[0]["mended"][0];
        let computed =
            |rows: &[Value]| rows.iter().map(|row| int(&row["input_tokens"]) - int(&row["cached_tokens"])).sum::<i64>();
        assert_eq!(gain["computed_tokens"], json!([computed(broken), computed(mended)]));
        assert!(scratch.found("diagnoses").iter().all(|found| found["code"] != "slots_busy"));
    }
}

#[test]
fn a_warm_engine_gives_a_break_no_time() {
    let scratch = Scratch::new();
    let mock = scratch.mock(FAST);
    record_timestamps(&scratch, &mock, "");
    std::fs::remove_file(scratch.path("rec.jsonl")).unwrap();
    record_timestamps(&scratch, &mock, "");
    let found = scratch.ok("inspect rec.jsonl --json").json()["cache_breaks"][0]["kinds"][0].take();
    assert_eq!(json!([found["lost_tokens"], found["lost_ms"]]), json!([LOST_TOKENS, null]));
}

#[test]
fn text_before_a_changing_last_line_counts_as_shared_and_is_sent_whole() {
    let scratch = Scratch::new();
    let mock = scratch.mock(FAST);
    let recorder = recorder(&scratch, &mock.url, "--keep-text");
    // The length of text is estimated at four bytes a token.
    let rules: String = (0..60).map(|line| format!("r{line:02} {}end\n", "tea ".repeat(8))).collect();
    let question = "why ".repeat(50);
    let answer = chat(&recorder, &[("system", &format!("{rules}Day 1")), ("user", &question)], 5);
    let history = [("user", question.as_str()), ("assistant", &answer), ("user", "more")];
    chat(&recorder, &[&[("system", &*format!("{rules}Day 2"))], &history[..]].concat(), 5);
    stop(recorder);
    scratch.ok(&format!("run rec.jsonl --engine {} --set keep_text=true --out run", mock.url));
    let replayed = &scratch.table("run/requests.parquet")[1];
    assert!(replayed["prompt"].as_str().unwrap().contains(&rules.replace('\n', "\\n")));
    assert!((int(&replayed["ideal_cached_tokens"]) - int(&replayed["cached_tokens"])).abs() < 50, "{replayed}");
}

#[test]
fn the_report_names_the_remedy_for_an_engine_that_evicts() {
    let scratch = Scratch::new();
    let line = |(agent, turn): (u64, u64)| {
        let blocks: Vec<u64> = (0..40 + turn).map(|block| agent * 100 + block).collect();
        let row = json!({"timestamp": 0, "input_length": blocks.len() * 16, "output_length": 1, "hash_ids": blocks});
        format!("{row}\n")
    };
    let turns = (0..2).flat_map(|turn| (0..4).map(move |agent| (agent, turn)));
    scratch.write("agents.jsonl", turns.map(line).collect::<String>());
    let mock = scratch.mock(&format!("{FAST} --kv-tokens 1024"));
    scratch.ok(&format!("run agents.jsonl --engine {} --concurrency 1 --out run", mock.url));
    assert_names(&scratch.answer("reuse")["sentences"], &["evicted", "larger cache"]);
}

#[test]
fn a_queue_behind_broken_prompts_gets_no_advice_to_add_slots() {
    let scratch = Scratch::new();
    let fast = scratch.mock(FAST);
    let recorder = recorder(&scratch, &fast.url, "");
    for agent in 0..3 {
        six_turns(&recorder, |turn| format!("1{agent}:0{turn}"));
    }
    stop(recorder);
    let slow = scratch.mock("--ttft 0s --tpot 3ms --slots 1");
    scratch.ok(&format!("run rec.jsonl --engine {} --concurrency 3 --out run", slow.url));
    let diagnoses = scratch.found("diagnoses");
    let busy = diagnoses.iter().find(|found| found["code"] == "slots_busy").unwrap();
    assert_names(&busy["advice"], &["cache breaks"]);
}

#[test]
fn a_recording_of_an_earlier_release_opens_and_a_damaged_break_is_named() {
    let scratch = Scratch::new();
    let line = |id: u64| {
        json!({"time_ms": id * 10, "duration_ms": 5, "id": id, "session": 0, "parent": id.checked_sub(1), "delay_ms": 5,
            "outcome": "ok", "input_tokens": 32, "output_tokens": 2, "cached_tokens": 0, "block_tokens": 16, "hash_ids": [1, 2]})
    };
    let mut damaged = line(2);
    damaged["previous"] = 1.into();
    damaged["cache_break"] = json!({"kind": 7});
    scratch.write("old.jsonl", format!("{}\n{}\n{damaged}\n", line(0), line(1)));
    let inspected = scratch.ok("inspect old.jsonl --json").json();
    assert_eq!(json!([inspected["requests"], inspected["sessions"], inspected["cache_breaks"]]), json!([2, 1, []]));
    assert_eq!(crate::recordings::skipped_lines(&inspected), [3]);
}
