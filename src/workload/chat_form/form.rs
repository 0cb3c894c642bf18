//! Messages, tool calls and tool definitions as Chat Completions spells them.

use serde_json::{Map, Value, json};

/// The type of a content part that stands for reasoning that only its host can read.
pub const ENCRYPTED_REASONING: &str = "encrypted_reasoning";

/// A part of a message that Chat Completions has no name for keeps its own.
#[derive(Debug, PartialEq)]
pub struct ChatForm {
    pub messages: Vec<Value>,
    /// None if the request has no list of tools.
    pub tools: Option<Vec<Value>>,
}

pub(super) fn chat_tools(body: &Map<String, Value>) -> Option<Vec<Value>> {
    Some(body.get("tools")?.as_array()?.iter().map(chat_tool).collect())
}

/// A tool's definition in any protocol's spelling. One that its host runs, such as a web search, is left as it is.
pub fn chat_tool(tool: &Value) -> Value {
    let is_function = matches!(tool["type"].as_str(), None | Some("function" | "custom")) && tool["name"].is_string();
    if !is_function {
        return tool.clone();
    }
    let mut function = json!({"name": tool["name"]});
    if let Some(description) = tool.get("description").filter(|description| description.is_string()) {
        function["description"] = description.clone();
    }
    if let Some(schema) = [&tool["parameters"], &tool["input_schema"]].into_iter().find(|schema| schema.is_object()) {
        function["parameters"] = schema.clone();
    }
    json!({"type": "function", "function": function})
}

/// `arguments` is JSON text.
pub fn tool_call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

pub(super) fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// Parts as a message's `content`, which is a string unless there are several or one is not text.
pub(super) fn content(parts: Vec<Value>) -> Value {
    match &parts[..] {
        [] => "".into(),
        [only] if only["type"] == "text" => only["text"].clone(),
        _ => parts.into(),
    }
}

pub(super) fn text_at<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap_or_default()
}
