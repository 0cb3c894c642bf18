//! `abreast predict`. The truth is a queue that these tests work out for themselves, or the mock, or a real engine.

mod gpu_runs;
mod real;

use serde_json::Value;

use crate::harness::{Scratch, assert_names, float, int};

/// One slot. A prefill takes 10 ms and 0.1 ms for each token, and a further token 10 ms.
const ONE_SLOT: &str = "--kind vllm --was slots=1 --was kv_tokens=4096 --was batch_tokens=2048 --was block_tokens=16";

struct Served {
    arrival: f64,
    input: u32,
    output: u32,
    first: f64,
    last: f64,
}

/// 120 requests, which keep one slot busy for 40% of the time at speed 1. Each goes to the next of `servers`.
fn queue(speed: f64, servers: usize) -> Vec<Served> {
    let mut free_at = vec![0.0_f64; servers];
    let mut arrival = 0.0;
    let request = |index: u32| {
        let (input, output) = (50 + index * 37 % 400, 5 + index * 7 % 24);
        let free_at = &mut free_at[index as usize % servers];
        let first = free_at.max(arrival) + 0.01 + 1e-4 * f64::from(input);
        *free_at = first + 0.01 * f64::from(output - 1);
        let served = Served { arrival, input, output, first, last: *free_at };
        arrival += f64::from(index * index * 13 % 97) / 100.0 / speed;
        served
    };
    (0..120).map(request).collect()
}

fn with_log() -> Scratch {
    let scratch = Scratch::new();
    let row = |it: &Served| format!("{},{},{},{},{}\n", it.arrival, it.input, it.output, it.first, it.last);
    let rows: String = queue(1.0, 1).iter().map(row).collect();
    scratch.write("log.csv", format!("arrival_s,input_tokens,output_tokens,first_token_s,last_token_s\n{rows}"));
    scratch
}

fn mean_ttft_ms(queue: &[Served]) -> f64 {
    1e3 * queue.iter().map(|it| it.first - it.arrival).sum::<f64>() / queue.len() as f64
}

fn prediction(scratch: &Scratch) -> Value {
    scratch.json("run/summary.json")["prediction"].take()
}

#[track_caller]
fn assert_near(predicted: &Value, truth: f64, tolerance: f64) {
    let holds = float(&predicted["interval"][0]) <= truth && truth <= float(&predicted["interval"][1]);
    assert!(holds && (float(&predicted["value"]) / truth - 1.0).abs() < tolerance, "{predicted} is not {truth}");
}

#[test]
fn twice_the_traffic_is_predicted_from_a_log_and_written_as_a_run() {
    let scratch = with_log();
    let output = scratch.ok(&format!("predict log.csv {ONE_SLOT} --ask what-if --out run"));
    let found = prediction(&scratch);
    assert_eq!(found["fits"][0]["evidence"], "request_times");
    assert_near(&found["levels"][0]["figures"]["ttft_mean_ms"], mean_ttft_ms(&queue(1.0, 1)), 0.03);
    assert_near(&found["levels"][0]["figures"]["tpot_mean_ms"], 10.0, 0.02);
    let doubled =
        found["what_ifs"][0]["changes"].as_array().unwrap().iter().find(|it| it[0]["load"][0] == 2.0).unwrap();
    assert_near(&doubled[1]["figures"]["ttft_mean_ms"], mean_ttft_ms(&queue(2.0, 1)), 0.05);
    output.says("At twice the load").says("predicted");

    let result = &scratch.found("results")[0];
    assert_eq!(result["ttft_ms"]["mean"], found["levels"][0]["figures"]["ttft_mean_ms"]["value"]);
    let tokens: u32 = queue(1.0, 1).iter().map(|it| it.output).sum();
    assert_eq!((scratch.requests("vllm").len(), scratch.table("run/tokens.parquet").len()), (120, tokens as usize));
    for file in ["report.html", "report.md", "timeline.json"] {
        assert!(scratch.read(&format!("run/{file}")).contains("predicted"), "{file}");
    }
    let before = scratch.read("run/summary.json");
    scratch.ok("report run");
    assert_eq!(scratch.read("run/summary.json"), before);
    scratch.ok("explain run").says("predicted");
    scratch.run("predict run").exits(2).says("is a prediction");
}

#[test]
fn the_fewest_replicas_for_an_slo_and_their_cost_are_found() {
    let scratch = with_log();
    let good_share =
        |servers| queue(6.0, servers).iter().filter(|it| it.first - it.arrival <= 0.25).count() as f64 / 120.0;
    let needed = (1..).find(|servers| good_share(*servers) >= 0.95).unwrap();
    let flags = "--set recording.speed=6 --set slo.ttft=250ms --ask replicas --price-per-hour 3.6 --out run";
    scratch.run(&format!("predict log.csv {ONE_SLOT} {flags}")).exits(1).says("meets the SLO with");
    let routings = prediction(&scratch)["fleets"][0]["routings"].take();
    assert_eq!((&routings[0]["routing"], int(&routings[0]["replicas"])), (&"round_robin".into(), needed as i64));
    assert!(needed > 2 && int(&routings[1]["replicas"]) <= needed as i64, "{routings}");
    let served = queue(6.0, needed);
    let seconds = served.iter().map(|it| it.last).fold(0.0, f64::max);
    let cost = 1e-3 * needed as f64 * seconds / f64::from(served.iter().map(|it| it.output).sum::<u32>()) * 1e6;
    assert!((float(&routings[0]["cost_per_million_output_tokens"]) / cost - 1.0).abs() < 0.02, "{cost} {routings}");
}

#[test]
fn the_search_for_replicas_goes_on_past_one_for_each_open_request() {
    let scratch = with_log();
    // The first takes 2 s, in which six more arrive. Round-robin must give none of those its replica.
    let row = |index: u32| format!("{},50,{}\n", f64::from(index) * 0.3, if index == 0 { 200 } else { 2 });
    scratch
        .write("later.csv", format!("arrival_s,input_tokens,output_tokens\n{}", (0..12).map(row).collect::<String>()));
    let ask = |ttft: &str, out: &str| {
        let slo = format!("--set slo.ttft={ttft} --set slo.attainment=1");
        scratch.run(&format!("predict log.csv later.csv {ONE_SLOT} {slo} --ask replicas --out {out}")).exits(1)
    };
    ask("100ms", "run");
    let routings = prediction(&scratch)["fleets"][0]["routings"].take();
    assert_eq!((int(&routings[0]["replicas"]), int(&routings[1]["replicas"])), (7, 2), "{routings}");
    ask("1ms", "never").says("even on a replica of their own");
}

#[test]
fn prefix_affine_routing_keeps_each_groups_prefix_on_one_replica() {
    let scratch = with_log();
    let load = "random --input-len 1000 --output-len 2 --rate 4 --num-prompts 200 --set prefix.ratio=0.96 --set prefix.groups=9";
    scratch.ok(&format!(
        "predict log.csv {load} {ONE_SLOT} --with replicas=4 --with routing=round-robin,prefix-affine --out run"
    ));
    // A replica has room for four of the nine prefixes, and round-robin shows it all of them in turn.
    let cached = |level: usize| float(&prediction(&scratch)["levels"][level]["cached_share"]);
    assert!(cached(0) < 0.05 && cached(1) > 0.75, "{} {}", cached(0), cached(1));
}

#[test]
fn a_prediction_says_what_ends_its_losses_how_it_changed_a_recording_and_that_it_had_other_slots() {
    let scratch = with_log();
    let load = "random --input-len 300 --output-len 8 --concurrency 4 --num-prompts 4";
    let llama = "--kind llama.cpp --was slots=1 --with slots=4 --with kv_tokens=1024";
    scratch.ok(&format!("predict log.csv {load} {llama} --ask what-if --out run"));
    let answer = scratch.answer("what_if").to_string();
    assert!(answer.contains("With 2 slots, the share of failed or cut requests goes from 100% to 0%"), "{answer}");

    let faster = format!("predict log.csv {ONE_SLOT} --set recording.speed=1.5 --ask nothing --out faster");
    scratch.ok(&faster).says("1.5× speed");

    scratch.write("l.toml", "[[engine]]\nkind = 'mock'\nname = 'vllm'");
    scratch.ok(&format!("run {load} --lineup l.toml --out measured"));
    scratch.ok(&format!("predict log.csv {load} {ONE_SLOT} --ask nothing --out one"));
    scratch.ok("compare one measured").says("the prediction is of 1 slot and the measurement had 4");
}

#[test]
fn a_level_finds_the_slots_in_the_order_that_the_level_before_left_them() {
    let scratch = with_log();
    let case = |name: &str, users: u32, output: &str, requests: u32| {
        let load = format!("arrival.users = {users}\nwindow.requests = {requests}");
        format!("[[case]]\nname = '{name}'\nlengths = {{ input = 20, output = {output} }}\n{load}\n")
    };
    let mixed = case("mixed", 16, "{ dist = 'uniform', min = 2, max = 60 }", 16);
    scratch.write("w.toml", [case("before", 2, "50", 2), mixed, case("after", 2, "50", 2)].concat());
    scratch.ok("predict log.csv w.toml --kind llama.cpp --was slots=1 --with slots=16 --with kv_tokens=8192 --out run");
    // Two slots that are not neighbours take a forward pass each.
    let tpot = |level: usize| float(&prediction(&scratch)["levels"][level]["figures"]["tpot_mean_ms"]["value"]);
    assert!(tpot(2) > 1.3 * tpot(0), "{} {}", tpot(0), tpot(2));
}

#[test]
fn the_kv_cliff_is_where_the_running_requests_no_longer_fit() {
    let scratch = with_log();
    let load = "random --input-len 200 --output-len 200 --concurrency 6 --num-prompts 6";
    scratch.ok(&format!("predict log.csv {load} {ONE_SLOT} --with slots=64 --ask cliff --out run"));
    // Each request ends with 399 tokens in 25 blocks, so 4,096 tokens hold ten of them.
    let cliff = prediction(&scratch)["cliffs"][0].take();
    assert!((2400.0..2500.0).contains(&float(&cliff["least_kv_tokens"]["value"])), "{cliff}");
    assert_eq!((&cliff["fitting_load"], &cliff["filling_load"]), (&"10 users".into(), &"11 users".into()));
    scratch.assert_warning("predicted", &["unlike the source's", "6 requests against 1"]);
}

#[test]
fn a_run_on_the_mock_predicts_another_load_and_compare_gives_the_error() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 40ms --tpot 30ms --batch-cost 10ms");
    let run =
        |flags: &str| scratch.ok(&format!("run --engine mock={} --input-len 20 --output-len 16 {flags}", mock.url));
    run("--concurrency 1,2,4,8 --num-prompts 8 --out source");
    scratch.run("predict source").exits(2).says("the scheduler of mock is not known");
    scratch.ok("predict source --kind vllm --concurrency 6 --num-prompts 6 --ask nothing --out run");
    let found = prediction(&scratch);
    assert_eq!(found["fits"][0]["evidence"], "token_times");
    let tpot = float(&found["levels"][0]["figures"]["tpot_mean_ms"]["value"]);
    assert!((tpot / 80.0 - 1.0).abs() < 0.15, "{tpot}");

    run("--concurrency 6 --num-prompts 6 --out later");
    let measured = float(&scratch.json("later/summary.json")["results"][0]["tpot_ms"]["mean"]);
    for order in ["run later", "later run"] {
        let compared = scratch.ok(&format!("compare {order} --json")).json();
        let error =
            compared["prediction_errors"].as_array().unwrap().iter().find(|it| it["figure"] == "tpot_mean_ms").unwrap();
        assert!((float(&error["error"]) - (tpot / measured - 1.0)).abs() < 1e-9, "{error}");
        assert_eq!(compared["conclusion"], "inconclusive");
    }
    scratch.ok("compare run later").says("The median error is");

    let longer = "predict source --kind vllm --input-len 400 --concurrency 2 --ask nothing --out longer";
    scratch.ok(longer).says("prompts all had about 20 tokens");

    scratch.ok("predict source --kind vllm --concurrency 6,7,8,9 --num-prompts 9 --output-len 2 --out brief");
    let warnings = scratch.json("brief/summary.json")["warnings"].to_string();
    assert!(warnings.contains("predicted") && !warnings.contains("several replicas"), "{warnings}");
}

#[test]
fn what_is_assumed_is_named_and_what_cannot_be_predicted_is_refused() {
    let scratch = with_log();
    scratch.ok("predict log.csv --kind vllm --was slots=1 --ask nothing --out run");
    let assumed = scratch.assert_warning("predicted", &["is taken to have had"]);
    assert_names(&assumed["message"], &["2,048 tokens a batch", "KV tokens", "blocks of 16"]);
    scratch.write("untimed.csv", "arrival_s,input_tokens,output_tokens\n0,5,5\n1,5,5\n");
    let without_ends = |line: &str| {
        if line.starts_with('a') { format!("{line}\n") } else { format!("{},\n", line.rsplit_once(',').unwrap().0) }
    };
    scratch.write("first.csv", scratch.read("log.csv").lines().map(without_ends).collect::<String>());
    let with_times = |times: fn(&Served) -> (f64, f64)| {
        let row = |it: &Served| format!("{},{},{},{},{}\n", it.arrival, it.input, it.output, times(it).0, times(it).1);
        queue(1.0, 1)
            .iter()
            .map(row)
            .fold("arrival_s,input_tokens,output_tokens,first_token_s,last_token_s\n".to_owned(), |all, row| all + &row)
    };
    scratch.write("instant.csv", with_times(|it| (it.arrival, it.arrival)));
    scratch.write("relative.csv", with_times(|it| (it.first - it.arrival, it.last - it.arrival)));
    scratch.write("unstreamed.csv", with_times(|it| (it.last, it.last)));
    scratch.ok(&format!("predict unstreamed.csv {ONE_SLOT} --ask nothing --out whole")).says("no first-token times");
    let refusals = [
        ("instant.csv --kind vllm", "no times of first or last tokens"),
        ("relative.csv --kind vllm", "before the request's arrival"),
        ("log.csv", "--kind"),
        ("log.csv --kind sglang", "scheduler of sglang is not known"),
        ("first.csv --kind vllm", "first tokens alone"),
        ("nowhere", "no run or recording"),
        ("log.csv --kind vllm --with slot=4", "did you mean `slots`"),
        ("log.csv --kind vllm --with slots=0", "from 1 to"),
        ("log.csv --kind vllm --with kv_tokens=16,000", "a comma separates"),
        ("log.csv --kind vllm --with kv_pool=split", "no engine of the source has"),
        ("log.csv --kind vllm --with slots=4096", "cannot hold a token for each"),
        ("log.csv --kind vllm --was slots=2x", "a multiple of nothing"),
        ("log.csv --kind vllm --ask replicas", "needs an SLO"),
    ];
    for (arguments, cause) in refusals {
        scratch.run(&format!("predict {arguments} --out refused")).exits(2).says(cause);
        assert!(!scratch.path("refused").exists(), "{arguments}");
    }
    scratch.run("predict untimed.csv --kind vllm").exits(2);
}
