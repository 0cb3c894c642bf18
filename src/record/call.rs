//! What a copied exchange asked for and what came of it, for completions, chats and responses, streamed or not.

use serde_json::{Map, Value, json};

use super::relay::{Exchange, UpstreamEnd};
use crate::model::{Outcome, OutputKind, Tokens};
use crate::time::Nanos;
use crate::wire::{Answer, Ending, Output, Reported};

/// Fields besides the messages that a chat template writes into the prompt.
const TEMPLATE_FIELDS: [&str; 6] =
    ["tools", "tool_choice", "documents", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"];

pub enum Prompt {
    Ids(Vec<u64>),
    Text(String),
    Chat { messages: Vec<Value>, template_fields: Map<String, Value> },
}

pub struct Call {
    pub model: String,
    pub prompt: Prompt,
    pub limit: Option<Tokens>,
    pub outcome: Outcome,
    pub reported: Reported,
    /// The answer's words, without reasoning and tool calls.
    pub answer: String,
}

impl Call {
    pub fn read(exchange: &Exchange) -> Result<Call, String> {
        let path = exchange.path.trim_end_matches('/');
        if !["/completions", "/responses"].iter().any(|ending| path.ends_with(ending)) {
            return Err("only completions, chats and responses are recorded".into());
        }
        if let Some(why) = exchange.lost {
            return Err(why.into());
        }
        let body: Value = serde_json::from_slice(&exchange.request).map_err(|_| "the request is not JSON")?;
        let limit =
            ["max_completion_tokens", "max_tokens", "max_output_tokens"].iter().find_map(|key| body[key].as_u64());
        let (outcome, reported, answer) = answer(exchange, path.ends_with("/responses"));
        Ok(Call {
            model: body["model"].as_str().unwrap_or_default().to_owned(),
            prompt: prompt(&body).ok_or("the request has no single prompt")?,
            limit: limit.and_then(|limit| limit.try_into().ok()),
            outcome,
            reported,
            answer,
        })
    }
}

impl Prompt {
    /// Its text in the order in which a template would write it, for want of a tokenizer.
    pub fn flattened(&self) -> String {
        match self {
            Prompt::Ids(_) => String::new(),
            Prompt::Text(text) => text.clone(),
            Prompt::Chat { messages, template_fields } => {
                let fields = template_fields.values().map(Value::to_string);
                fields.chain(messages.iter().map(|message| said(message) + "\n")).collect()
            }
        }
    }
}

/// A message's role and content, however its client orders the keys or wraps the text.
pub fn said(message: &Value) -> String {
    let Some(role) = message["role"].as_str() else { return message.to_string() };
    let calls = Some(&message["tool_calls"]).filter(|calls| calls[0].is_object()).map(Value::to_string);
    format!("{role}: {}{}", text_of(&message["content"]).trim(), calls.unwrap_or_default())
}

fn text_of(content: &Value) -> String {
    match content {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(|part| text_of(part.get("text").unwrap_or(part))).collect(),
        other => other.to_string(),
    }
}

fn prompt(body: &Value) -> Option<Prompt> {
    let mut messages = match (&body["messages"], &body["input"]) {
        (Value::Array(messages), _) | (_, Value::Array(messages)) => messages.clone(),
        (_, Value::String(text)) => vec![json!({"role": "user", "content": text})],
        _ => return plain_prompt(&body["prompt"]),
    };
    if let Some(instructions) = body["instructions"].as_str() {
        messages.insert(0, json!({"role": "system", "content": instructions}));
    }
    let given = TEMPLATE_FIELDS.into_iter().filter(|name| !body[name].is_null());
    Some(Prompt::Chat { messages, template_fields: given.map(|name| (name.into(), body[name].clone())).collect() })
}

fn plain_prompt(prompt: &Value) -> Option<Prompt> {
    match (prompt.as_str(), prompt.as_array().map(Vec::as_slice)) {
        (Some(text), _) => Some(Prompt::Text(text.to_owned())),
        (_, Some([only])) if !only.is_number() => plain_prompt(only),
        (_, ids) => ids?.iter().map(Value::as_u64).collect::<Option<_>>().map(Prompt::Ids),
    }
}

fn answer(exchange: &Exchange, is_responses: bool) -> (Outcome, Reported, String) {
    let ending = match (exchange.upstream_end, exchange.status) {
        (Some(UpstreamEnd::Unreachable), _) => return (Outcome::ConnectError, Reported::default(), String::new()),
        (_, Some(300..)) => return (Outcome::HttpError, Reported::default(), String::new()),
        (Some(UpstreamEnd::Whole), _) => Ending::Closed,
        (Some(UpstreamEnd::Broken), _) => Ending::Broken(String::new()),
        (None, _) => Ending::Cancelled,
    };
    let whole = serde_json::from_slice::<Value>(&exchange.response).ok();
    let events: Vec<Value> = match whole {
        Some(whole) if is_responses => vec![response_event(&whole, true)],
        Some(whole) => vec![completion_event(whole)],
        None if is_responses => response_events(&String::from_utf8_lossy(&exchange.response)).collect(),
        None => Vec::new(),
    };
    let rewritten: String = events.iter().map(|event| format!("data: {event}\n\n")).collect();
    let (mut answer, mut text) = (Answer::new(true), String::new());
    let mut keep = |output: Output| text.extend(output.text.filter(|_| output.kind == OutputKind::Content));
    answer.feed(
        Nanos::ZERO,
        false,
        if events.is_empty() { &exchange.response } else { rewritten.as_bytes() },
        &mut keep,
    );
    let (verdict, reported) = answer.finish(Nanos::ZERO, ending, &mut keep);
    (verdict.outcome, reported, text)
}

/// An answer that was not streamed, as the one event of a stream.
fn completion_event(mut whole: Value) -> Value {
    if let Some(choice) = whole.pointer_mut("/choices/0").and_then(Value::as_object_mut) {
        let message = choice.remove("message");
        choice.extend(message.map(|message| ("delta".to_owned(), message)));
    }
    whole
}

/// The Responses API's stream in the spelling of a completion's.
fn response_events(stream: &str) -> impl Iterator<Item = Value> {
    let events = stream.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data:")?).ok());
    events.filter_map(|event| match event["type"].as_str()? {
        "response.output_text.delta" => Some(json!({"choices": [{"text": event["delta"]}]})),
        "response.completed" | "response.incomplete" | "response.failed" => {
            Some(response_event(&event["response"], false))
        }
        _ => None,
    })
}

fn response_event(response: &Value, with_text: bool) -> Value {
    let items =
        response["output"].as_array().into_iter().flatten().filter(|item| with_text && item["type"] == "message");
    let (text, usage): (String, _) = (items.map(|item| text_of(&item["content"])).collect(), &response["usage"]);
    json!({
        "error": response["error"],
        "choices": [{"text": text, "finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": usage["input_tokens"],
            "completion_tokens": usage["output_tokens"],
            "prompt_tokens_details": usage["input_tokens_details"],
        },
    })
}
