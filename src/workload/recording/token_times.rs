//! The columns that hold the times of a request's first and last token.

use super::cells::{CellValue, CommaMeaning};
use super::dates::TimestampParser;
use crate::model::TimeUnit;
use crate::time::Nanos;

/// Words in a column's name which say that it counts from the request's arrival.
const DURATION_WORDS: [&str; 6] = ["ttft", "latency", "duration", "elapsed", "e2e", "timeto"];

/// How to read one such column.
#[derive(Clone, Copy)]
pub struct TokenTimeColumn {
    /// None for dates.
    pub unit: Option<TimeUnit>,
    /// It counts from the request's arrival, and not on the clock of the arrivals.
    pub is_duration: bool,
}

impl TokenTimeColumn {
    /// `plain_name` is in lower case, without punctuation. `sample` has rows' arrivals, each with its value as a time.
    pub fn is_duration(plain_name: &str, sample: &[(Nanos, Nanos)]) -> bool {
        let before_arrival = sample.iter().filter(|(arrival, time)| time < arrival).count();
        DURATION_WORDS.iter().any(|word| plain_name.contains(word)) || before_arrival * 4 > sample.len()
    }

    pub fn time(self, cell: CellValue, comma: CommaMeaning, dates: &mut TimestampParser) -> Option<Nanos> {
        match (self.unit, cell) {
            (Some(unit), _) => unit.read(cell, comma),
            (None, CellValue::Text(text)) => dates.read(text),
            (None, _) => None,
        }
    }

    pub fn since(self, arrival: Nanos, time: Nanos) -> Nanos {
        if self.is_duration { time } else { time - arrival }
    }
}
