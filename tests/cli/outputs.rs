//! The run folder, as `report` rebuilds it and as other people's tools read it.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Scratch, int};

/// Two engines; every third request of the second fails.
fn run_with_failures(scratch: &Scratch, flags: &str) {
    let (good, bad) = (scratch.mock(""), scratch.mock("--fault engine-error:3"));
    let flags = format!("--set window.requests=6 --set scrape_interval=100ms {flags}");
    scratch.replay(&format!("good={} --engine bad={}", good.url, bad.url), &flags).exits(0);
}

#[test]
fn report_rebuilds_the_same_files_in_place_and_elsewhere() {
    let scratch = Scratch::new().with_workload();
    run_with_failures(&scratch, "");
    let derived = |run: &str| ["summary.json", "timeline.json"].map(|name| scratch.read(&format!("{run}/{name}")));
    let first = derived("run");
    ["run/summary.json", "run/timeline.json"].iter().for_each(|name| std::fs::remove_file(scratch.path(name)).unwrap());
    scratch.ok("report run").says("TTFT");
    scratch.ok("report run --out copy");
    assert!(derived("run") == first && derived("copy") == first);
}

#[test]
fn ctrl_c_leaves_a_whole_partial_run() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--fault stall:5");
    let run = scratch
        .start(&format!("run w.toml --out run --engine {} --set window.duration=1h --set arrival.users=1", mock.url));
    scratch.await_journal("run", ".l0.r0.4\"", 1);
    run.end_with(Signal::INT).exits(130).shows(&scratch.assert_warning("partial", &["interrupted"])["message"]);
    let rows = scratch.requests("mock");
    assert!(rows.len() == 5 && rows[..4].iter().all(|row| row["outcome"] == "ok"));
    assert!(rows[4]["outcome"] == "cancelled" && rows[4]["end_ns"].is_i64(), "{}", rows[4]);
    let summary = scratch.json("run/summary.json");
    assert_eq!((&summary["status"], int(&summary["results"][0]["requests"]["failed"])), (&json!("partial"), 0));
    assert_eq!(scratch.json("run/manifest.json")["status"], "partial");
    assert!(scratch.json("run/timeline.json")["traceEvents"].as_array().unwrap().len() > 40);
}

#[test]
fn self_trace_profiles_each_stage_of_abreast() {
    let scratch = Scratch::new().with_workload();
    run_with_failures(&scratch, "--self-trace");
    let profile = scratch.json("run/self-trace.json");
    for stage in ["plan", "preflight", "replay", "journal", "build tables", "write timeline"] {
        let events = |phase: &str| {
            profile.as_array().unwrap().iter().filter(|event| event["name"] == stage && event["ph"] == phase).count()
        };
        assert!(events("B") > 0 && events("E") > 0, "{stage}");
    }
}

#[test]
#[ignore = "needs pyarrow; run scripts/test"]
fn pyarrow_reads_the_tables_with_their_types() {
    let scratch = Scratch::new().with_workload();
    run_with_failures(&scratch, "");
    let printed = scratch.python(
        "import pyarrow.parquet as pq
requests, tokens, metrics, passes = (pq.read_table(f'run/{name}.parquet') for name in ['requests', 'tokens', 'metrics', 'passes'])
print(len(requests), len(passes), sum(tokens['tokens'].to_pylist()), requests['error'].null_count)
print(*(requests.schema.field(name).type for name in ['engine', 'sent_ns', 'rate', 'model_load']))
print('waiting' in metrics['name'].to_pylist(), set(tokens['request_id']) == set(requests['request_id']))",
    );
    assert_eq!(printed, "12 2 110 10\nstring int64 double bool\nTrue True\n");
}

#[test]
#[ignore = "needs Chromium and Perfetto; run scripts/test"]
fn the_timeline_and_the_profile_import_into_perfetto() {
    let scratch = Scratch::new().with_workload();
    run_with_failures(&scratch, "--self-trace");
    let slices = "select p.name engine, count(distinct t.utid) lanes, sum(s.name = 'first token') firsts, \
                  sum(s.name = 'token' or s.name = 'STALL' and extract_arg(s.arg_set_id, 'args.tokens') = 1) later, \
                  sum(s.name glob 'FAILED*') failed from slice s \
                  join thread_track k on s.track_id = k.id join thread t using (utid) join process p using (upid) \
                  where t.name glob 'client lane*' group by 1 order by 1";
    let counters = "select distinct name from counter_track";
    let found = scratch.perfetto("run/timeline.json", &[slices, counters]);
    let expected = [
        json!({"engine": "bad (simulated) · group", "lanes": 2, "firsts": 6, "later": 44, "failed": 2}),
        json!({"engine": "good (simulated) · group", "lanes": 2, "firsts": 6, "later": 54, "failed": 0}),
    ];
    assert_eq!(found[0], expected);
    for counter in ["in flight", "queue", "KV use", "output"] {
        assert!(found[1].iter().any(|row| row["name"].as_str().unwrap().starts_with(counter)), "{:?}", found[1]);
    }
    // Only the main thread's work is nested in another span.
    let threads = "select name, count(distinct track_id) threads, max(depth) depth from slice \
                   where name in ('replay', 'sample') group by 1 order by 1";
    let apart = ["replay", "sample"].map(|name| json!({"name": name, "threads": 2, "depth": 0}));
    assert_eq!(scratch.perfetto("run/self-trace.json", &[threads])[0], apart);
}
