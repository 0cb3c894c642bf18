//! The change from one run to another: each metric with its interval, what differed in the set-up, and whether it
//! is a regression.

mod losses;
mod matching;
mod measure;
mod setup;

use serde::Serialize;

pub use matching::{Absence, Unmatched};
#[cfg(test)]
pub use measure::changes;
pub use measure::{Change, ChangeVerdict, Half, Measure};
pub use setup::Difference;

use self::matching::Matching;
use super::results::EngineLevel;
use super::sections::Sections;
use super::{Findings, WarningKind};
use crate::error::{Error, Result};
use crate::model::{Run, Status};
use crate::text::listed;

/// The doubts about one run that also make a comparison with it doubtful.
const CARRIED_OVER: [WarningKind; 12] = [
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

const NO_REPEATS: &str = "an engine can settle into another rhythm at each start, which these intervals leave out; \
                          to count that as noise, run both with --set window.repeats=3";

#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub run: &'a Run,
    pub findings: &'a Findings,
}

#[derive(Serialize)]
pub struct Comparison {
    pub before: String,
    pub after: String,
    pub threshold: f64,
    pub conclusion: Conclusion,
    pub regression: bool,
    /// Besides the changes that may be worse, why a regression cannot be ruled out.
    pub obstacles: Vec<Obstacle>,
    pub results: Vec<Pair>,
    pub unmatched: Vec<Unmatched>,
    pub differences: Vec<Difference>,
    pub warnings: Vec<String>,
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
}

/// One engine at one level, in both runs.
#[derive(Serialize)]
pub struct Pair {
    pub engine: String,
    pub label: String,
    pub changes: Vec<Change>,
    /// The requests that were still open when the drain ended, before and after. The failed share includes them.
    pub unanswered: (u64, u64),
}

impl Pair {
    pub fn is_worse(&self) -> bool {
        self.changes.iter().any(|change| change.verdict == ChangeVerdict::Worse)
    }
}

impl Comparison {
    pub fn of(before: Side, after: Side, threshold: f64) -> Result<Comparison> {
        let (old, new) = (&before.run.manifest, &after.run.manifest);
        let (old_engine_levels, new_engine_levels) = (EngineLevel::all(before.run), EngineLevel::all(after.run));
        let Matching { engines, levels, pairs, unmatched } =
            Matching::of((before, &old_engine_levels), (after, &new_engine_levels));
        let has_lost_level = unmatched.iter().any(|missing| missing.reason == Absence::LostAfter);
        if pairs.is_empty() && !has_lost_level {
            return Err(nothing_in_common(before.run, after.run));
        }
        let compare = |(a, b): &(Half, Half)| Pair {
            engine: either(a.engine_level.engine, b.engine_level.engine),
            label: either(&a.engine_level.label(), &b.engine_level.label()),
            changes: measure::changes(a, b, threshold),
            unanswered: (a.result.requests.unanswered, b.result.requests.unanswered),
        };
        let results: Vec<Pair> = pairs.iter().map(compare).collect();
        let engines: Vec<_> = engines.iter().map(|(a, b)| (&old.engines[*a], &new.engines[*b])).collect();
        let differences = setup::differences(old, new, &engines, &levels);
        let levels: Vec<_> = levels.iter().map(|(a, b)| (&old.levels[*a], &new.levels[*b])).collect();
        let mut warnings = setup::doubts(old, new, &engines, &levels);
        warnings.extend(left_out(&unmatched));
        warnings.extend(carried_over(before, after));
        let lacks_repeats =
            |(a, b): &(Half, Half)| measure::sections(a.engine_level, b.engine_level) == Sections::Quarters;
        let is_worse_by_interval = |pair: &Pair| {
            pair.changes.iter().any(|change| change.verdict == ChangeVerdict::Worse && !change.metric.is_share())
        };
        if results.iter().zip(&pairs).any(|(result, pair)| is_worse_by_interval(result) && lacks_repeats(pair)) {
            warnings.push(NO_REPEATS.into());
        }
        let obstacles = [
            (Obstacle::Unmatched, !unmatched.is_empty()),
            (Obstacle::DifferentRequests, setup::sent_different_requests(old, new, &levels)),
            (Obstacle::PartialRun, old.status == Status::Partial || new.status == Status::Partial),
            (Obstacle::SloMissed, pairs.iter().any(newly_misses_slo)),
            (Obstacle::LessWork, pairs.iter().any(|pair| did_less_work(pair, threshold))),
        ];
        let obstacles: Vec<Obstacle> = obstacles.iter().filter(|(_, holds)| *holds).map(|(which, _)| *which).collect();
        let regression = has_lost_level || results.iter().any(Pair::is_worse);
        let is_open = results.iter().flat_map(|pair| &pair.changes).any(|change| change.may_be_worse);
        let conclusion = if regression {
            Conclusion::Regression
        } else if is_open || !obstacles.is_empty() {
            Conclusion::Inconclusive
        } else {
            Conclusion::NoRegression
        };
        Ok(Comparison {
            before: before.run.path.display().to_string(),
            after: after.run.path.display().to_string(),
            threshold,
            conclusion,
            regression,
            obstacles,
            results,
            unmatched,
            differences,
            warnings,
        })
    }

    pub fn changes(&self) -> impl Iterator<Item = (&Pair, &Change)> {
        self.results.iter().flat_map(|pair| pair.changes.iter().map(move |change| (pair, change)))
    }

    /// The changes with that verdict.
    pub fn that_are(&self, verdict: ChangeVerdict) -> impl Iterator<Item = (&Pair, &Change)> {
        self.changes().filter(move |(_, change)| change.verdict == verdict)
    }
}

fn newly_misses_slo((before, after): &(Half, Half)) -> bool {
    before
        .result
        .slo
        .as_ref()
        .zip(after.result.slo.as_ref())
        .is_some_and(|(before, after)| before.passed && !after.passed)
}

fn did_less_work((before, after): &(Half, Half), threshold: f64) -> bool {
    let share = |half: &Half| {
        let counts = &half.result.requests;
        let not_sent = counts.outcomes.get(&crate::model::Outcome::NotSent).copied().unwrap_or(0);
        (counts.short + not_sent) as f64 / counts.started as f64
    };
    share(after) - share(before) > threshold
}

fn either(before: &str, after: &str) -> String {
    if before == after { before.to_owned() } else { format!("{before} → {after}") }
}

fn left_out(unmatched: &[Unmatched]) -> Vec<String> {
    let reasons = [
        (Absence::LostAfter, "planned after, and never measured"),
        (Absence::OnlyBefore, "measured only before, and so not compared"),
        (Absence::OnlyAfter, "measured only after, and so not compared"),
        (Absence::InNeither, "planned in both runs, and measured in neither"),
    ];
    let warning = |(reason, wording): (Absence, &str)| {
        let absent = unmatched.iter().filter(|absent| absent.reason == reason);
        let names: Vec<String> = absent.map(|absent| format!("{} at {}", absent.engine, absent.label)).collect();
        match names.len() {
            0 => None,
            1..=4 => Some(format!("{wording}: {}", names.join("; "))),
            count => Some(format!("{wording}: {}; and {} more", names[..3].join("; "), count - 3)),
        }
    };
    reasons.into_iter().filter_map(warning).collect()
}

fn carried_over(before: Side, after: Side) -> Vec<String> {
    let [before, after] = [before, after].map(|Side { run, findings }| {
        let doubts = findings.warnings.iter().filter(|warning| CARRIED_OVER.contains(&warning.code));
        doubts.map(|warning| warning.sentence(&run.manifest)).collect::<Vec<_>>()
    });
    let earlier =
        before.iter().map(|doubt| if after.contains(doubt) { doubt.clone() } else { format!("before, {doubt}") });
    earlier.chain(after.iter().filter(|doubt| !before.contains(doubt)).map(|doubt| format!("after, {doubt}"))).collect()
}

fn nothing_in_common(before: &Run, after: &Run) -> Error {
    let contents = |run: &Run| {
        let engines = listed(run.manifest.engines.iter().map(|engine| &engine.name));
        let levels = listed(run.manifest.levels.iter().take(6).map(|level| &level.label));
        format!("{} has {engines} at {levels}", run.path.display())
    };
    Error::input(format!(
        "no engine was measured at the same level in both runs: {}; {}",
        contents(before),
        contents(after)
    ))
    .help("run the same workload in both, and give the engines the same names, as in --engine NAME=URL")
}
