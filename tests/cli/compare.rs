//! `abreast compare`, on mocks whose speeds are planted.

use serde_json::Value;

use crate::harness::Scratch;

/// Gaps this long leave a loaded machine's delays well within the threshold.
const WORKLOAD: &str = "lengths = { input = 32, output = 9 }\n\
                        arrival = { process = 'closed', users = 4 }\nwindow = { requests = 24 }";
const USUAL: &str = "--ttft 200ms --tpot 50ms";

/// Runs the workload, all at once, on a mock for each folder, its flags and its further arguments.
fn runs(scratch: &Scratch, runs: &[(&str, &str, &str)]) {
    scratch.write("load.toml", WORKLOAD);
    std::thread::scope(|scope| {
        for (folder, flags, more) in runs {
            scope.spawn(move || {
                let mock = scratch.mock(flags);
                scratch.ok(&format!("run load.toml --engine {} --out {folder} {more}", mock.url));
            });
        }
    });
}

fn change<'a>(comparison: &'a Value, metric: &str) -> &'a Value {
    comparison["results"][0]["changes"].as_array().unwrap().iter().find(|change| change["metric"] == metric).unwrap()
}

#[test]
fn the_gate_passes_equal_runs_and_fails_a_planted_slowdown_of_a_fifth() {
    let scratch = Scratch::new();
    runs(&scratch, &[("a", USUAL, ""), ("b", USUAL, ""), ("slow", "--ttft 240ms --tpot 60ms", "")]);
    let equal = scratch.ok("compare a b --strict --threshold 10%").says("No regression");
    assert!(!equal.stdout.contains("not comparable"), "{}", equal.stdout);

    let slower = scratch.run("compare a slow --json").exits(1).json();
    let tpot = change(&slower, "tpot_p50_ms");
    assert_eq!([&slower["regression"], &tpot["verdict"]], [&Value::from(true), &"worse".into()]);
    assert!((tpot["change"].as_f64().unwrap() - 0.2).abs() < 0.05, "{tpot}");
    assert_eq!(change(&slower, "tpot_p95_ms")["verdict"], "too_few_samples");

    scratch.ok("compare a slow --threshold 40%").says("nothing is worse by more than 40%");
    assert_eq!(change(&scratch.ok("compare slow a --json").json(), "tpot_p50_ms")["verdict"], "better");
    let markdown = scratch.run("compare a slow --markdown").exits(1).says("**Regression:**").says("window.repeats=3");
    markdown.says("| **TPOT p50 (ms)** |").says("<details open><summary>mock, 4 users</summary>");
}

#[test]
fn with_three_repeats_the_intervals_come_from_them() {
    let scratch = Scratch::new();
    let repeats = "--set window.repeats=3 --set window.requests=8";
    runs(&scratch, &[("a", USUAL, repeats), ("b", "--ttft 300ms --tpot 75ms", repeats)]);
    let compared = scratch.run("compare a b --json").exits(1).json();
    let tpot = change(&compared, "tpot_p50_ms");
    assert!(tpot["verdict"] == "worse" && (tpot["change"].as_f64().unwrap() - 0.5).abs() < 0.1, "{tpot}");
    assert!(!compared["warnings"].to_string().contains("window.repeats"));
}

#[test]
fn new_failures_are_a_regression_however_fast_the_rest_became() {
    let scratch = Scratch::new();
    runs(&scratch, &[("a", "--tpot 20ms", ""), ("b", "--ttft 1ms --tpot 1ms --fault engine-error:4", "")]);
    scratch.run("compare a b").exits(1).says("Regression: Failed went from 0% to 25%");
}

#[test]
fn what_differed_is_listed_as_text_and_runs_that_are_not_comparable_say_so() {
    let scratch = Scratch::new();
    let other = "--tpot 1ms --slots 7 --model '<b>@all|x</b>'";
    runs(&scratch, &[("a", "--tpot 1ms", ""), ("b", other, "--set lengths.input=64")]);
    let screen = scratch.run("compare a b").says("workload.lengths.input: 32 → 64").says("mock slots: 1024 → 7");
    screen.says("not comparable: their workloads sent different requests and an engine served another model");
    let markdown = scratch.run("compare a b --markdown").stdout;
    let row = markdown.lines().find(|line| line.starts_with("| mock model")).unwrap();
    assert!(
        !row.replace("\\<", "").contains('<')
            && !row.contains("@all")
            && row.replace("\\|", "").matches('|').count() == 4,
        "{row}"
    );
}

#[test]
fn levels_are_matched_by_their_load_and_runs_with_none_in_common_are_refused() {
    let scratch = Scratch::new();
    let few = |users| format!("--set window.requests=4 --set arrival.users={users}");
    let (a, b, c) = (few("[1,2]"), few("[2,4]"), few("[3,4]"));
    runs(&scratch, &[("a", "--tpot 1ms", &a), ("b", "--tpot 1ms", &b), ("c", "--tpot 1ms", &c)]);
    let compared = scratch.ok("compare a b").says("mock, 2 users").says("Inconclusive:");
    assert_eq!(scratch.run("compare a b --strict --json").exits(1).json()["conclusion"], "inconclusive");
    compared.says("measured only before, and so not compared: mock at 1 user").says("only after, and so not compared");
    scratch.run("compare a c").exits(2).says("no engine was measured at the same level in both runs");
    scratch.run("compare a nowhere").exits(2).says("nowhere is not a run folder");
    scratch.run("compare a b --threshold 0.05").exits(2).says("write it with a % sign");
}
