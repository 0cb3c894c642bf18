//! What the rules of diagnosis find.

use serde::Serialize;

use super::observations::{BatchSpeed, DecodeSpeed, TtftTail};
use crate::time::Nanos;

/// A symptom of one engine in a run.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub engine: String,
    /// The symptom's figures are from the last of them.
    pub levels: Vec<u32>,
    pub symptom: Symptom,
}

/// A diagnosis's `code` in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SymptomKind {
    SlotsBusy,
    KvFull,
    NoReuse,
    LongPrompts,
    IdleGpu,
    Slowing,
    ClientLimit,
}

#[derive(Clone, Debug)]
pub enum Symptom {
    SlotsBusy {
        slots: f64,
        slots_are_stated: bool,
        most_waiting: f64,
        readings: Readings,
        more_slots: SlotsEffect,
    },
    KvFull {
        pressure: Option<KvPressure>,
        preemptions: u64,
        failures: usize,
    },
    /// Shares are of the prompt tokens.
    NoReuse {
        mean_prompt_tokens: f64,
        cached_share: f64,
        ideal_share: Option<f64>,
    },
    LongPrompts(TtftTail),
    IdleGpu {
        tokens_per_s: f64,
        usage: f64,
    },
    /// The typical request of the first third, and of the last.
    Slowing {
        first: DecodeSpeed,
        last: DecodeSpeed,
        cause: Option<SlowdownCause>,
    },
    ClientLimit {
        send_lag_p99: Nanos,
    },
}

/// In how many of the gauges' readings something held.
#[derive(Clone, Copy, Debug)]
pub struct Readings {
    pub count: usize,
    pub of: usize,
}

/// What more slots would do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlotsEffect {
    Unknown,
    WouldMissTpot,
    /// Prefill takes this share of the time in a slot.
    PrefillBound(f64),
    /// The total decode speed at a smaller batch and at the largest.
    Gain(BatchSpeed, BatchSpeed),
    LittleGain(BatchSpeed, BatchSpeed),
    /// Little gain, but only up to a batch so small that the engine may have faster kernels for a larger one.
    LittleGainSoFar(BatchSpeed, BatchSpeed),
}

#[derive(Clone, Copy, Debug)]
pub enum KvPressure {
    HighUsage {
        peak: f64,
        is_estimated: bool,
        readings: Readings,
    },
    /// Requests waited beside a free slot, because another would not have fitted.
    HeldBack {
        peak: f64,
        readings: Readings,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlowdownCause {
    GpuThrottled,
    KvFull,
    /// The median prompt's tokens, first and last.
    LongerPrompts(f64, f64),
}

impl Symptom {
    pub fn kind(&self) -> SymptomKind {
        match self {
            Symptom::SlotsBusy { .. } => SymptomKind::SlotsBusy,
            Symptom::KvFull { .. } => SymptomKind::KvFull,
            Symptom::NoReuse { .. } => SymptomKind::NoReuse,
            Symptom::LongPrompts(_) => SymptomKind::LongPrompts,
            Symptom::IdleGpu { .. } => SymptomKind::IdleGpu,
            Symptom::Slowing { .. } => SymptomKind::Slowing,
            Symptom::ClientLimit { .. } => SymptomKind::ClientLimit,
        }
    }
}
