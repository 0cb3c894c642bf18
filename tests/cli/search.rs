//! Searches for capacity, and the loads that a recording gives them.

use serde_json::json;

use crate::harness::{Scratch, float, int};

#[test]
fn a_load_that_cannot_be_planned_fails_the_run_and_keeps_the_levels_before_it() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    // At 4 req/s the window ends after two rows. At 8 req/s it reaches the third, which is too long once it is scaled.
    scratch.write("rows.csv", "in,out\n10,2\n10,2\n9000000,2\n");
    let arrival = "arrival = { process = 'constant', rate = 4 }\nwindow.duration = '450ms'";
    let recording = "recording = { path = 'rows.csv', length_scale = 2, columns = { input = 'in', output = 'out' } }";
    scratch.write("w.toml", format!("{arrival}\n{recording}\nslo = {{ ttft = '1h', search = true }}"));
    scratch.replay(&mock.url, "").exits(2).says("8 req/s").says("10,000,000");
    assert_eq!(scratch.json("run/manifest.json")["status"], "partial");
    assert_eq!(scratch.requests("mock").len(), 2);
}

#[test]
fn a_rate_that_leaves_the_window_empty_is_named_as_the_end_of_the_search() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 5ms --tpot 1ms");
    let load = "lengths = { input = 16, output = 2 }\narrival.rate = 4\nwindow.duration = '100ms'";
    scratch.write("w.toml", format!("{load}\nslo = {{ ttft = '1ms', search = true }}"));
    scratch.replay(&mock.url, "").exits(1);
    scratch.assert_warning("uncontrolled", &["search", "window"]);
}

/// Twelve rows 100 ms apart, of which the first six are a quarter as long as the others.
fn with_recording() -> Scratch {
    let scratch = Scratch::new();
    let row = |row: u32| {
        let input = if row < 6 { 16 } else { 64 };
        format!("{}\n", json!({"timestamp": row * 100, "input_length": input, "output_length": 2}))
    };
    scratch.write("rows.jsonl", (0..12).map(row).collect::<String>());
    scratch
}

#[test]
fn each_speed_of_a_recording_sends_every_row_at_its_own_pace_and_prints_in_order() {
    let scratch = with_recording();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    let shown = scratch.ok(&format!("run rows.jsonl --set recording.speed=4,2 --out run --engine {}", mock.url));
    let requests = scratch.requests("mock");
    let spans = [&requests[..12], &requests[12..]].map(|level| int(&level[11]["due_ns"]) - int(&level[0]["due_ns"]));
    assert_eq!(spans, [275_000_000, 550_000_000]);
    assert_eq!(scratch.found("scaling")[0]["levels"], json!([1, 0]));
    assert_eq!(scratch.warning("unrepresentative_sample"), None);
    assert!(shown.stdout.lines().any(|line| line.split_whitespace().eq(["2×", "speed", "4×", "speed"])));
}

#[test]
fn a_search_varies_a_recordings_speed_and_sends_all_of_it_each_time() {
    let scratch = with_recording();
    // One slot serves a row in 100 ms, so the last waits over 950 ms at 8× speed.
    let mock = scratch.mock("--ttft 99ms --tpot 1ms --slots 1");
    let slo = "--set slo.ttft=900ms --set slo.search=true --set recording.speed=8";
    scratch.ok(&format!("run rows.jsonl {slo} --out run --engine {}", mock.url));
    let (capacity, results) = (&scratch.found("capacity")[0], scratch.found("results"));
    let (passing, failing) = (float(&capacity["passing_load"]), float(&capacity["failing_load"]));
    assert!(passing < failing && failing <= 1.1 * passing && passing < 4.0, "{capacity}");
    assert!(results.len() > 2 && results.iter().all(|result| result["requests"]["completed"] == 12));
}

#[test]
fn a_level_that_sends_only_unusual_first_rows_gets_a_warning() {
    let scratch = with_recording();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    scratch.ok(&format!("run rows.jsonl --set recording.speed=4,20 --duration 140ms --out run --engine {}", mock.url));
    let warning = scratch.assert_warning("unrepresentative_sample", &["first 6", "12", "16 tokens", "40"]);
    assert_eq!(warning["levels"], json!([0]));
}
