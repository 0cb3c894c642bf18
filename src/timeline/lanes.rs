//! Packs stretches of time into as few rows as possible.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::findings::path::Interval;
use crate::model::RequestRow;
use crate::time::Nanos;

#[derive(Default)]
pub struct LaneAllocator {
    busy: BinaryHeap<Reverse<(Nanos, usize)>>,
    free: BinaryHeap<Reverse<usize>>,
    count: usize,
}

impl LaneAllocator {
    /// The lowest lane that is free at `time`, from 0. Call it in order of start.
    pub fn take(&mut self, time: Interval) -> usize {
        while let Some(Reverse((_, lane))) = self.busy.peek().copied().filter(|Reverse((end, _))| *end < time.start) {
            self.busy.pop();
            self.free.push(Reverse(lane));
        }
        let lane = self.free.pop().map_or(self.count, |Reverse(lane)| lane);
        self.count = self.count.max(lane + 1);
        self.busy.push(Reverse((time.end, lane)));
        lane
    }

    pub fn count(&self) -> usize {
        self.count
    }
}

/// The time that a request takes in its lane.
pub fn time_of(request: &RequestRow) -> Interval {
    Interval { start: request.start(), end: request.last_seen().max(request.start() + Nanos(1)) }
}
