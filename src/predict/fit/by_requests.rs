//! Fits a few costs to first and last token times alone. These say too little of what ran when, so the whole source is
//! simulated, and the costs are moved by Gauss-Newton steps until it has the measured TTFTs and TPOTs.

use std::ops::Range;

use super::fitted::{Fitted, SECTIONS, ShapeCounts, resamples};
use super::free_run;
use super::least_squares::NormalEquations;
use super::reproduction::seconds;
use crate::model::Tokens;
use crate::predict::source::SourceEngine;
use crate::simulator::costs::{Costs, FIRST_SLOPE, KNOTS, PASS, REQUEST, TERMS, Terms, add_terms, dot};
use crate::simulator::{Amount, Fleet, Step};

/// The coefficients that move together. A forward pass is a straight line in its tokens, which may be steeper for the
/// first 32, as when each token brings in further experts, and from 256 on, where arithmetic begins to bound it.
const GROUPS: [Range<usize>; 9] = [
    one(PASS),
    FIRST_SLOPE..REQUEST,
    FIRST_SLOPE..slope_from(32),
    slope_from(256)..REQUEST,
    one(Amount::OutputTokens as usize),
    one(Amount::ContextTokens as usize),
    one(Amount::PrefillPairs as usize),
    Amount::ScannedCells as usize..Amount::ScannedPairs as usize + 1,
    one(REQUEST),
];

const fn one(term: usize) -> Range<usize> {
    term..term + 1
}

const fn slope_from(tokens: Tokens) -> usize {
    let mut knot = 0;
    while KNOTS[knot] < tokens {
        knot += 1;
    }
    FIRST_SLOPE + knot
}

/// A step must lower the loss by this share.
const MIN_GAIN: f64 = 1e-3;
const MAX_ROUNDS: usize = 24;

/// To find a cost's effect it is raised by a share of all time. A small change shows mostly which step a request happened
/// to join, and a large one a longer queue. So where one share leads to no better fit, the next is tried.
const PROBE_SHARES: [f64; 3] = [0.03, 0.01, 0.08];

/// Where no step helps, all costs are tried at these multiples.
const SCALES: [f64; 6] = [0.94, 0.97, 0.99, 1.01, 1.03, 1.06];

/// A TPOT is a mean over many steps, so it says nothing of batch sizes that have less of the tokens.
const MIN_SEEN_SHARE: f64 = 0.05;

const STEPS_FOR_A_REQUEST: f64 = 16.0;

/// A smaller error than this share of the mean counts as about this large.
const LEAST_ERROR: f64 = 0.005;

/// How strongly a step is held back, at first and at least.
const DAMPING: f64 = 0.01;
const MIN_DAMPING: f64 = 1e-4;

/// The source as simulated with some costs.
struct Attempt {
    /// For each measured TTFT and TPOT in order of arrival, the simulated less the measured, over the mean of its kind.
    errors: Vec<f64>,
    /// Whether each of those is a TPOT.
    is_tpot: Vec<bool>,
    work: Terms,
    shapes: ShapeCounts,
}

fn costs_of(values: &Terms) -> Costs {
    let mut coefficients = [0.0; TERMS];
    for (group, value) in GROUPS.into_iter().zip(values) {
        coefficients[group].iter_mut().for_each(|coefficient| *coefficient += value);
    }
    Costs::new(coefficients)
}

impl Attempt {
    fn of(source: &SourceEngine, values: &Terms, sums_work: bool) -> Attempt {
        let costs = costs_of(values);
        let mut attempt =
            Attempt { errors: Vec::new(), is_tpot: Vec::new(), work: [0.0; TERMS], shapes: ShapeCounts::default() };
        let mut means = [(0.0, 0.0); 2];
        for pass in &source.passes {
            let on_step = |step: &Step| {
                if sums_work {
                    attempt.shapes.add(step);
                    add_terms(&step.work, &mut attempt.work);
                }
            };
            let simulated = free_run::play(pass, &mut Fleet::new(pass.settings), &costs, true, on_step);
            for (measured, simulated) in pass.requests.iter().zip(&simulated) {
                let [ttft, tpot, whole] = seconds(measured, simulated);
                // A log that has only the end of each call gives that in place of a TPOT.
                let known = [
                    (measured.time_of(0).is_some(), ttft),
                    (measured.last_token().is_some(), tpot.or(whole.filter(|_| ttft.is_none()))),
                ];
                for (kind, (_, both)) in known.into_iter().enumerate().filter(|(_, (is_known, _))| *is_known) {
                    let (real, ours) = both.unwrap_or_default();
                    let tokens = if kind == 1 && tpot.is_none() { f64::from(measured.output_tokens) } else { 1.0 };
                    means[kind] = (means[kind].0 + real / tokens, means[kind].1 + f64::from(u8::from(both.is_some())));
                    attempt.errors.push((ours - real) / tokens);
                    attempt.is_tpot.push(kind == 1);
                }
            }
        }
        for (error, is_tpot) in attempt.errors.iter_mut().zip(&attempt.is_tpot) {
            let (sum, requests) = means[usize::from(*is_tpot)];
            *error = if sum > 0.0 { *error * requests / sum } else { 0.0 };
        }
        attempt
    }

    /// The mean size of the errors in TTFTs, and of those in TPOTs.
    fn typical_errors(&self) -> [f64; 2] {
        [false, true].map(|kind| {
            let of_kind = self.errors.iter().zip(&self.is_tpot).filter(|(_, is_tpot)| **is_tpot == kind);
            let sizes = of_kind.map(|(error, _)| error.hypot(LEAST_ERROR));
            sizes.clone().sum::<f64>() / sizes.count().max(1) as f64
        })
    }

    /// The geometric mean of the typical errors, so that each kind counts against its own noise. Without a queue, a
    /// TTFT depends on where in a step its request arrived, while a TPOT is a mean over hundreds of steps.
    fn loss(&self) -> f64 {
        let logarithms = self.typical_errors().map(f64::ln);
        let sum: f64 = self.is_tpot.iter().map(|is_tpot| logarithms[usize::from(*is_tpot)]).sum();
        (sum / self.is_tpot.len() as f64).exp()
    }

    /// With these, least squares lowers the loss.
    fn weights(&self) -> Vec<f64> {
        let typical = self.typical_errors();
        let weight = |(error, is_tpot): (&f64, &bool)| {
            let typical = typical[usize::from(*is_tpot)];
            (typical * error.hypot(typical)).recip()
        };
        self.errors.iter().zip(&self.is_tpot).map(weight).collect()
    }
}

/// The errors near some values, as a linear function of them.
struct Linearized {
    values: Terms,
    /// How much of each value would take all of the time.
    units: Terms,
    sections: Vec<NormalEquations>,
    weight: f64,
}

impl Linearized {
    fn at(source: &SourceEngine, values: &Terms, attempt: &Attempt, probe_share: f64) -> Linearized {
        let costs = costs_of(values);
        let all_seconds = dot(&attempt.work, &costs.coefficients);
        let mut units = [0.0; TERMS];
        let mut slopes = vec![[0.0; TERMS]; attempt.errors.len()];
        for (number, group) in GROUPS.into_iter().enumerate() {
            let amount: f64 = attempt.work[group.clone()].iter().sum();
            units[number] = match group.start {
                // It takes none of the engine's time, so it is measured in steps.
                REQUEST => STEPS_FOR_A_REQUEST * all_seconds / attempt.work[PASS],
                _ if amount > 0.0 => all_seconds / amount,
                _ => continue,
            };
            let probe = probe_share * units[number];
            let mut raised = *values;
            raised[number] += probe;
            for ((slopes, after), before) in
                slopes.iter_mut().zip(Attempt::of(source, &raised, false).errors).zip(&attempt.errors)
            {
                slopes[number] = (after - before) / probe;
            }
        }
        let weights = attempt.weights();
        let rows: Vec<usize> = (0..slopes.len()).collect();
        let section = |rows: &[usize]| {
            let mut equations = NormalEquations::default();
            for &row in rows {
                equations.add(&slopes[row], dot(&slopes[row], values) - attempt.errors[row], weights[row]);
            }
            equations
        };
        let sections = rows.chunks(rows.len().div_ceil(SECTIONS).max(1)).map(section).collect();
        Linearized { values: *values, units, sections, weight: weights.iter().sum() }
    }

    /// Equations that hold each value where it is.
    fn damping(&self, strength: f64) -> NormalEquations {
        let mut equations = NormalEquations::default();
        for (number, unit) in self.units.into_iter().enumerate().filter(|(_, unit)| *unit > 0.0) {
            let mut terms = [0.0; TERMS];
            terms[number] = unit.recip();
            equations.add(&terms, dot(&terms, &self.values), strength * self.weight);
        }
        equations
    }

    fn best(&self, damping: f64) -> Terms {
        let mut equations = self.damping(damping);
        self.sections.iter().for_each(|section| equations.merge(section));
        equations.solve()
    }
}

/// `guess` has a forward pass and a slope.
pub fn fit(source: &SourceEngine, guess: &Costs) -> Fitted {
    let mut values = [0.0; TERMS];
    values[0] = guess.coefficients[PASS];
    values[1] = guess.coefficients[FIRST_SLOPE];
    let mut attempt = Attempt::of(source, &values, true);
    let mut damping = DAMPING;
    let mut failures = 0;
    for _ in 0..MAX_ROUNDS {
        let Some(probe_share) = PROBE_SHARES.get(failures) else { break };
        let near = Linearized::at(source, &values, &attempt, *probe_share);
        let steps =
            [1.0, 10.0, 100.0, 1000.0].into_iter().map(|factor| (damping * factor, near.best(damping * factor)));
        let scaled = SCALES.into_iter().map(|scale| (DAMPING, values.map(|value| value * scale)));
        let mut tries =
            steps.chain(scaled).map(|(damping, values)| (damping, values, Attempt::of(source, &values, true)));
        match tries.find(|(.., result)| result.loss() < attempt.loss() * (1.0 - MIN_GAIN)) {
            Some((used, better, result)) => {
                damping = (used / 10.0).max(MIN_DAMPING);
                values = better;
                attempt = result;
                failures = 0;
            }
            None => failures += 1,
        }
    }
    let near = Linearized::at(source, &values, &attempt, PROBE_SHARES[0]);
    // A resample's change is taken from the same linear function's own best, which may differ from the fit.
    let centre = near.best(DAMPING);
    let shifted =
        |other: Terms| costs_of(&std::array::from_fn(|number| values[number] + other[number] - centre[number]));
    let tpot_errors: Vec<f64> =
        attempt.errors.iter().zip(&attempt.is_tpot).filter(|(_, is_tpot)| **is_tpot).map(|(error, _)| *error).collect();
    let section_means = tpot_errors
        .chunks(tpot_errors.len().div_ceil(SECTIONS).max(1))
        .map(|section| section.iter().sum::<f64>() / section.len() as f64);
    Fitted {
        costs: costs_of(&values),
        resampled: resamples(&near.damping(DAMPING), &near.sections).map(shifted).collect(),
        section_errors: section_means.collect(),
        seen: attempt.shapes.seen(MIN_SEEN_SHARE, u64::MAX),
    }
}
