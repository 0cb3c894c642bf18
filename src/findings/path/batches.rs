//! The batches that an engine's model ran.

use std::collections::BTreeMap;

use super::index::{Index, interval_of};
use super::intervals::Interval;
use crate::model::{Mark, Span};

pub struct Batch<'a> {
    /// The call that lists its requests and their tokens.
    pub span: &'a Span,
    /// From the start of the model's first call for it to the end of its last.
    pub ran: Interval,
}

impl<'a> Index<'a> {
    /// By start. Where no call of the model was seen, a batch has the time of the call that lists it.
    pub fn batches(&self) -> Vec<Batch<'a>> {
        let mut runs: BTreeMap<usize, Interval> = BTreeMap::new();
        for (span, links) in self.spans.iter().zip(&self.links) {
            if let Some(batch) = links.batch {
                let ran = runs.entry(batch).or_insert(interval_of(span));
                *ran = Interval { start: ran.start.min(span.start_ns), end: ran.end.max(span.end_ns) };
            }
        }
        let mut batches = Vec::new();
        for (at, span) in self.spans.iter().enumerate() {
            if span.mark == Some(Mark::Batch) && !span.tokens.is_empty() {
                batches.push(Batch { span, ran: runs.get(&at).copied().unwrap_or(interval_of(span)) });
            }
        }
        batches.sort_by_key(|batch| batch.ran);
        batches
    }
}
