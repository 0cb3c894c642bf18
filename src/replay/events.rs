//! What a replay reports. All times count from the run's epoch.

use serde::{Deserialize, Serialize};

use super::dispatch::Played;
use crate::model::{Capacity, ContentId, Metric, Outcome, Phase, Piece, Tokens};
use crate::plan::Pass;
use crate::time::Nanos;
use crate::wire::{Output, Reported};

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
    /// At the start, None where the last request decides it.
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
    /// Jumps of the wall clock, from which the kernel's stamps are converted.
    pub clock_steps: u64,
    /// Reads without a kernel stamp, which were timed when they were read.
    pub unstamped_reads: u64,
    /// The longest that received bytes waited to be read.
    pub longest_read_delay: Nanos,
}

impl Health {
    pub fn join(self, other: Health) -> Health {
        Health {
            lost_events: self.lost_events + other.lost_events,
            peak_backlog: self.peak_backlog.max(other.peak_backlog),
            clock_steps: self.clock_steps.max(other.clock_steps),
            unstamped_reads: self.unstamped_reads + other.unstamped_reads,
            longest_read_delay: self.longest_read_delay.max(other.longest_read_delay),
        }
    }
}

impl PassRecord {
    pub(super) fn started(&self, pass: &Pass, start: Nanos) -> PassRecord {
        let window_start = start + pass.level.workload.window.warmup.0;
        let window_end = pass.level.duration().map(|duration| window_start + duration);
        PassRecord { level: pass.ordinal, repeat: pass.repeat, start, window_start, window_end, ..self.clone() }
    }

    pub(super) fn ended(self, pass: &Pass, parts: &[Played]) -> PassRecord {
        let end = parts.iter().map(|part| part.end).max().unwrap_or(self.start);
        let is_whole = parts.iter().all(|part| part.is_whole);
        let last_request =
            parts.iter().map(|part| part.last_measured_end).max().filter(|_| is_whole && pass.level.can_run_out());
        let window_end =
            [self.window_end, last_request, Some(end)].into_iter().flatten().min().max(Some(self.window_start));
        let health = parts.iter().fold(Health::default(), |health, part| health.join(part.health));
        PassRecord { window_end, end: Some(end), is_whole, health, ..self }
    }
}

/// A request whose time has come.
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
    pub new_series: Vec<(u64, Series)>,
    pub values: Vec<(u64, f64)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Series {
    pub name: Option<Metric>,
    pub source_name: String,
    /// As a JSON object.
    pub labels: String,
    pub is_counter: bool,
}
