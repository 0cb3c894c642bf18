//! Who reuses a prompt better: the ideal, what an engine's granularity allows, what it did, and why not more.

mod causes;
mod prefill;
mod slots;

use serde::Serialize;

use self::causes::{Lookup, Replay};
use self::prefill::PrefillCost;
use super::flow::counts_for_latency;
use super::footprint::reuse_of;
use super::gauges;
use super::path::Facts;
use super::results::EngineLevel;
use super::stats::{Basis, median};
use crate::model::{CachedSource, Metric, PassRow, RequestRow, Reuse, ReuseRow, Run, Tokens};
use crate::time::Nanos;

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
    pub missed_tokens: Missed,
    pub granularity: Granularity,
    pub ttft_p50_ms: Option<f64>,
    /// For the mean request. Estimated from what a computed prompt token costs this engine.
    pub ttft_saved_ms: Option<f64>,
}

/// They add up to the ideal less the planned hits.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Missed {
    /// Outside a whole block, or the prompt's last token, which is always computed.
    pub rounding: u64,
    /// Still being computed for another request.
    pub in_flight: u64,
    pub evicted: u64,
    pub other_slot: u64,
    pub unexplained: u64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Granularity {
    pub block_tokens: Tokens,
    /// Derived where it was read off the counts of cached tokens, and estimated where nothing shows it.
    pub basis: Basis,
}

impl Missed {
    pub fn named(&self) -> [(&'static str, u64); 5] {
        [
            ("block rounding", self.rounding),
            ("still being computed", self.in_flight),
            ("evicted", self.evicted),
            ("held in another slot", self.other_slot),
            ("unexplained", self.unexplained),
        ]
    }
}

/// A row for every completed request, and a result for each level of the experiments that plan any reuse.
pub fn find(run: &Run, engine_levels: &[EngineLevel], observed: &[Option<Facts>]) -> (Vec<ReuseRow>, Vec<ReuseResult>) {
    let (mut rows, mut results) = (Vec::new(), Vec::new());
    let experiment =
        |engine_level: &EngineLevel| run.manifest.level(engine_level.level).map(|level| level.experiment.as_str());
    let planned: Vec<_> =
        engine_levels.iter().filter(|engine_level| plans_reuse(engine_level)).map(experiment).collect();
    for engine in &run.manifest.engines {
        let granularity = granularity(run, &engine.name);
        let cost = PrefillCost::fit(run, engine);
        for engine_level in engine_levels.iter().filter(|engine_level| **engine_level.engine == engine.name) {
            let first = rows.len();
            engine_level
                .passes
                .iter()
                .for_each(|(_, pass)| rows.extend(rows_of(run, pass, observed, granularity, cost)));
            if planned.contains(&experiment(engine_level)) {
                results.extend(result(engine_level, &rows[first..], granularity));
            }
        }
    }
    results.sort_by_key(|result| result.level);
    (rows, results)
}

/// More than a hundredth of the prompts, and more than the opening of a chat template.
fn plans_reuse(engine_level: &EngineLevel) -> bool {
    let opening = engine_level.passes.iter().flat_map(|(_, pass)| &pass.opening_tokens).max().copied().unwrap_or(0);
    let beyond = |request: &RequestRow| u64::from(request.ideal_cached_tokens.saturating_sub(opening));
    let prompts: u64 = engine_level.measured().map(|request| u64::from(request.prompt_tokens())).sum();
    let is_other_test = engine_level
        .run
        .manifest
        .level(engine_level.level)
        .is_none_or(|level| level.unsalted || level.primed_tokens.is_some());
    !is_other_test && engine_level.measured().map(beyond).sum::<u64>() * 100 > prompts
}

fn granularity(run: &Run, engine: &str) -> Granularity {
    let stated = run.passes.iter().filter(|pass| *pass.engine == *engine).find_map(|pass| pass.block_tokens);
    if let Some(block_tokens) = stated.or((reuse_of(run, engine) == Some(Reuse::Slots)).then_some(1)) {
        return Granularity { block_tokens: block_tokens.max(1), basis: Basis::Measured };
    }
    let hits = run.requests.iter().filter(|request| *request.engine == *engine && request.cached_tokens > Some(0));
    let divisor = hits.clone().filter_map(|request| request.cached_tokens).fold(0, greatest_common_divisor);
    // Blocks are powers of two, and larger than anything that they were seen to leave over.
    let block_tokens = 1 << divisor.trailing_zeros().min(9);
    let left_over =
        |request: &RequestRow| request.ideal_cached_tokens.saturating_sub(request.cached_tokens.unwrap_or(0));
    match hits.map(left_over).filter(|left| *left <= block_tokens).max() {
        Some(left) => Granularity { block_tokens: left.next_power_of_two().max(1), basis: Basis::Derived },
        None => Granularity { block_tokens: 1, basis: Basis::Estimated },
    }
}

fn greatest_common_divisor(a: Tokens, b: Tokens) -> Tokens {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

fn rows_of(
    run: &Run,
    pass: &PassRow,
    observed: &[Option<Facts>],
    granularity: Granularity,
    cost: Option<PrefillCost>,
) -> Vec<ReuseRow> {
    let (first, requests) = run.requests_of(pass);
    let observed = &observed[first..][..requests.len()];
    let replay = |cached: &dyn Fn(&Lookup) -> Option<Tokens>| {
        Replay::new(run, pass, observed, granularity.block_tokens).play(cached)
    };
    let (lookups, source) = match counted_hits(run, pass) {
        _ if requests.iter().any(|request| request.cached_tokens.is_some()) => {
            (replay(&|lookup| lookup.cached), CachedSource::Server)
        }
        _ if observed.iter().any(Option::is_some) => (replay(&|lookup| lookup.cached), CachedSource::Probes),
        Some(counted) => {
            let attainable: f64 = replay(&|_| None).iter().map(|(lookup, _)| f64::from(lookup.attainable)).sum();
            let share = (counted / attainable.max(1.0)).clamp(0.0, 1.0);
            (replay(&|lookup| Some((f64::from(lookup.attainable) * share).round() as Tokens)), CachedSource::Counters)
        }
        None => (replay(&|lookup| cost?.cached_by_timing(lookup.request, lookup.attainable)), CachedSource::Timing),
    };
    let row = |(Lookup { request, ideal, attainable, cached, .. }, missed): (Lookup, Missed)| ReuseRow {
        engine: request.engine.clone(),
        request_id: request.request_id.clone(),
        level: request.level,
        prompt_tokens: request.prompt_tokens(),
        ideal_tokens: ideal,
        attainable_tokens: attainable,
        cached_tokens: cached,
        cached_tokens_source: cached.map(|_| source),
        missed_rounding: missed.rounding as Tokens,
        missed_in_flight: cached.map(|_| missed.in_flight as Tokens),
        missed_evicted: cached.map(|_| missed.evicted as Tokens),
        missed_other_slot: cached.map(|_| missed.other_slot as Tokens),
        missed_unexplained: cached.map(|_| missed.unexplained as Tokens),
        ttft_saved_ns: cost.zip(cached).and_then(|(cost, cached)| cost.saved(cached)),
    };
    lookups.into_iter().filter(|(lookup, _)| lookup.request.is_measured() && lookup.request.is_ok()).map(row).collect()
}

/// The cached tokens of a whole pass by the engine's counters, which other clients' requests would move too.
fn counted_hits(run: &Run, pass: &PassRow) -> Option<f64> {
    gauges::increase(run, pass, Metric::CachedTokens).or_else(|| {
        let served = run.requests_of(pass).1.iter().filter(|request| request.first_token_ns.is_some());
        let prompts: f64 = served.map(|request| f64::from(request.prompt_tokens())).sum();
        Some(prompts - gauges::increase(run, pass, Metric::ComputedPromptTokens)?)
    })
}

fn result(engine_level: &EngineLevel, rows: &[ReuseRow], granularity: Granularity) -> Option<ReuseResult> {
    let sum = |of: fn(&ReuseRow) -> Option<Tokens>| rows.iter().filter_map(of).map(u64::from).sum::<u64>();
    let source = rows.iter().find_map(|row| row.cached_tokens_source);
    let saved: Vec<f64> = rows.iter().filter_map(|row| row.ttft_saved_ns).map(Nanos::as_millis).collect();
    let timed = engine_level.measured().filter(|request| counts_for_latency(request));
    (!rows.is_empty()).then(|| ReuseResult {
        engine: engine_level.engine.to_string(),
        level: engine_level.level,
        requests: rows.len(),
        prompt_tokens: sum(|row| Some(row.prompt_tokens)),
        ideal_tokens: sum(|row| Some(row.ideal_tokens)),
        attainable_tokens: sum(|row| Some(row.attainable_tokens)),
        cached_tokens: source.map(|_| sum(|row| row.cached_tokens)),
        cached_tokens_source: source,
        unplanned_tokens: sum(|row| Some(row.cached_tokens?.saturating_sub(row.ideal_tokens))),
        missed_tokens: Missed {
            rounding: sum(|row| Some(row.missed_rounding)),
            in_flight: sum(|row| row.missed_in_flight),
            evicted: sum(|row| row.missed_evicted),
            other_slot: sum(|row| row.missed_other_slot),
            unexplained: sum(|row| row.missed_unexplained),
        },
        granularity,
        ttft_p50_ms: median(timed.filter_map(RequestRow::ttft).map(Nanos::as_millis)),
        ttft_saved_ms: (!saved.is_empty()).then(|| saved.iter().sum::<f64>() / saved.len() as f64),
    })
}
