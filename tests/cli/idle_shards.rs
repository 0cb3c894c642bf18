//! A closed loop with fewer users than threads or shards: the parts without a user send nothing, and end.

use std::collections::BTreeSet;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::harness::{Output, Scratch, eventually, int, is_alive};

const TIMED: &str = "--set window.duration=300ms --set window.warmup=100ms --set window.cooldown=true";

/// Runs the commands at once, and fails if one of them never ends.
fn run_to_the_end(scratch: &Scratch, lines: &[String]) -> Vec<Output> {
    let runs: Vec<_> = lines.iter().map(|line| scratch.start(line)).collect();
    eventually("the end of every run", || !runs.iter().any(|run| is_alive(run.pid())));
    runs.into_iter().map(|run| run.wait().exits(0)).collect()
}

fn users_that_sent(scratch: &Scratch) -> BTreeSet<i64> {
    scratch.requests("mock").iter().map(|request| int(&request["user"])).collect()
}

#[test]
fn more_threads_than_users_send_the_load_of_those_users() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    run_to_the_end(&scratch, &[format!("run w.toml --out run --engine {} --threads 5 {TIMED}", mock.url)]);
    assert_eq!(users_that_sent(&scratch), BTreeSet::from([0, 1]));
    assert_eq!(scratch.found("results")[0]["window_s"], 0.3);
}

#[test]
fn a_shard_without_a_user_sends_nothing_and_can_be_merged() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    let start = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 8;
    let line = format!("run w.toml --engine {} --start {start} --set arrival.users=1 {TIMED}", mock.url);
    run_to_the_end(&scratch, &[0, 1].map(|index| format!("{line} --shard {index}/2 --out s{index}")));
    assert_eq!(scratch.table("s1/requests.parquet").len(), 0);
    scratch.ok("report s0 s1 --out run");
    assert_eq!(users_that_sent(&scratch), BTreeSet::from([0]));
    assert_eq!(scratch.json("run/manifest.json")["status"], "complete");
}
