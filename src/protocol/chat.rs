//! OpenAI's Chat Completions API.

use serde_json::Value;

use super::answer::Answer;
use super::chunk;
use super::interface::{ClientPrompt, ClientRequest, Protocol, Replayable, ResponseUpdate};
use super::outgoing::{Item, OutgoingRequest, PromptPosition, ToolDefinition, call_id, finish_with_list};

pub struct Chat;

impl Protocol for Chat {
    fn path(&self) -> &'static str {
        "/v1/chat/completions"
    }

    fn decode_request(&self, body: &Value) -> Option<ClientRequest> {
        let messages = body["messages"].as_array()?.clone();
        Some(ClientRequest::new(body, ClientPrompt::chat(messages, body), &chunk::LIMIT_FIELDS))
    }

    fn decode_event<'a>(&self, json: &'a str) -> serde_json::Result<ResponseUpdate<'a>> {
        chunk::decode_event(json)
    }

    fn decode_body<'a>(&self, json: &'a str) -> serde_json::Result<ResponseUpdate<'a>> {
        chunk::decode_body(json)
    }

    fn add_to_answer(&self, event: &Value, answer: &mut Answer) {
        chunk::add_to_answer(event, answer);
    }
}

impl Replayable for Chat {
    fn takes_messages(&self) -> bool {
        true
    }

    fn usual_fields(&self) -> Vec<(String, Value)> {
        vec![chunk::usage_field()]
    }

    fn encode_request(&self, request: &OutgoingRequest, body: &mut String) -> PromptPosition {
        request.write_settings(request.limit_field.name(), body);
        let start = body.len();
        let spell = |ToolDefinition { name, description, parameters }: &ToolDefinition| {
            let function = format!(r#"{{"name":{name},"description":{description},"parameters":{parameters}}}"#);
            format!(r#"{{"type":"function","function":{function}}}"#)
        };
        request.write_tools(spell, body);
        let messages = request.items.chunk_by(|a, b| a.is_assistants() && b.is_assistants());
        finish_with_list(start, "messages", messages, body, |items, body| match items {
            [Item::Text { role, content }] => {
                body.extend([r#"{"role":""#, role.name()]);
                request.write_string(r#"","content":"#, *content, "}", body);
            }
            [Item::Result { call, content }] => {
                let head = format!(r#"{{"role":"tool","tool_call_id":"{}","content":"#, call_id(*call));
                request.write_string(&head, *content, "}", body);
            }
            _ => write_answer(request, items, body),
        })
    }
}

/// An assistant's message with reasoning or calls.
fn write_answer(request: &OutgoingRequest, items: &[Item], body: &mut String) {
    let mut text = String::new();
    let mut reasoning = String::new();
    let mut calls = Vec::new();
    for item in items {
        match item {
            Item::Text { content, .. } | Item::Result { content, .. } => (request.write_content)(*content, &mut text),
            Item::Reasoning { content } => (request.write_content)(*content, &mut reasoning),
            Item::Call { call, name, arguments } => {
                let function = format!(r#"{{"name":{name},"arguments":{}}}"#, Value::from(arguments.as_str()));
                calls.push(format!(r#"{{"id":"{}","type":"function","function":{function}}}"#, call_id(*call)));
            }
        }
    }
    body.extend([r#"{"role":"assistant","content":""#, &text, "\""]);
    if !reasoning.is_empty() {
        body.extend([r#","reasoning_content":""#, &reasoning, "\""]);
    }
    if !calls.is_empty() {
        body.extend([r#","tool_calls":["#, &calls.join(","), "]"]);
    }
    body.push('}');
}
