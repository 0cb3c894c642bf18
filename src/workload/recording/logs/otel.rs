//! OpenTelemetry spans of calls to a model: by the GenAI conventions, new and old, and by OpenInference's.

use serde_json::{Value, json};

use super::call::{LoggedCall, is_embedding_model, not_generated};
use super::messages::{add_system, estimated_tokens, request_body};
use super::reader::{LogFormat, RecordReader};
use super::spans;
use super::values::{self, LogClock};
use crate::model::{ContentId, Format, Tokens};
use crate::time::Nanos;
use crate::workload::recording::assumptions::Assumption;
use crate::workload::recording::json::Object;
use crate::workload::recording::row::{CallContext, KnownPrompt, ReadResult, Row, leading};
use crate::workload::{Role, Segment, total_tokens};

const INPUT_TOKENS: [&str; 3] = ["gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"];
const OUTPUT_TOKENS: [&str; 3] =
    ["gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"];
const CACHE_READS: [&str; 3] = [
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.input_tokens.cached",
    "llm.token_count.prompt_details.cache_read",
];
const CACHE_WRITES: [&str; 3] = [
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_write.input_tokens",
    "llm.token_count.prompt_details.cache_write",
];
const PROMPTS: [&str; 4] = ["gen_ai.input.messages", "gen_ai.prompt", "ai.prompt.messages", "input.value"];
const ANSWERS: [&str; 5] = [
    "gen_ai.output.messages",
    "gen_ai.output.text",
    "gen_ai.completion",
    "gen_ai.completion.0.content",
    "output.value",
];
/// In seconds.
const TIMES_TO_FIRST_TOKEN: [&str; 3] =
    ["gen_ai.response.time_to_first_chunk", "gen_ai.latency.time_to_first_token", "gen_ai.server.time_to_first_token"];

pub const FORMAT: LogFormat = LogFormat {
    format: Format::Otel,
    recognizes: spans::holds_spans,
    records: spans::flattened,
    reader: || Box::<SpanReader>::default(),
    is_transcript: false,
};

#[derive(Default)]
struct SpanReader {
    /// In an export of a run, every engine got the same requests.
    exported_engine: Option<u64>,
}

enum Operation {
    Generation,
    Embedding,
    /// An agent's span may have the summed usage of the calls in it.
    Other,
}

fn operation(span: &Object) -> Operation {
    let name = values::text(span, &["gen_ai.operation.name", "openinference.span.kind", "llm.request.type"]);
    match name.map(str::to_lowercase).as_deref() {
        Some("chat" | "text_completion" | "generate_content" | "completion" | "llm") => Operation::Generation,
        Some("embeddings" | "embedding") => Operation::Embedding,
        Some(name) if ["agent", "tool", "workflow", "chain"].iter().any(|word| name.contains(word)) => Operation::Other,
        _ if is_embedding_model(values::text(span, &["gen_ai.request.model"])) => Operation::Embedding,
        _ if values::get(span, &INPUT_TOKENS).is_some() => Operation::Generation,
        None if values::get(span, &["gen_ai.input.messages", "gen_ai.prompt.0.role"]).is_some() => {
            Operation::Generation
        }
        _ => Operation::Other,
    }
}

impl RecordReader for SpanReader {
    fn read(&mut self, line: u64, span: &Object, clock: &mut LogClock) -> Vec<ReadResult> {
        let start = clock.required(span, &["startTimeUnixNano", "start_time"]);
        let row = match operation(span) {
            Operation::Generation if self.is_taken(span) => start.and_then(|start| row(line, start, span, clock)),
            Operation::Embedding => start.map(|start| not_generated(line, start)),
            Operation::Generation | Operation::Other => return Vec::new(),
        };
        vec![ReadResult::of(line, row)]
    }
}

impl SpanReader {
    fn is_taken(&mut self, span: &Object) -> bool {
        let Some(engine) = values::id(span, &["abreast.engine"]) else { return true };
        *self.exported_engine.get_or_insert(engine) == engine
            && values::text(span, &["abreast.phase"]) == Some("measured")
    }
}

fn row(line: u64, start: Nanos, span: &Object, clock: &mut LogClock) -> Result<Row, String> {
    let status = values::inner(span, &["status"]);
    let code = values::get(&status, &["code", "status_code"]).or_else(|| values::get(span, &["otel.status_code"]));
    let is_error = |code: &Value| *code == 2 || code.as_str().is_some_and(|name| name.ends_with("ERROR"));
    let mut call = LoggedCall {
        start,
        first_token: values::number(span, &TIMES_TO_FIRST_TOKEN).map(|seconds| start + Nanos::from_secs(seconds)),
        end: clock.optional(span, &["endTimeUnixNano", "end_time"])?,
        input: values::tokens(span, &INPUT_TOKENS)?,
        output: values::tokens(span, &OUTPUT_TOKENS)?,
        estimated_output: values::get(span, &ANSWERS).and_then(estimated_tokens),
        output_limit: values::tokens(span, &["gen_ai.request.max_tokens"]).unwrap_or_default(),
        body: body(span),
        has_failed: code.is_some_and(is_error) || values::get(span, &["error.type"]).is_some(),
        context: CallContext {
            model: values::id(span, &["gen_ai.request.model", "gen_ai.response.model", "llm.model_name"]),
            cached: values::tokens(span, &CACHE_READS)?.unwrap_or(0),
            span: values::id(span, &["spanId"]),
            parent_span: values::id(span, &["parentSpanId", "parent_id"]),
            ..CallContext::default()
        },
        ..LoggedCall::default()
    };
    // The conventions count cached tokens as input, and some libraries for Anthropic's API do not.
    let cached = call.context.cached + values::tokens(span, &CACHE_WRITES)?.unwrap_or(0);
    if let Some(input) = call.input.as_mut().filter(|input| **input < cached) {
        *input += cached;
        call.assumed.push(Assumption::CachedAddedToInput);
    }
    let session = values::id(span, &["gen_ai.conversation.id", "session.id"]).or_else(|| {
        let key = span.keys().find(|key| key.ends_with(".session.id") || key.ends_with(".session_id"))?;
        values::id(span, &[key])
    });
    if values::has_key(span, "abreast.engine") {
        return exported_row(line, LoggedCall { session, ..call }, span);
    }
    call.set_session(session, values::id(span, &["traceId"]));
    call.into_row(line)
}

/// A request of an exported run, as it was planned. Its span has the hash and length of each piece of its prompt.
fn exported_row(line: u64, mut call: LoggedCall, span: &Object) -> Result<Row, String> {
    let is_as_planned = !call.has_failed && call.output == call.output_limit;
    let last_token = values::number(span, &["abreast.time_to_last_token"]).map(Nanos::from_secs);
    call.end = last_token.filter(|_| is_as_planned).map(|time| call.start + time);
    call.input = values::tokens(span, &["abreast.planned_input_tokens"])?.or(call.input);
    call.output = call.output_limit;
    call.has_failed = false;
    call.context.cached = 0;
    call.assumed.push(Assumption::FirstEngineOnly);
    let mut row = call.into_row(line)?;
    let piece = |piece: &str| {
        let (content, tokens) = piece.split_once(':')?;
        let content = ContentId(u64::from_str_radix(content, 16).ok()?);
        Some(Segment::words(content, tokens.parse::<Tokens>().ok()?, Role::User))
    };
    let pieces = values::text(span, &["abreast.prefix"]).unwrap_or_default().split_whitespace().map(piece);
    let prefix = pieces.collect::<Option<Vec<Segment>>>().ok_or("`abreast.prefix` is damaged")?;
    if total_tokens(&prefix) > 0 {
        row.detail.get_or_insert_default().prompt = KnownPrompt::Segments(leading(&prefix, row.input).into());
    }
    Ok(row)
}

fn body(span: &Object) -> Option<Object> {
    let logged = values::get(span, &PROMPTS).and_then(request_body);
    let mut body = logged.or_else(|| request_body(&numbered_messages(span)?))?;
    if let Some(instructions) = values::get(span, &["gen_ai.system_instructions"]) {
        add_system(&mut body, instructions);
    }
    if let Some(tools) = values::get(span, &["gen_ai.tool.definitions"]) {
        body.entry("tools").or_insert_with(|| values::unpacked(tools).into_owned());
    }
    Some(body)
}

/// Older libraries have an attribute for each field of each message, as in `gen_ai.prompt.0.role`.
fn numbered_messages(span: &Object) -> Option<Value> {
    let message = |number: usize| {
        let prefixes = [format!("gen_ai.prompt.{number}"), format!("llm.input_messages.{number}.message")];
        prefixes.iter().find_map(|prefix| {
            let [role, content] = ["role", "content"].map(|name| span.get(&format!("{prefix}.{name}")));
            role.or(content)?;
            Some(json!({"role": role.unwrap_or(&"user".into()), "content": content}))
        })
    };
    let messages: Vec<Value> = (0..).map_while(message).collect();
    (!messages.is_empty()).then(|| messages.into())
}
