//! Warnings about what one engine's probes missed.

use super::warning::{Problem, Warning};
use crate::findings::probes::ProbeFindings;
use crate::model::EngineRecord;

pub fn find(engine: &EngineRecord, probes: &ProbeFindings) -> Vec<Warning> {
    let Some(coverage) = &engine.probes else { return Vec::new() };
    if coverage.mechanism.is_none() {
        return vec![Warning::new(Problem::NoProbes { notes: coverage.notes.clone() })];
    }
    let mut warnings = Vec::new();
    let missed: Vec<_> = coverage.missed.iter().filter(|missed| !missed.optional).cloned().collect();
    if !missed.is_empty() {
        warnings.push(Warning::new(Problem::MissedProbes(missed)));
    }
    let misread: Vec<_> = probes.misread_passes.iter().filter(|pass| *pass.engine == engine.name).collect();
    if let Some(first) = misread.first() {
        let problem = Problem::ProbeIds { request_id: first.request_id.clone(), problem: first.problem };
        warnings.push(Warning::at(misread.iter().map(|pass| pass.level), problem));
    } else if !probes.levels.iter().any(|level| level.engine == engine.name && level.requests > 0) {
        warnings.push(Warning::new(Problem::NoRequestFollowed));
    }
    if coverage.events_lost > 0 {
        warnings.push(Warning::new(Problem::LostProbeEvents(coverage.events_lost)));
    }
    if !coverage.notes.is_empty() {
        warnings.push(Warning::new(Problem::ProbeNotes(coverage.notes.clone())));
    }
    warnings.extend(of_sampling(engine, probes));
    warnings
}

fn of_sampling(engine: &EngineRecord, probes: &ProbeFindings) -> Vec<Warning> {
    let own = || probes.sampling.iter().filter(|sampling| sampling.engine == engine.name);
    let mut warnings = Vec::new();
    let unsampled: Vec<u32> =
        own().filter(|sampling| sampling.sampled_steps() == 0).map(|sampling| sampling.level).collect();
    if !unsampled.is_empty() {
        warnings.push(Warning::at(unsampled, Problem::NoOperators));
    }
    let inflated = || own().filter(|sampling| sampling.is_too_inflated());
    if let Some(least) = inflated().filter_map(|sampling| sampling.least_usual_inflation).reduce(f64::min) {
        warnings.push(Warning::at(inflated().map(|sampling| sampling.level), Problem::InflatedSamples(least)));
    }
    warnings
}
