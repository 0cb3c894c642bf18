//! How long a step takes. It is linear in its coefficients, so that they can be fitted, and not in the batch's size.

use super::slowdown::Slowdown;
use super::step::{Amount, Step, Work};
use crate::model::Tokens;
use crate::time::Nanos;

/// A forward pass has its own cost for a further token between each of these sizes and the next.
pub const KNOTS: [Tokens; 17] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024, 2048];

/// The positions of the coefficients. Those of [`Amount`] come first.
pub const PASS: usize = Amount::COUNT;
pub const FIRST_SLOPE: usize = PASS + 1;
/// The way from the client to the scheduler and back, for a request and for each token of its prompt.
pub const REQUEST: usize = FIRST_SLOPE + KNOTS.len();
pub const PROMPT_TOKEN: usize = REQUEST + 1;
pub const TERMS: usize = PROMPT_TOKEN + 1;

/// A number for each coefficient: the coefficient itself in seconds, or what it is multiplied by.
pub type Terms = [f64; TERMS];

#[derive(Clone, Debug)]
pub struct Costs {
    pub coefficients: Terms,
    /// The seconds of a forward pass with as many tokens as each knot.
    at_knots: [f64; KNOTS.len()],
    /// None where the source cannot show it. Requests that arrive together then reach the scheduler together.
    pub burst: Option<BurstCost>,
    /// From one token of a step to the next, where they are written before the step ends.
    pub token_spacing: Nanos,
    /// Multiplies the time of a step with a prefill.
    prefill_factor: f64,
}

/// How much later a burst reaches the scheduler for each further request in it.
#[derive(Clone, Copy, Debug, Default)]
pub struct BurstCost(pub Nanos);

impl BurstCost {
    pub fn delay(self, requests: usize) -> Nanos {
        self.0.times(requests.saturating_sub(1) as f64)
    }
}

pub fn dot(a: &Terms, b: &Terms) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Adds what the coefficients are multiplied by for this work.
pub fn add_terms(work: &Work, terms: &mut Terms) {
    terms.iter_mut().zip(work.amounts).for_each(|(term, amount)| *term += amount);
    for tokens in work.passes.iter().copied() {
        terms[PASS] += 1.0;
        for (knot, start) in KNOTS.into_iter().enumerate().take_while(|(_, start)| *start < tokens) {
            let end = KNOTS.get(knot + 1).map_or(tokens, |next| tokens.min(*next));
            terms[FIRST_SLOPE + knot] += f64::from(end - start);
        }
    }
}

impl Costs {
    pub fn new(coefficients: Terms) -> Costs {
        let mut at_knots = [coefficients[PASS]; KNOTS.len()];
        for knot in 1..KNOTS.len() {
            let width = f64::from(KNOTS[knot] - KNOTS[knot - 1]);
            at_knots[knot] = at_knots[knot - 1] + width * coefficients[FIRST_SLOPE + knot - 1];
        }
        Costs { coefficients, at_knots, burst: None, token_spacing: Nanos::ZERO, prefill_factor: 1.0 }
    }

    /// With every time multiplied by `factor`.
    pub fn times(&self, factor: f64) -> Costs {
        Costs {
            burst: self.burst.map(|burst| BurstCost(burst.0.times(factor))),
            token_spacing: self.token_spacing.times(factor),
            ..Costs::new(self.coefficients.map(|coefficient| coefficient * factor))
        }
    }

    pub fn slower_by(&self, slowdown: Slowdown) -> Costs {
        Costs { prefill_factor: (slowdown.of_prefills + slowdown.one_sided).exp(), ..self.times(slowdown.of_all.exp()) }
    }

    fn pass_seconds(&self, tokens: Tokens) -> f64 {
        let knot = KNOTS.partition_point(|knot| *knot <= tokens).saturating_sub(1);
        self.at_knots[knot] + f64::from(tokens.saturating_sub(KNOTS[knot])) * self.coefficients[FIRST_SLOPE + knot]
    }

    /// Of a step with one forward pass, without what depends on its requests.
    pub fn whole_step_seconds(&self, tokens: Tokens) -> f64 {
        (self.coefficients[Amount::Steps as usize] + self.pass_seconds(tokens)).max(1e-6)
    }

    pub fn step(&self, work: &Work) -> Nanos {
        let linear: f64 = work.amounts.iter().zip(&self.coefficients).map(|(amount, cost)| amount * cost).sum();
        let passes: f64 = work.passes.iter().map(|tokens| self.pass_seconds(*tokens)).sum();
        let factor = if work.amounts[Amount::PrefillSteps as usize] > 0.0 { self.prefill_factor } else { 1.0 };
        // Time must pass in every step, or a closed loop with a duration would never end.
        Nanos(((linear + passes) * factor * 1e9) as i64).max(Nanos(1000))
    }

    pub fn request_overhead(&self, input: Tokens) -> Nanos {
        Nanos::from_secs(self.coefficients[REQUEST] + f64::from(input) * self.coefficients[PROMPT_TOKEN])
    }

    /// From the start of a step until its prefills begin.
    pub fn intake(&self, work: &Work) -> Nanos {
        let seconds = |amount: &Amount| work.amounts[*amount as usize] * self.coefficients[*amount as usize];
        Nanos::from_secs(Amount::INTAKE.iter().map(seconds).sum())
    }

    /// The requests that get a token in this step, each with when it is written. The last is written at `end`. So a
    /// user whose answer ends can have its next request in the very next step.
    pub fn token_times(&self, step: &Step, start: Nanos, end: Nanos) -> impl Iterator<Item = (usize, Nanos)> {
        let tokens = step.work.amounts[Amount::OutputTokens as usize] as i64;
        let spacing = match self.token_spacing.0 {
            0 => 0,
            spacing => spacing.min((end - start - self.intake(&step.work)).0.max(0) / tokens.max(1)),
        };
        let yielding = step.batch.iter().filter(|seat| seat.yields_token).zip(1..);
        yielding.map(move |(seat, written)| (seat.job as usize, end - Nanos(spacing * (tokens - written))))
    }
}
