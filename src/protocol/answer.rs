//! A whole answer, put together from a response's events.

use serde_json::{Value, json};

use super::json::content_text;
use crate::workload::chat_form::tool_call;

#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    /// The response's id, by which a later request of the Responses API may refer to it.
    pub id: Option<String>,
    pub text: String,
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
}

#[derive(Debug, Default, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text, as the model wrote it.
    pub arguments: String,
}

impl Answer {
    /// The assistant's message in the form of Chat Completions.
    pub fn message(&self) -> Value {
        let mut message = json!({"role": "assistant", "content": self.text});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.as_str().into();
        }
        if !self.tool_calls.is_empty() {
            let calls = self.tool_calls.iter().map(|call| match call.arguments.as_str() {
                "" => tool_call(&call.id, &call.name, "{}"),
                arguments => tool_call(&call.id, &call.name, arguments),
            });
            message["tool_calls"] = calls.collect();
        }
        message
    }

    pub(super) fn set_id(&mut self, id: &Value) {
        if self.id.is_none() {
            self.id = id.as_str().map(str::to_owned);
        }
    }

    /// Adds a message in the form of Chat Completions, or a delta of one. A delta continues the call at its `index`.
    pub(super) fn add(&mut self, message: &Value) {
        match &message["content"] {
            Value::Array(parts) => self.text.extend(parts.iter().filter_map(|part| part["text"].as_str())),
            content => self.text.push_str(&content_text(content)),
        }
        self.reasoning.extend(message["reasoning_content"].as_str().or(message["reasoning"].as_str()));
        for delta in message["tool_calls"].as_array().into_iter().flatten() {
            let id = delta["id"].as_str().unwrap_or_default();
            // Some hosts give every call the index 0, so a new id also starts a new call.
            let continued = delta["index"]
                .as_u64()
                .map(|index| index as usize)
                .filter(|index| self.tool_calls.get(*index).is_some_and(|call| id.is_empty() || id == call.id));
            let position = continued.unwrap_or_else(|| {
                self.tool_calls.push(ToolCall { id: id.to_owned(), ..ToolCall::default() });
                self.tool_calls.len() - 1
            });
            let call = &mut self.tool_calls[position];
            if call.name.is_empty() {
                call.name.extend(delta["function"]["name"].as_str());
            }
            call.arguments.push_str(&content_text(&delta["function"]["arguments"]));
        }
    }
}
