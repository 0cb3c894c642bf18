//! What each sampled step would have taken without sampling, from plain steps of the same shape.

use std::collections::HashMap;

use super::step::Step;
use crate::findings::stats::median_by;
use crate::time::Nanos;

/// Only the nearest in time count, since a machine's speed drifts.
const MAX_TWINS: usize = 7;
/// How many steps of the same size are looked at on either side.
const REACH: usize = 32;

/// Contexts may differ by this share, or by this many tokens a request.
const CONTEXT_SHARE: f64 = 0.1;
const CONTEXT_TOKENS: f64 = 32.0;

/// A step without a twin is never taken to be inflated by more than this share of its time.
const MAX_BORROWED_SHARE: f64 = 0.5;

/// Sets `twin_ns` and `plain_ns` of each sampled step. `steps` are in order of time.
pub fn set_plain_times(steps: &mut [Step]) {
    let mut plain: HashMap<_, Vec<usize>> = HashMap::new();
    for (position, step) in steps.iter().enumerate().filter(|(_, step)| step.sample.is_none()) {
        plain.entry(size(step)).or_default().push(position);
    }
    let sampled = (0..steps.len()).filter(|position| steps[*position].sample.is_some());
    let twin_of = |position: usize| twin_time(steps, position, plain.get(&size(&steps[position]))?);
    let twins: Vec<(usize, Option<Nanos>)> = sampled.map(|position| (position, twin_of(position))).collect();

    // A model runs as many operators for any batch, so timing them costs about as much in a step that has no twin.
    let excesses = twins.iter().filter_map(|(position, twin)| Some(steps[*position].forward_ns - (*twin)?));
    let usual_excess = median_by(excesses, Nanos::cmp).unwrap_or_default().max(Nanos::ZERO);
    for (position, twin_ns) in twins {
        let step = &mut steps[position];
        let Some(sample) = &mut step.sample else { continue };
        let borrowed = usual_excess.min(step.forward_ns.times(MAX_BORROWED_SHARE));
        let excess = twin_ns.map_or(borrowed, |twin_ns| step.forward_ns - twin_ns);
        sample.twin_ns = twin_ns;
        step.plain_ns = step.forward_ns - excess.min(sample.profiled.length());
    }
}

fn size(step: &Step) -> (usize, u64, u64) {
    (step.requests.len(), step.tokens(), step.prefill_tokens())
}

fn twin_time(steps: &[Step], position: usize, of_same_size: &[usize]) -> Option<Nanos> {
    let step = &steps[position];
    let context = step.context_tokens();
    let tolerance = (context as f64 * CONTEXT_SHARE).max(step.requests.len() as f64 * CONTEXT_TOKENS);
    let next = of_same_size.partition_point(|other| *other < position);
    let mut twins = of_same_size[next.saturating_sub(REACH)..(next + REACH).min(of_same_size.len())].to_vec();
    twins.retain(|other| steps[*other].context_tokens().abs_diff(context) as f64 <= tolerance);
    twins.sort_by_key(|other| other.abs_diff(position));
    median_by(twins.iter().take(MAX_TWINS).map(|other| steps[*other].forward_ns), Nanos::cmp)
}
