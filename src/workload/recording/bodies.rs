//! Recordings that hold text: ShareGPT conversations, OpenAI batch files and logged request bodies.

use serde_json::Value;

use super::cells::{Cell, Comma};
use super::dates::Dates;
use super::json::{Found, Object, field};
use super::{Detail, Entries, Entry, Flaw, KnownPrompt, Row};
use crate::model::{Format, Reading, TimeUnit, Tokens};
use crate::time::Nanos;
use crate::workload::{Prompt, Role, Segment, total_tokens};

/// The answer's length where a request sets no limit.
pub const DEFAULT_OUTPUT: Tokens = 256;

/// Each turn repeats all before it, so the cost of a conversation grows with the square of this.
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

/// Makes a text's estimated length the one that was counted. The last message takes the difference as far as it
/// can, so that those before it, which other prompts may share, stay as they are.
pub fn count_as(prompt: &mut [Segment], tokens: Tokens) {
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

pub fn read_sharegpt(found: impl Iterator<Item = Found> + Send + 'static) -> (Reading, Entries) {
    let entries = found.enumerate().flat_map(|(session, found)| match found {
        Ok((line, object)) => match turns(line, session as u64, &object) {
            Ok(rows) => rows.into_iter().map(Entry::Row).collect(),
            Err(reason) => vec![Entry::Flaw(Flaw { line, reason })],
        },
        Err(entry) => vec![entry],
    });
    (untimed(Format::Sharegpt), Box::new(entries))
}

/// A request for each answer that follows a question. Whatever the model said before the first question is left out.
fn turns(line: u64, session: u64, object: &Object) -> Result<Vec<Row>, String> {
    let mut said = messages(field(object, "conversations").ok_or("it has no `conversations`")?)?;
    let mut asked = false;
    said.retain(|message| {
        asked |= message.role == Role::User;
        asked || message.role == Role::System
    });
    let said = Prompt::shared(said);
    let mut rows = Vec::new();
    for position in 1..said.len() {
        if (said[position - 1].role, said[position].role) == (Role::User, Role::Assistant) {
            let (prompt, answer) = (said.first_segments(position), &said[position]);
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

/// A date, or seconds or milliseconds since 1970, which their size tells apart.
fn logged_time(object: &Object) -> Option<Nanos> {
    let cell = ["timestamp", "time", "created"].iter().find_map(|name| Cell::from_json(field(object, name)?))?;
    match (cell.number(Comma::Unknown), cell) {
        (Some(1e9..1e10), _) => TimeUnit::S.read(cell, Comma::Unknown),
        (Some(1e12..1e13), _) => TimeUnit::Ms.read(cell, Comma::Unknown),
        (None, Cell::Text(text)) => Dates::default().read(text),
        _ => None,
    }
}

pub fn read_requests(sample: &[Object], found: impl Iterator<Item = Found> + Send + 'static) -> (Reading, Entries) {
    let has_times = sample.iter().all(|object| logged_time(object).is_some());
    let has_messages = sample.iter().any(|object| field(body(object), "messages").is_some());
    let entries = found.map(move |found| match found {
        Ok((line, object)) => {
            request(line, &object, has_times).map_or_else(|reason| Entry::Flaw(Flaw { line, reason }), Entry::Row)
        }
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
    let used = |name: &str| field(response, "usage")?.get(name);
    if let Some(tokens) = used("prompt_tokens").and_then(|count| Cell::from_json(count)?.tokens(Comma::Unknown).ok()) {
        count_as(&mut prompt, tokens);
    }
    let length = used("completion_tokens")
        .or_else(|| field(body, "max_completion_tokens"))
        .or_else(|| field(body, "max_tokens"));
    let output = length.and_then(Cell::from_json).map_or(Ok(DEFAULT_OUTPUT), |cell| cell.tokens(Comma::Unknown));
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
