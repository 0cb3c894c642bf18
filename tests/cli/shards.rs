//! Shards together send exactly the unsharded plan, and `report` makes one run of them.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::harness::{Output, Scratch, int};

const CASES: &str = r#"
keep_text = true
lengths = { input = { dist = "uniform", min = 40, max = 80 }, output = { dist = "uniform", min = 2, max = 6 } }
prefix = { tokens = 32, groups = 2 }
window.drain = "2s"

[[case]]
name = "open"
arrival.rate = 30
window.requests = 30

[[case]]
name = "conversations"
endpoint = "chat"
conversation.turns = 2
arrival.rate = 10
window.requests = 12
"#;

/// Long enough for a preflight on a loaded machine.
fn soon() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 8
}

/// What was sent, and for first turns when within its window.
fn sent(scratch: &Scratch, run: &str) -> Vec<Value> {
    let (mut rows, passes) =
        (scratch.table(&format!("{run}/requests.parquet")), scratch.table(&format!("{run}/passes.parquet")));
    rows.sort_by_key(|row| [int(&row["level"]), int(&row["index"])]);
    let plan = |row: &Value| {
        let start = int(&passes[int(&row["level"]) as usize]["window_start_ns"]);
        let due = (row["turn"] != 1 && row["users"].is_null()).then(|| int(&row["due_ns"]) - start);
        json!([row["request_id"], row["user"], row["prompt"], row["output_tokens"], row["outcome"], due])
    };
    rows.iter().map(plan).collect()
}

fn sum(scratch: &Scratch, run: &str, table: &str, name: &str) -> i64 {
    scratch.table(&format!("{run}/{table}.parquet")).iter().map(|row| int(&row[name])).sum()
}

fn shards_send_the_whole_plan(scratch: &Scratch, url: &str) {
    let line = format!("run w.toml --engine {url} --start {}", soon());
    let shards = [0, 1, 2].map(|index| scratch.start(&format!("{line} --shard {index}/3 --out s{index}")));
    for (index, shard) in shards.into_iter().enumerate() {
        shard.wait().exits(0);
        scratch.assert_warning_in(&format!("s{index}"), "shards", &[&format!("{index} of 3")]);
    }
    scratch.ok("report s2 s0 s1 --out run").says("3 of 3");
    let merged = &scratch.json("run/manifest.json")["merged"];
    assert_eq!(json!([merged["shards"], merged["missing"], merged["clock_uncertainty_ns"]]), json!([3, [], 0]));
    scratch.ok(&format!("run w.toml --engine {url} --salt {} --out whole", scratch.json("run/manifest.json")["salt"]));
    assert_eq!(sent(scratch, "run"), sent(scratch, "whole"));
    assert!(["s0", "s1", "s2"].iter().all(|shard| !sent(scratch, shard).is_empty()));
    for (table, name) in [("tokens", "tokens"), ("requests", "ideal_cached_tokens")] {
        assert_eq!(sum(scratch, "run", table, name), sum(scratch, "whole", table, name), "{name}");
    }
}

#[test]
fn in_an_open_loop_over_several_levels() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    scratch.write("w.toml", CASES);
    shards_send_the_whole_plan(&scratch, &mock.url);
    scratch.ok("report s0 s2 --out gapped");
    assert_eq!(scratch.json("gapped/manifest.json")["merged"]["missing"], json!([1]));
    scratch.assert_warning_in("gapped", "shards", &["missing"]);
    assert_eq!(scratch.json("gapped/manifest.json")["status"], "partial");
    scratch.run("report s0 s0 --out twice").exits(2).says("s0").says("twice");
    scratch.run("report s0 whole --out mixed").exits(2).says("whole");
}

#[test]
fn in_a_closed_loop() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    scratch.write(
        "w.toml",
        "keep_text = true\nlengths = { input = 20, output = 3 }\narrival.users = 5\nwindow.requests = 17\n",
    );
    shards_send_the_whole_plan(&scratch, &mock.url);
}

#[test]
fn a_pod_takes_its_part_and_its_folder_from_its_index() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("");
    let mut pod = scratch.command(&format!("run w.toml --engine {} --shard 2 --out job", mock.url));
    Output::of(pod.env("JOB_COMPLETION_INDEX", "1").env("ABREAST_START", soon().to_string())).exits(0);
    assert_eq!(scratch.json("job/shard-1/manifest.json")["shard"], json!({"index": 1, "count": 2}));
}

#[test]
fn what_shards_cannot_agree_on_is_refused_before_any_load() {
    let scratch = Scratch::new().with_workload().with_mocks(&[("a", "")]);
    let mock = scratch.mock("");
    let (engine, start) = (format!("--engine {}", mock.url), format!("--start {}", soon()));
    for (flags, message) in [
        (engine.clone(), "--start"),
        (format!("{engine} --start 2020-01-01T00:00:00Z"), "passed"),
        (format!("{engine} --start noon"), "1970"),
        (format!("{engine} {start} --set window.repeats=2"), "2 users"),
        (format!("--lineup mocks.toml {start}"), "launch"),
    ] {
        scratch.run(&format!("run w.toml --shard 0/2 --out run {flags}")).exits(2).says(message);
        assert!(!scratch.path("run").exists());
    }
}
