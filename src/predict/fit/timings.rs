//! Measured stretches of time with the work that was done in each, and the costs that explain them best.

use super::fitted::{Fitted, SECTIONS, ShapeCounts, resamples};
use super::least_squares::NormalEquations;
use crate::simulator::Amount;
use crate::simulator::costs::{Costs, FIRST_SLOPE, KNOTS, TERMS, Terms, dot};
use crate::time::Nanos;

/// A timing that is further from its prediction, as when the machine paused, counts as if it were this far.
const MAX_RATIO: f64 = 3.0;

/// How strongly the cost of a further token is held to that of the sizes beside it, against all timings together.
const STIFFNESS: f64 = 1e-4;

/// Waking a thread or logging a line takes about this long, whatever the model.
const BOOKKEEPING_SECONDS: f64 = 20e-6;

struct Timing {
    terms: Terms,
    seconds: f64,
    at: Nanos,
}

pub struct Timings {
    all: Vec<Timing>,
    /// Of the right order for every size of step. A fit's own forward pass may not be: where attention always reads
    /// about as many cells, the fit can put all of the time there.
    pub rough: Costs,
    pub shapes: ShapeCounts,
}

impl Timings {
    pub fn new(rough: &Costs) -> Timings {
        Timings { all: Vec::new(), rough: rough.clone(), shapes: ShapeCounts::default() }
    }

    pub fn add(&mut self, terms: Terms, length: Nanos, at: Nanos) {
        if length > Nanos::ZERO {
            self.all.push(Timing { terms, seconds: length.as_secs(), at });
        }
    }

    /// `guess` weighs the timings, so that each counts by its relative error.
    pub fn fit(&self, guess: &Costs) -> Costs {
        let mut equations = self.smoothness();
        self.equations(guess).for_each(|section| equations.merge(&section));
        Costs::new(equations.solve())
    }

    pub fn finish(mut self, costs: Costs) -> Fitted {
        self.all.sort_by_key(|timing| timing.at);
        let log_ratio = |section: &[Timing]| {
            let predicted: f64 = section.iter().map(|timing| dot(&timing.terms, &costs.coefficients)).sum();
            (section.iter().map(|timing| timing.seconds).sum::<f64>() / predicted).ln()
        };
        let sections: Vec<NormalEquations> = self.equations(&costs).collect();
        Fitted {
            resampled: resamples(&self.smoothness(), &sections).map(Costs::new).collect(),
            section_errors: self.sections().map(log_ratio).collect(),
            seen: self.shapes.seen(0.0),
            costs,
        }
    }

    fn sections(&self) -> impl Iterator<Item = &[Timing]> {
        self.all.chunks(self.all.len().div_ceil(SECTIONS).max(1))
    }

    fn equations(&self, guess: &Costs) -> impl Iterator<Item = NormalEquations> {
        self.sections().map(|section| {
            let mut equations = NormalEquations::default();
            for timing in section {
                let expected = dot(&timing.terms, &guess.coefficients).max(timing.seconds / 100.0);
                equations.add(&timing.terms, timing.seconds.min(expected * MAX_RATIO), expected.powi(-2));
            }
            equations
        })
    }

    /// Where the source has no pass of some size, this continues the line from the sizes that it has. It also keeps
    /// the server's bookkeeping from taking up the noise of a source that has little of it.
    fn smoothness(&self) -> NormalEquations {
        let weight = STIFFNESS * self.all.len() as f64;
        let mut equations = NormalEquations::default();
        for (knot, tokens) in KNOTS.into_iter().enumerate().skip(1) {
            let mut bend = [0.0; TERMS];
            bend[FIRST_SLOPE + knot] = f64::from(tokens);
            bend[FIRST_SLOPE + knot - 1] = -f64::from(tokens);
            equations.add(&bend, 0.0, weight / self.rough.whole_step_seconds(tokens).powi(2));
        }
        for amount in [Amount::ListedPrompts, Amount::Wakeups] {
            let mut one = [0.0; TERMS];
            one[amount as usize] = 1.0;
            equations.add(&one, 0.0, weight / BOOKKEEPING_SECONDS.powi(2));
        }
        equations
    }
}
