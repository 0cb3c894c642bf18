//! Sentences about a full KV cache, a load that can go on and the best engine, in cases where the plain reading would be false.

use serde_json::json;

use crate::harness::{Scratch, assert_names};

/// Four requests of 288 tokens at once, which is 113% of a cache of 1,024.
const RUN: &str = "run --lineup mocks.toml --out run --input-len 208 --output-len 80 --concurrency 4 --num-prompts 4";
const SMALL_CACHE: &str = "--ttft 1ms --tpot 5ms --kv-tokens 1024";

fn answer(scratch: &Scratch, question: &str) -> String {
    scratch.answer(question).to_string()
}

#[test]
fn an_engine_that_hides_its_preemptions_is_not_said_to_have_had_room() {
    let scratch = Scratch::new().with_mocks(&[("a", &format!("{SMALL_CACHE} --when-full preempt --hide metrics"))]);
    scratch.ok(&format!("{RUN} --set overload=true"));
    assert!(!answer(&scratch, "exhaustion").contains("never ran out"), "{}", answer(&scratch, "exhaustion"));
}

#[test]
fn failures_beside_an_empty_cache_are_not_for_lack_of_room() {
    let scratch = Scratch::new().with_mocks(&[("a", "--ttft 1ms --tpot 1ms --kv-tokens 65536 --fault http-error:2")]);
    scratch.run(&format!("{RUN} --set overload=true"));
    assert_eq!(scratch.found("results")[0]["requests"]["failed"], 2);
    assert_eq!(scratch.found("kv_exhaustion")[0]["behaviour"], json!([]));
}

#[test]
fn the_first_entry_is_said_to_have_cut_answers_short() {
    let (cutting, slow) = (format!("{SMALL_CACHE} --when-full cut"), "--ttft 1ms --tpot 40ms");
    let scratch = Scratch::new().with_mocks(&[("cutting", &cutting), ("slow", slow)]);
    scratch.ok(RUN);
    let short = scratch.found("results")[0]["requests"]["short"].take();
    assert_names(&json!(answer(&scratch, "ranking")), &[&format!("cut {short} short")]);
}

#[test]
fn a_prompt_beyond_the_context_of_a_roomy_cache_is_no_exhaustion() {
    let scratch = Scratch::new().with_mocks(&[("a", "--context-tokens 64"), ("b", "--ttft 1ms --tpot 1ms")]);
    scratch.run(&format!("{RUN} --set overload=true"));
    assert_eq!(scratch.found("results")[0]["requests"]["failed"], 4);
    assert!(scratch.found("kv_exhaustion").iter().all(|found| found["behaviour"] == json!([])));
}

#[test]
fn a_few_requests_do_not_show_that_a_rate_can_go_on() {
    let scratch = Scratch::new().with_mocks(&[("a", "--slots 1 --ttft 1ms --tpot 5ms")]);
    scratch.ok("run --lineup mocks.toml --out run --input-len 8 --output_len=8 --rate 50,500 --num_prompts 8 --set slo.ttft=60s");
    assert_names(&json!(answer(&scratch, "scaling")), &["cannot tell", "8 requests"]);
    assert_names(&json!(answer(&scratch, "capacity")), &["does not show", "8 requests"]);
}

#[test]
fn a_tie_after_one_repeat_asks_for_repeats_and_the_command_has_the_varied_value() {
    let scratch = Scratch::new().with_workload();
    scratch.write(
        "l.toml",
        "[[engine]]\nkind = 'mock'\nargs = ['--tpot', '1ms']\nvary = { ACME_MODE = ['mode-1', 'mode-2'] }",
    );
    scratch.ok("run w.toml --lineup l.toml --out run");
    assert_names(&json!(answer(&scratch, "ranking")), &["--repeats"]);
    assert_names(&scratch.found("ranking")[0]["entries"][0]["command"], &["ACME_MODE=mode-"]);
}
