//! Prefix reuse, summed over an engine's level and over all its levels.

use serde::Serialize;

use super::causes::MissedTokens;
use crate::findings::engine_level::EngineLevel;
use crate::findings::stats::{Basis, median};
use crate::model::{CachedSource, RequestRow, ReuseRow, Run, Tokens};
use crate::time::Nanos;

/// Shares of the ideal that differ by no more than this count as equal.
pub const MAX_EQUAL_SHARE_GAP: f64 = 0.05;

/// One engine at one level, in tokens summed over its completed requests.
#[derive(Clone, Debug, Serialize)]
pub struct ReuseResult {
    pub engine: String,
    pub level: u32,
    pub requests: usize,
    pub prompt_tokens: u64,
    pub ideal_tokens: u64,
    pub attainable_tokens: u64,
    /// None where it could not even be estimated.
    pub cached_tokens: Option<u64>,
    pub cached_tokens_source: Option<CachedSource>,
    /// Reused beyond the ideal: left in the cache by something outside the level.
    pub unplanned_tokens: u64,
    pub missed_tokens: MissedTokens,
    pub granularity: Granularity,
    pub ttft_p50_ms: Option<f64>,
    /// For the mean request. Estimated from what a computed prompt token costs this engine.
    pub ttft_saved_ms: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Granularity {
    pub block_tokens: Tokens,
    /// Derived where it was read off the counts of cached tokens, and estimated where nothing shows it.
    pub basis: Basis,
}

impl ReuseResult {
    /// The cached tokens that the plan had put there.
    pub fn planned_hits(&self) -> u64 {
        self.cached_tokens.unwrap_or(0).saturating_sub(self.unplanned_tokens)
    }
}

/// A level's result while its rows are being added.
pub(super) struct LevelSums {
    result: ReuseResult,
    saved_ms: f64,
    rows_with_saving: usize,
}

impl LevelSums {
    pub fn new(engine_level: &EngineLevel, granularity: Granularity) -> LevelSums {
        let result = ReuseResult {
            engine: engine_level.engine.to_string(),
            level: engine_level.level,
            requests: 0,
            prompt_tokens: 0,
            ideal_tokens: 0,
            attainable_tokens: 0,
            cached_tokens: None,
            cached_tokens_source: None,
            unplanned_tokens: 0,
            missed_tokens: MissedTokens::default(),
            granularity,
            ttft_p50_ms: None,
            ttft_saved_ms: None,
        };
        LevelSums { result, saved_ms: 0.0, rows_with_saving: 0 }
    }

    pub fn add(&mut self, row: &ReuseRow) {
        let result = &mut self.result;
        result.requests += 1;
        result.prompt_tokens += u64::from(row.prompt_tokens);
        result.ideal_tokens += u64::from(row.ideal_tokens);
        result.attainable_tokens += u64::from(row.attainable_tokens);
        result.cached_tokens_source = result.cached_tokens_source.or(row.cached_tokens_source);
        if let Some(cached) = row.cached_tokens {
            *result.cached_tokens.get_or_insert(0) += u64::from(cached);
            result.unplanned_tokens += u64::from(cached.saturating_sub(row.ideal_tokens));
        }
        let missed = &mut result.missed_tokens;
        missed.rounding += u64::from(row.missed_rounding);
        missed.in_flight += row.missed_in_flight.map_or(0, u64::from);
        missed.evicted += row.missed_evicted.map_or(0, u64::from);
        missed.other_slot += row.missed_other_slot.map_or(0, u64::from);
        missed.unexplained += row.missed_unexplained.map_or(0, u64::from);
        missed.no_checkpoint += row.missed_no_checkpoint.map_or(0, u64::from);
        if let Some(saved) = row.ttft_saved_ns {
            self.saved_ms += saved.as_millis();
            self.rows_with_saving += 1;
        }
    }

    /// None if no request completed.
    pub fn finish(self, engine_level: &EngineLevel) -> Option<ReuseResult> {
        let timed = engine_level.measured().filter(|request| request.counts_for_latency());
        let result = ReuseResult {
            ttft_p50_ms: median(timed.filter_map(RequestRow::ttft).map(Nanos::as_millis)),
            ttft_saved_ms: (self.rows_with_saving > 0).then(|| self.saved_ms / self.rows_with_saving as f64),
            ..self.result
        };
        (result.requests > 0).then_some(result)
    }
}

/// The levels of one engine that have a figure for cached tokens.
pub struct ReuseTotal<'a> {
    pub engine: &'a str,
    pub results: Vec<&'a ReuseResult>,
}

impl<'a> ReuseTotal<'a> {
    /// Of each engine that could have reused anything, the best first.
    pub fn all(run: &'a Run, results: &'a [ReuseResult]) -> Vec<ReuseTotal<'a>> {
        let mut totals = Vec::new();
        for engine in &run.manifest.engines {
            let known = results.iter().filter(|result| result.engine == engine.name && result.cached_tokens.is_some());
            totals.push(ReuseTotal { engine: &engine.name, results: known.collect() });
        }
        totals.retain(|total| total.results.iter().any(|result| result.ideal_tokens > 0));
        totals.sort_by(|a, b| b.reused_share().total_cmp(&a.reused_share()));
        totals
    }

    pub fn share_of_ideal(&self, tokens: impl Fn(&ReuseResult) -> u64) -> f64 {
        let part: u64 = self.results.iter().map(|result| tokens(result)).sum();
        let ideal: u64 = self.results.iter().map(|result| result.ideal_tokens).sum();
        part as f64 / ideal as f64
    }

    pub fn reused_share(&self) -> f64 {
        self.share_of_ideal(ReuseResult::planned_hits)
    }
}
