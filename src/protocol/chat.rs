//! OpenAI's Chat Completions API.

use std::ops::Range;

use serde_json::Value;

use super::answer::Answer;
use super::chunk;
use super::interface::{ClientPrompt, ClientRequest, OutgoingRequest, Protocol, Replayable, ResponseUpdate};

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

    fn usage_field(&self) -> Option<(String, Value)> {
        Some(chunk::usage_field())
    }

    fn encode_request(&self, request: &OutgoingRequest, body: &mut String) -> Range<usize> {
        body.push_str(&format!(",\"{}\":{},\"messages\":", request.limit_field.name(), request.max_tokens));
        let start = body.len();
        body.push('[');
        for (position, role) in request.roles.iter().enumerate() {
            if position > 0 {
                body.push(',');
            }
            body.extend(["{\"role\":\"", role.name(), "\",\"content\":\""]);
            (request.write_content)(position, body);
            body.push_str("\"}");
        }
        body.push(']');
        let end = body.len();
        body.push('}');
        start..end
    }
}
