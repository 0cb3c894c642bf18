//! Each analysis finds what the mock planted, and nothing where nothing was.

use serde_json::{Value, json};

use crate::harness::{Output, Scratch, assert_names, assert_same_figure, column, float, int};

fn run(scratch: &Scratch, workload: &str, flags: &str) -> Output {
    let _ = std::fs::remove_dir_all(scratch.path("run"));
    scratch.run(&format!("run {workload} --lineup mocks.toml --out run {flags}"))
}

const SWEEP: &str =
    "lengths = { input = 20, output = 12 }\nwindow = { requests = 4, repeats = 3 }\narrival.users = [2, 4]\n";

#[test]
fn a_planted_speed_ratio_is_found_and_an_equal_engine_shows_no_gap() {
    let (fast, slow) = ("--ttft 15ms --tpot 15ms", "--ttft 60ms --tpot 60ms");
    let scratch = Scratch::new().with_mocks(&[("slow", slow), ("fast", fast), ("twin", slow)]);
    scratch.write("w.toml", SWEEP);
    let screen = run(&scratch, "w.toml", "").exits(0);
    screen.shows(&scratch.answer("scaling")["sentences"][0]);
    let (pairs, results) = (scratch.found("scaling")[0]["pairs"].clone(), scratch.found("results"));
    for (level, users) in [2.0, 4.0].into_iter().enumerate() {
        let [slow, fast, twin] =
            [0, 1, 2].map(|engine| float(&results[3 * level + engine]["output_tokens_per_s"]["value"]));
        // A loaded machine can only lower a throughput.
        assert!(slow.max(twin) <= 1.01 * users / 0.060 && fast <= 1.01 * users / 0.015, "{slow}, {fast}, {twin}");
        assert_same_figure(&pairs[0]["points"][level]["throughput_ratio"]["value"], fast / slow);
        assert_same_figure(&pairs[1]["points"][level]["throughput_ratio"]["value"], twin / slow);
        assert_eq!(pairs[0]["points"][level]["verdict"], "ahead");
    }
    assert_eq!((&pairs[0]["gap_from_level"], &pairs[1]["gap_from_level"]), (&json!(0), &Value::Null));
    let ranked = scratch.found("ranking")[0]["entries"].as_array().unwrap().clone();
    assert_eq!((&ranked[0]["engine"], column(&ranked, "rank")), (&json!("fast"), json!([1, 2, 2])));
    assert_eq!(ranked[0]["settings"], json!(["--ttft 15ms", "--tpot 15ms"]));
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
    run(&scratch, "w.toml", "--set arrival.users=[1,4]").exits(0);
    let scaling = &scratch.found("scaling")[0];
    let pair = &scaling["pairs"][0];
    assert_eq!(column(pair["points"].as_array().unwrap(), "verdict"), json!(["behind", "ahead"]), "{pair}");
    assert_eq!(pair["crossovers"], json!([[0, 1]]));
    let engines = scaling["engines"].as_array().unwrap();
    assert_eq!(column(engines, "knee_level"), json!([0, null]));
    assert_eq!(engines[1]["ceiling_tokens_per_s"], 40.0);
    let published = &scaling["published"][0];
    assert_eq!(published["published_output_tokens_per_s"], 160.0);
    assert_eq!(published["measured_output_tokens_per_s"], scratch.found("results")[3]["output_tokens_per_s"]["value"]);
    assert_names(&scratch.answer("scaling"), &["sprinter", "hauler", "knee", "a blog", "160"]);
}

#[test]
fn repeats_are_interleaved_and_each_has_its_own_draws_which_are_the_same_on_every_engine() {
    let scratch = Scratch::new().with_mocks(&[("a", "--tpot 1ms"), ("b", "--tpot 1ms")]);
    let lengths = "lengths = { input = { dist = 'uniform', min = 10, max = 5000 }, output = 2 }";
    scratch.write("w.toml", format!("{lengths}\narrival.rate = [50, 100]\nwindow = {{ requests = 4, repeats = 3 }}\n"));
    run(&scratch, "w.toml", "").exits(0).says("24 requests");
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
fn one_repeat_gives_no_interval_and_no_verdict() {
    let scratch = Scratch::new().with_workload().with_mocks(&[("a", "--tpot 1ms"), ("b", "--tpot 30ms")]);
    run(&scratch, "w.toml", "").exits(0);
    let point = &scratch.found("scaling")[0]["pairs"][0]["points"][0];
    assert_eq!(json!([point["verdict"], point["throughput_ratio"]["interval"]]), json!(["unclear", null]));
}

#[test]
fn greedy_answers_diverge_at_the_planted_token() {
    let scratch = Scratch::new().with_mocks(&[
        ("a", "--tpot 1ms"),
        ("same", "--tpot 1ms --tokens-per-event 3"),
        ("other", "--tpot 1ms --diverge-at 6"),
    ]);
    run(&scratch, "greedy", "--set lengths.output=12").exits(0);
    let mut found = scratch.found("greedy");
    let between_loads: Vec<Value> =
        found.iter().filter(|found| found["engine"] == found["other_engine"]).cloned().collect();
    assert_eq!(column(&between_loads, "differing"), json!([0, 0, 0]));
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
    run(&scratch, "w.toml", "").exits(0);
    assert_eq!(scratch.check("kv_size")["status"], "unfair");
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
    run(&scratch, "w.toml", "--set prefix.tokens=250").exits(0);
    assert_names(&scratch.answer("reuse"), &["estimated", "counters", "timing"]);
    let found = scratch.found("reuse");
    assert_eq!(column(&found, "cached_tokens_source"), json!(["server", "counters", "timing"]));
    assert_eq!(found[0]["granularity"], json!({"block_tokens": 32, "basis": "derived"}));
    assert_eq!((int(&found[0]["cached_tokens"]), int(&found[1]["cached_tokens"])), (4 * 224, 4 * 224));
    assert!((600..=4 * 224).contains(&int(&found[2]["cached_tokens"])), "{}", found[2]);
    // Half of the requests skip 224 tokens of 3 ms each, and none can save more than a whole prefill takes.
    let longest_ttft = float(&scratch.found("results")[0]["ttft_ms"]["max"]);
    assert!((250.0..longest_ttft / 2.0).contains(&float(&found[0]["ttft_saved_ms"])), "{}", found[0]);
}

#[test]
fn each_policy_for_a_full_cache_is_told_apart_at_its_cliff() {
    let policies = ["queue", "preempt", "cut", "reject", "fail"];
    let flags = policies.map(|policy| format!("--tpot 12ms --when-full {policy}"));
    let mocks: Vec<(&str, &str)> = policies.into_iter().zip(flags.iter().map(String::as_str)).collect();
    let scratch = Scratch::new().with_mocks(&mocks);
    let lengths = "lengths = { input = 160, output = 128 }\ncache = { kv_tokens = 1024, kv_pool = \"unified\" }\n";
    scratch.write("w.toml", format!("{lengths}overload = true\narrival.users = [2, 4]\nwindow.requests = 5\n"));
    run(&scratch, "w.toml", "").exits(0);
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
    assert_eq!(json!([beyond[4]["affected"], beyond[4]["requests"]]), json!([[4], 5]));
    assert_names(&scratch.answer("exhaustion"), &["4 of 5"]);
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
    run(&scratch, "w.toml", "--set overload=true").exits(0);
    let found = &scratch.found("kv_exhaustion")[0];
    assert_eq!(found["behaviour"], json!([]));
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
    let loading = &scratch.json("run/manifest.json")["engines"][0]["first_requests"][0];
    assert!(int(&loading["ttft_ns"]) >= 2_000_000_000, "the preflight waits for the model to load: {loading}");
    for found in scratch.found("depth") {
        let mut rows = scratch.requests("mock");
        rows.retain(|row| row["level"] == found["level"] && row["phase"] == "measured");
        let mean_rate = |tokens: f64, from: &str, until: &str| {
            rows.iter().map(|row| tokens * 1e9 / (float(&row[until]) - float(&row[from]))).sum::<f64>() / 3.0
        };
        // The mock prefills 500 tokens a second at most. Counting the cached depth too would give up to 1,500.
        let possible = 0.999 * mean_rate(256.0, "sent_ns", "first_token_ns")..520.0;
        assert!(possible.contains(&float(&found["prompt_tokens_per_s"]["mean"])), "{found}");
        assert_same_figure(&found["output_tokens_per_s"]["mean"], mean_rate(15.0, "first_token_ns", "last_token_ns"));
        assert_eq!(found["depth_was_cached"], true);
    }
}

#[test]
fn a_planted_model_load_time_shows_in_the_cold_start() {
    let scratch = Scratch::new().with_workload().with_mocks(&[("a", "--load-time 1500ms")]);
    run(&scratch, "w.toml", "").exits(0);
    let found = &scratch.found("cold_start")[0];
    let [ttft, load, prefill] = ["ttft_ms", "load_ms", "prefill_ms"].map(|key| float(&found["first_request"][key]));
    assert!(ttft >= 1500.0 && load > prefill && load > float(&found["next_requests"]["ttft_ms"]), "{found}");
    assert_same_figure(&found["first_request"]["ttft_ms"], load + prefill);
    assert!(float(&found["ready_s"]) > 0.0, "{found}");
}

#[test]
fn the_search_finds_each_engines_slots_and_exits_with_1_only_if_no_load_meets_the_slo() {
    let scratch = Scratch::new().with_mocks(&[("three", "--slots 3 --tpot 100ms"), ("five", "--slots 5 --tpot 100ms")]);
    let slo = "slo = { ttft = \"500ms\", search = true }";
    scratch.write(
        "w.toml",
        format!("lengths = {{ input = 20, output = 10 }}\narrival.users = 2\nwindow.duration = \"200ms\"\n{slo}\n"),
    );
    run(&scratch, "w.toml", "").exits(0);
    let found = scratch.found("capacity");
    assert_eq!(
        (column(&found, "passing_load"), column(&found, "failing_load")),
        (json!([3.0, 5.0]), json!([4.0, 6.0]))
    );
    assert_names(&found[0]["misses"], &["TTFT", "500 ms", "75%"]);
    assert_names(&scratch.answer("capacity"), &["three", "3 users", "five", "5 users"]);

    run(&scratch, "w.toml", "--set slo.ttft=1ms").exits(1);
    let five = &scratch.found("capacity")[1];
    assert_eq!(json!([five["passing_load"], five["failing_load"]]), json!([null, 1.0]));

    run(&scratch, "w.toml", "--set slo.search=false --set arrival.users=4").exits(1);
    let passed: Vec<Value> = scratch.found("results").iter().map(|result| result["slo"]["passed"].clone()).collect();
    assert_eq!(passed, [false, true]);
}

#[test]
fn each_unfair_condition_fails_its_check() {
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
    run(&scratch, "w.toml", "--salt 5").exits(0).says("unfair");
    for (name, evidence) in [
        ("output_tokens", &["2 of 4", "10", "5"][..]),
        ("kv_size", &["4,096", "8,192"]),
        ("precision", &["f16", "q4_0"]),
        ("cache_hits", &["8 requests"]),
    ] {
        assert_eq!(scratch.check(name)["status"], "unfair", "{name}");
        scratch.assert_warning("unfair", evidence);
    }
    let disclosed = scratch.found("disclosure");
    assert_names(&disclosed[0]["gpu"], &["a card", "user"]);
    assert_eq!((&disclosed[1]["gpu"], column(&disclosed, "revision")), (&Value::Null, json!([null, null])));
}

#[test]
fn a_level_says_when_its_users_had_not_all_begun() {
    let scratch = Scratch::new().with_mocks(&[("a", "")]);
    scratch.write("w.toml", "lengths = { input = 20, output = 2 }\narrival = { users = 4, stagger = \"1s\" }\nwindow.duration = \"600ms\"\n");
    run(&scratch, "w.toml", "").exits(0);
    scratch.assert_warning("fewer_users", &["1 of 4", "window.warmup"]);
    run(&scratch, "w.toml", "--set window.warmup=1s").exits(0);
    assert_eq!(scratch.warning("fewer_users"), None);
}
