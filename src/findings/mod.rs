//! What a run means. Each analysis is a pure function, in a file or folder of its own, from a run or from other
//! findings to a typed finding. None writes English, and none asks for an engine's name or a level's.

pub mod capacity;
pub mod choice;
pub mod cold_start;
pub mod compare;
pub mod cost;
pub mod depth;
pub mod diagnosis;
pub mod drift;
mod edges;
pub mod energy;
mod engine_level;
pub mod exhaustion;
pub mod explanation;
pub mod fairness;
pub mod gaps;
mod gauges;
pub mod greedy;
pub mod latency;
pub mod launches;
pub mod occupancy;
pub mod overload;
pub mod pass_series;
pub mod path;
pub mod precision;
pub mod prediction;
pub mod probes;
pub mod ranking;
pub mod results;
pub mod reuse;
pub mod roofline;
pub mod saturation;
pub mod scaling;
mod sections;
mod send_lag;
pub mod slo;
pub mod speculation;
mod stalls;
pub mod stats;
pub mod steps;
pub mod sweep;
#[cfg(test)]
mod tests;
mod tokens;
pub mod tuning;
pub mod verdict;
pub mod warnings;

use std::sync::OnceLock;

pub use gauges::MAX_LAST_READING_DELAY;
pub use results::LevelResult;
pub use stats::{Basis, Distribution, Estimate};
pub use verdict::Verdict;

use self::probes::ProbeFindings;
use self::results::Measurements;
use crate::error::Result;
use crate::model::{ReuseRow, Run};

/// A run with its findings, for callers that need several. Each analysis runs when it is first asked for, and once.
pub struct Findings {
    /// Without the time that sampling operators added. [`Run::as_measured`] has the times of the tables.
    pub run: Run,
    pub measurements: Measurements,
    pub probes: ProbeFindings,
    pub times: Vec<gaps::LevelTimes>,
    memo: Memo,
}

#[derive(Default)]
struct Memo {
    cache_breaks: OnceLock<Vec<reuse::ClientBreaks>>,
    capacity: OnceLock<Vec<capacity::SloCapacity>>,
    cold_start: OnceLock<Vec<cold_start::ColdStart>>,
    costs: OnceLock<cost::Costs>,
    depth: OnceLock<Vec<depth::Depth>>,
    diagnoses: OnceLock<Vec<diagnosis::Diagnosis>>,
    drift: OnceLock<Vec<drift::Drift>>,
    exhaustion: OnceLock<Vec<exhaustion::Exhaustion>>,
    fairness: OnceLock<Vec<fairness::FairnessCheck>>,
    gaps: OnceLock<Vec<gaps::Gap>>,
    rooflines: OnceLock<Vec<roofline::Roofline>>,
    step_times: OnceLock<Vec<gaps::StepTimes>>,
    greedy: OnceLock<Vec<greedy::Agreement>>,
    ranking: OnceLock<Vec<ranking::Ranking>>,
    reuse: OnceLock<reuse::PrefixReuse>,
    scaling: OnceLock<Vec<scaling::Scaling>>,
    tuned: OnceLock<Option<tuning::Tuned>>,
    warnings: OnceLock<Vec<warnings::Warning>>,
}

impl Findings {
    /// Reads the run's tokens and spans, which is all that can fail.
    pub fn of(mut run: Run) -> Result<Findings> {
        // Nothing is known of a matrix's entry that never started, and it would make every comparison unknown.
        let is_unplayed =
            |name: &str| run.manifest.is_in_a_matrix(name) && run.passes.iter().all(|pass| *pass.engine != *name);
        let played = run.manifest.engines.iter().filter(|engine| !is_unplayed(&engine.name));
        run.manifest.engines = played.cloned().collect();
        let run = steps::without_sampling(run)?;
        let measurements = results::measure(&run)?;
        let probes = ProbeFindings::of(&run)?;
        let times = gaps::LevelTimes::read(&run, &probes)?;
        Ok(Findings { run, measurements, probes, times, memo: Memo::default() })
    }

    pub fn results(&self) -> &[LevelResult] {
        &self.measurements.results
    }

    pub fn result(&self, engine: &str, level: u32) -> Option<&LevelResult> {
        results::result_of(self.results(), engine, level)
    }

    pub fn cache_breaks(&self) -> &[reuse::ClientBreaks] {
        self.memo.cache_breaks.get_or_init(|| reuse::client_breaks(&self.run))
    }

    pub fn capacity(&self) -> &[capacity::SloCapacity] {
        self.memo.capacity.get_or_init(|| capacity::find(&self.run, self.results()))
    }

    pub fn misses_slo(&self) -> bool {
        capacity::misses_slo(&self.run, self.capacity())
    }

    pub fn cold_start(&self) -> &[cold_start::ColdStart] {
        self.memo.cold_start.get_or_init(|| cold_start::find(&self.run))
    }

    pub fn costs(&self) -> &cost::Costs {
        self.memo.costs.get_or_init(|| cost::find(&self.run, self.results(), self.capacity()))
    }

    pub fn depth(&self) -> &[depth::Depth] {
        self.memo.depth.get_or_init(|| depth::find(&self.run, &self.measurements.tokens))
    }

    pub fn diagnoses(&self) -> &[diagnosis::Diagnosis] {
        self.memo.diagnoses.get_or_init(|| diagnosis::find(&self.run, &self.measurements))
    }

    pub fn drift(&self) -> &[drift::Drift] {
        self.memo
            .drift
            .get_or_init(|| if self.run.manifest.prediction.is_some() { Vec::new() } else { drift::find(&self.run) })
    }

    pub fn kv_exhaustion(&self) -> &[exhaustion::Exhaustion] {
        let find = || exhaustion::find(&self.run, &self.measurements.tokens, &self.probes.observed);
        self.memo.exhaustion.get_or_init(find)
    }

    /// The slowest requests, with what the analysis of a full KV cache adds to them.
    pub fn slowest(&self) -> Vec<explanation::Explanation> {
        let mut slowest = self.probes.slowest.clone();
        for explanation in slowest.iter_mut().filter(|explanation| explanation.facts.is_none()) {
            let mut incidents = self.kv_exhaustion().iter().flat_map(|found| &found.incidents).copied();
            explanation.kv_incident = incidents
                .find(|incident| self.run.requests[incident.position].request_id == explanation.request.request_id);
        }
        slowest
    }

    pub fn fairness(&self) -> &[fairness::FairnessCheck] {
        // Each engine of a prediction is simulated alone, with the settings that were asked for.
        if self.run.manifest.prediction.is_some() {
            return &[];
        }
        self.memo.fairness.get_or_init(|| fairness::check(&self.run, &self.prefix_reuse().unplanned))
    }

    pub fn times_of(&self, engine: &str, level: u32) -> Option<&gaps::LevelTimes> {
        self.times.iter().find(|times| times.engine == engine && times.level == level)
    }

    pub fn gaps(&self) -> &[gaps::Gap] {
        self.memo.gaps.get_or_init(|| gaps::find(&self.run, &self.times, self.results()))
    }

    pub fn step_times(&self) -> &[gaps::StepTimes] {
        self.memo.step_times.get_or_init(|| gaps::step_times(&self.run, &self.times))
    }

    pub fn rooflines(&self) -> &[roofline::Roofline] {
        self.memo.rooflines.get_or_init(|| roofline::find(&self.run, &self.probes))
    }

    pub fn greedy(&self) -> &[greedy::Agreement] {
        self.memo.greedy.get_or_init(|| greedy::find(&self.run, &self.measurements.tokens.texts))
    }

    pub fn ranking(&self) -> &[ranking::Ranking] {
        self.memo.ranking.get_or_init(|| ranking::find(&self.run, self.results()))
    }

    pub fn reuse(&self) -> &[reuse::ReuseResult] {
        &self.prefix_reuse().results
    }

    /// The rows are not kept, so this runs the analysis of reuse each time. Call it before [`Findings::reuse`].
    pub fn visit_reuse_rows(&self, visit: &mut dyn FnMut(ReuseRow)) {
        let found = reuse::find(&self.run, &self.probes.observed, visit);
        self.memo.reuse.get_or_init(|| found);
    }

    fn prefix_reuse(&self) -> &reuse::PrefixReuse {
        self.memo.reuse.get_or_init(|| reuse::find(&self.run, &self.probes.observed, &mut drop))
    }

    pub fn scaling(&self) -> &[scaling::Scaling] {
        self.memo.scaling.get_or_init(|| scaling::find(&self.run, self.results()))
    }

    /// None unless `abreast tune` made the run.
    pub fn tuned(&self) -> Option<&tuning::Tuned> {
        self.memo.tuned.get_or_init(|| tuning::find(&self.run, self.results())).as_ref()
    }

    pub fn warnings(&self) -> &[warnings::Warning] {
        let find = || warnings::find(&self.run, self.results(), self.drift(), &self.probes, self.fairness());
        self.memo.warnings.get_or_init(find)
    }
}
