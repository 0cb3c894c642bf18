//! Sums up what the rows that were read say about the recording: what was assumed, and the recorded latencies.

use std::mem::discriminant;
use std::sync::{Arc, Mutex, PoisonError};

use serde::Serialize;

use super::assumptions::Assumption;
use super::row::{ReadResult, ReadResults, Row};
use crate::time::Nanos;

#[derive(Clone, Default)]
pub struct Tally {
    rows: u64,
    assumed: Vec<AssumedRows>,
    ttft: Sum,
    tpot: Sum,
    last_token: Sum,
}

#[derive(Clone)]
struct AssumedRows {
    first: Assumption,
    first_line: u64,
    rows: u64,
}

#[derive(Clone, Copy, Default)]
struct Sum {
    millis: f64,
    requests: u64,
}

/// What the engine that was recorded achieved.
#[derive(Clone, Copy, Serialize)]
pub struct RecordedLatency {
    pub ttft: Option<MeanLatency>,
    pub tpot: Option<MeanLatency>,
    pub last_token: Option<MeanLatency>,
}

#[derive(Clone, Copy, Serialize)]
pub struct MeanLatency {
    pub mean_ms: f64,
    pub requests: u64,
}

impl Sum {
    fn add(&mut self, time: Option<Nanos>) {
        if let Some(time) = time {
            self.millis += time.as_millis();
            self.requests += 1;
        }
    }

    fn mean(self) -> Option<MeanLatency> {
        (self.requests > 0)
            .then(|| MeanLatency { mean_ms: self.millis / self.requests as f64, requests: self.requests })
    }
}

impl Tally {
    fn add(&mut self, row: &Row) {
        self.rows += 1;
        let Some(detail) = &row.detail else { return };
        for assumption in &detail.assumed {
            match self.assumed.iter_mut().find(|known| discriminant(&known.first) == discriminant(assumption)) {
                Some(known) => known.rows += 1,
                None => self.assumed.push(AssumedRows { first: *assumption, first_line: row.line, rows: 1 }),
            }
        }
        if let Some(timing) = detail.timing.filter(|_| row.output > 0) {
            self.ttft.add(timing.first_token);
            self.tpot.add(timing.tpot(row.output));
            self.last_token.add(timing.last_token);
        }
    }

    pub fn assumptions(&self) -> Vec<String> {
        self.assumed.iter().map(|assumed| assumed.first.sentence(assumed.rows, assumed.first_line)).collect()
    }

    /// None if no row has the time of a token.
    pub fn latency(&self) -> Option<RecordedLatency> {
        let latency =
            RecordedLatency { ttft: self.ttft.mean(), tpot: self.tpot.mean(), last_token: self.last_token.mean() };
        latency.ttft.or(latency.last_token).map(|_| latency)
    }
}

/// The tally of the pass over a recording that read furthest.
#[derive(Clone, Default)]
pub struct SharedTally(Arc<Mutex<Tally>>);

impl SharedTally {
    pub fn get(&self) -> Tally {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn counting(&self, source: ReadResults) -> ReadResults {
        Box::new(CountingPass { source, tally: Tally::default(), furthest: self.clone() })
    }
}

struct CountingPass {
    source: ReadResults,
    tally: Tally,
    furthest: SharedTally,
}

impl Iterator for CountingPass {
    type Item = ReadResult;

    fn next(&mut self) -> Option<ReadResult> {
        let entry = self.source.next()?;
        if let ReadResult::Row(row) = &entry {
            self.tally.add(row);
        }
        Some(entry)
    }
}

impl Drop for CountingPass {
    fn drop(&mut self) {
        let mut furthest = self.furthest.0.lock().unwrap_or_else(PoisonError::into_inner);
        if self.tally.rows > furthest.rows {
            *furthest = std::mem::take(&mut self.tally);
        }
    }
}
