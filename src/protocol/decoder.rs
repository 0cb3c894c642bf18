//! Reads one response in any protocol: which events hold tokens and how many, what the server counted, and how it ended.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::answer::Answer;
use super::interface::{DraftTokens, Protocol, ResponseUpdate, ServerCounts};
use super::repeats::RepeatCounter;
use super::status::{RequestStatus, error_message};
use crate::model::{Outcome, OutputKind, REPETITION, Tokens};
use crate::secrets::excerpt;
use crate::time::Nanos;
use crate::wire::sse::{MAX_EVENT_BYTES, SseEvent, SseParser};

/// An event with output.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    pub time: Nanos,
    pub kind: OutputKind,
    pub tokens: Tokens,
    /// The server gave no count for this event, so it counts as one token.
    pub assumed: bool,
    /// It came in the same socket read as the event before it, so the time between them is unknown.
    pub merged: bool,
    /// Boxed, since the outputs of all open requests are held while the tables are built.
    pub text: Option<Box<str>>,
}

/// What the server reported about a request. The journal stores these fields by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reported {
    pub input_tokens: Option<Tokens>,
    pub cached_tokens: Option<Tokens>,
    pub output_tokens: Option<Tokens>,
    /// A part of `output_tokens`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_tokens: Option<Tokens>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft: Option<DraftTokens>,
    /// The sum of the events' tokens, which is used where the server gives no count.
    pub event_tokens: Tokens,
    pub finish_reason: Option<String>,
    /// When its first progress event came, which is when it stopped waiting for a slot.
    pub admitted: Option<Nanos>,
    /// When its first event came that was not about progress.
    pub first_event: Option<Nanos>,
    pub queue: Option<Nanos>,
    pub prefill: Option<Nanos>,
    pub decode: Option<Nanos>,
    /// A router announced that it was loading the model.
    pub model_load: bool,
}

impl Reported {
    /// None where the stream gave neither a count nor any output.
    pub fn best_output_tokens(&self) -> Option<Tokens> {
        self.output_tokens.or((self.event_tokens > 0 || self.finish_reason.is_some()).then_some(self.event_tokens))
    }

    /// Whether the reasoning in `outputs` is only a summary of what was counted: at the rate of the rest of the
    /// answer, its events would hold under a quarter of it.
    pub fn has_reasoning_summary(&self, outputs: &[Output]) -> bool {
        let Some((total, reasoning)) = self.output_tokens.zip(self.reasoning_tokens) else { return false };
        let summary_events = outputs.iter().filter(|output| output.kind == OutputKind::Reasoning).count() as u64;
        let answer_events = outputs.len() as u64 - summary_events;
        let answer = u64::from(total.saturating_sub(reasoning)).max(answer_events);
        let is_counted_by_event = outputs.iter().any(|output| !output.assumed);
        summary_events > 0 && !is_counted_by_event && 4 * summary_events * answer < u64::from(reasoning) * answer_events
    }

    /// The reasoning tokens that were counted and are in none of `outputs`. Reasoning may also be streamed as content,
    /// which shows in more events than the rest of the answer has tokens.
    pub fn hidden_reasoning_tokens(&self, outputs: &[Output]) -> Option<Tokens> {
        let total = self.output_tokens?;
        let reasoning = self.reasoning_tokens?.min(total);
        let was_streamed = outputs.len() > (total - reasoning) as usize + 1
            || outputs.iter().any(|output| output.kind == OutputKind::Reasoning);
        Some(if was_streamed { 0 } else { reasoning })
    }

    fn add_counts(&mut self, counts: &ServerCounts) {
        self.input_tokens = counts.input_tokens.or(self.input_tokens).or(counts.fallback_input_tokens);
        self.cached_tokens = counts.cached_tokens.or(self.cached_tokens);
        self.output_tokens = counts.output_tokens.or(self.output_tokens);
        self.reasoning_tokens = counts.reasoning_tokens.or(self.reasoning_tokens);
        self.draft = counts.draft.or(self.draft);
        self.queue = counts.queue.or(self.queue);
        self.prefill = counts.prefill.or(self.prefill);
        self.decode = counts.decode.or(self.decode);
    }
}

/// Why reading stopped.
pub enum StreamEnd {
    /// The stream said that it is over, or the body ended.
    Closed,
    Broken(String),
    /// With the timeout that passed.
    Stalled(Nanos),
    Cancelled,
}

pub struct ResponseDecoder {
    parser: SseParser,
    state: ResponseState,
}

struct ResponseState {
    protocol: &'static dyn Protocol,
    keep_text: bool,
    reported: Reported,
    failure: Option<RequestStatus>,
    /// `[DONE]` has come.
    is_done: bool,
    last_event: Option<Nanos>,
    has_output: bool,
    /// The server sends a running count of output tokens, and not only a total at the end.
    has_running_count: bool,
    /// The current socket read has already given an output.
    read_had_output: bool,
    repeats: Option<RepeatCounter>,
    /// Boxed, since a replay has many decoders and never asks for it.
    answer: Option<Box<Answer>>,
}

impl ResponseDecoder {
    pub fn new(protocol: &'static dyn Protocol, keep_text: bool) -> ResponseDecoder {
        let state = ResponseState {
            protocol,
            keep_text,
            reported: Reported::default(),
            failure: None,
            is_done: false,
            last_event: None,
            has_output: false,
            has_running_count: false,
            read_had_output: false,
            repeats: None,
            answer: None,
        };
        ResponseDecoder { parser: SseParser::default(), state }
    }

    /// A stream that closes without a finish reason after `limit` repeats of a token is then a whole answer.
    pub fn with_repeat_limit(mut self, limit: Option<u32>) -> ResponseDecoder {
        self.state.repeats = limit.map(RepeatCounter::new);
        self
    }

    /// It then also puts the whole answer together, for `take_answer`.
    pub fn with_answer(mut self) -> ResponseDecoder {
        self.state.answer = Some(Box::default());
        self
    }

    pub fn take_answer(&mut self) -> Answer {
        *self.state.answer.take().unwrap_or_default()
    }

    /// Reads bytes of a stream that arrived at `time`. `is_same_read` says that they came in the same socket read as the
    /// bytes before them.
    pub fn feed(&mut self, time: Nanos, is_same_read: bool, bytes: &[u8], mut on_output: impl FnMut(Output)) {
        let state = &mut self.state;
        state.read_had_output &= is_same_read;
        let parsed = self.parser.feed(bytes, &mut |event| state.on_event(time, &event, false, &mut on_output));
        if parsed.is_err() {
            state.fail(Outcome::ProtocolError, format!("an event is past the limit of {} MiB", MAX_EVENT_BYTES >> 20));
        }
    }

    /// Reads a response that was not streamed.
    pub fn feed_body(&mut self, time: Nanos, json: &str, mut on_output: impl FnMut(Output)) {
        let decoded = self.state.protocol.decode_body(json);
        self.state.on_decoded(time, json.trim_start(), decoded, &mut on_output);
    }

    /// No further bytes would change the result.
    pub fn is_over(&self) -> bool {
        self.state.is_over()
    }

    /// After the finish reason, only counts can follow.
    pub fn has_finish_reason(&self) -> bool {
        self.state.reported.finish_reason.is_some()
    }

    pub fn tokens(&self) -> Tokens {
        self.state.reported.event_tokens
    }

    pub fn last_event(&self) -> Option<Nanos> {
        self.state.last_event
    }

    pub fn finish(
        &mut self,
        time: Nanos,
        end: StreamEnd,
        mut on_output: impl FnMut(Output),
    ) -> (RequestStatus, Reported) {
        let state = &mut self.state;
        self.parser.finish(&mut |event| state.on_event(time, &event, true, &mut on_output));
        let status = state.status(end, String::from_utf8_lossy(&self.parser.invalid_lines).trim());
        let mut reported = std::mem::take(&mut state.reported);
        // In a stream that failed, the server's last count may be from before the last events.
        if status.outcome != Outcome::Ok {
            reported.output_tokens = reported.output_tokens.filter(|count| *count >= reported.event_tokens);
        }
        (status, reported)
    }
}

impl ResponseState {
    fn is_over(&self) -> bool {
        self.is_done || self.failure.is_some()
    }

    fn fail(&mut self, outcome: Outcome, message: String) {
        self.failure.get_or_insert_with(|| RequestStatus::new(outcome, message));
    }

    fn on_event(&mut self, time: Nanos, event: &SseEvent, may_be_cut: bool, on_output: &mut impl FnMut(Output)) {
        if self.is_over() {
            return;
        }
        if event.data == b"[DONE]" {
            self.is_done = true;
            self.last_event = Some(time);
            return;
        }
        // The strict conversion is much faster, so it is tried first.
        let json = str::from_utf8(event.data).map_or_else(|_| String::from_utf8_lossy(event.data), Cow::Borrowed);
        if event.is_error {
            self.last_event = Some(time);
            return self.fail(Outcome::EngineError, error_message(&json));
        }
        let decoded = self.protocol.decode_event(&json);
        if decoded.is_ok() || !may_be_cut {
            self.on_decoded(time, &json, decoded, on_output);
        }
    }

    fn on_decoded(
        &mut self,
        time: Nanos,
        json: &str,
        decoded: serde_json::Result<ResponseUpdate>,
        on_output: &mut impl FnMut(Output),
    ) {
        self.last_event = Some(time);
        if let Some(answer) = &mut self.answer
            && let Ok(event) = serde_json::from_str(json)
        {
            self.protocol.add_to_answer(&event, answer);
        }
        let problem = match decoded {
            // serde also reads a struct from a JSON list.
            Ok(_) if !json.starts_with('{') => "an event is not a JSON object".to_owned(),
            Ok(update) => return self.apply(time, update, on_output),
            Err(cause) => format!("an event is not the expected JSON ({cause})"),
        };
        self.fail(Outcome::ProtocolError, format!("{problem}: {}", excerpt(json, 200)));
    }

    fn apply(&mut self, time: Nanos, update: ResponseUpdate, on_output: &mut impl FnMut(Output)) {
        if let Some(error) = update.error {
            return self.fail(Outcome::EngineError, error_message(error));
        }
        if update.is_prefill_progress {
            self.reported.admitted.get_or_insert(time);
            // The timings in a progress event can be left over from the slot's previous request.
            if update.output.is_none() {
                return;
            }
        }
        if update.is_router_status && !self.has_output {
            self.reported.model_load = true;
            return;
        }
        self.reported.first_event.get_or_insert(time);
        self.reported.add_counts(&update.counts);
        let counted = self.increase_of_running_count(&update);
        self.has_running_count |= counted.is_some();
        let tokens = counted.or(update.listed_tokens);
        if update.output.is_some() || tokens.is_some() {
            let (kind, text) = update.output.unzip();
            if let (Some(repeats), Some(text)) = (&mut self.repeats, &text) {
                repeats.add(text);
            }
            let output = Output {
                time,
                kind: kind.unwrap_or(OutputKind::Empty),
                tokens: tokens.unwrap_or(1),
                assumed: tokens.is_none(),
                merged: self.read_had_output,
                text: self.keep_text.then(|| text.map(|text| text.decode()).unwrap_or_default().into()),
            };
            self.reported.event_tokens = self.reported.event_tokens.saturating_add(output.tokens);
            self.has_output = true;
            self.read_had_output = true;
            on_output(output);
        }
        if let Some(reason) = update.finish_reason {
            self.reported.finish_reason = Some(excerpt(&reason, 40));
        }
    }

    /// The tokens in this event, by the server's count of output tokens so far.
    fn increase_of_running_count(&self, update: &ResponseUpdate) -> Option<Tokens> {
        let count = update.counts.output_tokens?;
        let has_text = update.output.is_some();
        if !has_text && (!update.may_hold_tokens || self.reported.finish_reason.is_some()) {
            return None;
        }
        // The first count may be the total of the whole response, which says nothing about this event.
        if !self.has_running_count {
            let is_total = match update.finish_reason {
                Some(_) => self.has_output || !has_text,
                None => self.has_output && !has_text,
            };
            if is_total {
                return None;
            }
        }
        count.checked_sub(self.reported.event_tokens).filter(|increase| *increase > 0)
    }

    fn status(&mut self, end: StreamEnd, invalid_lines: &str) -> RequestStatus {
        if let Some(failure) = self.failure.take() {
            return failure;
        }
        if matches!(end, StreamEnd::Closed) && self.repeats.as_ref().is_some_and(RepeatCounter::is_at_limit) {
            self.reported.finish_reason.get_or_insert_with(|| REPETITION.to_owned());
        }
        if let Some(reason) = &self.reported.finish_reason {
            if matches!(reason.to_lowercase().as_str(), "abort" | "aborted" | "error") {
                let message = format!("the engine ended the answer with the finish reason `{reason}`");
                return RequestStatus::new(Outcome::EngineError, message);
            }
            return RequestStatus { outcome: Outcome::Ok, error: None };
        }
        match end {
            StreamEnd::Cancelled => RequestStatus { outcome: Outcome::Cancelled, error: None },
            _ if self.last_event.is_none() && !invalid_lines.is_empty() => RequestStatus::not_a_stream(invalid_lines),
            StreamEnd::Stalled(wait) => RequestStatus::new(Outcome::Timeout, format!("no token came for {wait}")),
            StreamEnd::Broken(cause) => {
                RequestStatus::new(Outcome::Truncated, format!("the connection broke before the answer's end: {cause}"))
            }
            StreamEnd::Closed => RequestStatus::new(Outcome::Truncated, "the stream ended without a finish reason"),
        }
    }
}
