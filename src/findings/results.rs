//! One engine at one level: what completed, how fast, and what its own metrics said meanwhile.

use std::collections::BTreeMap;

use serde::Serialize;

use super::edges::{self, SpreadRates};
use super::engine_level::EngineLevel;
use super::gauges::{self, Gauge};
use super::occupancy::in_flight;
use super::overload::{self, Burst, Overload};
use super::slo::{self, Attainment};
use super::speculation::{self, Speculation};
use super::stalls::{self, Stalls};
use super::stats::{self, Basis, Distribution, Estimate, NoInterval, Sample};
use super::tokens::{EventCounts, TokenStats};
use crate::error::Result;
use crate::model::{CountSource, Figure, Forecast, Metric, Outcome, PassRow, RequestRow, Run, Slo};
use crate::time::Nanos;

const NOTABLE_EDGE_ERROR: f64 = 0.05;

/// From this share of refused requests on, a level shows its host's limit and not its engine's.
const NOTABLE_RATE_LIMITED_SHARE: f64 = 0.01;

#[derive(Clone, Debug, Serialize)]
pub struct LevelResult {
    pub engine: String,
    pub level: u32,
    pub label: String,
    pub users: Option<u32>,
    pub rate: Option<f64>,
    /// Of a recording at its own times, where a sweep or a search varies that.
    pub speed: Option<f64>,
    /// False if abreast lost some of its events.
    pub valid: bool,
    /// Over all repeats.
    pub window_s: f64,
    pub requests: RequestCounts,
    pub totals: Totals,
    pub ttft_ms: Option<Distribution>,
    /// TTFT including the time to connect, as most other tools measure it.
    pub ttft_with_connect_ms: Option<Distribution>,
    pub tpot_ms: Option<Distribution>,
    pub event_gap_ms: Option<Distribution>,
    /// ITL: the gaps before events that hold one token.
    pub token_gap_ms: Option<Distribution>,
    pub end_to_end_ms: Option<Distribution>,
    pub send_lag_ms: Option<Distribution>,
    pub events: EventCounts,
    pub requests_per_s: Option<Estimate>,
    pub input_tokens_per_s: Option<Estimate>,
    pub output_tokens_per_s: Option<Estimate>,
    /// Output throughput with each request spread evenly over its cycle, which does not depend on the window's edges.
    pub spread_output_tokens_per_s: Option<f64>,
    /// Estimated where the server's counts are missing.
    pub output_tokens_basis: Basis,
    /// Written for requests that then failed.
    pub failed_output_tokens_per_s: Option<Estimate>,
    pub output_tokens_per_s_per_request: Option<Distribution>,
    pub peak_in_flight: u32,
    /// Of prompt tokens. None where the engine does not report it.
    pub cached_share: Option<f64>,
    pub ideal_cached_share: Option<f64>,
    pub slo: Option<Attainment>,
    /// Set where an open loop's queue kept growing.
    pub overload: Option<Overload>,
    /// Set where an open loop showed no overload, and was too short to show one.
    #[serde(skip)]
    pub burst: Option<Burst>,
    /// In a prediction, how far any of its figures may be off, as a logarithm.
    #[serde(skip)]
    pub prediction_error: f64,
    /// Set where the engine fell silent while requests were open.
    pub stalls: Option<Stalls>,
    /// Set where the engine decodes speculatively, and counts its drafts.
    pub speculation: Option<Speculation>,
    /// The engine's own metrics, and what was sampled of its processes. One that is absent is not here.
    pub gauges: BTreeMap<Metric, Gauge>,
    pub repeats: Vec<Repeat>,
}

impl LevelResult {
    /// Output tokens a second, in total.
    pub fn throughput(&self) -> Option<f64> {
        self.output_tokens_per_s.as_ref().map(|estimate| estimate.value)
    }

    /// The logarithm of the spread throughput over the counted one.
    pub fn edge_error(&self) -> f64 {
        let ratio = self.spread_output_tokens_per_s.zip(self.throughput()).map(|(spread, counted)| spread / counted);
        ratio.filter(|ratio| ratio.is_normal()).map_or(0.0, f64::ln)
    }

    pub fn has_no_good_request(&self) -> bool {
        self.slo.as_ref().is_some_and(|slo| slo.good_share == Some(0.0))
    }

    /// Only in a closed loop, whose throughput is its result. In an open loop, throughput follows the arrivals.
    pub fn depends_on_edges(&self) -> bool {
        self.users.is_some() && self.edge_error().abs() >= NOTABLE_EDGE_ERROR
    }

    /// Whether its queue kept growing because the engine could not serve the load.
    pub fn is_overloaded(&self) -> bool {
        self.overload.as_ref().is_some_and(|overload| overload.confirmed)
    }

    /// Completed requests a second. A window that is short beside its requests sees few of them end, so then it is
    /// their number over the time that all of them took.
    pub fn served_per_s(&self) -> f64 {
        let in_window = self.requests_per_s.as_ref().map_or(0.0, |rate| rate.value);
        in_window.max(self.overload.as_ref().map_or(0.0, |overload| overload.completions_per_s))
    }

    /// Users, requests a second, or a recording's speed.
    pub fn load(&self) -> Option<f64> {
        self.users.map(f64::from).or(self.rate).or(self.speed)
    }

    /// The share of requests that failed or were left unanswered.
    pub fn lost_share(&self) -> f64 {
        (self.requests.failed + self.requests.unanswered) as f64 / self.requests.started.max(1) as f64
    }

    /// Whether its host refused so many requests with HTTP 429 that its throughput or its SLO shows that limit.
    pub fn is_rate_limited(&self) -> bool {
        self.rate_limited_share() >= NOTABLE_RATE_LIMITED_SHARE
            || self.slo.as_ref().is_some_and(Attainment::misses_only_by_rate_limit)
    }

    pub fn rate_limited_share(&self) -> f64 {
        self.requests.rate_limited as f64 / self.requests.started.max(1) as f64
    }

    /// Whether stalls took a share of the window that changes its figures.
    pub fn has_stalled(&self) -> bool {
        self.stalls.as_ref().is_some_and(|stalls| stalls.share >= stalls::NOTABLE_SHARE)
    }

    /// The median request's output tokens a second.
    pub fn speed_per_request(&self) -> Option<f64> {
        self.output_tokens_per_s_per_request.as_ref().map(|speeds| speeds.p50.value)
    }
}

/// Of the requests that started inside the window.
#[derive(Clone, Debug, Default, Serialize)]
pub struct RequestCounts {
    pub started: u64,
    pub completed: u64,
    /// Completed with fewer tokens than planned.
    pub short: u64,
    pub failed: u64,
    /// Of the failed, those that got HTTP 429.
    pub rate_limited: u64,
    /// Still open when the drain ended.
    pub unanswered: u64,
    pub open_at_window_end: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
}

/// Over all repeats, of the requests that started inside the window.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Totals {
    /// From the start of the window to the end of the last of those requests.
    pub duration_s: f64,
    /// Of those that completed.
    pub input_tokens: u64,
    pub output_tokens: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Repeat {
    pub repeat: u32,
    pub complete: bool,
    pub window_s: f64,
    pub requests_per_s: f64,
    pub input_tokens_per_s: f64,
    pub output_tokens_per_s: f64,
    pub failed_output_tokens_per_s: f64,
    pub ttft_p50_ms: Option<f64>,
    pub tpot_p50_ms: Option<f64>,
    pub end_to_end_p50_ms: Option<f64>,
    pub goodput_tokens_per_s: Option<f64>,
    pub spread: SpreadRates,
}

/// The results of each engine at each level, and what else was learned from reading the run's tokens.
pub struct Measurements {
    /// By level, and then in the lineup's order.
    pub results: Vec<LevelResult>,
    pub tokens: TokenStats,
}

/// Reads the run's tokens once.
pub fn measure(run: &Run) -> Result<Measurements> {
    let engine_levels = EngineLevel::all(run);
    let mut tokens = TokenStats::read(run, &engine_levels)?;
    let results = engine_levels.iter().map(|engine_level| engine_level.result(&mut tokens)).collect();
    Ok(Measurements { results, tokens })
}

pub fn result_of<'a>(results: &'a [LevelResult], engine: &str, level: u32) -> Option<&'a LevelResult> {
    results.iter().find(|result| result.engine == engine && result.level == level)
}

impl EngineLevel<'_> {
    fn result(&self, token_stats: &mut TokenStats) -> LevelResult {
        let level = self.run.manifest.level(self.level);
        let slo = level.and_then(|level| level.slo.as_ref());
        let gaps = token_stats.gaps.remove(&(self.engine.clone(), self.level)).unwrap_or_default();
        let token_stats = &*token_stats;
        let with_window = self.passes.iter().filter(|(_, pass)| pass.window_seconds() > 0.0);
        let repeats: Vec<Repeat> = with_window.map(|(_, pass)| repeat(self.run, pass, slo, token_stats)).collect();
        let counted_passes = self.counted_passes();
        let is_counted = |repeat: &&Repeat| counted_passes.iter().any(|pass| pass.repeat == repeat.repeat);
        let mean =
            |of: fn(&Repeat) -> f64| Estimate::of(&repeats.iter().filter(is_counted).map(of).collect::<Vec<_>>());
        let rate = |counted: fn(&Repeat) -> f64, spread: fn(&Repeat) -> f64| {
            let (counted, spread) = mean(counted).zip(mean(spread))?;
            let edge_error = (spread.value - counted.value).abs();
            Some(counted.widened_by(edge_error))
        };
        let is_open_loop = level.is_some_and(|level| level.users.is_none());
        let overload = if is_open_loop { overload::find(self) } else { None };
        let prediction = self.run.manifest.prediction.as_ref();
        // A simulated engine never freezes, however long its steps are.
        let stalls = if prediction.is_some() { None } else { stalls::find(self, token_stats) };
        let forecast = prediction.and_then(|prediction| prediction.forecast(self.engine, self.level));
        let predicted_throughput = forecast.and_then(|forecast| forecast.figures.get(&Figure::OutputTokensPerS));
        let with_intervals = |sample: Sample, is_growing: bool| {
            let mut distribution = sample.distribution_with(&self.run.manifest.percentiles)?;
            if is_growing {
                distribution.withhold_intervals(NoInterval::QueueGrowing);
            } else if is_open_loop {
                distribution.allow_for_queueing();
            }
            Some(distribution)
        };
        let sample = |of: &dyn Fn(&RequestRow) -> Option<f64>| {
            let mut sample = Sample::default();
            for (position, request) in self.requests() {
                if let Some(value) = of(request) {
                    sample.add(token_stats.requests[position].section.into(), value);
                }
            }
            sample
        };
        let latency = |of: fn(&RequestRow) -> Option<Nanos>, is_growing: bool| {
            let values = sample(&|request| of(request).filter(|_| request.counts_for_latency()).map(Nanos::as_millis));
            with_intervals(values, is_growing)
        };
        let speeds = sample(&|request| {
            request.tpot().filter(|_| request.counts_for_latency()).map(|tpot| 1.0 / tpot.as_secs().max(1e-9))
        });
        let send_lags =
            sample(&|request| Some((request.sent_ns.filter(|_| request.is_measured())? - request.due_ns).as_millis()));
        let waits_grow = overload.is_some();
        let decode_slows = overload.as_ref().is_some_and(Overload::slows_decode);
        let timed = self.measured().filter(|request| request.counts_for_latency());
        let from_events = timed.clone().any(|request| request.output_tokens_source == Some(CountSource::Events));
        let window_s = repeats.iter().map(|repeat| repeat.window_s).sum();
        LevelResult {
            engine: self.engine.to_string(),
            level: self.level,
            label: self.run.manifest.label(self.level),
            users: level.and_then(|level| level.users),
            rate: level.and_then(|level| level.rate),
            speed: level.and_then(|level| level.speed),
            valid: self.passes.iter().all(|(_, pass)| pass.lost_events == 0),
            window_s,
            requests: self.counts(),
            totals: self.totals(),
            ttft_ms: latency(RequestRow::ttft, waits_grow),
            ttft_with_connect_ms: latency(|request| Some(request.ttft()? + request.connect_ns?), waits_grow),
            tpot_ms: latency(RequestRow::tpot, decode_slows),
            event_gap_ms: with_intervals(gaps.between_events, decode_slows),
            token_gap_ms: with_intervals(gaps.between_tokens, decode_slows),
            end_to_end_ms: latency(RequestRow::end_to_end, waits_grow),
            send_lag_ms: send_lags.distribution(),
            events: gaps.counts,
            requests_per_s: rate(|repeat| repeat.requests_per_s, |repeat| repeat.spread.requests_per_s),
            input_tokens_per_s: rate(|repeat| repeat.input_tokens_per_s, |repeat| repeat.spread.input_tokens_per_s),
            output_tokens_per_s: rate(|repeat| repeat.output_tokens_per_s, |repeat| repeat.spread.output_tokens_per_s)
                .map(|rate| Estimate {
                    interval: predicted_throughput.map(|it| it.interval).or(rate.interval),
                    ..rate
                }),
            prediction_error: forecast.map_or(0.0, Forecast::widest_margin),
            spread_output_tokens_per_s: mean(|repeat| repeat.spread.output_tokens_per_s).map(|mean| mean.value),
            output_tokens_basis: if from_events { Basis::Estimated } else { Basis::Measured },
            failed_output_tokens_per_s: mean(|repeat| repeat.failed_output_tokens_per_s),
            output_tokens_per_s_per_request: with_intervals(speeds, decode_slows),
            peak_in_flight: self
                .passes
                .iter()
                .map(|(_, pass)| peak_in_flight(self.run.requests_of(pass).1))
                .max()
                .unwrap_or(0),
            cached_share: share_of_prompts(timed.clone(), |request| request.cached_tokens),
            ideal_cached_share: share_of_prompts(timed.clone(), |request| Some(request.ideal_cached_tokens)),
            slo: slo.map(|slo| slo::attainment(slo, self, token_stats, overload.as_ref(), stalls.as_ref())),
            burst: (is_open_loop && overload.is_none()).then(|| overload::burst(self)).flatten(),
            overload,
            stalls,
            speculation: speculation::find(self),
            gauges: gauges::during(self),
            repeats,
        }
    }

    fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for (_, pass) in &self.passes {
            let mut end = pass.window_end_ns;
            for request in self.run.requests_of(pass).1.iter().filter(|request| request.is_measured()) {
                end = end.max(request.last_seen());
                if request.is_ok() {
                    totals.input_tokens += u64::from(request.prompt_tokens());
                    totals.output_tokens += u64::from(request.output_tokens.unwrap_or(0));
                }
            }
            totals.duration_s += (end - pass.window_start_ns).max(Nanos::ZERO).as_secs();
        }
        totals
    }

    fn counts(&self) -> RequestCounts {
        let mut counts = RequestCounts::default();
        for (_, pass) in &self.passes {
            for request in self.run.requests_of(pass).1.iter().filter(|request| request.is_measured()) {
                counts.started += 1;
                counts.completed += u64::from(request.is_ok());
                counts.short += u64::from(request.is_short());
                counts.failed += u64::from(request.outcome.is_failure());
                counts.rate_limited += u64::from(request.is_rate_limited());
                counts.unanswered += u64::from(pass.complete && request.was_cut_off());
                counts.open_at_window_end += u64::from(request.end_ns.is_none_or(|end| end > pass.window_end_ns));
                *counts.outcomes.entry(request.outcome).or_default() += 1;
            }
        }
        counts
    }
}

/// Whatever happens inside the window counts, also for a request that began in the warm-up.
fn repeat(run: &Run, pass: &PassRow, slo: Option<&Slo>, token_stats: &TokenStats) -> Repeat {
    let ((first, requests), window_s) = (run.requests_of(pass), pass.window_seconds());
    let inside = |time: Option<Nanos>| time.is_some_and(|time| pass.window().contains(&time));
    let tokens = |failed: bool| {
        let chosen = requests
            .iter()
            .zip(&token_stats.requests[first..])
            .filter(|(request, _)| request.outcome.is_failure() == failed);
        chosen.fold(0.0, |sum, (_, stream)| sum + stream.window_tokens) / window_s
    };
    let prefilled = requests.iter().filter(|request| {
        !request.outcome.is_failure() && inside(request.first_token_ns.or(request.end_ns.filter(|_| request.is_ok())))
    });
    let median = |of: fn(&RequestRow) -> Option<Nanos>| {
        stats::median(
            requests.iter().filter(|request| request.counts_for_latency()).filter_map(of).map(Nanos::as_millis),
        )
    };
    Repeat {
        repeat: pass.repeat,
        complete: pass.complete,
        window_s,
        requests_per_s: requests.iter().filter(|request| request.is_ok() && inside(request.end_ns)).count() as f64
            / window_s,
        input_tokens_per_s: prefilled.fold(0.0, |sum, request| sum + f64::from(request.prompt_tokens())) / window_s,
        output_tokens_per_s: tokens(false),
        failed_output_tokens_per_s: tokens(true),
        ttft_p50_ms: median(RequestRow::ttft),
        tpot_p50_ms: median(RequestRow::tpot),
        end_to_end_p50_ms: median(RequestRow::end_to_end),
        goodput_tokens_per_s: slo.map(|slo| slo::goodput(slo, run, pass, token_stats).tokens_per_s),
        spread: edges::spread_rates(pass, requests),
    }
}

/// Weighted by tokens, over the requests that have the count.
fn share_of_prompts<'a>(
    requests: impl Iterator<Item = &'a RequestRow>,
    count: fn(&RequestRow) -> Option<u32>,
) -> Option<f64> {
    let pairs = requests.filter_map(|request| Some((f64::from(count(request)?), f64::from(request.prompt_tokens()))));
    pairs.reduce(|a, b| (a.0 + b.0, a.1 + b.1)).filter(|(_, whole)| *whole > 0.0).map(|(part, whole)| part / whole)
}

fn peak_in_flight(requests: &[RequestRow]) -> u32 {
    in_flight(requests).map(|(_, open)| open).max().unwrap_or(0)
}
