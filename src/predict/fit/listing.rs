//! What a source leaves open about llama.cpp's listing of its host cache, which it does for most new requests.

use super::priors::BOOKKEEPING_SECONDS;
use crate::simulator::costs::Costs;
use crate::simulator::{Amount, Step, Totals};

/// By which prefills may be slower or faster for it.
const MAX_FACTOR: f64 = 3.0;

/// Sums over the source's steps.
#[derive(Default)]
pub struct Listing {
    listed_prompts: f64,
    new_requests: f64,
}

impl Listing {
    pub fn add(&mut self, step: &Step) {
        self.listed_prompts += step.work.amounts[Amount::ListedPrompts as usize];
        self.new_requests += step.work.amounts[Amount::NewRequests as usize];
    }

    /// A source's host cache holds about as many prompts for most of its time, so their cost cannot be told from a
    /// fixed cost of a request. This is the logarithm by which prefills may be slower with more prompts, or faster.
    pub fn prefill_margin(&self, totals: &Totals) -> f64 {
        let as_in_source = self.listed_prompts / self.new_requests.max(1.0) * totals.prompts as f64;
        let seconds = BOOKKEEPING_SECONDS * (totals.listed_prompts - as_in_source);
        (1.0 + seconds / totals.prefill_seconds.max(f64::MIN_POSITIVE)).clamp(MAX_FACTOR.recip(), MAX_FACTOR).ln()
    }
}

/// The seconds of logging that list. They are charged to the step of a prefill, but the log's thread can take them later.
pub fn logging_seconds(totals: &Totals, costs: &Costs) -> f64 {
    totals.listed_prompts * costs.coefficients[Amount::LoggedPrompts as usize]
}
