//! The prompts and answers that tracing tools log, in the shapes of the libraries that they were taken from.

use serde_json::{Value, json};

use super::values::unpacked;
use crate::model::Tokens;
use crate::workload::recording::json::Object;

/// Where the text of an answer is, in the responses of OpenAI, Anthropic and Gemini and in OpenTelemetry's messages.
const ANSWER_KEYS: [&str; 12] = [
    "choices",
    "candidates",
    "message",
    "output",
    "content",
    "parts",
    "text",
    "thinking",
    "reasoning_content",
    "tool_calls",
    "function",
    "name",
];
const ARGUMENT_KEYS: [&str; 3] = ["arguments", "input", "args"];

/// What was logged as a call's input, as a request's body. None if it has no shape that is known.
pub fn request_body(input: &Value) -> Option<Object> {
    let (mut body, messages) = match unpacked(input).into_owned() {
        Value::Object(message) if message.contains_key("role") => (Object::new(), json!([message])),
        Value::Object(mut body) => match body.remove("messages").or_else(|| body.remove("contents")) {
            Some(messages) => (body, messages),
            None => return (body.contains_key("input") || body.contains_key("prompt")).then_some(body),
        },
        messages => (Object::new(), messages),
    };
    let messages = match messages {
        Value::String(text) => vec![json!({"role": "user", "content": text})],
        Value::Array(messages) => messages,
        _ => return None,
    };
    // Only the Responses API has items without a role.
    if messages.iter().any(|item| item["role"].is_null() && item["type"].is_string()) {
        body.insert("input".into(), messages.into());
        return Some(body);
    }
    // LangChain logs each tool's definition as a message.
    let is_definition = |message: &Value| message["role"] == "tool" && message["content"]["type"] == "function";
    let (definitions, messages): (Vec<Value>, Vec<Value>) = messages.into_iter().partition(is_definition);
    if !definitions.is_empty() {
        body.insert("tools".into(), definitions.iter().map(|message| message["content"].clone()).collect());
    }
    body.insert("messages".into(), messages.into_iter().flat_map(chat_messages).collect());
    Some(body)
}

/// Puts instructions that were logged apart before the messages, unless those have them already.
pub fn add_system(body: &mut Object, instructions: &Value) {
    let Some(Value::Array(messages)) = body.get_mut("messages") else { return };
    if messages.first().is_some_and(|first| first["role"] == "system") {
        return;
    }
    let message = match unpacked(instructions).into_owned() {
        Value::Array(parts) => json!({"role": "system", "parts": parts}),
        text => json!({"role": "system", "content": text}),
    };
    messages.splice(..0, chat_messages(message));
}

/// A message of `parts`, as OpenTelemetry and Gemini have it, becomes one for each tool result and one for the rest.
fn chat_messages(message: Value) -> Vec<Value> {
    let Some(parts) = message["parts"].as_array() else { return vec![message] };
    let mut messages = Vec::new();
    let mut content = Vec::new();
    let mut calls = Vec::new();
    for part in parts {
        let either = |first, second| part.get(first).or_else(|| part.get(second)).filter(|value| !value.is_null());
        let of_type = |name: &str| Some(part).filter(|part| part["type"] == name);
        if let Some(call) = of_type("tool_call").or_else(|| either("function_call", "functionCall")) {
            let arguments = as_text(call.get("arguments").unwrap_or(&call["args"]));
            let function = json!({"name": call["name"], "arguments": arguments});
            calls.push(json!({"id": as_text(&call["id"]), "type": "function", "function": function}));
        } else if let Some(result) =
            of_type("tool_call_response").or_else(|| either("function_response", "functionResponse"))
        {
            let text = as_text(result.get("response").unwrap_or(&result["result"]));
            messages.push(json!({"role": "tool", "tool_call_id": as_text(&result["id"]), "content": text}));
        } else if let Some(text) = either("text", "content").filter(|_| part["type"] != "blob") {
            content.push(json!({"type": "text", "text": as_text(text)}));
        } else {
            content.push(json!({"type": if part["modality"] == "image" { "image_url" } else { "file" }}));
        }
    }
    if !calls.is_empty() {
        messages.push(json!({"role": "assistant", "content": content, "tool_calls": calls}));
    } else if !content.is_empty() {
        messages.push(json!({"role": message["role"].as_str().unwrap_or("user"), "content": content}));
    }
    messages
}

fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// The length of an answer at four bytes a token. None if it has no text.
pub fn estimated_tokens(answer: &Value) -> Option<Tokens> {
    let bytes = answer_bytes(&unpacked(answer));
    Tokens::try_from(bytes.div_ceil(4)).ok().filter(|tokens| *tokens > 0)
}

fn answer_bytes(answer: &Value) -> usize {
    match answer {
        Value::String(text) => text.len(),
        Value::Array(parts) => parts.iter().map(answer_bytes).sum(),
        Value::Object(object) => {
            let text: usize = ANSWER_KEYS.iter().filter_map(|key| object.get(*key)).map(answer_bytes).sum();
            let arguments = ARGUMENT_KEYS.iter().filter_map(|key| object.get(*key)).map(|value| as_text(value).len());
            text + arguments.sum::<usize>()
        }
        _ => 0,
    }
}
