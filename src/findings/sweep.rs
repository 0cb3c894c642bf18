//! Levels that differ only in load, and how two engines compare over them, repeat by repeat.

use serde::Serialize;

use super::results::{LevelResult, Repeat};
use super::stats::Estimate;
use crate::tables::{CALIBRATION, LevelRecord, Run};

/// A smaller gap is not called real, however narrow its interval.
const LEAST_GAP: f64 = 1.03;

/// Two engines are called equal only if the interval rules out a gap of this size.
const LARGEST_TIE: f64 = 1.1;

/// One case of one experiment.
pub struct Sweep<'a> {
    pub first: &'a LevelRecord,
    /// From the lightest load up.
    pub levels: Vec<u32>,
    results: &'a [LevelResult],
    run: &'a Run,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ahead,
    Behind,
    /// No real difference.
    Equal,
    /// Too few repeats, or too much noise, to tell.
    Unclear,
}

impl<'a> Sweep<'a> {
    pub fn all(run: &'a Run, results: &'a [LevelResult]) -> Vec<Sweep<'a>> {
        let mut sweeps: Vec<Sweep> = Vec::new();
        for (record, level) in run.manifest.levels.iter().zip(0..) {
            if record.experiment == CALIBRATION || results.iter().all(|result| result.level != level) {
                continue;
            }
            let is_ours = |sweep: &&mut Sweep| {
                (&sweep.first.experiment, &sweep.first.case) == (&record.experiment, &record.case)
                    && sweep.first.users.is_some() == record.users.is_some()
            };
            match sweeps.iter_mut().find(is_ours) {
                Some(sweep) => sweep.levels.push(level),
                None => sweeps.push(Sweep { first: record, levels: vec![level], results, run }),
            }
        }
        let load = |level: &u32| run.manifest.level(*level).and_then(LevelRecord::load).unwrap_or(0.0);
        sweeps.iter_mut().for_each(|sweep| sweep.levels.sort_by(|a, b| load(a).total_cmp(&load(b))));
        sweeps
    }

    /// Those that measure speed. Beside a real sweep, a single level is there for some other question.
    pub fn of_speed(run: &'a Run, results: &'a [LevelResult]) -> Vec<Sweep<'a>> {
        let mut sweeps = Sweep::all(run, results);
        sweeps.retain(|Sweep { first, .. }| !first.overload && !first.unsalted && first.primed_tokens.is_none());
        let longest = sweeps.iter().map(|sweep| sweep.levels.len()).max().unwrap_or(0);
        sweeps.retain(|sweep| sweep.levels.len() >= longest.min(2));
        sweeps
    }

    pub fn name(&self) -> String {
        self.first.case.clone().unwrap_or_else(|| self.first.experiment.clone())
    }

    /// Those that took part, in the lineup's order.
    pub fn engines(&self) -> Vec<&'a str> {
        let names = self.run.manifest.engines.iter().map(|engine| engine.name.as_str());
        names.filter(|name| self.results_of(name).next().is_some()).collect()
    }

    pub fn result(&self, engine: &str, level: u32) -> Option<&'a LevelResult> {
        self.results.iter().find(|result| result.engine == engine && result.level == level && result.valid)
    }

    pub fn results_of(&self, engine: &str) -> impl Iterator<Item = &'a LevelResult> {
        self.levels.iter().filter_map(move |level| self.result(engine, *level))
    }
}

/// `a` over `b` in each repeat that both finished.
pub fn ratios(a: &LevelResult, b: &LevelResult, of: fn(&Repeat) -> Option<f64>) -> Vec<(u32, f64)> {
    let ratio = |ours: &Repeat| {
        let theirs = b.repeats.iter().find(|theirs| theirs.repeat == ours.repeat)?;
        let ratio = of(ours)? / of(theirs)?;
        (ours.complete && theirs.complete && ratio.is_normal()).then_some((ours.repeat, ratio))
    };
    a.repeats.iter().filter_map(ratio).collect()
}

pub fn paired(a: &LevelResult, b: &LevelResult, of: fn(&Repeat) -> Option<f64>) -> Option<Estimate> {
    let ratios: Vec<f64> = ratios(a, b, of).into_iter().map(|(_, ratio)| ratio).collect();
    Estimate::of_ratios(&ratios, resolution(a).hypot(resolution(b)))
}

/// A window's edge may fall on either side of one token of every stream, in the same way in each repeat.
pub fn resolution(result: &LevelResult) -> f64 {
    let tokens = result.repeats.iter().map(|repeat| repeat.output_tokens_per_s * repeat.window_s).fold(0.0, f64::max);
    f64::from(result.peak_in_flight) / tokens.max(1.0)
}

/// What a ratio in which more is better says of its numerator.
pub fn verdict(ratio: &Estimate) -> Verdict {
    match ratio.interval {
        Some((low, _)) if low > 1.0 && ratio.value >= LEAST_GAP => Verdict::Ahead,
        Some((_, high)) if high < 1.0 && ratio.value <= 1.0 / LEAST_GAP => Verdict::Behind,
        Some((low, high)) if low > 1.0 / LARGEST_TIE && high < LARGEST_TIE => Verdict::Equal,
        _ => Verdict::Unclear,
    }
}

impl Verdict {
    pub fn is_gap(self) -> bool {
        matches!(self, Verdict::Ahead | Verdict::Behind)
    }
}
