//! The order in which the repeats of levels are played.
//!
//! A machine's speed drifts. If each level's repeats ran back to back, the drift would bend the curve over the levels
//! and stay out of the intervals. Interleaved, it reaches every level alike and shows as spread between repeats.

use std::ops::Range;

use super::level_plan::LevelPlan;

/// Each level with a repeat. The levels of one experiment are played in rounds, one repeat each, and every other
/// round runs backwards. Levels that need different launches are not interleaved, unless every pass restarts anyway.
pub fn interleaved(plans: &[LevelPlan], levels: Range<usize>, restarts: bool) -> Vec<(usize, u32)> {
    let share_rounds = |a: &usize, b: &usize| {
        let a = &plans[*a];
        let b = &plans[*b];
        a.experiment == b.experiment && (restarts || (a.sizing == b.sizing && a.probe == b.probe))
    };
    let repeats_of = |level: usize| plans[level].level.workload.window.repeats;
    let levels: Vec<usize> = levels.collect();
    let mut order = Vec::new();
    for group in levels.chunk_by(share_rounds) {
        let rounds = group.iter().copied().map(repeats_of).max().unwrap_or(0);
        for repeat in 0..rounds {
            let mut round: Vec<usize> = group.iter().copied().filter(|level| repeat < repeats_of(*level)).collect();
            if repeat % 2 == 1 {
                round.reverse();
            }
            order.extend(round.into_iter().map(|level| (level, repeat)));
        }
    }
    order
}
