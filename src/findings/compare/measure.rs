//! The change in each metric, and how far noise could account for it.
//!
//! Both runs are cut into the same sections, and the interval comes from how the change varies between them.
//! Latencies of consecutive requests are correlated, so an interval from single requests would be too narrow.

use super::change::{Change, ChangeVerdict, Measure, MeasuredLevel};
use super::losses;
use crate::findings::engine_level::EngineLevel;
use crate::findings::sections::Sections;
use crate::findings::stats::{self, NoInterval, Percentile, sectioning_margin, tail_log_margin};
use crate::findings::{Distribution, Estimate};
use crate::model::RequestRow;
use crate::time::Nanos;

/// Below this many requests a rate says little.
const MIN_REQUESTS: u64 = 7;

/// A latency without an interval leaves a regression open only if it rose by more than this. A p95 needs 90 requests,
/// and would otherwise make every short run inconclusive.
const MAX_UNJUDGED_RISE: f64 = 0.25;

/// An engine that is overloaded only afterwards has regressed if its median latency rose by this much too.
const MIN_OVERLOAD_RISE: f64 = 0.5;

/// A metric in one run.
struct SectionedValue {
    whole: f64,
    sections: Result<Vec<f64>, NoInterval>,
    /// For a latency of an open loop, the effective number of its samples.
    queueing_samples: Option<f64>,
}

/// The repeats, where both runs have as many and enough of them.
pub fn sections(before: &EngineLevel, after: &EngineLevel) -> Sections {
    if before.passes.len() == after.passes.len() {
        Sections::for_repeats(before.passes.len())
    } else {
        Sections::Quarters
    }
}

pub fn changes(before: &MeasuredLevel, after: &MeasuredLevel, threshold: f64) -> Vec<Change> {
    let sections = sections(before.engine_level, after.engine_level);
    let mut changes = Vec::new();
    for ((metric, old), (_, new)) in before.values(sections).into_iter().zip(after.values(sections)) {
        changes.extend(old.zip(new).and_then(|(old, new)| relative(metric, old, new, threshold)));
    }
    changes.push(losses::failed_share(before, after, sections, threshold));
    changes.extend(losses::stalled_share(before.result, after.result, threshold));
    changes
}

impl MeasuredLevel<'_> {
    fn values(&self, sections: Sections) -> [(Measure, Option<SectionedValue>); 9] {
        let result = self.result;
        let written = |request: &RequestRow| request.output_tokens.unwrap_or(0).into();
        let read = |request: &RequestRow| request.prompt_tokens().into();
        let p50: fn(&Distribution) -> Percentile = |all| all.p50;
        let p95: fn(&Distribution) -> Percentile = |all| all.p95;
        [
            (Measure::OutputTokensPerS, self.rate(&result.output_tokens_per_s, written, sections)),
            (Measure::InputTokensPerS, self.rate(&result.input_tokens_per_s, read, sections)),
            (Measure::RequestsPerS, self.rate(&result.requests_per_s, |_| 1.0, sections)),
            (Measure::TtftP50Ms, self.latency(&result.ttft_ms, RequestRow::ttft, p50, sections)),
            (Measure::TtftP95Ms, self.latency(&result.ttft_ms, RequestRow::ttft, p95, sections)),
            (Measure::TpotP50Ms, self.latency(&result.tpot_ms, RequestRow::tpot, p50, sections)),
            (Measure::TpotP95Ms, self.latency(&result.tpot_ms, RequestRow::tpot, p95, sections)),
            (Measure::EndToEndP50Ms, self.latency(&result.end_to_end_ms, RequestRow::end_to_end, p50, sections)),
            (Measure::EndToEndP95Ms, self.latency(&result.end_to_end_ms, RequestRow::end_to_end, p95, sections)),
        ]
    }

    /// For the sections, each request's amount is spread evenly over its life. Counted at one moment, a round of
    /// requests that ends at a section's edge would look like noise.
    fn rate(
        &self,
        rate: &Option<Estimate>,
        amount: fn(&RequestRow) -> f64,
        sections: Sections,
    ) -> Option<SectionedValue> {
        const PARTS: usize = 4;
        let (mut amounts, mut seconds) = (vec![0.0; sections.count()], vec![0.0; sections.count()]);
        for (position, (_, pass)) in self.engine_level.passes.iter().enumerate() {
            let length = (pass.window_end_ns - pass.window_start_ns).times(1.0 / PARTS as f64);
            for part in 0..PARTS {
                let section =
                    sections.index(position, self.engine_level.passes.len(), (part as f64 + 0.5) / PARTS as f64);
                let start = pass.window_start_ns + length.times(part as f64);
                seconds[section] += length.as_secs();
                for request in
                    self.engine_level.run.requests_of(pass).1.iter().filter(|request| !request.outcome.is_failure())
                {
                    let inside = request.last_seen().min(start + length) - request.start().max(start);
                    if inside > Nanos::ZERO {
                        amounts[section] +=
                            amount(request) * inside.as_secs() / (request.last_seen() - request.start()).as_secs();
                    }
                }
            }
        }
        let rates = amounts.iter().zip(&seconds).map(|(amount, seconds)| amount / seconds).collect();
        let is_enough = self.result.valid && self.result.requests.started >= MIN_REQUESTS;
        Some(SectionedValue {
            whole: rate.as_ref()?.value,
            sections: if is_enough { Ok(rates) } else { Err(NoInterval::TooFewSamples) },
            queueing_samples: None,
        })
    }

    fn latency(
        &self,
        distribution: &Option<Distribution>,
        of: fn(&RequestRow) -> Option<Nanos>,
        percentile: fn(&Distribution) -> Percentile,
        sections: Sections,
    ) -> Option<SectionedValue> {
        let distribution = distribution.as_ref()?;
        let whole = percentile(distribution);
        let mut times = vec![Vec::new(); sections.count()];
        for (section, position) in self.engine_level.sectioned(sections) {
            let request = &self.engine_level.run.requests[position];
            times[section].extend(of(request).filter(|_| request.counts_for_latency()).map(Nanos::as_millis));
        }
        let in_section = |times: Vec<f64>| Some(percentile(&stats::distribution(times)?).value);
        let sections = match whole.no_interval {
            Some(NoInterval::QueueGrowing) => Err(NoInterval::QueueGrowing),
            _ if whole.too_few_samples || !self.result.valid => Err(NoInterval::TooFewSamples),
            _ => times.into_iter().map(in_section).collect::<Option<_>>().ok_or(NoInterval::TooFewSamples),
        };
        let queueing_samples = self.result.users.is_none().then_some(distribution.effective_n);
        Some(SectionedValue { whole: whole.value, sections, queueing_samples })
    }
}

/// MeasuredLevel the width of the interval of the logarithm of after ÷ before.
fn log_margin(metric: Measure, before: &SectionedValue, after: &SectionedValue) -> Option<f64> {
    let (old, new) = (before.sections.as_ref().ok()?, after.sections.as_ref().ok()?);
    let pairs = old.iter().zip(new);
    // A rate can be 0 in a section, so its deviations are linear and not logarithms.
    let deviations: Vec<f64> = match metric.is_rate() {
        true => pairs.map(|(old, new)| new / after.whole - old / before.whole).collect(),
        false => pairs.map(|(old, new)| (new / after.whole).ln() - (old / before.whole).ln()).collect(),
    };
    let margin = sectioning_margin(0.0, &deviations)?;
    // A change in a queue's tail is largest in its rare long busy periods, which every section may have missed. So the
    // size of the change is known no better than the tail itself.
    let samples = before.queueing_samples.zip(after.queueing_samples).filter(|_| metric.is_tail());
    let unseen_share = samples.map_or(0.0, |(before, after)| tail_log_margin(0.95, before.min(after)).min(1.0));
    Some(margin.hypot(unseen_share * (after.whole / before.whole).ln()).min(20.0))
}

fn relative(metric: Measure, before: SectionedValue, after: SectionedValue, threshold: f64) -> Option<Change> {
    let ratio = Some(after.whole / before.whole).filter(|ratio| ratio.is_finite())?;
    let change = ratio - 1.0;
    let interval = match log_margin(metric, &before, &after) {
        // Nothing at all was served, and no noise accounts for that.
        _ if ratio == 0.0 => Some((-1.0, -1.0)),
        margin => margin.map(|margin| (ratio / margin.exp() - 1.0, ratio * margin.exp() - 1.0)),
    };
    // From here on a positive number is a change for the worse.
    let harm = if metric.is_rate() { -change } else { change };
    let harms = interval.map(|(low, high)| if metric.is_rate() { (-high, -low) } else { (low, high) });
    let is_growing = |value: &SectionedValue| value.sections == Err(NoInterval::QueueGrowing);
    let (verdict, may_be_worse) = match harms {
        Some((least, _)) if least > threshold => (ChangeVerdict::Worse, false),
        Some((_, most)) if most < -threshold => (ChangeVerdict::Better, false),
        Some((_, most)) if most > threshold => (ChangeVerdict::Unclear, true),
        Some(_) if harm < -threshold => (ChangeVerdict::Unclear, false),
        Some(_) => (ChangeVerdict::Same, false),
        None if is_growing(&after) && !is_growing(&before) && harm > MIN_OVERLOAD_RISE.max(threshold) => {
            (ChangeVerdict::Worse, false)
        }
        None if is_growing(&after) || is_growing(&before) => (ChangeVerdict::Unclear, harm > threshold),
        None => (ChangeVerdict::TooFewSamples, !metric.is_tail() || harm > MAX_UNJUDGED_RISE.max(threshold)),
    };
    Some(Change { metric, before: before.whole, after: after.whole, change, interval, verdict, may_be_worse })
}
