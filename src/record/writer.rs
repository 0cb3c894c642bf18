//! Turns each finished exchange into a line of the recording, and keeps count of what it could not.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;

use serde::Serialize;
use serde_json::Value;

use super::blocks::{BLOCK_TOKENS, Estimator, Salt};
use super::call::{Call, Prompt};
use super::relay::Exchange;
use super::sessions::Sessions;
use super::tokenizer::Tokenizer;
use super::{Options, say};
use crate::error::Result;
use crate::model::{Outcome, Tokens};
use crate::text::{count, counted};
use crate::time::{Nanos, monotonic};
use crate::workload::MAX_TOKENS;

#[derive(Serialize)]
struct Line {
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
pub struct Tally {
    pub rows: u64,
    sessions: u64,
    failed: u64,
    cancelled: u64,
    estimated: u64,
    /// Requests that passed without a row, by reason.
    unrecorded: BTreeMap<String, u64>,
    /// Why the file could not be written.
    pub fault: Option<String>,
}

pub struct RecordingWriter {
    file: File,
    /// The file's length up to its last whole line.
    written: u64,
    keep_text: bool,
    start: Nanos,
    salt: Salt,
    tokenizer: Tokenizer,
    estimator: Estimator,
    sessions: Sessions,
    tally: Tally,
}

impl RecordingWriter {
    pub fn new(file: File, options: &Options) -> Result<RecordingWriter> {
        let (salt, tokenizer) = (Salt::new()?, Tokenizer::new(&options.upstream)?);
        let (written, estimator, sessions, tally) = Default::default();
        let (keep_text, start) = (options.keep_text, monotonic());
        Ok(RecordingWriter { file, written, keep_text, start, salt, tokenizer, estimator, sessions, tally })
    }

    pub fn write_all(mut self, exchanges: impl Iterator<Item = Exchange>) -> Tally {
        for exchange in exchanges {
            let line = Call::read(&exchange).map(|call| self.line(&exchange, call));
            if let Err(reason) = line.and_then(|line| self.append(&line)) {
                let times = self.tally.unrecorded.entry(reason.clone()).or_default();
                *times += 1;
                if *times == 1 {
                    say(&format!("warning: a request to {} passed without being recorded: {reason}", exchange.path));
                }
            }
        }
        Tally { sessions: self.sessions.count, ..self.tally }
    }

    /// A line is written at once and whole, so that a killed process leaves a file that reads.
    fn append(&mut self, line: &Line) -> std::result::Result<(), String> {
        let text = serde_json::to_string(line).map_err(|cause| cause.to_string())? + "\n";
        if let Err(cause) = self.file.write_all_at(text.as_bytes(), self.written) {
            let _ = self.file.set_len(self.written);
            self.tally.fault = Some(cause.to_string());
            return Err(format!("the file could not be written: {cause}"));
        }
        self.written += text.len() as u64;
        self.tally.rows += 1;
        self.tally.failed += u64::from(line.outcome.is_failure());
        self.tally.cancelled += u64::from(line.outcome == Outcome::Cancelled);
        self.tally.estimated += u64::from(!line.estimated.is_empty() && !line.outcome.is_failure());
        Ok(())
    }

    fn line(&mut self, exchange: &Exchange, call: Call) -> Line {
        let mut estimated = Vec::new();
        let (input_tokens, hash_ids) = self.input(exchange, &call, &mut estimated);
        let output_tokens = self.output(exchange, &call, &mut estimated);
        let messages = if let Prompt::Chat { messages, .. } = &call.prompt { &messages[..] } else { &[] };
        let (id, answer) = (self.tally.rows, (output_tokens > 0).then_some(call.answer.as_str()));
        let (session, parent) = self.sessions.place(&self.salt, messages, answer, id, exchange.end);
        let (messages, prompt) = match call.prompt {
            Prompt::Chat { messages, .. } if self.keep_text => (Some(messages), None),
            Prompt::Text(text) if self.keep_text => (None, Some(text)),
            _ => (None, None),
        };
        let millis = |span: Nanos| (span.0.max(0) / 1000) as f64 / 1e3;
        Line {
            time_ms: millis(exchange.start - self.start),
            duration_ms: millis(exchange.end - exchange.start),
            id,
            session,
            parent: parent.map(|parent| parent.id),
            delay_ms: parent.map(|parent| millis(exchange.start - parent.end)),
            outcome: call.outcome,
            input_tokens,
            output_tokens,
            cached_tokens: call.reported.cached_tokens,
            estimated,
            block_tokens: BLOCK_TOKENS,
            hash_ids,
            messages,
            prompt,
        }
    }

    /// The tokenizer is believed where it agrees with the answer's own count, which an image, say, would prevent.
    fn input(&mut self, exchange: &Exchange, call: &Call, estimated: &mut Vec<&str>) -> (Tokens, Vec<u64>) {
        let counted = call.reported.input_tokens.map(|tokens| tokens.min(MAX_TOKENS));
        let agrees = |ids: &Vec<u64>| {
            !ids.is_empty() && counted.is_none_or(|tokens| ids.len().abs_diff(tokens as usize) < BLOCK_TOKENS as usize)
        };
        let reached = call.outcome != Outcome::ConnectError;
        let ids = reached.then(|| self.tokenizer.ids(&exchange.credentials, &call.model, &call.prompt)).flatten();
        // Models share no cache.
        let start = self.salt.hash(0, call.model.as_bytes());
        if let Some(mut ids) = ids.filter(agrees) {
            // What the engine counts beyond them is a start token.
            let tokens = counted.unwrap_or(ids.len() as Tokens);
            ids.splice(..0, std::iter::repeat_n(0, (tokens as usize).saturating_sub(ids.len())));
            return (tokens, self.salt.of_tokens(start, &ids[..tokens as usize]));
        }
        let text = call.prompt.flattened();
        let tokens = counted.unwrap_or(text.len().div_ceil(4) as Tokens);
        estimated.extend(counted.is_none().then_some("input_tokens").into_iter().chain(["hash_ids"]));
        (tokens, self.estimator.blocks(&self.salt, start, &text, tokens))
    }

    /// A client that does not ask for usage gets no count, and its request is not ours to change.
    fn output(&mut self, exchange: &Exchange, call: &Call, estimated: &mut Vec<&str>) -> Tokens {
        let at_limit = call.limit.filter(|_| call.reported.finish_reason.as_deref() == Some("length"));
        match call.reported.output_tokens.or(at_limit) {
            _ if call.outcome.is_failure() => 0,
            Some(tokens) => tokens,
            None if call.reported.event_tokens == 0 => 0,
            None => {
                estimated.push("output_tokens");
                let ids = self.tokenizer.ids(&exchange.credentials, &call.model, &Prompt::Text(call.answer.clone()));
                let tokens = call.reported.event_tokens.max(ids.map_or(0, |ids| ids.len() as Tokens));
                tokens.min(call.limit.unwrap_or(MAX_TOKENS))
            }
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Tally { rows, sessions, failed, cancelled, estimated, unrecorded, .. } = self;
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
