//! What each way of fitting gives.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::least_squares::NormalEquations;
use crate::model::{BatchShape, SeenShapes};
use crate::simulator::Step;
use crate::simulator::costs::{Costs, Terms};

/// The source is cut into this many parts in time, which are taken as independent.
pub const SECTIONS: usize = 12;
const RESAMPLES: usize = 24;

/// A batch size counts as seen from this many steps on.
const MIN_STEPS: u64 = 5;

pub struct Fitted {
    pub costs: Costs,
    /// The costs that other samples of the source's sections would have given.
    pub resampled: Vec<Costs>,
    /// By how much each section's speed differs from the fit.
    pub section_errors: Vec<f64>,
    pub seen: SeenShapes,
}

/// The solutions of `prior` with sections that are drawn with replacement.
pub fn resamples(prior: &NormalEquations, sections: &[NormalEquations]) -> impl Iterator<Item = Terms> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    (0..RESAMPLES).map(move |_| {
        let mut equations = prior.clone();
        (0..sections.len()).for_each(|_| equations.merge(&sections[random.random_range(0..sections.len())]));
        equations.solve()
    })
}

#[derive(Default)]
pub struct ShapeCounts {
    largest: BatchShape,
    /// By the number of requests in them.
    steps: Vec<u64>,
}

impl ShapeCounts {
    pub fn add(&mut self, step: &Step) {
        let shape = BatchShape::of(step);
        self.largest = self.largest.with(shape);
        self.steps.resize(self.steps.len().max(shape.requests as usize + 1), 0);
        self.steps[shape.requests as usize] += 1;
    }

    /// A batch size counts as seen if it and the smaller ones have `min_share` of the output tokens, or `enough_steps`.
    pub fn seen(&self, min_share: f64, enough_steps: u64) -> SeenShapes {
        let tokens_in = |requests: usize| (self.steps[requests] * requests as u64) as f64;
        let min_tokens = min_share * (0..self.steps.len()).map(tokens_in).sum::<f64>();
        let (mut steps, mut tokens) = (0, 0.0);
        let fewest = (1..self.steps.len()).find(|requests| {
            steps += self.steps[*requests];
            tokens += tokens_in(*requests);
            steps >= enough_steps || (steps >= MIN_STEPS && tokens >= min_tokens)
        });
        SeenShapes {
            fewest_requests: fewest.map_or(self.largest.requests, |fewest| fewest as u32),
            largest: self.largest,
            only_prompt_tokens: None,
        }
    }
}
