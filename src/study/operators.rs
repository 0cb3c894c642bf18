//! The passes in which a study times operators, so that sampling touches none of its other figures.

use std::sync::Arc;

use super::speed::Speeds;
use crate::error::Result;
use crate::model::OPERATORS;
use crate::plan::{Level, Load};
use crate::runner::LevelPlan;
use crate::time::{Nanos, Period};
use crate::workload::{Length, Window, Workload};

/// These passes are short, so sampling may take much of them.
const SAMPLING_BUDGET: f64 = 0.25;

/// The requests for each user, from the most down.
const ROUNDS: [u64; 3] = [4, 2, 1];

/// Enough steps for some to be sampled and more to be plain.
const MIN_OUTPUT_TOKENS: u32 = 16;

/// One repeat of the first and the last of `scaling`, as large as `budget` allows.
pub fn plans(scaling: &[LevelPlan], speeds: &Speeds, budget: Nanos) -> Result<Vec<LevelPlan>> {
    let ends = || scaling.first().into_iter().chain(scaling.last().filter(|_| scaling.len() > 1));
    let sizes = ROUNDS.map(|rounds| (rounds, 1)).into_iter().chain([(1, 2), (1, 4)]);
    let mut plans = Vec::new();
    for (rounds, output_divisor) in sizes {
        plans = ends().map(|plan| sized(plan, rounds, output_divisor)).collect::<Result<_>>()?;
        if speeds.total(&plans) <= budget {
            break;
        }
    }
    Ok(plans)
}

fn sized(plan: &LevelPlan, rounds: u64, output_divisor: u32) -> Result<LevelPlan> {
    let users = if let Load::Users(users) = plan.level.load { users } else { 8 };
    let mut workload = Workload::clone(&plan.level.workload);
    workload.window = Window { requests: Some(u64::from(users) * rounds), ..Window::default() };
    workload.slo = Default::default();
    if let Some(stagger) = workload.arrival.as_mut().and_then(|arrival| arrival.stagger.as_mut()) {
        *stagger = Period::default();
    }
    if let Some(lengths) = workload.lengths.as_mut().filter(|_| output_divisor > 1) {
        lengths.output =
            Length::fixed((lengths.output.max / output_divisor).max(MIN_OUTPUT_TOKENS).min(lengths.output.max));
    }
    let level = Level { workload: Arc::new(workload), ..plan.level.clone() };
    Ok(LevelPlan::new(OPERATORS, level)?.with_operators(SAMPLING_BUDGET))
}
