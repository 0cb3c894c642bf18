//! Sorts a recording that is too large to hold, within a moving window.

use std::collections::VecDeque;

use super::{Entries, Entry, Flaw, Row};
use crate::time::Nanos;

/// About 100,000 rows of times and lengths.
const WINDOW_BYTES: usize = 3 << 20;

pub struct InOrder {
    source: std::iter::Fuse<Entries>,
    window: VecDeque<(Row, usize)>,
    bytes: usize,
    released: Nanos,
}

impl InOrder {
    pub fn new(source: Entries) -> InOrder {
        InOrder { source: source.fuse(), window: VecDeque::new(), bytes: 0, released: Nanos(i64::MIN) }
    }
}

impl Iterator for InOrder {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        while self.bytes < WINDOW_BYTES {
            match self.source.next() {
                Some(Entry::Row(row)) if row.time < self.released => {
                    let reason = "it is too far out of order for a file this large; sort the file by time".into();
                    return Some(Entry::Flaw(Flaw { line: row.line, reason }));
                }
                Some(Entry::Row(row)) => {
                    let in_order = self.window.back().is_none_or(|(last, _)| last.time <= row.time);
                    let place = if in_order {
                        self.window.len()
                    } else {
                        self.window.partition_point(|(other, _)| other.time <= row.time)
                    };
                    let bytes = row.bytes();
                    self.bytes += bytes;
                    self.window.insert(place, (row, bytes));
                }
                Some(other) => return Some(other),
                None => break,
            }
        }
        let (row, bytes) = self.window.pop_front()?;
        self.bytes -= bytes;
        self.released = row.time;
        Some(Entry::Row(row))
    }
}
