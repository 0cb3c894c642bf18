//! "Repeat this run": the files and the command that a report shows are saved and run as a reader would.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::{BINARY, Output, Scratch, project_path};
use crate::page::example;

/// The text under each heading of the section.
fn shown(scratch: &Scratch, run: &str) -> BTreeMap<String, String> {
    let markdown = scratch.read(&format!("{run}/report.md"));
    let parts = markdown.split_once("\n## Repeat this run").unwrap().1.split("\n### ").skip(1);
    let file = |part: &str| {
        let lines: Vec<&str> = part.lines().filter_map(|line| line.strip_prefix("    ")).collect();
        (part.lines().next().unwrap().to_owned(), lines.join("\n"))
    };
    parts.map(file).collect()
}

/// A new folder with the files that the report shows.
fn saved(shown: &BTreeMap<String, String>) -> Scratch {
    let folder = Scratch::new();
    shown.iter().for_each(|(name, text)| folder.write(name, text));
    folder
}

/// Runs a command in a shell into `run`, with abreast and the folder itself on `PATH`. Returns the manifest.
fn run_in_shell(folder: &Scratch, command: &str) -> Value {
    let programs = std::path::Path::new(BINARY).parent().unwrap().display();
    let path = format!("{programs}:{}:{}", folder.path("").display(), std::env::var("PATH").unwrap());
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &format!("{command} --out run")]).current_dir(folder.path("")).env("PATH", path);
    Output::of(shell.env_remove("ABREAST_API_KEY")).exits(0);
    folder.json("run/manifest.json")
}

/// The flags of each launch, without the port.
fn launch_flags(manifest: &Value) -> Vec<String> {
    let launches =
        manifest["engines"].as_array().unwrap().iter().flat_map(|engine| engine["launches"].as_array().unwrap());
    let flags = |launch: &Value| {
        json!(launch["command"].as_array().unwrap()[1..]).to_string().replace(&launch["port"].to_string(), "")
    };
    launches.map(flags).collect()
}

const CASES: &str = r#"
seed = 7
lengths = { input = { dist = "uniform", min = 20, max = 40 }, output = 4 }
window = { requests = 3, duration = "60s" }
request.body = { stop = ["'\"\n[[case]]"] }
request.headers = { X-Team = "header-secret" }
[[case]]
name = "it's closed"
arrival.users = [1, 2]
[[case]]
name = "open"
arrival = { process = "gamma", rate = 200, cv = 2 }
"#;

const LINEUP: &str = r#"
kv_tokens = 2048
[[engine]]
name = 'a "quoted" name'
kind = "mock"
args = ["--ttft", "1ms", "--tpot", "1ms", "--slots", 3]
env = { OMP_NUM_THREADS = 2, DATABASE = "variable-secret" }
[[engine]]
kind = "mock"
model = "./weights/small.gguf"
command = ["bin/my-engine"]
args = ["--kv-tokens", 1024, "--ttft", "1ms", "--tpot", "1ms"]
"#;

#[test]
fn a_launched_run_is_repeated_without_its_paths_and_secrets_even_if_its_lineup_was_not_stored() {
    let scratch = Scratch::new();
    ["weights", "bin"].iter().for_each(|folder| std::fs::create_dir(scratch.path(folder)).unwrap());
    scratch.write("weights/small.gguf", "");
    std::os::unix::fs::symlink(BINARY, scratch.path("bin/my-engine")).unwrap();
    scratch.write("cases.toml", CASES);
    scratch.write("mine.toml", LINEUP);
    let lineup = scratch.path("mine.toml");
    scratch
        .ok(&format!("run cases.toml --lineup {} --set lengths.output=5 --mode alternate --out run", lineup.display()));
    let original = scratch.json("run/manifest.json");

    let mut older = original.clone();
    older["kv_tokens"] = Value::Null;
    older["engines"].as_array_mut().unwrap().iter_mut().for_each(|engine| engine["entry"] = Value::Null);
    for manifest in [&original, &older] {
        scratch.write("run/manifest.json", manifest.to_string());
        scratch.ok("report run");
        let page = scratch.read("run/report.html");
        let page = page.split_once("<section id=\"method\">").unwrap().1;
        for private in [scratch.path("").to_str().unwrap(), BINARY, "-secret"] {
            assert!(!page.contains(private), "{private}");
        }
        let files = shown(&scratch, "run");
        let reader = saved(&files);
        reader.write("small.gguf", "");
        std::os::unix::fs::symlink(BINARY, reader.path("my-engine")).unwrap();
        let repeated = run_in_shell(&reader, &files["Command"]);
        for key in ["/title", "/plan_digest", "/workloads", "/mode", "/engines/0/name", "/engines/0/launches/0/env"] {
            assert_eq!(repeated.pointer(key).unwrap(), original.pointer(key).unwrap(), "{key}");
        }
        assert_eq!(launch_flags(&repeated), launch_flags(&original), "{files:?}");
    }
}

#[test]
fn a_recording_on_a_running_engine_is_repeated() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    scratch.write("traffic.csv", "timestamp,input_length,output_length\n0,20,3\n0.01,30,2\n0.02,25,4\n");
    let recording = scratch.path("traffic.csv");
    scratch.ok(&format!(
        "run {} --engine mine={} --set recording.time_unit=s --set recording.speed=[2,4] --out run",
        recording.display(),
        mock.url
    ));
    assert!(!scratch.read("run/report.html").contains(scratch.path("").to_str().unwrap()));
    assert!(scratch.read("run/charts/throughput.svg").contains("Replay speed"));
    let files = shown(&scratch, "run");
    let reader = saved(&files);
    std::fs::copy(recording, reader.path("traffic.csv")).unwrap();
    let (repeated, original) = (run_in_shell(&reader, &files["Command"]), scratch.json("run/manifest.json"));
    for key in ["/plan_digest", "/workloads/0/recording/speed", "/engines/0/name", "/engines/0/url"] {
        assert_eq!(repeated.pointer(key).unwrap(), original.pointer(key).unwrap(), "{key}");
    }
}

#[test]
fn a_matrix_that_was_run_from_flags_is_repeated() {
    let scratch = Scratch::new();
    scratch.write(
        "l.toml",
        "[[engine]]\nkind = 'mock'\nargs = ['--ttft', '1ms']\nvary = { --tpot = ['never starts', '2ms', '1ms'], --hide = [false] }",
    );
    scratch.ok("run --lineup l.toml --input-len 20 --output-len 3 --concurrency 2 --num-prompts 2 --percentiles 99.9 --out run");
    let files = shown(&scratch, "run");
    let (repeated, original) = (run_in_shell(&saved(&files), &files["Command"]), scratch.json("run/manifest.json"));
    for key in ["plan_digest", "workloads", "matrices", "mode", "percentiles"] {
        assert_eq!(repeated[key], original[key], "{key}");
    }
    assert_eq!(launch_flags(&repeated), launch_flags(&original));
}

#[test]
fn a_trace_is_repeated_with_its_prompt() {
    let scratch = Scratch::new().with_mocks(&[("a", "--ttft 1ms --tpot 1ms")]);
    let prompt = "--it's $(touch planted); `id`";
    Output::of(scratch.command("trace --lineup mocks.toml --out run --prompt").arg(prompt)).exits(0);
    let files = shown(&scratch, "run");
    let in_the_file = files["trace.toml"].lines().next().unwrap().strip_prefix("# ").unwrap();
    for command in [&files["Command"], in_the_file] {
        assert_eq!(run_in_shell(&saved(&files), command)["workloads"][0]["prompts"]["texts"], json!([prompt]));
    }
}

#[test]
fn a_run_of_the_first_release_is_repeated() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    scratch.ok(&format!("report '{}' --out run", project_path("tests/fixtures/format-1/finished").display()));
    let (original, mut files) = (scratch.json("run/manifest.json"), shown(&scratch, "run"));
    let lineup = files["lineup.toml"].replace(original["engines"][0]["url"].as_str().unwrap(), &mock.url);
    assert!(lineup.contains(&mock.url));
    files.insert("lineup.toml".into(), lineup);
    assert_eq!(run_in_shell(&saved(&files), &files["Command"])["workloads"], original["workloads"]);
}

#[test]
fn the_example_study_shows_the_lineup_that_it_was_run_with_and_its_workloads() {
    let scratch = example();
    let files = shown(&scratch, "run");
    assert_eq!(files["Command"], "abreast study --quick --lineup lineup.toml");
    let mut lineup: Value = toml::from_str(&files["lineup.toml"]).unwrap();
    let variables = lineup["engine"][1].as_object_mut().unwrap().remove("env").unwrap();
    assert!(variables["OMP_NUM_THREADS"] == "1" && variables["VLLM_NO_USAGE_STATS"].is_null(), "{variables}");
    let expected = json!({"kv_tokens": 16384, "engine": [
        {"name": "llama.cpp", "kind": "llama.cpp", "model": "smol-f32.gguf", "command": ["llama-server"],
         "args": ["-t", "1"], "cpus": "0"},
        {"name": "vllm", "kind": "vllm", "model": "smol", "command": ["vllm"],
         "args": ["--dtype", "float32", "--kv-cache-memory-bytes", "766771200"], "cpus": "1"},
    ]});
    assert_eq!(lineup, expected);

    let mock = scratch.mock("--ttft 1ms --tpot 0s --prefill-per-token 0s");
    let levels = scratch.json("run/manifest.json")["levels"].take();
    let folder = saved(&files);
    for experiment in ["greedy", "depth", "exhaustion", "trace"] {
        folder.ok(&format!("inspect {experiment}.toml"));
    }
    for experiment in ["scaling", "reuse"] {
        let repeated = run_in_shell(&saved(&files), &format!("abreast run {experiment}.toml --engine {}", mock.url));
        let sent = |levels: &Value| {
            let own = levels.as_array().unwrap().iter().filter(|level| level["experiment"] == experiment);
            own.map(|level| [&level["label"], &level["digest"]].map(Value::clone)).collect::<Vec<_>>()
        };
        assert_eq!(sent(&repeated["levels"]), sent(&levels));
    }
}

#[test]
#[ignore = "needs Chromium; run scripts/test"]
fn in_a_browser_the_buttons_of_a_page_on_disk_copy_its_files() {
    let scratch = Scratch::new().with_workload().with_mocks(&[("<a & b>", "--tpot 1ms")]);
    scratch.ok("run w.toml --lineup mocks.toml --out run");
    let files = shown(&scratch, "run");
    let copied = &scratch.browse("run/report.html", &["--input"])["keyboard"]["copied"];
    assert_eq!(copied, &json!([files["lineup.toml"], files["w.toml"], files["Command"]]));
}
