//! The batches that an engine's model ran.

use std::collections::HashMap;

use super::index::{Index, Thread, interval_of, thread_of};
use super::intervals::Interval;
use crate::model::{Mark, Span};

pub struct Batch<'a> {
    /// The call that lists its requests and their tokens, and its position in the spans.
    pub at: usize,
    pub span: &'a Span,
    /// From the start of the model's first call for it to the end of its last. A batch that was started while the
    /// device still ran the one before begins when that one ended.
    pub ran: Interval,
}

impl<'a> Index<'a> {
    /// By start. Where no call of the model was seen, a batch has the time of the call that lists it.
    pub fn batches(&self) -> Vec<Batch<'a>> {
        let runs = self.runs();
        let mut batches = Vec::new();
        for (at, span) in self.spans.iter().enumerate() {
            if span.mark == Some(Mark::Batch) && !span.tokens.is_empty() {
                batches.push(Batch { at, span, ran: runs.get(&at).copied().unwrap_or(interval_of(span)) });
            }
        }
        batches.sort_by_key(|batch| batch.ran);
        batches
    }

    /// When each batch ran, by the position of the span that lists it.
    fn runs(&self) -> HashMap<usize, Interval> {
        // With the thread of the batch's last call, which is the one that gets its result.
        let mut runs: HashMap<usize, (Interval, Thread)> = HashMap::new();
        for (span, links) in self.spans.iter().zip(&self.links) {
            let Some(batch) = links.batch else { continue };
            let (ran, thread) = runs.entry(batch).or_insert((interval_of(span), thread_of(span)));
            ran.start = ran.start.min(span.start_ns);
            if span.end_ns > ran.end {
                ran.end = span.end_ns;
                *thread = thread_of(span);
            }
        }
        let mut by_end = Vec::from_iter(runs);
        by_end.sort_by_key(|(batch, (ran, _))| (ran.end, *batch));
        let mut last_results = HashMap::new();
        let mut runs = HashMap::new();
        for (batch, (ran, thread)) in by_end {
            let device_free = last_results.insert(thread, ran.end).unwrap_or(ran.start);
            runs.insert(batch, Interval { start: ran.start.max(device_free), end: ran.end });
        }
        runs
    }
}
