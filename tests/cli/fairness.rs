//! The fairness check `build`, and what is disclosed of an engine that was launched differently for each level.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{BINARY, Scratch, assert_names, column, project_path};
use crate::installed;

/// The mock as a real engine, whose device and handicap are planted in its variables.
const ACME: &str = r#"
[launch]
command = ["{abreast}"]
args = [["mock"], ["--port", "{port}"], ["--slots", "{slots}"], ["--ttft", "1ms"], ["--tpot", "1ms"]]
env = { ACME_HOST = "127.0.0.1:{port}" }

[facts]
batch_tokens = [{ flag = "--slots" }]
precision = [{ flag = "ACME_WEIGHTS", default = "float32" }]
kv_precision = [{ flag = "ACME_K", default = "auto", unless = "auto" }, { flag = "ACME_WEIGHTS", default = "float32" }]
v_precision = [{ flag = "ACME_V" }]

[build]
process = '^abreast mock'

[build.gpu]
remedy = "unset ACME_DEVICE"
evidence = [{ flag = "ACME_DEVICE", default = "gpu", yes = "gpu", no = "cpu" }]

[[build.handicap]]
name = "eager mode"
phrase = "runs in eager mode"
remedy = "unset ACME_EAGER"
evidence = [{ flag = "ACME_EAGER", default = "0", yes = "1", no = "0" }]

[[build.handicap]]
name = "three slots"
phrase = "has three slots"
remedy = "avoid three slots"
evidence = [{ flag = "--slots", default = "many", yes = "3", no = ".*" }]
"#;

fn acme() -> Scratch {
    let scratch = Scratch::new().with_workload();
    scratch.write("acme.toml", ACME);
    scratch
}

/// Launches an engine of each name, with its variables.
fn run_acmes(scratch: &Scratch, engines: &[(&str, &str)], flags: &str) {
    let entry =
        |(name, env): &(&str, &str)| format!("[[engine]]\nname = '{name}'\nkind = 'acme.toml'\nenv = {{ {env} }}\n");
    scratch.write("lineup.toml", engines.iter().map(entry).collect::<String>());
    let _ = std::fs::remove_dir_all(scratch.path("run"));
    scratch.ok(&format!("run w.toml --out run --lineup lineup.toml --mode alternate {flags}"));
}

/// The status of the check `build`, and the engine and the name of each handicap.
fn build(scratch: &Scratch) -> Value {
    let check = scratch.check("build");
    let handicaps = check["handicaps"].as_array().into_iter().flatten();
    let handicaps: Value = handicaps.map(|handicap| json!([handicap["engine"], handicap["name"]])).collect();
    json!([check["status"], handicaps])
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
fn a_handicap_of_one_engine_is_unfair_and_one_that_both_have_is_only_warned_of() {
    let scratch = acme();
    run_acmes(&scratch, &[("a", ""), ("b", "")], "");
    assert_eq!(build(&scratch), json!(["fair", []]));

    run_acmes(&scratch, &[("a", "ACME_EAGER = '1'"), ("b", "")], "");
    assert_eq!(build(&scratch), json!(["unfair", [["a", "eager mode"]]]));
    scratch.assert_warning("unfair", &["runs in eager mode", "ACME_EAGER=1", "unset ACME_EAGER"]);
    // The manifest has all that the check needs.
    let before = scratch.check("build");
    std::fs::remove_file(scratch.path("acme.toml")).unwrap();
    std::fs::remove_file(scratch.path("run/summary.json")).unwrap();
    scratch.ok("report run");
    assert_eq!(scratch.check("build"), before);

    scratch.write("acme.toml", ACME);
    run_acmes(&scratch, &[("a", "ACME_EAGER = '1'"), ("b", "ACME_EAGER = '1'")], "");
    assert_eq!(build(&scratch), json!(["fair", [["a", "eager mode"], ["b", "eager mode"]]]));
    scratch.assert_warning("shared_handicap", &["runs in eager mode"]);
    assert_eq!(scratch.warning("unfair"), None);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
fn an_engine_on_the_cpu_is_handicapped_beside_one_on_a_gpu() {
    let scratch = acme();
    run_acmes(&scratch, &[("a", "ACME_DEVICE = 'cpu'"), ("b", "")], "");
    assert_eq!(build(&scratch), json!(["unfair", [["a", "an unused GPU"]]]));
    scratch.assert_warning("unfair", &["CPU", "unset ACME_DEVICE"]);
    run_acmes(&scratch, &[("a", "ACME_DEVICE = 'cpu'"), ("b", "ACME_DEVICE = 'cpu'")], "");
    assert_eq!(scratch.check("build")["status"], "fair");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
fn a_single_attached_engine_is_read_through_its_port_unless_the_listener_is_another_program() {
    let scratch = acme();
    let server = installed::serve(Command::new(BINARY).args(["mock", "--tpot", "1ms"]).env("ACME_EAGER", "1"));
    scratch.write("lineup.toml", format!("[[engine]]\nname = 'a'\nkind = 'acme.toml'\nurl = '{}'\n", server.url));
    scratch.ok("run w.toml --out run --lineup lineup.toml").says("unset ACME_EAGER");
    assert_eq!(build(&scratch), json!(["unfair", [["a", "eager mode"]]]));

    scratch.write("acme.toml", ACME.replace("^abreast mock", "^acme-serve"));
    std::fs::remove_dir_all(scratch.path("run")).unwrap();
    scratch.ok("run w.toml --out run --lineup lineup.toml");
    assert_eq!(build(&scratch), json!(["unknown", []]));
}

#[test]
fn a_handicap_of_a_later_launch_is_found() {
    let scratch = acme();
    run_acmes(&scratch, &[("a", "")], "--restart --set arrival.users=[1,3]");
    assert_eq!(build(&scratch), json!(["unfair", [["a", "three slots"]]]));
    scratch.assert_warning("unfair", &["has three slots", "some levels"]);
}

#[test]
fn an_older_run_and_an_engine_file_without_handicaps_give_unknown() {
    let scratch = acme();
    scratch.write("acme.toml", ACME.split("[build]").next().unwrap());
    run_acmes(&scratch, &[("a", "")], "");
    assert_eq!(build(&scratch), json!(["unknown", []]));

    for file in std::fs::read_dir(project_path("tests/fixtures/format-1/finished")).unwrap().flatten() {
        std::fs::copy(file.path(), scratch.path("run").join(file.file_name())).unwrap();
    }
    let manifest = scratch.read("run/manifest.json").replace("\"simulated\": true", "\"simulated\": false");
    scratch.write("run/manifest.json", manifest);
    scratch.ok("report run");
    assert_eq!(build(&scratch), json!(["unknown", []]));
    assert_names(&scratch.check("build")["detail"], &["record"]);
}

#[test]
fn a_mistake_in_the_build_table_is_refused_with_its_place() {
    let scratch = acme();
    scratch.write("lineup.toml", "[[engine]]\nkind = 'acme.toml'\n");
    let cases = [
        (r#"yes = "1", no = "0""#, r#"yes = "(""#, "regular expression"),
        (r#", yes = "1", no = "0""#, "", "`yes`"),
        (r#"flag = "ACME_EAGER""#, r#"log = "eager""#, "`log`"),
        (r#"flag = "ACME_EAGER""#, r#"text = "eager""#, "`code`"),
    ];
    for (right, wrong, message) in cases {
        scratch.write("acme.toml", ACME.replace(right, wrong));
        scratch.run("run w.toml --lineup lineup.toml").exits(2).says(message).says("acme.toml:24");
    }
}

#[test]
fn a_differing_kv_cache_precision_is_disclosed_and_does_not_fail_the_weights() {
    let scratch = acme();
    run_acmes(&scratch, &[("a", "ACME_WEIGHTS = 'f32', ACME_K = 'f16', ACME_V = 'q8_0'"), ("b", "")], "");
    let precision = scratch.check("precision");
    assert_eq!(precision["status"], "fair");
    assert_names(&precision["detail"], &["f32", "f16", "q8_0"]);
    assert_eq!(column(&scratch.found("disclosure"), "kv_precision"), json!(["K f16, V q8_0", "float32"]));
}

#[test]
fn flags_and_facts_are_disclosed_for_the_levels_that_had_them() {
    let scratch = acme();
    run_acmes(&scratch, &[("a", "")], "--restart --set arrival.users=[2,4] --set window.repeats=2");
    let disclosed = scratch.found("disclosure").remove(0);
    let flags: Vec<&str> = disclosed["flags"].as_str().unwrap().lines().collect();
    assert!(flags[0].ends_with("mock --port PORT --ttft 1ms --tpot 1ms;"), "{flags:?}");
    assert_eq!(flags.len(), 3, "{flags:?}");
    assert_names(&flags[1].into(), &["2 users", "--slots 2"]);
    assert_names(&flags[2].into(), &["4 users", "--slots 4"]);
    assert_names(&disclosed["batch_size"], &["2, 4"]);
    assert!(!disclosed["environment"].as_str().unwrap().contains('\n'), "{disclosed}");

    // An older run does not say which launch served which level.
    let mut manifest = scratch.json("run/manifest.json");
    for launch in manifest["engines"][0]["launches"].as_array_mut().unwrap() {
        let is_old = |key: &String| !["levels", "port", "facts", "build"].contains(&key.as_str());
        launch.as_object_mut().unwrap().retain(|key, _| is_old(key));
    }
    scratch.write("run/manifest.json", manifest.to_string());
    scratch.ok("report run");
    let disclosed = scratch.found("disclosure").remove(0);
    assert_names(&disclosed["batch_size"], &["2 ", "first launch"]);
    let flags: Vec<&str> = disclosed["flags"].as_str().unwrap().lines().skip(1).collect();
    assert!(flags.len() == 2 && flags[1].contains("launches") && flags[1].ends_with("--slots 4"), "{flags:?}");
}

#[test]
fn kv_sizes_that_change_with_the_level_are_given_with_their_level() {
    let scratch = acme();
    let sized = "[facts]\nkv_tokens = [{ flag = 'ACME_KV' }, { flag = 'ACME_SLOTS' }]";
    let engine = ACME.replace("[facts]", sized).replace("env = {", "env = { ACME_SLOTS = '{slots}000',");
    scratch.write("acme.toml", engine);
    run_acmes(&scratch, &[("a", "ACME_KV = '1000'"), ("b", "")], "--restart --set arrival.users=[1,2]");
    assert_eq!(scratch.check("kv_size")["status"], "unfair");
    assert_names(&scratch.check("kv_size")["detail"], &["2 users", "1,000", "2,000"]);
}

#[test]
fn compare_matches_launches_by_their_level() {
    let scratch = acme();
    let differences = |before: &str, after: &str| {
        for (name, flags) in [("before", before), ("after", after)] {
            let _ = std::fs::remove_dir_all(scratch.path(name));
            run_acmes(&scratch, &[("a", "")], flags);
            std::fs::rename(scratch.path("run"), scratch.path(name)).unwrap();
        }
        let mut all = scratch.run("compare before after --json").json()["differences"].take();
        all.as_array_mut().unwrap().retain(|difference| difference["what"].as_str().unwrap().starts_with("a "));
        all
    };
    // The first launches differ, and those of the level that both runs have do not.
    assert_eq!(differences("--restart --set arrival.users=[1,4]", "--restart --set arrival.users=[2,4]"), json!([]));
    // The first launches are alike, and the later ones are not.
    assert_eq!(
        differences("--set arrival.users=[4,2]", "--restart --set arrival.users=[4,2]"),
        json!([
            {"what": "a batch_tokens at 2 users", "before": "4", "after": "2"},
            {"what": "a command at 2 users", "before": "--slots 4", "after": "--slots 2"},
        ])
    );
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn conda_forges_llama_cpp_lacks_the_vector_instructions_of_this_cpu_whether_launched_or_attached() {
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    assert!(cpu.contains(" avx2"), "the test engines need a CPU with AVX2");
    let missing: &[&str] = if cpu.contains(" avx512f") { &["AVX2", "AVX-512"] } else { &["AVX2"] };
    let llama = installed::entry("llama.cpp");
    let (program, model) = (installed::program(&llama), installed::model(&llama));

    let scratch = Scratch::new().with_workload();
    // Without a log line, the library is the only evidence.
    let args = "['-t', '1', '-lv', '1', '--device', 'none']";
    let entry = format!("[[engine]]\nkind = 'llama.cpp'\ncommand = [{program:?}]\nmodel = {model:?}\nargs = {args}");
    scratch.write("lineup.toml", entry);
    scratch.ok("run w.toml --out run --lineup lineup.toml");
    let assert_lacks_vector_instructions = || {
        let mut found = build(&scratch);
        // On a machine with a GPU, `--device none` is a handicap too.
        found[1].as_array_mut().unwrap().retain(|handicap| handicap[1] != "an unused GPU");
        assert_eq!(found, json!(["unfair", [["llama.cpp", "missing vector instructions"]]]));
        scratch.assert_warning("unfair", &[missing, &["-DGGML_NATIVE=ON"]].concat());
    };
    assert_lacks_vector_instructions();
    assert_names(&scratch.check("build")["detail"], &["has none of", "debug build"]);

    let server = installed::serve(Command::new(program).args(["-m", model, "-t", "1", "--device", "none"]));
    scratch.replay(&server.url, "").exits(0);
    assert_lacks_vector_instructions();
}
