//! Sorts a recording that is too large to hold, within a moving window.

use std::collections::VecDeque;

use super::{InvalidRow, ReadResult, ReadResults, Row};
use crate::time::Nanos;

/// The window ends at whichever comes first.
const WINDOW_ROWS: usize = 100_000;
const WINDOW_BYTES: usize = 32 << 20;

/// Whether the window is large enough to sort a file that starts with these rows: none of them may be out of order by
/// more than a quarter of it.
pub fn is_nearly_sorted(rows: &[Row]) -> bool {
    let bytes_per_row = rows.iter().map(Row::bytes).sum::<usize>() / rows.len().max(1);
    let max_distance = (WINDOW_ROWS.min(WINDOW_BYTES / bytes_per_row.max(1)) / 4).max(1);
    let mut latest = Nanos(i64::MIN);
    rows.iter().zip(rows.iter().skip(max_distance)).all(|(behind, row)| {
        latest = latest.max(behind.time);
        latest <= row.time
    })
}

pub struct WindowSorter {
    source: std::iter::Fuse<ReadResults>,
    window: VecDeque<(Row, usize)>,
    bytes: usize,
    released: Nanos,
}

impl WindowSorter {
    pub fn new(source: ReadResults) -> WindowSorter {
        WindowSorter { source: source.fuse(), window: VecDeque::new(), bytes: 0, released: Nanos(i64::MIN) }
    }
}

impl Iterator for WindowSorter {
    type Item = ReadResult;

    fn next(&mut self) -> Option<ReadResult> {
        while self.window.len() < WINDOW_ROWS && self.bytes < WINDOW_BYTES {
            match self.source.next() {
                Some(ReadResult::Row(row)) if row.time < self.released => {
                    let reason = "it is too far out of order for a file this large; sort the file by time".into();
                    return Some(ReadResult::Invalid(InvalidRow { line: row.line, reason }));
                }
                Some(ReadResult::Row(row)) => {
                    let in_order = self.window.back().is_none_or(|(last, _)| last.time <= row.time);
                    let position = if in_order {
                        self.window.len()
                    } else {
                        self.window.partition_point(|(other, _)| other.time <= row.time)
                    };
                    let bytes = row.bytes();
                    self.bytes += bytes;
                    self.window.insert(position, (row, bytes));
                }
                Some(other) => return Some(other),
                None => break,
            }
        }
        let (row, bytes) = self.window.pop_front()?;
        self.bytes -= bytes;
        self.released = row.time;
        Some(ReadResult::Row(row))
    }
}
