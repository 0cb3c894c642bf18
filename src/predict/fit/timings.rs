//! Measured stretches of time with the work that was done in each, and the costs that explain them best.

use super::fitted::{Fitted, SECTIONS, ShapeCounts, resamples};
use super::least_squares::NormalEquations;
use super::one_length::OneLength;
use super::priors::{self, Decoding, USUAL_ERROR};
use crate::findings::stats::median;
use crate::model::SeenShapes;
use crate::simulator::Amount;
use crate::simulator::costs::{Costs, TERMS, Terms, dot};
use crate::time::Nanos;

/// A timing that is further from its prediction, as when the machine paused, counts as if it were this far.
const MAX_RATIO: f64 = 3.0;

/// With fewer reported waits for an idle engine, one that is reported late would set them all.
const MIN_INTAKES: usize = 8;

/// The few small batches at the start and the end of a pass do not show what those cost.
const MIN_SEEN_SHARE: f64 = 0.02;
const ENOUGH_STEPS: u64 = 200;

struct Timing {
    terms: Terms,
    seconds: f64,
    at: Nanos,
    weight: f64,
}

impl Timing {
    fn new(terms: Terms, length: Nanos, at: Nanos, weight: f64) -> Option<Timing> {
        (length > Nanos::ZERO).then(|| Timing { terms, seconds: length.as_secs(), at, weight })
    }
}

pub struct Timings {
    all: Vec<Timing>,
    decoding: Decoding,
    one_length: Option<OneLength>,
    /// From a request's arrival at an idle engine until its prefill began.
    intakes: Vec<Timing>,
    /// For each step with several measured tokens, the mean seconds from one to the next.
    token_spacings: Vec<f64>,
    /// Of the right order for every size of step. A fit's own forward pass may not be: where attention always reads
    /// about as many cells, the fit can put all of the time there.
    pub rough: Costs,
    pub shapes: ShapeCounts,
}

impl Timings {
    pub fn new(rough: &Costs, one_length: Option<OneLength>) -> Timings {
        Timings {
            all: Vec::new(),
            decoding: Decoding { terms: [0.0; TERMS], seconds: 0.0 },
            one_length,
            intakes: Vec::new(),
            token_spacings: Vec::new(),
            rough: rough.clone(),
            shapes: ShapeCounts::default(),
        }
    }

    pub fn add(&mut self, terms: Terms, length: Nanos, at: Nanos) {
        self.add_weighted(terms, length, at, 1.0);
    }

    /// Of one request. The others in its batches time the same steps, so together they count once.
    pub fn add_of_request(&mut self, terms: Terms, length: Nanos, at: Nanos) {
        let requests = terms[Amount::OutputTokens as usize] / terms[Amount::Steps as usize].max(1.0);
        self.add_weighted(terms, length, at, requests.max(1.0).recip());
    }

    /// It counts once for each of its requests.
    pub fn add_of_burst(&mut self, terms: Terms, length: Nanos, at: Nanos) {
        self.add_weighted(terms, length, at, terms[Amount::ReadRequests as usize]);
    }

    pub fn add_intake(&mut self, terms: Terms, length: Nanos, at: Nanos) {
        self.intakes.extend(Timing::new(terms, length, at, 1.0));
    }

    /// Call it when all timings are in.
    pub fn use_intakes_if_enough(&mut self) {
        if self.intakes.len() >= MIN_INTAKES {
            self.all.append(&mut self.intakes);
        }
    }

    fn add_weighted(&mut self, terms: Terms, length: Nanos, at: Nanos, weight: f64) {
        let Some(timing) = Timing::new(terms, length, at, weight) else { return };
        if terms[Amount::Steps as usize] > 0.0 && terms[Amount::PrefillSteps as usize] == 0.0 {
            self.decoding.terms.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            self.decoding.seconds += timing.seconds;
        }
        self.all.push(timing);
    }

    pub fn add_token_spacing(&mut self, times_of_a_step: &[Nanos]) {
        if let [_, others @ ..] = times_of_a_step
            && let Some((first, last)) = times_of_a_step.iter().min().zip(times_of_a_step.iter().max())
            && !others.is_empty()
        {
            self.token_spacings.push((*last - *first).as_secs() / others.len() as f64);
        }
    }

    pub fn token_spacing(&self) -> Nanos {
        Nanos::from_secs(median(self.token_spacings.iter().copied()).unwrap_or(0.0))
    }

    /// `guess` weighs the timings, so that each counts by its relative error.
    pub fn fit(&self, guess: &Costs) -> Costs {
        let mut equations = self.priors(guess);
        self.equations(guess).for_each(|section| equations.merge(&section));
        Costs::new(equations.solve())
    }

    pub fn finish(mut self, costs: Costs) -> Fitted {
        self.all.sort_by_key(|timing| timing.at);
        let sections: Vec<NormalEquations> = self.equations(&costs).collect();
        let priors = self.priors(&costs);
        let slowdown = self.slowdown(&costs);
        let costs = costs.times(slowdown);
        let log_ratio = |section: &[Timing]| {
            let predicted: f64 = section.iter().map(|timing| dot(&timing.terms, &costs.coefficients)).sum();
            (section.iter().map(|timing| timing.seconds).sum::<f64>() / predicted).ln()
        };
        Fitted {
            resampled: resamples(&priors, &sections).map(|terms| Costs::new(terms).times(slowdown)).collect(),
            section_errors: self.sections().map(log_ratio).collect(),
            seen: self.seen(),
            costs,
        }
    }

    /// The measured time over that of the fit, which describes usual steps. Slow ones take their time too.
    fn slowdown(&self, costs: &Costs) -> f64 {
        let (mut measured, mut fitted) = (0.0, 0.0);
        for timing in &self.all {
            let expected = dot(&timing.terms, &costs.coefficients);
            measured += timing.weight * timing.seconds.min(expected * MAX_RATIO);
            fitted += timing.weight * expected;
        }
        if fitted > 0.0 { measured / fitted } else { 1.0 }
    }

    fn seen(&self) -> SeenShapes {
        self.shapes.seen(MIN_SEEN_SHARE, ENOUGH_STEPS)
    }

    fn sections(&self) -> impl Iterator<Item = &[Timing]> {
        self.all.chunks(self.all.len().div_ceil(SECTIONS).max(1))
    }

    /// A timing with more than the usual error counts by its size and not by its square. A slow second of the machine
    /// would otherwise be taken for a cost of whatever ran in it.
    fn equations(&self, guess: &Costs) -> impl Iterator<Item = NormalEquations> {
        self.sections().map(|section| {
            let mut equations = NormalEquations::default();
            for timing in section {
                let expected = dot(&timing.terms, &guess.coefficients).max(timing.seconds / 100.0);
                let seconds = timing.seconds.min(expected * MAX_RATIO);
                let trust = (USUAL_ERROR / (seconds / expected - 1.0).abs()).min(1.0);
                equations.add(&timing.terms, seconds, trust * timing.weight / expected.powi(2));
            }
            equations
        })
    }

    fn priors(&self, guess: &Costs) -> NormalEquations {
        let weight = self.all.iter().map(|timing| timing.weight).sum();
        let mut equations = priors::equations(weight, &self.rough, &self.decoding, self.seen().fewest_requests);
        priors::hold_strides_down(guess, &mut equations);
        if let Some(one_length) = self.one_length {
            one_length.charge_by_the_token(weight, &self.rough, &self.decoding, &mut equations);
        }
        equations
    }
}
