//! Engines on the two GPUs of a stand-in for NVML.
#![cfg(target_os = "linux")]

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{BINARY, Output, Scratch, column, project_path};
use crate::installed;

/// Starts the mock on a GPU, and fails as vLLM does if that GPU's memory is in use.
const ENGINE: &str = r#"
    file=gpu${GPU:-${CUDA_VISIBLE_DEVICES:-0}}
    [ -e $file ] && { echo "out of memory on $file"; exit 1; }
    echo $$ > $file
    exec "$@"
"#;

/// Compiles the stand-in into the scratch folder, which a command then needs in `LD_LIBRARY_PATH`.
pub fn build_nvml(scratch: &Scratch) {
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).arg(scratch.path("libnvidia-ml.so.1"));
    Output::of(compiler.arg(project_path("tests/fixtures/standins/nvml.c"))).exits(0);
}

/// With the library, and `l.toml`: these keys, and engines `a` and `b` with a key each.
pub fn machine(keys: &str, [of_a, of_b]: [&str; 2]) -> Scratch {
    let scratch = Scratch::new().with_workload();
    build_nvml(&scratch);
    scratch.write("engine", ENGINE);
    let args = "[['mock', '--ttft', '1ms', '--tpot', '1ms'], ['--port', '{port}']]";
    scratch.write("kind.toml", format!("[launch]\ncommand = ['sh', 'engine', '{BINARY}']\nargs = {args}"));
    let entry = |name, key| format!("[[engine]]\nname = '{name}'\nkind = 'kind.toml'\n{key}\n");
    scratch.write("l.toml", format!("{keys}\n{}{}", entry("a", of_a), entry("b", of_b)));
    scratch
}

pub fn run(scratch: &Scratch, line: &str) -> Output {
    Output::of(scratch.command(line).env("LD_LIBRARY_PATH", scratch.path("")).env_remove("CUDA_VISIBLE_DEVICES"))
}

fn mode_and_exclusive(scratch: &Scratch) -> Value {
    let manifest = scratch.json("run/manifest.json");
    json!([manifest["mode"], manifest["exclusive"]])
}

/// Each engine's GPU, their number, and whether it drew the 300 W of GPU 1.
fn disclosed_gpus(scratch: &Scratch) -> Value {
    let gpus = |engine: &Value| {
        json!([engine["gpu"], engine["gpu_count"], engine["gpu_power"].as_str().map(|power| power.starts_with("300"))])
    };
    scratch.found("disclosure").iter().map(gpus).collect()
}

#[test]
fn engines_that_would_share_a_gpu_take_turns_unasked_and_wait_for_its_memory() {
    let study = "study --quick --only greedy --set greedy.lengths.output=3";
    for command in ["run w.toml --repeats 2", "trace", study] {
        let scratch = machine("", ["", ""]);
        run(&scratch, &format!("{command} --lineup l.toml --out run")).exits(0).says("GPU 0").says("exclusive = false");
        assert_eq!(mode_and_exclusive(&scratch), json!(["alternate", true]), "{command}");
        assert!(scratch.read("run/report.md").contains("exclusive = true"));
    }
}

#[test]
fn the_user_can_keep_engines_up_together_on_one_gpu() {
    for (keys, flags) in [("exclusive = false", ""), ("", "--mode together")] {
        let scratch = machine(keys, ["", "command = ['sh', 'later']"]);
        scratch.write("later", format!("until [ -e gpu0 ]; do sleep 0.1; done; exec sh engine '{BINARY}' \"$@\""));
        run(&scratch, &format!("run w.toml --lineup l.toml {flags}")).exits(3).says("out of memory on gpu0");
    }
}

#[test]
fn engines_on_their_own_gpus_run_together_each_with_its_own_figures() {
    // In the second lineup, only the running engine shows which GPU it takes.
    for keys in [["env.CUDA_VISIBLE_DEVICES = 0", "env.CUDA_VISIBLE_DEVICES = 1"], ["", "env.GPU = 1"]] {
        let scratch = machine("", keys);
        run(
            &scratch,
            "run w.toml --lineup l.toml --out run --duration 2s --num-prompts 100000 --set scrape_interval=100ms",
        )
        .exits(0);
        assert_eq!(mode_and_exclusive(&scratch), json!(["together", null]));
        assert_eq!(disclosed_gpus(&scratch), json!([["Card 0", "1", false], ["Card 1", "1", true]]));
    }
}

#[test]
fn an_attached_engine_has_the_figures_of_its_own_gpu_only() {
    let scratch = machine("", ["", ""]);
    let serve = |gpu: &str| {
        let mut command = Command::new("sh");
        installed::serve(command.args(["engine", BINARY, "mock"]).env("GPU", gpu).current_dir(scratch.path("")))
    };
    let servers = [serve("1"), serve("0"), scratch.mock("")];
    let entry = |url: &String| format!("[[engine]]\nkind = 'openai'\nurl = '{url}'\n");
    scratch.write("l.toml", servers.iter().map(|server| entry(&server.url)).collect::<String>());
    run(
        &scratch,
        "run w.toml --lineup l.toml --out run --duration 2s --num-prompts 100000 --set scrape_interval=100ms",
    )
    .exits(0);
    assert_eq!(disclosed_gpus(&scratch), json!([["Card 1", "1", true], ["Card 0", "1", false], [null, null, null]]));
}

#[test]
fn an_exclusive_lineup_has_one_engine_up_without_any_gpu() {
    let scratch = Scratch::new().with_workload();
    // The second of two engines on one port could not start.
    let entry = format!("{{ kind = 'mock', args = ['--port', {}] }}", installed::free_port());
    scratch.write("l.toml", format!("exclusive = true\nengine = [{entry}, {entry}]"));
    scratch.ok("run w.toml --lineup l.toml --out run");
    assert_eq!(column(&scratch.table("run/requests.parquet"), "outcome"), json!(vec!["ok"; 8]));
    scratch.run("run w.toml --lineup l.toml --mode together").exits(2).says("exclusive = true");
}
