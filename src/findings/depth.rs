//! Prompt and answer speed behind a context that is already in the cache, in the terms of llama-bench and llama-benchy.

use serde::Serialize;

use super::engine_level::EngineLevel;
use super::stats::{self, Basis};
use super::tokens::TokenStats;
use crate::model::{RequestRow, Run, Tokens};
use crate::time::Nanos;

#[derive(Clone, Debug, Serialize)]
pub struct Depth {
    pub engine: String,
    pub level: u32,
    pub users: Option<u32>,
    pub depth_tokens: Tokens,
    /// Beyond the depth.
    pub prompt_tokens: Tokens,
    pub output_tokens: Tokens,
    /// Whether every request found the depth cached. None where the engine does not say.
    pub depth_was_cached: Option<bool>,
    /// Over the tokens that were really computed.
    pub prompt_tokens_per_s: Option<MeanAndSd>,
    pub output_tokens_per_s: Option<MeanAndSd>,
    /// The most within any one second.
    pub peak_output_tokens_per_s: Option<MeanAndSd>,
    /// Until the first event of any kind.
    pub first_response_ms: Option<MeanAndSd>,
    pub prompt_processing_ms: Option<MeanAndSd>,
    /// Measured where the engine reports it; otherwise estimated as the TTFT less one round trip.
    pub prompt_processing_basis: Basis,
    pub ttft_ms: Option<MeanAndSd>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct MeanAndSd {
    pub mean: f64,
    pub sd: Option<f64>,
    pub n: u64,
}

pub fn find(run: &Run, token_stats: &TokenStats) -> Vec<Depth> {
    EngineLevel::all(run).iter().filter_map(|engine_level| depth(engine_level, token_stats)).collect()
}

fn depth(engine_level: &EngineLevel, token_stats: &TokenStats) -> Option<Depth> {
    let level = engine_level.run.manifest.level(engine_level.level)?;
    let (depth_tokens, first) = (level.primed_tokens?, engine_level.measured().next()?);
    let timed = engine_level.requests().filter(|(_, request)| request.counts_for_latency());
    let spread = |of: &dyn Fn(usize, &RequestRow) -> Option<f64>| {
        let values =
            timed.clone().filter_map(|(position, request)| of(position, request)).filter(|value| value.is_finite());
        stats::distribution(values).map(|all| MeanAndSd { mean: all.mean, sd: all.sd, n: all.n })
    };
    let computed =
        |request: &RequestRow| request.prompt_tokens().saturating_sub(request.cached_tokens.unwrap_or(depth_tokens));
    let block = engine_level.passes.first().and_then(|(_, pass)| pass.block_tokens).unwrap_or(1);
    let hits = timed.clone().map(|(_, request)| Some(request.cached_tokens?.saturating_add(block) > depth_tokens));
    let is_reported = timed.clone().all(|(_, request)| request.server_prefill_ns.is_some());
    Some(Depth {
        engine: engine_level.engine.to_string(),
        level: engine_level.level,
        users: level.users,
        depth_tokens,
        prompt_tokens: first.planned_input_tokens.unwrap_or(first.prompt_tokens()).saturating_sub(depth_tokens),
        output_tokens: first.planned_output_tokens,
        depth_was_cached: hits.collect::<Option<Vec<bool>>>().map(|hits| !hits.contains(&false)),
        prompt_tokens_per_s: spread(&|_, request| Some(f64::from(computed(request)) / processing(request)?.as_secs())),
        output_tokens_per_s: spread(&|_, request| Some(request.tpot()?.as_secs().recip())),
        peak_output_tokens_per_s: spread(&|position, _| token_stats.peak_rates.get(&position).copied().map(f64::from)),
        first_response_ms: spread(&|_, request| Some((request.first_event_ns? - request.start()).as_millis())),
        prompt_processing_ms: spread(&|_, request| processing(request).map(Nanos::as_millis)),
        prompt_processing_basis: if is_reported { Basis::Measured } else { Basis::Estimated },
        ttft_ms: spread(&|_, request| request.ttft().map(Nanos::as_millis)),
    })
}

fn processing(request: &RequestRow) -> Option<Nanos> {
    let by_client = || Some(request.first_token_ns? - request.sent_ns? - request.connect_ns.unwrap_or_default());
    request.server_prefill_ns.or_else(by_client).filter(|time| *time > Nanos::ZERO)
}
