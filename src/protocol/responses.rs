//! OpenAI's Responses API. It can be recorded, but not replayed.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{Value, json};

use super::interface::{ClientPrompt, ClientRequest, OutputText, Protocol, ResponseUpdate};
use super::json::{Raw, content_text};
use super::usage::Usage;
use crate::model::OutputKind;

pub struct Responses;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponsesEvent<'a> {
    #[serde(borrow, rename = "type")]
    event_type: Cow<'a, str>,
    #[serde(borrow)]
    delta: Option<Raw<'a>>,
    #[serde(borrow)]
    response: Option<Raw<'a>>,
    #[serde(borrow)]
    error: Option<Raw<'a>>,
}

/// A whole response, which is also in the last event of a stream.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseObject<'a> {
    status: Option<String>,
    #[serde(borrow)]
    error: Option<Raw<'a>>,
    output: Option<Vec<Value>>,
    usage: Option<Usage>,
}

impl Protocol for Responses {
    fn path(&self) -> &'static str {
        "/v1/responses"
    }

    fn decode_request(&self, body: &Value) -> Option<ClientRequest> {
        let mut messages = match &body["input"] {
            Value::Array(items) => items.clone(),
            Value::String(text) => vec![json!({"role": "user", "content": text})],
            _ => return None,
        };
        if let Some(instructions) = body["instructions"].as_str() {
            messages.insert(0, json!({"role": "system", "content": instructions}));
        }
        Some(ClientRequest::new(body, ClientPrompt::chat(messages, body), &["max_output_tokens"]))
    }

    fn decode_event<'a>(&self, json: &'a str) -> serde_json::Result<ResponseUpdate<'a>> {
        let event: ResponsesEvent = serde_json::from_str(json)?;
        let mut update = ResponseUpdate::default();
        match &*event.event_type {
            "response.output_text.delta" => {
                let text = event.delta.and_then(Raw::non_empty);
                update.output = text.map(|text| (OutputKind::Content, OutputText::Json(text)));
            }
            "response.completed" | "response.incomplete" | "response.failed" => {
                update = self.decode_body(event.response.map_or("{}", Raw::json))?;
                // The earlier events have already given the text.
                update.output = None;
            }
            "error" => update.error = Some(json),
            _ => update.error = event.error.and_then(Raw::non_empty).map(Raw::json),
        }
        Ok(update)
    }

    fn decode_body<'a>(&self, json: &'a str) -> serde_json::Result<ResponseUpdate<'a>> {
        let response: ResponseObject = serde_json::from_str(json)?;
        let messages = response.output.iter().flatten().filter(|item| item["type"] == "message");
        let text: String = messages.map(|message| content_text(&message["content"])).collect();
        let finish_reason = if response.status.as_deref() == Some("failed") { "error" } else { "stop" };
        let mut update = ResponseUpdate {
            error: response.error.and_then(Raw::non_empty).map(Raw::json),
            output: (!text.is_empty()).then_some((OutputKind::Content, OutputText::Decoded(text))),
            finish_reason: Some(finish_reason.to_owned()),
            ..ResponseUpdate::default()
        };
        if let Some(usage) = response.usage {
            update.counts.add_usage(usage);
        }
        Ok(update)
    }
}
