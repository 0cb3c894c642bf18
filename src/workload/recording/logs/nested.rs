//! A framework, its client library and the engine may each write a span for one call. Only the innermost is counted.
//!
//! A parent that ended before its child began is a call of its own, which the child followed.

use std::collections::VecDeque;

use crate::time::Nanos;
use crate::workload::recording::assumptions::Assumption;
use crate::workload::recording::recent::RecentMap;
use crate::workload::recording::row::{ReadResult, ReadResults, Row};

/// Spans are written as they end, so a child comes first. A file in order of start has it a little after its parent.
const LOOKAHEAD_ROWS: usize = 256;
const LOOKAHEAD_BYTES: usize = 16 << 20;

pub struct InnermostCalls {
    source: std::iter::Fuse<ReadResults>,
    window: VecDeque<(ReadResult, usize)>,
    bytes: usize,
    /// The end of each call's span.
    ends: RecentMap<Nanos>,
    /// For each span, the start of its first child that is a call.
    first_children: RecentMap<Nanos>,
}

impl InnermostCalls {
    pub fn new(source: ReadResults) -> InnermostCalls {
        InnermostCalls {
            source: source.fuse(),
            window: VecDeque::new(),
            bytes: 0,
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
                let call = row.detail.as_ref().and_then(|detail| detail.call.as_ref());
                if let Some(span) = call.and_then(|call| call.span) {
                    self.ends.insert(span, end_of(row));
                }
                if let Some(parent) = call.and_then(|call| call.parent_span) {
                    let start = self.first_children.get(parent).map_or(row.time, |first| row.time.min(*first));
                    self.first_children.insert(parent, start);
                }
            }
            self.bytes += bytes;
            self.window.push_back((entry, bytes));
        }
    }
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
            if let ReadResult::Row(row) = &mut entry
                && let end = end_of(row)
                && let Some(detail) = &mut row.detail
                && let Some(call) = &detail.call
            {
                if call.span.and_then(|span| self.first_children.get(span)).is_some_and(|child| *child < end) {
                    continue;
                }
                let is_nested =
                    call.parent_span.and_then(|parent| self.ends.get(parent)).is_some_and(|end| row.time < *end);
                detail.assumed.extend(is_nested.then_some(Assumption::InnermostSpan));
            }
            return Some(entry);
        }
    }
}
