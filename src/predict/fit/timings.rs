//! Measured stretches of time with the work that was done in each, and the costs that explain them best.

use super::fitted::{Fitted, SECTIONS, ShapeCounts, resamples};
use super::least_squares::NormalEquations;
use crate::findings::stats::median;
use crate::model::SeenShapes;
use crate::simulator::Amount;
use crate::simulator::costs::{Costs, FIRST_SLOPE, KNOTS, PASS, PROMPT_TOKEN, TERMS, Terms, dot};
use crate::time::Nanos;

/// A timing that is further from its prediction, as when the machine paused, counts as if it were this far.
const MAX_RATIO: f64 = 3.0;

/// A timing with a larger relative error counts by its size and not by its square. A slow second of the machine would
/// otherwise be taken for a cost of whatever ran in it.
const USUAL_ERROR: f64 = 0.15;

/// How strongly the cost of a further token is held to that of the sizes beside it, against all timings together.
const STIFFNESS: f64 = 1e-3;

/// Waking a thread or logging a line takes about this long, whatever the model.
const BOOKKEEPING_SECONDS: f64 = 20e-6;

/// How strongly such a cost is held down.
const BOOKKEEPING_WEIGHT: f64 = 1e-4;

/// With fewer reported waits for an idle engine, one that is reported late would set them all.
const MIN_INTAKES: usize = 8;

/// Reading a prompt's token takes about this long at most. It counts as much as one timing that is off by the usual.
const TOKEN_READING_SECONDS: f64 = 5e-6;

/// The few small batches at the start and the end of a pass do not show what those cost.
const MIN_SEEN_SHARE: f64 = 0.02;
const ENOUGH_STEPS: u64 = 200;

/// How strongly a source with one batch size is held to the guess for a single request, against all timings together.
const GUESS_WEIGHT: f64 = 0.05;

struct Timing {
    terms: Terms,
    seconds: f64,
    at: Nanos,
    weight: f64,
}

pub struct Timings {
    all: Vec<Timing>,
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
    pub fn new(rough: &Costs) -> Timings {
        Timings {
            all: Vec::new(),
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

    pub fn add_intake(&mut self, terms: Terms, length: Nanos, at: Nanos) {
        self.intakes.extend((length > Nanos::ZERO).then(|| Timing {
            terms,
            seconds: length.as_secs(),
            at,
            weight: 1.0,
        }));
    }

    /// Call it when all timings are in.
    pub fn use_intakes_if_enough(&mut self) {
        if self.intakes.len() >= MIN_INTAKES {
            self.all.append(&mut self.intakes);
        }
    }

    fn add_weighted(&mut self, terms: Terms, length: Nanos, at: Nanos, weight: f64) {
        if length > Nanos::ZERO {
            self.all.push(Timing { terms, seconds: length.as_secs(), at, weight });
        }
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
        let mut equations = self.priors();
        self.equations(guess).for_each(|section| equations.merge(&section));
        Costs::new(equations.solve())
    }

    pub fn finish(mut self, costs: Costs) -> Fitted {
        self.all.sort_by_key(|timing| timing.at);
        let sections: Vec<NormalEquations> = self.equations(&costs).collect();
        let slowdown = self.slowdown(&costs);
        let costs = costs.times(slowdown);
        let log_ratio = |section: &[Timing]| {
            let predicted: f64 = section.iter().map(|timing| dot(&timing.terms, &costs.coefficients)).sum();
            (section.iter().map(|timing| timing.seconds).sum::<f64>() / predicted).ln()
        };
        Fitted {
            resampled: resamples(&self.priors(), &sections).map(|terms| Costs::new(terms).times(slowdown)).collect(),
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

    /// A source whose steps all had about N requests cannot tell the cost of a step from that of a request in it. With
    /// one request, a step takes between the same time and an Nth of it, so it is held to the geometric mean of both.
    fn guess_for_one_request(&self, weight: f64, equations: &mut NormalEquations) {
        let (mut terms, mut seconds) = ([0.0; TERMS], 0.0);
        for timing in self.all.iter().filter(|timing| timing.terms[Amount::Steps as usize] > 0.0) {
            if timing.terms[Amount::PrefillSteps as usize] == 0.0 {
                terms.iter_mut().zip(timing.terms).for_each(|(sum, term)| *sum += term);
                seconds += timing.seconds;
            }
        }
        let steps = terms[Amount::Steps as usize];
        let requests = terms[Amount::OutputTokens as usize] / steps;
        let fewest = self.seen().fewest_requests;
        if steps > 0.0 && fewest > 1 && requests < 2.0 * f64::from(fewest) {
            let mut alone = [0.0; TERMS];
            for amount in [Amount::OutputTokens, Amount::ContextTokens, Amount::ScannedCells] {
                alone[amount as usize] = terms[amount as usize] / steps / requests;
            }
            (alone[Amount::Steps as usize], alone[PASS]) = (1.0, 1.0);
            let step_seconds = seconds / steps;
            equations.add(&alone, step_seconds / requests.sqrt(), GUESS_WEIGHT * weight / step_seconds.powi(2));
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
                let seconds = timing.seconds.min(expected * MAX_RATIO);
                let trust = (USUAL_ERROR / (seconds / expected - 1.0).abs()).min(1.0);
                equations.add(&timing.terms, seconds, trust * timing.weight / expected.powi(2));
            }
            equations
        })
    }

    /// Where the source has no pass of some size, this continues the line from the sizes that it has. It also keeps
    /// the server's bookkeeping from taking up the noise of a source that has little of it.
    fn priors(&self) -> NormalEquations {
        let weight = self.all.iter().map(|timing| timing.weight).sum::<f64>();
        let mut equations = NormalEquations::default();
        for (knot, tokens) in KNOTS.into_iter().enumerate().skip(1) {
            let mut bend = [0.0; TERMS];
            bend[FIRST_SLOPE + knot] = f64::from(tokens);
            bend[FIRST_SLOPE + knot - 1] = -f64::from(tokens);
            equations.add(&bend, 0.0, STIFFNESS * weight / self.rough.whole_step_seconds(tokens).powi(2));
        }
        for amount in [Amount::ListedPrompts, Amount::LoggedPrompts, Amount::Wakeups] {
            let mut one = [0.0; TERMS];
            one[amount as usize] = 1.0;
            equations.add(&one, 0.0, BOOKKEEPING_WEIGHT * weight / BOOKKEEPING_SECONDS.powi(2));
        }
        self.guess_for_one_request(weight, &mut equations);
        for term in [PROMPT_TOKEN, Amount::ReadTokens as usize] {
            let mut one = [0.0; TERMS];
            one[term] = 1.0;
            equations.add(&one, 0.0, (USUAL_ERROR / TOKEN_READING_SECONDS).powi(2));
        }
        equations
    }
}
