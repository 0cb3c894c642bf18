//! The change from one run to another: each metric with its interval, and whether it is a regression.

mod change;
mod confounders;
mod losses;
mod matching;
mod measure;

use serde::Serialize;

pub use change::{Change, ChangeVerdict, Measure, MeasuredLevel};
pub use confounders::Confounder;
pub use matching::{Absence, Unmatched};
#[cfg(test)]
pub use measure::changes;

use self::matching::Matching;
use super::Findings;
use super::engine_level::EngineLevel;
use super::gaps::{self, Gap};
use super::prediction::{self, PredictionError};
use super::sections::Sections;
use super::warnings::{Warning, WarningKind};
use crate::model::{LevelRole, Status};

const CARRIED_OVER: [WarningKind; 15] = [
    WarningKind::Predicted,
    WarningKind::RateLimited,
    WarningKind::SpeculationOnRandomWords,
    WarningKind::ShortWindow,
    WarningKind::Stalled,
    WarningKind::Overloaded,
    WarningKind::Drift,
    WarningKind::Simulated,
    WarningKind::Partial,
    WarningKind::EngineDied,
    WarningKind::LostEvents,
    WarningKind::ClientLimit,
    WarningKind::Unfair,
    WarningKind::ShortAnswers,
    WarningKind::Unfinished,
];

#[derive(Serialize)]
pub struct Comparison {
    pub before: String,
    pub after: String,
    pub threshold: f64,
    pub conclusion: Conclusion,
    pub regression: bool,
    /// Besides the changes that may be worse, why a regression cannot be ruled out.
    pub obstacles: Vec<Obstacle>,
    pub results: Vec<LevelChanges>,
    pub unmatched: Vec<Unmatched>,
    pub gaps: Vec<RunGap>,
    /// Empty unless one run is a prediction and the other a measurement.
    pub prediction_errors: Vec<PredictionError>,
    #[serde(skip)]
    pub confounders: Vec<Confounder>,
    /// A figure is worse by an interval that comes from the quarters of a window, and not from repeats.
    #[serde(skip)]
    pub is_worse_without_repeats: bool,
    /// Each position in the first manifest's list, with its position in the second's.
    #[serde(skip)]
    pub matched_engines: Vec<(usize, usize)>,
    #[serde(skip)]
    pub matched_levels: Vec<(usize, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Conclusion {
    Regression,
    NoRegression,
    Inconclusive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    /// An engine or a level was not measured in both runs.
    Unmatched,
    DifferentRequests,
    PartialRun,
    /// The second run misses an SLO that the first met.
    SloMissed,
    /// More answers were shorter than planned, or more requests were not sent, which is less work.
    LessWork,
    /// A host refused requests with HTTP 429, so a level shows that limit.
    RateLimited,
    /// One run, or both, are predictions.
    Predicted,
}

/// One engine at one level, in both runs.
#[derive(Serialize)]
pub struct LevelChanges {
    pub engine: String,
    pub label: String,
    pub changes: Vec<Change>,
    /// The requests that were still open when the drain ended, before and after. The failed share includes them.
    pub unanswered: (u64, u64),
    /// The engine's name and the level's number, before and after.
    #[serde(skip)]
    pub sides: [(String, u32); 2],
}

/// The difference between one engine's mean requests in the two runs. Its `slower` and `faster` are `before` or `after`.
#[derive(Serialize)]
pub struct RunGap {
    pub engine: String,
    pub label: String,
    #[serde(flatten)]
    pub gap: Gap,
    #[serde(skip)]
    pub is_after_slower: bool,
    #[serde(skip)]
    pub sides: [(String, u32); 2],
}

impl RunGap {
    fn of(pair: &LevelChanges, runs: [&Findings; 2]) -> Option<RunGap> {
        let times = |side: usize| {
            let (engine, level) = &pair.sides[side];
            runs[side].result(engine, *level).filter(|result| gaps::shows_speed(result))?;
            runs[side].times_of(engine, *level)
        };
        let (before, after) = (times(0)?, times(1)?);
        let worse = Gap::between(after, before);
        let is_after_slower = worse.is_some();
        let (slower, faster) = if is_after_slower { ("after", "before") } else { ("before", "after") };
        let gap = worse.or_else(|| Gap::between(before, after))?;
        Some(RunGap {
            engine: pair.engine.clone(),
            label: pair.label.clone(),
            gap: Gap { level: after.level, slower: slower.into(), faster: faster.into(), ..gap },
            is_after_slower,
            sides: pair.sides.clone(),
        })
    }
}

impl LevelChanges {
    pub fn is_worse(&self) -> bool {
        self.changes.iter().any(|change| change.verdict == ChangeVerdict::Worse)
    }
}

impl Comparison {
    /// None if no engine was measured at the same level in both runs.
    pub fn of(before: &Findings, after: &Findings, threshold: f64) -> Option<Comparison> {
        let (old, new) = (&before.run.manifest, &after.run.manifest);
        let (old_levels, new_levels) = (EngineLevel::all(&before.run), EngineLevel::all(&after.run));
        let Matching { engines, levels, pairs, unmatched } =
            Matching::of(old, new, measured(before, &old_levels), measured(after, &new_levels));
        let has_lost_level = unmatched.iter().any(|missing| missing.reason == Absence::LostAfter);
        if pairs.is_empty() && !has_lost_level {
            return None;
        }
        let compare = |(a, b): &(MeasuredLevel, MeasuredLevel)| LevelChanges {
            engine: either(&a.result.engine, &b.result.engine),
            label: either(&a.result.label, &b.result.label),
            changes: unless_rate_limited(measure::changes(a, b, threshold), a, b),
            unanswered: (a.result.requests.unanswered, b.result.requests.unanswered),
            sides: [a, b].map(|side| (side.result.engine.clone(), side.result.level)),
        };
        let results: Vec<LevelChanges> = pairs.iter().map(compare).collect();
        let engine_records: Vec<_> = engines.iter().map(|(a, b)| (&old.engines[*a], &new.engines[*b])).collect();
        let level_records: Vec<_> = levels.iter().map(|(a, b)| (&old.levels[*a], &new.levels[*b])).collect();
        let mut confounders = confounders::find(old, new, &engine_records, &level_records);
        let lacks_repeats = |(a, b): &(MeasuredLevel, MeasuredLevel)| {
            measure::sections(a.engine_level, b.engine_level) == Sections::Quarters
        };
        let is_worse_by_interval = |pair: &LevelChanges| {
            pair.changes.iter().any(|change| change.verdict == ChangeVerdict::Worse && !change.metric.is_share())
        };
        let is_worse_without_repeats =
            results.iter().zip(&pairs).any(|(result, pair)| is_worse_by_interval(result) && lacks_repeats(pair));
        let is_predicted = old.prediction.is_some() || new.prediction.is_some();
        let forecasts: Vec<_> = (pairs.iter())
            .filter_map(|(a, b)| {
                let (prediction, predicted, run, measured) = match (&old.prediction, &new.prediction) {
                    (Some(prediction), None) => (prediction, a.result, &after.run, b.result),
                    (None, Some(prediction)) => (prediction, b.result, &before.run, a.result),
                    _ => return None,
                };
                Some((prediction.forecast(&predicted.engine, predicted.level)?, run, measured))
            })
            .collect();
        confounders
            .extend(forecasts.iter().filter_map(|(forecast, run, it)| confounders::other_slots(forecast, run, it)));
        let obstacles = [
            (Obstacle::Predicted, is_predicted),
            (Obstacle::Unmatched, !unmatched.is_empty()),
            (Obstacle::DifferentRequests, confounders.contains(&Confounder::Requests)),
            (Obstacle::PartialRun, old.status == Status::Partial || new.status == Status::Partial),
            (Obstacle::SloMissed, pairs.iter().any(newly_misses_slo)),
            (Obstacle::LessWork, pairs.iter().any(|pair| did_less_work(pair, threshold))),
            (
                Obstacle::RateLimited,
                pairs.iter().any(|(a, b)| a.result.is_rate_limited() || b.result.is_rate_limited()),
            ),
        ];
        let obstacles: Vec<Obstacle> = obstacles.iter().filter(|(_, holds)| *holds).map(|(which, _)| *which).collect();
        let regression = !is_predicted && (has_lost_level || results.iter().any(LevelChanges::is_worse));
        let is_open = results.iter().flat_map(|pair| &pair.changes).any(|change| change.may_be_worse);
        let conclusion = if regression {
            Conclusion::Regression
        } else if is_open || !obstacles.is_empty() {
            Conclusion::Inconclusive
        } else {
            Conclusion::NoRegression
        };
        Some(Comparison {
            before: before.run.path.display().to_string(),
            after: after.run.path.display().to_string(),
            threshold,
            conclusion,
            regression,
            obstacles,
            gaps: results.iter().filter_map(|pair| RunGap::of(pair, [before, after])).collect(),
            prediction_errors: forecasts
                .iter()
                .flat_map(|(forecast, _, it)| prediction::errors(forecast, it))
                .collect(),
            results,
            unmatched,
            confounders,
            is_worse_without_repeats,
            matched_engines: engines,
            matched_levels: levels,
        })
    }

    pub fn changes(&self) -> impl Iterator<Item = (&LevelChanges, &Change)> {
        self.results.iter().flat_map(|pair| pair.changes.iter().map(move |change| (pair, change)))
    }

    /// The changes with that verdict.
    pub fn that_are(&self, verdict: ChangeVerdict) -> impl Iterator<Item = (&LevelChanges, &Change)> {
        self.changes().filter(move |(_, change)| change.verdict == verdict)
    }
}

/// Under a host's rate limit, a change says nothing of the engine. Requests that it lost in other ways still count.
fn unless_rate_limited(mut changes: Vec<Change>, before: &MeasuredLevel, after: &MeasuredLevel) -> Vec<Change> {
    if before.result.is_rate_limited() || after.result.is_rate_limited() {
        let counts = &after.result.requests;
        let has_other_losses = counts.failed + counts.unanswered > counts.rate_limited;
        for change in &mut changes {
            let is_own_loss = change.metric == Measure::FailedShare && has_other_losses;
            match change.verdict {
                ChangeVerdict::Worse if is_own_loss => {}
                ChangeVerdict::Worse | ChangeVerdict::Better => change.verdict = ChangeVerdict::Unclear,
                _ => {}
            }
        }
    }
    changes
}

fn newly_misses_slo((before, after): &(MeasuredLevel, MeasuredLevel)) -> bool {
    before
        .result
        .slo
        .as_ref()
        .zip(after.result.slo.as_ref())
        .is_some_and(|(before, after)| before.passed && !after.passed)
}

fn did_less_work((before, after): &(MeasuredLevel, MeasuredLevel), threshold: f64) -> bool {
    let share = |measured: &MeasuredLevel| {
        let counts = &measured.result.requests;
        let not_sent = counts.outcomes.get(&crate::model::Outcome::NotSent).copied().unwrap_or(0);
        (counts.short + not_sent) as f64 / counts.started as f64
    };
    share(after) - share(before) > threshold
}

fn either(before: &str, after: &str) -> String {
    if before == after { before.to_owned() } else { format!("{before} → {after}") }
}

/// The warnings about a run that also put a comparison with it in doubt.
pub fn relevant_warnings(findings: &Findings) -> Vec<Warning> {
    findings.warnings().iter().filter(|warning| CARRIED_OVER.contains(&warning.problem.kind())).cloned().collect()
}

/// The levels of a run that can be compared.
fn measured<'a>(findings: &'a Findings, engine_levels: &'a [EngineLevel<'a>]) -> Vec<MeasuredLevel<'a>> {
    let measured = |engine_level: &'a EngineLevel<'a>| {
        let result = findings.result(engine_level.engine, engine_level.level)?;
        let is_compared = result.requests.started > 0 && engine_level.role() != LevelRole::Calibration;
        is_compared.then_some(MeasuredLevel { engine_level, result })
    };
    engine_levels.iter().filter_map(measured).collect()
}
