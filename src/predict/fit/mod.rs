//! Fits the cost of a step to a source: to its probed batches, else to its token times, else to its first and last.

mod bursts;
mod by_batches;
mod by_requests;
mod by_tokens;
mod fitted;
mod free_run;
mod intakes;
mod least_squares;
mod listing;
mod one_length;
mod priors;
mod reproduction;
#[cfg(test)]
mod tests;
mod timings;

use self::fitted::Fitted;
use self::listing::Listing;
use self::one_length::OneLength;
use self::reproduction::Reproduction;
use self::timings::Timings;
use super::source::{SourceEngine, SourcePass};
use crate::error::{Error, Result};
use crate::findings::stats::median;
use crate::model::{Agreement, Figure, FitEvidence, FitRecord, KvPool, SchedulerKind, SeenShapes, Tokens};
use crate::simulator::costs::{Costs, FIRST_SLOPE, KNOTS, PASS, REQUEST, TERMS, dot};
use crate::simulator::{Fleet, Slowdown, Totals};
use crate::text::counted;
use crate::time::Nanos;

/// The batches of a pass are used if the simulated scheduler made this share of them.
const MIN_AGREEMENT: f64 = 0.95;

/// Each round simulates the source again with the costs of the round before.
const ROUNDS: usize = 4;

/// With more tokens than this, each timing takes in several.
const MAX_TIMINGS: usize = 20_000;
const MIN_STRIDE: Tokens = 2;
const MIN_TIMES: usize = 16;
const MIN_ENDS: usize = 4;

/// How far an interval reaches, in standard deviations.
const DEVIATIONS: f64 = 2.0;

/// A step with F times fewer requests takes between the same time and an Fth of it. So the speed in such steps may be
/// off by F to this power.
const SHORTFALL_ERROR: f64 = 0.6;

/// A prompt that is F times as long takes between the same time and F squared times it, and the fit takes F times. So
/// with a source of one length, a prefill may be off by F to this power more than other steps.
const PROMPT_LENGTH_ERROR: f64 = 0.35;

/// The speed with a kind of KV pool that the source never had may be off by this logarithm.
const OTHER_POOL_ERROR: f64 = 0.4;

/// Late logging leaves at least this share of the lower end of a TTFT.
const MIN_TTFT_SHARE: f64 = 0.3;

/// Without its one-sided part, a margin is at most this logarithm, which is a factor of 20.
const MAX_MARGIN: f64 = 3.0;

pub struct Fit {
    pub costs: Costs,
    pub record: FitRecord,
    resampled: Vec<Costs>,
    /// Of the logarithm of the engine's speed, from one time to another.
    speed_variance: f64,
    listing: Listing,
}

impl FitEvidence {
    /// What one source cannot show: that an engine's speed differs from one start to the next, and what the model of a
    /// step leaves out. A standard deviation of logarithms.
    fn least_error(self) -> f64 {
        if self == FitEvidence::RequestTimes { 0.025 } else { 0.015 }
    }

    /// For batches that are F times larger than the source's, the speed may be off by F to this power.
    fn extrapolation_error(self) -> f64 {
        if self == FitEvidence::RequestTimes { 0.6 } else { 0.25 }
    }
}

impl Fit {
    pub fn of(source: &SourceEngine) -> Result<Fit> {
        let _span = tracing::info_span!("fit").entered();
        let mut agreement: Option<Agreement> = None;
        let mut uses_batches = Vec::new();
        for pass in &source.passes {
            let probed = pass.probed.as_ref().filter(|_| pass.settings.replicas == 1);
            let found = probed.map(|probed| by_batches::follow(pass, probed, None));
            found.into_iter().for_each(|found| agreement.get_or_insert_default().add(found));
            uses_batches.push(found.is_some_and(|found| found.same_steps as f64 >= MIN_AGREEMENT * found.steps as f64));
        }
        let evidence = evidence(source, &uses_batches);
        let requests = || source.passes.iter().flat_map(|pass| &pass.requests);
        let known_times: usize = requests().map(|request| request.token_times.len()).sum();
        if known_times < MIN_TIMES {
            let times = counted(known_times, "token time");
            let error =
                Error::input(format!("the source has {times} of {}, which is too few to fit", source.record.name));
            return Err(error.help("make a source with `abreast run profile`"));
        }
        let ends = requests().filter(|request| request.token_times.last().is_some_and(|(token, _)| *token > 0)).count();
        if ends < MIN_ENDS {
            let name = &source.record.name;
            let error = Error::input(format!(
                "the source has the last token's time for {} of {name} with two or more tokens",
                counted(ends, "answer")
            ));
            return Err(error.help(format!(
                "first tokens alone do not show how fast it decodes; give a source with at least {MIN_ENDS}"
            )));
        }
        let Fitted { costs, resampled, section_errors, seen } = match evidence {
            FitEvidence::RequestTimes => by_requests::fit(source, &first_guess(source)),
            _ => by_timings(source, &uses_batches, ((known_times / MAX_TIMINGS) as Tokens).max(MIN_STRIDE)),
        };
        let mut reproduction = Reproduction::default();
        let mut listing = Listing::default();
        each_pass(source, |_, pass, fleet| {
            reproduction.add_pass(pass, &free_run::play(pass, fleet, &costs, false, |step| listing.add(step)))
        });
        let sizes = KNOTS.into_iter().filter(|tokens| *tokens <= seen.largest.tokens);
        let had_pool = |pool: &KvPool| source.passes.iter().any(|pass| pass.settings.kv_pool == *pool);
        let record = FitRecord {
            engine: source.record.name.clone(),
            evidence,
            requests: requests().filter(|request| !request.token_times.is_empty()).count() as u64,
            settings: source.settings,
            assumed: source.assumed.clone(),
            agreement,
            errors: reproduction.errors(),
            pass_errors: reproduction.pass_errors(),
            cached_shares: reproduction.cached_shares(),
            seen: SeenShapes { only_prompt_tokens: OneLength::of(source).map(|length| length.tokens), ..seen },
            kv_pools: [KvPool::Split, KvPool::Unified].into_iter().filter(had_pool).collect(),
            pass_ms: sizes.map(|tokens| (tokens, 1e3 * costs.whole_step_seconds(tokens))).collect(),
        };
        let of_passes = record.pass_errors.get(&Figure::TpotMeanMs).map_or(0.0, |error| error * error);
        let speed_variance = mean_square(section_errors.into_iter()).max(of_passes) + evidence.least_error().powi(2);
        Ok(Fit { costs, record, resampled, speed_variance, listing })
    }

    /// How much faster or slower the engine may be at these steps.
    pub fn margin(&self, totals: &Totals, kv_pool: KvPool) -> Slowdown {
        let work = &totals.terms;
        let fitted = dot(work, &self.costs.coefficients);
        let resampled = self.resampled.iter().map(|costs| (dot(work, &costs.coefficients) / fitted).max(0.1).ln());
        let deviation = (mean_square(resampled) + self.speed_variance).sqrt();
        let busy_seconds = totals.busy_seconds.max(f64::MIN_POSITIVE);
        let prompt_distance = totals.prompt_distance / totals.prompts.max(1) as f64;
        let excess = (totals.excess / busy_seconds).max(prompt_distance);
        let unseen =
            self.record.evidence.extrapolation_error() * excess + SHORTFALL_ERROR * totals.shortfall / busy_seconds;
        let of_pool = if self.record.kv_pools.contains(&kv_pool) { 0.0 } else { OTHER_POOL_ERROR };
        let of_all = DEVIATIONS * deviation + unseen + of_pool;
        let of_prefills = PROMPT_LENGTH_ERROR * prompt_distance;
        Slowdown {
            of_all: of_all.min(MAX_MARGIN),
            of_prefills: of_prefills.min(MAX_MARGIN - of_all).max(0.0),
            one_sided: self.listing.prefill_margin(totals),
        }
    }

    /// Widens a latency's interval by the work that may come after a request's first token and not before it.
    pub fn with_late_logging(&self, figure: Figure, (low, high): (f64, f64), totals: &Totals) -> (f64, f64) {
        let ms = 1e3 * listing::logging_seconds(totals, &self.costs);
        match figure {
            Figure::TtftMeanMs | Figure::TtftP99Ms => {
                ((low - ms / totals.prompts.max(1) as f64).max(MIN_TTFT_SHARE * low), high)
            }
            Figure::TpotMeanMs => (low, high + ms / totals.output_tokens.saturating_sub(totals.prompts).max(1) as f64),
            _ => (low, high),
        }
    }

    /// How far a figure of one pass may be off although the engine's speed is right, as a logarithm.
    pub fn pass_margin(&self, figure: Figure) -> f64 {
        self.record.pass_errors.get(&figure).map_or(0.0, |error| DEVIATIONS * error)
    }
}

fn mean_square(values: impl Iterator<Item = f64>) -> f64 {
    let squares: Vec<f64> = values.map(|value| value * value).filter(|square| square.is_finite()).collect();
    squares.iter().sum::<f64>() / squares.len().max(1) as f64
}

/// `stride` is the least number of a request's tokens in one timing.
fn by_timings(source: &SourceEngine, uses_batches: &[bool], stride: Tokens) -> Fitted {
    let mut rough = first_guess(source);
    rough.burst = bursts::cost(source, &rough);
    let mut costs = rough.clone();
    let one_length = OneLength::of(source);
    let mut timings = Timings::new(&rough, one_length);
    for _ in 0..ROUNDS {
        timings = Timings::new(&rough, one_length);
        each_pass(source, |number, pass, fleet| match pass.probed.as_ref().filter(|_| uses_batches[number]) {
            Some(probed) => drop(by_batches::follow(pass, probed, Some(&mut timings))),
            None => by_tokens::follow(pass, fleet, &costs, stride, &mut timings),
        });
        timings.use_intakes_if_enough();
        costs = timings.fit(&timings.fit(&costs));
        if bursts::cost(source, &costs).is_some_and(|burst| burst.0 == Nanos::ZERO) {
            bursts::add_waits(source, &mut timings);
            costs = timings.fit(&timings.fit(&costs));
        }
        costs.burst = bursts::cost(source, &costs);
        // vLLM writes a step's tokens in another process, beside the next step.
        if source.settings.scheduler == SchedulerKind::Slots {
            costs.token_spacing = timings.token_spacing();
        }
    }
    timings.finish(costs)
}

/// That of most of the requests.
fn evidence(source: &SourceEngine, uses_batches: &[bool]) -> FitEvidence {
    let mut all: Vec<FitEvidence> = Vec::new();
    for (pass, uses_batches) in source.passes.iter().zip(uses_batches) {
        all.extend(pass.requests.iter().filter(|request| request.output_tokens > 2).map(
            |request| match uses_batches {
                true => FitEvidence::Batches,
                false if request.token_times.len() > 2 => FitEvidence::TokenTimes,
                false => FitEvidence::RequestTimes,
            },
        ));
    }
    all.sort_unstable();
    all.get(all.len() / 2).copied().unwrap_or(FitEvidence::RequestTimes)
}

/// An engine that was not restarted keeps its caches, and the order of its slots, from one pass to the next.
fn each_pass(source: &SourceEngine, mut visit: impl FnMut(usize, &SourcePass, &mut Fleet)) {
    let mut fleet = Fleet::new(source.settings);
    let mut settings = source.settings;
    for (number, pass) in source.passes.iter().enumerate() {
        if pass.is_fresh || pass.settings != settings {
            fleet = Fleet::new(pass.settings);
            settings = pass.settings;
        }
        visit(number, pass, &mut fleet);
    }
}

/// It need only be of the right order: half a TPOT for a step, and the quickest prefill for each token.
fn first_guess(source: &SourceEngine) -> Costs {
    let requests = || source.passes.iter().flat_map(|pass| &pass.requests);
    let tpots = requests().filter_map(|request| {
        let (first, last) = (request.token_times.first()?, request.token_times.last()?);
        (last.0 > first.0).then(|| (last.1 - first.1).as_secs() / f64::from(last.0 - first.0))
    });
    let per_token = requests()
        .filter_map(|request| Some((request.time_of(0)? - request.arrival).as_secs() / f64::from(request.job.input)));
    let per_token = per_token.filter(|seconds| *seconds > 0.0).reduce(f64::min);
    let step = median(tpots).filter(|seconds| *seconds > 0.0).unwrap_or(0.01);
    let mut coefficients = [0.0; TERMS];
    coefficients[PASS] = step / 2.0;
    coefficients[REQUEST] = 1e-3;
    coefficients[FIRST_SLOPE..REQUEST].fill(per_token.unwrap_or(step / 100.0));
    Costs::new(coefficients)
}
