//! The columns in which each kind of row is stored.

use std::rc::Rc;

use super::table::columns;
use crate::model::{Label, MetricRow, OutputKind, PassRow, RequestRow, ReuseRow, TokenEvent, Tokens};
use crate::time::Nanos;

columns!("requests.parquet" => RequestRow {
    engine, experiment, level, users, rate, repeat, index, request_id, phase, user, session, turn, due_ns,
    connected_ns, connect_ns, sent_ns, admitted_ns, first_event_ns, first_token_ns, last_token_ns, end_ns,
    planned_input_tokens, estimated_input_tokens, planned_output_tokens, planned_cancel_tokens, input_tokens,
    cached_tokens, output_tokens, output_tokens_source, ideal_cached_tokens, outcome, error, http_status,
    finish_reason, server_queue_ns, server_prefill_ns, server_decode_ns, model_load, prefix_ids, prefix_tokens,
    answer_id, prompt,
});

columns!("metrics.parquet" => MetricRow {
    engine, time_ns, name, source_name, labels, value, increase, rate,
});

columns!("passes.parquet" => PassRow {
    engine, level, repeat, start_ns, window_start_ns, window_end_ns, end_ns, complete, context_tokens, slots,
    block_tokens, kv_tokens, kv_pool, opening_ids, opening_tokens, lost_events, peak_backlog, clock_steps,
    unstamped_reads, longest_read_delay_ns,
});

columns!("reuse.parquet" => ReuseRow {
    engine, request_id, level, prompt_tokens, ideal_tokens, attainable_tokens, cached_tokens, cached_tokens_source,
    missed_rounding, missed_in_flight, missed_evicted, missed_other_slot, missed_unexplained, ttft_saved_ns,
    missed_no_checkpoint,
});

columns!("tokens.parquet" => TokenRow { engine, request_id, time_ns, kind, tokens, assumed, merged, text, });

/// A token event as it is stored. A request's rows stand together, in order. There are many millions of them and they
/// never leave the thread that reads them, so their labels spare the cost of atomic counts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TokenRow {
    pub engine: Rc<str>,
    pub request_id: Rc<str>,
    pub time_ns: Nanos,
    pub kind: OutputKind,
    pub tokens: Tokens,
    pub assumed: bool,
    pub merged: bool,
    pub text: Option<Label>,
}

impl TokenRow {
    pub fn event(&self) -> TokenEvent {
        let TokenRow { time_ns, kind, tokens, assumed, merged, .. } = *self;
        TokenEvent { time_ns, kind, tokens, assumed, merged, text: self.text.clone() }
    }
}
