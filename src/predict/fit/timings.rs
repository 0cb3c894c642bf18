//! Measured stretches of time with the work that was done in each, and the costs that explain them best.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::least_squares::NormalEquations;
use crate::model::{BatchShape, SeenShapes};
use crate::simulator::costs::{Costs, FIRST_SLOPE, KNOTS, TERMS, Terms, dot};
use crate::time::Nanos;

/// The source is cut into this many parts in time, which are taken as independent.
const SECTIONS: usize = 12;
const RESAMPLES: usize = 24;

/// A timing that is further from its prediction, as when the machine paused, counts as if it were this far.
const MAX_RATIO: f64 = 3.0;

/// A batch size counts as seen from this many steps on.
const MIN_STEPS: u64 = 5;

pub struct Timing {
    pub terms: Terms,
    pub seconds: f64,
    pub at: Nanos,
}

#[derive(Default)]
pub struct Timings {
    pub all: Vec<Timing>,
    largest: BatchShape,
    /// By the number of requests in them.
    steps: Vec<u64>,
}

impl Timings {
    pub fn add(&mut self, terms: Terms, length: Nanos, at: Nanos) {
        if length > Nanos::ZERO {
            self.all.push(Timing { terms, seconds: length.as_secs(), at });
        }
    }

    pub fn saw(&mut self, shape: BatchShape) {
        self.largest = self.largest.with(shape);
        self.steps.resize(self.steps.len().max(shape.requests as usize + 1), 0);
        self.steps[shape.requests as usize] += 1;
    }

    pub fn seen(&self) -> SeenShapes {
        let mut steps = 0;
        let fewest = (1..self.steps.len()).find(|requests| {
            steps += self.steps[*requests];
            steps >= MIN_STEPS
        });
        SeenShapes { fewest_requests: fewest.map_or(self.largest.requests, |fewest| fewest as u32), largest: self.largest }
    }

    /// `guess` weighs the timings, so that each counts by its relative error. `stiffness` is how strongly the cost of a
    /// further token is held to that of the sizes beside it, against all timings together.
    pub fn fit(&mut self, guess: &Costs, stiffness: f64) -> Costs {
        let mut equations = self.smoothness(guess, stiffness);
        self.sections(guess).iter().for_each(|section| equations.merge(section));
        Costs::new(equations.solve())
    }

    /// The costs that other samples of the source's sections would have given.
    pub fn resampled(&mut self, fitted: &Costs, stiffness: f64) -> Vec<Costs> {
        let sections = self.sections(fitted);
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let resample = |_| {
            let mut equations = self.smoothness(fitted, stiffness);
            (0..sections.len()).for_each(|_| equations.merge(&sections[random.random_range(0..sections.len())]));
            Costs::new(equations.solve())
        };
        (0..RESAMPLES).map(resample).collect()
    }

    /// How much the speed of one section differs from the fit: a standard deviation of logarithms.
    pub fn drift(&self, fitted: &Costs) -> f64 {
        let log_ratio = |section: &[Timing]| {
            let predicted: f64 = section.iter().map(|timing| dot(&timing.terms, &fitted.coefficients)).sum();
            (section.iter().map(|timing| timing.seconds).sum::<f64>() / predicted).ln()
        };
        let ratios: Vec<f64> = self.all.chunks(self.section_length()).map(log_ratio).filter(|ratio| ratio.is_finite()).collect();
        (ratios.iter().map(|ratio| ratio * ratio).sum::<f64>() / ratios.len().max(1) as f64).sqrt()
    }

    fn section_length(&self) -> usize {
        self.all.len().div_ceil(SECTIONS).max(1)
    }

    fn sections(&mut self, guess: &Costs) -> Vec<NormalEquations> {
        self.all.sort_by_key(|timing| timing.at);
        let equations = |section: &[Timing]| {
            let mut equations = NormalEquations::default();
            for timing in section {
                let expected = dot(&timing.terms, &guess.coefficients).max(timing.seconds / 100.0);
                equations.add(&timing.terms, timing.seconds.min(expected * MAX_RATIO), expected.powi(-2));
            }
            equations
        };
        self.all.chunks(self.section_length()).map(equations).collect()
    }

    /// Where the source has no pass of some size, this continues the line from the sizes that it has.
    fn smoothness(&self, guess: &Costs, stiffness: f64) -> NormalEquations {
        let mut equations = NormalEquations::default();
        for (knot, tokens) in KNOTS.into_iter().enumerate().skip(1) {
            let mut bend = [0.0; TERMS];
            bend[FIRST_SLOPE + knot] = f64::from(tokens);
            bend[FIRST_SLOPE + knot - 1] = -f64::from(tokens);
            equations.add(&bend, 0.0, stiffness * self.all.len() as f64 / guess.whole_step_seconds(tokens).powi(2));
        }
        equations
    }
}
