//! What sampling cost one engine at one level, and how far its samples can be trusted.

use std::collections::BTreeMap;

use serde::Serialize;

use super::pass_steps::Steps;
use super::step::StepKind;
use crate::findings::stats::median;
use crate::model::PassRow;
use crate::time::Nanos;

/// A sampled step that is this much slower than a plain one no longer shows what a plain one does.
const MAX_TRUSTED_INFLATION: f64 = 0.25;

/// One pass that probes followed. Its times are as measured.
pub struct PassSteps {
    pub pass: PassRow,
    pub steps: Steps,
}

#[derive(Clone, Debug, Serialize)]
pub struct Sampling {
    pub engine: String,
    pub level: u32,
    /// The share of the time that sampling was allowed to take.
    pub budget: f64,
    pub steps: BTreeMap<StepKind, StepCount>,
    /// The time that sampling took from the engine, and its share of the passes.
    pub added_ns: Nanos,
    pub added_share: f64,
    /// The median share of a sampled step's forward pass that its operators cover.
    pub coverage: Option<f64>,
    /// How much longer the median sampled step took than plain steps of its shape: 0.1 is 10%.
    pub inflation: Option<f64>,
    /// The sampled steps that had such plain steps.
    pub compared_steps: usize,
    /// What three quarters of them were inflated by at least. One step that lost its core does not move it.
    #[serde(skip)]
    pub least_usual_inflation: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct StepCount {
    pub all: u64,
    pub sampled: u64,
}

impl Sampling {
    /// `passes` are the repeats of `level` on `engine`.
    pub fn of(engine: &str, level: u32, budget: f64, passes: &[&PassSteps]) -> Sampling {
        let mut steps: BTreeMap<StepKind, StepCount> = BTreeMap::new();
        let mut added_ns = Nanos::ZERO;
        let mut coverages = Vec::new();
        let mut ratios = Vec::new();
        for step in passes.iter().flat_map(|pass| &pass.steps.all) {
            let count = steps.entry(step.kind()).or_default();
            count.all += 1;
            let Some(sample) = &step.sample else { continue };
            added_ns = added_ns + step.added_ns();
            let twin_ns = sample.twin_ns.filter(|time| *time > Nanos::ZERO);
            ratios.extend(twin_ns.map(|twin_ns| step.forward_ns.as_secs() / twin_ns.as_secs()));
            if sample.has_operators() {
                count.sampled += 1;
                coverages.push(sample.times.in_operators().as_secs() / sample.times.total().as_secs());
            }
        }
        let seconds: f64 = passes.iter().map(|PassSteps { pass, .. }| (pass.end_ns - pass.start_ns).as_secs()).sum();
        ratios.sort_by(f64::total_cmp);
        Sampling {
            engine: engine.to_owned(),
            level,
            budget,
            steps,
            added_ns,
            added_share: added_ns.as_secs() / seconds.max(1e-9),
            coverage: median(coverages),
            compared_steps: ratios.len(),
            least_usual_inflation: ratios.get(ratios.len() / 4).map(|ratio| ratio - 1.0),
            inflation: median(ratios).map(|ratio| ratio - 1.0),
        }
    }

    pub fn sampled_steps(&self) -> u64 {
        self.steps.values().map(|count| count.sampled).sum()
    }

    pub fn is_too_inflated(&self) -> bool {
        self.least_usual_inflation.is_some_and(|inflation| inflation > MAX_TRUSTED_INFLATION)
    }
}
