//! Sentences about a full KV cache and about the best engine, in cases where the plain reading would be false.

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
