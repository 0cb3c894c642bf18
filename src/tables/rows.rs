//! The tables' columns, which analysis/columns.md defines for their readers. Unknown is null, never 0.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::table::table;
use crate::engines::kind::Metric;
use crate::plan::Phase;
use crate::time::Nanos;
use crate::wire::{Outcome, OutputKind};
use crate::workload::{KvPool, Tokens};

/// Text that many rows share.
pub type Label = Rc<str>;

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

table! {
    "requests.parquet" => RequestRow {
        engine: Label,
        experiment: Label,
        level: u32,
        users: Option<u32>,
        rate: Option<f64>,
        repeat: u32,
        index: i64,
        request_id: Label,
        phase: Phase,
        user: Option<u32>,
        session: Option<u64>,
        turn: Option<u32>,
        due_ns: Nanos,
        connected_ns: Option<Nanos>,
        connect_ns: Option<Nanos>,
        sent_ns: Option<Nanos>,
        admitted_ns: Option<Nanos>,
        first_event_ns: Option<Nanos>,
        first_token_ns: Option<Nanos>,
        last_token_ns: Option<Nanos>,
        end_ns: Option<Nanos>,
        planned_input_tokens: Option<Tokens>,
        estimated_input_tokens: Option<Tokens>,
        planned_output_tokens: Tokens,
        planned_cancel_tokens: Option<Tokens>,
        input_tokens: Option<Tokens>,
        cached_tokens: Option<Tokens>,
        output_tokens: Option<Tokens>,
        output_tokens_source: Option<CountSource>,
        ideal_cached_tokens: Tokens,
        outcome: Outcome,
        error: Option<Label>,
        http_status: Option<u32>,
        finish_reason: Option<Label>,
        server_queue_ns: Option<Nanos>,
        server_prefill_ns: Option<Nanos>,
        server_decode_ns: Option<Nanos>,
        model_load: bool,
        prefix_ids: Vec<u64>,
        prefix_tokens: Vec<Tokens>,
        answer_id: Option<u64>,
        prompt: Option<Label>,
    }
}

table! {
    /// An event with output. A request's rows stand together, in order.
    "tokens.parquet" => TokenRow {
        engine: Label,
        request_id: Label,
        time_ns: Nanos,
        kind: OutputKind,
        tokens: Tokens,
        assumed: bool,
        merged: bool,
        text: Option<Label>,
    }
}

table! {
    "metrics.parquet" => MetricRow {
        engine: Label,
        time_ns: Nanos,
        name: Option<Metric>,
        source_name: Label,
        labels: Label,
        value: f64,
        increase: Option<f64>,
        rate: Option<f64>,
    }
}

table! {
    /// One engine's repeat of one level.
    "passes.parquet" => PassRow {
        engine: Label,
        level: u32,
        repeat: u32,
        start_ns: Nanos,
        window_start_ns: Nanos,
        window_end_ns: Nanos,
        end_ns: Nanos,
        complete: bool,
        context_tokens: Option<Tokens>,
        slots: Option<u32>,
        block_tokens: Option<Tokens>,
        kv_tokens: Option<u64>,
        kv_pool: Option<KvPool>,
        opening_ids: Vec<u64>,
        opening_tokens: Vec<Tokens>,
        lost_events: u64,
        peak_backlog: u64,
        clock_steps: u64,
        unstamped_reads: u64,
        longest_read_delay_ns: Nanos,
    }
}

table! {
    /// A completed request's prefix reuse. It is derived from the other tables.
    "reuse.parquet" => ReuseRow {
        engine: Label,
        request_id: Label,
        level: u32,
        prompt_tokens: Tokens,
        ideal_tokens: Tokens,
        attainable_tokens: Tokens,
        cached_tokens: Option<Tokens>,
        cached_tokens_source: Option<CachedSource>,
        missed_rounding: Tokens,
        missed_in_flight: Option<Tokens>,
        missed_evicted: Option<Tokens>,
        missed_other_slot: Option<Tokens>,
        missed_unexplained: Option<Tokens>,
        ttft_saved_ns: Option<Nanos>,
    }
}

impl RequestRow {
    /// Where its latencies count from: in an open loop the time that it was due, in a closed one its write.
    pub fn start(&self) -> Nanos {
        self.sent_ns.filter(|_| self.users.is_some()).unwrap_or(self.due_ns)
    }

    pub fn ttft(&self) -> Option<Nanos> {
        Some(self.first_token_ns? - self.start())
    }

    /// None for a single token, and for an answer that came in one piece.
    pub fn tpot(&self) -> Option<Nanos> {
        let (span, gaps) = (self.last_token_ns? - self.first_token_ns?, self.output_tokens?.checked_sub(1)?);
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

    /// As the server counted them, or else as planned.
    pub fn prompt_tokens(&self) -> Tokens {
        self.input_tokens.or(self.planned_input_tokens).or(self.estimated_input_tokens).unwrap_or(0)
    }

    pub fn is_measured(&self) -> bool {
        self.phase == Phase::Measured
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

    pub fn is_short(&self) -> bool {
        self.is_ok() && self.output_tokens.is_some_and(|tokens| tokens < self.planned_output_tokens)
    }
}

impl PassRow {
    pub fn window(&self) -> std::ops::RangeInclusive<Nanos> {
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
