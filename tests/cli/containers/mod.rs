//! Engines in containers: the mock under a stand-in for Docker here, and llama.cpp under the real Podman in `podman`.
#![cfg(target_os = "linux")]

mod podman;

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{BINARY, Output, Scratch, Server, Started, assert_names, eventually, is_alive, project_path};

/// A folder with stand-ins for `docker` and `podman`, their daemon, and `l.toml` with one engine.
struct Machine {
    _daemon: Server,
    scratch: Scratch,
}

impl Machine {
    fn with_entry(keys: &str) -> Machine {
        let scratch = Scratch::new().with_workload();
        std::fs::create_dir_all(scratch.path("bin")).unwrap();
        for name in ["bin/docker", "bin/podman"] {
            std::os::unix::fs::symlink(project_path("tests/fixtures/standins/docker.sh"), scratch.path(name)).unwrap();
        }
        // As in llama.cpp's images, the engine's program is not on PATH.
        std::os::unix::fs::symlink(BINARY, scratch.path("server")).unwrap();
        scratch.write("entrypoint", scratch.path("server").to_str().unwrap());
        let args = "[['mock', '--ttft', '1ms', '--tpot', '1ms'], ['--port', '{port}']]";
        scratch.write("kind.toml", format!("[launch]\ncommand = ['server']\nargs = {args}"));
        scratch.write("l.toml", format!("[[engine]]\nname = 'a'\nkind = 'kind.toml'\n{keys}"));
        let daemon = Command::new(scratch.path("bin/docker")).arg("daemon").current_dir(scratch.path("")).spawn();
        Machine { _daemon: Server { child: daemon.unwrap(), url: String::new() }, scratch }
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = self.scratch.command(&format!("run w.toml --lineup l.toml --out run {flags}"));
        command.env("PATH", format!("{}:{}", self.scratch.path("bin").display(), std::env::var("PATH").unwrap()));
        command
    }

    fn run(&self) -> Output {
        Output::of(&mut self.command("--duration 2s --num-prompts 100000 --set scrape_interval=100ms"))
    }

    /// The words of the first call that starts with these.
    fn call(&self, start: &str) -> Value {
        self.scratch.read("calls").lines().find(|call| call.starts_with(start)).into()
    }

    /// The first process of each container that is running.
    fn containers(&self) -> Vec<u32> {
        let files = std::fs::read_dir(self.scratch.path("")).unwrap().map(|entry| entry.unwrap().path());
        let pid_files = files.filter(|path| path.extension().is_some_and(|extension| extension == "pid"));
        pid_files.filter_map(|path| std::fs::read_to_string(path).ok()?.trim().parse().ok()).collect()
    }

    fn start_long_run(&self) -> (Started, u32) {
        let run = Started::of(&mut self.command("--duration 10m --num-prompts 1000000"));
        self.scratch.await_journal("run", r#""outcome":"ok""#, 1);
        (run, self.containers()[0])
    }
}

fn disclosed(scratch: &Scratch, item: &str) -> Value {
    scratch.found("disclosure")[0][item].take()
}

#[test]
fn an_image_is_launched_with_its_model_and_flags_and_is_measured_and_removed() {
    let machine = Machine::with_entry("image = 'engine'\nmodel = 'm.gguf'\ncontainer_args = ['--memory', '2g']");
    let scratch = &machine.scratch;
    scratch.write("m.gguf", "");
    machine.run().exits(0);
    let model = scratch.path("m.gguf").display().to_string();
    let entrypoint = format!("--entrypoint={} engine mock ", scratch.read("entrypoint"));
    let mount = format!("source={model},target={model},readonly");
    assert_names(&machine.call("docker run"), &["--network=host", "--memory 2g", &mount, &entrypoint]);
    assert_eq!(disclosed(scratch, "container"), "docker, engine (0123456789ab)");
    // The engine is the daemon's child, and it has more resident memory than a shell.
    let resident = &scratch.found("results")[0]["gauges"]["memory_bytes"]["max"];
    assert!(resident.as_f64().unwrap() > 4e6, "{resident}");
    assert_eq!(machine.containers(), [0; 0]);
    assert!(machine.call("docker rm").is_string());
    assert!(scratch.read("run/report.md").contains("image = \"engine\""));
}

#[test]
fn a_container_gets_its_variables_without_a_secret_on_a_command_line_and_is_gone_after_kill_9() {
    let env = "env = { OMP_NUM_THREADS = 3, HF_TOKEN = 'hf_planted1', DOCKER_PASSWORD = 'hf_planted2', HOME = '/in' }";
    let machine = Machine::with_entry(&format!("image = 'engine'\n{env}"));
    let (run, engine) = machine.start_long_run();
    let environment = std::fs::read_to_string(format!("/proc/{engine}/environ")).unwrap();
    let expected = ["OMP_NUM_THREADS=3", "HF_TOKEN=hf_planted1", "DOCKER_PASSWORD=hf_planted2", "HOME=/in"];
    assert_names(&json!(environment), &expected);
    assert!(run.descendants().iter().all(|(pid, words)| *pid != engine && !words.contains("hf_planted")));
    run.end_with(Signal::KILL);
    eventually("the container to end", || !is_alive(engine));
    for file in ["calls", "run/manifest.json"] {
        assert!(!machine.scratch.read(file).contains("hf_planted"), "{file}");
    }
}

#[test]
fn a_container_is_gone_when_its_supervisor_was_killed() {
    let machine = Machine::with_entry("image = 'engine'");
    let (run, engine) = machine.start_long_run();
    crate::harness::signal(run.descendants()[0].0, Signal::KILL);
    run.end_with(Signal::INT);
    assert!(!is_alive(engine));
}

#[test]
fn the_runtime_is_the_one_that_is_named_or_else_the_first_that_has_the_image() {
    for (keys, is_docker_down) in [("container = 'podman'", false), ("", true)] {
        let machine = Machine::with_entry(&format!("image = 'engine'\n{keys}"));
        if is_docker_down {
            machine.scratch.write("docker.down", "");
        }
        machine.run().exits(0);
        assert!(machine.call("podman run").is_string() && machine.call("docker run").is_null());
    }
}

#[test]
fn a_container_is_given_the_gpus_unless_its_own_flags_choose_devices() {
    for (keys, runtime, flag, is_given) in [
        ("", "docker", "--gpus=all", true),
        ("container = 'podman'", "podman", "--device=nvidia.com/gpu=all", true),
        ("env.CUDA_VISIBLE_DEVICES = ''", "docker", "--gpus=all", false),
        ("container_args = ['--gpus', 'device=1']", "docker", "--gpus=all", false),
    ] {
        let machine = Machine::with_entry(&format!("image = 'engine'\n{keys}"));
        crate::gpus::build_nvml(&machine.scratch);
        let mut command = machine.command("");
        Output::of(command.env("LD_LIBRARY_PATH", machine.scratch.path("")).env_remove("CUDA_VISIBLE_DEVICES"))
            .exits(0);
        assert_eq!(machine.call(&format!("{runtime} run")).as_str().unwrap().contains(flag), is_given, "{keys}");
    }
}

#[test]
fn a_container_on_another_kernel_has_no_figures_of_this_machines_processes() {
    let machine = Machine::with_entry("image = 'engine'");
    machine.scratch.write("in-a-vm", "");
    machine.run().exits(0).says("cannot be seen");
    assert_eq!(disclosed(&machine.scratch, "peak_memory"), Value::Null);
}

#[test]
fn a_command_that_is_a_containers_client_has_unknown_figures_also_behind_a_script() {
    for command in ["['docker', 'run', '--network=host', 'engine']", "['sh', 'start']"] {
        let machine = Machine::with_entry(&format!("command = {command}"));
        let scratch = &machine.scratch;
        scratch.write("start", "docker run --network=host engine \"$@\"");
        machine.run().exits(0).says("through docker").says("`image`");
        assert_eq!(["cpu_use", "peak_memory"].map(|item| disclosed(scratch, item)), [Value::Null, Value::Null]);
    }
}

#[test]
fn a_client_command_that_cannot_work_is_refused_or_explained() {
    let publishes =
        Machine::with_entry("command = ['docker', 'run', '-p', '80:80', 'engine']\nargs = ['--host', '127.0.0.1']");
    publishes.run().exits(2).says("127.0.0.1").says("`image`");
    assert_eq!(publishes.call("docker run"), Value::Null);
    Machine::with_entry("command = ['docker', 'run', 'engine', 'serve']").run().exits(3).says("`image`");
}

#[test]
fn a_missing_image_or_runtime_is_named_with_its_fix() {
    let machine = Machine::with_entry("image = 'absent:1'");
    machine.run().exits(3).says("No such image").says("docker pull absent:1");
    let machine = Machine::with_entry("image = 'engine'");
    Output::of(machine.command("").env("PATH", machine.scratch.path("")))
        .exits(3)
        .says("neither `docker` nor `podman`");
}

#[test]
fn a_wrong_container_key_is_refused_at_its_line() {
    for (keys, named) in [
        ("container = 'podman'", "needs an `image`"),
        ("container = 'lxc'\nimage = 'engine'", "podman"),
        ("image = '--privileged'", "not the name of an image"),
        ("container_args = ['--name=x']\nimage = 'engine'", "`--name`"),
        ("image = 'engine'\nurl = 'localhost:1'", "`url`"),
    ] {
        Machine::with_entry(keys).run().exits(2).says("l.toml:4").says(named);
    }
}
