//! Fields of a request that change its load without being part of its prompt.

use serde_json::{Value, json};

use crate::harness::Scratch;
use crate::record::{Upstream, recorder, stop, words};

/// Three turns that only append, to an upstream that caches nothing. Gives what `inspect` finds.
fn inspected(fields: impl Fn(usize) -> Value) -> Value {
    let (scratch, upstream) = (Scratch::new(), Upstream::new());
    let recorder = recorder(&scratch, &upstream.address(), "");
    let mut messages = vec![json!({"role": "system", "content": words("rule", 300)})];
    for turn in 0..3 {
        messages.push(json!({"role": "user", "content": words(&format!("ask{turn}-"), 20)}));
        let mut request = fields(turn);
        request["messages"] = messages.clone().into();
        let answer = json!({"role": "assistant", "content": words(&format!("say{turn}-"), 20)});
        let usage = json!({"prompt_tokens": 320 + 40 * turn, "completion_tokens": 20,
                           "prompt_tokens_details": {"cached_tokens": 0}});
        let reply = json!({"choices": [{"message": answer, "finish_reason": "stop"}], "usage": usage});
        upstream.exchange(&recorder, "/v1/chat/completions", &request.to_string(), "200 OK", &reply.to_string());
        messages.push(answer);
    }
    drop(upstream);
    stop(recorder);
    scratch.ok("inspect rec.jsonl --json").json()
}

#[test]
fn a_client_that_keeps_itself_from_the_cache_is_named_and_its_replay_shares_nothing() {
    let turned_off = inspected(|_| json!({"cache_prompt": false}));
    let salted = inspected(|turn| json!({"cache_salt": format!("s{turn}")}));
    for (found, kind) in [(turned_off, "cache_turned_off"), (salted, "cache_salt_changed")] {
        let total = &found["cache_breaks"][0]["kinds"][0];
        assert_eq!(json!([total["kind"], total["requests"], total["lost_tokens"]]), json!([kind, 2, 320 + 360]));
        assert_eq!(json!([found["engine_misses"]["requests"], found["ideal_cached_tokens"]]), json!([0, 0]));
    }
}

#[test]
fn one_salt_breaks_nothing_and_further_answers_are_named() {
    let found = inspected(|_| json!({"cache_salt": "mine", "n": 3}));
    assert_eq!(json!([found["cache_breaks"], found["engine_misses"]["requests"]]), json!([[], 2]));
    assert_eq!(found["unsent"], json!({"further_answer": {"parts": 6, "requests": 3}}));
}
