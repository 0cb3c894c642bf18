//! The rows of a run's tables, which analysis/columns.md defines for their readers. Unknown is null, never 0.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{KvPool, Metric, SharedList, Tokens};
use crate::time::Nanos;

/// The finish reason of an answer that its engine ended because it repeated itself.
pub const REPETITION: &str = "repetition";

/// Text that many rows share. It takes one word in each.
pub type Label = arcstr::ArcStr;

/// Short enough to be held in its row, without an allocation.
pub type RequestId = smol_str::SmolStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Warmup,
    #[default]
    Measured,
    Cooldown,
    /// Part of a repeat that was interrupted, and that a resumed study ran again.
    Abandoned,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Ok,
    Truncated,
    EngineError,
    HttpError,
    ProtocolError,
    ConnectError,
    Timeout,
    Cancelled,
    #[default]
    NotSent,
}

impl Outcome {
    /// As the `outcome` column has it.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    /// Whether it is charged to the engine. What we cancelled, or could not send, is not.
    pub fn is_failure(self) -> bool {
        !matches!(self, Outcome::Ok | Outcome::Cancelled | Outcome::NotSent)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputKind {
    #[default]
    Content,
    Reasoning,
    ToolCall,
    /// Tokens without text: part of a character, or a special token.
    Empty,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CountSource {
    Server,
    Events,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CachedSource {
    Server,
    Probes,
    /// Estimated by sharing out what the engine's counters rose by.
    Counters,
    /// Estimated from the time to the first token.
    Timing,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestRow {
    pub engine: Label,
    pub experiment: Label,
    pub level: u32,
    pub users: Option<u32>,
    pub rate: Option<f64>,
    pub repeat: u32,
    pub index: i64,
    pub request_id: RequestId,
    pub phase: Phase,
    pub user: Option<u32>,
    pub session: Option<u64>,
    pub turn: Option<u32>,
    pub due_ns: Nanos,
    pub connected_ns: Option<Nanos>,
    pub connect_ns: Option<Nanos>,
    pub sent_ns: Option<Nanos>,
    pub admitted_ns: Option<Nanos>,
    pub first_event_ns: Option<Nanos>,
    pub first_token_ns: Option<Nanos>,
    pub last_token_ns: Option<Nanos>,
    pub end_ns: Option<Nanos>,
    pub planned_input_tokens: Option<Tokens>,
    pub estimated_input_tokens: Option<Tokens>,
    pub planned_output_tokens: Tokens,
    pub planned_cancel_tokens: Option<Tokens>,
    pub input_tokens: Option<Tokens>,
    pub cached_tokens: Option<Tokens>,
    pub output_tokens: Option<Tokens>,
    pub output_tokens_source: Option<CountSource>,
    /// The part of `output_tokens` that was not streamed.
    pub hidden_reasoning_tokens: Option<Tokens>,
    /// What speculative decoding guessed, where the response says so.
    pub draft_tokens: Option<Tokens>,
    pub accepted_draft_tokens: Option<Tokens>,
    pub ideal_cached_tokens: Tokens,
    pub outcome: Outcome,
    pub error: Option<Label>,
    pub http_status: Option<u32>,
    pub finish_reason: Option<Label>,
    pub server_queue_ns: Option<Nanos>,
    pub server_prefill_ns: Option<Nanos>,
    pub server_decode_ns: Option<Nanos>,
    pub model_load: bool,
    pub prefix_ids: SharedList<u64>,
    pub prefix_tokens: SharedList<Tokens>,
    pub answer_id: Option<u64>,
    pub prompt: Option<Label>,
}

/// An event with output, in one request's stream.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TokenEvent {
    pub time_ns: Nanos,
    pub kind: OutputKind,
    pub tokens: Tokens,
    pub assumed: bool,
    pub merged: bool,
    pub text: Option<Label>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MetricRow {
    pub engine: Label,
    pub time_ns: Nanos,
    pub name: Option<Metric>,
    pub source_name: Label,
    pub labels: Label,
    pub value: f64,
    pub increase: Option<f64>,
    pub rate: Option<f64>,
}

/// One engine's repeat of one level.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PassRow {
    pub engine: Label,
    pub level: u32,
    pub repeat: u32,
    pub start_ns: Nanos,
    pub window_start_ns: Nanos,
    pub window_end_ns: Nanos,
    pub end_ns: Nanos,
    pub complete: bool,
    pub context_tokens: Option<Tokens>,
    pub slots: Option<u32>,
    pub block_tokens: Option<Tokens>,
    pub kv_tokens: Option<u64>,
    pub kv_pool: Option<KvPool>,
    pub opening_ids: Vec<u64>,
    pub opening_tokens: Vec<Tokens>,
    pub lost_events: u64,
    pub peak_backlog: u64,
    pub clock_steps: u64,
    pub unstamped_reads: u64,
    pub longest_read_delay_ns: Nanos,
}

/// A completed request's prefix reuse. It is derived from the other tables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReuseRow {
    pub engine: Label,
    pub request_id: RequestId,
    pub level: u32,
    pub prompt_tokens: Tokens,
    pub ideal_tokens: Tokens,
    pub attainable_tokens: Tokens,
    pub cached_tokens: Option<Tokens>,
    pub cached_tokens_source: Option<CachedSource>,
    pub missed_rounding: Tokens,
    pub missed_in_flight: Option<Tokens>,
    pub missed_evicted: Option<Tokens>,
    pub missed_other_slot: Option<Tokens>,
    pub missed_unexplained: Option<Tokens>,
    pub ttft_saved_ns: Option<Nanos>,
    pub missed_no_checkpoint: Option<Tokens>,
}

impl RequestRow {
    /// Where its latencies count from: in an open loop the time that it was due, in a closed one its write.
    pub fn start(&self) -> Nanos {
        self.sent_ns.filter(|_| self.users.is_some()).unwrap_or(self.due_ns)
    }

    /// Every time that it has, apart from `due_ns`.
    pub fn times_after_due(&mut self) -> impl Iterator<Item = &mut Nanos> {
        let RequestRow {
            connected_ns,
            sent_ns,
            admitted_ns,
            first_event_ns,
            first_token_ns,
            last_token_ns,
            end_ns,
            ..
        } = self;
        [connected_ns, sent_ns, admitted_ns, first_event_ns, first_token_ns, last_token_ns, end_ns]
            .into_iter()
            .flatten()
    }

    pub fn ttft(&self) -> Option<Nanos> {
        Some(self.first_token_ns? - self.start())
    }

    /// The output tokens from its first event to its last.
    pub fn streamed_tokens(&self) -> Option<Tokens> {
        Some(self.output_tokens?.saturating_sub(self.hidden_reasoning_tokens.unwrap_or(0)))
    }

    pub fn has_hidden_reasoning(&self) -> bool {
        self.hidden_reasoning_tokens > Some(0)
    }

    /// None for a single token, and for an answer that came in one piece.
    pub fn tpot(&self) -> Option<Nanos> {
        let (span, gaps) = (self.last_token_ns? - self.first_token_ns?, self.streamed_tokens()?.checked_sub(1)?);
        (span > Nanos::ZERO && gaps > 0).then(|| span.times(1.0 / f64::from(gaps)))
    }

    pub fn end_to_end(&self) -> Option<Nanos> {
        Some(self.end_ns? - self.start())
    }

    /// When it left the engine's queue, as far as the engine tells; otherwise its first token.
    pub fn began_computing(&self) -> Nanos {
        let by_prefill = self.first_token_ns.zip(self.server_prefill_ns).map(|(first, prefill)| first - prefill);
        self.admitted_ns
            .or(by_prefill)
            .or(self.first_token_ns)
            .unwrap_or(self.last_seen())
            .max(self.sent_ns.unwrap_or(self.due_ns))
    }

    /// Its end, or for a request that a crash left open, the last that was seen of it.
    pub fn last_seen(&self) -> Nanos {
        self.end_ns.or(self.last_token_ns).or(self.sent_ns).unwrap_or(self.due_ns)
    }

    /// Whether it was due or open at any of these times.
    pub fn overlaps(&self, times: &RangeInclusive<Nanos>) -> bool {
        self.due_ns <= *times.end() && self.last_seen().max(self.due_ns) >= *times.start()
    }

    /// As the server counted them, or else as planned.
    pub fn prompt_tokens(&self) -> Tokens {
        self.input_tokens.or(self.planned_input_tokens).or(self.estimated_input_tokens).unwrap_or(0)
    }

    /// The prompt tokens that were not cached, and at least one. Where the engine does not say, reuse is taken as ideal.
    pub fn computed_tokens(&self) -> f64 {
        let cached = self.cached_tokens.unwrap_or(self.ideal_cached_tokens);
        self.prompt_tokens().saturating_sub(cached).max(1).into()
    }

    pub fn is_measured(&self) -> bool {
        self.phase == Phase::Measured
    }

    /// Whether its times enter the latency figures.
    pub fn counts_for_latency(&self) -> bool {
        self.is_measured() && self.is_ok() && !self.model_load
    }

    pub fn is_ok(&self) -> bool {
        self.outcome == Outcome::Ok
    }

    /// The plan had its user hang up, and it got that far.
    pub fn was_cancelled_as_planned(&self) -> bool {
        let got_that_far = |planned: Tokens| self.output_tokens.is_some_and(|tokens| tokens >= planned);
        self.outcome == Outcome::Cancelled && self.planned_cancel_tokens.is_some_and(got_that_far)
    }

    /// It was still open when its pass ended.
    pub fn was_cut_off(&self) -> bool {
        self.outcome == Outcome::Cancelled && !self.was_cancelled_as_planned()
    }

    /// A host or a gateway refused it with HTTP 429, which says nothing of the engine's speed.
    pub fn is_rate_limited(&self) -> bool {
        self.http_status == Some(429)
    }

    pub fn is_short(&self) -> bool {
        self.is_ok() && self.output_tokens.is_some_and(|tokens| tokens < self.planned_output_tokens)
    }
}

impl PassRow {
    pub fn holds(&self, request: &RequestRow) -> bool {
        (self.level, self.repeat, &self.engine) == (request.level, request.repeat, &request.engine)
    }

    /// Whether what probes recorded at these times may be of this pass. A connection may have been opened well ahead.
    pub fn may_have_probed(&self, times: &RangeInclusive<Nanos>) -> bool {
        const MAX_OVERHANG: Nanos = Nanos::secs(60);
        self.start_ns - MAX_OVERHANG <= *times.end() && self.end_ns + MAX_OVERHANG >= *times.start()
    }

    pub fn window(&self) -> RangeInclusive<Nanos> {
        self.window_start_ns..=self.window_end_ns
    }

    /// Whether a request's fate counts for the window: it started there, or it began in the warm-up, was still open
    /// when the window began, and never completed.
    pub fn is_answerable_for(&self, request: &RequestRow) -> bool {
        let was_lost = request.outcome.is_failure() || request.was_cut_off();
        request.is_measured()
            || (request.phase == Phase::Warmup && was_lost && request.last_seen() > self.window_start_ns)
    }

    pub fn window_seconds(&self) -> f64 {
        (self.window_end_ns - self.window_start_ns).as_secs()
    }
}
