//! Matches the engines and levels of two runs, and lists those without a match.

use serde::Serialize;

use super::change::MeasuredLevel;
use crate::model::{LevelRecord, LevelRole, Manifest};

/// An engine at a level that was measured in only one run, or in neither.
#[derive(Debug, Serialize)]
pub struct Unmatched {
    pub engine: String,
    pub label: String,
    pub reason: Absence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Absence {
    /// The first run measured it. The second planned it and never measured it, which is a regression.
    LostAfter,
    OnlyBefore,
    OnlyAfter,
    /// Both planned it.
    InNeither,
}

pub struct Matching<'a> {
    /// Positions in the two manifests' lists.
    pub engines: Vec<(usize, usize)>,
    pub levels: Vec<(usize, usize)>,
    pub pairs: Vec<(MeasuredLevel<'a>, MeasuredLevel<'a>)>,
    pub unmatched: Vec<Unmatched>,
}

impl<'a> Matching<'a> {
    pub fn of(
        old: &Manifest,
        new: &Manifest,
        mut old_levels: Vec<MeasuredLevel<'a>>,
        mut new_levels: Vec<MeasuredLevel<'a>>,
    ) -> Matching<'a> {
        let engines = partners(&old.engines, &new.engines, |engine| engine.name.clone());
        let mut levels = matching_levels(old, new);
        let place = new.order_by_load();
        levels.sort_by_key(|(_, level)| place(*level as u32));
        let (mut pairs, mut unmatched) = (Vec::new(), Vec::new());
        for (old_level, new_level) in levels.iter().copied() {
            for (old_engine, new_engine) in engines.iter().copied() {
                let (engine, level) = (&new.engines[new_engine].name, &new.levels[new_level]);
                let was = take(&mut old_levels, &old.engines[old_engine].name, old_level);
                let is = take(&mut new_levels, engine, new_level);
                // In a search, each engine plays only the levels that it needs.
                let is_search = level.slo.as_ref().is_some_and(|slo| slo.search);
                let reason = match (was, is) {
                    (Some(was), Some(is)) => {
                        pairs.push((was, is));
                        continue;
                    }
                    (None, None) if is_search => continue,
                    (None, None) => Absence::InNeither,
                    (Some(_), None) if is_search && new.status == crate::model::Status::Complete => Absence::OnlyBefore,
                    (Some(_), None) => Absence::LostAfter,
                    (None, Some(_)) => Absence::OnlyAfter,
                };
                unmatched.push(Unmatched { engine: engine.clone(), label: level.label.clone(), reason });
            }
        }
        for (candidates, reason) in [(old_levels, Absence::OnlyBefore), (new_levels, Absence::OnlyAfter)] {
            // A matrix's entry that did not start is planned, and is not among the engines.
            let is_lost =
                |name: &str| reason == Absence::OnlyBefore && new.is_in_a_matrix(name) && new.engine(name).is_none();
            let alone = |measured: MeasuredLevel| Unmatched {
                engine: measured.result.engine.clone(),
                label: measured.result.label.clone(),
                reason: if is_lost(&measured.result.engine) { Absence::LostAfter } else { reason },
            };
            unmatched.extend(candidates.into_iter().map(alone));
        }
        Matching { engines, levels, pairs, unmatched }
    }
}

fn take<'a>(candidates: &mut Vec<MeasuredLevel<'a>>, engine: &str, level: usize) -> Option<MeasuredLevel<'a>> {
    let position = candidates.iter().position(|measured| {
        **measured.engine_level.engine == *engine && measured.engine_level.level as usize == level
    })?;
    Some(candidates.remove(position))
}

/// By experiment and label, or failing that by label alone.
fn matching_levels(old: &Manifest, new: &Manifest) -> Vec<(usize, usize)> {
    let by = |key: fn(&LevelRecord) -> (String, String)| {
        let mut pairs = partners(&old.levels, &new.levels, key);
        pairs.retain(|(a, b)| {
            old.role(*a as u32) != LevelRole::Calibration && new.role(*b as u32) != LevelRole::Calibration
        });
        pairs
    };
    let exact = by(|level| (level.experiment.clone(), level.label.clone()));
    if exact.is_empty() { by(|level| (String::new(), level.label.clone())) } else { exact }
}

/// The positions of the items with equal keys. Where each side has just one, they are partners whatever their keys.
fn partners<T, K: PartialEq>(before: &[T], after: &[T], key: impl Fn(&T) -> K) -> Vec<(usize, usize)> {
    if before.len() == 1 && after.len() == 1 {
        return vec![(0, 0)];
    }
    let mut pairs: Vec<(usize, usize)> = Vec::new();
    for (position, item) in before.iter().enumerate() {
        let is_free = |other: &usize| pairs.iter().all(|(_, taken)| taken != other);
        let partner = (0..after.len()).filter(is_free).find(|other| key(&after[*other]) == key(item));
        pairs.extend(partner.map(|other| (position, other)));
    }
    pairs
}
