//! Streams over a real socket: the awkward ones, the endless ones, and the times that their tokens are given.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Scratch, column, int, project_path, signal};
use crate::scripted::{Peer, Scripted};

/// In KiB of data. Address space would count what threads reserve and never use.
const MEMORY_CAP: &str = "-d 800000";

fn monotonic_ns() -> i64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}

fn play(script: &Value, piece_bytes: usize, peer: &mut Peer) -> std::io::Result<()> {
    peer.begin(script["status"].as_u64().unwrap())?;
    for write in script["writes"].as_array().unwrap() {
        let from_hex = |hex: &str| {
            (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect::<Vec<_>>()
        };
        let bytes = write["hex"].as_str().map_or_else(|| write["text"].as_str().unwrap().into(), from_hex);
        bytes.chunks(piece_bytes).try_for_each(|piece| peer.chunk(piece))?;
    }
    match script["end"].as_str().unwrap() {
        "close" => peer.chunk(""),
        "hang" => peer.hang(),
        _ => Ok(()),
    }
}

#[test]
fn every_awkward_stream_is_read_correctly_whole_and_in_pieces() {
    let scratch = Scratch::new().with_workload();
    let files = std::fs::read_dir(project_path("tests/fixtures/streams")).unwrap();
    let scripts: Vec<Value> =
        files.map(|file| serde_json::from_slice(&std::fs::read(file.unwrap().path()).unwrap()).unwrap()).collect();
    let (served, count) = (scripts.clone(), scripts.len());
    let server = Scripted::start(move |asked, peer| match asked.index() {
        Some(index) => play(&served[index % count], [usize::MAX, 7][index / count], peer),
        None => Ok(()),
    });
    let flags = format!("--set window.requests={0} --set arrival.users={0} --set stall_timeout=5s", 2 * count);
    scratch.replay(&server.url, &flags).exits(0).says("n_prompt_tokens = 700, n_ctx = 512");
    let rows = scratch.requests("openai");
    assert_eq!(rows.len(), 52);
    for (row, script) in rows.iter().zip(scripts.iter().cycle()) {
        for name in ["outcome", "output_tokens", "input_tokens", "cached_tokens"] {
            assert_eq!(row[name], script["expect"][name], "{name} of: {}", script["about"]);
        }
        assert_eq!(row["first_token_ns"].is_null(), script["expect"]["first_token_write"].is_null(), "{row}");
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux stamps what it receives")]
fn a_token_has_the_time_of_its_arrival_even_if_abreast_is_not_running_then() {
    let scratch = Scratch::new().with_workload();
    let ((tell_pid, pid), written) = (mpsc::channel(), Arc::new(Mutex::new(0..0)));
    let (pid, noted) = (Mutex::new(pid), written.clone());
    let server = Scripted::start(move |asked, peer| {
        if !asked.is_load() {
            return Ok(());
        }
        let pid = pid.lock().unwrap().recv().unwrap();
        peer.begin(200)?;
        signal(pid, Signal::STOP);
        let before = monotonic_ns();
        peer.token(" a")?;
        std::thread::sleep(Duration::from_millis(200));
        *noted.lock().unwrap() = before..monotonic_ns();
        std::thread::sleep(Duration::from_millis(200));
        signal(pid, Signal::CONT);
        // Silence, so that nothing later can share the token's read.
        peer.hang()
    });
    let run = scratch
        .start(&format!("run w.toml --out run --engine {} --set window.requests=1 --set stall_timeout=3s", server.url));
    tell_pid.send(run.pid()).unwrap();
    run.wait().exits(3);
    let manifest = scratch.json("run/manifest.json");
    let stamp = int(&manifest["epoch"]["monotonic_ns"]) + int(&scratch.table("run/tokens.parquet")[0]["time_ns"]);
    let written = written.lock().unwrap().clone();
    // The kernel's clock is converted through a reading of two others, which costs some microseconds.
    assert!(written.contains(&(stamp + 200_000)), "{stamp} is outside {written:?}");
    assert_eq!(manifest["clock"], "kernel");
}

#[test]
fn an_endless_stream_is_cut_at_a_stated_limit_and_memory_stays_bounded() {
    let scratch = Scratch::new().with_workload();
    let server = Scripted::start(|asked, peer| {
        let event = |text: &str| format!("data: {{\"choices\":[{{\"text\":\"{text}\"}}]}}\n\n");
        let (status, unit) = match asked.index() {
            Some(0) => (200, "x".repeat(1 << 16)),
            Some(1) => (200, event("a").repeat(100)),
            Some(2) => (200, ": still here\n\ndata: {\"choices\":[]}\n\n".to_owned()),
            Some(3) => (500, "x".repeat(1 << 16)),
            Some(4) => (200, event(&"x".repeat(1 << 22))),
            _ => return Ok(()),
        };
        peer.begin(status)?;
        loop {
            peer.chunk(&unit)?;
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    let flags = "--set window.requests=6 --set arrival.users=6 --set stall_timeout=8s --set keep_text=true";
    scratch.run_limited(MEMORY_CAP, &format!("run w.toml --out run --engine {} {flags}", server.url)).exits(0);
    let rows = scratch.requests("openai");
    let outcomes = ["protocol_error", "protocol_error", "timeout", "http_error", "protocol_error", "ok"];
    assert_eq!(column(&rows, "outcome"), json!(outcomes));
    for (row, limit) in rows.iter().zip(["16 MiB", "16384", "no token", "HTTP 500", "64 MiB"]) {
        assert!(row["error"].as_str().unwrap().contains(limit), "{}", row["error"]);
    }
}

#[test]
fn huge_or_deep_json_costs_one_request_at_most() {
    let scratch = Scratch::new().with_workload();
    let server = Scripted::start(|asked, peer| {
        let deep = || "[".repeat(200_000) + &"]".repeat(200_000);
        let event = match asked.index() {
            Some(0) => format!("{{\"extra\":{},\"choices\":[{{\"text\":\"a\"}}]}}", deep()),
            Some(1) => format!("{{\"error\":{}}}", deep()),
            Some(2) => format!("{{\"error\":[{}0]}}", "0,".repeat(7_000_000)),
            Some(3) => return peer.raw(b"SSH-2.0-not-http\r\n\r\n"),
            _ => return Ok(()),
        };
        peer.begin(200).and_then(|()| peer.chunk(format!("data: {event}\n\n"))).and_then(|()| peer.finish())
    });
    scratch.run_limited(MEMORY_CAP, &format!("run w.toml --out run --engine {}", server.url)).exits(0);
    let outcomes = column(&scratch.requests("openai"), "outcome");
    assert_eq!(outcomes, json!(["ok", "engine_error", "engine_error", "protocol_error"]));
}

#[test]
fn an_endless_page_is_refused_and_harms_no_request() {
    let scratch = Scratch::new().with_workload();
    let endless_at = |path: &'static str| {
        Scripted::start(move |asked, peer| {
            if asked.path != path {
                return Ok(());
            }
            peer.begin(200)?;
            loop {
                peer.chunk("a 1\n".repeat(1 << 14))?;
            }
        })
    };
    let run =
        |server: Scripted| scratch.run_limited(MEMORY_CAP, &format!("run w.toml --out run --engine {}", server.url));
    run(endless_at("/v1/models")).exits(3).says("8 MiB");
    run(endless_at("/metrics")).exits(0);
    assert_eq!(column(&scratch.requests("openai"), "outcome"), json!(vec!["ok"; 4]));
}
