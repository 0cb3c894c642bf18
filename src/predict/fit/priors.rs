//! What is expected of the costs before any timing. It decides where a source says little.

use super::least_squares::NormalEquations;
use crate::simulator::Amount;
use crate::simulator::costs::{Costs, FIRST_SLOPE, KNOTS, PASS, PROMPT_TOKEN, TERMS, Terms};

/// The relative error of one timing.
pub const USUAL_ERROR: f64 = 0.15;

/// How strongly the cost of a further token is held to that of the sizes beside it, against all timings together.
const STIFFNESS: f64 = 1e-2;

/// Waking a thread or logging a line takes about this long, whatever the model.
pub const BOOKKEEPING_SECONDS: f64 = 20e-6;

/// How strongly such a cost is held down, against all timings together.
const BOOKKEEPING_WEIGHT: f64 = 1e-4;

/// About the most that these take: reading a prompt's token, and building a graph or its kernels. Each is held down as
/// strongly as by one timing.
const TOKEN_READING_SECONDS: f64 = 5e-6;
const NEW_GRAPH_SECONDS: f64 = 5e-3;

/// For a guess that has no cost for a KV cell.
const LEAST_CELL_SECONDS: f64 = 1e-12;

/// How strongly a source with one batch size is held to the guess for a single request, against all timings together.
const GUESS_WEIGHT: f64 = 0.05;

/// Sums over the timings that have no prefill.
pub struct Decoding {
    pub terms: Terms,
    pub seconds: f64,
}

/// `weight` is that of all timings. `fewest_requests` is the smallest batch that the source shows.
pub fn equations(weight: f64, rough: &Costs, decoding: &Decoding, fewest_requests: u32) -> NormalEquations {
    let mut equations = NormalEquations::default();
    continue_the_line(weight, rough, &mut equations);
    hold_small_costs_down(weight, &mut equations);
    guess_for_one_request(weight, decoding, fewest_requests, &mut equations);
    equations
}

/// Where the source has no pass of some size, its cost comes from the sizes that the source has.
fn continue_the_line(weight: f64, rough: &Costs, equations: &mut NormalEquations) {
    for (knot, tokens) in KNOTS.into_iter().enumerate().skip(1) {
        let mut bend = [0.0; TERMS];
        bend[FIRST_SLOPE + knot] = f64::from(tokens);
        bend[FIRST_SLOPE + knot - 1] = -f64::from(tokens);
        equations.add(&bend, 0.0, STIFFNESS * weight / rough.whole_step_seconds(tokens).powi(2));
    }
}

/// They would otherwise take up the noise of a source that has little of them.
fn hold_small_costs_down(weight: f64, equations: &mut NormalEquations) {
    let of_bookkeeping = BOOKKEEPING_WEIGHT * weight / BOOKKEEPING_SECONDS.powi(2);
    let of_reading = (USUAL_ERROR / TOKEN_READING_SECONDS).powi(2);
    let held = [
        (Amount::ListedPrompts as usize, of_bookkeeping),
        (Amount::LoggedPrompts as usize, of_bookkeeping),
        (Amount::Wakeups as usize, of_bookkeeping),
        (Amount::ReadTokens as usize, of_reading),
        (PROMPT_TOKEN, of_reading),
        (Amount::NewGraphs as usize, (USUAL_ERROR / NEW_GRAPH_SECONDS).powi(2)),
    ];
    held.into_iter().for_each(|(term, weight)| hold_down(term, weight, equations));
}

/// Few passes of a source read their whole cache, or few do not. So both kinds cost the same until timings show otherwise.
/// `guess` gives the order of that cost.
pub fn hold_strides_down(guess: &Costs, equations: &mut NormalEquations) {
    for (all, strided) in [(Amount::ScannedCells, Amount::StridedCells), (Amount::ScannedPairs, Amount::StridedPairs)] {
        let seconds = guess.coefficients[all as usize] + guess.coefficients[strided as usize];
        hold_down(strided as usize, (USUAL_ERROR / seconds.max(LEAST_CELL_SECONDS)).powi(2), equations);
    }
}

pub fn hold_down(term: usize, weight: f64, equations: &mut NormalEquations) {
    let mut one = [0.0; TERMS];
    one[term] = 1.0;
    equations.add(&one, 0.0, weight);
}

/// A source whose steps all had about N requests cannot tell the cost of a step from that of a request in it. With one
/// request, a step takes between the same time and an Nth of it, so it is held to the geometric mean of both.
fn guess_for_one_request(weight: f64, decoding: &Decoding, fewest_requests: u32, equations: &mut NormalEquations) {
    let steps = decoding.terms[Amount::Steps as usize];
    let requests = decoding.terms[Amount::OutputTokens as usize] / steps;
    if steps > 0.0 && fewest_requests > 1 && requests < 2.0 * f64::from(fewest_requests) {
        let mut alone = [0.0; TERMS];
        for amount in [Amount::OutputTokens, Amount::ContextTokens, Amount::ScannedCells, Amount::StridedCells] {
            alone[amount as usize] = decoding.terms[amount as usize] / steps / requests;
        }
        alone[Amount::Steps as usize] = 1.0;
        alone[PASS] = 1.0;
        let step_seconds = decoding.seconds / steps;
        equations.add(&alone, step_seconds / requests.sqrt(), GUESS_WEIGHT * weight / step_seconds.powi(2));
    }
}
