//! Recordings: every format read, shaped, inspected and replayed on the mock.

use std::io::Write;

use serde_json::{Value, json};

use crate::harness::{Scratch, assert_names, int};
use crate::record::numbers;

const FAST: &str = "--ttft 0s --tpot 0s";
const VIDUR: &str = "arrived_at,num_prefill_tokens,num_decode_tokens\n";

pub fn jsonl(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The requests, the seconds that they span, and their input, output and reusable tokens.
#[track_caller]
pub fn totals(scratch: &Scratch, arguments: &str) -> Value {
    let found = scratch.ok(&format!("inspect {arguments} --json")).json();
    let sums = ["input_tokens", "output_tokens"].map(|side| &found[side]["sum"]);
    json!([found["requests"], found["duration_s"], sums[0], sums[1], found["ideal_cached_tokens"]])
}

/// The lines that `inspect --json` lists as skipped, for any reason.
pub fn skipped_lines(inspected: &Value) -> Vec<i64> {
    let reasons = inspected["skipped"].as_object().unwrap().values();
    let mut lines: Vec<i64> = reasons.flat_map(|reason| reason["first_lines"].as_array().unwrap()).map(int).collect();
    lines.sort_unstable();
    lines
}

/// The rows of a run on a mock, in the plan's order.
#[track_caller]
pub fn replayed(scratch: &Scratch, arguments: &str, mock_flags: &str) -> Vec<Value> {
    let mock = scratch.mock(mock_flags);
    let _ = std::fs::remove_dir_all(scratch.path("run"));
    scratch.ok(&format!("run {arguments} --engine {} --out run", mock.url));
    let mut rows = scratch.table("run/requests.parquet");
    rows.sort_by_key(|row| (row["level"].as_i64(), row["repeat"].as_i64(), row["index"].as_i64()));
    rows
}

pub fn seconds_between(from: &Value, to: &Value) -> f64 {
    (to.as_f64().unwrap() - from.as_f64().unwrap()) / 1e9
}

fn mooncake() -> String {
    let row = |(time, input, ids): (u32, u32, &[u32])| json!({"timestamp": time, "input_length": input, "output_length": 20, "hash_ids": ids});
    jsonl([(0, 1100, &[0, 1, 2][..]), (300, 600, &[3, 4]), (600, 1300, &[0, 1, 5])].map(row))
}

fn bailian() -> String {
    let row = |(id, parent, time, input, ids): (i32, i32, f64, u32, &[u32])| {
        json!({"chat_id": id, "parent_chat_id": parent, "timestamp": time, "input_length": input, "output_length": 30,
               "hash_ids": ids})
    };
    // The second starts otherwise, so its block 8 is not the first one's.
    jsonl([(1, -1, 5.0, 40, &[7, 8, 9][..]), (2, -1, 5.0, 32, &[6, 8]), (3, 1, 5.25, 96, &[7, 8, 1, 2, 3, 4])].map(row))
}

fn weka() -> String {
    let subagent = json!({"t": 0.1, "type": "subagent", "requests": [
        {"t": 0.0, "in": 70, "out": 4, "hash_ids": [9]}, {"t": 0.1, "in": 140, "out": 4, "hash_ids": [9, 10]}]});
    let first = json!({"t": 0.0, "in": 130, "out": 9, "hash_ids": [1, 2]});
    let last = json!({"t": 0.5, "in": 200, "out": 9, "hash_ids": [1, 2, 4], "think_time": 0.25});
    format!("{:#}", json!({"block_size": 64, "requests": [first, subagent, last]}))
}

fn sharegpt() -> String {
    let said = |from: &str, bytes: usize| json!({"from": from, "value": format!("{from:.1}ab ").repeat(bytes / 4)});
    let chat = [said("gpt", 8), said("human", 40), said("gpt", 80), said("human", 20), said("gpt", 12)];
    json!([{"id": "a", "conversations": chat}, {"id": "empty", "conversations": []}]).to_string()
}

#[test]
fn every_format_is_detected_plain_or_gzipped() {
    let scratch = Scratch::new();
    let azure = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n\
        2024-05-10 00:00:00+00:00,100,1\r\n2024-05-09 23:59:58.5+00:00,50,2";
    let burstgpt = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n\
        5,a,1,GPT-4,472,18,490,Conversation log\n45,,1,GPT-4,100,2,102,API log\n";
    let body = json!({"messages": [{"role": "user", "content": "x".repeat(400)}], "max_tokens": 7});
    let batch = jsonl([json!({"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body})]);
    let logged = jsonl([0, 3].map(|second| {
        json!({"created": 1_700_000_000 + second, "request": body,
               "response": {"usage": {"prompt_tokens": 90, "completion_tokens": 4}}})
    }));
    for (text, read_as, expected) in [
        (mooncake(), json!(["mooncake", true, "ms", 512]), json!([3, 0.6, 3000, 60, 1024])),
        (azure.into(), json!(["azure", true, null, null]), json!([2, 1.5, 150, 3, 0])),
        (burstgpt.into(), json!(["burstgpt", true, "s", null]), json!([2, 40.0, 572, 20, 0])),
        (bailian(), json!(["bailian", true, "s", 16]), json!([3, 0.25, 168, 90, 32])),
        (weka(), json!(["weka", true, "s", 64]), json!([4, 0.5, 540, 26, 192])),
        (format!("{VIDUR}0.5,10,1\n2.5,20,2\n"), json!(["vidur", true, "s", null]), json!([2, 2.0, 30, 3, 0])),
        (sharegpt(), json!(["sharegpt", false, null, null]), json!([2, null, 45, 23, 10])),
        (
            jsonl([json!({"text_input": "12345678"})]),
            json!(["mooncake", false, null, null]),
            json!([1, null, 2, 256, 0]),
        ),
        (batch, json!(["openai", false, null, null]), json!([1, null, 100, 7, 0])),
        (logged, json!(["openai", true, null, null]), json!([2, 3.0, 180, 8, 90])),
    ] {
        scratch.write("plain", &text);
        scratch.write("zipped", gzipped(text.as_bytes()));
        let found = scratch.ok("inspect plain --json").json()["recording"].take();
        assert_eq!(json!([found["format"], found["has_times"], found["time_unit"], found["block_tokens"]]), read_as);
        assert_eq!((totals(&scratch, "plain"), totals(&scratch, "zipped")), (expected.clone(), expected), "{read_as}");
    }
}

#[test]
fn the_traces_of_a_weka_folder_share_nothing_and_a_stray_file_is_named() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("weka")).unwrap();
    scratch.write("weka/a.json", weka());
    scratch.write("weka/b.json.gz", gzipped(weka().as_bytes()));
    scratch.write("weka/notes.json", "{}");
    assert_eq!(totals(&scratch, "weka"), json!([8, 0.5, 1080, 52, 384]));
    assert_eq!(scratch.ok("inspect weka --json").json()["levels"][0]["sessions"], 2);
    scratch.ok("inspect weka").says("notes.json").says("`requests`");
}

#[test]
fn columns_can_be_named_and_the_error_suggests_how() {
    let scratch = Scratch::new();
    scratch.write("log.csv", "start,user,Prompt size,completion\n10,a,100,5\n12,a,200,6\n");
    scratch.write("log.jsonl", jsonl([10, 12].map(|at| json!({"at_ms": at * 1000, "usage": {"in": 150, "out": 3}}))));
    let named = "--set 'recording.columns.input=Prompt size' --set recording.columns.output=completion \
                 --set recording.columns.time=start";
    scratch.run("inspect log.csv").exits(2).says(named);
    scratch.run(&format!("inspect log.csv {named}")).exits(2).says("`start`").says("recording.time_unit");
    assert_eq!(totals(&scratch, &format!("log.csv {named} --set recording.time_unit=s")), json!([2, 2.0, 300, 11, 0]));
    let nested = r#"--set 'recording.columns={time="at_ms",input="usage.in",output="usage.out"}'"#;
    assert_eq!(totals(&scratch, &format!("log.jsonl {nested}")), json!([2, 2.0, 300, 6, 0]));
    let slip = "inspect log.csv --set recording.columns.output=completoin";
    scratch.run(slip).exits(2).says("did you mean `completion`?");
}

#[test]
fn a_file_as_a_spreadsheet_saves_it_reads_like_a_clean_one() {
    let scratch = Scratch::new();
    let saved = "\u{feff}Traffic of May;;\r\n;;\r\n\"Arrived At\";NUM_PREFILL_TOKENS;num_decode_tokens\r\n\
        2,5;1.200;2\r\n;;\r\n0,25; 30 ;1,0\r\n\r\n";
    scratch.write("saved.csv", saved);
    scratch.write("wide.csv", saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>());
    for file in ["saved.csv", "wide.csv"] {
        assert_eq!(totals(&scratch, file), json!([2, 2.25, 1230, 3, 0]));
    }
}

#[test]
fn a_real_ambiguity_is_an_error_that_names_it() {
    let scratch = Scratch::new();
    scratch.write("dates.csv", "TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2024 0:00,1,1\n02/02/2024 0:00,1,1\n");
    scratch.run("inspect dates.csv").exits(2).says("recording.day_first");
    assert_eq!(totals(&scratch, "dates.csv --set recording.day_first=true")[1], 86_400.0);
    assert_eq!(totals(&scratch, "dates.csv --set recording.day_first=false")[1], 31.0 * 86_400.0);
    scratch.write("guidellm.jsonl", mooncake().replace(":300,", ":0.5,"));
    scratch.run("inspect guidellm.jsonl").exits(2).says("recording.time_unit");
    assert_eq!(totals(&scratch, "guidellm.jsonl --set recording.time_unit=s")[1], 600.0);
    scratch.write("moon.jsonl", mooncake());
    assert_eq!(totals(&scratch, "moon.jsonl --set recording.block_tokens=100")[4], 200);
}

#[test]
fn rows_that_cannot_be_sent_are_counted_by_line_and_skipped() {
    let scratch = Scratch::new();
    scratch.write("holes.csv", format!("{VIDUR}0,10,1\n0,11,0\n\n0,many,1\n0,12,2\n0,-4,1\n0,13,3\n"));
    scratch.ok("inspect holes.csv").says("line 3").says("line 5").says("line 7").says("`num_prefill_tokens`");
    let found = scratch.ok("inspect holes.csv --json").json();
    assert_eq!(skipped_lines(&found), [3, 5, 7]);
    assert_eq!(json!([found["requests"], found["skipped_rows"]]), json!([4, 3]));
    for pace in ["", "--set arrival.users=1", "--set arrival.rate=100"] {
        assert_eq!(numbers(&replayed(&scratch, &format!("holes.csv {pace}"), FAST), "input_tokens"), [10, 12, 13]);
        assert_eq!(
            scratch.json("run/manifest.json")["levels"][0]["recording"]["skipped"].as_object().unwrap().len(),
            3
        );
    }
}

#[test]
fn a_large_file_in_reverse_order_is_sorted() {
    let scratch = Scratch::new();
    let text = "word ".repeat(100_000);
    let rows =
        (0..120).rev().map(|at| format!("{{\"timestamp\":{at}000,\"output_length\":1,\"text_input\":\"{text}\"}}\n"));
    scratch.write("large.jsonl", rows.collect::<String>());
    assert_eq!(totals(&scratch, "large.jsonl --set recording.until=3s --set recording.length_scale=0.001")[0], 3);
}

#[test]
fn input_past_a_limit_is_refused_by_name() {
    let scratch = Scratch::new();
    let zipped_megabytes = |filler: &[u8]| gzipped(&filler.repeat((1 << 20) / filler.len())).repeat(2000);
    let after = |start: &str, rest: Vec<u8>| [gzipped(start.as_bytes()), rest].concat();
    scratch.write("line.csv.gz", after(VIDUR, zipped_megabytes(b"1")));
    scratch.write("line.jsonl.gz", after("{\"a\":\"", zipped_megabytes(b"x")));
    scratch.write("rows.csv.gz", after(VIDUR, zipped_megabytes(b"1,1,1\n")));
    scratch.write("deep.jsonl", format!("{{\"messages\":{}1{}}}\n", "[".repeat(100_000), "]".repeat(100_000)));
    scratch.write("huge.csv", format!("{VIDUR}0,1e12,1\n"));
    for (file, limit) in [
        ("line.csv.gz", "times its size"),
        ("line.jsonl.gz", "times its size"),
        ("rows.csv.gz", "times its size"),
        ("deep.jsonl", "128"),
        ("huge.csv", "10,000,000"),
    ] {
        scratch.run(&format!("inspect {file}")).exits(2).says(file).says(limit);
    }
    scratch.write("line.jsonl", format!("{{\"a\":\"{}", "x".repeat(65 << 20)));
    scratch.run("inspect line.jsonl").exits(2).says("64 MiB");
}

#[test]
fn slices_speeds_and_idle_caps_change_the_times_and_say_so() {
    let scratch = Scratch::new();
    let rows: String = [100, 101, 102, 110, 200].iter().map(|time| format!("{time},10,2\n")).collect();
    scratch.write("t.csv", VIDUR.to_owned() + &rows);
    for (settings, requests, seconds, figures) in [
        ("speed=4", 5, 25.0, &["4×"][..]),
        ("rate=2", 5, 2.0, &["50×"]),
        ("from=1s --set recording.until=10s", 2, 1.0, &["1 s", "10 s"]),
        ("max_idle=5s", 5, 12.0, &["5 s"]),
    ] {
        let arguments = format!("t.csv --set recording.{settings}");
        assert_eq!(totals(&scratch, &arguments), json!([requests, seconds, requests * 10, requests * 2, 0]));
        let change = scratch.ok(&format!("inspect {arguments} --json")).json()["changes"][0].take();
        assert_names(&change, figures);
        scratch.ok(&format!("inspect {arguments}")).shows(&change);
    }
    let mock = scratch.mock(FAST);
    let run = scratch.ok(&format!("run t.csv --set recording.speed=200 --engine {} --out run", mock.url));
    run.says("200×").says("5 requests").says("500 ms");
    let due = numbers(&scratch.table("run/requests.parquet"), "due_ns");
    assert_eq!(due.iter().map(|time| (time - due[0]) / 1_000_000).collect::<Vec<_>>(), [0, 5, 10, 50, 500]);
    scratch.run("inspect t.csv --set recording.from=1h").exits(2).says("no request");
}

#[test]
fn sampling_keeps_sessions_whole() {
    let scratch = Scratch::new();
    let row = |row: u32| json!({"timestamp": row, "session_id": row % 400, "input_length": 9, "output_length": 1});
    scratch.write("s.jsonl", jsonl((0..2000).map(row)));
    let found = scratch.ok("inspect s.jsonl --json --set recording.sample=0.25").json();
    let level = &found["levels"][0];
    assert_eq!(json!([level["turns"]["min"], level["turns"]["max"]]), json!([5, 5]));
    // 100 are expected, with a standard deviation of 8.7.
    assert!((70..130).contains(&level["sessions"].as_i64().unwrap()), "{level}");
}

#[test]
fn scaling_and_fitting_keep_what_prompts_share() {
    let scratch = Scratch::new();
    scratch.write("m.jsonl", mooncake());
    assert_eq!(totals(&scratch, "m.jsonl --set recording.length_scale=0.25"), json!([3, 0.6, 750, 15, 256]));
    for small in ["--context-tokens 334", "--kv-tokens 334"] {
        let flags = format!("{FAST} --block-tokens 1 {small}");
        let mock = scratch.mock(&flags);
        scratch.run(&format!("run m.jsonl --engine {}", mock.url)).exits(2).says("recording.fit=true");
        let rows = replayed(&scratch, "m.jsonl --set recording.fit=true --set arrival.users=1", &flags);
        assert_eq!(numbers(&rows, "input_tokens"), [275, 150, 325]);
        assert_eq!(numbers(&rows, "ideal_cached_tokens"), [0, 0, 256]);
    }
}

#[test]
fn the_cache_curve_says_how_much_the_traffic_needs() {
    let scratch = Scratch::new();
    scratch.write("m.jsonl", mooncake());
    // The second request's two blocks are newer than the first's, of which the leading one goes last.
    for (size, hits) in [(1024, 0), (1536, 512), (2048, 1024)] {
        assert_eq!(
            scratch.ok(&format!("inspect m.jsonl --json --cache-tokens {size}")).json()["lru_cached_tokens"],
            hits
        );
    }
    scratch.ok("inspect m.jsonl").says("34.1%").says("2,048 tokens");
    assert_eq!(scratch.ok("inspect m.jsonl --json").json()["levels"][0]["arrivals"]["burstiness"], 0.0);
}

#[test]
fn a_turn_waits_for_the_one_before_it_and_for_sub_agents() {
    let scratch = Scratch::new();
    scratch.write("w.json", weka());
    let rows = replayed(&scratch, "w.json", "--ttft 200ms --tpot 0s");
    assert_eq!(numbers(&rows, "cached_tokens"), [0, 0, 64, 128]);
    let pauses = rows.windows(2).map(|pair| seconds_between(&pair[0]["end_ns"], &pair[1]["due_ns"]));
    assert_eq!(pauses.collect::<Vec<_>>(), [0.0, 0.0, 0.25]);

    let first = json!({"timestamp": 0, "session_id": "a", "input_length": 9, "output_length": 2});
    scratch.write(
        "aiperf.jsonl",
        jsonl([first, json!({"delay": 125, "session_id": "a", "text_input": "So?", "output_length": 2})]),
    );
    let rows = replayed(&scratch, "aiperf.jsonl", FAST);
    assert_eq!(seconds_between(&rows[0]["end_ns"], &rows[1]["due_ns"]), 0.125);
}

#[test]
fn live_history_reuses_the_answers_too() {
    let scratch = Scratch::new();
    scratch.write("b.jsonl", bailian());
    for (history, reused) in [("scripted", 32), ("live", 70)] {
        let arguments = format!("b.jsonl --set conversation.history={history}");
        assert_eq!(totals(&scratch, &arguments)[4], reused);
        let rows = replayed(&scratch, &arguments, &format!("{FAST} --block-tokens 1"));
        assert_eq!(numbers(&rows, "input_tokens"), [40, 32, 96]);
        assert_eq!(rows[2]["ideal_cached_tokens"], reused);
        assert!((rows[2]["cached_tokens"].as_i64().unwrap() - reused).abs() <= 1, "{}", rows[2]);
    }
}

#[test]
fn a_file_without_times_needs_an_arrival_process() {
    let scratch = Scratch::new();
    scratch.write("s.json", sharegpt());
    let mock = scratch.mock(FAST);
    scratch.run(&format!("run s.json --engine {}", mock.url)).exits(2).says("--set arrival.users=8");
    let cached = ["scripted", "live"].map(|history| {
        let arguments = format!("s.json --set arrival.rate=50 --set conversation.history={history}");
        let rows = replayed(&scratch, &arguments, &format!("{FAST} --block-tokens 1"));
        assert_eq!(numbers(&rows, "output_tokens"), [20, 3]);
        rows[1]["cached_tokens"].as_i64().unwrap() - rows[0]["input_tokens"].as_i64().unwrap()
    });
    assert!(cached[0] == 0 && cached[1] >= 19, "{cached:?}");
}

#[test]
fn an_earlier_run_is_a_recording_and_so_is_any_parquet_file() {
    let scratch = Scratch::new();
    scratch.write("m.jsonl", mooncake());
    replayed(&scratch, "m.jsonl", FAST);
    assert_eq!(totals(&scratch, "run"), json!([3, 0.6, 3000, 60, 1024]));
    let named = r#"--set 'recording.columns={time="due_ns",input="input_tokens",output="output_tokens"}'"#;
    assert_eq!(totals(&scratch, &format!("run/requests.parquet {named}")), json!([3, 0.6, 3000, 60, 0]));
}
