//! What the rules of diagnosis read. A run's levels and `abreast watch` each gather it.

use crate::time::Nanos;

/// What was seen of one engine over some time. A rule whose input is unknown finds nothing.
#[derive(Default)]
pub struct Observations {
    pub slots: Option<u32>,
    pub gauge_samples: Vec<GaugeSample>,
    /// KV use was added up from the requests, since the engine does not tell it.
    pub kv_is_estimated: bool,
    pub preemptions: f64,
    /// Requests that failed because the KV cache had no room.
    pub kv_failures: usize,
    pub reuse: Option<CacheTotals>,
    pub tail: Option<TtftTail>,
    /// One list for each pass, in order of time.
    pub decode_speeds: Vec<Vec<DecodeSpeed>>,
    /// The 99th percentile of the send lag, where it is long enough to matter.
    pub client_delay: Option<Nanos>,
    /// The engine stalled, so a queue does not show a lack of slots.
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
pub struct GaugeSample {
    pub running: Option<f64>,
    pub waiting: Option<f64>,
    pub kv_usage: Option<f64>,
    pub gpu_usage: Option<f64>,
    pub gpu_throttled: bool,
}

pub struct CacheTotals {
    pub requests: f64,
    pub prompt_tokens: f64,
    pub cached_tokens: f64,
    /// What a perfect cache would have reused, where the prompts are known.
    pub ideal_tokens: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct TtftTail {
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
#[derive(Clone, Copy, Debug)]
pub struct DecodeSpeed {
    pub tokens_per_s: f64,
    pub requests: f64,
    pub prompt_tokens: Option<f64>,
}
