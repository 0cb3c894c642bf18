//! The events that a replay writes to the journal. All times count from the run's epoch.
//!
//! The journal stores the fields of these types by name, so renaming one changes its format.

use serde::{Deserialize, Serialize};

use crate::model::{Capacity, ContentId, Metric, Outcome, Phase, Piece, Tokens};
use crate::protocol::{Output, Reported};
use crate::time::Nanos;

/// `key` ties a request's events together.
#[derive(Clone, Debug, PartialEq)]
pub enum JournalEvent {
    /// Sent at the start, and again at the end.
    Pass(Box<PassRecord>),
    Released(Box<Released>),
    Sent {
        key: u64,
        connecting: Nanos,
        connected: Nanos,
        sent: Nanos,
    },
    Output {
        key: u64,
        output: Output,
    },
    Ended(Box<Ended>),
    Scrape(Box<Scrape>),
}

/// One engine's repeat of one level.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PassRecord {
    pub engine: u32,
    pub level: u32,
    pub repeat: u32,
    pub capacity: Capacity,
    /// What every prompt starts with.
    pub openings: Vec<Piece>,
    pub start: Nanos,
    pub window_start: Nanos,
    /// At the start, None for a window that ends with its last request.
    pub window_end: Option<Nanos>,
    pub end: Option<Nanos>,
    /// It ran to its planned end.
    pub is_whole: bool,
    pub health: Health,
}

/// How well abreast itself kept up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    /// Token events that the journal had no room for.
    pub lost_events: u64,
    /// The most events that waited for the journal at once.
    pub peak_backlog: u64,
    /// Jumps of the wall clock, from which the kernel's timestamps are converted.
    pub clock_steps: u64,
    /// Reads without a kernel timestamp, which were timed when they were read.
    pub unstamped_reads: u64,
    /// The longest that received bytes waited to be read.
    pub longest_read_delay: Nanos,
}

impl Health {
    pub fn combined_with(self, other: Health) -> Health {
        Health {
            lost_events: self.lost_events + other.lost_events,
            peak_backlog: self.peak_backlog.max(other.peak_backlog),
            clock_steps: self.clock_steps.max(other.clock_steps),
            unstamped_reads: self.unstamped_reads + other.unstamped_reads,
            longest_read_delay: self.longest_read_delay.max(other.longest_read_delay),
        }
    }
}

pub fn request_id(engine: u32, level: u32, repeat: u32, index: i64) -> String {
    let number = if index < 0 { format!("w{}", -1 - index) } else { index.to_string() };
    format!("e{engine}.l{level}.r{repeat}.{number}")
}

/// A request that has become due.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Released {
    pub key: u64,
    pub engine: u32,
    pub level: u32,
    pub repeat: u32,
    pub index: i64,
    pub id: String,
    pub phase: Phase,
    pub user: Option<u32>,
    pub turn: Option<(u64, u32)>,
    pub due: Nanos,
    /// None where the prompt holds text that only the engine can count.
    pub input_tokens: Option<Tokens>,
    pub estimated_input_tokens: Tokens,
    pub output_tokens: Tokens,
    pub cancel_after: Option<Tokens>,
    pub pieces: Vec<Piece>,
    pub answer: Option<ContentId>,
    pub prompt: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ended {
    pub key: u64,
    pub end: Nanos,
    pub outcome: Outcome,
    pub error: Option<String>,
    pub http_status: Option<u16>,
    pub reported: Reported,
}

/// One reading of an engine's series.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scrape {
    pub engine: u32,
    pub time: Nanos,
    /// Series that no earlier scrape had, each with its number.
    pub new_series: Vec<(u64, MetricSeries)>,
    pub values: Vec<(u64, f64)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct MetricSeries {
    pub name: Option<Metric>,
    pub source_name: String,
    /// As a JSON object.
    pub labels: String,
    pub is_counter: bool,
}
