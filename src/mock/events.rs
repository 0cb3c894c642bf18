//! The events of the mock's answers, in each protocol.

use serde_json::{Value, json};

use crate::model::Tokens;
use crate::workload::Endpoint;

/// How one response is streamed.
pub struct EventFormat {
    pub endpoint: Endpoint,
    /// Every event has the counts so far. Only completions and chats can.
    pub has_running_usage: bool,
    pub has_final_usage: bool,
    pub has_cached_tokens: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub input: Tokens,
    pub cached: Tokens,
    pub output: Tokens,
}

/// An event of Responses or Messages, which is named after its type.
fn named(event: Value) -> String {
    format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default())
}

impl EventFormat {
    /// What comes before the first text.
    pub fn start(&self, counts: Counts) -> String {
        match self.endpoint {
            Endpoint::Completions | Endpoint::Chat => String::new(),
            Endpoint::Responses => {
                let response = json!({"id": "resp_mock", "status": "in_progress", "output": []});
                let item = json!({"id": "msg_mock", "type": "message", "role": "assistant", "content": []});
                let part = json!({"type": "output_text", "text": "", "annotations": []});
                named(json!({"type": "response.created", "response": response}))
                    + &named(json!({"type": "response.output_item.added", "output_index": 0, "item": item}))
                    + &named(json!({"type": "response.content_part.added", "output_index": 0, "part": part}))
            }
            Endpoint::Messages => {
                let cached = self.has_cached_tokens.then_some(counts.cached);
                let uncached = counts.input.saturating_sub(cached.unwrap_or(0));
                let usage = json!({"input_tokens": uncached, "cache_read_input_tokens": cached, "output_tokens": 0});
                let usage = self.has_final_usage.then_some(usage);
                let message =
                    json!({"id": "msg_mock", "type": "message", "role": "assistant", "content": [], "usage": usage});
                let block = json!({"type": "text", "text": ""});
                named(json!({"type": "message_start", "message": message}))
                    + &named(json!({"type": "content_block_start", "index": 0, "content_block": block}))
            }
        }
    }

    /// The event with `text`, which needs no escaping, and the last events if there is a `finish_reason`.
    pub fn text(&self, text: &str, counts: Counts, finish_reason: Option<&str>) -> String {
        let (delta, end) = match self.endpoint {
            Endpoint::Completions => return self.chunk(&format!(r#""text":"{text}""#), counts, finish_reason),
            Endpoint::Chat => return self.chunk(&format!(r#""delta":{{"content":"{text}"}}"#), counts, finish_reason),
            Endpoint::Responses => (
                json!({"type": "response.output_text.delta", "output_index": 0, "content_index": 0, "delta": text}),
                finish_reason.map(|reason| self.responses_end(counts, reason)),
            ),
            Endpoint::Messages => (
                json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}),
                finish_reason.map(|reason| self.messages_end(counts, reason)),
            ),
        };
        named(delta) + &end.unwrap_or_default()
    }

    pub fn error(&self, message: &str) -> String {
        match self.endpoint {
            Endpoint::Completions | Endpoint::Chat => format!("data: {}\n\n", json!({"error": {"message": message}})),
            Endpoint::Responses => named(json!({"type": "error", "message": message})),
            Endpoint::Messages => named(json!({"type": "error", "error": {"type": "api_error", "message": message}})),
        }
    }

    fn chunk(&self, output: &str, counts: Counts, finish_reason: Option<&str>) -> String {
        let reason = json!(finish_reason);
        let totals = format!(r#""prompt_tokens":{},"completion_tokens":{}"#, counts.input, counts.output);
        let usage = if self.has_running_usage { format!(r#","usage":{{{totals}}}"#) } else { String::new() };
        let mut events = format!(
            "data: {{\"id\":\"mock\",\"choices\":[{{\"index\":0,{output},\"finish_reason\":{reason}}}]{usage}}}\n\n"
        );
        if finish_reason.is_none() {
            return events;
        }
        if self.has_final_usage {
            let cached = format!(r#","prompt_tokens_details":{{"cached_tokens":{}}}"#, counts.cached);
            let cached = if self.has_cached_tokens { &cached } else { "" };
            events += &format!("data: {{\"id\":\"mock\",\"choices\":[],\"usage\":{{{totals}{cached}}}}}\n\n");
        }
        events + "data: [DONE]\n\n"
    }

    fn responses_end(&self, counts: Counts, finish_reason: &str) -> String {
        let details = self.has_cached_tokens.then(|| json!({"cached_tokens": counts.cached}));
        let usage =
            json!({"input_tokens": counts.input, "input_tokens_details": details, "output_tokens": counts.output});
        let is_at_limit = finish_reason == "length";
        let status = if is_at_limit { "incomplete" } else { "completed" };
        let response = json!({
            "id": "resp_mock",
            "status": status,
            "incomplete_details": is_at_limit.then(|| json!({"reason": "max_output_tokens"})),
            "usage": self.has_final_usage.then_some(usage),
        });
        named(json!({"type": format!("response.{status}"), "response": response}))
    }

    fn messages_end(&self, counts: Counts, finish_reason: &str) -> String {
        let stop_reason = if finish_reason == "length" { "max_tokens" } else { "end_turn" };
        let usage = self.has_final_usage.then(|| json!({"output_tokens": counts.output}));
        named(json!({"type": "content_block_stop", "index": 0}))
            + &named(json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}))
            + &named(json!({"type": "message_stop"}))
    }
}
