//! Service levels: how many requests were good enough, and whether a level passes.
//!
//! The verdict rests on everything that was due in the window, answered or not.

use std::collections::HashMap;

use serde::Serialize;

use super::engine_level::EngineLevel;
use super::latency::Latency;
use super::overload::Overload;
use super::stalls::Stalls;
use super::stats::{mean_and_error, median};
use super::tokens::TokenStats;
use crate::model::{CountSource, Outcome, PassRow, RequestRow, Run, Slo};
use crate::time::Nanos;

#[derive(Clone, Debug, Serialize)]
pub struct Attainment {
    pub passed: bool,
    /// The share of requests that completed within every limit, the omitted ones counted in.
    pub good_share: Option<f64>,
    /// The requests that a closed loop's users would have sent in the time that they waited beyond a limit.
    pub omitted_requests: u64,
    pub goodput_requests_per_s: Option<f64>,
    pub goodput_tokens_per_s: Option<f64>,
    pub misses: Vec<SloMiss>,
}

impl Attainment {
    /// The requests that its host let through met the SLO.
    pub fn misses_only_by_rate_limit(&self) -> bool {
        matches!(self.misses[..], [SloMiss::RateLimited { .. }])
    }
}

/// One reason why a level misses its SLO. Shares are from 0 to 1.
#[derive(Clone, Debug, PartialEq)]
pub enum SloMiss {
    NothingMeasured,
    /// The share that its host refused with HTTP 429.
    RateLimited {
        share: f64,
    },
    /// Too small a share of requests met a time limit. `omitted` were counted that waiting users could not send.
    Latency {
        latency: Latency,
        limit: Nanos,
        met: f64,
        required: f64,
        omitted: u64,
        /// Answers that stopped early were judged by the time that their planned length would have taken.
        extends_short_answers: bool,
        /// Those that failed, were cut short or were left unanswered, and so met no limit.
        unfinished: u64,
    },
    ErrorRate {
        lost: f64,
        allowed: f64,
        includes_unfinished: bool,
    },
    /// The share of the window in stalls that were longer than the limits allow.
    Stalled {
        share: f64,
    },
    /// The requests in flight in the first and the last quarter. Unconfirmed if the window was too short to tell.
    Backlog {
        first: f64,
        last: f64,
        confirmed: bool,
    },
    NotSent {
        share: f64,
    },
    LostEvents,
}

pub struct Goodput {
    pub requests_per_s: f64,
    pub tokens_per_s: f64,
}

#[derive(Clone, Copy)]
enum Limit {
    Ttft(Nanos),
    Tpot(Nanos),
    EndToEnd { limit: Nanos, fixed_length: bool },
}

impl Limit {
    fn all(slo: &Slo, run: &Run, level: u32) -> Vec<Limit> {
        let fixed_length = run.manifest.level(level).is_some_and(|level| level.fixed_length);
        let ttft = slo.ttft.map(|limit| Limit::Ttft(limit.0));
        let tpot = slo.tpot.map(|limit| Limit::Tpot(limit.0));
        let end_to_end = slo.e2e.map(|limit| Limit::EndToEnd { limit: limit.0, fixed_length });
        [ttft, tpot, end_to_end].into_iter().flatten().collect()
    }

    fn latency_and_time(self) -> (Latency, Nanos) {
        match self {
            Limit::Ttft(time) => (Latency::Ttft, time),
            Limit::Tpot(time) => (Latency::Tpot, time),
            Limit::EndToEnd { limit, .. } => (Latency::EndToEnd, limit),
        }
    }

    /// How much sooner a completed request would have had to end. Zero if it met the limit.
    fn excess(self, request: &RequestRow) -> Nanos {
        let gaps = f64::from(request.streamed_tokens().unwrap_or(0).saturating_sub(1));
        let excess = match self {
            Limit::Ttft(limit) => request.ttft().or(request.end_to_end()).map(|ttft| ttft - limit),
            Limit::Tpot(limit) => tpot_or_bound(request).map(|tpot| (tpot - limit).times(gaps)),
            Limit::EndToEnd { limit, fixed_length } => {
                // An answer that stopped early is judged by the time that its planned length would have taken.
                let rest = tpot_or_bound(request)
                    .filter(|_| fixed_length)
                    .unwrap_or_default()
                    .times(missing_tokens(request).into());
                request.end_to_end().map(|time| time + rest - limit)
            }
        };
        excess.unwrap_or_default().max(Nanos::ZERO)
    }

    /// A request that failed, was cut short or was left unanswered meets no limit.
    fn is_met_by(self, request: &RequestRow) -> bool {
        is_whole(request) && self.excess(request) == Nanos::ZERO
    }
}

/// TPOT. For an answer that came in one piece it is not known, and its upper bound is used.
fn tpot_or_bound(request: &RequestRow) -> Option<Nanos> {
    let tokens = request.output_tokens.filter(|tokens| *tokens > 1)?;
    request.tpot().or(Some(request.end_to_end()?.times(1.0 / f64::from(tokens))))
}

/// What a completed answer lacks of its planned length. A count of events may be too low, so it shows none.
fn missing_tokens(request: &RequestRow) -> u32 {
    let is_known = request.is_ok() && request.output_tokens_source == Some(CountSource::Server);
    request.output_tokens.filter(|_| is_known).map_or(0, |tokens| request.planned_output_tokens.saturating_sub(tokens))
}

/// The engine ended it for want of room, before the length that was asked for.
pub fn was_cut_short(request: &RequestRow) -> bool {
    missing_tokens(request) > 0 && request.finish_reason.as_deref() == Some("length")
}

fn is_whole(request: &RequestRow) -> bool {
    request.is_ok() && !was_cut_short(request)
}

fn is_good(limits: &[Limit], request: &RequestRow) -> bool {
    is_whole(request) && limits.iter().all(|limit| limit.is_met_by(request))
}

/// The test of whether a request of this level counts for its goodput.
pub fn good_requests(slo: &Slo, run: &Run, level: u32) -> impl Fn(&RequestRow) -> bool + use<> {
    let limits = Limit::all(slo, run, level);
    move |request| is_good(&limits, request)
}

/// Counted as throughput is, by when requests ended and tokens came, so that it is a part of the throughput.
pub fn goodput(slo: &Slo, run: &Run, pass: &PassRow, token_stats: &TokenStats) -> Goodput {
    let limits = Limit::all(slo, run, pass.level);
    let (first, requests) = run.requests_of(pass);
    let (mut ended, mut tokens) = (0.0, 0.0);
    for (request, stream) in requests.iter().zip(&token_stats.requests[first..]) {
        if is_good(&limits, request) {
            ended += f64::from(pass.window().contains(&request.last_seen()));
            tokens += stream.window_tokens;
        }
    }
    Goodput { requests_per_s: ended / pass.window_seconds(), tokens_per_s: tokens / pass.window_seconds() }
}

pub fn attainment(
    slo: &Slo,
    engine_level: &EngineLevel,
    token_stats: &TokenStats,
    overload: Option<&Overload>,
    stalls: Option<&Stalls>,
) -> Attainment {
    let limits = Limit::all(slo, engine_level.run, engine_level.level);
    let due = due_requests(engine_level);
    let judged: Vec<&RequestRow> = due.iter().copied().filter(|request| request.outcome != Outcome::NotSent).collect();
    let count = |applies: &dyn Fn(&RequestRow) -> bool| judged.iter().filter(|request| applies(request)).count() as f64;
    let allowed = 1.0 - slo.attainment;
    let mut misses = Vec::new();
    if judged.is_empty() {
        misses.push(SloMiss::NothingMeasured);
    }
    misses.extend(misses_of_requests(slo, &limits, engine_level, &judged));
    // Requests that the host refused can fail a level, but the other reasons are of the requests that it let through.
    let rate_limited = count(&RequestRow::is_rate_limited);
    if rate_limited > 0.0 && !misses.is_empty() {
        let admitted: Vec<&RequestRow> = judged.iter().copied().filter(|request| !request.is_rate_limited()).collect();
        misses = vec![SloMiss::RateLimited { share: rate_limited / judged.len() as f64 }];
        if !admitted.is_empty() {
            misses.extend(misses_of_requests(slo, &limits, engine_level, &admitted));
        }
    }
    if let Some(share) = stalls.map(|stalls| share_beyond_limits(slo, stalls)).filter(|share| *share > allowed) {
        misses.push(SloMiss::Stalled { share });
    }
    // A rate that the engine cannot serve misses any time limit if it goes on. A recording at its own times does not.
    let level = engine_level.run.manifest.level(engine_level.level);
    let has_rate = level.is_some_and(|level| level.rate.is_some() || level.recording.is_none());
    // A search is for a load that can go on, so there a recording's speed counts as a rate once the overload is certain.
    let is_too_much = |overload: &&Overload| has_rate || (slo.search && overload.confirmed);
    if let Some(overload) = overload.filter(is_too_much).filter(|_| !limits.is_empty()) {
        let (first, last) = overload.backlog;
        misses.push(SloMiss::Backlog { first, last, confirmed: overload.confirmed });
    }
    let not_sent = (due.len() - judged.len()) as f64 / due.len() as f64;
    if not_sent > allowed {
        misses.push(SloMiss::NotSent { share: not_sent });
    }
    if engine_level.passes.iter().any(|(_, pass)| pass.lost_events > 0) {
        misses.push(SloMiss::LostEvents);
    }
    let goodputs: Vec<Goodput> = engine_level
        .counted_passes()
        .into_iter()
        .map(|pass| goodput(slo, engine_level.run, pass, token_stats))
        .collect();
    let mean = |of: fn(&Goodput) -> f64| Some(mean_and_error(&goodputs.iter().map(of).collect::<Vec<_>>())?.0);
    let omitted_requests = omitted_requests(engine_level, &limits);
    let good = count(&|request| is_good(&limits, request));
    Attainment {
        passed: misses.is_empty(),
        good_share: (!judged.is_empty()).then(|| good / (judged.len() as f64 + omitted_requests as f64)),
        omitted_requests,
        goodput_requests_per_s: mean(|goodput| goodput.requests_per_s),
        goodput_tokens_per_s: mean(|goodput| goodput.tokens_per_s),
        misses,
    }
}

/// The time limits that too few of `judged` met, and the error rate if too many were lost.
fn misses_of_requests(slo: &Slo, limits: &[Limit], engine_level: &EngineLevel, judged: &[&RequestRow]) -> Vec<SloMiss> {
    let count = |applies: &dyn Fn(&RequestRow) -> bool| judged.iter().filter(|request| applies(request)).count() as f64;
    let mut misses = Vec::new();
    for limit in limits {
        let omitted = omitted_requests(engine_level, &[*limit]);
        let met = count(&|request| limit.is_met_by(request)) / (judged.len() as f64 + omitted as f64);
        if met < slo.attainment {
            let extends_short_answers = matches!(limit, Limit::EndToEnd { fixed_length: true, .. })
                && judged.iter().any(|request| is_whole(request) && missing_tokens(request) > 0);
            let (latency, limit) = limit.latency_and_time();
            let required = slo.attainment;
            let unfinished = count(&|request| !is_whole(request)) as u64;
            misses.push(SloMiss::Latency { latency, limit, met, required, omitted, extends_short_answers, unfinished });
        }
    }
    let failed = count(&|request| request.outcome.is_failure());
    let unfinished = count(&was_cut_short) + overdue_requests(engine_level, judged);
    let lost = (failed + unfinished) / judged.len() as f64;
    if let Some(max) = slo.error_rate.filter(|max| lost > *max) {
        misses.push(SloMiss::ErrorRate { lost, allowed: max, includes_unfinished: unfinished > 0.0 });
    }
    misses
}

/// The requests that count for the windows, without those that their user cancelled or that an interrupt cut short.
fn due_requests<'a>(engine_level: &EngineLevel<'a>) -> Vec<&'a RequestRow> {
    let mut due = Vec::new();
    for (_, pass) in &engine_level.passes {
        for request in engine_level.run.requests_of(pass).1 {
            let was_interrupted = !pass.complete && (request.was_cut_off() || request.outcome == Outcome::NotSent);
            if pass.is_answerable_for(request) && !request.was_cancelled_as_planned() && !was_interrupted {
                due.push(request);
            }
        }
    }
    due
}

/// Those that were cut off after twice the time of the slowest completed request. Younger ones may have been fine.
fn overdue_requests(engine_level: &EngineLevel, judged: &[&RequestRow]) -> f64 {
    let slowest = engine_level.measured().filter(|request| request.is_ok()).filter_map(RequestRow::end_to_end).max();
    let is_overdue = |request: &&&RequestRow| {
        request.was_cut_off() && request.last_seen() - request.start() > slowest.unwrap_or_default().times(2.0)
    };
    judged.iter().filter(is_overdue).count() as f64
}

/// A request that arrives in a stall's last moments can still meet a limit on its TTFT or its end-to-end time.
fn share_beyond_limits(slo: &Slo, stalls: &Stalls) -> f64 {
    let tolerated_s = slo.ttft.into_iter().chain(slo.e2e).map(|limit| limit.0).min().unwrap_or_default().as_secs();
    let beyond: f64 = stalls.seconds.iter().map(|seconds| (seconds - tolerated_s).max(0.0)).sum();
    stalls.share * beyond / stalls.seconds.iter().sum::<f64>()
}

/// Corrects for coordinated omission. A closed loop's user who waits sends nothing, so one slow request stands for all
/// that the user would have sent meanwhile. A request that is larger than most is expected to take that much longer.
fn omitted_requests(engine_level: &EngineLevel, limits: &[Limit]) -> u64 {
    let Some(usual_cycle) = usual_cycle(engine_level) else { return 0 };
    let input = |request: &RequestRow| f64::from(request.prompt_tokens().max(1));
    let output = |request: &RequestRow| f64::from(request.planned_output_tokens.max(1));
    let usual_input = median(engine_level.measured().map(input)).unwrap_or(1.0);
    let usual_output = median(engine_level.measured().map(output)).unwrap_or(1.0);
    let was_served = |request: &RequestRow| !request.was_cancelled_as_planned() && !request.is_rate_limited();
    let mut omitted = 0;
    for (_, pass) in &engine_level.passes {
        for request in engine_level.run.requests_of(pass).1.iter().filter(|request| was_served(request)) {
            let size = (input(request) / usual_input).max(output(request) / usual_output).max(1.0);
            let cycle = usual_cycle.times(size);
            let end = request.last_seen();
            let excess = match request.is_ok() {
                true => limits.iter().map(|limit| limit.excess(request)).max().unwrap_or_default(),
                false => end - request.start() - cycle,
            };
            let inside = end.min(pass.window_end_ns) - (end - excess).max(pass.window_start_ns);
            omitted += (inside.0 / cycle.0).max(0) as u64;
        }
    }
    omitted
}

/// The median time from a user's completed request to that user's next. None in an open loop.
fn usual_cycle(engine_level: &EngineLevel) -> Option<Nanos> {
    let mut cycles = Vec::new();
    for (_, pass) in &engine_level.passes {
        let mut previous: HashMap<u32, &RequestRow> = HashMap::new();
        for request in engine_level.run.requests_of(pass).1 {
            let earlier = request.user.and_then(|user| previous.insert(user, request));
            if let Some(earlier) = earlier.filter(|earlier| earlier.is_ok() && earlier.last_seen() <= request.due_ns) {
                cycles.push((request.due_ns - earlier.due_ns).as_secs());
            }
        }
    }
    median(cycles).map(Nanos::from_secs).filter(|cycle| *cycle > Nanos::ZERO)
}
