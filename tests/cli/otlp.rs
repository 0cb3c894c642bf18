//! `abreast export`, and the `traceparent` header.

use serde_json::{Value, json};

use crate::harness::{Scratch, int};
use crate::recordings::totals;
use crate::scripted::Scripted;

const CHATS: &str = r#"
endpoint = "chat"
keep_text = true
lengths = { input = 200, output = 6 }
conversation = { turns = 2, system = 64, followup = 40 }
arrival.rate = 50
window.requests = 6
"#;

/// Parses every line with the official types, whose own JSON has ids in base 64. Prints the spans as they hold them.
const PARSE: &str = r#"
import base64, json
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

def with_binary_ids(value):
    for key in ("traceId", "spanId", "parentSpanId"):
        if key in value:
            value[key] = base64.b64encode(bytes.fromhex(value[key])).decode()
    return value

def plain(pairs):
    return {pair.key: getattr(pair.value, kind) for pair in pairs if (kind := pair.value.WhichOneof("value")) != "array_value"}

spans = []
for line in open("RUN/otlp.jsonl"):
    request = ParseDict(json.loads(line, object_hook=with_binary_ids), ExportTraceServiceRequest())
    for resource in request.resource_spans:
        for span in resource.scope_spans[0].spans:
            assert (len(span.trace_id), len(span.span_id)) == (16, 8)
            spans.append({
                "service": plain(resource.resource.attributes)["service.name"], "trace": span.trace_id.hex(),
                "id": span.span_id.hex(), "parent": span.parent_span_id.hex(), "kind": span.kind,
                "start": span.start_time_unix_nano, "end": span.end_time_unix_nano, **plain(span.attributes),
            })
print(json.dumps(spans))
"#;

fn spans(text: &str) -> Vec<Value> {
    let of_line = |line: &str| {
        let mut batch: Value = serde_json::from_str(line).unwrap();
        std::mem::take(batch["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array_mut().unwrap())
    };
    text.lines().flat_map(of_line).collect()
}

fn attribute<'a>(span: &'a Value, key: &str) -> &'a Value {
    let pair = span["attributes"].as_array().unwrap().iter().find(|pair| pair["key"] == key);
    pair.map_or(&Value::Null, |pair| pair["value"].as_object().unwrap().values().next().unwrap())
}

/// Exports a run, and checks what the official types read against its table of requests. Gives the engines' spans.
pub fn assert_official_types_parse(scratch: &Scratch, run: &str) -> Vec<Value> {
    scratch.ok(&format!("export {run}"));
    let spans: Vec<Value> = serde_json::from_str(&scratch.python(&PARSE.replace("RUN", run))).unwrap();
    let (requests, calls): (Vec<Value>, Vec<Value>) = spans.into_iter().partition(|span| span["service"] == "abreast");
    let rows = scratch.table(&format!("{run}/requests.parquet"));
    let epoch = int(&scratch.json(&format!("{run}/manifest.json"))["epoch"]["unix_ns"]);
    assert_eq!(requests.len(), rows.len());
    for row in &rows {
        let span = requests.iter().find(|span| span["abreast.request_id"] == row["request_id"]).unwrap();
        let usage = ["input_tokens", "cache_read.input_tokens", "output_tokens"]
            .map(|name| &span[format!("gen_ai.usage.{name}")]);
        assert_eq!(usage, [&row["input_tokens"], &row["cached_tokens"], &row["output_tokens"]]);
        assert_eq!(json!([span["kind"], int(&span["end"]) - epoch]), json!([3, row["end_ns"]]));
    }
    let key = |span: &Value, id: &str| (span["trace"].to_string(), span[id].to_string());
    let by_id: std::collections::HashMap<_, _> =
        requests.iter().chain(&calls).map(|span| (key(span, "id"), span)).collect();
    assert_eq!(by_id.len(), requests.len() + calls.len());
    for call in &calls {
        let parent = by_id[&key(call, "parent")];
        let times = [&parent["start"], &call["start"], &call["end"], &parent["end"]].map(int);
        assert!(parent["service"] == "abreast" || times.is_sorted(), "{call} {parent}");
    }
    calls
}

#[test]
#[ignore = "needs Python with opentelemetry-proto; run scripts/test"]
fn the_official_protobuf_types_parse_the_export() {
    let scratch = Scratch::new();
    scratch.write("w.toml", CHATS);
    let mock = scratch.mock("--ttft 5ms --tpot 1ms");
    scratch.ok(&format!("run w.toml --engine {} --out run", mock.url));
    assert_eq!(assert_official_types_parse(&scratch, "run"), [] as [Value; 0]);
}

#[test]
fn the_header_has_the_ids_of_the_exported_span_and_is_sent_only_if_asked_for() {
    let scratch = Scratch::new();
    let mut headers = Vec::new();
    for (run, is_asked) in [("plain", false), ("first", true), ("second", true)] {
        let server = Scripted::plain();
        let flags = format!(
            "--input-len 20 --output-len 2 --num-prompts 3 --concurrency 1 --salt 7 --set request.traceparent={is_asked}"
        );
        scratch.ok(&format!("run {flags} --engine {} --out {run}", server.url));
        let exported = spans(&scratch.ok(&format!("export {run} --out -")).stdout);
        for asked in server.load() {
            let is_its_span = |span: &&Value| *attribute(span, "abreast.request_id") == *asked.headers["x-request-id"];
            let span = exported.iter().find(is_its_span).unwrap();
            let [trace, id] = ["traceId", "spanId"].map(|key| span[key].as_str().unwrap());
            assert_eq!((trace.len(), id.len()), (32, 16));
            assert_eq!(asked.headers.get("traceparent"), is_asked.then(|| format!("00-{trace}-{id}-01")).as_ref());
            headers.push(trace.to_owned());
        }
    }
    assert_eq!(std::collections::BTreeSet::from_iter(&headers).len(), 9);
}

#[test]
fn an_export_has_no_text_and_reads_back_as_the_run_does() {
    let scratch = Scratch::new();
    scratch.write("w.toml", format!("{CHATS}request.headers.authorization = 'Bearer hunter2hunter2'\n"));
    let (good, faulty) =
        (scratch.mock("--ttft 5ms --tpot 1ms"), scratch.mock("--ttft 0s --tpot 0s --fault http-error:2"));
    scratch.ok(&format!("run w.toml --engine {} --engine {} --out run", good.url, faulty.url));
    let rows = scratch.table("run/requests.parquet");
    scratch.ok("export run --out spans.jsonl").says(&format!("{} requests", rows.len()));
    scratch.run("export run --out spans.jsonl").exits(2).says("spans.jsonl");
    let text = scratch.read("spans.jsonl");
    let prompt: Value = serde_json::from_str(rows[0]["prompt"].as_str().unwrap()).unwrap();
    assert!(!text.contains("hunter2") && !text.contains(&prompt[0]["content"].as_str().unwrap()[..30]));
    let failed: Vec<Value> = spans(&text).into_iter().filter(|span| span["status"]["code"] == 2).collect();
    assert_eq!(failed.len(), rows.iter().filter(|row| row["outcome"] == "http_error").count());
    assert_eq!(attribute(&failed[0], "error.type"), attribute(&failed[0], "http.response.status_code"));
    assert_eq!(totals(&scratch, "spans.jsonl"), totals(&scratch, "run"));
    let sessions =
        |source: &str| scratch.ok(&format!("inspect {source} --json")).json()["levels"][0]["sessions"].take();
    assert_eq!(sessions("spans.jsonl"), sessions("run"));
}
