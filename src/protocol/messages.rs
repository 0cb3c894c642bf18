//! Anthropic's Messages API.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{Value, json};

use super::answer::Answer;
use super::interface::{ClientPrompt, ClientRequest, OutputText, Protocol, Replayable, ResponseUpdate};
use super::json::Raw;
use super::outgoing::{Item, OutgoingRequest, PromptPosition, ToolDefinition, call_id, finish_with_list, write_list};
use super::usage::Usage;
use crate::model::OutputKind;
use crate::workload::Role;
use crate::workload::chat_form::{from_messages, push_message};

pub struct Messages;

#[derive(Default, Deserialize)]
#[serde(default)]
struct MessagesEvent<'a> {
    #[serde(borrow, rename = "type")]
    event_type: Cow<'a, str>,
    #[serde(borrow)]
    delta: Option<Delta<'a>>,
    #[serde(borrow)]
    content_block: Option<Block<'a>>,
    message: Option<StartedMessage>,
    usage: Option<Usage>,
    #[serde(borrow)]
    error: Option<Raw<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Delta<'a> {
    text: Option<Raw<'a>>,
    thinking: Option<Raw<'a>>,
    partial_json: Option<Raw<'a>>,
    stop_reason: Option<Raw<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Block<'a> {
    text: Option<Raw<'a>>,
    /// Of the tool that it calls.
    name: Option<Raw<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StartedMessage {
    usage: Option<Usage>,
}

/// A response that was not streamed.
#[derive(Default, Deserialize)]
#[serde(default)]
struct WholeMessage<'a> {
    content: Option<Vec<Value>>,
    stop_reason: Option<String>,
    usage: Option<Usage>,
    #[serde(borrow)]
    error: Option<Raw<'a>>,
}

impl Protocol for Messages {
    fn path(&self) -> &'static str {
        "/v1/messages"
    }

    fn decode_request(&self, body: &Value) -> Option<ClientRequest> {
        let tool_choice = match body["tool_choice"]["type"].as_str() {
            Some("tool") => json!({"type": "function", "function": {"name": body["tool_choice"]["name"]}}),
            Some("any") => "required".into(),
            other => other.into(),
        };
        let prompt = ClientPrompt::translated(from_messages(body.as_object()?)?, tool_choice, body);
        Some(ClientRequest::new(body, prompt, &["max_tokens"]))
    }

    fn decode_event<'a>(&self, json: &'a str) -> serde_json::Result<ResponseUpdate<'a>> {
        let event: MessagesEvent = serde_json::from_str(json)?;
        let of_kind = |kind, text: Option<Raw<'a>>| Some((kind, OutputText::Json(text?.non_empty()?)));
        let delta = event.delta.unwrap_or_default();
        let mut update = ResponseUpdate::default();
        match &*event.event_type {
            "content_block_delta" => {
                update.output = of_kind(OutputKind::Content, delta.text)
                    .or_else(|| of_kind(OutputKind::Reasoning, delta.thinking))
                    .or_else(|| of_kind(OutputKind::ToolCall, delta.partial_json));
            }
            "content_block_start" => {
                let block = event.content_block.unwrap_or_default();
                update.output =
                    of_kind(OutputKind::Content, block.text).or_else(|| of_kind(OutputKind::ToolCall, block.name));
            }
            "message_start" => {
                // Its count of output tokens is a placeholder.
                if let Some(usage) = event.message.and_then(|message| message.usage) {
                    update.counts.add_usage(Usage { output: None, ..usage });
                }
            }
            "message_delta" => {
                update.finish_reason = delta.stop_reason.map(|reason| finish_reason(&reason.text()));
                if let Some(usage) = event.usage {
                    update.counts.add_usage(usage);
                }
                // Without the cached tokens beside it, `input_tokens` may be only a part of the first event's count.
                if update.counts.cached_tokens.is_none() {
                    update.counts.fallback_input_tokens = update.counts.input_tokens.take();
                }
            }
            "error" => update.error = Some(json),
            _ => update.error = event.error.and_then(Raw::non_empty).map(|_| json),
        }
        Ok(update)
    }

    fn decode_body<'a>(&self, json: &'a str) -> serde_json::Result<ResponseUpdate<'a>> {
        let message: WholeMessage = serde_json::from_str(json)?;
        let text: String = message.content.iter().flatten().filter_map(|block| block["text"].as_str()).collect();
        let mut update = ResponseUpdate {
            error: message.error.and_then(Raw::non_empty).map(|_| json),
            output: (!text.is_empty()).then_some((OutputKind::Content, OutputText::Decoded(text))),
            finish_reason: Some(finish_reason(message.stop_reason.as_deref().unwrap_or("end_turn"))),
            ..ResponseUpdate::default()
        };
        if let Some(usage) = message.usage {
            update.counts.add_usage(usage);
        }
        Ok(update)
    }

    fn add_to_answer(&self, event: &Value, answer: &mut Answer) {
        let block = &event["content_block"];
        let delta = &event["delta"];
        match event["type"].as_str() {
            Some("message_start") => answer.set_id(&event["message"]["id"]),
            Some("content_block_start") if block["type"] == "tool_use" => {
                answer.add(&json!({"tool_calls": [{"id": block["id"], "function": {"name": block["name"]}}]}));
            }
            Some("content_block_start") => answer.text.extend(block["text"].as_str()),
            Some("content_block_delta") => {
                answer.text.extend(delta["text"].as_str());
                answer.reasoning.extend(delta["thinking"].as_str());
                if let Some(call) = answer.tool_calls.last_mut() {
                    call.arguments.extend(delta["partial_json"].as_str());
                }
            }
            _ if event["content"].is_array() => {
                answer.set_id(&event["id"]);
                let mut messages = Vec::new();
                push_message(&mut messages, event);
                messages.iter().for_each(|message| answer.add(message));
            }
            _ => {}
        }
    }
}

impl Replayable for Messages {
    fn takes_messages(&self) -> bool {
        true
    }

    fn usual_fields(&self) -> Vec<(String, Value)> {
        Vec::new()
    }

    fn no_tool_choice(&self) -> Value {
        json!({"type": "none"})
    }

    fn encode_request(&self, request: &OutgoingRequest, body: &mut String) -> PromptPosition {
        request.write_settings("max_tokens", body);
        let start = body.len();
        let mut items = request.items;
        if let [Item::Text { role: Role::System, content }, rest @ ..] = items {
            request.write_string(r#""system":"#, *content, ",", body);
            items = rest;
        }
        let spell = |ToolDefinition { name, description, parameters }: &ToolDefinition| {
            format!(r#"{{"name":{name},"description":{description},"input_schema":{parameters}}}"#)
        };
        request.write_tools(spell, body);
        // Text after results has a message of its own, since llama.cpp would put it before them.
        let is_result = |item: &Item| matches!(item, Item::Result { .. });
        let messages =
            items.chunk_by(|a, b| (a.is_assistants() && b.is_assistants()) || (is_result(a) && is_result(b)));
        finish_with_list(start, "messages", messages, body, |items, body| {
            body.extend([
                r#"{"role":""#,
                if items[0].is_assistants() { "assistant" } else { "user" },
                r#"","content":"#,
            ]);
            match items {
                [Item::Text { content, .. }] => request.write_string("", *content, "", body),
                _ => write_list(items, body, |item, body| write_block(request, item, body)),
            }
            body.push('}');
        })
    }
}

fn write_block(request: &OutgoingRequest, item: &Item, body: &mut String) {
    match item {
        Item::Text { content, .. } => request.write_string(r#"{"type":"text","text":"#, *content, "}", body),
        Item::Reasoning { content } => {
            request.write_string(r#"{"type":"thinking","signature":"","thinking":"#, *content, "}", body);
        }
        Item::Call { call, name, arguments } => {
            let id = call_id(*call);
            body.push_str(&format!(r#"{{"type":"tool_use","id":"{id}","name":{name},"input":{arguments}}}"#));
        }
        Item::Result { call, content } => {
            body.extend([r#"{"type":"tool_result","tool_use_id":""#, &call_id(*call)]);
            request.write_string(r#"","content":"#, *content, "}", body);
        }
    }
}

/// A `stop_reason` in the words of Chat Completions.
fn finish_reason(stop_reason: &str) -> String {
    let reason = match stop_reason {
        "end_turn" | "stop_sequence" => "stop",
        "max_tokens" | "model_context_window_exceeded" => "length",
        "tool_use" => "tool_calls",
        "refusal" => "content_filter",
        other => other,
    };
    reason.to_owned()
}
