//! What the final round of a tuning may claim.

use super::queue::{Engine, Load, Plan, engine, plan};
use crate::findings::Findings;
use crate::findings::tuning::Conclusion;
use crate::model::{Entrant, FinalRound, Tuning, TuningTrial};

#[test]
fn a_gain_that_only_the_windows_edges_make_is_not_claimed() {
    // One slot ends a request in 0.4 s, and four end four in 1.6 s. The window holds 25 tokens of one and 28 of the other.
    let own = Engine { prefill: 0.3, tpot: 0.025, noise: 0.001, ..engine("own") };
    for (slowness, conclusion) in [(1.0, Conclusion::Keep), (0.2, Conclusion::Gain)] {
        let other = Engine { name: "other", slots: 4, prefill: 0.1 * slowness, tpot: 0.375 * slowness, ..own.clone() };
        let mut tables = Plan { window: 2.2, repeats: 5, ..plan(&[Load::Users(4)]) }.tables(&[own.clone(), other]);
        let entrant = |name: &str, trial| Entrant { name: name.into(), trial, is_own: trial == 1, worth: Vec::new() };
        let round = FinalRound { entrants: vec![entrant("own", 1), entrant("other", 2)], ..FinalRound::default() };
        let own_trial = TuningTrial { number: 1, figures: Some(Default::default()), ..TuningTrial::default() };
        tables.manifest.about.tuning =
            Some(Tuning { final_round: Some(round), trials: vec![own_trial], ..Tuning::default() });
        let findings = Findings::of(tables.into_run()).unwrap();
        let tuned = findings.tuned().unwrap();
        let ratio = tuned.gains[0].ratio.as_ref().unwrap().value;
        assert!(ratio > 1.1 && tuned.conclusion == conclusion, "{tuned:?}");
    }
}
