//! Reads the profiles that abreast_operators.py wrote, and the arithmetic and bytes in their shapes.
//!
//! The file has one JSON object on each line. A `step` is written as it ends, and its `events` after the pass.

use std::collections::HashMap;

use serde::Deserialize;

use super::rules::Formula;
use super::work::{AttentionLoad, Work, share_of_experts};
use crate::model::Span;
use crate::time::Nanos;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Step(StepTimes),
    Events { start: Nanos, events: Vec<Event> },
}

#[derive(Deserialize)]
pub struct StepTimes {
    pub start: Nanos,
    pub end: Nanos,
    /// A time at which the model ran.
    pub running: Nanos,
}

/// A module, an operator or a kernel. It is written as a list, in this order.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Event {
    pub name: String,
    pub start: Nanos,
    pub end: Nanos,
    pub on_device: bool,
    pub thread: u64,
    pub id: u64,
    /// Of a kernel, or of the call to the driver that launched it: the `id` of its operator, or 0.
    pub launched_by: u64,
    /// These three have an entry for each argument.
    pub shapes: Vec<Vec<f64>>,
    pub types: Vec<String>,
    pub numbers: Vec<Option<f64>>,
}

/// A step whose events were never written has none.
pub fn parse(bytes: &[u8]) -> Vec<(StepTimes, Vec<Event>)> {
    let mut steps = Vec::new();
    let mut profiles = HashMap::new();
    for line in bytes.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()) {
        match line {
            Line::Step(times) => steps.push(times),
            Line::Events { start, events } => _ = profiles.insert(start, events),
        }
    }
    let with_events = |times: StepTimes| {
        let events = profiles.remove(&times.start).unwrap_or_default();
        (times, events)
    };
    steps.into_iter().map(with_events).collect()
}

struct Tensor<'a> {
    shape: &'a [f64],
    element_bytes: f64,
}

impl Tensor<'_> {
    fn count(&self) -> f64 {
        self.shape.iter().product()
    }

    fn bytes(&self) -> f64 {
        self.count() * self.element_bytes
    }

    fn streamed(&self) -> Work {
        Work { flops: self.count(), bytes: 2.0 * self.bytes() }
    }
}

impl Event {
    /// None for an argument that is no tensor, or whose type is not known here.
    fn tensor(&self, argument: usize) -> Option<Tensor<'_>> {
        let element_bytes = match self.types.get(argument)?.as_str() {
            "double" | "long int" | "long" => 8.0,
            "float" | "int" => 4.0,
            "c10::Half" | "c10::BFloat16" | "short int" | "short" => 2.0,
            "bool" | "signed char" | "unsigned char" => 1.0,
            name if name.starts_with("c10::Float8") => 1.0,
            _ => return None,
        };
        Some(Tensor { shape: self.shapes.get(argument)?, element_bytes })
    }

    /// None if its arguments are not what `formula` expects.
    pub fn work(&self, formula: &Formula, batch: &Span) -> Option<Work> {
        match formula {
            Formula::Product { input, weights } => {
                let (input, weights) = (self.tensor(*input)?, self.tensor(*weights)?);
                let [.., inner, columns] = *weights.shape else { return None };
                let results = input.count() / inner * columns;
                let bytes = input.bytes() + weights.bytes() + results * input.element_bytes;
                (input.shape.last() == Some(&inner)).then_some(Work { flops: 2.0 * inner * results, bytes })
            }
            Formula::PackedProduct { input, output, weights } => {
                let (input, output) = (self.tensor(*input)?, self.tensor(*output)?);
                let inner = input.shape.last()?;
                let weight_bytes = match weights {
                    Some(weights) => self.tensor(*weights)?.bytes(),
                    None => inner * output.shape.last()? * input.element_bytes,
                };
                Some(Work { flops: 2.0 * inner * output.count(), bytes: input.bytes() + weight_bytes + output.bytes() })
            }
            Formula::Experts { weights, choices } => {
                let [tokens, chosen] = *self.tensor(*choices)?.shape else { return None };
                weights.iter().try_fold(Work::default(), |sum, argument| {
                    let weights = self.tensor(*argument)?;
                    let experts = *weights.shape.first()?;
                    let flops = 2.0 * tokens * chosen * weights.count() / experts;
                    Some(sum.plus(Work { flops, bytes: weights.bytes() * share_of_experts(experts, chosen, tokens) }))
                })
            }
            Formula::Attention { query, keys, window } => {
                let (query, keys) = (self.tensor(*query)?, self.tensor(*keys)?);
                let [_, heads, size] = *query.shape else { return None };
                let window = window.and_then(|argument| *self.numbers.get(argument)?).filter(|window| *window > 0.0);
                let load = AttentionLoad::of(batch, window.unwrap_or(f64::INFINITY))?;
                let cache_bytes = 2.0 * load.keys * keys.shape.get(1)? * size * keys.element_bytes;
                let query_bytes = load.queries * heads * size * query.element_bytes;
                Some(Work { flops: 4.0 * size * heads * load.pairs, bytes: cache_bytes + 2.0 * query_bytes })
            }
            Formula::Scan { input, state } => {
                let (input, state) = (self.tensor(*input)?, self.tensor(*state)?);
                let sequences = input.shape.first()?.min(batch.tokens.len() as f64);
                let state_bytes = sequences * state.bytes() / state.shape.first()?;
                Some(Work::of_scan(input.count(), *state.shape.last()?, input.bytes(), state_bytes))
            }
            Formula::Rows { table, indices } => {
                let table = self.tensor(*table)?;
                let elements = self.tensor(*indices)?.count() * table.shape.last()?;
                Some(Work { flops: 0.0, bytes: 2.0 * elements * table.element_bytes })
            }
            Formula::Stream(arguments) => arguments
                .iter()
                .try_fold(Work::default(), |sum, argument| Some(sum.plus(self.tensor(*argument)?.streamed()))),
            Formula::Elementwise => {
                let tensors = (0..self.types.len()).filter_map(|argument| self.tensor(argument));
                tensors.max_by(|a, b| a.count().total_cmp(&b.count())).map(|largest| largest.streamed())
            }
        }
    }
}
