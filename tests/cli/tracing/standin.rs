//! Probes in a Python stand-in that runs its batches as vLLM does on a GPU.

use std::process::Stdio;

use crate::harness::{Scratch, Server, eventually, int, project_path};
use crate::installed;

/// With the stand-in's files, and `start`: a script that runs it with its own arguments.
fn with_standin() -> Scratch {
    let scratch = Scratch::new();
    for name in ["async_engine.py", "async_engine.toml"] {
        std::fs::copy(project_path("tests/fixtures/standins").join(name), scratch.path(name)).unwrap();
    }
    let python = installed::variable("ABREAST_TEST_PROBE_PYTHON");
    scratch.write("start", format!("'{python}' -c 'import async_engine; async_engine.main()' \"$@\""));
    scratch
}

/// How long the traced request's prefill took in each engine, by its spans.
fn prefill_ms(scratch: &Scratch) -> Vec<i64> {
    let prefill = |path: &serde_json::Value| {
        assert_eq!(path["evidence"], "probes", "{path}");
        let stages = path["stages"]["stages"].as_array().unwrap();
        int(&stages.iter().find(|time| time["stage"] == "prefill").unwrap()["time_ns"]) / 1_000_000
    };
    scratch.found("slowest").iter().map(prefill).collect()
}

#[test]
#[ignore = "needs Python 3.12"]
fn a_prefill_keeps_its_time_when_the_next_batch_is_started_before_it_ends() {
    let scratch = with_standin();
    let entry = |depth| format!("{{ kind = 'async_engine.toml', command = ['sh', 'start'], args = [{depth}] }}");
    scratch.write("l.toml", format!("engine = [{}, {}]", entry(1), entry(2)));
    scratch.ok("trace --lineup l.toml --out run");
    let prefills = prefill_ms(&scratch);
    // It takes 400 ms, of which a loaded machine may spend some between two calls.
    assert!(prefills.len() == 2 && prefills.iter().all(|ms| *ms > 200), "{prefills:?}");
}

#[test]
#[ignore = "needs Python 3.12"]
#[cfg(target_os = "linux")]
fn the_probes_of_an_engine_are_found_though_its_command_does_not_show_its_port() {
    let scratch = with_standin();
    let port = installed::free_port();
    scratch.write("wrapper", format!("exec {}", scratch.read("start").replace("\"$@\"", &format!("{port} 1"))));
    let mut command = scratch.command("probe --kind async_engine.toml -- sh wrapper");
    let child = command.env("TMPDIR", scratch.path("")).stderr(Stdio::null()).spawn().unwrap();
    let engine = Server { child, url: format!("127.0.0.1:{port}") };
    eventually("the engine to listen", || std::net::TcpStream::connect(&engine.url).is_ok());
    scratch.ok(&format!("trace --engine {} --out run", engine.url));
    assert!(prefill_ms(&scratch)[0] > 200);
}
