//! Speculative decoding: what is drafted and accepted, as responses or counters give it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};

use crate::harness::{Scratch, assert_same_figure, column, float, int};
use crate::installed;
use crate::scripted::Scripted;

const WARNING: &str = "speculation_on_random_words";

fn by_level(scratch: &Scratch, engine: &str) -> Vec<Value> {
    let results = scratch.found("results").into_iter().filter(|result| result["engine"] == engine);
    results.map(|mut result| result["speculation"].take()).collect()
}

/// Answers of 10 tokens, with counts as llama.cpp gives them: 6 of 8 accepted at the first level, and 3 at the second.
fn counting_in_responses(drafts: bool) -> Scripted {
    Scripted::start(move |asked, peer| {
        let Some(id) = asked.headers.get("x-request-id") else { return Ok(()) };
        let mut timings = json!({"predicted_n": 10});
        if drafts {
            timings["draft_n"] = 8.into();
            timings["draft_n_accepted"] = if id.contains(".l0.") { 6 } else { 3 }.into();
        }
        peer.begin(200)?;
        (0..10).try_for_each(|_| peer.token(" a"))?;
        peer.chunk(format!("data: {}\n\n", json!({"choices": [], "timings": timings})))?;
        peer.finish()
    })
}

#[test]
fn counts_in_responses_give_each_level_its_acceptance_rate_and_tokens_a_step() {
    let scratch = Scratch::new().with_workload();
    let engines = format!("on={} --engine off={}", counting_in_responses(true).url, counting_in_responses(false).url);
    let screen = scratch.replay(&engines, "--set arrival.users=[1,2]").exits(0);
    let found = by_level(&scratch, "on");
    assert_eq!(column(&found, "draft_tokens"), json!([32, 32]));
    assert_eq!(column(&found, "acceptance_rate"), json!([0.75, 0.375]));
    // Nine tokens follow the first, in three steps or in six.
    assert_eq!(column(&found, "tokens_per_step"), json!([3.0, 1.5]));
    assert_eq!(by_level(&scratch, "off"), [Value::Null, Value::Null]);
    assert_eq!(column(&scratch.requests("on"), "accepted_draft_tokens"), json!([6, 6, 6, 6, 3, 3, 3, 3]));

    screen.shows(&scratch.answer("speculation")["sentences"][0]).says("2 users on 32 12 37.5% 1.5");
    assert!(scratch.read("run/report.html").contains("Tokens a step, for one request"));
    assert!(scratch.read("run/results.csv").contains(",0.375,1.5\n"));
    let warning = scratch.assert_warning(WARNING, &["prompts.corpus"]);
    assert_eq!((&warning["engine"], &warning["levels"]), (&json!("on"), &json!([0, 1])));
}

#[test]
fn real_text_gets_no_warning_and_an_engine_that_never_drafts_is_named() {
    let scratch = Scratch::new().with_workload();
    let server = counting_in_responses(true);
    scratch.write("text.txt", "the tide was low and the boats lay still ".repeat(20));
    scratch.replay(&server.url, "--set prompts.corpus=text.txt").exits(0);
    assert_eq!((scratch.warning(WARNING), &by_level(&scratch, "openai")[0]["accepted_tokens"]), (None, &json!(24)));

    let url = counting_in_responses(false).url;
    scratch.write("lineup.toml", format!("[[engine]]\nurl = '{url}'\ndisclosure = {{ speculation = 'ngram' }}"));
    std::fs::remove_dir_all(scratch.path("run")).unwrap();
    scratch.ok("run w.toml --lineup lineup.toml --out run").says("drafted no token");
    let found = &by_level(&scratch, "openai")[0];
    assert_eq!(json!([found["acceptance_rate"], found["tokens_per_step"]]), json!([null, 1.0]));
    scratch.assert_warning(WARNING, &[]);
}

/// Counters as vLLM has them, which each answer of 10 tokens raises by 3 drafts of 4 tokens.
fn counting_in_metrics(accepted: u64) -> Scripted {
    let answers = Arc::new(AtomicU64::new(100));
    Scripted::start(move |asked, peer| {
        let so_far = answers.fetch_add(asked.is_load().into(), Ordering::Relaxed);
        let counters = [
            ("spec_decode_num_drafts", 3),
            ("spec_decode_num_draft_tokens", 12),
            ("spec_decode_num_accepted_tokens", accepted),
            ("generation_tokens", 10),
            ("request_success", 1),
        ];
        let page = counters.map(|(name, each)| format!("vllm:{name}_total{{engine=\"0\"}} {}\n", each * so_far));
        match asked.path.as_str() {
            "/v1/models" => peer.whole(200, json!({"data": [{"id": "m", "owned_by": "vllm"}]})),
            "/metrics" => peer.whole(200, page.concat()),
            _ => Ok(()),
        }
    })
}

#[test]
fn counters_give_the_same_figures_and_a_step_is_counted_for_each_draft() {
    let scratch = Scratch::new().with_workload();
    // With 3 accepted, three more steps had no draft. With 9, three were accepted beyond the end of the answer.
    for (accepted, rate, step, length) in [(3, 0.25, 1.5, 2.0), (9, 0.75, 3.0, 4.0)] {
        scratch.replay(&counting_in_metrics(accepted).url, "--set arrival.users=[1,2]").exits(0);
        let expected = json!({
            "source": "counters", "draft_tokens": 48, "accepted_tokens": 4 * accepted,
            "acceptance_rate": rate, "tokens_per_step": step, "mean_acceptance_length": length,
        });
        assert_eq!(by_level(&scratch, "vllm"), [expected.clone(), expected]);
    }
}

/// The penalties make the tiny model repeat each token a few times, so that some n-gram drafts are right.
const REPETITIVE: &str = "
    lengths = { input = 60, output = 100 }
    arrival.users = [1, 3]
    window.requests = 6
    request.body = { presence_penalty = -2, frequency_penalty = 0.3 }";

fn with_arguments(mut entry: toml::Table, name: &str, arguments: &[&str]) -> toml::Table {
    entry["args"].as_array_mut().unwrap().extend(arguments.iter().map(|word| toml::Value::from(*word)));
    entry.insert("name".into(), name.into());
    entry
}

fn run_probed(entries: Vec<toml::Table>) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("w.toml", REPETITIVE);
    installed::write_lineup(&scratch, entries);
    scratch.ok("run w.toml --lineup lineup.toml --probe --salt 1 --out run");
    assert_eq!(scratch.warning("probes"), None);
    scratch
}

/// By the probes: the steps of decode that each request of a level was in, and the tokens that they checked.
fn steps_and_tokens(scratch: &Scratch, engine: &str, level: usize) -> (i64, i64) {
    let (mut steps, mut tokens) = (0, 0);
    for span in scratch.table("run/spans.parquet") {
        if span["engine"] == engine && span["level"] == level && span["mark"] == "batch" {
            let shares = span["tokens"].as_array().unwrap().iter().zip(span["prefill_tokens"].as_array().unwrap());
            for (share, _) in shares.filter(|(_, prefill)| **prefill == 0) {
                steps += 1;
                tokens += int(share);
            }
        }
    }
    (steps, tokens)
}

/// Whether the probes gave any of the time of the engine's requests to drafting.
fn has_draft_stage(scratch: &Scratch, engine: &str) -> bool {
    let levels = scratch.found("probed");
    let level = levels.iter().find(|level| level["engine"] == engine).unwrap();
    level["stages"]["stages"].as_array().unwrap().iter().any(|time| time["stage"] == "draft")
}

/// The tokens that follow the first in a level's six answers.
const DECODED: f64 = 6.0 * 99.0;

#[test]
#[ignore = "needs llama.cpp; run scripts/test"]
fn llama_cpps_figures_are_those_of_the_batches_that_its_model_ran() {
    let llama = installed::entry("llama.cpp");
    let ngram = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "2", "--spec-ngram-simple-size-m", "4"];
    let model = ["--spec-type", "draft-simple", "-md", installed::model(&llama), "--spec-draft-p-min", "0"];
    let scratch = run_probed(vec![
        with_arguments(llama.clone(), "ngram", &ngram),
        with_arguments(llama.clone(), "model", &[&model[..], &["--spec-draft-n-max", "2"]].concat()),
        with_arguments(llama.clone(), "plain", &[]),
    ]);
    for engine in ["ngram", "model"] {
        assert_eq!(by_level(&scratch, engine).len(), 2);
        for (level, found) in by_level(&scratch, engine).iter().enumerate() {
            let (steps, tokens) = steps_and_tokens(&scratch, engine, level);
            assert_eq!(int(&found["draft_tokens"]), tokens - steps, "{engine}: {found}");
            assert_same_figure(&found["tokens_per_step"], DECODED / steps as f64);
        }
        assert!(has_draft_stage(&scratch, engine));
        assert_eq!(column(&scratch.requests(engine), "output_tokens"), json!(vec![100; 12]));
    }
    let rate = float(&by_level(&scratch, "ngram")[0]["acceptance_rate"]);
    assert!(0.0 < rate && rate < 1.0, "{rate}");
    assert_eq!((by_level(&scratch, "plain"), has_draft_stage(&scratch, "plain")), (vec![Value::Null; 2], false));
    let warnings = scratch.found("warnings").into_iter().filter(|warning| warning["code"] == WARNING);
    assert_eq!(column(&warnings.collect::<Vec<_>>(), "engine"), json!(["ngram", "model"]));
}

mod vllm {
    use super::*;

    #[test]
    #[ignore = "needs vLLM; run scripts/test-slow"]
    fn its_figures_are_those_of_the_batches_that_its_model_ran() {
        let config =
            r#"{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2, "prompt_lookup_max": 2}"#;
        let scratch =
            run_probed(vec![with_arguments(installed::entry("vllm"), "vllm", &["--speculative-config", config])]);
        assert_eq!(by_level(&scratch, "vllm").len(), 2);
        for (level, found) in by_level(&scratch, "vllm").iter().enumerate() {
            let (steps, tokens) = steps_and_tokens(&scratch, "vllm", level);
            assert_eq!(int(&found["draft_tokens"]), tokens - steps, "{found}");
            let rate = float(&found["acceptance_rate"]);
            assert!(0.0 < rate && rate < 1.0, "{found}");
            // Each answer's last step may accept up to four tokens that are never sent, and hide as many steps.
            let counted_steps = (DECODED / float(&found["tokens_per_step"])).round() as i64;
            assert!((steps - 6 * 4..=steps).contains(&counted_steps), "{steps} steps: {found}");
        }
        assert!(has_draft_stage(&scratch, "vllm"));
        assert_eq!(column(&scratch.requests("vllm"), "output_tokens"), json!(vec![100; 12]));
        scratch.assert_warning(WARNING, &[]);
    }
}
