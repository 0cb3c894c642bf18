//! Reads one streamed answer: which events hold tokens and how many, what the server counted, and how it ended.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::event::{Count, Event, Raw};
use super::sse::{self, Parser};
use crate::model::{Outcome, OutputKind, Tokens};
use crate::secrets::excerpt;
use crate::time::Nanos;

const MAX_MESSAGE_CHARS: usize = 1000;

/// A tree of JSON takes forty times the memory of its text, so none is made of more than this.
const MAX_JSON_TREE_BYTES: usize = 1 << 18;

/// An event with output.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    pub time: Nanos,
    pub kind: OutputKind,
    pub tokens: Tokens,
    /// The server gave no count for this event, so it stands for one token.
    pub assumed: bool,
    /// It came in the same read as the event before it, so their gap was not seen.
    pub merged: bool,
    pub text: Option<String>,
}

/// What the server said of a request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reported {
    pub input_tokens: Option<Tokens>,
    pub cached_tokens: Option<Tokens>,
    pub output_tokens: Option<Tokens>,
    /// The tokens given to events, which stand in where the server has no count.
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
}

/// Why reading stopped.
pub enum Ending {
    /// The answer said that it is over, or the body ended.
    Closed,
    Broken(String),
    Stalled(Nanos),
    Cancelled,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Disposition {
    pub outcome: Outcome,
    pub error: Option<String>,
}

impl Disposition {
    pub fn new(outcome: Outcome, error: impl AsRef<str>) -> Disposition {
        Disposition { outcome, error: Some(excerpt(error.as_ref(), MAX_MESSAGE_CHARS)) }
    }

    pub fn refused(status: u16, body: &str) -> Disposition {
        Disposition::new(Outcome::HttpError, format!("HTTP {status}: {}", error_message(body)))
    }
}

#[derive(Default)]
pub struct Answer {
    parser: Parser,
    state: State,
}

#[derive(Default)]
struct State {
    keep_text: bool,
    reported: Reported,
    fault: Option<Disposition>,
    done: bool,
    /// Events of the expected shape, and the time of the last.
    last_event: Option<Nanos>,
    last_output: Option<Nanos>,
    /// The tokens given to events so far.
    counted: Tokens,
    /// The server counts as it goes, and not only at the end.
    counts_running: bool,
    /// The read that is being fed has given an output already.
    read_had_output: bool,
}

impl Answer {
    pub fn new(keep_text: bool) -> Answer {
        Answer { state: State { keep_text, ..State::default() }, ..Answer::default() }
    }

    /// Takes the bytes that arrived at `time`. `same_read` says that they came with the bytes before them.
    pub fn feed(&mut self, time: Nanos, same_read: bool, bytes: &[u8], mut each: impl FnMut(Output)) {
        let state = &mut self.state;
        state.read_had_output &= same_read;
        if self.parser.feed(bytes, &mut |event| state.take(time, &event, false, &mut each)).is_err() {
            state.fail(
                Outcome::ProtocolError,
                format!("an event is past the limit of {} MiB", sse::MAX_EVENT_BYTES >> 20),
            );
        }
    }

    /// Nothing that could follow would change the reading.
    pub fn is_over(&self) -> bool {
        self.state.done || self.state.fault.is_some()
    }

    /// Only counts may still follow.
    pub fn is_finished(&self) -> bool {
        self.state.is_finished()
    }

    pub fn tokens(&self) -> Tokens {
        self.state.counted
    }

    pub fn last_event(&self) -> Option<Nanos> {
        self.state.last_event
    }

    pub fn finish(&mut self, time: Nanos, ending: Ending, mut each: impl FnMut(Output)) -> (Disposition, Reported) {
        let state = &mut self.state;
        self.parser.finish(&mut |event| state.take(time, &event, true, &mut each));
        let stray = String::from_utf8_lossy(&self.parser.stray);
        let verdict = match (state.fault.take(), &state.reported.finish_reason, ending) {
            (Some(fault), ..) => fault,
            (_, Some(reason), _) => match reason.to_lowercase().as_str() {
                "abort" | "aborted" | "error" => Disposition::new(
                    Outcome::EngineError,
                    format!("the engine ended the answer with the finish reason `{reason}`"),
                ),
                _ => Disposition { outcome: Outcome::Ok, error: None },
            },
            (.., Ending::Cancelled) => Disposition { outcome: Outcome::Cancelled, error: None },
            _ if state.last_event.is_none() && !state.done && !stray.trim().is_empty() => not_a_stream(stray.trim()),
            (.., Ending::Stalled(wait)) => Disposition::new(Outcome::Timeout, format!("no token came for {wait}")),
            (.., Ending::Broken(cause)) => {
                Disposition::new(Outcome::Truncated, format!("the connection broke before the answer's end: {cause}"))
            }
            (.., Ending::Closed) => Disposition::new(Outcome::Truncated, "the stream ended without a finish reason"),
        };
        // A count from before the last events is no count of the whole answer.
        let mut reported = std::mem::take(&mut state.reported);
        reported.output_tokens =
            reported.output_tokens.filter(|count| *count >= state.counted || verdict.outcome == Outcome::Ok);
        (verdict, Reported { event_tokens: state.counted, ..reported })
    }
}

impl State {
    fn fail(&mut self, outcome: Outcome, message: String) {
        self.fault.get_or_insert_with(|| Disposition::new(outcome, message));
    }

    fn take(&mut self, time: Nanos, event: &sse::Event, may_be_cut: bool, each: &mut impl FnMut(Output)) {
        if self.done || self.fault.is_some() {
            return;
        }
        if event.data == b"[DONE]" {
            (self.done, self.last_event) = (true, Some(time));
            return;
        }
        // The strict check is much the quicker.
        let json = str::from_utf8(event.data).map_or_else(|_| String::from_utf8_lossy(event.data), Cow::Borrowed);
        match serde_json::from_str::<Event>(&json) {
            _ if event.is_error => self.fail(Outcome::EngineError, error_message(&json)),
            Ok(parsed) if json.starts_with('{') => return self.read(time, &parsed, &json, each),
            Err(_) if may_be_cut => return,
            Err(cause) => self.fail(
                Outcome::ProtocolError,
                format!("an event is not the expected JSON ({cause}): {}", excerpt(&json, 200)),
            ),
            Ok(_) => {
                self.fail(Outcome::ProtocolError, format!("an event is not a JSON object: {}", excerpt(&json, 200)))
            }
        }
        self.last_event = Some(time);
    }

    fn read(&mut self, time: Nanos, event: &Event, json: &str, each: &mut impl FnMut(Output)) {
        self.last_event = Some(time);
        if event.error.and_then(Raw::filled).is_some()
            || event.object.is_some_and(|object| object.json() == "\"error\"")
        {
            return self.fail(Outcome::EngineError, error_message(json));
        }
        // A progress event's timings can be left over from its slot's previous request.
        if event.prompt_progress.is_some() {
            self.reported.admitted.get_or_insert(time);
            if said(event).is_none() {
                return;
            }
        }
        if is_loading_banner(event) && self.last_output.is_none() {
            self.reported.model_load = true;
            return;
        }
        self.reported.first_event.get_or_insert(time);
        let finish_reason = finish_reason(event);
        let count = self.read_counts(event);
        if let Some(output) = self.output(time, event, count, finish_reason.is_some()) {
            self.counted = self.counted.saturating_add(output.tokens);
            (self.last_output, self.read_had_output) = (Some(time), true);
            each(output);
        }
        if let Some(reason) = finish_reason {
            self.reported.finish_reason = Some(excerpt(&reason, 40));
        }
    }

    /// Takes in the server's counts and times, and gives this event's count of output tokens so far.
    fn read_counts(&mut self, event: &Event) -> Option<Tokens> {
        let get = |count: Option<Count>| count.and_then(Count::get);
        let real = |count: Option<Count>| get(count).filter(|count| *count > 0);
        let millis = |time: Option<f64>| time.filter(|time| *time >= 0.0).map(|time| Nanos::from_secs(time / 1e3));
        let (reported, mut output) = (&mut self.reported, real(event.tokens_predicted));
        if let Some(timings) = &event.timings {
            let input = get(timings.prompt_n).map(|computed| computed + get(timings.cache_n).unwrap_or(0));
            reported.input_tokens = reported.input_tokens.or(input.filter(|input| *input > 0));
            reported.cached_tokens = get(timings.cache_n).or(reported.cached_tokens);
            reported.prefill = millis(timings.prompt_ms.and_then(Raw::number)).or(reported.prefill);
            reported.decode = millis(timings.predicted_ms.and_then(Raw::number)).or(reported.decode);
            output = real(timings.predicted_n).or(output);
        }
        if let Some(usage) = event.usage.or(event.choices.as_ref().and_then(|choice| choice.usage)) {
            let all_zero = real(usage.prompt_tokens).or(real(usage.completion_tokens)).is_none();
            let cached =
                usage.prompt_tokens_details.and_then(|details| get(details.cached_tokens)).filter(|_| !all_zero);
            reported.input_tokens = real(usage.prompt_tokens).or(reported.input_tokens);
            reported.cached_tokens = cached.or(reported.cached_tokens);
            output = real(usage.completion_tokens).or(output);
        }
        if let Some(metrics) = event.metrics.and_then(|metrics| tree(metrics.json())) {
            reported.queue = millis(metrics["queue_time_ms"].as_f64()).or(reported.queue);
            reported.prefill = millis(metrics["time_to_first_token_ms"].as_f64()).or(reported.prefill);
            reported.decode = millis(metrics["generation_time_ms"].as_f64()).or(reported.decode);
        }
        reported.output_tokens = output.or(reported.output_tokens);
        output
    }

    fn output(&mut self, time: Nanos, event: &Event, count: Option<Tokens>, is_last: bool) -> Option<Output> {
        let choice = event.choices.as_ref();
        let delta = choice.and_then(|choice| choice.delta.as_ref());
        let said = said(event);
        let ids =
            choice.and_then(|choice| choice.token_ids).or(delta.and_then(|delta| delta.token_ids)).or(event.tokens);
        let ids = ids.map(Raw::items).filter(|ids| *ids > 0);
        // A count that comes only at the end covers the whole answer, and says nothing of this event.
        let is_running =
            self.counts_running || if is_last { self.last_output.is_none() && said.is_some() } else { true };
        let is_role = delta.is_some_and(|delta| delta.role.is_some());
        let could_hold_tokens =
            said.is_some() || ((choice.is_some() || event.content.is_some()) && !is_role && !self.is_finished());
        let count = count.filter(|_| is_running && could_hold_tokens);
        let late_start = !self.counts_running && self.last_output.is_some() && said.is_none();
        let rise =
            count.filter(|_| !late_start).map(|count| count.saturating_sub(self.counted)).filter(|rise| *rise > 0);
        self.counts_running |= rise.is_some();
        let tokens = rise.or(ids);
        (said.is_some() || tokens.is_some()).then(|| Output {
            time,
            kind: said.map_or(OutputKind::Empty, |(kind, _)| kind),
            tokens: tokens.unwrap_or(1),
            assumed: tokens.is_none(),
            merged: self.read_had_output,
            text: self.keep_text.then(|| said.map(|(_, text)| text.text()).unwrap_or_default()),
        })
    }

    fn is_finished(&self) -> bool {
        self.reported.finish_reason.is_some()
    }
}

/// The event's output, if it has any that can be read.
fn said<'a>(event: &Event<'a>) -> Option<(OutputKind, Raw<'a>)> {
    let filled = |kind, value: Option<Raw<'a>>| value.and_then(Raw::filled).map(|value| (kind, value));
    let Some(choice) = &event.choices else { return filled(OutputKind::Content, event.content) };
    let Some(delta) = &choice.delta else { return filled(OutputKind::Content, choice.text) };
    filled(OutputKind::Content, delta.content)
        .or_else(|| filled(OutputKind::Reasoning, delta.reasoning_content))
        .or_else(|| filled(OutputKind::Reasoning, delta.reasoning))
        .or_else(|| filled(OutputKind::ToolCall, delta.tool_calls))
        .or_else(|| filled(OutputKind::ToolCall, delta.function_call))
        .or_else(|| filled(OutputKind::Content, delta.refusal))
        .or_else(|| filled(OutputKind::Content, choice.text))
}

/// llama-swap streams its own status as reasoning, in events that have none of an engine's marks.
fn is_loading_banner(event: &Event) -> bool {
    let unmarked = event.id.is_none()
        && event.object.is_none()
        && event.choices.as_ref().is_some_and(|choice| choice.index.is_none());
    unmarked && matches!(said(event), Some((OutputKind::Reasoning, _)))
}

fn finish_reason(event: &Event) -> Option<String> {
    match &event.choices {
        Some(choice) => choice.finish_reason.and_then(Raw::filled).map(Raw::text),
        None => event.stop.filter(|stop| stop.json() == "true").map(|_| {
            let at_limit = event.stop_type.is_some_and(|kind| kind.text() == "limit");
            if at_limit { "length" } else { "stop" }.to_owned()
        }),
    }
}

fn tree(json: &str) -> Option<Value> {
    (json.len() <= MAX_JSON_TREE_BYTES).then(|| serde_json::from_str(json).ok()).flatten()
}

fn not_a_stream(body: &str) -> Disposition {
    match tree(body) {
        Some(json) if !json["error"].is_null() || json["object"] == "error" => {
            Disposition::new(Outcome::EngineError, error_message(body))
        }
        _ => Disposition::new(
            Outcome::ProtocolError,
            format!("the answer is not an event stream: {}", excerpt(body, 200)),
        ),
    }
}

/// The message in an error body of any usual shape, followed by the counts that came with it.
pub fn error_message(body: &str) -> String {
    let Some(json) = tree(body) else { return excerpt(body.trim(), 300) };
    let error = [&json["error"], &json["detail"]].into_iter().find(|error| !error.is_null()).unwrap_or(&json);
    let Some(message) = error["message"].as_str().or(error.as_str()) else { return error.to_string() };
    let counts = error.as_object().into_iter().flatten().filter(|(name, value)| value.is_number() && *name != "code");
    let counts: Vec<String> = counts.map(|(name, value)| format!("{name} = {value}")).collect();
    if counts.is_empty() { message.to_owned() } else { format!("{message} ({})", counts.join(", ")) }
}
