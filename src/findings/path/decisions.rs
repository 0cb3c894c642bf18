//! What the engine was seen to decide about a request, for analyses that would otherwise have to infer it.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;

use super::index::IndexedRequest;
use crate::model::{Mark, Work};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Decisions {
    /// What the cache held when its first batch ran. A lookup that got it no room does not count.
    pub cached_tokens: Option<u32>,
    /// Prefill that was computed, including any that was computed again after a preemption.
    pub prefill_tokens: u64,
    pub slot: Option<i64>,
    pub preemptions: usize,
    pub deferrals: usize,
    /// Each attempt that found no room in the KV cache. An engine may try at every step while a request waits.
    pub kv_failures: usize,
    /// Whether the engine was seen to end it with an error.
    pub failed: bool,
    pub batches: usize,
    /// The requests in each of its batches, itself included, summed.
    pub batch_seats: usize,
    /// The most requests in any of its batches, itself included.
    pub largest_batch: usize,
    /// How many other requests shared a batch with it.
    pub companions: usize,
}

/// What probes saw the engine decide about each request, by the request's position in the run.
pub type Observed = HashMap<usize, Decisions>;

pub(super) fn of(request: &IndexedRequest) -> Option<Decisions> {
    request.visits().find(|visit| visit.span.stage == Work::Queue)?;
    let batches = || request.marked(Mark::Batch);
    Some(Decisions {
        cached_tokens: batches().next().and_then(|visit| visit.position()),
        prefill_tokens: batches().map(|visit| u64::from(visit.prefill_tokens())).sum(),
        slot: request.marked(Mark::Slot).next().and_then(|visit| visit.span.value),
        preemptions: request.marked(Mark::Preempted).count(),
        deferrals: request.marked(Mark::Deferred).count(),
        kv_failures: request.marked(Mark::KvFailure).count(),
        failed: request.marked(Mark::Failed).next().is_some(),
        batches: batches().count(),
        batch_seats: batches().map(|visit| visit.span.request_ids.len()).sum(),
        largest_batch: batches().map(|visit| visit.span.request_ids.len()).max().unwrap_or(0),
        companions: companions(request),
    })
}

fn companions(request: &IndexedRequest) -> usize {
    let mut batches: Vec<&[String]> = request.marked(Mark::Batch).map(|visit| &visit.span.request_ids[..]).collect();
    batches.dedup();
    let ids: BTreeSet<&str> =
        batches.into_iter().flatten().map(String::as_str).filter(|id| *id != request.id).collect();
    ids.len()
}
