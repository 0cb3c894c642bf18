//! From Anthropic's Messages API.

use serde_json::{Map, Value, json};

use super::form::{ChatForm, ENCRYPTED_REASONING, chat_tools, content, text_at, text_part, tool_call};

/// Claude Code starts its system prompt with a block that changes on every request. Engines remove what changes.
const BILLING_HEADER: &str = "x-anthropic-billing-header";

/// None if the body has no list of messages. Messages that are already in chat form stay as they are.
pub fn from_messages(body: &Map<String, Value>) -> Option<ChatForm> {
    let mut messages = Vec::new();
    let system = system_text(body.get("system").unwrap_or(&Value::Null));
    if !system.is_empty() {
        messages.push(json!({"role": "system", "content": system}));
    }
    for message in body.get("messages")?.as_array()? {
        push_message(&mut messages, message);
    }
    Some(ChatForm { messages, tools: chat_tools(body) })
}

/// The text of a request's `system`, which is a string or a list of blocks.
pub fn system_text(system: &Value) -> String {
    match system {
        Value::Array(blocks) => {
            let texts = blocks.iter().map(|block| text_at(block, "text"));
            texts.filter(|text| !text.starts_with(BILLING_HEADER)).collect()
        }
        Value::String(text) => text.clone(),
        _ => String::new(),
    }
}

/// Appends the results of tools that a message holds, and then the rest of it.
pub fn push_message(messages: &mut Vec<Value>, message: &Value) {
    let (Some(fields), Some(blocks)) = (message.as_object(), message["content"].as_array()) else {
        return messages.push(message.clone());
    };
    let mut parts = Vec::new();
    let mut calls = Vec::new();
    let mut reasoning = String::new();
    let mut results = 0;
    for block in blocks {
        match text_at(block, "type") {
            "thinking" => reasoning.push_str(text_at(block, "thinking")),
            "tool_use" => {
                let arguments = block.get("input").map_or("{}".to_owned(), Value::to_string);
                calls.push(tool_call(text_at(block, "id"), text_at(block, "name"), &arguments));
            }
            "tool_result" => {
                let result = match &block["content"] {
                    Value::Array(blocks) => content(blocks.iter().map(part).collect()),
                    Value::Null => "".into(),
                    other => other.clone(),
                };
                messages.push(json!({"role": "tool", "tool_call_id": block["tool_use_id"], "content": result}));
                results += 1;
            }
            _ => parts.push(part(block)),
        }
    }
    if results > 0 && results == blocks.len() {
        return;
    }
    let other_fields = fields.iter().filter(|(key, _)| *key != "content");
    let mut translated: Value = other_fields.map(|(key, value)| (key.clone(), value.clone())).collect();
    translated["content"] = content(parts);
    if !reasoning.is_empty() {
        translated["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        translated["tool_calls"] = calls.into();
    }
    messages.push(translated);
}

/// A block without `cache_control`, which clients move from turn to turn.
fn part(block: &Value) -> Value {
    let source = &block["source"];
    match text_at(block, "type") {
        "text" => text_part(text_at(block, "text")),
        "redacted_thinking" => json!({"type": ENCRYPTED_REASONING}),
        "image" if source.is_object() => {
            let inline = || format!("data:{};base64,{}", text_at(source, "media_type"), text_at(source, "data"));
            json!({"type": "image_url", "image_url": {"url": source["url"].as_str().map_or_else(inline, str::to_owned)}})
        }
        "document" if source["type"] == "text" => text_part(text_at(source, "data")),
        _ => {
            let mut block = block.clone();
            block.as_object_mut().map(|fields| fields.shift_remove("cache_control"));
            block
        }
    }
}
