//! For each step, the sampled steps that are most like it. Their shares of time by class stand for its own.

use std::collections::{BTreeMap, HashMap};

use super::class_times::ClassTimes;
use super::step::{Step, StepKind};
use crate::findings::stats::median_by;
use crate::model::OperatorClass;
use crate::time::Nanos;

/// Sizes that differ by less than about this factor count as one.
const SIZE_STEP: f64 = 1.5;

/// A step's kind, and the logarithms of its sizes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Shape {
    kind: StepKind,
    tokens: u32,
    requests: u32,
    context: u32,
}

impl Shape {
    fn of(step: &Step) -> Shape {
        let rounded = |size: u64| (size.max(1) as f64).log(SIZE_STEP).round() as u32;
        Shape {
            kind: step.kind(),
            tokens: rounded(step.tokens()),
            requests: rounded(step.requests.len() as u64),
            context: rounded(step.context_tokens() + step.tokens()),
        }
    }

    /// Tokens weigh most, since they decide whether a step is bound by its weights' bytes or by arithmetic.
    fn distance(self, other: Shape) -> u32 {
        let kinds = (self.kind as u32).abs_diff(other.kind as u32);
        let sizes = self.requests.abs_diff(other.requests) + self.context.abs_diff(other.context);
        3 * self.tokens.abs_diff(other.tokens) + sizes + 2 * kinds
    }
}

/// Only the shares of a [`ClassTimes`] here have a meaning.
#[derive(Clone, Debug, Default)]
pub struct Shares {
    of_shapes: Vec<ClassTimes>,
    /// For each step, a position in `of_shapes`. Empty if no step has operators.
    nearest: Vec<usize>,
}

impl Shares {
    pub fn of(steps: &[Step]) -> Shares {
        let mut samples: BTreeMap<Shape, Vec<ClassTimes>> = BTreeMap::new();
        for step in steps {
            if let Some(sample) = step.sample.as_ref().filter(|sample| sample.has_operators()) {
                samples.entry(Shape::of(step)).or_default().push(sample.times.scaled_to(Nanos::secs(1)));
            }
        }
        let shapes: Vec<Shape> = samples.keys().copied().collect();
        let mut known = HashMap::new();
        let nearest = steps.iter().map(Shape::of).map_while(|shape| {
            let find = || (0..shapes.len()).min_by_key(|position| shape.distance(shapes[*position]));
            *known.entry(shape).or_insert_with(find)
        });
        Shares { nearest: nearest.collect(), of_shapes: samples.values().map(|all| typical(all)).collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.of_shapes.is_empty()
    }

    pub fn for_step(&self, position: usize) -> Option<&ClassTimes> {
        self.of_shapes.get(*self.nearest.get(position)?)
    }
}

/// The median of each share. An operator that lost its core for a while would distort a mean.
fn typical(samples: &[ClassTimes]) -> ClassTimes {
    let median = |of: &dyn Fn(&ClassTimes) -> Nanos| median_by(samples.iter().map(of), Nanos::cmp).unwrap_or_default();
    let mut typical = ClassTimes::default();
    for class in OperatorClass::ALL {
        typical.count(class, median(&|times| times.of(class)));
    }
    typical.between_operators = median(&|times| times.between_operators);
    typical
}
