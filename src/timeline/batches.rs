//! The track of the batches that an engine's model ran, each named by its size.

use std::io;

use serde_json::json;

use super::trace::{Trace, Track};
use crate::findings::path::{Batch, Interval};
use crate::text::{count, counted};
use crate::time::Nanos;

/// `batches` are in order of start.
pub fn write<'a>(batches: impl Iterator<Item = Batch<'a>>, track: Track, trace: &mut Trace) -> io::Result<()> {
    let mut previous_end = Nanos(i64::MIN);
    for batch in batches {
        let sum = |tokens: &[u32]| tokens.iter().copied().map(u64::from).sum::<u64>();
        let (tokens, prefill_tokens) = (sum(&batch.span.tokens), sum(&batch.span.prefill_tokens));
        let requests = batch.span.request_ids.len();
        // Perfetto colours a slice by its name without the digits, so batches with prefill stand out.
        let prefill = if prefill_tokens > 0 { format!(", {} prefill", count(prefill_tokens)) } else { String::new() };
        let name = format!("{}, {}{prefill}", counted(requests, "request"), counted(tokens, "token"));
        let args = json!({"requests": requests, "tokens": tokens, "prefill_tokens": prefill_tokens});
        // With pipeline parallelism, a batch starts before the last has ended.
        let start = batch.ran.start.max(previous_end);
        previous_end = batch.ran.end.max(start);
        trace.slice(track, &name, "batch", Interval { start, end: previous_end }, Some(&args))?;
    }
    Ok(())
}
