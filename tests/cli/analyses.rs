//! Each analysis finds what the mock planted, and nothing where nothing was.

use serde_json::{Value, json};

use crate::harness::{Output, Scratch, column, int};

fn run(scratch: &Scratch, workload: &str, flags: &str) -> Output {
    let _ = std::fs::remove_dir_all(scratch.path("run"));
    scratch.run(&format!("run {workload} --lineup mocks.toml --out run {flags}"))
}

const SWEEP: &str =
    "lengths = { input = 20, output = 12 }\nwindow = { requests = 4, repeats = 3 }\narrival.users = [2, 4]\n";

#[test]
fn a_planted_speed_ratio_is_found_and_an_equal_engine_shows_no_gap() {
    let (fast, slow) = ("--ttft 30ms --tpot 30ms", "--ttft 60ms --tpot 60ms");
    let scratch = Scratch::new().with_mocks(&[("slow", slow), ("fast", fast), ("twin", slow)]);
    scratch.write("w.toml", SWEEP);
    run(&scratch, "w.toml", "")
        .exits(0)
        .says("fast is ahead of slow at every load")
        .says("No load shows a real gap between slow and twin");
    let pairs = scratch.found("scaling")[0]["pairs"].clone();
    for (pair, truth) in [(&pairs[0], 2.0), (&pairs[1], 1.0)] {
        let is_near = |point: &Value| (point["throughput_ratio"]["value"].as_f64().unwrap() / truth - 1.0).abs() < 0.15;
        assert!(pair["points"].as_array().unwrap().iter().all(is_near), "{pair}");
    }
    assert_eq!((&pairs[0]["gap_from_level"], &pairs[1]["gap_from_level"]), (&json!(0), &Value::Null));
    let ranked = scratch.found("ranking")[0]["entries"].as_array().unwrap().clone();
    assert_eq!((&ranked[0]["engine"], column(&ranked, "rank")), (&json!("fast"), json!([1, 2, 2])));
    assert_eq!(ranked[0]["settings"], json!(["--ttft 30ms", "--tpot 30ms"]));
    assert!(scratch.found("fairness").iter().all(|check| check["status"] != "unfair"));
}

#[test]
fn a_crossover_a_knee_a_ceiling_and_a_published_figure_are_named() {
    let scratch = Scratch::new()
        .with_mocks(&[("sprinter", "--ttft 25ms --tpot 25ms --slots 1"), ("hauler", "--ttft 50ms --tpot 50ms")]);
    let figures = "memory_bandwidth_gb_s = 80\npublished = [{ engine = \"hauler\", users = 4, output_tokens_per_s = 160, source = \"a blog\" }]\n";
    scratch.write(
        "mocks.toml",
        format!("{figures}{}disclosure = {{ weight_bytes = 2000000000 }}\n", scratch.read("mocks.toml")),
    );
    scratch.write("w.toml", SWEEP);
    run(&scratch, "w.toml", "--set arrival.users=[1,4]")
        .exits(0)
        .says("The lead passes from sprinter to hauler between 1 user and 4 users")
        .says("sprinter's knee is at 1 user")
        .says("hauler shows no knee")
        .says("a blog gives 160 tokens/s; here it was");
    assert_eq!(scratch.found("scaling")[0]["engines"][1]["ceiling_tokens_per_s"], 40.0);
}

#[test]
fn repeats_are_interleaved_and_each_has_its_own_draws_which_are_the_same_on_every_engine() {
    let scratch = Scratch::new().with_mocks(&[("a", "--tpot 1ms"), ("b", "--tpot 1ms")]);
    let lengths = "lengths = { input = { dist = 'uniform', min = 10, max = 5000 }, output = 2 }";
    scratch.write("w.toml", format!("{lengths}\narrival.rate = [50, 100]\nwindow = {{ requests = 4, repeats = 3 }}\n"));
    run(&scratch, "w.toml", "").exits(0).says("24 requests for each engine");
    let mut passes = scratch.table("run/passes.parquet");
    passes.retain(|pass| pass["engine"] == "a");
    passes.sort_by_key(|pass| int(&pass["start_ns"]));
    assert_eq!(
        (column(&passes, "level"), column(&passes, "repeat")),
        (json!([0, 1, 1, 0, 0, 1]), json!([0, 0, 1, 1, 2, 2]))
    );
    let (ours, theirs) = (scratch.requests("a"), scratch.requests("b"));
    assert_eq!(column(&ours, "due_ns"), column(&theirs, "due_ns"));
    assert_eq!(column(&ours, "input_tokens"), column(&theirs, "input_tokens"));
    assert_ne!(column(&ours[..4], "input_tokens"), column(&ours[4..8], "input_tokens"));
    let planned = scratch.ok("inspect w.toml --json").json();
    assert_eq!(
        int(&planned["input_tokens"]["sum"]),
        ours.iter().map(|request| int(&request["input_tokens"])).sum::<i64>()
    );
}

#[test]
fn one_repeat_calls_no_gap_real() {
    let scratch = Scratch::new().with_workload().with_mocks(&[("a", "--tpot 1ms"), ("b", "--tpot 30ms")]);
    run(&scratch, "w.toml", "").exits(0).says("One repeat gives no interval");
    assert_eq!(scratch.found("scaling")[0]["pairs"][0]["points"][0]["verdict"], "unclear");
}

#[test]
fn greedy_answers_part_at_the_planted_token() {
    let scratch = Scratch::new().with_mocks(&[
        ("a", "--tpot 1ms"),
        ("same", "--tpot 1ms --tokens-per-event 3"),
        ("other", "--tpot 1ms --diverge-at 6"),
    ]);
    run(&scratch, "greedy", "--set lengths.output=12")
        .exits(0)
        .says("Between loads on one engine, the greedy answers are the same");
    let mut found = scratch.found("greedy");
    found.retain(|found| found["level"] == 0);
    assert_eq!((column(&found, "engine"), column(&found, "differing")), (json!(["same", "other"]), json!([0, 6])));
    assert_eq!(found[1]["earliest"]["token"], 7, "the first six are the same");
}

/// By case: ideal, attainable and actual tokens, and the misses by rounding, in flight, evicted and unexplained.
fn reuse_of(scratch: &Scratch, engine: &str) -> Vec<[i64; 7]> {
    let figures = |found: &Value| {
        let missed =
            ["rounding", "in_flight", "evicted", "unexplained"].map(|cause| int(&found["missed_tokens"][cause]));
        let [ideal, attainable, cached] =
            ["ideal_tokens", "attainable_tokens", "cached_tokens"].map(|key| int(&found[key]));
        [ideal, attainable, cached, missed[0], missed[1], missed[2], missed[3]]
    };
    scratch.found("reuse").iter().filter(|found| found["engine"] == engine).map(figures).collect()
}

#[test]
fn each_missed_token_gets_its_planted_cause() {
    let speed = "--tpot 1ms --ttft 400ms";
    let scratch = Scratch::new().with_mocks(&[
        ("blocks", &format!("{speed} --block-tokens 64")),
        ("none", &format!("{speed} --no-prefix-cache")),
    ]);
    run(&scratch, "reuse", "").exits(0);
    let (cold, repeat, system) = ([0; 7], [3000, 2880, 2880, 120, 0, 0, 0], [2400, 2304, 2304, 96, 0, 0, 0]);
    assert_eq!(reuse_of(&scratch, "blocks")[..5], [cold, repeat, system, [2400, 2304, 0, 96, 2304, 0, 0], cold]);
    assert_eq!(reuse_of(&scratch, "none")[1], [3000, 2976, 0, 24, 0, 0, 2976]);
    let [ideal, attainable, cached, ..] = reuse_of(&scratch, "blocks")[5];
    assert!(ideal > 4000 && attainable - cached <= 64, "chat turns: {ideal}, {attainable}, {cached}");
    for row in scratch.table("run/reuse.parquet") {
        let causes = ["rounding", "in_flight", "evicted", "other_slot", "unexplained"]
            .map(|cause| int(&row[format!("missed_{cause}")]));
        assert_eq!(int(&row["cached_tokens"]) + causes.iter().sum::<i64>(), int(&row["ideal_tokens"]), "{row}");
    }
}

const GROUPS: &str = "lengths = { input = 300, output = 2 }\nprefix = { tokens = 200, groups = 4 }\narrival.users = 1\nwindow.requests = 8\n";

#[test]
fn a_cache_too_small_for_its_groups_evicts_them() {
    let scratch = Scratch::new().with_mocks(&[("small", "--kv-tokens 512"), ("large", "--kv-tokens 4096")]);
    scratch.write("w.toml", GROUPS);
    run(&scratch, "w.toml", "").exits(0).says("the KV caches differ, in tokens");
    assert_eq!(reuse_of(&scratch, "small"), [[800, 768, 0, 32, 0, 768, 0]]);
    assert_eq!(reuse_of(&scratch, "large"), [[800, 768, 768, 32, 0, 0, 0]]);
}

#[test]
fn what_an_engine_hides_of_its_reuse_is_derived_or_estimated_and_labelled() {
    let scratch = Scratch::new();
    let mocks = ["identity", "cached", "cached,metrics"]
        .map(|hidden| scratch.mock(&format!("--block-tokens 32 --prefill-per-token 3ms --hide {hidden}")));
    scratch.write("w.toml", GROUPS);
    scratch.write(
        "plain.toml",
        "[tokenize]\ntext = { path = \"/tokenize\", body = { prompt = \"{text}\" }, pointer = \"/tokens\" }\n",
    );
    let entry =
        |(mock, kind): (&crate::harness::Server, &str)| format!("[[engine]]\nurl = {:?}\nkind = {kind:?}\n", mock.url);
    scratch.write("mocks.toml", mocks.iter().zip(["plain.toml", "mock", "mock"]).map(entry).collect::<String>());
    run(&scratch, "w.toml", "--set prefix.tokens=250")
        .exits(0)
        .says("estimated from its counters")
        .says("estimated from timing");
    let found = scratch.found("reuse");
    assert_eq!(column(&found, "cached_tokens_source"), json!(["server", "counters", "timing"]));
    assert_eq!(found[0]["granularity"], json!({"block_tokens": 32, "basis": "derived"}));
    assert_eq!((int(&found[0]["cached_tokens"]), int(&found[1]["cached_tokens"])), (4 * 224, 4 * 224));
    assert!((600..=4 * 224).contains(&int(&found[2]["cached_tokens"])), "{}", found[2]);
    // Half of the requests skip 224 tokens of 3 ms each.
    assert!((250.0..420.0).contains(&found[0]["ttft_saved_ms"].as_f64().unwrap()), "{}", found[0]);
}

#[test]
fn each_policy_for_a_full_cache_is_told_apart_at_its_cliff() {
    let policies = ["queue", "preempt", "cut", "reject", "fail"];
    let flags = policies.map(|policy| format!("--tpot 12ms --when-full {policy}"));
    let mocks: Vec<(&str, &str)> = policies.into_iter().zip(flags.iter().map(String::as_str)).collect();
    let scratch = Scratch::new().with_mocks(&mocks);
    let lengths = "lengths = { input = 160, output = 128 }\ncache = { kv_tokens = 1024, kv_pool = \"unified\" }\n";
    scratch.write("w.toml", format!("{lengths}overload = true\narrival.users = [2, 4]\nwindow.requests = 5\n"));
    run(&scratch, "w.toml", "")
        .exits(0)
        .says("failed 4 of 5 requests in one moment")
        .says("It then served normally again");
    let found = scratch.found("kv_exhaustion");
    let (below, beyond) = found.split_at(5);
    assert!(below.iter().all(|found| found["behaviour"] == json!([]) && found["demand_tokens"] == 576), "{below:?}");
    for (found, behaviour) in beyond.iter().zip(["queued", "preempted", "cut", "rejected", "failed"]) {
        let mut seen = found["behaviour"].as_array().unwrap().clone();
        seen.retain(|seen| seen != "queued" || behaviour != "preempted");
        assert_eq!(
            (json!(seen), &found["is_cliff"], &found["capacity_tokens"]),
            (json!([behaviour]), &json!(true), &json!(1024)),
            "{found}"
        );
    }
    assert_eq!([0, 1, 3, 4].map(|engine| int(&beyond[engine]["lost_tokens"])), [0, 0, 128, 512]);
    assert!((960..=1024).contains(&int(&beyond[4]["peak_held_tokens"])), "{}", beyond[4]);
    assert_eq!((&beyond[4]["event_count"], &beyond[4]["recovered"]), (&json!(1), &json!(true)));
    assert!(beyond[1]["stalled_s"].as_f64() > Some(0.1), "{}", beyond[1]);
}

#[test]
fn a_stall_behind_a_neighbours_prefill_is_no_preemption_and_a_wait_for_a_slot_is_no_full_cache() {
    let scratch =
        Scratch::new().with_mocks(&[("a", "--tpot 5ms --prefill-per-token 1ms --prefill-chunk 400 --slots 2")]);
    scratch.write(
        "w.toml",
        "lengths = { input = 400, output = 30 }\narrival = { users = 3, stagger = \"1.5s\" }\nwindow.requests = 6\n",
    );
    run(&scratch, "w.toml", "").exits(0);
    assert_eq!(scratch.found("kv_exhaustion"), [] as [Value; 0]);
    run(&scratch, "w.toml", "--set overload=true").exits(0).says("a never ran out");
    let found = &scratch.found("kv_exhaustion")[0];
    assert!(found["preemptions"] == 0 && int(&found["unexplained_stalls"]) > 0, "{found}");
}

#[test]
fn the_depth_table_counts_only_the_prompt_beyond_the_depth_and_no_model_load() {
    let scratch = Scratch::new();
    let mock = scratch.mock("--ttft 0s --tpot 20ms --prefill-per-token 2ms --load-time 2s");
    let case = |depth: u32| {
        format!("[[case]]\nname = \"d{depth}\"\nprefix.tokens = {depth}\nlengths.input = {}\n", depth + 256)
    };
    scratch.write(
        "w.toml",
        format!(
            "lengths.output = 16\nprefix.prime = true\narrival.users = 1\nwindow.requests = 3\n{}{}",
            case(0),
            case(512)
        ),
    );
    scratch
        .replay(&mock.url, "")
        .exits(0)
        .says("| pp256 |")
        .says("| pp256 @ d512 |")
        .says("| tg16 @ d512 |")
        .says("| est_ppt (ms) |");
    for found in scratch.found("depth") {
        let mean = |key: &str| found[key]["mean"].as_f64().unwrap();
        assert!(
            (400.0..520.0).contains(&mean("prompt_tokens_per_s"))
                && (40.0..62.0).contains(&mean("output_tokens_per_s")),
            "{found}"
        );
        assert_eq!(found["depth_was_cached"], true);
    }
}

#[test]
fn a_planted_load_time_is_the_cold_starts_load() {
    let scratch = Scratch::new().with_workload().with_mocks(&[("a", "--load-time 1500ms")]);
    run(&scratch, "w.toml", "").exits(0);
    let found = &scratch.found("cold_start")[0];
    assert!((1300.0..2200.0).contains(&found["first_request"]["load_ms"].as_f64().unwrap()), "{found}");
    assert!(
        found["ready_s"].as_f64() > Some(0.0) && found["next_requests"]["ttft_ms"].as_f64() < Some(500.0),
        "{found}"
    );
}

#[test]
fn the_search_finds_each_engines_slots_and_only_a_hopeless_engine_fails_the_gate() {
    let scratch = Scratch::new().with_mocks(&[("three", "--slots 3 --tpot 100ms"), ("five", "--slots 5 --tpot 100ms")]);
    let slo = "slo = { ttft = \"500ms\", search = true }";
    scratch.write(
        "w.toml",
        format!("lengths = {{ input = 20, output = 10 }}\narrival.users = 2\nwindow.duration = \"200ms\"\n{slo}\n"),
    );
    run(&scratch, "w.toml", "")
        .exits(0)
        .says("three meets the SLO at 3 users")
        .says("misses it at 4 users: TTFT was within 500 ms for 75%");
    let found = scratch.found("capacity");
    assert_eq!(
        (column(&found, "passing_load"), column(&found, "failing_load")),
        (json!([3.0, 5.0]), json!([4.0, 6.0]))
    );
    run(&scratch, "w.toml", "--set slo.ttft=1ms").exits(1).says("five misses the SLO already at 1 user");
    run(&scratch, "w.toml", "--set slo.search=false --set arrival.users=4")
        .exits(1)
        .says("five meets the SLO at 4 users");
}

#[test]
fn each_uneven_condition_is_named() {
    let scratch = Scratch::new().with_workload();
    let (a, b) = (scratch.mock("--kv-tokens 4096"), scratch.mock("--kv-tokens 8192 --fault short:2"));
    let entry = |name: &str, url: &str, facts: &str| {
        format!("[[engine]]\nname = {name:?}\nurl = {url:?}\ndisclosure = {{ {facts} }}\n")
    };
    scratch.write(
        "mocks.toml",
        entry("a", &a.url, "precision = \"float16\", gpu = \"a card\"") + &entry("b", &b.url, "precision = \"q4_0\""),
    );
    run(&scratch, "w.toml", "--salt 5").exits(0);
    run(&scratch, "w.toml", "--salt 5")
        .exits(0)
        .says("2 of 4 answers differed in length, such as 10 tokens on a and 5 on b")
        .says("This contest is unfair:")
        .says("4,096 on a and 8,192 on b")
        .says("f16 on a and q4_0 on b")
        .says("8 requests on a and b found more in the cache than the plan had put there");
    let disclosed = scratch.found("disclosure");
    assert_eq!(
        (column(&disclosed, "gpu"), column(&disclosed, "revision")),
        (json!(["a card (as the user states)", null]), json!([null, null]))
    );
}

#[test]
fn a_level_says_when_its_users_had_not_all_begun() {
    let scratch = Scratch::new().with_mocks(&[("a", "")]);
    scratch.write("w.toml", "lengths = { input = 20, output = 2 }\narrival = { users = 4, stagger = \"1s\" }\nwindow.duration = \"600ms\"\n");
    run(&scratch, "w.toml", "").exits(0).says("only 1 of 4 users had begun");
    run(&scratch, "w.toml", "--set window.warmup=1s").exits(0);
    assert_eq!(scratch.warning("fewer_users"), None);
}
