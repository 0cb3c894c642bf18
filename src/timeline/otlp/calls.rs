//! The calls that probes saw for one request, as spans below the request's own.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde_json::json;

use super::batches::{OtlpSpan, SpanKind};
use crate::findings::path::Index;
use crate::model::{Mark, Span, TraceIds};
use crate::time::Nanos;

/// A span has one parent, so a call that served a batch is in the trace of each of its requests.
pub fn spans<'a>(index: &'a Index, request_id: &'a str, ids: TraceIds) -> impl Iterator<Item = OtlpSpan> + 'a {
    let mut calls: Vec<&Span> = index.spans_of(request_id).collect();
    calls.sort_by_key(|call| (call.start_ns, Reverse(call.end_ns)));
    // For each thread, the number and end of the calls that are running, outermost first.
    let mut stacks: HashMap<(u32, u32), Vec<(u64, Nanos)>> = HashMap::new();
    calls.into_iter().zip(1..).map(move |(call, number)| {
        let stack = stacks.entry((call.pid, call.tid)).or_default();
        stack.retain(|(_, end)| *end >= call.end_ns);
        let parent = stack.last().map_or(0, |(parent, _)| *parent);
        stack.push((number, call.end_ns));
        OtlpSpan {
            ids,
            number,
            parent: Some(parent),
            name: call.name.to_string(),
            kind: SpanKind::Internal,
            start: call.start_ns,
            end: call.end_ns,
            attributes: attributes(call, request_id),
            has_failed: call.mark == Some(Mark::Failed),
        }
    })
}

fn attributes(call: &Span, request_id: &str) -> serde_json::Value {
    let is_batch = !call.tokens.is_empty();
    let position = call.request_ids.iter().position(|id| id == request_id);
    let own = |of_each: &[u32]| position.and_then(|position| of_each.get(position).copied());
    json!({
        "code.function.name": &*call.name,
        "code.file.path": call.file.as_deref(),
        "code.line.number": call.line,
        "process.pid": call.pid,
        "thread.id": call.tid,
        "thread.name": call.thread.as_deref(),
        "abreast.stage": call.stage,
        "abreast.mark": call.mark,
        "abreast.batch.requests": is_batch.then_some(call.request_ids.len()),
        "abreast.batch.tokens": is_batch.then(|| call.tokens.iter().copied().map(u64::from).sum::<u64>()),
        "abreast.tokens": own(&call.tokens),
        "abreast.prefill_tokens": own(&call.prefill_tokens),
    })
}
