//! A source whose prompts all had about one length. It cannot tell the cost of a request from that of a prompt's tokens,
//! or from that of their attention.

use super::least_squares::NormalEquations;
use super::priors::{Decoding, hold_down};
use crate::model::{KvPool, Tokens};
use crate::predict::source::SourceEngine;
use crate::simulator::Amount;
use crate::simulator::costs::{Costs, REQUEST};

/// The longest prompt is less than this many times the shortest, without this share of them at each end.
const MAX_RATIO: f64 = 1.5;
const OUTLYING_SHARE: f64 = 0.05;

/// How strongly a cost for each request, and that of attention, are held down against all timings together.
const REQUEST_WEIGHT: f64 = 1e-4;
const ATTENTION_WEIGHT: f64 = 1e-2;

#[derive(Clone, Copy)]
pub struct OneLength {
    pub tokens: Tokens,
    kv_pool: KvPool,
}

impl OneLength {
    pub fn of(source: &SourceEngine) -> Option<OneLength> {
        let requests = source.passes.iter().flat_map(|pass| &pass.requests);
        let mut lengths: Vec<Tokens> =
            requests.filter(|request| !request.token_times.is_empty()).map(|request| request.job.input).collect();
        lengths.sort_unstable();
        let outlying = (OUTLYING_SHARE * lengths.len() as f64) as usize;
        let usual = &lengths[outlying..lengths.len() - outlying];
        let is_one = f64::from(*usual.last()?) < MAX_RATIO * f64::from(usual[0]);
        is_one.then(|| OneLength { tokens: usual[usual.len() / 2], kv_pool: source.settings.kv_pool })
    }

    /// That lies between a fixed cost and a quadratic one. `weight` is that of all timings.
    pub fn charge_by_the_token(self, weight: f64, rough: &Costs, decoding: &Decoding, equations: &mut NormalEquations) {
        let of_a_request =
            [Amount::NewRequests, Amount::PrefillSteps, Amount::ReadRequests, Amount::ReadingSteps, Amount::NewGraphs];
        for term in of_a_request.map(|amount| amount as usize).into_iter().chain([REQUEST]) {
            hold_down(term, REQUEST_WEIGHT * weight / rough.whole_step_seconds(1).powi(2), equations);
        }
        let pairs_per_second = f64::from(self.tokens).powi(2) / rough.whole_step_seconds(self.tokens);
        let mut hold = |amount: Amount, per_second: f64| {
            hold_down(amount as usize, ATTENTION_WEIGHT * weight * per_second.powi(2), equations);
        };
        let in_decoding = |amount: Amount| decoding.terms[amount as usize] / decoding.seconds.max(f64::MIN_POSITIVE);
        hold(Amount::PrefillPairs, pairs_per_second);
        hold(Amount::ContextTokens, in_decoding(Amount::ContextTokens));
        // What a unified pool scans grows with its requests, and not only with their length.
        if self.kv_pool == KvPool::Split {
            hold(Amount::ScannedPairs, pairs_per_second);
            hold(Amount::StridedPairs, pairs_per_second);
            hold(Amount::ScannedCells, in_decoding(Amount::ScannedCells));
            hold(Amount::StridedCells, in_decoding(Amount::ScannedCells));
        }
    }
}
