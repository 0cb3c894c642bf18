//! The change in each metric, and how far noise could account for it.
//!
//! Both runs are cut into the same number of stretches, in order, and the interval comes from how the change varies
//! between them. Neighbouring requests share their luck, so single requests would claim too much.

use serde::Serialize;

use super::Side;
use crate::findings::flow::counts_for_latency;
use crate::findings::results::{Cell, RequestCounts};
use crate::findings::stats::{self, Percentile, Z_95, mean_and_error, t_95};
use crate::findings::{Distribution, Estimate, LevelResult};
use crate::tables::{PassRow, RequestRow};
use crate::time::Nanos;

const FEWEST_REPEATS: usize = 3;
const STRETCHES: usize = 6;

/// Below this many completed requests a rate says little.
const FEWEST_REQUESTS: u64 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    OutputTokensPerS,
    InputTokensPerS,
    RequestsPerS,
    TtftP50Ms,
    TtftP95Ms,
    TpotP50Ms,
    TpotP95Ms,
    EndToEndP50Ms,
    EndToEndP95Ms,
    FailedShare,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The whole interval lies beyond the threshold.
    Worse,
    Better,
    /// The change is within the threshold.
    Same,
    /// The change is beyond the threshold, and its interval reaches back within.
    Unclear,
    TooFewSamples,
}

#[derive(Serialize)]
pub struct Change {
    pub metric: Measure,
    pub before: f64,
    pub after: f64,
    /// After ÷ before − 1; for the failed share, after − before.
    pub change: f64,
    pub interval: Option<(f64, f64)>,
    pub verdict: Verdict,
}

/// One run's part in a pair.
struct Half<'a> {
    side: Side<'a>,
    cell: &'a Cell<'a>,
    result: &'a LevelResult,
}

/// A metric in one run.
struct Value {
    whole: f64,
    /// None with too few samples.
    stretches: Option<Vec<f64>>,
}

/// The number of whole repeats, where both runs have as many, and enough to be the stretches.
pub fn repeats(before: &Cell, after: &Cell) -> Option<usize> {
    let [before, after] = [before, after].map(|cell| cell.passes.iter().filter(|(_, pass)| pass.complete).count());
    (before == after && before >= FEWEST_REPEATS).then_some(before)
}

/// None where either run started no request.
pub fn changes(before: (Side, &Cell), after: (Side, &Cell), threshold: f64) -> Option<Vec<Change>> {
    let (before, after) = (Half::new(before.0, before.1)?, Half::new(after.0, after.1)?);
    let stretches = repeats(before.cell, after.cell).unwrap_or(STRETCHES);
    let (old, new) = (before.values(stretches), after.values(stretches));
    let relative =
        old.into_iter().zip(new).filter_map(|((metric, old), (_, new))| relative(metric, old?, new?, threshold));
    Some(relative.chain([failures(&before.result.requests, &after.result.requests, threshold)]).collect())
}

impl<'a> Half<'a> {
    fn new(side: Side<'a>, cell: &'a Cell<'a>) -> Option<Half<'a>> {
        let result = side.findings.result(cell.engine, cell.level).filter(|result| result.requests.started > 0)?;
        Some(Half { side, cell, result })
    }

    /// Those that the level's rates are of: an interrupted one only where no whole one exists.
    fn passes(&self) -> impl Iterator<Item = &(usize, &'a PassRow)> {
        let has_whole = self.cell.passes.iter().any(|(_, pass)| pass.complete);
        self.cell.passes.iter().filter(move |(_, pass)| pass.complete || !has_whole)
    }

    fn values(&self, stretches: usize) -> [(Measure, Option<Value>); 9] {
        let (result, flows) = (self.result, &self.side.findings.pass_flows);
        let requests = |pass| self.cell.run.requests_of(pass).1.iter().filter(|request| request.is_ok());
        let written = |place: usize, pass: &PassRow| {
            let (flow, start) = (&flows[place], pass.start_ns);
            (0..)
                .zip(&flow.tokens)
                .map(|(step, tokens)| (start + flow.step.times(f64::from(step) + 0.5), *tokens))
                .collect()
        };
        let read = |_, pass: &'a PassRow| {
            requests(pass)
                .filter_map(|request| Some((request.first_token_ns?, request.prompt_tokens().into())))
                .collect()
        };
        let ended = |_, pass: &'a PassRow| requests(pass).map(|request| (request.last_seen(), 1.0)).collect();
        let p50: fn(&Distribution) -> Percentile = |all| all.p50;
        let p95: fn(&Distribution) -> Percentile = |all| all.p95;
        [
            (Measure::OutputTokensPerS, self.rate(&result.output_tokens_per_s, written, stretches)),
            (Measure::InputTokensPerS, self.rate(&result.input_tokens_per_s, read, stretches)),
            (Measure::RequestsPerS, self.rate(&result.requests_per_s, ended, stretches)),
            (Measure::TtftP50Ms, self.latency(RequestRow::ttft, p50, stretches)),
            (Measure::TtftP95Ms, self.latency(RequestRow::ttft, p95, stretches)),
            (Measure::TpotP50Ms, self.latency(RequestRow::tpot, p50, stretches)),
            (Measure::TpotP95Ms, self.latency(RequestRow::tpot, p95, stretches)),
            (Measure::EndToEndP50Ms, self.latency(RequestRow::end_to_end, p50, stretches)),
            (Measure::EndToEndP95Ms, self.latency(RequestRow::end_to_end, p95, stretches)),
        ]
    }

    /// The windows are laid end to end, and each amount goes to the stretch in which its time falls.
    fn rate(
        &self,
        rate: &Option<Estimate>,
        amounts: impl Fn(usize, &'a PassRow) -> Vec<(Nanos, f64)>,
        stretches: usize,
    ) -> Option<Value> {
        let (mut sums, passes) = (vec![0.0; stretches], self.passes().count() as f64);
        for (number, (place, pass)) in self.passes().enumerate() {
            for (time, amount) in amounts(*place, pass).into_iter().filter(|(time, _)| pass.window().contains(time)) {
                let share = ((time - pass.window_start_ns).as_secs() / pass.window_seconds()).min(0.999_999);
                let stretch = ((number as f64 + share) / passes * stretches as f64) as usize;
                sums[stretch.min(stretches - 1)] += amount / pass.window_seconds();
            }
        }
        let is_enough = self.result.valid && self.result.requests.started >= FEWEST_REQUESTS;
        Some(Value { whole: rate.as_ref()?.value, stretches: is_enough.then_some(sums) })
    }

    fn latency(
        &self,
        of: fn(&RequestRow) -> Option<Nanos>,
        percentile: fn(&Distribution) -> Percentile,
        stretches: usize,
    ) -> Option<Value> {
        let timed = self.cell.measured().filter(|request| counts_for_latency(request));
        let times: Vec<f64> = timed.filter_map(of).map(Nanos::as_millis).collect();
        let of = |times: &[f64]| stats::distribution(times.iter().copied()).map(|all| percentile(&all));
        let edge = |stretch: usize| times.len() * stretch / stretches;
        let parts = (0..stretches).map(|stretch| Some(of(&times[edge(stretch)..edge(stretch + 1)])?.value));
        let whole = of(&times)?;
        let is_enough = self.result.valid && !whole.too_few_samples;
        Some(Value { whole: whole.value, stretches: parts.collect::<Option<_>>().filter(|_| is_enough) })
    }
}

/// The standard error of the logarithm of the ratio of two means, from paired values. It copes with zeros.
fn ratio_error(before: &[f64], after: &[f64]) -> Option<f64> {
    let (old_mean, new_mean) = (mean_and_error(before)?.0, mean_and_error(after)?.0);
    let residuals: Vec<f64> = before.iter().zip(after).map(|(old, new)| new / new_mean - old / old_mean).collect();
    mean_and_error(&residuals)?.1
}

fn relative(metric: Measure, before: Value, after: Value, threshold: f64) -> Option<Change> {
    let ratio = Some(after.whole / before.whole).filter(|ratio| ratio.is_finite())?;
    let margin =
        |(old, new): (Vec<f64>, Vec<f64>)| Some((ratio_error(&old, &new)? * t_95(old.len() as f64 - 1.0)).min(20.0));
    let interval = match before.stretches.zip(after.stretches) {
        // Nothing at all came of it, and no noise accounts for that.
        _ if ratio == 0.0 => Some((-1.0, -1.0)),
        stretches => stretches.and_then(margin).map(|margin| (ratio / margin.exp() - 1.0, ratio * margin.exp() - 1.0)),
    };
    let is_rate = matches!(metric, Measure::OutputTokensPerS | Measure::InputTokensPerS | Measure::RequestsPerS);
    let (risen, fallen) = if is_rate { (Verdict::Better, Verdict::Worse) } else { (Verdict::Worse, Verdict::Better) };
    let verdict = match interval {
        None => Verdict::TooFewSamples,
        Some((low, _)) if low > threshold => risen,
        Some((_, high)) if high < -threshold => fallen,
        Some(_) if (ratio - 1.0).abs() > threshold => Verdict::Unclear,
        Some(_) => Verdict::Same,
    };
    Some(Change { metric, before: before.whole, after: after.whole, change: ratio - 1.0, interval, verdict })
}

/// Newcombe's interval for a difference of two shares. Any rise beyond it is a regression, and so is a share beyond
/// the threshold where nothing failed before.
fn failures(before: &RequestCounts, after: &RequestCounts, threshold: f64) -> Change {
    let wilson = |counts: &RequestCounts| {
        let (n, z2) = (counts.started as f64, Z_95 * Z_95);
        let share = counts.failed as f64 / n;
        let (middle, spread) = (share + z2 / (2.0 * n), Z_95 * (share * (1.0 - share) / n + z2 / (4.0 * n * n)).sqrt());
        (share, share - (middle - spread) / (1.0 + z2 / n), (middle + spread) / (1.0 + z2 / n) - share)
    };
    let ((old, old_below, old_above), (new, new_below, new_above)) = (wilson(before), wilson(after));
    let change = new - old;
    let (low, high) = (change - new_below.hypot(old_above), change + new_above.hypot(old_below));
    let verdict = match () {
        () if low > 0.0 || (old == 0.0 && new > threshold) => Verdict::Worse,
        () if high < 0.0 => Verdict::Better,
        () if change.abs() > threshold => Verdict::Unclear,
        () => Verdict::Same,
    };
    Change { metric: Measure::FailedShare, before: old, after: new, change, interval: Some((low, high)), verdict }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Latencies whose stretches scatter by a tenth, and are `factor` times as long after.
    fn noisy_changes(factor: f64) -> Vec<Change> {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut value = |size: f64| {
            let draws =
                (0..STRETCHES).map(|_| size * (1.0 + 0.1 * random.sample::<f64, _>(rand_distr::StandardNormal)));
            let stretches: Vec<f64> = draws.collect();
            Value { whole: stretches.iter().sum::<f64>() / STRETCHES as f64, stretches: Some(stretches) }
        };
        (0..1000).map(|_| relative(Measure::TtftP50Ms, value(1.0), value(factor), 0.05).unwrap()).collect()
    }

    #[test]
    fn an_interval_holds_the_planted_change_about_95_times_in_100_and_noise_alone_rarely_fails_the_gate() {
        let holds = |change: &&Change| change.interval.is_some_and(|(low, high)| (low..=high).contains(&0.2));
        let held = noisy_changes(1.2).iter().filter(holds).count();
        let alarms = noisy_changes(1.0).iter().filter(|change| change.verdict == Verdict::Worse).count();
        assert!((925..=975).contains(&held) && alarms <= 15, "{held}, {alarms}");
    }

    #[test]
    fn the_interval_of_failures_is_that_of_newcombes_own_example() {
        // Newcombe 1998, Statistics in Medicine 17, table II (a): 56/70 − 48/80 is from 0.0524 to 0.3339.
        let counts = |failed, started| RequestCounts { failed, started, ..RequestCounts::default() };
        let Change { interval, verdict, .. } = failures(&counts(48, 80), &counts(56, 70), 0.05);
        let (low, high) = interval.unwrap();
        assert!((low - 0.0524).abs() < 1e-4 && (high - 0.3339).abs() < 1e-4, "{low}, {high}");
        assert_eq!([verdict, failures(&counts(3, 80), &counts(4, 80), 0.05).verdict], [Verdict::Worse, Verdict::Same]);
    }
}
