//! Turns each finished exchange into a line of the recording.

use std::fs::File;
use std::os::unix::fs::FileExt;

use serde::Serialize;
use serde_json::Value;

use super::blocks::BLOCK_TOKENS;
use super::decoded::DecodedExchange;
use super::relay::CopiedExchange;
use super::summary::RecordingSummary;
use super::tokenizer::Tokenizer;
use super::turns::Conversations;
use crate::engines::Address;
use crate::error::Result;
use crate::model::{CacheBreak, Outcome, Tokens, UnsentPart};
use crate::protocol::ClientPrompt;
use crate::time::{Nanos, monotonic};
use crate::workload::MAX_TOKENS;
use crate::workload::recording::unsent_parts;

/// The ends of the paths at which clients ask for a prompt's length.
const TOKEN_COUNT_PATHS: [&str; 3] = ["/count_tokens", "/input_tokens", "/tokenize"];

#[derive(Serialize)]
struct RecordingLine {
    time_ms: f64,
    duration_ms: f64,
    prefill_ms: Option<f64>,
    id: u64,
    session: u64,
    parent: Option<u64>,
    /// From the end of its parent's answer.
    delay_ms: Option<f64>,
    /// The turn whose prompt it continues, where the two could be compared.
    previous: Option<u64>,
    outcome: Outcome,
    input_tokens: Tokens,
    output_tokens: Tokens,
    cached_tokens: Option<Tokens>,
    #[serde(skip_serializing_if = "Option::is_none")]
    missed_tokens: Option<Tokens>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_break: Option<CacheBreak>,
    /// The fields that neither the upstream's counts nor its tokenizer gave.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    estimated: Vec<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unsent: Vec<UnsentPart>,
    block_tokens: Tokens,
    hash_ids: Vec<u64>,
    #[serde(flatten)]
    text: KeptText,
}

#[derive(Default, Serialize)]
struct KeptText {
    #[serde(skip_serializing_if = "Option::is_none")]
    messages: Option<Vec<Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tools: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<String>,
}

pub struct RecordingWriter {
    file: File,
    /// The file's length up to its last whole line.
    written: u64,
    keep_text: bool,
    start: Nanos,
    /// It counts the lines that could not be written too, since later turns may refer to them.
    next_id: u64,
    tokenizer: Tokenizer,
    conversations: Conversations,
    summary: RecordingSummary,
}

impl RecordingWriter {
    pub fn new(file: File, upstream: &Address, keep_text: bool) -> Result<RecordingWriter> {
        Ok(RecordingWriter {
            file,
            written: 0,
            keep_text,
            tokenizer: Tokenizer::new(upstream)?,
            start: monotonic(),
            next_id: 0,
            conversations: Conversations::new()?,
            summary: RecordingSummary::default(),
        })
    }

    pub fn write_all(mut self, exchanges: impl Iterator<Item = CopiedExchange>) -> RecordingSummary {
        for exchange in exchanges {
            if TOKEN_COUNT_PATHS.iter().any(|end| exchange.path.trim_end_matches('/').ends_with(end)) {
                self.summary.token_counts += 1;
            } else if let Err(reason) = self.write(&exchange) {
                self.summary.add_unrecorded(&exchange.path, reason);
            }
        }
        self.summary.sessions = self.conversations.sessions;
        self.summary
    }

    /// The error says why the exchange was not recorded.
    fn write(&mut self, exchange: &CopiedExchange) -> std::result::Result<(), String> {
        let decoded = DecodedExchange::new(exchange)?;
        let line = self.line(exchange, decoded);
        self.append(&line)
    }

    /// A line is written at once and whole, so that a killed process leaves a readable file.
    fn append(&mut self, line: &RecordingLine) -> std::result::Result<(), String> {
        let text = serde_json::to_string(line).map_err(|cause| cause.to_string())? + "\n";
        if let Err(cause) = self.file.write_all_at(text.as_bytes(), self.written) {
            let _ = self.file.set_len(self.written);
            self.summary.write_error = Some(cause.to_string());
            return Err(format!("the file could not be written: {cause}"));
        }
        self.written += text.len() as u64;
        self.summary.rows += 1;
        self.summary.add_cached(line.cached_tokens, line.input_tokens);
        self.summary.unsent.add_request(&line.unsent);
        self.summary.failed += u64::from(line.outcome.is_failure());
        self.summary.cancelled += u64::from(line.outcome == Outcome::Cancelled);
        self.summary.estimated += u64::from(!line.estimated.is_empty() && !line.outcome.is_failure());
        Ok(())
    }

    fn line(&mut self, exchange: &CopiedExchange, mut decoded: DecodedExchange) -> RecordingLine {
        let id = self.next_id;
        self.next_id += 1;
        let mut placed = self.conversations.place(id, exchange, &mut decoded, &mut self.tokenizer);
        if let Some(follow_up) = &mut placed.follow_up {
            if let Some(found) = follow_up.cache_break.as_mut().filter(|_| !self.keep_text) {
                found.words = None;
            }
            self.summary.add_follow_up(follow_up, placed.input_tokens);
        }
        let mut estimated = Vec::new();
        if placed.are_hashes_estimated {
            estimated.extend(decoded.reported.input_tokens.is_none().then_some("input_tokens"));
            estimated.push("hash_ids");
        }
        let output_tokens = self.output(exchange, &decoded, &mut estimated);
        // Text whose earlier turns only the engine has would replay at a fraction of its length.
        let keeps_text = self.keep_text && decoded.request.previous_response_id.is_none();
        let mut unsent = match &decoded.request.prompt {
            ClientPrompt::Chat { messages, template_fields } => unsent_parts(messages, template_fields.get("tools")),
            ClientPrompt::Ids(_) | ClientPrompt::Text(_) => Vec::new(),
        };
        // Without text, the hashes carry what the cache options do.
        unsent.extend(decoded.unsent_options.iter().filter(|part| keeps_text || **part != UnsentPart::CacheOption));
        let millis = |span: Nanos| (span.0.max(0) / 1000) as f64 / 1e3;
        RecordingLine {
            time_ms: millis(exchange.start - self.start),
            duration_ms: millis(exchange.end - exchange.start),
            prefill_ms: decoded.prefill.map(millis),
            id,
            session: placed.session,
            parent: placed.link.map(|link| link.parent),
            delay_ms: placed.link.and_then(|link| link.parent_end).map(|end| millis(exchange.start - end)),
            previous: placed.follow_up.as_ref().map(|follow_up| follow_up.previous),
            outcome: decoded.outcome,
            input_tokens: placed.input_tokens,
            output_tokens,
            cached_tokens: decoded.reported.cached_tokens,
            missed_tokens: placed.follow_up.as_ref().and_then(|follow_up| follow_up.missed_tokens),
            cache_break: placed.follow_up.and_then(|follow_up| follow_up.cache_break),
            estimated,
            unsent,
            block_tokens: BLOCK_TOKENS,
            hash_ids: placed.hash_ids,
            text: if keeps_text { KeptText::of(decoded.request.prompt) } else { KeptText::default() },
        }
    }

    /// The response has no count unless the client asked for usage. The request is never changed, so it is then estimated.
    fn output(&mut self, exchange: &CopiedExchange, decoded: &DecodedExchange, estimated: &mut Vec<&str>) -> Tokens {
        let at_limit =
            decoded.request.max_tokens.filter(|_| decoded.reported.finish_reason.as_deref() == Some("length"));
        match decoded.reported.output_tokens.or(at_limit) {
            _ if decoded.outcome.is_failure() => 0,
            Some(tokens) => tokens,
            None if decoded.reported.event_tokens == 0 => 0,
            None => {
                estimated.push("output_tokens");
                let ids = self.tokenizer.ids(
                    &exchange.credentials,
                    &decoded.request.model,
                    &ClientPrompt::Text(decoded.answer.text.clone()),
                );
                let tokens = decoded.reported.event_tokens.max(ids.map_or(0, |ids| ids.len() as Tokens));
                tokens.min(decoded.request.max_tokens.unwrap_or(MAX_TOKENS))
            }
        }
    }
}

impl KeptText {
    fn of(prompt: ClientPrompt) -> KeptText {
        match prompt {
            ClientPrompt::Chat { messages, mut template_fields } => {
                KeptText { messages: Some(messages), tools: template_fields.remove("tools"), prompt: None }
            }
            ClientPrompt::Text(text) => KeptText { prompt: Some(text), ..KeptText::default() },
            ClientPrompt::Ids(_) => KeptText::default(),
        }
    }
}
