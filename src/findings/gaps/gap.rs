//! The difference between two mean requests, in parts that add up to it.

use serde::Serialize;

use super::level_times::LevelTimes;
use super::time_split::{Evidence, Part, PartTime, TimeSplit, ms_in};
use crate::findings::results::{LevelResult, result_of};
use crate::findings::stats::Estimate;
use crate::findings::steps::ClassTimes;
use crate::model::{LevelRole, Run};

/// The least ratio of two times that is explained: with an interval from repeats, with one from the quarters of a
/// window, and with none that confirms it.
const MIN_RATIO_WITH_REPEATS: f64 = 1.05;
const MIN_RATIO_WITH_QUARTERS: f64 = 1.15;
const MIN_RATIO_ALONE: f64 = 1.5;

/// The low end of an interval must reach this. A run has many levels, so one that barely clears 1 is often chance.
const MIN_SURE_RATIO: f64 = 1.02;

/// The same for one class's time over the rest of the model's. A change in the machine's speed mostly cancels in that,
/// though it slows operators that are bound by memory somewhat more than others.
const MIN_SURE_CLASS_RATIO: f64 = 1.15;

/// Of the difference. A smaller part is rounding.
const MIN_PART: f64 = 1e-6;

#[derive(Clone, Debug, Serialize)]
pub struct Gap {
    pub level: u32,
    pub slower: String,
    pub faster: String,
    /// The mean request's time.
    pub slower_ms: f64,
    pub faster_ms: f64,
    /// Whether repeats show that the difference is beyond noise.
    pub confirmed: bool,
    /// Whether repeats show that the largest part, a class of operators, takes more of the slower engine's model.
    pub class_confirmed: bool,
    pub evidence: Evidence,
    /// The largest first. By class if both engines' operators were timed, and else the same as `stages`.
    pub parts: Vec<PartTime>,
    pub stages: Vec<PartTime>,
    /// Of the slower engine and the faster. Without probes it is the time between tokens.
    pub decode_step_ms: Option<(f64, f64)>,
}

/// Each engine against the fastest of its level.
pub fn find(run: &Run, times: &[LevelTimes], results: &[LevelResult]) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for level in times.chunk_by(|a, b| a.level == b.level) {
        let is_usable = |times: &&LevelTimes| result_of(results, &times.engine, times.level).is_some_and(shows_speed);
        let usable = || level.iter().filter(is_usable);
        let Some(fastest) = usable().min_by(|a, b| a.by_client.total_ms.total_cmp(&b.by_client.total_ms)) else {
            continue;
        };
        gaps.extend(usable().filter_map(|other| Gap::between(other, fastest)));
    }
    // A study's one pass with operators only explains a gap. Its repeats at the same load say whether there is one.
    let (mut explained, mut gaps): (Vec<Gap>, Vec<Gap>) =
        gaps.into_iter().partition(|gap| run.manifest.role(gap.level) == LevelRole::Operators);
    explained.retain_mut(|gap| {
        let twin = gaps.iter().find(|other| other.is_repeated_by(gap, run));
        gap.confirmed = twin.is_some_and(|twin| twin.confirmed);
        twin.is_some() || times.iter().all(|times| run.manifest.role(times.level) == LevelRole::Operators)
    });
    gaps.extend(explained);
    gaps
}

pub fn shows_speed(result: &LevelResult) -> bool {
    result.valid && !result.is_rate_limited()
}

impl Gap {
    /// None unless `slower` is the slower by more than noise would explain.
    pub fn between(slower: &LevelTimes, faster: &LevelTimes) -> Option<Gap> {
        let ratio = slower.by_client.total_ms / faster.by_client.total_ms;
        let sections = slower.section_ms.iter().zip(&faster.section_ms);
        let ratios: Vec<f64> = sections.filter_map(|(slower, faster)| Some((*slower)? / (*faster)?)).collect();
        let interval = Estimate::of_ratio(ratio, &ratios, 0.0).and_then(|ratio| ratio.interval);
        let is_beyond_noise = interval.is_some_and(|(low, _)| low >= MIN_SURE_RATIO);
        let has_repeats = slower.has_repeats && faster.has_repeats;
        let confirmed = is_beyond_noise && has_repeats;
        // Probes draw the lines between parts elsewhere than the client does, so both sides use the same.
        let by_probes = slower.by_probes.as_ref().zip(faster.by_probes.as_ref());
        let (long, short) = by_probes.unwrap_or((&slower.by_client, &faster.by_client));
        let evidence = long.evidence.min(short.evidence);
        let difference = long.total_ms - short.total_ms;
        let stages = differences(&long.stages, &short.stages, difference);
        let parts = match evidence {
            Evidence::Operators => differences(&long.classes, &short.classes, difference),
            _ => stages.clone(),
        };
        let main_part = parts.first().filter(|part| 2.0 * part.ms >= difference);
        let class_confirmed = has_repeats && main_part.is_some_and(|part| is_larger_class(part.name, long, short));
        let least = match (confirmed || class_confirmed, is_beyond_noise) {
            (true, _) => MIN_RATIO_WITH_REPEATS,
            (_, true) => MIN_RATIO_WITH_QUARTERS,
            _ => MIN_RATIO_ALONE,
        };
        (ratio.is_finite() && ratio >= least).then(|| Gap {
            level: slower.level,
            slower: slower.engine.clone(),
            faster: faster.engine.clone(),
            slower_ms: long.total_ms,
            faster_ms: short.total_ms,
            confirmed,
            class_confirmed,
            evidence,
            parts,
            stages,
            decode_step_ms: long.steps.typical_ms().zip(short.steps.typical_ms()),
        })
    }

    /// Whether `other` is between the same engines at the same load, in a study's pass with operators.
    pub fn is_repeated_by(&self, other: &Gap, run: &Run) -> bool {
        let load = |gap: &Gap| run.manifest.level(gap.level).map(|level| &level.label);
        let is_same = (&self.slower, &self.faster, load(self)) == (&other.slower, &other.faster, load(other));
        is_same && run.manifest.role(other.level) == LevelRole::Operators
    }

    pub fn difference_ms(&self) -> f64 {
        self.slower_ms - self.faster_ms
    }

    /// It is above 1 where other parts favour the slower engine.
    pub fn share_of(&self, part: &PartTime) -> f64 {
        part.ms / self.difference_ms()
    }

    /// How much longer the slower engine's requests take once they have stopped waiting.
    pub fn without_waiting_ms(&self) -> f64 {
        self.difference_ms() - ms_in(&self.stages, Part::Waiting)
    }
}

/// Whether this part is a class that takes longer against the rest of the model in `long`, beyond noise.
fn is_larger_class(part: Part, long: &TimeSplit, short: &TimeSplit) -> bool {
    let Part::Class(class) = part else { return false };
    let over_rest = |times: &ClassTimes| times.of(class).as_secs() / (times.total() - times.of(class)).as_secs();
    let repeats = long.classes_in_repeats.iter().zip(&short.classes_in_repeats);
    let ratios: Vec<f64> = repeats.map(|(long, short)| over_rest(long) / over_rest(short)).collect();
    let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    let interval = Estimate::of_ratio(mean, &ratios, 0.0).and_then(|ratio| ratio.interval);
    interval.is_some_and(|(low, _)| low >= MIN_SURE_CLASS_RATIO)
}

/// Both lists have the same parts.
fn differences(long: &[PartTime], short: &[PartTime], whole_ms: f64) -> Vec<PartTime> {
    let difference = |part: &PartTime| PartTime { name: part.name, ms: part.ms - ms_in(short, part.name) };
    let mut parts: Vec<PartTime> = long.iter().map(difference).collect();
    parts.retain(|part| part.ms.abs() > MIN_PART * whole_ms);
    parts.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    parts
}
