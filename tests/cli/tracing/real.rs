//! Probes in the pinned llama.cpp and vLLM, read by the real Perfetto.

use std::process::Command;

use serde_json::Value;

use super::operators::assert_sampled;
use super::rig::{self, LOAD, Wrapped, rows};
use crate::harness::{Output, Scratch, Started, eventually, is_alive};
use crate::installed;

/// The names are taken without their numbers.
const ARROWS: &str = "
    with named as (
        select id, replace(process_name, ' · group', '') engine,
            rtrim(replace(thread_name, ' · track', ''), ' 0123456789') track
        from thread_slice)
    select distinct a.engine || ' / ' || a.track || ' > ' || b.track arrow
    from flow join named a on a.id = slice_out join named b on b.id = slice_in order by 1";

/// As the engines' source has them.
const HAND_OFFS: [&str; 15] = [
    "llama.cpp / client lane > server: HTTP worker",
    "llama.cpp / server: HTTP worker > client lane",
    "llama.cpp / server: HTTP worker > server: main loop",
    "llama.cpp / server: listener > server: HTTP worker",
    "llama.cpp / server: main loop > server: HTTP worker",
    "vllm / API server: event loop > API server: render pool",
    "vllm / API server: event loop > EngineCore: input",
    "vllm / API server: event loop > client lane",
    "vllm / API server: render pool > API server: event loop",
    "vllm / EngineCore: engine loop > EngineCore: output",
    "vllm / EngineCore: engine loop > Worker: worker loop",
    "vllm / EngineCore: input > EngineCore: engine loop",
    "vllm / EngineCore: output > API server: event loop",
    "vllm / Worker: worker loop > EngineCore: engine loop",
    "vllm / client lane > API server: event loop",
];

/// One test, since vLLM is slow to start.
#[test]
#[ignore = "needs llama.cpp, vLLM and Perfetto; run scripts/test"]
fn requests_are_followed_through_both_engines() {
    let scratch = Scratch::new();
    let vllm_flags = "serve {model} --max-model-len 512 --block-size 32 --num-gpu-blocks-override 33 \
        --enable-prompt-tokens-details";
    let mut engines = [
        Wrapped::start(&scratch, "llama.cpp", "--model {model} --jinja --metrics --parallel 4 --ctx-size 2048"),
        Wrapped::start(&scratch, "vllm", vllm_flags),
    ];
    scratch.write("load.toml", LOAD);
    installed::write_lineup_of_both(&scratch);
    scratch.ok("run load.toml --lineup lineup.toml --salt 1 --out stock");
    engines.iter_mut().for_each(Wrapped::wait_until_ready);
    let on_wrapped = |line: &str| {
        let line = format!("{line} --engine 127.0.0.1:{} --engine 127.0.0.1:{}", engines[0].port, engines[1].port);
        Output::of(scratch.command(&line).env("TMPDIR", scratch.path(""))).exits(0)
    };

    on_wrapped("run load.toml --operators --salt 1 --out load").says("crowded");
    assert_eq!(rig::answers(&scratch, "load"), rig::answers(&scratch, "stock"));
    rig::assert_followed(&scratch, "load");
    assert_sampled(&scratch, "load", "vllm");
    crowding_is_observed(&scratch);
    for id in ["e0.l1.r0.7", "e1.l1.r0.7"] {
        scratch.ok(&format!("explain load {id}")).says("probes").says("batches");
        scratch.ok(&format!("explain stock {id}")).says("reports").says("prefill");
    }
    for (run, evidence) in [("load", "probes"), ("stock", "reported")] {
        let slowest = scratch.json(&format!("{run}/summary.json"))["slowest"].take();
        assert!(slowest[0].is_object() && rows(&slowest).all(|found| found["evidence"] == evidence), "{slowest}");
    }

    on_wrapped("trace --out trace").says("vllm/v1/engine/core.py:").says("ZMQ input socket");
    let summary = scratch.json("trace/summary.json");
    assert_eq!(rig::probe_warnings(&summary), [&Value::Null; 0]);
    let site_packages = installed::program(&installed::entry("vllm")).with_file_name("../lib/python3.12/site-packages");
    assert!(rig::count_true_lines(&summary["paths"][1], &site_packages) >= 30);
    assert!(rows(&summary["paths"][0]["calls"]).all(|call| call["line"].is_null()), "it has no source here");
    perfetto_shows_the_hand_offs(&scratch, &summary);
    let exported = crate::otlp::assert_official_types_parse(&scratch, "trace");
    for engine in ["llama.cpp", "vllm"] {
        assert!(
            exported.iter().any(|span| span["service"] == engine && span["abreast.stage"] == "forward"),
            "{engine}"
        );
    }
}

/// llama.cpp has four slots for eight users, and vLLM too few blocks.
fn crowding_is_observed(scratch: &Scratch) {
    let summary = scratch.json("load/summary.json");
    let crowded =
        |engine: &str| rows(&summary["probed"]).find(|level| level["engine"] == engine && level["level"] == 1);
    let (llama, vllm) = (crowded("llama.cpp").unwrap(), crowded("vllm").unwrap());
    assert!(llama["deferred_requests"] != 0 && llama["largest_batch"] == 4, "{llama}");
    let metrics = scratch.table("load/metrics.parquet");
    let counted = metrics.iter().rfind(|row| row["source_name"] == "vllm:num_preemptions_total").unwrap();
    assert!(vllm["preemptions"] != 0 && vllm["kv_failed_requests"] != 0, "{vllm}");
    assert_eq!(vllm["preemptions"].as_f64(), counted["value"].as_f64());
}

fn perfetto_shows_the_hand_offs(scratch: &Scratch, summary: &Value) {
    let source = "select distinct extract_arg(arg_set_id, 'args.source') source from slice
        where name = 'Scheduler.schedule'";
    let steps = "select count(*) steps from flow join slice on slice.id = slice_in where name = 'Worker.execute_model'";
    let found = scratch
        .perfetto("trace/timeline.json", &["include perfetto module slices.with_context", ARROWS, source, steps]);
    assert_eq!(found[1].iter().map(|row| row["arrow"].as_str().unwrap()).collect::<Vec<_>>(), HAND_OFFS);
    let call = rows(&summary["paths"][1]["calls"]).find(|call| call["name"] == "Scheduler.schedule").unwrap();
    assert_eq!(found[2][0]["source"], format!("vllm/v1/core/sched/scheduler.py:{}", call["line"]));
    assert_eq!(found[3][0]["steps"], 16, "one for each token");
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn a_killed_run_keeps_its_spans_and_the_next_clears_its_buffers() {
    let scratch = Scratch::new();
    rig::llama_lineup(&scratch, installed::program(&installed::entry("llama.cpp")), toml::Table::new());
    scratch.write("endless.toml", LOAD.replace("requests = 8", "duration = '1h'"));
    let with_own_buffers = |line: &str| {
        let mut command = scratch.command(line);
        command.env("TMPDIR", scratch.path(""));
        command
    };
    let run = Started::of(&mut with_own_buffers("run endless.toml --probe --lineup lineup.toml --out killed"));
    let has_spans = || {
        let mut passes = std::fs::read_dir(scratch.path("killed/journal-spans")).into_iter().flatten().flatten();
        passes.any(|pass| pass.path().join("spans.parquet").exists())
    };
    eventually("the spans of the first pass", || {
        assert!(is_alive(run.pid()));
        has_spans()
    });
    scratch.await_journal("killed", "e0.l1.r0.0\"", 1);
    let engine = run.descendants();
    drop(run);
    eventually("its engine has ended", || !engine.iter().any(|(pid, _)| is_alive(*pid)));
    scratch.run("explain killed").exits(2).says("abreast report");
    scratch.ok("report killed --out copy");
    scratch.ok("explain copy e0.l0.r0.1").says("probes");
    assert_eq!(scratch.json("copy/summary.json")["probed"][0]["level"], 0);

    Output::of(&mut with_own_buffers("trace --lineup lineup.toml --out trace")).exits(0).says("inline hooks");
    rig::assert_followed(&scratch, "trace");
    let buffers = scratch.path(&format!("abreast-probes-{}", rustix::process::geteuid().as_raw()));
    assert_eq!(std::fs::read_dir(buffers).unwrap().count(), 0);
    assert!(!scratch.path("trace/journal-spans").exists());
}

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn a_stripped_server_falls_back_and_says_what_is_missing() {
    let scratch = Scratch::new();
    let (entry, stripped) = (installed::entry("llama.cpp"), scratch.path("llama-server"));
    Output::of(Command::new("strip").arg(installed::program(&entry)).arg("-o").arg(&stripped)).exits(0);
    let libraries = installed::program(&entry).with_file_name("../lib").display().to_string();
    rig::llama_lineup(&scratch, &stripped, toml::toml! { env = { LD_LIBRARY_PATH = libraries } });
    scratch.ok("trace --lineup lineup.toml --out run").says("llama_decode");
    scratch.assert_warning("probes", &["stripped"]);
    let summary = scratch.json("run/summary.json");
    assert_eq!((&summary["slowest"][0]["evidence"], rows(&summary["probed"]).count()), (&"reported".into(), 0));
}
