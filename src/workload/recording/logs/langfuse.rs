//! Langfuse's observations: a downloaded trace, a page of its API, or an export of its table.

use super::call::{LoggedCall, is_embedding_model, not_generated};
use super::messages::{estimated_tokens, request_body};
use super::reader::LogFormat;
use super::values::{self, LogClock};
use crate::model::{Format, Tokens};
use crate::workload::recording::assumptions::Assumption;
use crate::workload::recording::json::Object;
use crate::workload::recording::row::{CallContext, ReadResult, Row};

const LISTS: [&str; 2] = ["observations", "data"];

/// The observations that are no calls to a model, though they may have the summed usage of those in them.
const OTHER_TYPES: [&str; 8] = ["SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "GUARDRAIL"];

pub const FORMAT: LogFormat = LogFormat {
    format: Format::Langfuse,
    recognizes: holds_observations,
    records: observations,
    reader: || Box::new(read),
    is_transcript: false,
};

fn holds_observations(object: &Object) -> bool {
    let has = |key| values::has_key(object, key);
    let has_usage = ["usageDetails", "usage", "inputUsage", "promptTokens"].into_iter().any(has);
    let is_observation = has("traceId") && has("startTime") && has("type") && has_usage;
    is_observation || values::objects(object, &LISTS).any(holds_observations)
}

/// Each gets its trace's session.
fn observations(mut object: Object) -> Vec<Object> {
    let Some(list) = values::take_objects(&mut object, &LISTS) else { return vec![object] };
    let trace = values::inner(&object, &["trace"]);
    let session = values::get(&trace, &["sessionId"]).or_else(|| values::get(&object, &["sessionId"]));
    let mut records: Vec<Object> = list.into_iter().flat_map(observations).collect();
    for record in &mut records {
        record.extend(session.map(|session| ("sessionId".to_owned(), session.clone())));
    }
    records
}

fn read(line: u64, record: &Object, clock: &mut LogClock) -> Vec<ReadResult> {
    let row = match values::text(record, &["type"]).unwrap_or_default().to_uppercase().as_str() {
        "GENERATION" => row(line, record, clock),
        "EMBEDDING" => clock.required(record, &["startTime"]).map(|start| not_generated(line, start)),
        other if OTHER_TYPES.contains(&other) || values::inner(record, &["usageDetails"]).is_empty() => {
            return Vec::new();
        }
        _ => Err("it has token counts, and its `type` is not known".into()),
    };
    vec![ReadResult::of(line, row)]
}

fn row(line: u64, record: &Object, clock: &mut LogClock) -> Result<Row, String> {
    let parameters = values::inner(record, &["modelParameters"]);
    let mut call = LoggedCall {
        start: clock.required(record, &["startTime"])?,
        first_token: clock.optional(record, &["completionStartTime"])?,
        end: clock.optional(record, &["endTime"])?,
        estimated_output: values::get(record, &["output"]).and_then(estimated_tokens),
        output_limit: values::tokens(&parameters, &["max_completion_tokens", "max_tokens"]).unwrap_or_default(),
        body: values::get(record, &["input"]).and_then(request_body),
        has_failed: values::text(record, &["level"]) == Some("ERROR"),
        context: CallContext {
            model: values::id(record, &["model", "providedModelName"]),
            span: values::id(record, &["id"]),
            parent_span: values::id(record, &["parentObservationId"]),
            ..CallContext::default()
        },
        ..LoggedCall::default()
    };
    call.set_session(values::id(record, &["sessionId"]), values::id(record, &["traceId"]));
    set_usage(&mut call, record)?;
    let total = values::tokens(&values::inner(record, &["usageDetails", "usage"]), &["total"]).unwrap_or_default();
    let has_only_input = total > Some(0) && total == call.input && call.estimated_output.is_none() && !call.has_failed;
    if has_only_input || is_embedding_model(values::text(record, &["model", "providedModelName"])) {
        return Ok(not_generated(line, call.start));
    }
    call.into_row(line)
}

/// Langfuse counts each kind of token apart, as in `input` and `input_cache_read`. Some integrations log totals and
/// their parts instead, which shows in that `input` and `output` alone make up `total`.
fn set_usage(call: &mut LoggedCall, record: &Object) -> Result<(), String> {
    let details = values::inner(record, &["usageDetails"]);
    let usage = values::inner(record, &["usage"]);
    let count = |in_usage: &[&str], in_record: &[&str]| -> Result<Option<Tokens>, String> {
        // The older fields have 0 for a count that is unknown.
        if !details.is_empty() {
            return values::tokens(&details, in_usage);
        }
        Ok(values::tokens(&usage, in_usage)?.or(values::tokens(record, in_record)?))
    };
    let input_keys = ["input", "input_tokens", "prompt_tokens"];
    let output_keys = ["output", "output_tokens", "completion_tokens"];
    call.input = count(&input_keys, &["promptTokens", "inputUsage"])?;
    call.output = count(&output_keys, &["completionTokens", "outputUsage"])?;
    let mut other_input: Tokens = 0;
    let mut other_output: Tokens = 0;
    for key in details.keys().map(String::as_str) {
        if input_keys.contains(&key) || output_keys.contains(&key) {
            continue;
        }
        let tokens = values::tokens(&details, &[key]).unwrap_or_default().unwrap_or(0);
        if key.contains("input") {
            other_input = other_input.saturating_add(tokens);
        } else if key.contains("output") {
            other_output = other_output.saturating_add(tokens);
        }
        if key.contains("cache_read") || key.contains("cached") {
            call.context.cached = call.context.cached.max(tokens);
        }
    }
    let (Some(input), output) = (call.input, call.output.unwrap_or(0)) else { return Ok(()) };
    if values::tokens(&details, &["total"])? == Some(input + output) && call.context.cached <= input {
        return Ok(());
    }
    call.input = Some(input.saturating_add(other_input));
    call.output = call.output.map(|output| output.saturating_add(other_output));
    call.assumed.extend((other_input > 0).then_some(Assumption::CachedAddedToInput));
    call.assumed.extend((other_output > 0).then_some(Assumption::ReasoningAddedToOutput));
    Ok(())
}
