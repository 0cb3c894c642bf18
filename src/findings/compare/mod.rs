//! The change from one run to another: each metric with its interval, what differed in the set-up, and whether it
//! is a regression.

mod measure;
mod setup;

use serde::Serialize;

pub use measure::{Change, Measure, Verdict};
pub use setup::Difference;

use super::results::Cell;
use super::{Doubt, Findings};
use crate::engines::EngineRecord;
use crate::error::{Error, Result};
use crate::tables::Run;
use crate::text::listed;

/// The doubts about one run that also make a comparison with it doubtful.
const CARRIED_OVER: [Doubt; 8] = [
    Doubt::Simulated,
    Doubt::Partial,
    Doubt::EngineDied,
    Doubt::LostEvents,
    Doubt::ClientLimit,
    Doubt::Unfair,
    Doubt::ShortAnswers,
    Doubt::Unfinished,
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
    pub regression: bool,
    pub results: Vec<Pair>,
    pub differences: Vec<Difference>,
    pub warnings: Vec<String>,
}

/// One engine at one level, in both runs.
#[derive(Serialize)]
pub struct Pair {
    pub engine: String,
    pub label: String,
    pub changes: Vec<Change>,
}

impl Pair {
    pub fn is_worse(&self) -> bool {
        self.changes.iter().any(|change| change.verdict == Verdict::Worse)
    }
}

impl Comparison {
    pub fn of(before: Side, after: Side, threshold: f64) -> Result<Comparison> {
        let (old, new) = (&before.run.manifest, &after.run.manifest);
        let engines = partners(&old.engines, &new.engines, |engine| engine.name.clone());
        let levels = partners(&old.levels, &new.levels, |level| (level.experiment.clone(), level.label.clone()));
        let levels =
            if levels.is_empty() { partners(&old.levels, &new.levels, |level| level.label.clone()) } else { levels };
        let (old_cells, new_cells) = (Cell::all(before.run), Cell::all(after.run));
        let (mut results, mut paired) = (Vec::new(), Vec::new());
        for (level, engine) in levels.iter().flat_map(|level| engines.iter().map(move |engine| (level, engine))) {
            let cells = find(&old_cells, &old.engines[engine.0], level.0).zip(find(
                &new_cells,
                &new.engines[engine.1],
                level.1,
            ));
            let Some((a, b)) = cells else { continue };
            let Some(changes) = measure::changes((before, a), (after, b), threshold) else { continue };
            results.push(Pair { engine: either(a.engine, b.engine), label: either(&a.label(), &b.label()), changes });
            paired.push((a, b));
        }
        if results.is_empty() {
            return Err(nothing_in_common(before.run, after.run));
        }
        let engines: Vec<_> = engines.iter().map(|(a, b)| (&old.engines[*a], &new.engines[*b])).collect();
        let levels: Vec<_> = levels.iter().map(|(a, b)| (&old.levels[*a], &new.levels[*b])).collect();
        let mut warnings = setup::doubts(old, new, &engines, &levels);
        warnings.extend(left_out("before", &old_cells, |cell| paired.iter().any(|(a, _)| std::ptr::eq(*a, cell))));
        warnings.extend(left_out("after", &new_cells, |cell| paired.iter().any(|(_, b)| std::ptr::eq(*b, cell))));
        warnings.extend(carried_over(before, after));
        if results.iter().zip(&paired).any(|(pair, (a, b))| pair.is_worse() && measure::repeats(a, b).is_none()) {
            warnings.push(NO_REPEATS.into());
        }
        Ok(Comparison {
            before: before.run.folder.path.display().to_string(),
            after: after.run.folder.path.display().to_string(),
            threshold,
            regression: results.iter().any(Pair::is_worse),
            results,
            differences: setup::differences(old, new, &engines),
            warnings,
        })
    }

    /// The changes with that verdict.
    pub fn that_are(&self, verdict: Verdict) -> impl Iterator<Item = (&Pair, &Change)> {
        let all = self.results.iter().flat_map(|pair| pair.changes.iter().map(move |change| (pair, change)));
        all.filter(move |(_, change)| change.verdict == verdict)
    }
}

/// The places of the items with equal keys. Where each side has just one, they are partners whatever their keys.
fn partners<T, K: PartialEq>(before: &[T], after: &[T], key: impl Fn(&T) -> K) -> Vec<(usize, usize)> {
    if before.len() == 1 && after.len() == 1 {
        return vec![(0, 0)];
    }
    let mut pairs: Vec<(usize, usize)> = Vec::new();
    for (place, item) in before.iter().enumerate() {
        let is_free = |other: &usize| pairs.iter().all(|(_, taken)| taken != other);
        let partner = (0..after.len()).filter(is_free).find(|other| key(&after[*other]) == key(item));
        pairs.extend(partner.map(|other| (place, other)));
    }
    pairs
}

fn find<'a>(cells: &'a [Cell<'a>], engine: &EngineRecord, level: usize) -> Option<&'a Cell<'a>> {
    cells.iter().find(|cell| **cell.engine == *engine.name && cell.level as usize == level)
}

fn either(before: &str, after: &str) -> String {
    if before == after { before.to_owned() } else { format!("{before} → {after}") }
}

fn left_out(side: &str, cells: &[Cell], is_paired: impl Fn(&Cell) -> bool) -> Option<String> {
    let alone: Vec<String> = cells
        .iter()
        .filter(|cell| !is_paired(cell))
        .map(|cell| format!("{} at {}", cell.engine, cell.label()))
        .collect();
    let named = match alone.len() {
        0 => return None,
        1..=4 => alone.join("; "),
        count => format!("{}; and {} more", alone[..3].join("; "), count - 3),
    };
    Some(format!("measured only {side}, and so not compared: {named}"))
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
        format!("{} has {engines} at {levels}", run.folder.path.display())
    };
    Error::input(format!(
        "no engine was measured at the same level in both runs: {}; {}",
        contents(before),
        contents(after)
    ))
    .help("run the same workload in both, and give the engines the same names, as in --engine NAME=URL")
}
