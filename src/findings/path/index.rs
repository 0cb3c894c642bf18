//! One pass over an engine's spans, after which a question costs only as much as its request has spans.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::batch_matcher::BatchMatcher;
use super::intervals::Interval;
use crate::findings::steps::Steps;
use crate::model::{Mark, Span, Work};
use crate::time::Nanos;

pub(super) type Thread = (u32, u32);

/// The spans of one engine. A span is known by its position in the slice.
pub struct Index<'a> {
    pub(super) spans: &'a [Span],
    pub(super) links: Vec<SpanLinks>,
    /// When each thread was at work for any request.
    pub(super) busy: HashMap<Thread, Vec<Interval>>,
    /// The model's runs that held some prefill, by start.
    pub(super) prefills: Vec<usize>,
    /// Empty until [`Index::with_steps`].
    pub steps: Steps,
    /// Each step's position in `steps`, by the position of the span that lists its batch.
    pub(super) step_positions: HashMap<usize, usize>,
    /// Each request's spans by start, with its position in their `request_ids`.
    requests: HashMap<&'a str, Vec<(usize, usize)>>,
}

/// How one span relates to the others.
#[derive(Clone, Default)]
pub(super) struct SpanLinks {
    pub parent: Option<usize>,
    /// When it ran and no span inside it did.
    pub own_time: Vec<Interval>,
    /// For a run of the model, the span that lists its batch.
    pub batch: Option<usize>,
}

/// One request's part of the index.
pub(super) struct IndexedRequest<'a> {
    pub index: &'a Index<'a>,
    pub id: &'a str,
    visits: &'a [(usize, usize)],
}

/// A span as one of its requests sees it.
#[derive(Clone, Copy)]
pub(super) struct Visit<'a> {
    pub at: usize,
    pub span: &'a Span,
    /// The request's position in the span's `request_ids`.
    id_index: usize,
}

pub(super) fn thread_of(span: &Span) -> Thread {
    (span.pid, span.tid)
}

pub(super) fn interval_of(span: &Span) -> Interval {
    Interval { start: span.start_ns, end: span.end_ns }
}

impl<'a> Index<'a> {
    /// `spans` may be in any order.
    pub fn new(spans: &'a [Span]) -> Index<'a> {
        let mut order: Vec<usize> = (0..spans.len()).collect();
        order.sort_by_key(|at| (spans[*at].start_ns, Reverse(spans[*at].end_ns)));
        let links = vec![SpanLinks::default(); spans.len()];
        let mut index = Index {
            spans,
            links,
            busy: HashMap::new(),
            prefills: Vec::new(),
            steps: Steps::default(),
            step_positions: HashMap::new(),
            requests: HashMap::new(),
        };
        let mut threads: HashMap<Thread, Vec<usize>> = HashMap::new();
        for &at in &order {
            threads.entry(thread_of(&spans[at])).or_default().push(at);
            for (id_index, id) in spans[at].request_ids.iter().enumerate() {
                let visits = index.requests.entry(id).or_default();
                // A request for several answers is in a batch once for each.
                if visits.last().is_none_or(|(last, _)| *last != at) {
                    visits.push((at, id_index));
                }
            }
        }
        for (thread, order) in threads {
            let busy = index.nest(&order);
            index.busy.insert(thread, busy);
        }
        index.match_batches(&order);
        index
    }

    /// Finds the parents and own times of one thread's spans, and returns when it was at work.
    fn nest(&mut self, order: &[usize]) -> Vec<Interval> {
        let (spans, mut busy) = (self.spans, Vec::<Interval>::new());
        let mut reached = Nanos(i64::MIN);
        let mut run = |links: &mut [SpanLinks], at: usize, until: Nanos| {
            let Some(time) = interval_of(&spans[at]).overlap(Interval { start: reached, end: until }) else { return };
            reached = time.end;
            links[at].own_time.push(time);
            match busy.last_mut() {
                _ if spans[at].stage == Work::Wait => {}
                Some(last) if last.end == time.start => last.end = time.end,
                _ => busy.push(time),
            }
        };
        let mut open: Vec<usize> = Vec::new();
        for &at in order {
            while let Some(done) = open.pop_if(|outer| spans[*outer].end_ns < spans[at].end_ns) {
                run(&mut self.links, done, spans[at].start_ns);
            }
            if let Some(&parent) = open.last() {
                run(&mut self.links, parent, spans[at].start_ns);
                self.links[at].parent = Some(parent);
            }
            open.push(at);
        }
        open.into_iter().rev().for_each(|done| run(&mut self.links, done, Nanos::NEVER));
        busy
    }

    /// Links each call of the model to its batch.
    fn match_batches(&mut self, order: &[usize]) {
        let spans = self.spans;
        let mut matcher = BatchMatcher::new(spans);
        for &at in order {
            let span = &spans[at];
            if !span.tokens.is_empty() {
                matcher.add_batch(at);
            }
            if span.stage != Work::Forward {
                continue;
            }
            if let Some(batch) = self.links[at].parent.and_then(|parent| self.links[parent].batch) {
                self.links[at].batch = Some(batch);
                continue;
            }
            let Some(matched) = matcher.batch_of(span) else { continue };
            let batch = if span.tokens.is_empty() { matched } else { at };
            self.links[at].batch = Some(batch);
            if spans[batch].mark == Some(Mark::Batch) && spans[batch].prefill_tokens.iter().any(|tokens| *tokens > 0) {
                self.prefills.push(at);
            }
        }
    }

    /// Whether a span waits from start to end, and so has what it waits for only as it returns.
    pub(super) fn only_blocks(&self, at: usize) -> bool {
        self.spans[at].stage == Work::Wait && self.links[at].own_time == [interval_of(&self.spans[at])]
    }

    pub(super) fn request(&self, id: &str) -> Option<IndexedRequest<'_>> {
        self.requests.get_key_value(id).map(|(id, visits)| IndexedRequest { index: self, id, visits })
    }
}

impl<'a> IndexedRequest<'a> {
    /// By start.
    pub fn visits(&self) -> impl DoubleEndedIterator<Item = Visit<'a>> + use<'a> {
        let spans = self.index.spans;
        self.visits.iter().map(move |&(at, id_index)| Visit { at, span: &spans[at], id_index })
    }

    pub fn marked(&self, mark: Mark) -> impl DoubleEndedIterator<Item = Visit<'a>> + use<'a> {
        self.visits().filter(move |visit| visit.span.mark == Some(mark))
    }
}

impl Visit<'_> {
    pub fn prefill_tokens(&self) -> u32 {
        self.span.prefill_tokens.get(self.id_index).copied().unwrap_or(0)
    }

    pub fn position(&self) -> Option<u32> {
        self.span.positions.get(self.id_index).copied()
    }
}
