//! `vary` in a lineup.

use serde_json::json;

use crate::harness::{Scratch, column, int};

fn with_matrix(vary: &str) -> Scratch {
    let scratch = Scratch::new().with_workload();
    scratch.write("l.toml", format!("[[engine]]\nkind = 'mock'\nvary = {vary}"));
    scratch
}

#[test]
fn each_combination_runs_alone_and_the_winners_command_is_printed() {
    let scratch = with_matrix("{ --tpot = ['150ms', '1ms'], --hide = [false, 'cached'] }");
    let shown = scratch.ok("run w.toml --lineup l.toml --out run --num-prompts 2 --output-len 4 --set slo.tpot=140ms");
    let manifest = scratch.json("run/manifest.json");
    let names = ["150ms hide=false", "150ms hide=cached", "1ms hide=false", "1ms hide=cached"];
    assert_eq!(
        column(manifest["engines"].as_array().unwrap(), "name"),
        json!(names.map(|name| format!("tpot={name}")))
    );
    let mut passes = scratch.table("run/passes.parquet");
    passes.sort_by_key(|pass| int(&pass["start_ns"]));
    assert!(passes.len() == 4 && passes.windows(2).all(|pair| int(&pair[0]["end_ns"]) < int(&pair[1]["start_ns"])));
    let command = &scratch.found("ranking")[0]["entries"][0]["command"];
    assert!(command.as_str().is_some_and(|command| command.contains("--tpot 1ms") && !command.contains("--port")));
    assert!(shown.stdout.lines().any(|line| line == command), "{}", shown.stdout);
    assert!(!shown.stdout.contains("unfair"));
}

#[test]
fn a_matrix_fails_its_gate_only_if_no_entry_meets_the_slo() {
    let scratch = with_matrix("{ --ttft = ['20ms', '30ms'] }");
    scratch
        .run("run w.toml --lineup l.toml --out run --output-len 2 --set slo.ttft=10ms")
        .exits(1)
        .says("but misses the SLO");
}

#[test]
fn a_setting_that_does_not_start_is_named_and_the_others_are_measured() {
    let scratch = with_matrix("{ --tpot = ['soon', '1ms', '2ms'] }");
    scratch.ok("run w.toml --lineup l.toml --out run --set slo.ttft=1h");
    scratch.assert_warning("uncontrolled", &["tpot=soon", "not a duration"]);
    let entries = scratch.found("ranking")[0]["entries"].take();
    let mut settings: Vec<String> =
        entries.as_array().unwrap().iter().map(|entry| entry["settings"].to_string()).collect();
    settings.sort();
    assert_eq!(settings, [r#"["--tpot 1ms"]"#, r#"["--tpot 2ms"]"#]);
    assert_eq!(scratch.warning("approximate_lengths"), None);
    with_matrix("{ --tpot = ['soon', 'late'] }").run("run w.toml --lineup l.toml").exits(3).says("not a duration");
}

#[test]
fn a_matrix_that_cannot_work_is_refused_at_its_line() {
    let many = format!("{{ -a = {0:?}, -b = {0:?} }}", Vec::from_iter(0..9));
    for (vary, cause) in [
        ("{ parallel = [1, 2] }", "dashes"),
        ("{ --slots = [] }", "no values"),
        ("{ --slots = [2, 2] }", "twice"),
        ("{ --slots = 2 }", "list"),
        ("{ --slots = [1, 2] }\nargs = ['--slots', 4]", "`args`"),
        ("{ --slots = [1, 2] }\nurl = 'localhost:1'", "`url`"),
        (&many, "81"),
    ] {
        with_matrix(vary).run("run w.toml --lineup l.toml").exits(2).says("l.toml:3").says(cause);
    }
    let refused = with_matrix("{ --api-key = ['first-key', 'second-key'] }").run("run w.toml --lineup l.toml").exits(2);
    assert!(!refused.stderr.contains("second-key"), "{}", refused.stderr);
}
