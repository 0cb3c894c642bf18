//! LiteLLM's spend logs and its standard logging payloads.

use serde_json::Value;

use super::call::{LoggedCall, not_generated};
use super::messages::{estimated_tokens, request_body};
use super::reader::LogFormat;
use super::values::{self, LogClock};
use crate::model::Format;
use crate::workload::recording::json::Object;
use crate::workload::recording::row::{CallContext, ReadResult, Row};

/// The calls that generate no text have one of these in their `call_type`.
const OTHER_CALLS: [&str; 11] =
    ["embed", "image", "video", "rerank", "moderation", "transcription", "speech", "batch", "file", "search", "mcp"];

pub const FORMAT: LogFormat = LogFormat {
    format: Format::Litellm,
    recognizes: |object| is_call(object) || values::objects(object, &["data"]).any(is_call),
    records: |mut object| values::take_objects(&mut object, &["data"]).unwrap_or_else(|| vec![object]),
    reader: || {
        Box::new(|line, record: &Object, clock: &mut LogClock| vec![ReadResult::of(line, row(line, record, clock))])
    },
    is_transcript: false,
};

fn is_call(object: &Object) -> bool {
    let has = |key| values::has_key(object, key);
    has("startTime") && has("prompt_tokens") && has("completion_tokens") && (has("request_id") || has("call_type"))
}

fn row(line: u64, record: &Object, clock: &mut LogClock) -> Result<Row, String> {
    let start = clock.required(record, &["startTime"])?;
    let call_type = values::text(record, &["call_type"]).unwrap_or_default().to_lowercase();
    if OTHER_CALLS.iter().any(|word| call_type.contains(word)) || values::is_true(record, "cache_hit") {
        return Ok(not_generated(line, start));
    }
    let end = clock.optional(record, &["endTime"])?;
    let metadata = values::inner(record, &["metadata"]);
    let response = values::inner(record, &["response"]);
    let usages = [values::inner(&metadata, &["usage_object"]), values::inner(&response, &["usage"])];
    let cached = usages.iter().find_map(|usage| {
        let details = values::inner(usage, &["prompt_tokens_details"]);
        values::tokens(&details, &["cached_tokens"]).ok()?.or(values::tokens(usage, &["cache_read_input_tokens"]).ok()?)
    });
    let call = LoggedCall {
        start,
        // For an answer that is not streamed, it repeats the end.
        first_token: clock.optional(record, &["completionStartTime"])?.filter(|first| Some(*first) != end),
        end,
        input: values::tokens(record, &["prompt_tokens"])?,
        output: values::tokens(record, &["completion_tokens"])?,
        estimated_output: values::get(record, &["response"]).and_then(estimated_tokens),
        body: body(record),
        has_failed: values::text(record, &["status"]) == Some("failure"),
        session: values::id(record, &["session_id", "trace_id"]),
        context: CallContext {
            model: values::id(record, &["model"]),
            span: values::id(record, &["request_id", "id"]),
            cached: cached.unwrap_or(0),
            ..CallContext::default()
        },
        ..LoggedCall::default()
    };
    call.into_row(line)
}

/// None where prompts were not stored, or were redacted.
fn body(record: &Object) -> Option<Object> {
    let logged = |name| values::get(record, &[name]).and_then(request_body);
    let mut body = logged("proxy_server_request").or_else(|| logged("messages"))?;
    if let Some(tools) = values::inner(record, &["model_parameters"]).get("tools") {
        body.entry("tools").or_insert_with(|| tools.clone());
    }
    let messages = body.get("messages").and_then(Value::as_array);
    let is_redacted = messages.into_iter().flatten().any(|message| message["content"] == "redacted-by-litellm");
    (!is_redacted).then_some(body)
}
