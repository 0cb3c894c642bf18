//! From OpenAI's Responses API.

use serde_json::{Map, Value, json};

use super::form::{ChatForm, ENCRYPTED_REASONING, chat_tools, content, text_at, text_part, tool_call};

/// None if the body has no `input`.
pub fn from_responses(body: &Map<String, Value>) -> Option<ChatForm> {
    let mut messages = Vec::new();
    if let Some(instructions) = body.get("instructions").and_then(Value::as_str).filter(|text| !text.is_empty()) {
        messages.push(json!({"role": "system", "content": instructions}));
    }
    match body.get("input")? {
        Value::Array(items) => items.iter().for_each(|item| push_item(&mut messages, item)),
        Value::String(text) => messages.push(json!({"role": "user", "content": text})),
        _ => return None,
    }
    Some(ChatForm { messages, tools: chat_tools(body) })
}

/// Appends an item of a request's `input` or of a response's `output`. The items of one answer become one message.
pub fn push_item(messages: &mut Vec<Value>, item: &Value) {
    match text_at(item, "type") {
        "function_call" | "custom_tool_call" => {
            let arguments = item["arguments"].as_str().map(str::to_owned);
            let arguments = arguments.unwrap_or_else(|| json!({"input": item["input"]}).to_string());
            let call = tool_call(text_at(item, "call_id"), text_at(item, "name"), &arguments);
            match &mut open_answer(messages)["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                none => *none = json!([call]),
            }
        }
        "function_call_output" | "custom_tool_call_output" => {
            let result = content(parts(&item["output"]));
            messages.push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": result}));
        }
        "reasoning" => add_reasoning(open_answer(messages), item),
        _ if item["role"] == "assistant" => add_parts(open_answer(messages), parts(&item["content"])),
        _ if item["role"].is_string() => {
            messages.push(json!({"role": item["role"], "content": content(parts(&item["content"]))}));
        }
        // Such as the call of a tool that the host runs, or a reference to an item that it stores.
        _ => add_parts(open_answer(messages), vec![item.clone()]),
    }
}

/// The last message if it is the assistant's, and otherwise a new one.
fn open_answer(messages: &mut Vec<Value>) -> &mut Value {
    if messages.last().is_none_or(|last| last["role"] != "assistant") {
        messages.push(json!({"role": "assistant", "content": ""}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

/// Beside encrypted reasoning, a summary is for people and is not in the prompt.
fn add_reasoning(answer: &mut Value, item: &Value) {
    let text_of = |key: &str| item[key].as_array().into_iter().flatten().map(|part| text_at(part, "text")).collect();
    let mut text: String = text_of("content");
    if text.is_empty() && !text_at(item, "encrypted_content").is_empty() {
        return add_parts(answer, vec![json!({"type": ENCRYPTED_REASONING})]);
    }
    if text.is_empty() {
        text = text_of("summary");
    }
    match &mut answer["reasoning_content"] {
        Value::String(earlier) => earlier.push_str(&text),
        none => *none = text.into(),
    }
}

fn add_parts(message: &mut Value, more: Vec<Value>) {
    let mut all = match message["content"].take() {
        Value::Array(earlier) => earlier,
        text => parts(&text),
    };
    all.extend(more);
    message["content"] = content(all);
}

fn parts(content: &Value) -> Vec<Value> {
    match content {
        Value::Array(parts) => parts.iter().map(part).collect(),
        Value::Null => Vec::new(),
        Value::String(text) if text.is_empty() => Vec::new(),
        Value::String(text) => vec![text_part(text)],
        other => vec![text_part(&other.to_string())],
    }
}

fn part(part: &Value) -> Value {
    match text_at(part, "type") {
        "input_text" | "output_text" | "text" => text_part(text_at(part, "text")),
        "refusal" => text_part(text_at(part, "refusal")),
        "input_image" => json!({"type": "image_url", "image_url": {"url": part["image_url"]}}),
        _ => part.clone(),
    }
}
