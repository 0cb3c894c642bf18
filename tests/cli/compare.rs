//! `abreast compare`, on mocks whose speeds are planted.

use serde_json::{Value, json};

use crate::harness::{Scratch, assert_names, assert_same_figure, column, float};

const WORKLOAD: &str = "lengths = { input = 32, output = 9 }\n\
                        arrival = { process = 'closed', users = 4 }\nwindow = { requests = 24 }";

/// The slowdown is far larger than a loaded machine's delays. Small ones are tested on runs built in memory.
const USUAL: &str = "--ttft 80ms --tpot 20ms";
const SLOW: &str = "--ttft 320ms --tpot 80ms";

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
fn the_gate_passes_equal_runs_and_fails_a_slowdown_beyond_its_threshold() {
    let scratch = Scratch::new();
    runs(&scratch, &[("a", USUAL, ""), ("slow", SLOW, ""), ("twin", SLOW, "")]);
    let equal = scratch.ok("compare slow twin --strict --threshold 100% --json").json();
    assert_eq!(json!([equal["conclusion"], equal["obstacles"]]), json!(["no_regression", []]));
    assert!(!equal["warnings"].to_string().contains("comparable"), "{equal}");

    let slower = scratch.run("compare a slow --json").exits(1).json();
    let tpot = change(&slower, "tpot_p50_ms");
    assert_eq!(json!([slower["regression"], tpot["verdict"]]), json!([true, "worse"]));
    let median =
        |run: &str| float(&scratch.json(&format!("{run}/summary.json"))["results"][0]["tpot_ms"]["p50"]["value"]);
    assert_same_figure(&tpot["change"], median("slow") / median("a") - 1.0);
    assert_eq!(change(&slower, "tpot_p95_ms")["verdict"], "too_few_samples");
    assert_names(&slower["warnings"], &["window.repeats=3"]);

    scratch.ok("compare slow twin --threshold 100%").says("No regression").says("100%");
    assert_eq!(change(&scratch.run("compare a slow --threshold 900% --json").json(), "tpot_p50_ms")["verdict"], "same");
    assert_eq!(change(&scratch.ok("compare slow a --json").json(), "tpot_p50_ms")["verdict"], "better");
    let markdown = scratch.run("compare a slow --markdown").exits(1).says("**Regression").says("window.repeats=3");
    markdown.says("| **worse** |").says("<details open>");
}

#[test]
fn with_three_repeats_the_intervals_come_from_them() {
    let scratch = Scratch::new();
    let repeats = "--set window.repeats=3 --set window.requests=8";
    runs(&scratch, &[("a", USUAL, repeats), ("b", SLOW, repeats)]);
    let compared = scratch.run("compare a b --json").exits(1).json();
    let tpot = change(&compared, "tpot_p50_ms");
    assert!(tpot["verdict"] == "worse" && tpot["interval"].is_array(), "{tpot}");
    assert!(!compared["warnings"].to_string().contains("window.repeats"));
}

#[test]
fn new_failures_are_a_regression_however_fast_the_rest_became() {
    let scratch = Scratch::new();
    runs(&scratch, &[("a", "--tpot 20ms", ""), ("b", "--ttft 1ms --tpot 1ms --fault engine-error:4", "")]);
    let compared = scratch.run("compare a b --json").exits(1).json();
    let failed = change(&compared, "failed_share");
    assert_eq!(json!([failed["before"], failed["after"], failed["verdict"]]), json!([0.0, 0.25, "worse"]));
    scratch.run("compare a b").exits(1).says("Regression").says("25%");
}

#[test]
fn what_differed_is_listed_as_text_and_runs_that_are_not_comparable_say_so() {
    let scratch = Scratch::new();
    let other = "--tpot 1ms --slots 7 --model '<b>@all|x</b>'";
    runs(&scratch, &[("a", "--tpot 1ms", ""), ("b", other, "--set lengths.input=64")]);
    let compared = scratch.run("compare a b --json").json();
    for (what, before, after) in [("workload.lengths.input", "32", "64"), ("mock slots", "1024", "7")] {
        let difference = json!({"what": what, "before": before, "after": after});
        assert!(compared["differences"].as_array().unwrap().contains(&difference), "{compared}");
    }
    assert_eq!(compared["obstacles"], json!(["different_requests"]));
    assert_names(&compared["warnings"][0], &["comparable", "requests", "model"]);
    scratch.run("compare a b").says("workload.lengths.input").says("mock slots").shows(&compared["warnings"][0]);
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
    let compared = scratch.run("compare a b --strict --json").exits(1).json();
    assert_eq!(compared["conclusion"], "inconclusive");
    assert_eq!(column(compared["results"].as_array().unwrap(), "label"), json!(["2 users"]));
    let unmatched = json!([
        {"engine": "mock", "label": "1 user", "reason": "only_before"},
        {"engine": "mock", "label": "4 users", "reason": "only_after"},
    ]);
    assert_eq!(compared["unmatched"], unmatched);
    scratch.ok("compare a b").says("Inconclusive").says("1 user").says("4 users");
    scratch.run("compare a c").exits(2).says("1 user").says("3 users");
    scratch.run("compare a nowhere").exits(2).says("nowhere");
    scratch.run("compare a b --threshold 0.05").exits(2).says("0.05").says("%");
}
