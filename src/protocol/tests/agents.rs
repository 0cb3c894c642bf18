//! Conversations with tools, in the three chat protocols.

use serde_json::{Value, json};

use crate::model::{Outcome, OutputKind};
use crate::protocol::{
    Answer, ClientPrompt, Item, LimitField, OutgoingRequest, Output, Reported, ResponseDecoder, StreamEnd,
    ToolDefinition, for_endpoint,
};
use crate::time::Nanos;
use crate::workload::{Endpoint, Role};

fn chat_form(endpoint: Endpoint, body: &Value) -> Value {
    let request = for_endpoint(endpoint).decode_request(body).unwrap();
    let ClientPrompt::Chat { messages, template_fields } = request.prompt else { panic!() };
    json!({"messages": messages, "tools": template_fields.get("tools"), "limit": request.max_tokens})
}

fn call(id: &str, path: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": "read", "arguments": format!(r#"{{"path":"{path}"}}"#)}})
}

/// The conversation of the next two tests.
fn expected(ids: [&str; 2]) -> Value {
    let function = json!({"name": "read", "description": "Reads", "parameters": {"type": "object"}});
    json!({
        "messages": [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": "Compare"},
            {"role": "assistant", "content": "Looking", "reasoning_content": "Two files",
             "tool_calls": [call(ids[0], "a"), call(ids[1], "b")]},
            {"role": "tool", "tool_call_id": ids[0], "content": "one"},
            {"role": "tool", "tool_call_id": ids[1], "content": "two"},
            {"role": "user", "content": "Go on"},
        ],
        "tools": [{"type": "function", "function": function}],
        "limit": 7,
    })
}

#[test]
fn responses_and_messages_requests_read_as_the_same_chat() {
    let cached = json!({"type": "ephemeral"});
    let messages = json!({
        "max_tokens": 7,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1a2b3;"},
            {"type": "text", "text": "Be brief", "cache_control": cached},
        ],
        "tools": [{"name": "read", "description": "Reads", "input_schema": {"type": "object"}, "cache_control": cached}],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Compare", "cache_control": cached}]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Two files", "signature": "s"},
                {"type": "text", "text": "Looking"},
                {"type": "tool_use", "id": "x", "name": "read", "input": {"path": "a"}},
                {"type": "tool_use", "id": "y", "name": "read", "input": {"path": "b"}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "x", "content": "one"},
                {"type": "tool_result", "tool_use_id": "y", "content": [{"type": "text", "text": "two"}]},
                {"type": "text", "text": "Go on"},
            ]},
        ],
    });
    assert_eq!(chat_form(Endpoint::Messages, &messages), expected(["x", "y"]));
    let responses = json!({
        "max_output_tokens": 7,
        "instructions": "Be brief",
        "previous_response_id": "resp_1",
        "tools": [{"type": "function", "name": "read", "description": "Reads", "parameters": {"type": "object"}}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Compare"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Two files"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking"}]},
            {"type": "function_call", "call_id": "x", "name": "read", "arguments": r#"{"path":"a"}"#},
            {"type": "function_call", "call_id": "y", "name": "read", "arguments": r#"{"path":"b"}"#},
            {"type": "function_call_output", "call_id": "x", "output": "one"},
            {"type": "function_call_output", "call_id": "y", "output": [{"type": "input_text", "text": "two"}]},
            {"role": "user", "content": "Go on"},
        ],
    });
    assert_eq!(chat_form(Endpoint::Responses, &responses), expected(["x", "y"]));
    let request = for_endpoint(Endpoint::Responses).decode_request(&responses).unwrap();
    assert_eq!(request.previous_response_id.as_deref(), Some("resp_1"));
}

/// The body, and the prompt as it is stored.
fn encode(endpoint: Endpoint, items: &[Item], tools: &[ToolDefinition], contents: &[&str]) -> (Value, Value) {
    let protocol = for_endpoint(endpoint);
    let request = OutgoingRequest {
        max_tokens: 7,
        limit_field: LimitField::MaxTokens,
        items,
        tools,
        tool_choice: Some(&protocol.no_tool_choice()),
        write_content: &|position, body| body.push_str(contents[position]),
        has_token_ids: contents[0] == "1,2,",
    };
    let mut body = r#"{"model":"m""#.to_owned();
    let prompt = protocol.encode_request(&request, &mut body).json(body.as_bytes());
    (serde_json::from_str(&body).unwrap(), serde_json::from_str(&prompt).unwrap())
}

#[test]
fn a_conversation_with_tools_is_sent_whole_in_every_chat_protocol() {
    let call = |call, path| Item::Call { call, name: r#""read""#.into(), arguments: json!({"path": path}).to_string() };
    let contents = ["Be brief", "Compare", "Two files", "Looking", "one", "two", "Go on"];
    let items = [
        Item::Text { role: Role::System, content: 0 },
        Item::Text { role: Role::User, content: 1 },
        Item::Reasoning { content: 2 },
        Item::Text { role: Role::Assistant, content: 3 },
        call(0, "a"),
        call(1, "b"),
        Item::Result { call: 0, content: 4 },
        Item::Result { call: 1, content: 5 },
        Item::Text { role: Role::User, content: 6 },
    ];
    let tools = [ToolDefinition {
        name: r#""read""#.into(),
        description: r#""Reads""#.into(),
        parameters: r#"{"type":"object"}"#.into(),
    }];
    for endpoint in [Endpoint::Chat, Endpoint::Responses, Endpoint::Messages] {
        let (body, prompt) = encode(endpoint, &items, &tools, &contents);
        assert_eq!(chat_form(endpoint, &body), expected(["call00000", "call00001"]), "{endpoint:?}");
        assert_eq!(chat_form(endpoint, &prompt)["messages"], chat_form(endpoint, &body)["messages"]);
        assert_eq!(prompt["tools"], body["tools"]);
        assert!(body["tool_choice"] == "none" || body["tool_choice"]["type"] == "none");
    }
}

#[test]
fn a_plain_request_has_only_its_limit_and_its_prompt() {
    for (endpoint, content, limit, field, prompt) in [
        (Endpoint::Completions, "1,2,", "max_tokens", "prompt", json!([1, 2])),
        (Endpoint::Completions, "a,", "max_tokens", "prompt", json!("a,")),
        (Endpoint::Chat, "a", "max_tokens", "messages", json!([{"role": "user", "content": "a"}])),
        (Endpoint::Messages, "a", "max_tokens", "messages", json!([{"role": "user", "content": "a"}])),
        (
            Endpoint::Responses,
            "a",
            "max_output_tokens",
            "input",
            json!([{"type": "message", "role": "user", "content": "a"}]),
        ),
    ] {
        let encoded = encode(endpoint, &[Item::Text { role: Role::User, content: 0 }], &[], &[content]);
        assert_eq!(encoded, (json!({"model": "m", limit: 7, field: prompt}), prompt));
    }
}

struct Read {
    outcome: Outcome,
    reported: Reported,
    outputs: Vec<Output>,
    answer: Answer,
}

/// A list is a stream's events, and an object is a whole response.
fn read(endpoint: Endpoint, response: &Value) -> Read {
    let mut decoder = ResponseDecoder::new(for_endpoint(endpoint), true).with_answer();
    let mut outputs = Vec::new();
    for event in response.as_array().into_iter().flatten() {
        let name = event["type"].as_str().unwrap_or("message");
        let bytes = format!("event: {name}\ndata: {event}\n\n");
        decoder.feed(Nanos::ZERO, false, bytes.as_bytes(), |output| outputs.push(output));
    }
    if response.is_object() {
        decoder.feed_body(Nanos::ZERO, &response.to_string(), |output| outputs.push(output));
    }
    let (status, reported) = decoder.finish(Nanos::ZERO, StreamEnd::Closed, |output| outputs.push(output));
    Read { outcome: status.outcome, reported, outputs, answer: decoder.take_answer() }
}

/// Each has the same answer: as a stream, and as a whole response. 32 of its 40 prompt tokens were cached.
fn responses_with_a_call() -> [(Endpoint, Value, Value); 3] {
    let (start, end) = (r#"{"path":"#, r#""a"}"#);
    let delta = |delta: Value| json!({"id": "r1", "choices": [{"index": 0, "delta": delta}]});
    let arguments = |text: &str| delta(json!({"tool_calls": [{"index": 0, "function": {"arguments": text}}]}));
    let usage = json!({"prompt_tokens": 40, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 32}});
    let chat_stream = json!([
        delta(json!({"reasoning_content": "Hm"})),
        delta(json!({"content": "Looking"})),
        delta(json!({"tool_calls": [{"index": 0, "id": "x", "function": {"name": "read"}}]})),
        arguments(start),
        arguments(end),
        {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]},
        {"choices": [], "usage": usage},
    ]);
    let message = json!({"content": "Looking", "reasoning": "Hm", "tool_calls": [call("x", "a")]});
    let chat = json!({"id": "r1", "choices": [{"message": message, "finish_reason": "tool_calls"}], "usage": usage});

    let item = json!({"type": "function_call", "call_id": "x", "name": "read", "arguments": format!("{start}{end}")});
    let response = json!({
        "id": "r1", "status": "completed", "error": null, "incomplete_details": null,
        "output": [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking"}]},
            item,
        ],
        "usage": {"input_tokens": 40, "input_tokens_details": {"cached_tokens": 32}, "output_tokens": 9},
    });
    let responses_stream = json!([
        {"type": "response.created", "response": {"id": "r1", "status": "in_progress", "output": []}},
        {"type": "response.reasoning_text.delta", "delta": "Hm"},
        {"type": "response.output_text.delta", "delta": "Looking"},
        {"type": "response.output_text.done", "text": "Looking"},
        {"type": "response.output_item.added", "item": {"type": "function_call", "call_id": "x", "name": "read"}},
        {"type": "response.function_call_arguments.delta", "delta": start},
        {"type": "response.function_call_arguments.delta", "delta": end},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": response},
    ]);

    let block = |delta: Value| json!({"type": "content_block_delta", "delta": delta});
    let usage = |output: u32| json!({"input_tokens": 3, "cache_read_input_tokens": 32, "cache_creation_input_tokens": 5, "output_tokens": output});
    let messages_stream = json!([
        {"type": "message_start", "message": {"id": "r1", "content": [], "usage": usage(1)}},
        {"type": "ping"},
        block(json!({"type": "thinking_delta", "thinking": "Hm"})),
        block(json!({"type": "signature_delta", "signature": "s"})),
        {"type": "content_block_start", "content_block": {"type": "text", "text": ""}},
        block(json!({"type": "text_delta", "text": "Looking"})),
        {"type": "content_block_start", "content_block": {"type": "tool_use", "id": "x", "name": "read", "input": {}}},
        block(json!({"type": "input_json_delta", "partial_json": start})),
        block(json!({"type": "input_json_delta", "partial_json": end})),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"input_tokens": 3, "output_tokens": 9}},
        {"type": "message_stop"},
    ]);
    let message = json!({
        "id": "r1", "type": "message", "role": "assistant", "stop_reason": "tool_use", "usage": usage(9),
        "content": [
            {"type": "thinking", "thinking": "Hm"},
            {"type": "text", "text": "Looking"},
            {"type": "tool_use", "id": "x", "name": "read", "input": {"path": "a"}},
        ],
    });
    [
        (Endpoint::Chat, chat_stream, chat),
        (Endpoint::Responses, responses_stream, response),
        (Endpoint::Messages, messages_stream, message),
    ]
}

#[test]
fn an_answer_with_reasoning_and_a_call_reads_alike_in_every_protocol_streamed_or_not() {
    use OutputKind::{Content, Reasoning, ToolCall};
    let message =
        json!({"role": "assistant", "content": "Looking", "reasoning_content": "Hm", "tool_calls": [call("x", "a")]});
    for (endpoint, stream, whole) in responses_with_a_call() {
        let kinds: Vec<OutputKind> = read(endpoint, &stream).outputs.iter().map(|output| output.kind).collect();
        assert_eq!(kinds, [Reasoning, Content, ToolCall, ToolCall, ToolCall], "{endpoint:?}");
        for Read { outcome, reported, answer, .. } in [read(endpoint, &stream), read(endpoint, &whole)] {
            let counts = [reported.input_tokens, reported.cached_tokens, reported.output_tokens];
            assert_eq!((outcome, counts), (Outcome::Ok, [Some(40), Some(32), Some(9)]), "{endpoint:?}");
            assert_eq!(reported.finish_reason.as_deref(), Some("tool_calls"));
            assert_eq!((answer.id.as_deref(), &answer.message()), (Some("r1"), &message), "{endpoint:?}");
        }
    }
}

#[test]
fn a_stream_that_ends_early_or_with_an_error_has_failed() {
    for (endpoint, stream, _) in responses_with_a_call() {
        let start = &stream.as_array().unwrap()[..3];
        assert_eq!(read(endpoint, &json!(start)).outcome, Outcome::Truncated);
        let error = json!({"type": "error", "error": {"message": "Overloaded"}});
        assert_eq!(read(endpoint, &json!([start, &[error]].concat())).outcome, Outcome::EngineError);
    }
    let failed = json!([{"type": "response.failed", "response": {"status": "failed", "error": {"message": "No"}}}]);
    assert_eq!(read(Endpoint::Responses, &failed).outcome, Outcome::EngineError);
}

#[test]
fn llama_cpps_timings_count_the_tokens_of_each_responses_event() {
    let delta =
        |count: u32| json!({"type": "response.output_text.delta", "delta": "é", "timings": {"predicted_n": count}});
    let end =
        json!({"type": "response.incomplete", "response": {"status": "incomplete"}, "timings": {"predicted_n": 3}});
    let progress = json!({"type": "response.in_progress", "prompt_progress": {}, "timings": {"predicted_n": 50}});
    let Read { reported, outputs, .. } = read(Endpoint::Responses, &json!([progress, delta(1), delta(3), end]));
    assert_eq!(Vec::from_iter(outputs.iter().map(|output| (output.tokens, output.assumed))), [(1, false), (2, false)]);
    assert_eq!((reported.admitted, reported.finish_reason.as_deref()), (Some(Nanos::ZERO), Some("length")));
}
