//! Symptoms, their evidence, and what to try. A run's levels and the live card each gather [`Signs`], and one set of
//! rules reads them.

mod batching;
mod level;
mod rules;

use serde::Serialize;

pub use level::find;

use crate::model::Manifest;
use crate::time::Nanos;

/// Its name is also the key of its advice in an engine file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    SlotsBusy,
    KvFull,
    NoReuse,
    LongPrompts,
    IdleGpu,
    Slowing,
    ClientLimit,
}

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    pub code: Symptom,
    pub engine: String,
    /// Where it was seen in a run. The evidence is from the last of them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub levels: Vec<u32>,
    pub symptom: String,
    pub evidence: String,
    pub advice: Option<String>,
}

/// What was seen of one engine over a stretch of time. Whatever is unknown is left empty, and its rules stay silent.
#[derive(Default)]
pub struct Signs {
    pub slots: Option<u32>,
    pub moments: Vec<Moment>,
    /// KV use was added up from the requests, since the engine does not tell it.
    pub kv_is_estimated: bool,
    pub preemptions: f64,
    /// Requests that failed for want of KV cache.
    pub kv_failures: usize,
    pub reuse: Option<Reuse>,
    pub tail: Option<Tail>,
    /// Each is an unbroken stretch, in order of time.
    pub paces: Vec<Vec<Pace>>,
    /// The 99th percentile of the send lag, where it is long enough to matter.
    pub client_delay: Option<Nanos>,
    /// The engine fell silent, so a queue says nothing of its slots.
    pub has_stalled: bool,
    pub more_slots: MoreSlots,
}

/// What is known of the effect that more slots would have.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MoreSlots {
    #[default]
    Unknown,
    /// The level meets its SLO as it is.
    NotNeeded,
    /// TPOT misses the SLO already, and a larger batch makes it longer.
    WouldMissTpot,
    /// Prefill takes this share of the time in which the engine works. It gains little from a larger batch.
    PrefillBound(f64),
    /// The total decode speed at a smaller batch and at the largest.
    Measured(BatchSpeed, BatchSpeed),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchSpeed {
    pub requests: f64,
    pub tokens_per_s: f64,
}

/// The gauges at one reading.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    pub running: Option<f64>,
    pub waiting: Option<f64>,
    pub kv_usage: Option<f64>,
    pub gpu_usage: Option<f64>,
    pub gpu_throttled: bool,
}

pub struct Reuse {
    pub requests: f64,
    pub prompt_tokens: f64,
    pub cached_tokens: f64,
    /// What a perfect cache would have reused, where the prompts are known.
    pub ideal_tokens: Option<f64>,
}

pub struct Tail {
    pub requests: f64,
    pub ttft_p50: Nanos,
    pub ttft_p99: Nanos,
    pub prompt_p50: f64,
    pub prompt_p80: f64,
    pub prompt_p99: f64,
    /// Of the slow requests, the share that had a long prompt or waited behind one, where single requests are known.
    pub explained: Option<f64>,
}

/// How fast one request was written, and under what load.
#[derive(Clone, Copy)]
pub struct Pace {
    pub tokens_per_s: f64,
    pub requests: f64,
    pub prompt_tokens: Option<f64>,
}

impl Diagnosis {
    /// The symptom and its evidence, after whom and which levels they are about.
    pub fn sentence(&self, manifest: &Manifest) -> String {
        format!("{}{}: {}", self.engine, super::warnings::at_levels(&self.levels, manifest), self.account())
    }

    pub fn account(&self) -> String {
        format!("{} ({})", self.symptom, self.evidence)
    }
}
