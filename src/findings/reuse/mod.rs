//! Who reuses a prompt better: the ideal, what an engine's granularity allows, what it did, and why not more.

mod breaks;
mod causes;
mod lookup;
mod prefill;
mod result;
mod slots;

pub use self::breaks::{ClientBreaks, MendGain, find as client_breaks};
pub use self::causes::MissedTokens;
use self::causes::{CacheModel, Lookup};
use self::prefill::PrefillCost;
use self::result::{Granularity, LevelSums};
pub use self::result::{MAX_EQUAL_SHARE_GAP, ReuseResult, ReuseTotal};
use super::engine_level::EngineLevel;
use super::gauges;
use super::occupancy::reuse_of;
use super::path::Observed;
use super::stats::Basis;
use crate::model::{CachedSource, LevelRole, Metric, PassRow, RequestRow, Reuse, ReuseRow, Run, Tokens};

/// A tokenizer may put a token or two of its own ahead of every prompt, which every request then finds cached.
const MAX_FREE_HIT: Tokens = 2;

#[derive(Default)]
pub struct PrefixReuse {
    /// For each level of the experiments that plan any reuse.
    pub results: Vec<ReuseResult>,
    /// For each engine, in the lineup's order.
    pub unplanned: Vec<UnplannedHits>,
}

/// Of an engine's requests with salted prompts.
#[derive(Clone, Copy, Debug, Default)]
pub struct UnplannedHits {
    /// Those for which the engine reported its cached tokens.
    pub reported: usize,
    /// Those that found more in the cache than the plan had put there.
    pub beyond_plan: usize,
}

/// Gives `visit` a row for every completed request. The rows are not kept, since a run may have millions.
pub fn find(run: &Run, observed: &Observed, visit: &mut dyn FnMut(ReuseRow)) -> PrefixReuse {
    let engine_levels = EngineLevel::all(run);
    let experiment = |engine_level: &EngineLevel| run.manifest.level(engine_level.level).map(|level| &level.experiment);
    let with_reuse = engine_levels.iter().filter(|engine_level| plans_reuse(engine_level));
    let experiments_with_reuse: Vec<_> = with_reuse.map(experiment).collect();
    let mut reuse = PrefixReuse::default();
    for engine in &run.manifest.engines {
        let granularity = granularity(run, &engine.name);
        let cost = PrefillCost::fit(run, engine);
        let mut unplanned = UnplannedHits::default();
        for engine_level in engine_levels.iter().filter(|engine_level| **engine_level.engine == engine.name) {
            let mut sums = LevelSums::new(engine_level, granularity);
            for (_, pass) in &engine_level.passes {
                visit_rows(run, pass, observed, granularity, cost, &mut |request, row| {
                    sums.add(&row);
                    unplanned.add(run, request, &row);
                    visit(row);
                });
            }
            if experiments_with_reuse.contains(&experiment(engine_level)) {
                reuse.results.extend(sums.finish(engine_level));
            }
        }
        reuse.unplanned.push(unplanned);
    }
    reuse.results.sort_by_key(|result| result.level);
    reuse
}

impl UnplannedHits {
    fn add(&mut self, run: &Run, request: &RequestRow, row: &ReuseRow) {
        let is_salted = run.manifest.level(row.level).is_some_and(|level| !level.unsalted);
        if !is_salted || row.cached_tokens_source != Some(CachedSource::Server) {
            return;
        }
        // The ideal is only an estimate where the prompt's length was not planned exactly.
        let tolerance = if request.planned_input_tokens.is_some() { MAX_FREE_HIT } else { row.prompt_tokens / 5 + 32 };
        self.reported += 1;
        self.beyond_plan += usize::from(row.cached_tokens > Some(row.ideal_tokens.saturating_add(tolerance)));
    }
}

/// Whether the ideal reuse, apart from the opening of a chat template, is more than 1% of the prompt tokens.
fn plans_reuse(engine_level: &EngineLevel) -> bool {
    let opening = engine_level.passes.iter().flat_map(|(_, pass)| &pass.opening_tokens).max().copied().unwrap_or(0);
    let beyond = |request: &RequestRow| u64::from(request.ideal_cached_tokens.saturating_sub(opening));
    let prompts: u64 = engine_level.measured().map(|request| u64::from(request.prompt_tokens())).sum();
    let has_given_prompts = engine_level.run.manifest.level(engine_level.level).is_none_or(|level| level.unsalted);
    let is_other_test = has_given_prompts || engine_level.role() == LevelRole::Depth;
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

fn visit_rows(
    run: &Run,
    pass: &PassRow,
    observed: &Observed,
    granularity: Granularity,
    cost: Option<PrefillCost>,
    visit: &mut dyn FnMut(&RequestRow, ReuseRow),
) {
    let (first, requests) = run.requests_of(pass);
    let model = || CacheModel::new(run, pass, observed, granularity.block_tokens);
    // Without counts for single requests, each gets the same share of what it could have reused.
    let mut counted_share = 0.0;
    let source = if requests.iter().any(|request| request.cached_tokens.is_some()) {
        CachedSource::Server
    } else if (first..first + requests.len()).any(|position| observed.contains_key(&position)) {
        CachedSource::Probes
    } else if let Some(counted) = counted_hits(run, pass) {
        let mut attainable = 0.0;
        model().play(&|_| None, &mut |(lookup, _)| attainable += f64::from(lookup.attainable));
        counted_share = (counted / f64::max(attainable, 1.0)).clamp(0.0, 1.0);
        CachedSource::Counters
    } else {
        CachedSource::Timing
    };
    let cached = |lookup: &Lookup| match source {
        CachedSource::Server | CachedSource::Probes => lookup.cached,
        CachedSource::Counters => Some((f64::from(lookup.attainable) * counted_share).round() as Tokens),
        CachedSource::Timing => cost?.cached_by_timing(lookup.request, lookup.attainable),
    };
    let row = |(Lookup { request, ideal, attainable, cached, .. }, missed): (Lookup, MissedTokens)| ReuseRow {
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
        missed_no_checkpoint: cached.map(|_| missed.no_checkpoint as Tokens),
        ttft_saved_ns: cost.zip(cached).and_then(|(cost, cached)| cost.saved(cached)),
    };
    model().play(&cached, &mut |(lookup, missed)| {
        if lookup.request.is_measured() && lookup.request.is_ok() {
            visit(lookup.request, row((lookup, missed)));
        }
    });
}

/// The cached tokens of a whole pass by the engine's counters, which other clients' requests would move too.
fn counted_hits(run: &Run, pass: &PassRow) -> Option<f64> {
    gauges::increase(run, pass, Metric::CachedTokens).or_else(|| {
        let served = run.requests_of(pass).1.iter().filter(|request| request.first_token_ns.is_some());
        let prompts: f64 = served.map(|request| f64::from(request.prompt_tokens())).sum();
        Some(prompts - gauges::increase(run, pass, Metric::ComputedPromptTokens)?)
    })
}
