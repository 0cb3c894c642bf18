//! Recordings that hold text: ShareGPT conversations, OpenAI batch files and logged request bodies.

use serde_json::Value;

use super::assumptions::Assumption;
use super::cells::{CellValue, CommaMeaning};
use super::dates::TimestampParser;
use super::json::{Object, field};
pub use super::request_prompt::{RequestPrompt, chat_prompt, request_prompt};
use super::{Detail, KnownPrompt, Row, logged_text};
use crate::model::{Format, Reading, TimeUnit, Tokens, UnsentPart};
use crate::time::Nanos;
use crate::workload::{Prompt, Role, Segment, total_tokens};

/// The answer's length where a request sets no limit.
pub const DEFAULT_OUTPUT: Tokens = 256;

/// The request fields that limit the output, in order of precedence.
const LIMIT_FIELDS: [&str; 4] = ["max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict"];

/// The segments of a list of messages, without their tools' definitions.
pub fn messages(list: &Value) -> Result<Vec<Segment>, String> {
    Ok(chat_prompt(list, None)?.segments)
}

/// A request for each answer that follows a question. Whatever the model said before the first question is left out.
pub fn turns(line: u64, session: u64, messages: &Value, tools: Option<&Value>) -> Result<Vec<Row>, String> {
    let RequestPrompt { segments: mut transcript, mut unsent } = chat_prompt(messages, tools)?;
    let mut has_question = false;
    transcript.retain(|message| {
        has_question |= message.role == Role::User;
        has_question || message.role.plain() == Role::System
    });
    let transcript = Prompt::shared(transcript);
    let mut rows = Vec::new();
    for position in 1..transcript.len() {
        if (transcript[position - 1].role.plain(), transcript[position].role.plain()) == (Role::User, Role::Assistant) {
            let prompt = transcript.first_segments(position);
            let answer = transcript[position..].iter().take_while(|part| part.role.plain() == Role::Assistant);
            let output = answer.fold(0, |sum: Tokens, part| sum.saturating_add(part.tokens));
            let input = total_tokens(&prompt);
            let detail = Detail {
                prompt: KnownPrompt::Segments(prompt),
                session: Some(session),
                // They count once for the whole conversation.
                unsent: std::mem::take(&mut unsent),
                assumed: vec![Assumption::InputFromText, Assumption::OutputFromText],
                ..Detail::default()
            };
            rows.push(Row { line, time: Nanos::ZERO, input, output, detail: Some(Box::new(detail)) });
        }
    }
    if rows.is_empty() { Err("the conversation has no answered question".into()) } else { Ok(rows) }
}

fn body(object: &Object) -> &Object {
    ["body", "request"].iter().find_map(|name| field(object, name)?.as_object()).unwrap_or(object)
}

pub fn is_request(object: &Object) -> bool {
    is_chat(object) || field(body(object), "prompt").is_some()
}

/// An `input` that is a string may be any text, so it takes another field of the Responses API to show a request.
fn is_chat(object: &Object) -> bool {
    let has = |name: &str| field(body(object), name).is_some();
    let has_items = field(body(object), "input").is_some_and(|input| input[0].is_object());
    let is_embedding = field(object, "url").and_then(Value::as_str).is_some_and(|url| url.ends_with("/embeddings"));
    let has_responses_field = ["model", "instructions", "max_output_tokens"].into_iter().any(has);
    has("messages") || has_items || (has("input") && has_responses_field && !is_embedding)
}

/// A date, or a Unix time whose magnitude shows whether it is in seconds or milliseconds.
fn logged_time(object: &Object) -> Option<Nanos> {
    let cell = ["timestamp", "time", "created"].iter().find_map(|name| CellValue::from_json(field(object, name)?))?;
    match (cell.number(CommaMeaning::Unknown), cell) {
        (Some(1e9..1e10), _) => TimeUnit::S.read(cell, CommaMeaning::Unknown),
        (Some(1e12..1e13), _) => TimeUnit::Ms.read(cell, CommaMeaning::Unknown),
        (None, CellValue::Text(text)) => TimestampParser::default().read(text),
        _ => None,
    }
}

pub fn reading_of_requests(sample: &[Object]) -> Reading {
    let has_times = sample.iter().all(|object| logged_time(object).is_some());
    let has_messages = sample.iter().any(is_chat);
    Reading { format: Format::Openai, time_unit: None, block_tokens: None, has_times, has_messages }
}

pub fn request(line: u64, object: &Object, has_times: bool) -> Result<Row, String> {
    let body = body(object);
    let mut prompt = request_prompt(body)?;
    let response = field(object, "response").and_then(Value::as_object);
    let usage = field(response.unwrap_or(object), "usage").unwrap_or(&Value::Null);
    let limit = LIMIT_FIELDS.iter().find_map(|name| field(body, name)).filter(|limit| !is_unlimited(limit));
    // A request that has a limit or a response of its own asks the model to continue its last message.
    let is_continued = limit.is_some()
        || response.is_some()
        || field(body, "continue_final_message").is_some_and(|value| value == true);
    let answer_tokens = if is_continued { None } else { prompt.take_answer() };
    let RequestPrompt { segments, unsent } = prompt;
    // The server's count includes what is not sent.
    let logged_input = input_tokens(usage).filter(|_| !unsent.iter().any(UnsentPart::is_in_prompt));
    let mut detail = Detail { unsent, ..Detail::default() };
    let input = logged_text::set_prompt(&mut detail, segments, logged_input);
    let counted = ["completion_tokens", "output_tokens"].iter().find_map(|name| CellValue::from_json(&usage[name]));
    let output = match counted.or(limit.and_then(CellValue::from_json)) {
        Some(cell) => cell.tokens(CommaMeaning::Unknown).map_err(|why| format!("the answer's length {why}"))?,
        None => answer_tokens.unwrap_or(DEFAULT_OUTPUT),
    };
    let time = if has_times { logged_time(object).ok_or("its time is missing")? } else { Nanos::ZERO };
    detail.assumed.extend(match (counted, limit, answer_tokens) {
        (Some(_), ..) => None,
        (None, Some(_), _) => Some(Assumption::OutputFromLimit),
        (None, None, Some(_)) => Some(Assumption::OutputFromText),
        (None, None, None) => Some(Assumption::DefaultOutput(DEFAULT_OUTPUT)),
    });
    Ok(Row { line, time, input, output, detail: Some(Box::new(detail)) })
}

/// llama.cpp takes -1 for no limit, and -2 for until the context is full.
fn is_unlimited(limit: &Value) -> bool {
    matches!(limit.as_i64(), Some(-2 | -1))
}

/// Anthropic's `input_tokens` leaves out what was read from the cache or written to it.
fn input_tokens(usage: &Value) -> Option<Tokens> {
    let count = |name: &str| CellValue::from_json(&usage[name])?.tokens(CommaMeaning::Unknown).ok();
    let in_cache = ["cache_read_input_tokens", "cache_creation_input_tokens"].into_iter().filter_map(count);
    count("prompt_tokens").or_else(|| Some(in_cache.fold(count("input_tokens")?, Tokens::saturating_add)))
}
