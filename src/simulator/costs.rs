//! How long a step takes. It is linear in its coefficients, so that they can be fitted, and not in the batch's size.

use super::step::{Amount, Work};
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
    /// How much later a burst reaches the scheduler for each further request in it.
    pub burst_seconds: f64,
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
        Costs { coefficients, at_knots, burst_seconds: 0.0 }
    }

    pub fn with_burst_seconds(self, burst_seconds: f64) -> Costs {
        Costs { burst_seconds, ..self }
    }

    /// With every time multiplied by `factor`.
    pub fn times(&self, factor: f64) -> Costs {
        Costs::new(self.coefficients.map(|coefficient| coefficient * factor))
            .with_burst_seconds(self.burst_seconds * factor)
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
        // Time must pass in every step, or a closed loop with a duration would never end.
        Nanos(((linear + passes) * 1e9) as i64).max(Nanos(1000))
    }

    pub fn request_overhead(&self, input: Tokens) -> Nanos {
        Nanos::from_secs(self.coefficients[REQUEST] + f64::from(input) * self.coefficients[PROMPT_TOKEN])
    }

    pub fn burst_delay(&self, requests: usize) -> Nanos {
        Nanos::from_secs(self.burst_seconds * requests.saturating_sub(1) as f64)
    }
}
