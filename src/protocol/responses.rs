//! OpenAI's Responses API.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::answer::Answer;
use super::chunk::Timings;
use super::interface::{ClientPrompt, ClientRequest, OutputText, Protocol, Replayable, ResponseUpdate};
use super::json::{Raw, content_text};
use super::outgoing::{Item, OutgoingRequest, PromptPosition, ToolDefinition, call_id, finish_with_list};
use super::usage::Usage;
use crate::model::OutputKind;
use crate::workload::chat_form::{from_responses, push_item};

pub struct Responses;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponsesEvent<'a> {
    #[serde(borrow, rename = "type")]
    event_type: Cow<'a, str>,
    #[serde(borrow)]
    delta: Option<Raw<'a>>,
    #[serde(borrow)]
    item: Option<OutputItem<'a>>,
    #[serde(borrow)]
    response: Option<Raw<'a>>,
    #[serde(borrow)]
    error: Option<Raw<'a>>,
    // llama.cpp's.
    #[serde(borrow)]
    timings: Option<Timings<'a>>,
    prompt_progress: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct OutputItem<'a> {
    /// Of the tool that it calls.
    name: Option<Raw<'a>>,
}

/// A whole response, which is also in the last event of a stream.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseObject<'a> {
    status: Option<String>,
    incomplete_details: Value,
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
        let tool_choice = match &body["tool_choice"] {
            named if named["name"].is_string() => json!({"type": "function", "function": {"name": named["name"]}}),
            other => other.clone(),
        };
        let prompt = ClientPrompt::translated(from_responses(body.as_object()?)?, tool_choice, body);
        let previous_response_id = body["previous_response_id"].as_str().map(str::to_owned);
        Some(ClientRequest { previous_response_id, ..ClientRequest::new(body, prompt, &["max_output_tokens"]) })
    }

    fn decode_event<'a>(&self, json: &'a str) -> serde_json::Result<ResponseUpdate<'a>> {
        let event: ResponsesEvent = serde_json::from_str(json)?;
        let of_kind = |kind, text: Option<Raw<'a>>| Some((kind, OutputText::Json(text?.non_empty()?)));
        let mut update = ResponseUpdate {
            is_prefill_progress: event.prompt_progress.is_some(),
            counts: event.timings.as_ref().map(Timings::counts).unwrap_or_default(),
            ..ResponseUpdate::default()
        };
        match &*event.event_type {
            "response.output_item.added" => {
                update.output = of_kind(OutputKind::ToolCall, event.item.and_then(|item| item.name));
            }
            "response.completed" | "response.incomplete" | "response.failed" => {
                let response: ResponseObject = serde_json::from_str(event.response.map_or("{}", Raw::json))?;
                response.add_ending(&mut update);
            }
            "error" => update.error = Some(json),
            other => match delta_kind(other) {
                Some(kind) => update.output = of_kind(kind, event.delta),
                None => update.error = event.error.and_then(Raw::non_empty).map(Raw::json),
            },
        }
        Ok(update)
    }

    fn decode_body<'a>(&self, json: &'a str) -> serde_json::Result<ResponseUpdate<'a>> {
        let response: ResponseObject = serde_json::from_str(json)?;
        let messages = response.output.iter().flatten().filter(|item| item["type"] == "message");
        let text: String = messages.map(|message| content_text(&message["content"])).collect();
        let output = (!text.is_empty()).then_some((OutputKind::Content, OutputText::Decoded(text)));
        let mut update = ResponseUpdate { output, ..ResponseUpdate::default() };
        response.add_ending(&mut update);
        Ok(update)
    }

    /// The deltas count only for a stream that ends without its whole output, which is what a client repeats.
    fn add_to_answer(&self, event: &Value, answer: &mut Answer) {
        let event_type = event["type"].as_str().unwrap_or_default();
        let response = event.get("response").unwrap_or(event);
        answer.set_id(&response["id"]);
        match delta_kind(event_type) {
            Some(OutputKind::Content) => answer.text.extend(event["delta"].as_str()),
            Some(OutputKind::Reasoning) => answer.reasoning.extend(event["delta"].as_str()),
            _ => {}
        }
        let mut messages = Vec::new();
        if let Some(items) = response["output"].as_array().filter(|items| !items.is_empty()) {
            *answer = Answer { id: answer.id.take(), ..Answer::default() };
            items.iter().for_each(|item| push_item(&mut messages, item));
        } else if event_type == "response.output_item.done" && event["item"]["call_id"].is_string() {
            push_item(&mut messages, &event["item"]);
        }
        messages.iter().for_each(|message| answer.add(message));
    }
}

impl Replayable for Responses {
    fn takes_messages(&self) -> bool {
        true
    }

    /// Every request has its whole history, so the host need not keep any.
    fn usual_fields(&self) -> Vec<(String, Value)> {
        vec![("store".to_owned(), false.into())]
    }

    fn encode_request(&self, request: &OutgoingRequest, body: &mut String) -> PromptPosition {
        request.write_settings("max_output_tokens", body);
        let start = body.len();
        let spell = |ToolDefinition { name, description, parameters }: &ToolDefinition| {
            format!(r#"{{"type":"function","name":{name},"description":{description},"parameters":{parameters}}}"#)
        };
        request.write_tools(spell, body);
        finish_with_list(start, "input", request.items, body, |item, body| match item {
            Item::Text { role, content } => {
                body.extend([r#"{"type":"message","role":""#, role.name()]);
                request.write_string(r#"","content":"#, *content, "}", body);
            }
            Item::Reasoning { content } => {
                body.push_str(&format!(r#"{{"type":"reasoning","id":"rs_{content}","summary":[],"#));
                request.write_string(r#""content":[{"type":"reasoning_text","text":"#, *content, "}]}", body);
            }
            Item::Call { call, name, arguments } => {
                body.extend([r#"{"type":"function_call","call_id":""#, &call_id(*call)]);
                body.push_str(&format!(r#"","name":{name},"arguments":{}}}"#, Value::from(arguments.as_str())));
            }
            Item::Result { call, content } => {
                body.extend([r#"{"type":"function_call_output","call_id":""#, &call_id(*call)]);
                request.write_string(r#"","output":"#, *content, "}", body);
            }
        })
    }
}

/// What the `delta` of an event of this type holds.
fn delta_kind(event_type: &str) -> Option<OutputKind> {
    match event_type.strip_prefix("response.")?.strip_suffix(".delta")? {
        "output_text" | "refusal" => Some(OutputKind::Content),
        "reasoning_text" | "reasoning_summary_text" | "reasoning" => Some(OutputKind::Reasoning),
        "function_call_arguments" | "custom_tool_call_input" => Some(OutputKind::ToolCall),
        _ => None,
    }
}

impl<'a> ResponseObject<'a> {
    fn add_ending(&self, update: &mut ResponseUpdate<'a>) {
        let has_calls = self.output.iter().flatten().any(|item| item["call_id"].is_string());
        let finish_reason = match self.status.as_deref() {
            Some("failed") => "error",
            Some("cancelled") => "abort",
            Some("incomplete") if self.incomplete_details["reason"] == "content_filter" => "content_filter",
            Some("incomplete") => "length",
            _ if has_calls => "tool_calls",
            _ => "stop",
        };
        update.finish_reason = Some(finish_reason.to_owned());
        update.error = self.error.and_then(Raw::non_empty).map(Raw::json);
        if let Some(usage) = self.usage {
            update.counts.add_usage(usage);
        }
    }
}
