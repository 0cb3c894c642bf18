//! OpenTelemetry spans, and the exports of Langfuse and LiteLLM.

use serde_json::{Value, json};

use super::{assumption, at, inspected, latency, read_as};
use crate::harness::{Scratch, assert_names};
use crate::recordings::{jsonl, replayed, seconds_between, totals};

const START_S: u64 = 1_772_438_400;

fn otlp_span(id: &str, parent: &str, millis: [u64; 2], attributes: Value) -> Value {
    let pair = |(key, value): (&String, &Value)| match value {
        Value::String(text) => json!({"key": key, "value": {"stringValue": text}}),
        number if number.is_u64() => json!({"key": key, "value": {"intValue": number.to_string()}}),
        number => json!({"key": key, "value": {"doubleValue": number}}),
    };
    let [start, end] = millis.map(|time| (START_S * 1_000_000_000 + time * 1_000_000).to_string());
    json!({"traceId": "ab12", "spanId": id, "parentSpanId": parent, "startTimeUnixNano": start, "endTimeUnixNano": end,
           "attributes": attributes.as_object().unwrap().iter().map(pair).collect::<Vec<_>>()})
}

fn otlp(spans: &[Value]) -> Value {
    json!({"resourceSpans": [{"resource": {"attributes": []}, "scopeSpans": [{"spans": spans}]}]})
}

fn usage(operation: &str, input: u32, output: u32) -> Value {
    json!({"gen_ai.operation.name": operation, "gen_ai.usage.input_tokens": input, "gen_ai.usage.output_tokens": output})
}

#[test]
fn only_the_innermost_spans_of_calls_are_requests() {
    let scratch = Scratch::new();
    let mut second = usage("chat", 20, 11);
    second["gen_ai.usage.cache_read.input_tokens"] = 96.into();
    second["gen_ai.usage.cache_creation.input_tokens"] = 34.into();
    second["gen_ai.response.time_to_first_chunk"] = 0.05.into();
    let mut failed = otlp_span("f", "agent", [600, 700], usage("chat", 7, 0));
    failed["status"] = json!({"code": 2});
    let spans = [
        otlp_span("agent", "", [0, 900], usage("invoke_agent", 250, 21)),
        otlp_span("framework", "agent", [0, 110], usage("chat", 100, 10)),
        otlp_span("client", "framework", [0, 100], usage("chat", 100, 10)),
        otlp_span("embed", "agent", [100, 120], usage("embeddings", 9, 0)),
        otlp_span("http", "agent", [100, 120], json!({"http.request.method": "GET"})),
        // It follows its parent, and is not inside it.
        otlp_span("second", "client", [300, 550], second),
        failed,
    ];
    scratch.write("whole.json", format!("{:#}", otlp(&spans)));
    scratch.write("lines.jsonl", jsonl(spans.chunks(1).rev().map(otlp)));
    for file in ["whole.json", "lines.jsonl"] {
        assert_eq!(totals(&scratch, file), json!([4, 0.6, 257, 21, 96]));
        assert_eq!(inspected(&scratch, file)["skipped_rows"], 2);
        assert_eq!(latency(&scratch, file), json!([50.0, 20.0, 175.0]));
    }
    assert_names(&assumption(&scratch, "whole.json", "cache reads"), &["1 request"]);
    let rows = replayed(&scratch, "whole.json", "--ttft 300ms --tpot 0s");
    assert_eq!((rows.len(), seconds_between(&rows[0]["end_ns"], &rows[1]["due_ns"])), (2, 0.2));
}

#[test]
fn spans_are_read_in_each_convention_and_container() {
    let scratch = Scratch::new();
    let (question, answer) = ("q".repeat(40), "a".repeat(80));
    let parts = json!([{"role": "user", "parts": [{"type": "text", "content": question}]}]);
    let conventions = [
        json!({"gen_ai.operation.name": "chat", "gen_ai.input.messages": parts.to_string(), "gen_ai.output.text": answer}),
        json!({"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": question, "gen_ai.completion.0.content": answer}),
        json!({"openinference.span.kind": "LLM", "llm.token_count.prompt": 10, "llm.token_count.completion": 20}),
        json!({"gen_ai.usage.prompt_tokens": 10, "gen_ai.usage.completion_tokens": 20}),
    ];
    for attributes in conventions {
        let tag = |(key, value): (&String, &Value)| json!({"key": key, "value": value});
        let tags: Vec<Value> = attributes.as_object().unwrap().iter().map(tag).collect();
        let spans = |span: &dyn Fn(u64) -> Value| [0, 3].map(span);
        let containers = [
            otlp(&spans(&|time| otlp_span(&format!("s{time}"), "", [time * 1000; 2], attributes.clone()))),
            json!({"spans": spans(&|time| {
                json!({"trace_id": "t", "span_id": time, "start_time": at(time as f64), "attributes": attributes})
            })}),
            json!(spans(&|time| {
                json!({"context": {"trace_id": "t", "span_id": time}, "start_time": at(time as f64), "attributes": attributes})
            })),
            json!({"data": [{"spans": spans(&|time| {
                json!({"traceID": "t", "spanID": time, "startTime": (START_S + time) * 1_000_000, "duration": 9, "tags": tags})
            })}]}),
        ];
        for container in containers {
            scratch.write("spans.json", container.to_string());
            assert_eq!(
                totals(&scratch, "spans.json").as_array().unwrap()[..4],
                [json!(2), json!(3.0), json!(20), json!(40)],
                "{container}"
            );
            assert_eq!(read_as(&scratch, "spans.json"), json!(["otel", 1]));
        }
    }
}

fn csv(rows: &[Value]) -> String {
    let cell = |value: &Value| match value {
        Value::Null => String::new(),
        Value::String(text) => format!("\"{}\"", text.replace('"', "\"\"")),
        other => format!("\"{}\"", other.to_string().replace('"', "\"\"")),
    };
    let header: Vec<&str> = rows[0].as_object().unwrap().keys().map(String::as_str).collect();
    let line = |row: &Value| header.iter().map(|name| cell(&row[name])).collect::<Vec<_>>().join(",") + "\n";
    header.join(",") + "\n" + &rows.iter().map(line).collect::<String>()
}

#[test]
fn langfuse_is_read_from_a_trace_a_page_and_a_table_and_its_kinds_of_tokens_are_summed() {
    let scratch = Scratch::new();
    let observation = |kind: &str, time: f64, usage: Value| {
        json!({"id": format!("{kind}{time}"), "traceId": "t", "type": kind, "startTime": at(time), "userId": format!("u{time}"),
               "completionStartTime": at(time + 0.25), "endTime": at(time + 1.0), "usageDetails": usage, "input": null})
    };
    let observations = [
        observation(
            "GENERATION",
            8.0,
            json!({"input": 50, "input_cache_read": 200, "output": 10, "output_reasoning": 6, "total": 266}),
        ),
        observation("SPAN", 1.0, json!({})),
        observation("GENERATION", 2.0, json!({"input": 210, "output": 16, "output_reasoning": 6, "total": 226})),
    ];
    scratch.write(
        "trace.json",
        format!("{:#}", json!({"trace": {"id": "t", "sessionId": "s"}, "observations": observations})),
    );
    scratch.write("page.json", json!({"data": observations, "meta": {"page": 1}}).to_string());
    scratch.write(
        "table.jsonl",
        jsonl(observations.clone()).replace("startTime", "start_time").replace("usageDetails", "usage_details"),
    );
    scratch.write("table.csv", csv(&observations));
    for file in ["trace.json", "page.json", "table.jsonl", "table.csv"] {
        assert_eq!(totals(&scratch, file), json!([2, 6.0, 460, 32, 200]), "{file}");
        assert_eq!(read_as(&scratch, file), json!(["langfuse", 1]));
        assert_eq!(latency(&scratch, file), json!([250.0, 50.0, 1000.0]));
    }
    assert_eq!(read_as(&scratch, "page.json --set recording.columns.session=userId"), json!(["langfuse", 2]));
}

fn spend_log(time: f64, input: u32, messages: Value) -> Value {
    json!({"request_id": format!("r{time}"), "session_id": "s", "call_type": "acompletion", "cache_hit": "None",
           "startTime": at(time).replace('T', " ").replace('Z', "000"), "endTime": at(time + 1.0),
           "completionStartTime": at(time + 1.0), "prompt_tokens": input, "completion_tokens": 30, "messages": messages,
           "response": "{}"})
}

#[test]
fn litellm_is_read_without_its_prompts_and_its_cache_hits_are_not_sent() {
    let scratch = Scratch::new();
    let mut rows = [1.25, 5.25, 13.25].map(|time| spend_log(time, 100, "{}".into())).to_vec();
    scratch.write("spend.jsonl", jsonl(rows.clone()));
    scratch.write("spend.csv", csv(&rows));
    std::fs::create_dir(scratch.path("bucket")).unwrap();
    for (number, row) in rows.iter().enumerate() {
        scratch.write(&format!("bucket/{number}.json"), row.to_string());
    }
    for source in ["spend.jsonl", "spend.csv", "bucket"] {
        assert_eq!(totals(&scratch, source), json!([3, 12.0, 300, 90, 0]), "{source}");
        assert_eq!(read_as(&scratch, source), json!(["litellm", 1]));
        assert_eq!(latency(&scratch, source), json!([null, null, 1000.0]));
    }
    rows[0]["call_type"] = "ACOMPLETION".into();
    rows[1]["cache_hit"] = "True".into();
    rows[2]["metadata"] = json!({"usage_object": {"prompt_tokens_details": {"cached_tokens": 64}}}).to_string().into();
    scratch.write("spend.jsonl", jsonl(rows));
    assert_eq!(totals(&scratch, "spend.jsonl"), json!([3, 12.0, 200, 60, 64]));
}

#[test]
fn text_that_cannot_be_the_whole_prompt_does_not_change_the_load() {
    let scratch = Scratch::new();
    let said = |text: String| json!([{"role": "user", "content": text}]);
    let rows = [
        spend_log(0.0, 3000, said("Cut short by the logger".into())),
        spend_log(0.01, 20, said("A dump of some object. ".repeat(200))),
        spend_log(0.02, 500, said("redacted-by-litellm".into())),
    ];
    scratch.write("log.jsonl", jsonl(rows));
    assert_names(&assumption(&scratch, "log.jsonl", "far shorter"), &["1 request"]);
    assert_names(&assumption(&scratch, "log.jsonl", "cannot be the prompt"), &["1 request"]);
    let rows = replayed(&scratch, "log.jsonl", "--ttft 0s --tpot 0s");
    for (row, logged) in rows.iter().zip([3000, 20, 500]) {
        assert!((row["input_tokens"].as_i64().unwrap() - logged).abs() < 20, "{row}");
    }
}

#[test]
fn cached_tokens_say_what_is_shared_where_the_text_lacks_it() {
    let scratch = Scratch::new();
    let mut rows = [5000, 5200].map(|input| {
        spend_log(f64::from(input) / 100.0, input, json!([{"role": "user", "content": input.to_string()}]))
    });
    rows[1]["response"] = json!({"usage": {"prompt_tokens_details": {"cached_tokens": 4864}}});
    scratch.write("log.jsonl", jsonl(rows));
    assert_eq!(totals(&scratch, "log.jsonl"), json!([2, 2.0, 10_200, 60, 4864]));
}

#[test]
fn ids_that_are_new_for_each_request_do_not_split_a_conversation() {
    let scratch = Scratch::new();
    let message = |role: &str, text: &str| json!({"role": role, "content": text.repeat(20)});
    let history = [message("user", "Why?"), message("assistant", "So. "), message("user", "And?")];
    let rows = [1, 3].map(|messages| {
        let mut row = spend_log(messages as f64 * 5.0, messages as u32 * 20, json!(history[..messages]));
        row["session_id"] = format!("made-up-{messages}").into();
        row
    });
    scratch.write("log.jsonl", jsonl(rows));
    assert_eq!(totals(&scratch, "log.jsonl")[4], 20);
    assert_names(&assumption(&scratch, "log.jsonl", "the text decides"), &["2 requests"]);
    assert_eq!(read_as(&scratch, "log.jsonl"), json!(["litellm", 1]));
}

#[test]
fn a_call_counts_once_through_a_plain_span_and_when_it_is_written_twice() {
    let scratch = Scratch::new();
    let spans = [
        otlp_span("server", "http", [10, 90], usage("chat", 100, 10)),
        otlp_span("http", "client", [5, 95], json!({"http.request.method": "POST"})),
        otlp_span("client", "", [0, 100], usage("chat", 100, 10)),
        // A tool of this call makes another one.
        otlp_span("outer", "", [200, 500], usage("chat", 200, 10)),
        otlp_span("tool", "outer", [300, 450], json!({"gen_ai.operation.name": "execute_tool"})),
        otlp_span("inner", "tool", [310, 440], usage("chat", 400, 10)),
        otlp_span("inner", "tool", [310, 440], usage("chat", 400, 10)),
    ];
    scratch.write("forward.jsonl", jsonl(spans.chunks(1).map(otlp)));
    scratch.write("backward.jsonl", jsonl(spans.chunks(1).rev().map(otlp)));
    for file in ["forward.jsonl", "backward.jsonl"] {
        assert_eq!(totals(&scratch, file)[2], 700);
        assert_names(&assumption(&scratch, file, "logged again"), &["1 request"]);
        assert_names(&assumption(&scratch, file, "span around"), &["1 request"]);
    }
}

#[test]
fn overlapping_pages_of_langfuse_count_once_and_an_embedding_gets_no_answer() {
    let scratch = Scratch::new();
    let generation = |number: u32, usage: Value| {
        json!({"id": format!("o{number}"), "traceId": "t", "type": "GENERATION", "startTime": at(number.into()),
               "usageDetails": usage})
    };
    let calls = [
        generation(0, json!({"input": 100, "output": 10})),
        generation(1, json!({"input": 200, "output": 10})),
        generation(2, json!({"input": 500, "total": 500})),
    ];
    let page = |calls: &[Value]| json!({"data": calls, "meta": {"totalPages": 100}});
    scratch.write("pages.jsonl", jsonl(calls.windows(2).map(page)));
    assert_eq!(totals(&scratch, "pages.jsonl"), json!([3, 2.0, 300, 20, 0]));
    assumption(&scratch, "pages.jsonl", "100 pages");
    assert!(!inspected(&scratch, "pages.jsonl")["skipped"].to_string().contains("failed"));
}
