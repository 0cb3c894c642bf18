//! Several replicas behind one address, whose metrics pages are not those of one server.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::harness::{Scratch, assert_names};
use crate::scripted::Scripted;

/// `page` gets the number of the scrape.
fn serving_metrics(owner: &'static str, page: impl Fn(usize) -> String + Send + Sync + 'static) -> Scripted {
    let scrapes = AtomicUsize::new(0);
    Scripted::start(move |asked, peer| match asked.path.as_str() {
        "/v1/models" => peer.whole(200, json!({"data": [{"id": "m", "owned_by": owner}]})),
        "/metrics" => peer.whole(200, page(scrapes.fetch_add(1, Ordering::Relaxed))),
        _ => Ok(()),
    })
}

fn preemptions(count: usize) -> String {
    format!("vllm:num_preemptions_total {count}\nvllm:num_requests_running 1\n")
}

fn watch(scratch: &Scratch, server: &Scripted) -> Value {
    let readings = scratch.ok(&format!("watch {} --json --count 3 --interval 100ms", server.url)).stdout;
    serde_json::from_str::<Value>(readings.lines().last().unwrap()).unwrap()["engines"][0].take()
}

fn full_cache(scratch: &Scratch) -> Option<Value> {
    scratch.found("diagnoses").into_iter().find(|diagnosis| diagnosis["code"] == "kv_full")
}

#[test]
fn counters_of_several_replicas_are_no_preemptions() {
    let scratch = Scratch::new().with_workload();
    let balancer = serving_metrics("vllm", |scrape| preemptions([3, 40][scrape % 2]));
    scratch.replay(&balancer.url, "").exits(0);
    scratch.assert_warning("replicas", &["several replicas"]);
    assert_eq!(scratch.found("results")[0]["gauges"]["preemptions"], Value::Null);
    assert_eq!((full_cache(&scratch), scratch.warning("no_metrics")), (None, None));
    let status = watch(&scratch, &balancer);
    assert_names(&status["notes"], &["several replicas"]);
    assert_eq!((&status["diagnoses"], &status["restarts"]), (&json!([]), &json!(0)));

    let single = serving_metrics("vllm", preemptions);
    scratch.replay(&single.url, "").exits(0);
    assert_eq!(scratch.warning("replicas"), None);
    // A launched vLLM's cache is set in blocks, and --gpu-memory-utilization then changes nothing.
    assert_names(&full_cache(&scratch).unwrap()["advice"], &["kv_tokens", "--num-gpu-blocks-override"]);
}
