//! Recordings that hold text: ShareGPT conversations, OpenAI batch files and logged request bodies.

use serde_json::Value;

use super::cells::{CellValue, CommaMeaning};
use super::dates::TimestampParser;
use super::json::{Object, ParsedObject, field};
use super::{Detail, InvalidRow, KnownPrompt, ReadResult, ReadResults, Row};
use crate::model::{Format, Reading, TimeUnit, Tokens};
use crate::time::Nanos;
use crate::workload::{Prompt, Role, Segment, total_tokens};

/// The answer's length where a request sets no limit.
pub const DEFAULT_OUTPUT: Tokens = 256;

/// Each turn repeats all earlier messages, so the text that is sent grows with the square of this.
const MAX_MESSAGES: usize = 2000;

/// A list of OpenAI or ShareGPT messages, without the empty ones. Tool calls and results become plain text.
pub fn messages(list: &Value) -> Result<Vec<Segment>, String> {
    let list = list.as_array().ok_or("the messages are not a list")?;
    if list.len() > MAX_MESSAGES {
        return Err("it is past the limit of 2,000 messages".into());
    }
    let mut segments = Vec::new();
    for message in list {
        let message = message.as_object().ok_or("a message is not an object")?;
        let either = |first, second| field(message, first).or_else(|| field(message, second));
        let role = match either("role", "from").and_then(Value::as_str).map(str::to_lowercase).as_deref() {
            Some("system" | "developer") if segments.is_empty() => Role::System,
            Some("assistant" | "gpt" | "chatgpt" | "bing" | "bard" | "model") => Role::Assistant,
            Some(_) => Role::User,
            None => return Err("a message has no role".into()),
        };
        let calls = field(message, "tool_calls").map(Value::to_string).unwrap_or_default();
        let text = either("content", "value").map(text_of).transpose()?.unwrap_or_default() + &calls;
        if !text.trim().is_empty() {
            segments.push(Segment::text(text, role));
        }
    }
    Ok(segments)
}

fn text_of(content: &Value) -> Result<String, String> {
    match content {
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            let texts: Option<Vec<&str>> =
                parts.iter().map(|part| part.as_str().or_else(|| part.get("text")?.as_str())).collect();
            Ok(texts.ok_or("it holds an image, audio or token ids, and only text is replayed")?.join("\n"))
        }
        _ => Err("a message's content is not text".into()),
    }
}

/// Sets a prompt's total length to the server's count. The difference goes to the last message as far as possible, so
/// that earlier ones, which other prompts may share, keep their lengths.
pub fn set_total_tokens(prompt: &mut [Segment], tokens: Tokens) {
    let mut others = total_tokens(prompt);
    let mut left = tokens;
    for segment in prompt.iter_mut().rev() {
        others = others.saturating_sub(segment.tokens);
        segment.tokens = left.saturating_sub(others).max(1);
        left = left.saturating_sub(segment.tokens);
    }
}

fn untimed(format: Format) -> Reading {
    Reading { format, time_unit: None, block_tokens: None, has_times: false, has_messages: true }
}

pub fn read_sharegpt(parsed: impl Iterator<Item = ParsedObject> + Send + 'static) -> (Reading, ReadResults) {
    let entries = parsed.enumerate().flat_map(|(session, parsed)| match parsed {
        Ok((line, object)) => match turns(line, session as u64, &object) {
            Ok(rows) => rows.into_iter().map(ReadResult::Row).collect(),
            Err(reason) => vec![ReadResult::Invalid(InvalidRow { line, reason })],
        },
        Err(entry) => vec![entry],
    });
    (untimed(Format::Sharegpt), Box::new(entries))
}

/// A request for each answer that follows a question. Whatever the model said before the first question is left out.
fn turns(line: u64, session: u64, object: &Object) -> Result<Vec<Row>, String> {
    let mut transcript = messages(field(object, "conversations").ok_or("it has no `conversations`")?)?;
    let mut has_question = false;
    transcript.retain(|message| {
        has_question |= message.role == Role::User;
        has_question || message.role == Role::System
    });
    let transcript = Prompt::shared(transcript);
    let mut rows = Vec::new();
    for position in 1..transcript.len() {
        if (transcript[position - 1].role, transcript[position].role) == (Role::User, Role::Assistant) {
            let prompt = transcript.first_segments(position);
            let answer = &transcript[position];
            let input = total_tokens(&prompt);
            let detail = Detail { prompt: KnownPrompt::Segments(prompt), session: Some(session), ..Detail::default() };
            rows.push(Row { line, time: Nanos::ZERO, input, output: answer.tokens, detail: Some(Box::new(detail)) });
        }
    }
    if rows.is_empty() { Err("the conversation has no answered question".into()) } else { Ok(rows) }
}

fn body(object: &Object) -> &Object {
    ["body", "request"].iter().find_map(|name| field(object, name)?.as_object()).unwrap_or(object)
}

pub fn is_request(object: &Object) -> bool {
    ["messages", "prompt"].iter().any(|name| field(body(object), name).is_some())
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

pub fn read_requests(
    sample: &[Object],
    parsed: impl Iterator<Item = ParsedObject> + Send + 'static,
) -> (Reading, ReadResults) {
    let has_times = sample.iter().all(|object| logged_time(object).is_some());
    let has_messages = sample.iter().any(|object| field(body(object), "messages").is_some());
    let entries = parsed.map(move |parsed| match parsed {
        Ok((line, object)) => request(line, &object, has_times)
            .map_or_else(|reason| ReadResult::Invalid(InvalidRow { line, reason }), ReadResult::Row),
        Err(entry) => entry,
    });
    (Reading { has_times, has_messages, ..untimed(Format::Openai) }, Box::new(entries))
}

fn request(line: u64, object: &Object, has_times: bool) -> Result<Row, String> {
    let body = body(object);
    let mut prompt = match (field(body, "messages"), field(body, "prompt")) {
        (Some(list), _) => messages(list)?,
        (None, Some(text)) => vec![Segment::text(text_of(text)?, Role::User)],
        (None, None) => return Err("it has neither `messages` nor a `prompt`".into()),
    };
    let response = field(object, "response").and_then(Value::as_object).unwrap_or(object);
    let usage = |name: &str| field(response, "usage")?.get(name);
    if let Some(tokens) =
        usage("prompt_tokens").and_then(|count| CellValue::from_json(count)?.tokens(CommaMeaning::Unknown).ok())
    {
        set_total_tokens(&mut prompt, tokens);
    }
    let length = usage("completion_tokens")
        .or_else(|| field(body, "max_completion_tokens"))
        .or_else(|| field(body, "max_tokens"));
    let output =
        length.and_then(CellValue::from_json).map_or(Ok(DEFAULT_OUTPUT), |cell| cell.tokens(CommaMeaning::Unknown));
    let output = output.map_err(|why| format!("the answer's length {why}"))?;
    let time = if has_times { logged_time(object).ok_or("its time is missing")? } else { Nanos::ZERO };
    Ok(Row {
        line,
        time,
        input: total_tokens(&prompt),
        output,
        detail: Some(Box::new(Detail { prompt: KnownPrompt::Segments(prompt.into()), ..Detail::default() })),
    })
}
