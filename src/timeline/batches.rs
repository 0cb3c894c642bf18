//! The track of the batches that an engine's model ran, each named by its size.

use std::io;

use serde_json::json;

use super::operators::{self, ShownOperators};
use super::trace::{Trace, Track};
use crate::findings::path::{Batch, Interval};
use crate::text::{count, counted};
use crate::time::Nanos;

/// `batches` are in order of start.
pub fn write(batches: &[Batch], shown: &ShownOperators, track: Track, trace: &mut Trace) -> io::Result<()> {
    let mut previous_end = Nanos(i64::MIN);
    for batch in batches {
        let sum = |tokens: &[u32]| tokens.iter().copied().map(u64::from).sum::<u64>();
        let (tokens, prefill_tokens) = (sum(&batch.span.tokens), sum(&batch.span.prefill_tokens));
        let requests = batch.span.request_ids.len();
        // Perfetto colours a slice by its name without the digits, so batches with prefill stand out.
        let prefill = if prefill_tokens > 0 { format!(", {} prefill", count(prefill_tokens)) } else { String::new() };
        let sampled = if batch.span.sampling_start_ns.is_some() { ", sampled" } else { "" };
        let name = format!("{}, {}{prefill}{sampled}", counted(requests, "request"), counted(tokens, "token"));
        let mut args = json!({"requests": requests, "tokens": tokens, "prefill_tokens": prefill_tokens});
        if let Some(step) = batch.span.step {
            args["step"] = step.into();
        }
        // With pipeline parallelism, a batch starts before the last has ended.
        let start = batch.ran.start.max(previous_end);
        previous_end = batch.ran.end.max(start);
        let time = Interval { start, end: previous_end };
        trace.slice(track, &name, "batch", time, Some(&args))?;
        if let Some(own_operators) = batch.span.step.and_then(|step| shown.get(&step)) {
            operators::write(own_operators, time, track, trace)?;
        }
    }
    Ok(())
}
