//! The one rule that says which of two engines is ahead. Levels, the choice of an engine and rankings all use it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::latency::Latency;
use super::results::{LevelResult, Repeat};
use super::stats::{Distribution, Estimate};

/// A smaller ratio is not reported as a lead, however narrow its interval.
const MIN_GAP: f64 = 1.03;

/// Two engines are called equal only if the interval rules out a gap of this size. It is also the smallest gap in TTFT
/// or TPOT that counts, since several figures are tested and one of them would otherwise often pass by chance.
const MAX_TIE: f64 = 1.1;

/// A latency gap this large is stated even where no interval confirms it.
const LARGE_GAP: f64 = 1.5;

/// Engines get a request up to a few milliseconds apart.
const MIN_TTFT_GAP_MS: f64 = 5.0;

/// An engine that drops load answers the rest sooner, so latencies compare only where the lost shares are this close.
const COMPARABLE_LOSSES: f64 = 0.01;
const MIN_LOSS_GAP: f64 = 0.05;
const MIN_LOST_REQUESTS: f64 = 5.0;

/// Against an engine without a single good request, this share of good ones is a lead.
const MIN_GOOD_SHARE: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ahead,
    Behind,
    /// No real difference.
    Equal,
    /// Too few repeats or too much noise to tell, or each engine is better in something.
    Unclear,
}

/// What a verdict rests on, in the order in which the rule tries them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Criterion {
    /// A host refused requests with HTTP 429 at every level that both played, so the engines were not compared.
    RateLimit,
    /// Only one of them completed any request.
    Completion,
    /// One met the SLO up to a heavier load.
    Slo,
    Goodput,
    /// Only one of them kept up with the offered rate.
    Overload,
    /// The share of requests that failed or were left unanswered.
    Losses,
    Throughput,
    EndToEnd,
    Ttft,
    Tpot,
    /// Each is better in something, and no SLO says which matters.
    TradeOff,
}

/// One engine against another. Each ratio is the first's figure over the other's, or the geometric mean over levels.
#[derive(Clone, Debug, Serialize)]
pub struct Contest {
    pub throughput_ratio: Option<Estimate>,
    pub goodput_ratio: Option<Estimate>,
    pub ttft_ratio: Option<Estimate>,
    pub tpot_ratio: Option<Estimate>,
    pub end_to_end_ratio: Option<Estimate>,
    pub verdict: Verdict,
    pub decided_by: Criterion,
    /// Both kept up with an open loop, so that their speed is their end-to-end time and not their throughput.
    pub by_latency: bool,
    pub latency_gaps: Vec<LatencyGap>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LatencyGap {
    pub latency: Latency,
    /// Whether the first engine's median is the shorter.
    pub ahead: bool,
    /// False for a large gap that no interval confirms.
    pub confirmed: bool,
}

/// Two engines' results at one level.
type Matched<'a> = (&'a LevelResult, &'a LevelResult);

impl Verdict {
    /// What a ratio in which more is better says of its numerator.
    pub fn of(ratio: &Estimate) -> Verdict {
        match ratio.interval {
            Some((low, _)) if low > 1.0 && ratio.value >= MIN_GAP => Verdict::Ahead,
            Some((_, high)) if high < 1.0 && ratio.value <= 1.0 / MIN_GAP => Verdict::Behind,
            Some((low, high)) if low > 1.0 / MAX_TIE && high < MAX_TIE => Verdict::Equal,
            _ => Verdict::Unclear,
        }
    }

    fn ahead_if(is_ahead: bool) -> Verdict {
        if is_ahead { Verdict::Ahead } else { Verdict::Behind }
    }

    pub fn is_gap(self) -> bool {
        matches!(self, Verdict::Ahead | Verdict::Behind)
    }
}

impl Latency {
    pub const ALL: [Latency; 3] = [Latency::EndToEnd, Latency::Ttft, Latency::Tpot];

    pub fn median_ms(self, result: &LevelResult) -> Option<f64> {
        let distribution: &Option<Distribution> = match self {
            Latency::EndToEnd => &result.end_to_end_ms,
            Latency::Ttft => &result.ttft_ms,
            Latency::Tpot => &result.tpot_ms,
        };
        Some(distribution.as_ref()?.p50.value)
    }

    fn in_repeat(self, repeat: &Repeat) -> Option<f64> {
        match self {
            Latency::EndToEnd => repeat.end_to_end_p50_ms,
            Latency::Ttft => repeat.ttft_p50_ms,
            Latency::Tpot => repeat.tpot_p50_ms,
        }
    }

    fn is_steady(self, result: &LevelResult) -> bool {
        result.overload.as_ref().is_none_or(|overload| self == Latency::Tpot && !overload.slows_decode())
    }

    fn criterion(self) -> Criterion {
        match self {
            Latency::EndToEnd => Criterion::EndToEnd,
            Latency::Ttft => Criterion::Ttft,
            Latency::Tpot => Criterion::Tpot,
        }
    }
}

impl Contest {
    /// Each side's results are of one sweep, from the lightest load up. In a search they may be of different levels.
    /// A result that shows a host's rate limit is left out.
    pub fn of<'a>(ours: &[&'a LevelResult], theirs: &[&'a LevelResult]) -> Contest {
        let unlimited = |results: &[&'a LevelResult]| -> Vec<&'a LevelResult> {
            results.iter().copied().filter(|result| !result.is_rate_limited()).collect()
        };
        let share_a_level = |ours: &[&LevelResult], theirs: &[&LevelResult]| {
            ours.iter().any(|result| theirs.iter().any(|other| other.level == result.level))
        };
        let (our_rest, their_rest) = (unlimited(ours), unlimited(theirs));
        let contest = Contest::of_unlimited(&our_rest, &their_rest);
        if share_a_level(ours, theirs) && !share_a_level(&our_rest, &their_rest) {
            return Contest {
                verdict: Verdict::Unclear,
                decided_by: Criterion::RateLimit,
                by_latency: false,
                ..contest
            };
        }
        contest
    }

    fn of_unlimited(ours: &[&LevelResult], theirs: &[&LevelResult]) -> Contest {
        let partner = |result: &LevelResult| theirs.iter().copied().find(|other| other.level == result.level);
        let levels: Vec<Matched> = ours.iter().filter_map(|result| Some((*result, partner(result)?))).collect();
        let has_comparable_losses =
            levels.iter().all(|(a, b)| (a.lost_share() - b.lost_share()).abs() <= COMPARABLE_LOSSES);
        let kept_up = |result: &LevelResult| result.users.is_none() && result.overload.is_none();
        let by_latency = has_comparable_losses && levels.iter().all(|(a, b)| kept_up(a) && kept_up(b));
        // Where both keep up with an open loop, their equal throughputs would only dilute a gap at other levels.
        let mut loaded = levels.clone();
        if levels.iter().any(|(a, b)| !kept_up(a) || !kept_up(b)) {
            loaded.retain(|(a, b)| !kept_up(a) || !kept_up(b));
        }
        let goodput = |result: &LevelResult| result.slo.as_ref()?.goodput_tokens_per_s;
        let mut contest = Contest {
            throughput_ratio: throughput_ratio(&loaded),
            goodput_ratio: ratio(&levels, &goodput, &|repeat| repeat.goodput_tokens_per_s, edge_allowance(&levels)),
            ttft_ratio: latency_ratio(&levels, Latency::Ttft),
            tpot_ratio: latency_ratio(&levels, Latency::Tpot),
            end_to_end_ratio: latency_ratio(&levels, Latency::EndToEnd),
            verdict: Verdict::Unclear,
            decided_by: if by_latency { Criterion::EndToEnd } else { Criterion::Throughput },
            by_latency,
            latency_gaps: Vec::new(),
        };
        contest.latency_gaps = Latency::ALL.iter().filter_map(|latency| contest.gap_in(*latency, &levels)).collect();
        let decision = by_completion(&levels)
            .or_else(|| by_slo(ours, theirs))
            .or_else(|| contest.by_goodput(&levels))
            .or_else(|| by_overload(&levels))
            .or_else(|| by_losses(&levels))
            .or_else(|| contest.by_speed())
            .or_else(|| contest.by_latency_gaps(has_comparable_losses));
        match decision {
            Some(decision) => (contest.verdict, contest.decided_by) = decision,
            None if contest.latency_gaps.is_empty() => {
                contest.verdict = contest.speed_ratio().as_ref().map_or(Verdict::Unclear, Verdict::of)
            }
            None => {}
        }
        contest
    }

    pub fn ratio_of(&self, latency: Latency) -> Option<&Estimate> {
        match latency {
            Latency::EndToEnd => self.end_to_end_ratio.as_ref(),
            Latency::Ttft => self.ttft_ratio.as_ref(),
            Latency::Tpot => self.tpot_ratio.as_ref(),
        }
    }

    /// How many times as fast the first engine is.
    pub fn speed_ratio(&self) -> Option<Estimate> {
        if self.by_latency {
            self.end_to_end_ratio.as_ref().map(Estimate::inverse)
        } else {
            self.throughput_ratio.clone()
        }
    }

    fn gap_in(&self, latency: Latency, levels: &[Matched]) -> Option<LatencyGap> {
        let ratio = self.ratio_of(latency)?;
        let size = ratio.value.max(ratio.value.recip());
        let is_noticeable = |(a, b): &Matched| {
            latency.median_ms(a).zip(latency.median_ms(b)).is_some_and(|(a, b)| (a - b).abs() >= MIN_TTFT_GAP_MS)
        };
        if latency == Latency::Ttft && !levels.iter().any(is_noticeable) {
            return None;
        }
        let confirmed = Verdict::of(ratio).is_gap() && size >= MAX_TIE;
        (confirmed || size >= LARGE_GAP).then_some(LatencyGap { latency, ahead: ratio.value < 1.0, confirmed })
    }

    /// Where both miss the SLO, what counts is how much each serves within it.
    fn by_goodput(&self, levels: &[Matched]) -> Option<(Verdict, Criterion)> {
        let missed = |result: &LevelResult| result.slo.as_ref().is_some_and(|slo| !slo.passed);
        if !levels.iter().any(|(a, b)| missed(a) && missed(b)) {
            return None;
        }
        let good_share = |result: &LevelResult| result.slo.as_ref().and_then(|slo| slo.good_share).unwrap_or(0.0);
        let ours = levels.iter().map(|(a, _)| good_share(a)).fold(0.0, f64::max);
        let theirs = levels.iter().map(|(_, b)| good_share(b)).fold(0.0, f64::max);
        if ours.min(theirs) == 0.0 && ours.max(theirs) >= MIN_GOOD_SHARE {
            return Some((Verdict::ahead_if(ours > theirs), Criterion::Goodput));
        }
        let goodput = self.goodput_ratio.as_ref()?;
        let verdict = Verdict::of(goodput);
        // Speed may not overrule a goodput that points the other way, however noisy that is.
        let opposes_speed = self.speed_ratio().is_some_and(|speed| (speed.value > 1.0) != (goodput.value > 1.0));
        let is_wide = goodput.value.max(goodput.value.recip()) >= MAX_TIE;
        (verdict.is_gap() || (opposes_speed && is_wide)).then_some((verdict, Criterion::Goodput))
    }

    fn by_speed(&self) -> Option<(Verdict, Criterion)> {
        let verdict = Verdict::of(&self.speed_ratio()?);
        verdict.is_gap().then_some((verdict, self.decided_by))
    }

    /// A confirmed latency gap decides, unless another gap or the speed points the other way.
    fn by_latency_gaps(&self, has_comparable_losses: bool) -> Option<(Verdict, Criterion)> {
        let first = self.latency_gaps.iter().find(|gap| gap.confirmed).filter(|_| has_comparable_losses)?;
        if self.latency_gaps.iter().any(|gap| gap.ahead != first.ahead) {
            return Some((Verdict::Unclear, Criterion::TradeOff));
        }
        let speed = self.speed_ratio()?.value;
        let speed_opposes = if first.ahead { speed <= 1.0 / MIN_GAP } else { speed >= MIN_GAP };
        (!speed_opposes).then_some((Verdict::ahead_if(first.ahead), first.latency.criterion()))
    }
}

fn by_completion(levels: &[Matched]) -> Option<(Verdict, Criterion)> {
    let lost_all = |result: &LevelResult| result.requests.completed == 0 && result.lost_share() > 0.0;
    let only =
        |a: &LevelResult, b: &LevelResult| a.requests.completed > 0 && lost_all(b) && b.throughput() <= a.throughput();
    one_sided(levels, only).map(|verdict| (verdict, Criterion::Completion))
}

fn by_slo(ours: &[&LevelResult], theirs: &[&LevelResult]) -> Option<(Verdict, Criterion)> {
    let passed = |result: &&&LevelResult| result.slo.as_ref().is_some_and(|slo| slo.passed);
    let load = |result: &&LevelResult| result.load().unwrap_or(0.0);
    let heaviest_passed = |results: &[&LevelResult]| results.iter().take_while(passed).last().map(load);
    let lightest_missed = |results: &[&LevelResult]| results.iter().find(|result| !passed(result)).map(load);
    let outlasts = |a: &[&LevelResult], b: &[&LevelResult]| {
        heaviest_passed(a).zip(lightest_missed(b)).is_some_and(|(passed, missed)| passed >= missed)
    };
    let (is_ahead, is_behind) = (outlasts(ours, theirs), outlasts(theirs, ours));
    (is_ahead != is_behind).then_some((Verdict::ahead_if(is_ahead), Criterion::Slo))
}

/// Of two equal engines near their limit, one may be found overloaded by chance, so its latency must be longer too.
fn by_overload(levels: &[Matched]) -> Option<(Verdict, Criterion)> {
    let only = |a: &LevelResult, b: &LevelResult| {
        let times = Latency::EndToEnd.median_ms(a).zip(Latency::EndToEnd.median_ms(b));
        let kept_up = a.overload.is_none() && a.lost_share() <= b.lost_share() + COMPARABLE_LOSSES;
        kept_up && b.is_overloaded() && times.is_some_and(|(a, b)| b >= LARGE_GAP * a)
    };
    one_sided(levels, only).map(|verdict| (verdict, Criterion::Overload))
}

fn by_losses(levels: &[Matched]) -> Option<(Verdict, Criterion)> {
    let only = |a: &LevelResult, b: &LevelResult| {
        let gap = b.lost_share() - a.lost_share();
        gap >= MIN_LOSS_GAP && gap >= a.lost_share() && gap * b.requests.started as f64 >= MIN_LOST_REQUESTS
    };
    one_sided(levels, only).map(|verdict| (verdict, Criterion::Losses))
}

/// A gap, if `beats` holds at some level for one side and at none for the other.
fn one_sided(levels: &[Matched], beats: impl Fn(&LevelResult, &LevelResult) -> bool) -> Option<Verdict> {
    let is_ahead = levels.iter().any(|(a, b)| beats(a, b));
    let is_behind = levels.iter().any(|(a, b)| beats(b, a));
    (is_ahead != is_behind).then_some(Verdict::ahead_if(is_ahead))
}

pub fn throughput_ratio(levels: &[Matched]) -> Option<Estimate> {
    ratio(levels, &LevelResult::throughput, &|repeat| Some(repeat.output_tokens_per_s), edge_allowance(levels))
}

/// Over the levels at which the latency is steady on both. Where it is steady at none, the ratio has no interval.
fn latency_ratio(levels: &[Matched], latency: Latency) -> Option<Estimate> {
    let of = |levels: &[Matched]| {
        ratio(levels, &|result| latency.median_ms(result), &|repeat| latency.in_repeat(repeat), 0.0)
    };
    let steady: Vec<Matched> =
        levels.iter().copied().filter(|(a, b)| latency.is_steady(a) && latency.is_steady(b)).collect();
    if steady.is_empty() { of(levels).map(|ratio| Estimate { interval: None, ..ratio }) } else { of(&steady) }
}

/// The ratio of the two figures that the tables show. Its interval comes from the repeats that both completed.
fn ratio(
    levels: &[Matched],
    figure: &dyn Fn(&LevelResult) -> Option<f64>,
    in_repeat: &dyn Fn(&Repeat) -> Option<f64>,
    resolution: f64,
) -> Option<Estimate> {
    let log_ratio = |a: Option<f64>, b: Option<f64>| Some(a? / b?).filter(|ratio| ratio.is_normal()).map(f64::ln);
    let mut whole = Vec::new();
    let mut by_repeat: BTreeMap<u32, Vec<f64>> = BTreeMap::new();
    for (a, b) in levels {
        let Some(log) = log_ratio(figure(a), figure(b)) else { continue };
        whole.push(log);
        for ours in a.repeats.iter().filter(|repeat| repeat.complete) {
            let theirs = b.repeats.iter().find(|theirs| theirs.repeat == ours.repeat && theirs.complete);
            if let Some(log) = log_ratio(in_repeat(ours), theirs.and_then(in_repeat)) {
                by_repeat.entry(ours.repeat).or_default().push(log);
            }
        }
    }
    let geometric_mean = |logs: &Vec<f64>| (logs.iter().sum::<f64>() / logs.len() as f64).exp();
    let in_repeats: Vec<f64> =
        by_repeat.values().filter(|logs| logs.len() == whole.len()).map(geometric_mean).collect();
    let predicted = levels.iter().map(|(a, b)| a.prediction_error.hypot(b.prediction_error)).fold(0.0, f64::max);
    Estimate::of_ratio(geometric_mean(&whole), &in_repeats, resolution.hypot(predicted))
}

/// A window's edges may cut the two engines' rounds of requests differently, and may fall on either side of one token
/// of every stream. Both happen alike in each repeat. They are errors of token rates, and of no latency.
fn edge_allowance(levels: &[Matched]) -> f64 {
    let of = |result: &LevelResult| {
        let tokens = result.repeats.iter().map(|repeat| repeat.output_tokens_per_s * repeat.window_s);
        f64::from(result.peak_in_flight) / tokens.fold(1.0, f64::max)
    };
    let of_both = |(a, b): &Matched| of(a).hypot(of(b)) + (a.edge_error() - b.edge_error()).abs();
    levels.iter().map(of_both).fold(0.0, f64::max)
}
