//! `abreast tune`, on mocks with a planted optimum and on a real llama.cpp.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Scratch, column, eventually, float, int, project_path};
use crate::installed;

const TUNE: &str = "tune --lineup l.toml --out run --input-len 8 --output-len 4 --concurrency 4 --duration 1s";

fn with_mock(keys: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("l.toml", format!("[[engine]]\nkind = 'mock'\n{keys}"));
    scratch
}

fn tuned_entry(scratch: &Scratch) -> Value {
    toml::from_str::<Value>(&scratch.read("run/tuned.toml")).unwrap()["engine"][0].take()
}

fn summary(scratch: &Scratch) -> Value {
    scratch.json("run/summary.json")
}

#[test]
fn it_finds_the_most_slots_that_meet_the_slo_and_says_what_they_are_worth() {
    // With 1, 2 and 4 slots a token takes 40, 50 and 70 ms, and a request takes four tokens' time.
    let own = "args = ['--slots', 1, '--ttft', '40ms', '--tpot', '40ms', '--batch-cost', '10ms']";
    let scratch = with_mock(&format!("{own}\nvary = {{ --slots = [0, 1, 2, 4] }}"));
    let shown = scratch.ok(&format!("{TUNE} --set slo.tpot=60ms --set slo.attainment=0.5 --budget 3m"));
    let summary = summary(&scratch);
    assert_eq!(summary["tuned"]["conclusion"], "gain", "{}", shown.stdout);
    assert_eq!(tuned_entry(&scratch)["args"].as_array().unwrap()[6..], [json!("--slots"), json!("2")]);
    let gain = &summary["tuned"]["gains"][0];
    assert!((1.4..2.0).contains(&float(&gain["ratio"]["value"])) && int(&gain["repeats"]) >= 3, "{gain}");
    let worth = &summary["tuning"]["final_round"]["entrants"][1]["worth"];
    assert_eq!(column(worth.as_array().unwrap(), "change"), json!(["--slots 2"]));
    let answer = scratch.answer("tuning");
    assert!(answer.to_string().contains("less in waiting") && answer.to_string().contains("are the same"), "{answer}");
    assert!(
        shown.stdout.lines().any(|line| line.contains(" mock ") && line.ends_with("--slots 2")),
        "{}",
        shown.stdout
    );
    shown.says("It holds requests of up to");
    scratch.ok("run --lineup run/tuned.toml --out again --output-len 2 --num-prompts 1");
    scratch.ok("report run");
    assert_eq!(scratch.answer("tuning"), answer);
    scratch.run(&format!("{TUNE} --resume")).exits(2).says("no unfinished tuning");
}

#[test]
fn a_slow_warm_up_request_that_reaches_into_the_window_is_no_gain_in_goodput() {
    // Only the first request has no wait. With the user's own settings it ends in the warm-up.
    let scratch = with_mock("args = ['--slots', 1, '--ttft', '1ms', '--tpot', '30ms']\nvary = { --tpot = ['100ms'] }");
    let shown = scratch.run(&format!("{TUNE} --set slo.ttft=60ms --set window.warmup=150ms --budget 3m"));
    assert_eq!(summary(&scratch)["tuned"]["conclusion"], "keep", "{}", shown.stdout);
    shown.says("Loosen");
}

#[test]
fn it_claims_no_gain_from_a_flag_that_does_nothing() {
    let scratch = with_mock("args = ['--tpot', '50ms']\nvary = { --scrape-delay = ['1ms'] }");
    let shown = scratch.ok(&format!("{TUNE} --budget 3m"));
    assert_eq!(summary(&scratch)["tuned"]["conclusion"], "keep", "{}", shown.stdout);
    assert_eq!(tuned_entry(&scratch)["args"], json!(["--tpot", "50ms"]));
    let mut passes = scratch.table("run/passes.parquet");
    passes.retain(|pass| pass["level"] == 0);
    passes.sort_by_key(|pass| int(&pass["start_ns"]));
    let repeats: Vec<i64> = passes.iter().map(|pass| int(&pass["repeat"])).collect();
    assert!(repeats.is_sorted() && repeats.len() >= 6, "{repeats:?}");
}

#[test]
fn flags_that_do_nothing_are_not_credited_with_the_gain_of_another() {
    let vary = "--tpot = ['60ms', '20ms'], --block-tokens = [8, 32], --scrape-delay = ['1ms', '2ms']";
    let scratch = with_mock(&format!("args = ['--tpot', '60ms']\nvary = {{ {vary} }}"));
    scratch.ok(&format!("{TUNE} --budget 3m"));
    assert_eq!(tuned_entry(&scratch)["args"][1], "20ms");
    let summary = summary(&scratch);
    for flag in summary["tuning"]["final_round"]["entrants"][1]["worth"].as_array().unwrap() {
        let is_real = flag["change"] == "--tpot 20ms";
        assert_eq!(flag["ratio"].as_f64().is_some_and(|ratio| ratio > 1.15), is_real, "{flag}");
    }
}

#[test]
fn no_figure_is_quoted_that_comes_from_a_warm_up_a_brief_trial_or_a_cap() {
    // With one slot, only the first request has no wait.
    let scratch = with_mock("args = ['--slots', 1, '--ttft', '1ms', '--tpot', '100ms']\nvary = { --slots = [4] }");
    scratch.ok(&format!("{TUNE} --set slo.ttft=200ms --set window.warmup=150ms --budget 3m"));
    let tuned = &summary(&scratch)["tuned"];
    assert!(tuned["conclusion"] == "gain" && tuned["gains"][0]["ratio"].is_null(), "{tuned}");
    let answer = scratch.answer("tuning").to_string();
    assert!(answer.contains("only that of their warm-up") && answer.contains("more goodput than"), "{answer}");
    let mut manifest = scratch.json("run/manifest.json");
    let own_trial = &mut manifest["tuning"]["trials"][0]["figures"];
    own_trial["ttft_p50_ms"] = json!(0.001);
    own_trial["goodput_tokens_per_s"] = json!(1e6);
    let worth =
        |ratio| json!({ "change": "", "own": "", "ratio": ratio, "is_beyond_noise": true, "basis": "measured" });
    manifest["tuning"]["final_round"]["entrants"][1]["worth"] = json!([worth(10.0), worth(9.5)]);
    scratch.write("run/manifest.json", manifest.to_string());
    scratch.ok("report run").says("over 10×").says("9.50×");
    let answer = scratch.answer("tuning").to_string();
    assert!(answer.contains("with no loss of goodput"), "{answer}");
}

#[test]
fn a_faster_setting_that_changes_the_answers_is_said_to() {
    let command = json!(["sh", "-c", r#"exec "$0" "$@" $FLAGS"#, env!("CARGO_BIN_EXE_abreast")]);
    let own = format!("command = {command}\nenv = {{ FLAGS = '--tpot 60ms' }}");
    let scratch = with_mock(&format!("{own}\nvary = {{ FLAGS = ['--tpot 10ms --diverge-at 5'] }}"));
    scratch.ok(&format!("{TUNE} --budget 3m"));
    let answer = scratch.answer("tuning").to_string();
    assert!(answer.contains("changes the greedy answers to 6 of 6 prompts"), "{answer}");
}

#[test]
fn a_flag_that_does_harm_is_put_back_although_vary_has_only_that_value() {
    let own = "args = ['--slots', 1, '--tpot', '30ms']";
    let scratch = with_mock(&format!("{own}\nvary = {{ --slots = [4], --fault = ['http-error:2'] }}"));
    scratch.ok(&format!("{TUNE} --set slo.ttft=10s --budget 3m"));
    assert_eq!(tuned_entry(&scratch)["args"], json!(["--tpot", "30ms", "--slots", "4"]));
}

#[test]
fn a_setting_that_is_fast_because_it_cuts_answers_or_that_does_not_start_is_a_result_and_no_winner() {
    let scratch =
        with_mock("args = ['--kv-tokens', 32, '--block-tokens', 1]\nvary = { --when-full = ['soon', 'cut'] }");
    scratch.ok(&format!("{TUNE} --budget 3m"));
    let summary = summary(&scratch);
    assert_eq!(summary["tuned"]["conclusion"], "keep");
    let trials = summary["tuning"]["trials"].as_array().unwrap();
    assert!(trials.iter().any(|trial| trial["failure"].as_str().is_some_and(|why| why.contains("invalid value"))));
    assert!(trials.iter().any(|trial| trial["figures"]["broken_share"].as_f64() > Some(0.05)));
}

#[test]
fn a_setting_too_slow_to_end_a_request_in_its_trial_is_slow_and_not_broken() {
    let scratch = with_mock("args = ['--ttft', '20ms', '--tpot', '20ms']\nvary = { --batch-cost = ['5s'] }");
    scratch.ok(&format!("{TUNE} --budget 1m"));
    let slow = &summary(&scratch)["tuning"]["trials"][1];
    assert!(slow["failure"].is_null() && slow["figures"]["completed"] == 0, "{slow}");
}

#[test]
fn ctrl_c_gives_the_best_so_far_and_a_resume_keeps_the_trials_and_the_repeats() {
    let lineup = "args = ['--tpot', '60ms', '--api-key', 'the-secret-key']\nenv = { PRIVATE = 'another-secret' }\n\
        vary = { --tpot = ['10ms', '30ms'] }";
    let scratch = with_mock(lineup);
    let line = format!("{TUNE} --budget 3m");
    let tuning = scratch.start(&line);
    eventually("the third trial", || scratch.path("run/trials/3").exists());
    tuning.end_with(Signal::INT).exits(130).says("Nothing is proven yet");
    let early = summary(&scratch);
    assert_eq!((&early["tuned"]["conclusion"], &early["status"]), (&json!("unproven"), &json!("partial")));
    assert_ne!(tuned_entry(&scratch)["args"][1], "60ms");
    for file in ["tuned.toml", "tuning-state.json", "manifest.json"] {
        assert!(!scratch.read(&format!("run/{file}")).contains("-secret"), "{file}");
    }
    scratch.assert_warning("uncontrolled", &["PRIVATE", "`args`"]);
    scratch.run(&line).exits(2).says("--resume");
    scratch.run(&format!("{line} --resume --set seed=5")).exits(2).says("workload");
    let tuning = scratch.start(&format!("{line} --resume"));
    scratch.await_journal("run/trials/final", ".l0.r1.0\"", 1);
    tuning.end_with(Signal::INT).exits(130);
    let first_pass =
        |scratch: &Scratch| scratch.table("run/passes.parquet").iter().map(|it| int(&it["start_ns"])).min();
    let before = first_pass(&scratch);
    scratch.ok(&format!("{line} --resume"));
    let summary = summary(&scratch);
    assert_eq!((&summary["tuned"]["conclusion"], &summary["status"]), (&json!("gain"), &json!("complete")));
    assert_eq!(summary["tuning"]["trials"][1], early["tuning"]["trials"][1]);
    assert_eq!(first_pass(&scratch), before);
}

#[test]
fn an_engine_that_chooses_its_block_size_is_launched_twice_only_in_its_first_trial() {
    let scratch = Scratch::new();
    let mock = std::fs::read_to_string(project_path("engines/mock.toml")).unwrap();
    let kind =
        mock.replace(", default = 16 }", " }").replace("{block_tokens}", "1").replace("{kv_tokens}", "{kv_blocks}");
    scratch.write("blocks.toml", kind);
    scratch.write("l.toml", "kv_tokens = 4096\n[[engine]]\nkind = 'blocks.toml'\nvary = { --slots = [2] }");
    let tuning = scratch.start(&format!("{TUNE} --budget 3m"));
    scratch.await_journal("run/trials/final", ".l0.r1.0\"", 1);
    tuning.end_with(Signal::INT).exits(130);
    let sizing_launches = |run: &str| {
        let engine = scratch.json(&format!("run/trials/{run}/manifest.json"))["engines"][0].take();
        assert_eq!(engine["capacity"]["kv_tokens"], 4096);
        engine["launches"].as_array().unwrap().iter().filter(|it| !it["command"].to_string().contains("4096")).count()
    };
    assert_eq!(["1", "2", "final"].map(sizing_launches), [1, 0, 0]);
}

#[test]
fn the_reuse_that_is_lost_without_prefix_caching_is_simulated_before_its_trial() {
    let scratch = Scratch::new();
    let mock = std::fs::read_to_string(project_path("engines/mock.toml")).unwrap();
    let scheduler = "[simulation]\nscheduler = 'token_budget'\nslots = 4\nbatch_tokens = 2048\nblock_tokens = 16";
    let switch = "[[tuning]]\nflag = '--no-prefix-cache'\nsimulates = 'prefix_caching'";
    scratch.write("kind.toml", format!("{mock}\n{scheduler}\n{switch}"));
    scratch.write("l.toml", "[[engine]]\nkind = 'kind.toml'\nvary = { --no-prefix-cache = [false, true] }");
    let tuning = scratch.start(&format!("{TUNE} --budget 3m"));
    scratch.await_journal("run/trials/2", ".l0.r0.0\"", 1);
    tuning.end_with(Signal::INT).exits(130);
    let space = summary(&scratch)["tuning"]["spaces"][0].take();
    assert_eq!((int(&space["simulated"]), &space["flags"][0]["is_simulated"]), (2, &json!(false)), "{space}");
}

#[test]
fn a_budget_without_room_for_the_final_round_proves_nothing_and_says_what_would() {
    let scratch = with_mock("args = ['--tpot', '60ms', '--load-time', '5s']\nvary = { --tpot = ['10ms'] }");
    scratch.ok(&format!("{TUNE} --budget 30s")).says("add --resume --budget");
    assert_eq!(summary(&scratch)["tuned"]["conclusion"], "unproven");
}

#[test]
fn the_budget_ends_a_first_request_that_would_take_an_hour() {
    let scratch = with_mock("args = ['--load-time', '1h']");
    scratch.run(&format!("{TUNE} --budget 5s")).exits(2).says("the budget ran out");
}

#[test]
fn what_cannot_be_tuned_is_refused_before_any_launch() {
    let many = format!("vary = {{ -a = {0:?}, -b = {0:?}, -c = {0:?} }}", Vec::from_iter(0..50));
    for (keys, flags, cause) in [
        ("url = 'localhost:1'", "", "`url`"),
        (&many, "", "125,000"),
        ("vary = { --slots = [4] }", "", "no other setting"),
        ("vary = { --kv-tokens = [4096] }", "--set cache.kv_tokens=1024", "KV memory"),
        ("", "--budget 15", "needs a unit"),
    ] {
        let scratch = with_mock(keys);
        scratch.run(&format!("{TUNE} {flags}")).exits(2).says(cause);
        assert!(!scratch.path("run").exists());
    }
    with_mock("args = ['--tpot', 'soon']").run(TUNE).exits(3).says("not a duration");
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn llama_cpp_is_simulated_and_its_tuned_lineup_launches_the_command_that_was_measured() {
    let scratch = Scratch::new();
    let mut entry = installed::entry("llama.cpp");
    entry["args"].as_array_mut().unwrap().extend(["-np".into(), "1".into()]);
    installed::write_lineup(&scratch, vec![entry]);
    let load = "--input-len 32 --output-len 16 --concurrency 8 --duration 1s";
    scratch.ok(&format!("tune --lineup lineup.toml --out run --budget 30s {load}"));
    let summary = summary(&scratch);
    let space = &summary["tuning"]["spaces"][0];
    assert!(int(&space["settings"]) >= 100 && int(&space["simulated"]) > 0, "{space}");
    let trials = summary["tuning"]["trials"].as_array().unwrap();
    let recommended = trials.iter().find(|trial| trial["number"] == summary["tuned"]["trial"]).unwrap();
    scratch.ok(&format!("run --lineup run/tuned.toml --out again {load}"));
    let launched = scratch.json("again/manifest.json")["engines"][0]["launches"][0]["command"].take();
    let mut words: Vec<&str> = launched.as_array().unwrap().iter().filter_map(Value::as_str).collect();
    let port = words.iter().position(|word| *word == "--port").unwrap();
    words.drain(port..port + 2);
    assert_eq!(recommended["command"], words.join(" "));
}
