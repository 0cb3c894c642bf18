//! Warnings about a run as a whole.

use super::warning::{Problem, Warning};
use crate::findings::fairness::{CheckResult, CheckStatus, FairnessCheck};
use crate::model::{Manifest, Skipped, Status};
use crate::time::Nanos;

const MAX_SHARD_CLOCK_ERROR: Nanos = Nanos::millis(50);

pub fn find(manifest: &Manifest, fairness: &[FairnessCheck]) -> Vec<Warning> {
    let mut problems = Vec::new();
    let simulated = manifest.engines.iter().filter(|engine| engine.simulated);
    let engines: Vec<String> = simulated.map(|engine| engine.name.clone()).collect();
    if !engines.is_empty() {
        problems.push(Problem::Simulated { engines });
    }
    if manifest.status == Status::Partial {
        problems.push(Problem::Partial);
    }
    problems.extend(manifest.shard.map(Problem::OneShard));
    if let Some(merged) = &manifest.merged {
        if !merged.missing.is_empty() {
            problems.push(Problem::MissingShards { shards: merged.shards, missing: merged.missing.clone() });
        }
        if merged.clock_uncertainty_ns.is_none_or(|error| error > MAX_SHARD_CLOCK_ERROR) {
            problems.push(Problem::ShardClocksApart(merged.clock_uncertainty_ns));
        }
    }
    problems.extend(manifest.caveats.iter().cloned().map(Problem::Uncontrolled));
    let recordings = manifest.levels.iter().filter_map(|level| level.recording.as_ref());
    let skipped: Vec<Skipped> = recordings.map(|recording| recording.skipped.clone()).collect();
    if skipped.iter().any(|skipped| skipped.rows() > 0) {
        problems.push(Problem::SkippedRows(skipped));
    }
    for check in fairness {
        match &check.result {
            // A handicap that all engines share fails no check, and still lowers the figures.
            CheckResult::Builds(builds) => {
                problems.extend(builds.iter().flat_map(|build| &build.handicaps).cloned().map(Problem::Handicap));
            }
            _ if check.status() == CheckStatus::Unfair => problems.push(Problem::FailedCheck(check.clone())),
            _ => {}
        }
    }
    problems.into_iter().map(Warning::new).collect()
}
