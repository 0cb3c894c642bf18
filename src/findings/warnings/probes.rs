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
    warnings
}
