//! Turns each finished exchange into a line of the recording, and keeps count of what it could not.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;

use serde::Serialize;
use serde_json::Value;

use super::blocks::{BLOCK_TOKENS, BlockEstimator, Salt};
use super::decoded::DecodedExchange;
use super::messages::prompt_text;
use super::output::say;
use super::relay::CopiedExchange;
use super::sessions::SessionTracker;
use super::tokenizer::Tokenizer;
use crate::engines::Address;
use crate::error::Result;
use crate::model::{Outcome, Tokens};
use crate::protocol::ClientPrompt;
use crate::text::{count, counted};
use crate::time::{Nanos, monotonic};
use crate::workload::MAX_TOKENS;

#[derive(Serialize)]
struct RecordingLine {
    time_ms: f64,
    duration_ms: f64,
    id: u64,
    session: u64,
    parent: Option<u64>,
    /// From the end of its parent's answer.
    delay_ms: Option<f64>,
    outcome: Outcome,
    input_tokens: Tokens,
    output_tokens: Tokens,
    cached_tokens: Option<Tokens>,
    /// The fields that neither the upstream's counts nor its tokenizer gave.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    estimated: Vec<&'static str>,
    block_tokens: Tokens,
    hash_ids: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    messages: Option<Vec<Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt: Option<String>,
}

#[derive(Default)]
pub struct RecordingSummary {
    pub rows: u64,
    sessions: u64,
    failed: u64,
    cancelled: u64,
    estimated: u64,
    /// Requests that passed without a row, by reason.
    unrecorded: BTreeMap<String, u64>,
    /// Why the file could not be written.
    pub write_error: Option<String>,
}

pub struct RecordingWriter {
    file: File,
    /// The file's length up to its last whole line.
    written: u64,
    keep_text: bool,
    start: Nanos,
    salt: Salt,
    tokenizer: Tokenizer,
    estimator: BlockEstimator,
    sessions: SessionTracker,
    summary: RecordingSummary,
}

impl RecordingWriter {
    pub fn new(file: File, upstream: &Address, keep_text: bool) -> Result<RecordingWriter> {
        Ok(RecordingWriter {
            file,
            written: 0,
            keep_text,
            salt: Salt::new()?,
            tokenizer: Tokenizer::new(upstream)?,
            start: monotonic(),
            estimator: BlockEstimator::default(),
            sessions: SessionTracker::default(),
            summary: RecordingSummary::default(),
        })
    }

    pub fn write_all(mut self, exchanges: impl Iterator<Item = CopiedExchange>) -> RecordingSummary {
        for exchange in exchanges {
            if let Err(reason) = self.write(&exchange) {
                let times = self.summary.unrecorded.entry(reason.clone()).or_default();
                *times += 1;
                if *times == 1 {
                    say(&format!("warning: a request to {} passed without being recorded: {reason}", exchange.path));
                }
            }
        }
        RecordingSummary { sessions: self.sessions.count, ..self.summary }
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
        self.summary.failed += u64::from(line.outcome.is_failure());
        self.summary.cancelled += u64::from(line.outcome == Outcome::Cancelled);
        self.summary.estimated += u64::from(!line.estimated.is_empty() && !line.outcome.is_failure());
        Ok(())
    }

    fn line(&mut self, exchange: &CopiedExchange, decoded: DecodedExchange) -> RecordingLine {
        let mut estimated = Vec::new();
        let (input_tokens, hash_ids) = self.input(exchange, &decoded, &mut estimated);
        let output_tokens = self.output(exchange, &decoded, &mut estimated);
        let messages =
            if let ClientPrompt::Chat { messages, .. } = &decoded.request.prompt { &messages[..] } else { &[] };
        let id = self.summary.rows;
        let answer = (output_tokens > 0).then_some(decoded.answer.as_str());
        let (session, parent) = self.sessions.assign(&self.salt, messages, answer, id, exchange.end);
        let (messages, prompt) = match decoded.request.prompt {
            ClientPrompt::Chat { messages, .. } if self.keep_text => (Some(messages), None),
            ClientPrompt::Text(text) if self.keep_text => (None, Some(text)),
            _ => (None, None),
        };
        let millis = |span: Nanos| (span.0.max(0) / 1000) as f64 / 1e3;
        RecordingLine {
            time_ms: millis(exchange.start - self.start),
            duration_ms: millis(exchange.end - exchange.start),
            id,
            session,
            parent: parent.map(|parent| parent.id),
            delay_ms: parent.map(|parent| millis(exchange.start - parent.end)),
            outcome: decoded.outcome,
            input_tokens,
            output_tokens,
            cached_tokens: decoded.reported.cached_tokens,
            estimated,
            block_tokens: BLOCK_TOKENS,
            hash_ids,
            messages,
            prompt,
        }
    }

    /// The prompt's length and block hashes. The tokenizer's ids are used only if their number agrees with the response's
    /// count, which it does not for a prompt with an image.
    fn input(
        &mut self,
        exchange: &CopiedExchange,
        decoded: &DecodedExchange,
        estimated: &mut Vec<&str>,
    ) -> (Tokens, Vec<u64>) {
        let counted = decoded.reported.input_tokens.map(|tokens| tokens.min(MAX_TOKENS));
        let agrees = |ids: &Vec<u64>| {
            !ids.is_empty() && counted.is_none_or(|tokens| ids.len().abs_diff(tokens as usize) < BLOCK_TOKENS as usize)
        };
        let reached = decoded.outcome != Outcome::ConnectError;
        let ids = reached
            .then(|| self.tokenizer.ids(&exchange.credentials, &decoded.request.model, &decoded.request.prompt))
            .flatten();
        // Different models share no cache, so their hashes must differ.
        let start = self.salt.hash(0, decoded.request.model.as_bytes());
        if let Some(mut ids) = ids.filter(agrees) {
            // If the engine counts more tokens than the tokenizer gave, the rest are start tokens.
            let tokens = counted.unwrap_or(ids.len() as Tokens);
            ids.splice(..0, std::iter::repeat_n(0, (tokens as usize).saturating_sub(ids.len())));
            return (tokens, self.salt.of_tokens(start, &ids[..tokens as usize]));
        }
        let text = prompt_text(&decoded.request.prompt);
        let tokens = counted.unwrap_or(text.len().div_ceil(4) as Tokens);
        if counted.is_none() {
            estimated.push("input_tokens");
        }
        estimated.push("hash_ids");
        (tokens, self.estimator.blocks(&self.salt, start, &text, tokens))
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
                    &ClientPrompt::Text(decoded.answer.clone()),
                );
                let tokens = decoded.reported.event_tokens.max(ids.map_or(0, |ids| ids.len() as Tokens));
                tokens.min(decoded.request.max_tokens.unwrap_or(MAX_TOKENS))
            }
        }
    }
}

impl fmt::Display for RecordingSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let RecordingSummary { rows, sessions, failed, cancelled, estimated, unrecorded, .. } = self;
        match rows {
            0 => writeln!(f, "No request was recorded, so no file is left.")?,
            _ => writeln!(
                f,
                "Recorded {} in {}: {} failed, {} cancelled.",
                counted(*rows, "request"),
                counted(*sessions, "session"),
                count(*failed),
                count(*cancelled)
            )?,
        }
        if *estimated > 0 {
            let why = "the upstream gave no count or no tokenizer; `estimated` names the fields";
            writeln!(f, "{} with estimates: {why}.", counted(*estimated, "row"))?;
        }
        unrecorded.iter().try_for_each(|(reason, times)| {
            writeln!(f, "{} passed without being recorded: {reason}.", counted(*times, "request"))
        })
    }
}
