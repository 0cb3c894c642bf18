//! A benchmark from flags alone, in abreast's spelling and in vllm bench's, and the summary that it prints.

use serde_json::{Value, json};

use crate::harness::{Scratch, assert_same_figure, column, float, int};

/// The cells of the screen's row that starts with `label`, and of the rows after it.
fn rows_from<'a>(screen: &'a str, label: &str) -> Vec<Vec<&'a str>> {
    let rows = screen.lines().skip_while(|line| !line.starts_with(label));
    rows.map(|line| line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect()).collect()
}

#[test]
fn flags_alone_send_fixed_lengths_that_share_no_prefix_and_the_summary_has_their_figures() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 2ms --tpot 2ms");
    let load = "--input-len 96 --output-len 5 --concurrency 4,1 --num-prompts 10 --repeats 2 --percentiles 90,99.9";
    let shown = scratch.ok(&format!("run --engine {} {load} --out run", mock.url));
    let announced = shown.stderr.lines().find(|line| line.starts_with("Sending")).unwrap();
    assert!(["96", "5 out", "no shared prefix", "1 and 4", "10 requests"].iter().all(|part| announced.contains(part)));
    let requests = scratch.requests("mock");
    assert_eq!(requests.len(), 40);
    for request in &requests {
        assert_eq!(["input_tokens", "output_tokens", "ideal_cached_tokens"].map(|key| int(&request[key])), [96, 5, 0]);
    }

    let results = scratch.found("results");
    assert_eq!(
        (&results[0]["totals"]["input_tokens"], &results[0]["totals"]["output_tokens"]),
        (&json!(1920), &json!(100))
    );
    let passes = scratch.table("run/passes.parquet");
    let time_taken = |pass: &Value| {
        let own = requests.iter().filter(|request| request["level"] == 0 && request["repeat"] == pass["repeat"]);
        own.map(|request| int(&request["end_ns"])).max().unwrap() - int(&pass["window_start_ns"])
    };
    let nanos: i64 = passes.iter().filter(|pass| pass["level"] == 0).map(time_taken).sum();
    assert!(float(&results[0]["totals"]["duration_s"]) >= nanos as f64 / 1e9 - 1e-9);
    assert_same_figure(&results[0]["ttft_ms"]["percentiles"][1]["value"], float(&results[0]["ttft_ms"]["max"]));

    let verdict = scratch.answer("scaling")["sentences"][0].as_str().unwrap().to_owned();
    assert!(shown.stdout.split("Completed").next().unwrap().contains(&verdict[..30]), "{}", shown.stdout);
    assert_eq!(rows_from(&shown.stdout, "Total output tokens")[0][1..], ["100", "100"]);
    assert!(
        shown.stdout.lines().any(|line| line.split_whitespace().eq(["1", "user", "4", "users"])),
        "{}",
        shown.stdout
    );
    for latency in ["TTFT (ms)", "TPOT (ms)", "ITL", "End to end (ms)"] {
        let rows = rows_from(&shown.stdout, latency);
        let names: Vec<&str> = rows[..6].iter().map(|row| row[row.len() - 3]).collect();
        assert_eq!(names, ["mean", "p50", "p90", "p95", "p99", "p99.9"], "{latency}");
    }
    scratch.ok("report run --percentiles p75").says("p75");
    assert!(scratch.read("run/results.csv").lines().next().unwrap().ends_with("end_to_end_ms_p95,end_to_end_ms_p75"));
}

#[test]
fn a_named_workloads_shared_prefix_is_announced() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    let load = "--input-len 128 --output-len 2 --concurrency 1 --num-prompts 4 --warmup 0";
    scratch.ok(&format!("run chat --engine {} {load} --out run", mock.url)).says("shared prefix of 50%");
    assert!(int(&scratch.requests("mock")[2]["ideal_cached_tokens"]) >= 48);
}

#[test]
fn a_command_line_of_vllm_bench_runs_as_it_is() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 1ms --tpot 1ms");
    let port = mock.url.trim_end_matches('/').rsplit(':').next().unwrap();
    scratch.ok(&format!(
        "run --out run --backend openai-chat --endpoint /v1/chat/completions --host 127.0.0.1 --port {port} \
         --dataset-name random --random-input-len 100 --random-output-len 10 --random-prefix-len 64 \
         --random-range-ratio 0.5 --request-rate inf --max-concurrency 3 --num-prompts 30 --ignore-eos --seed 7 \
         --percentile-metrics ttft,tpot --metric-percentiles 75 --goodput ttft:100000 e2el:200000 --save-result"
    ));
    let workload = &scratch.json("run/manifest.json")["workloads"][0];
    let found = ["/endpoint", "/seed", "/arrival/users", "/prefix/tokens", "/slo/ttft", "/slo/e2e"];
    assert_eq!(json!(found.map(|key| workload.pointer(key))), json!(["chat", 7, 3, 64, "100s", "200s"]));
    let bounds = |of: &str| [&workload["lengths"][of]["min"], &workload["lengths"][of]["max"]].map(int);
    assert_eq!([bounds("input"), bounds("output")], [[114, 214], [5, 15]]);
    assert_eq!(scratch.requests("mock").len(), 30);
}

#[test]
fn every_spelling_of_a_load_plans_the_same_levels() {
    let scratch = Scratch::new();
    scratch.write("w.toml", "lengths = { input = 8, output = 2 }\n[arrival]\nConcurrency = '1, 4, 16'");
    let labels = |flags: &str| {
        column(scratch.ok(&format!("inspect --json {flags}")).json()["levels"].as_array().unwrap(), "label")
    };
    for flags in [
        "--concurrency 1,4,16",
        "w.toml",
        "chat --set arrival.concurrency=1,4,16",
        "bursty --set concurrency=[1,4,16]",
        "w.toml --set arrival.users=1,4,16",
    ] {
        assert_eq!(labels(flags), json!(["1 user", "4 users", "16 users"]), "{flags}");
    }
    assert_eq!(labels("chat --rate 0.5,2 --duration 60"), json!(["0.5 req/s", "2 req/s"]));
    assert_eq!(labels("--num-prompts 12"), json!(["12 users"]));
    assert_eq!(labels("--num-prompts 12 --set arrival.rate=3"), json!(["3 req/s"]));
    // A gamma distribution of shape 0.25 has a standard deviation of twice its mean.
    let bursty = scratch.ok("inspect --json --rate 100 --burstiness 0.25 --num-prompts 20000").json();
    assert!((float(&bursty["levels"][0]["arrivals"]["burstiness"]) - 2.0).abs() < 0.1);
    let lengths = |flags: &str| {
        let found = scratch.ok(&format!("inspect --json {flags}")).json();
        ["input_tokens", "output_tokens"].map(|of| int(&found[of]["max"]))
    };
    assert_eq!([lengths(""), lengths("--random-prefix-len 10")], [[1024, 128], [1034, 128]]);
}

#[test]
fn flags_that_cannot_work_name_the_fix() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", r#"{"timestamp": 0, "input_length": 8, "output_length": 2}"#);
    scratch.write("w.toml", "[arrival]\nusers = 1,4");
    for (flags, fix) in [
        ("--concurrency 4 --rate 2", "--rate for an open one"),
        ("--rate inf", "--concurrency"),
        ("--rate 0,5", "0.5"),
        ("--concurrency 1,000", "1000"),
        ("--concurrency 0", "--concurrency"),
        ("--num-warmups 5", "--warmup"),
        ("--dataset-name sharegpt", "--dataset-path"),
        ("rows.jsonl --input-len 8", "recording.length_scale"),
        ("--set arrival={users=1,concurrency=2}", "arrival.users"),
        ("w.toml", "[1, 4, 16]"),
    ] {
        scratch.run(&format!("inspect {flags}")).exits(2).says(fix);
    }
}

#[test]
fn a_warning_about_several_engines_is_printed_once() {
    let scratch = Scratch::new().with_mocks(&[("a", "--tpot 1ms --hide cached"), ("b", "--tpot 1ms --hide cached")]);
    let shown = scratch.ok("run chat --lineup mocks.toml --concurrency 1 --num-prompts 4 --warmup 0 --out run");
    let screen = format!("{} {}", shown.stdout, shown.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
    let warnings = scratch.found("warnings");
    assert_eq!(warnings.iter().filter(|warning| warning["code"] == "no_cached_tokens").count(), 2);
    // On a busy machine, both may get the same share of merged events with different remedies.
    for warning in warnings.iter().filter(|warning| warning["code"] != "merged_events") {
        assert_eq!(screen.matches(warning["message"].as_str().unwrap()).count(), 1, "{warning}\n{screen}");
    }
    assert_eq!(screen.matches("no cached tokens").count(), 1, "{screen}");
}
