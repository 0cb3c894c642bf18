//! `abreast study` on mocks: what it plans, what it controls, and how it goes on after an interruption.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Scratch, assert_names, column, int};

const SHORT: &str = "--only scaling --set scaling.arrival={users=[1,3]} --set scaling.lengths.output=8 \
    --set scaling.window={warmup=\"100ms\",duration=\"400ms\",repeats=2}";

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[test]
fn the_quick_study_answers_each_question_that_the_engines_allow() {
    let speed = "--ttft 2ms --tpot 1ms";
    let scratch = Scratch::new().with_mocks(&[
        ("keeper", &format!("{speed} --when-full preempt")),
        ("loser", &format!("{speed} --when-full fail")),
    ]);
    let sizes = "--set scaling.arrival.users=[1,4] --set scaling.window.requests=4";
    let screen = scratch.ok(&format!("study --quick --lineup mocks.toml --out run {sizes}"));
    assert_names(&screen.stderr.as_str().into(), &["scaling", "greedy", "reuse", "depth", "exhaustion", "trace"]);
    screen.shows(&scratch.answer("choice")["sentences"][0]);
    assert_names(&scratch.answer("choice"), &["KV cache", "keeper", "loser", "imulated"]);
    let exhaustion = scratch.found("kv_exhaustion");
    let lost_tokens = |engine: &str| {
        exhaustion.iter().filter(|found| found["engine"] == engine).map(|found| int(&found["lost_tokens"])).sum::<i64>()
    };
    assert!(lost_tokens("keeper") == 0 && lost_tokens("loser") > 0, "{exhaustion:?}");
    let questions = json!(["scaling", "greedy", "reuse", "exhaustion", "depth", "cold_start", "ranking", "choice"]);
    assert_eq!(column(&scratch.found("answers"), "question"), questions);
    assert_eq!(scratch.found("scaling").len(), 1);
    assert!(
        scratch.found("fairness").iter().all(|check| check["status"] != "unfair"),
        "{:?}",
        scratch.found("fairness")
    );
    let before = scratch.read("run/summary.json");
    scratch.ok("report run");
    assert_eq!(before, scratch.read("run/summary.json"));
}

#[test]
fn the_full_study_states_its_duration_and_launches_anew_with_a_slot_for_each_user() {
    let scratch = Scratch::new().with_mocks(&[("a", ""), ("b", "")]);
    let said = scratch.ok(&format!("study --lineup mocks.toml --out run --mode alternate {SHORT}")).stderr;
    assert_names(&said.lines().next().into(), &["2 s", "4 times"]);
    let manifest = scratch.json("run/manifest.json");
    let launches = list(&manifest["engines"][0]["launches"]);
    for (launch, slots) in launches[launches.len() - 4..].iter().zip(["1", "3", "3", "1"]) {
        let command = list(&launch["command"]);
        let flag = |name: &str| &command[command.iter().position(|word| word == name).unwrap() + 1];
        assert_eq!(
            (flag("--slots"), flag("--kv-tokens"), list(&launch["first_requests"]).len()),
            (&json!(slots), &json!("32768"), 4)
        );
    }
    let mut passes = scratch.table("run/passes.parquet");
    passes.retain(|pass| pass["level"] == 2);
    passes.sort_by_key(|pass| int(&pass["start_ns"]));
    assert_eq!(column(&passes, "engine"), json!(["a", "b", "b", "a"]));
    assert!(passes.windows(2).all(|two| int(&two[0]["end_ns"]) < int(&two[1]["start_ns"])));
}

#[test]
fn an_interrupted_study_goes_on_where_it_stopped() {
    resume_after(Signal::INT, 130);
}

#[test]
fn a_killed_study_goes_on_where_it_stopped() {
    resume_after(Signal::KILL, -1);
}

fn resume_after(end: Signal, code: i32) {
    let scratch = Scratch::new().with_mocks(&[("a", ""), ("b", "")]);
    let line = format!("study --lineup mocks.toml --out run {SHORT} --set scaling.window.duration=2s");
    let study = scratch.start(&line);
    scratch.await_journal("run", "e1.l3.r1.0\"", 1);
    study.end_with(end).exits(code);
    scratch.run(&format!("{line} --resume --quick")).exits(2).says("a and b");
    scratch.run(&format!("{line} --resume --set scaling.lengths.output=9")).exits(2).says("1 user");
    let said = scratch.ok(&format!("{line} --resume")).stderr;
    assert!(!said.contains("1 user, repeat 1") && said.contains("3 users, repeat 2"), "{said}");
    let passes = scratch.table("run/passes.parquet");
    assert_eq!((passes.len(), passes.iter().all(|pass| pass["complete"] == true)), (12, true));
    assert!(scratch.table("run/requests.parquet").iter().any(|request| request["phase"] == "abandoned"));
    assert_eq!(scratch.json("run/manifest.json")["status"], "complete");
    assert_eq!(scratch.found("scaling")[0]["pairs"][0]["points"][0]["throughput_ratio"]["n"], 2);
    scratch.run(&format!("{line} --resume")).exits(2).says("nothing");
}

#[test]
fn on_running_engines_it_fills_the_cache_that_they_have_and_says_what_it_could_not_control() {
    let scratch = Scratch::new();
    let (known, bare) =
        (scratch.mock("--tpot 1ms --kv-tokens 2048 --when-full reject"), scratch.mock("--tpot 1ms --hide identity"));
    scratch.ok(&format!("study --quick --only exhaustion,depth --engine known={} --out run", known.url));
    scratch.assert_warning("uncontrolled", &["known", "KV", "lineup"]);
    let full = scratch.found("kv_exhaustion").into_iter().find(|found| found["is_cliff"] == true).unwrap();
    let figures = ["capacity_tokens", "demand_tokens", "behaviour", "affected", "requests"].map(|key| &full[key]);
    assert_eq!(json!(figures), json!([2048, 2304, ["rejected"], [1], 5]));
    assert_eq!(scratch.found("cold_start")[0]["ready_s"], Value::Null);
    scratch.ok(&format!("study --quick --only exhaustion --engine {} --out bare", bare.url));
    scratch.assert_warning_in("bare", "uncontrolled", &["abreast run exhaustion"]);
    assert_eq!(scratch.json("bare/summary.json")["kv_exhaustion"], json!([]));
}

#[test]
fn users_for_whom_the_cache_has_no_slot_are_left_out_and_named() {
    let scratch = Scratch::new().with_mocks(&[("a", "")]);
    scratch.write("slotted.toml", "simulated = true\n[launch]\ncommand = [\"{abreast}\"]\nslot_multiple = 256\nargs = [[\"mock\"], [\"--port\", \"{port}\"]]\n");
    scratch.write("mocks.toml", "kv_tokens = 1024\n[[engine]]\nkind = \"slotted.toml\"\n");
    scratch.ok(&format!("study --lineup mocks.toml --out run {SHORT}"));
    scratch.assert_warning("uncontrolled", &["scaling", "3 users", "kv_tokens"]);
}

#[test]
fn a_mistake_is_found_before_anything_is_launched() {
    let scratch = Scratch::new().with_mocks(&[("a", "")]);
    for (flags, message) in [
        ("--set arrival.users=4", "--set scaling.arrival.users"),
        ("--quick --set reuse.lengths.inptu=4", "did you mean `input`"),
        ("--resume", "interrupted"),
    ] {
        assert!(
            !scratch
                .run(&format!("study --lineup mocks.toml {flags}"))
                .exits(2)
                .says(message)
                .stderr
                .contains("Starting")
        );
    }
}
