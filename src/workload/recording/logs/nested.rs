//! A framework, its client library and the engine may each write a span for one call. Only the innermost is counted.
//!
//! A parent that ended before its child began is a call of its own, which the child followed. Where other spans lie
//! between the two, such as a tool's, they are one call only if their prompts have one length.

use std::collections::VecDeque;

use super::reader::RecordRows;
use crate::model::mix;
use crate::time::Nanos;
use crate::workload::recording::assumptions::Assumption;
use crate::workload::recording::recent::RecentMap;
use crate::workload::recording::row::{ReadResult, Row};

/// Spans are written as they end, so a child comes first. A file in order of start has it a little after its parent.
const LOOKAHEAD_ROWS: usize = 256;
const LOOKAHEAD_BYTES: usize = 16 << 20;

const MAX_SPANS_BETWEEN: usize = 16;

pub struct InnermostCalls {
    source: RecordRows,
    window: VecDeque<(ReadResult, usize)>,
    bytes: usize,
    /// Each call's id with its start. Pages of an export overlap, and an exporter that retries writes a span again.
    seen: RecentMap<()>,
    /// The calls that were left out for that since a row last said so.
    repeats: usize,
    /// The end of each call's span, under its keys.
    ends: RecentMap<Nanos>,
    /// For each span, the start of its first child that is a call.
    first_children: RecentMap<Nanos>,
}

impl InnermostCalls {
    pub fn new(source: RecordRows) -> InnermostCalls {
        InnermostCalls {
            source,
            window: VecDeque::new(),
            bytes: 0,
            seen: RecentMap::default(),
            repeats: 0,
            ends: RecentMap::default(),
            first_children: RecentMap::default(),
        }
    }

    fn fill(&mut self) {
        while self.window.len() < LOOKAHEAD_ROWS && self.bytes < LOOKAHEAD_BYTES {
            let Some(entry) = self.source.next() else { return };
            let mut bytes = 0;
            if let ReadResult::Row(row) = &entry {
                bytes = row.bytes();
                if let Some([span, _]) = own_keys(row) {
                    let key = mix(span, row.time.0 as u64);
                    if self.seen.get(key).is_some() {
                        self.repeats += 1;
                        continue;
                    }
                    self.seen.insert(key, ());
                }
                for key in own_keys(row).into_iter().flatten() {
                    self.ends.insert(key, end_of(row));
                }
                self.add_child(row);
            }
            self.bytes += bytes;
            self.window.push_back((entry, bytes));
        }
    }

    /// Gives the key of the span that may be around this call's.
    fn add_child(&mut self, row: &Row) -> Option<u64> {
        let parent = row.detail.as_ref()?.call.as_ref()?.parent_span?;
        let ancestors = std::iter::successors(Some(parent), |span| self.source.plain_parents.get(*span).copied());
        let outer = ancestors.take(MAX_SPANS_BETWEEN).last()?;
        let key = if outer == parent { parent } else { mix(outer, row.input.into()) };
        let start = self.first_children.get(key).map_or(row.time, |first| row.time.min(*first));
        self.first_children.insert(key, start);
        Some(key)
    }
}

/// What a child calls this call's span, and what a call further down does.
fn own_keys(row: &Row) -> Option<[u64; 2]> {
    let span = row.detail.as_ref()?.call.as_ref()?.span?;
    Some([span, mix(span, row.input.into())])
}

fn end_of(row: &Row) -> Nanos {
    row.detail
        .as_ref()
        .and_then(|detail| detail.timing?.last_token)
        .map_or(Nanos::NEVER, |duration| row.time + duration)
}

impl Iterator for InnermostCalls {
    type Item = ReadResult;

    fn next(&mut self) -> Option<ReadResult> {
        loop {
            self.fill();
            let (mut entry, bytes) = self.window.pop_front()?;
            self.bytes -= bytes;
            if let ReadResult::Row(row) = &mut entry {
                let mut children = own_keys(row).into_iter().flatten().filter_map(|key| self.first_children.get(key));
                if children.any(|child| *child < end_of(row)) {
                    continue;
                }
                // The spans around it may have been read only since.
                let outer = self.add_child(row);
                let is_nested = outer.and_then(|outer| self.ends.get(outer)).is_some_and(|end| row.time < *end);
                if let Some(detail) = &mut row.detail {
                    detail.assumed.extend(is_nested.then_some(Assumption::InnermostSpan));
                    detail.assumed.extend(vec![Assumption::RepeatedCall; std::mem::take(&mut self.repeats)]);
                }
            }
            return Some(entry);
        }
    }
}
