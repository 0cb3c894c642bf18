//! Faults on abreast's own side: a kill, a full disk, too few files, and folders that are not its own.

use std::os::unix::fs::symlink;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Scratch, column, int, project_path};
use crate::scripted::Scripted;

/// Kills a run in which six requests have ended, and the seventh is open.
fn killed_run(scratch: &Scratch) {
    let mock = scratch.mock("--fault stall:7 --tpot 30ms");
    let run = scratch
        .start(&format!("run w.toml --out run --engine {} --set window.duration=1h --set arrival.users=1", mock.url));
    scratch.await_journal("run", ".l0.r0.6\"", 1);
    run.end_with(Signal::KILL);
}

fn completed(scratch: &Scratch, run: &str) -> Vec<Value> {
    scratch.table(&format!("{run}/requests.parquet")).into_iter().filter(|row| row["outcome"] == "ok").collect()
}

#[test]
fn report_recovers_a_killed_run_and_a_journal_cut_anywhere() {
    let scratch = Scratch::new().with_workload();
    killed_run(&scratch);
    scratch.ok("report run");
    scratch.assert_warning("partial", &["killed"]);
    let (rows, whole) = (scratch.requests("mock"), completed(&scratch, "run"));
    assert_eq!(column(&whole, "output_tokens"), json!(vec![10; 6]));
    assert!(rows.len() == 7 && rows[6]["end_ns"].is_null(), "{rows:?}");
    assert_eq!(scratch.json("run/summary.json")["results"][0]["requests"]["failed"], 0);
    let (journal, mut kept) = (std::fs::read(scratch.path("run/journal.bin")).unwrap(), Vec::new());
    for cut in [0, 5, 8, 11].into_iter().chain((1..=12).map(|twelfths| journal.len() * twelfths / 12 - 1)) {
        scratch.write("run/journal.bin", &journal[..cut]);
        scratch.ok(&format!("report run --out cut-{cut}"));
        let recovered = completed(&scratch, &format!("cut-{cut}"));
        assert_eq!(recovered, whole[..recovered.len()], "cut at {cut}");
        kept.push(recovered.len());
    }
    assert!(kept.is_sorted() && kept[0] == 0 && kept[15] > 0, "{kept:?}");
}

#[test]
fn damage_inside_a_journal_is_reported() {
    let scratch = Scratch::new().with_workload();
    killed_run(&scratch);
    let mut journal = std::fs::read(scratch.path("run/journal.bin")).unwrap();
    journal[20] ^= 1;
    scratch.write("run/journal.bin", &journal);
    scratch.ok("report run");
    scratch.assert_warning("partial", &["journal", "damaged"]);
}

#[test]
fn a_full_disk_stops_the_run_and_keeps_what_was_measured() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    // A limit on the size of files fails a write in its middle, as a full disk does. It counts blocks of 512 bytes.
    let line = format!("run w.toml --out run --engine {} --set window.duration=1h", mock.url);
    scratch.run_limited("-f 200", &line).exits(2).says("abreast report");
    scratch.ok("report run");
    assert_eq!(scratch.json("run/summary.json")["status"], "partial");
    let rows = completed(&scratch, "run");
    assert!(rows.len() > 20 && rows.iter().all(|row| row["output_tokens"] == 10), "{}", rows.len());
    assert!(scratch.table("run/tokens.parquet").len() >= 10 * rows.len());
}

#[test]
fn nothing_is_overwritten_and_nothing_is_sent_without_a_place_to_write() {
    let scratch = Scratch::new().with_workload();
    let server = Scripted::plain();
    scratch.replay(&server.url, "").exits(0);
    let (manifest, asked) = (scratch.read("run/manifest.json"), server.asked().len());
    let into = |out: &str| scratch.run(&format!("run w.toml --engine {} --out {out}", server.url)).exits(2);
    into("run").says("already");
    into(".").says("not empty");
    into("w.toml/run").says("w.toml/run");
    scratch.ok("report run --out copy");
    scratch.run("report copy --out run").exits(2).says("already");
    assert_eq!((scratch.read("run/manifest.json"), server.asked().len()), (manifest, asked));
}

#[test]
fn too_few_file_descriptors_are_found_before_the_run() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--tpot 100ms");
    let run = |limit, flags: &str| scratch.run_limited(limit, &format!("run w.toml --engine {} {flags}", mock.url));
    run("-n 64", "--set arrival.users=100 --set window.requests=100").exits(2).says("ulimit -n 256");
    run("-n 64", "--set arrival.rate=500 --set lengths.output=500 --set window.requests=500")
        .exits(2)
        .says("ulimit -n");
    run("-n 12", "").exits(2).says("ulimit -n");
    assert_eq!(std::fs::read_dir(scratch.path("traces")).unwrap().count(), 0);
    run("-S -n 64", "--set arrival.users=100 --set window.requests=100 --out run").exits(0);
    assert_eq!(completed(&scratch, "run").len(), 100);
}

#[test]
fn running_out_of_file_descriptors_anyway_is_not_charged_to_the_engine() {
    let scratch = Scratch::new().with_workload();
    let mock = scratch.mock("--ttft 2s");
    let flags = "--set arrival.rate=500 --set window.requests=100 --set lengths.output=1";
    scratch.run_limited("-n 64", &format!("run w.toml --out run --engine {} {flags}", mock.url));
    scratch.assert_warning("not_sent", &[]);
    let counts = &scratch.json("run/summary.json")["results"][0]["requests"];
    assert_eq!((int(&counts["failed"]), int(&counts["completed"]) + int(&counts["outcomes"]["not_sent"])), (0, 100));
}

#[test]
fn an_untrusted_run_folder_cannot_run_a_command_or_overwrite_a_file() {
    let scratch = Scratch::new().with_workload();
    killed_run(&scratch);
    scratch.write("precious", "mine");
    for name in ["summary.json", "timeline.json", "report.html", "requests.parquet", "tokens.parquet"] {
        symlink(scratch.path("precious"), scratch.path(&format!("run/{name}"))).unwrap();
        symlink(scratch.path("precious"), scratch.path(&format!("run/.{name}.part"))).unwrap();
    }
    let (mut manifest, touch) = (scratch.json("run/manifest.json"), json!(["touch", scratch.path("was-run")]));
    manifest["engines"][0]["launches"] = json!([{"command": touch}]);
    manifest["engines"][0]["name"] = json!("../../precious\x1b]0;title\x07");
    (manifest["command"], manifest["title"]) = (touch.clone(), json!("../precious\x1b[2J"));
    scratch.write("run/manifest.json", manifest.to_string());
    scratch.write("run/lineup.toml", format!("[[engine]]\nkind = 'mock'\ncommand = {touch}"));
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    for line in ["report run", "report run --out copy", &format!("run run --out again --engine {}", mock.url)] {
        let output = scratch.ok(line);
        assert!(!(output.stdout + &output.stderr).contains(['\x1b', '\x07']));
    }
    assert_eq!((scratch.read("precious").as_str(), scratch.path("was-run").exists()), ("mine", false));
}

#[test]
fn a_damaged_or_newer_folder_gets_a_clear_message() {
    let scratch = Scratch::new().with_workload();
    scratch.replay(&Scripted::plain().url, "").exits(0);
    let table = std::fs::read(scratch.path("run/tokens.parquet")).unwrap();
    scratch.write("run/tokens.parquet", &table[..table.len() / 2]);
    scratch.run("report run").exits(2).says("run/tokens.parquet");
    scratch.write("run/manifest.json", "[".repeat(1_000_000));
    scratch.run("report run").exits(2).says("run/manifest.json");
    scratch.write("run/manifest.json", "{\"format\": 2}");
    scratch.run("report run").exits(2).says("format 2").says("upgrade");
    scratch.run("report .").exits(2).says("run folder");
}

/// Never write these fixtures again: they stand for the folders that users already have.
#[test]
fn folders_of_format_1_still_open() {
    let scratch = Scratch::new();
    for name in ["finished", "killed"] {
        std::fs::create_dir(scratch.path(name)).unwrap();
        for file in project_path("tests/fixtures/format-1").join(name).read_dir().unwrap().map(Result::unwrap) {
            std::fs::copy(file.path(), scratch.path(name).join(file.file_name())).unwrap();
        }
        scratch.ok(&format!("report {name}"));
        // The mock was started with --ttft 100ms --tpot 20ms, and asked for 10 tokens.
        let result = &scratch.json(&format!("{name}/summary.json"))["results"][0];
        let median = |figure: &str| (result[figure]["p50"]["value"].as_f64().unwrap() / 10.0).round() * 10.0;
        assert_eq!((median("ttft_ms"), median("tpot_ms")), (100.0, 20.0), "{name}");
        assert_eq!(column(&completed(&scratch, name), "output_tokens"), json!(vec![10; 4]), "{name}");
    }
    let window_s = scratch.json("killed/summary.json")["results"][0]["window_s"].as_f64().unwrap();
    assert!((2.5..4.0).contains(&window_s), "its engine stalled after 1.3 s, and it was killed after 4 s: {window_s}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_server_listens_on_loopback_only() {
    let scratch = Scratch::new();
    let mock = scratch.mock("");
    let port: u16 = mock.url.rsplit(':').next().unwrap().parse().unwrap();
    let listening = format!("0100007F:{port:04X} 00000000:0000 0A");
    assert!(std::fs::read_to_string("/proc/net/tcp").unwrap().contains(&listening));
}
