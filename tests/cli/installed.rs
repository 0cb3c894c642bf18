//! The real engines that `scripts/test` installs, with the tiny model.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::harness::{Scratch, Server, eventually};

/// A variable that `scripts/test` or `scripts/test-slow` sets.
pub fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; docs/setup.md says how to run this test"))
}

fn lineup() -> toml::Table {
    std::fs::read_to_string(variable("ABREAST_TEST_LINEUP")).unwrap().parse().unwrap()
}

/// The `[[engine]]` table of this kind, pinned to its half of the cores.
pub fn pinned_entry(kind: &str) -> toml::Table {
    let lineup = lineup();
    let mut entries = lineup["engine"].as_array().unwrap().iter();
    entries.find(|entry| entry["kind"].as_str() == Some(kind)).unwrap().as_table().unwrap().clone()
}

/// Not pinned, so that the engines of two tests can use different cores.
pub fn entry(kind: &str) -> toml::Table {
    let mut entry = pinned_entry(kind);
    entry.remove("cpus");
    entry
}

/// Runs vLLM's worker inside its EngineCore process, as on a single GPU. Each process spends ten seconds on imports,
/// so vLLM then starts a third sooner.
pub fn without_worker_process(mut vllm: toml::Table) -> toml::Table {
    vllm["env"].as_table_mut().unwrap().insert("VLLM_ENABLE_V1_MULTIPROCESSING".into(), "0".into());
    vllm
}

pub fn program(entry: &toml::Table) -> &Path {
    Path::new(entry["command"][0].as_str().unwrap())
}

pub fn model(entry: &toml::Table) -> &str {
    entry["model"].as_str().unwrap()
}

pub fn arguments(entry: &toml::Table) -> impl Iterator<Item = &str> {
    entry["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap())
}

/// Writes `lineup.toml` with these engines.
pub fn write_lineup(scratch: &Scratch, entries: Vec<toml::Table>) {
    let mut lineup = lineup();
    lineup["engine"] = entries.into();
    scratch.write("lineup.toml", lineup.to_string());
}

/// Writes `lineup.toml` with llama.cpp and vLLM.
pub fn write_lineup_of_both(scratch: &Scratch) {
    write_lineup(scratch, vec![entry("llama.cpp"), without_worker_process(entry("vllm"))]);
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Starts a server that takes `--port` and answers `/health`.
pub fn serve(command: &mut Command) -> Server {
    let port = free_port();
    command.args(["--port", &port.to_string()]).stdout(Stdio::null()).stderr(Stdio::null());
    let mut server = Server { child: command.spawn().unwrap(), url: format!("http://127.0.0.1:{port}") };
    wait_until_healthy(&mut server.child, port);
    server
}

pub fn wait_until_healthy(server: &mut Child, port: u16) {
    let health = || {
        let mut socket = TcpStream::connect(("127.0.0.1", port))?;
        socket.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?;
        std::io::read_to_string(socket)
    };
    eventually("a healthy server", || {
        assert_eq!(server.try_wait().unwrap(), None, "the server ended while it started");
        health().is_ok_and(|answer| answer.starts_with("HTTP/1.1 200"))
    });
}
