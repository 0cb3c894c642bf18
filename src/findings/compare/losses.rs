//! The change in what an engine did not serve: requests that failed or went unanswered, and time in stalls.

use super::change::{Change, ChangeVerdict, Measure, MeasuredLevel};
use crate::findings::LevelResult;
use crate::findings::sections::Sections;
use crate::findings::stalls::NOTABLE_SHARE;
use crate::findings::stats::{Z_95, sectioning_margin};
use crate::model::RequestRow;

/// A request that was cut off after this many times the slowest completed one's time was not merely unfinished.
const OVERDUE_FACTOR: f64 = 2.0;

/// One run's lost requests.
struct Losses {
    lost: f64,
    started: f64,
    /// The mean number of lost requests in a row.
    burst: f64,
    /// The lost share in each section.
    sections: Vec<f64>,
}

impl Losses {
    fn of(measured: &MeasuredLevel, sections: Sections) -> Losses {
        let mut counts = vec![(0.0, 0.0); sections.count()];
        let run = measured.engine_level.run;
        let is_complete = |request: &RequestRow| {
            measured.engine_level.passes.iter().any(|(_, pass)| pass.repeat == request.repeat && pass.complete)
        };
        let (mut bursts, mut was_lost) = (0.0, false);
        for (section, position) in measured.engine_level.sectioned(sections) {
            let request = &run.requests[position];
            let is_lost = request.outcome.is_failure() || (request.was_cut_off() && is_complete(request));
            bursts += f64::from(is_lost && !was_lost);
            was_lost = is_lost;
            counts[section].0 += f64::from(is_lost);
            counts[section].1 += 1.0;
        }
        let counted = &measured.result.requests;
        let lost = (counted.failed + counted.unanswered) as f64;
        Losses {
            lost,
            burst: if bursts > 0.0 { lost / bursts } else { 1.0 },
            started: counted.started as f64,
            sections: counts.into_iter().map(|(lost, started)| lost / f64::max(started, 1.0)).collect(),
        }
    }

    fn share(&self) -> f64 {
        self.lost / self.started
    }

    /// How far Wilson's interval reaches below the share, and above it.
    fn wilson_margins(&self, variance_factor: f64) -> (f64, f64) {
        let (n, share, z2) = (self.started / variance_factor, self.share(), Z_95 * Z_95);
        let middle = (share + z2 / (2.0 * n)) / (1.0 + z2 / n);
        let spread = Z_95 * (share * (1.0 - share) / n + z2 / (4.0 * n * n)).sqrt() / (1.0 + z2 / n);
        (share - (middle - spread), middle + spread - share)
    }
}

/// Newcombe's interval for a difference of two shares. The factor is 1 if requests fail independently.
fn newcombe(before: &Losses, after: &Losses, variance_factor: f64) -> (f64, f64) {
    let (old_below, old_above) = before.wilson_margins(variance_factor);
    let (new_below, new_above) = after.wilson_margins(variance_factor);
    let change = after.share() - before.share();
    (change - new_below.hypot(old_above), change + new_above.hypot(old_below))
}

/// Failures come in bursts, so the interval allows for their length, and also holds the interval from the sections.
/// One burst is still enough for a regression: any rise counts that independent requests would not show by chance.
pub fn failed_share(before: &MeasuredLevel, after: &MeasuredLevel, sections: Sections, threshold: f64) -> Change {
    let (old, new) = (Losses::of(before, sections), Losses::of(after, sections));
    let change = new.share() - old.share();
    let (independent_low, _) = newcombe(&old, &new, 1.0);
    // Bursts of geometric length multiply the variance of a count by this.
    let (bursty_low, bursty_high) = newcombe(&old, &new, 2.0 * old.burst.max(new.burst) - 1.0);
    let in_sections: Vec<f64> = old.sections.iter().zip(&new.sections).map(|(old, new)| new - old).collect();
    let margin = sectioning_margin(change, &in_sections).unwrap_or(0.0);
    let (low, high) = (bursty_low.min(change - margin).max(-1.0), bursty_high.max(change + margin).min(1.0));
    let failed_after = after.result.requests.failed as f64 / new.started;
    let is_new = old.lost == 0.0 && (failed_after > threshold || independent_low > 0.0);
    let is_worse = low > 0.0 || is_new || (independent_low > 0.0 && change > threshold) || newly_hangs(before, after);
    let may_be_worse = !is_worse && change > 0.0 && (high > threshold || independent_low > 0.0);
    let verdict = if is_worse {
        ChangeVerdict::Worse
    } else if high < 0.0 {
        ChangeVerdict::Better
    } else if may_be_worse || change.abs() > threshold || (old.lost == 0.0 && new.lost > 0.0) {
        ChangeVerdict::Unclear
    } else {
        ChangeVerdict::Same
    };
    let (before, after) = (old.share(), new.share());
    Change { metric: Measure::FailedShare, before, after, change, interval: Some((low, high)), verdict, may_be_worse }
}

/// A closed loop's user whose request hangs sends no other, so the share of such requests is always small.
fn newly_hangs(before: &MeasuredLevel, after: &MeasuredLevel) -> bool {
    let slowest_ms = |measured: &MeasuredLevel| measured.result.end_to_end_ms.as_ref().map_or(0.0, |all| all.max);
    let limit_ms = OVERDUE_FACTOR * slowest_ms(before).max(slowest_ms(after));
    let hangs = |measured: &MeasuredLevel| {
        let is_overdue = |request: &RequestRow| {
            request.was_cut_off() && (request.last_seen() - request.start()).as_millis() > limit_ms
        };
        let mut complete = measured.engine_level.passes.iter().map(|(_, pass)| *pass).filter(|pass| pass.complete);
        complete.any(|pass| {
            measured
                .engine_level
                .run
                .requests_of(pass)
                .1
                .iter()
                .any(|request| pass.is_answerable_for(request) && is_overdue(request))
        })
    };
    hangs(after) && !hangs(before)
}

/// None where neither run stalled. A stall is not sampling noise, so its change has no interval.
pub fn stalled_share(before: &LevelResult, after: &LevelResult, threshold: f64) -> Option<Change> {
    let [before, after] = [before, after].map(|result| result.stalls.as_ref().map_or(0.0, |stalls| stalls.share));
    let change = after - before;
    let threshold = threshold.max(NOTABLE_SHARE);
    let verdict = if change > threshold {
        ChangeVerdict::Worse
    } else if change < -threshold {
        ChangeVerdict::Better
    } else {
        ChangeVerdict::Same
    };
    let metric = Measure::StalledShare;
    (before + after > 0.0).then_some(Change {
        metric,
        before,
        after,
        change,
        interval: None,
        verdict,
        may_be_worse: false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_of_independent_failures_is_that_of_newcombes_own_example() {
        // Newcombe 1998, Statistics in Medicine 17, table II (a): 56/70 − 48/80 is from 0.0524 to 0.3339.
        let losses = |lost, started| Losses { lost, started, burst: 1.0, sections: Vec::new() };
        let (low, high) = newcombe(&losses(48.0, 80.0), &losses(56.0, 70.0), 1.0);
        assert!((low - 0.0524).abs() < 1e-4 && (high - 0.3339).abs() < 1e-4, "{low}, {high}");
    }
}
