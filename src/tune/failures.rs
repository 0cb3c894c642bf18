//! How likely a setting is to start, from the settings that did not.

use super::belief::Point;
use crate::model::{Tuning, TuningTrial};

/// How likely a setting is to fail that has everything that was new about one that failed.
const BLAME: f64 = 0.9;

/// The positions of one flag, or of two.
type Flags = [usize; 2];

/// Each failed trial with what no working trial had of it: single values, or if there are none, pairs of them.
pub struct Suspects<'a>(Vec<(&'a TuningTrial, Vec<Flags>)>);

impl<'a> Suspects<'a> {
    pub fn of(tuning: &'a Tuning) -> Suspects<'a> {
        let suspects = |failed: &'a TuningTrial| {
            let working = || tuning.measured().map(|(trial, _)| trial).filter(|trial| trial.space == failed.space);
            let is_new = |flags: &Flags| !working().any(|trial| agree(&trial.choice, &failed.choice, *flags));
            let positions = 0..failed.choice.len();
            let values: Vec<Flags> = positions.clone().map(|at| [at, at]).filter(is_new).collect();
            let pairs = positions.flat_map(|second| (0..second).map(move |first| [first, second]));
            (failed, if values.is_empty() { pairs.filter(is_new).collect() } else { values })
        };
        Suspects(tuning.current_trials().filter(|trial| trial.figures.is_none()).map(suspects).collect())
    }

    pub fn chance_to_start(&self, (space, choice): Point) -> f64 {
        let chance = |(failed, suspects): &(&TuningTrial, Vec<Flags>)| {
            let shared = suspects.iter().filter(|flags| agree(choice, &failed.choice, **flags)).count();
            if failed.choice == choice { 0.0 } else { 1.0 - BLAME * shared as f64 / suspects.len().max(1) as f64 }
        };
        self.0.iter().filter(|(failed, _)| failed.space == space).map(chance).product()
    }
}

fn agree(a: &[usize], b: &[usize], flags: Flags) -> bool {
    flags.into_iter().all(|at| a[at] == b[at])
}
