//! OpenAI's Completions API. A prompt is text or token ids.

use serde_json::Value;

use super::answer::Answer;
use super::chunk;
use super::interface::{ClientPrompt, ClientRequest, Protocol, Replayable, ResponseUpdate};
use super::outgoing::{OutgoingRequest, PromptPosition};

pub struct Completions;

impl Protocol for Completions {
    fn path(&self) -> &'static str {
        "/v1/completions"
    }

    fn decode_request(&self, body: &Value) -> Option<ClientRequest> {
        Some(ClientRequest::new(body, single_prompt(&body["prompt"])?, &chunk::LIMIT_FIELDS))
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

impl Replayable for Completions {
    fn takes_messages(&self) -> bool {
        false
    }

    fn usual_fields(&self) -> Vec<(String, Value)> {
        vec![chunk::usage_field()]
    }

    fn encode_request(&self, request: &OutgoingRequest, body: &mut String) -> PromptPosition {
        body.push_str(&format!(",\"{}\":{},\"prompt\":", request.limit_field.name(), request.max_tokens));
        let start = body.len();
        body.push(if request.has_token_ids { '[' } else { '"' });
        for position in 0..request.items.len() {
            (request.write_content)(position, body);
        }
        if request.has_token_ids && body.ends_with(',') {
            body.pop();
        }
        body.push(if request.has_token_ids { ']' } else { '"' });
        let end = body.len();
        body.push('}');
        PromptPosition::Value(start..end)
    }
}

/// The API also takes a batch of prompts. A batch of one counts as that prompt.
fn single_prompt(prompt: &Value) -> Option<ClientPrompt> {
    if let Some(text) = prompt.as_str() {
        return Some(ClientPrompt::Text(text.to_owned()));
    }
    match prompt.as_array()?.as_slice() {
        [only] if !only.is_number() => single_prompt(only),
        ids => ids.iter().map(Value::as_u64).collect::<Option<_>>().map(ClientPrompt::Ids),
    }
}
