//! The operators of a sampled step, under its slice and grouped by layer.

use std::collections::{BTreeMap, HashMap};
use std::io;

use serde_json::{Map, Value};

use super::trace::{Trace, Track};
use crate::findings::path::{Batch, Interval};
use crate::model::{Operator, Run};

/// A step has about 30 for each layer.
const MAX_OPERATOR_SLICES: usize = 60_000;

/// The operators that a timeline shows of one pass, by step.
pub type ShownOperators<'a> = HashMap<u32, &'a [Operator]>;

/// Each pass gets an equal part of the room. Steps of different sizes come before a second one of any size.
pub fn within_budget<'a>(run: &Run, batches: &[Batch], operators: &'a [Operator]) -> ShownOperators<'a> {
    let is_sampled = |level: u32| run.manifest.level(level).is_some_and(|level| level.operator_budget.is_some());
    let mut room = MAX_OPERATOR_SLICES / run.passes.iter().filter(|pass| is_sampled(pass.level)).count().max(1);
    let by_step = Operator::by_step(operators);
    let mut of_size: BTreeMap<_, usize> = BTreeMap::new();
    let mut candidates = Vec::new();
    for Batch { span, .. } in batches {
        let Some((step, operators)) = span.step.and_then(|step| by_step.get_key_value(&step)) else { continue };
        let has_prefill = span.prefill_tokens.iter().any(|tokens| *tokens > 0);
        let earlier = of_size.entry((has_prefill, span.tokens.len().checked_ilog2())).or_default();
        candidates.push((*earlier, *step, *operators));
        *earlier += 1;
    }
    candidates.sort_by_key(|(earlier, step, _)| (*earlier, *step));
    let mut shown = ShownOperators::new();
    for (_, step, operators) in candidates {
        if operators.len() <= room || shown.is_empty() {
            room = room.saturating_sub(operators.len());
            shown.insert(step, operators);
        }
    }
    shown
}

/// `step` is the time of the slice that they go under.
pub fn write(operators: &[Operator], step: Interval, track: Track, trace: &mut Trace) -> io::Result<()> {
    // Perfetto drops a slice that ends after the one that it starts in.
    let mut free = step;
    let mut place = |operator: &Operator| {
        let time = Interval { start: operator.start_ns, end: operator.end_ns }.overlap(free)?;
        free.start = time.end;
        Some(time)
    };
    let placed: Vec<(&Operator, Interval)> =
        operators.iter().filter_map(|operator| Some((operator, place(operator)?))).collect();
    for of_layer in placed.chunk_by(|(a, _), (b, _)| a.layer == b.layer) {
        let (first, time) = of_layer[0];
        let name = first.layer.map_or("outside the layers".to_owned(), |layer| format!("layer {layer}"));
        trace.slice(track, &name, "layer", Interval { end: of_layer[of_layer.len() - 1].1.end, ..time }, None)?;
        for (operator, time) in of_layer {
            trace.slice(track, &operator.name, "operator", *time, Some(&arguments(operator)))?;
        }
    }
    Ok(())
}

fn arguments(operator: &Operator) -> Value {
    let mut args = Map::new();
    args.insert("class".into(), operator.class.name().into());
    let numbers = [("layer", operator.layer.map(u64::from)), ("flops", operator.flops), ("bytes", operator.bytes)];
    args.extend(numbers.into_iter().filter_map(|(key, number)| Some((key.to_owned(), number?.into()))));
    Value::Object(args)
}
