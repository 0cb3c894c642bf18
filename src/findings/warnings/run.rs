//! Warnings about a run as a whole.

use super::warning::{Problem, Warning};
use crate::findings::fairness::{CheckResult, CheckStatus, FairnessCheck};
use crate::model::{FirstRows, Manifest, Skipped, Status};
use crate::time::Nanos;

const MAX_SHARD_CLOCK_ERROR: Nanos = Nanos::millis(50);

/// A mean length that differs from the slice's by more than this share makes a level unrepresentative.
const MAX_LENGTH_ERROR: f64 = 0.1;

pub fn find(manifest: &Manifest, fairness: &[FairnessCheck]) -> Vec<Warning> {
    let mut problems = Vec::new();
    let simulated = manifest.engines.iter().filter(|engine| engine.simulated);
    let engines: Vec<String> = simulated.map(|engine| engine.name.clone()).collect();
    if manifest.prediction.is_some() {
        problems.push(Problem::Predicted);
    } else if !engines.is_empty() {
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
    let skipped: Vec<Skipped> = recordings.clone().map(|recording| recording.skipped.clone()).collect();
    if skipped.iter().any(|skipped| skipped.rows() > 0) {
        problems.push(Problem::SkippedRows(skipped));
    }
    let unsent: Vec<_> = recordings.map(|recording| recording.unsent.clone()).collect();
    if unsent.iter().any(|unsent| !unsent.is_empty()) {
        problems.push(Problem::UnsentParts(unsent));
    }
    for check in fairness {
        match &check.result {
            // A handicap that all engines share fails no check, and still lowers the figures.
            CheckResult::Builds(builds) => {
                let handicaps = builds.iter().flat_map(|build| &build.handicaps);
                let untried = handicaps.filter(|handicap| !names_a_tried_flag(manifest, &handicap.remedy));
                problems.extend(untried.cloned().map(Problem::Handicap));
            }
            _ if check.status() == CheckStatus::Unfair => problems.push(Problem::FailedCheck(check.clone())),
            _ => {}
        }
    }
    problems.into_iter().map(Warning::new).chain(unrepresentative_sample(manifest)).collect()
}

/// A tuning has measured what such a remedy is worth.
fn names_a_tried_flag(manifest: &Manifest, remedy: &str) -> bool {
    let trials = manifest.tuning.iter().flat_map(|tuning| tuning.measured());
    let mut flags = trials.flat_map(|(trial, _)| &trial.changes).filter_map(|change| change.split(' ').next());
    flags.any(|flag| remedy.split([' ', ',', ';']).any(|word| word == flag))
}

/// One warning for all levels that sent only rows that are unlike the rest, with the figures of the worst.
fn unrepresentative_sample(manifest: &Manifest) -> Option<Warning> {
    let error = |FirstRows { sent, slice, .. }: &FirstRows| {
        let ratios = [sent.input_tokens / slice.input_tokens, sent.output_tokens / slice.output_tokens];
        ratios.into_iter().map(|ratio| (ratio - 1.0).abs()).fold(0.0, f64::max)
    };
    let levels = (0..).zip(&manifest.levels);
    let mut unlike: Vec<_> =
        levels.filter_map(|(level, record)| Some((level, record.recording.as_ref()?.first_rows?))).collect();
    unlike.retain(|(_, rows)| error(rows) > MAX_LENGTH_ERROR || !rows.is_slice_whole);
    let (level, rows) = *unlike.iter().max_by(|a, b| error(&a.1).total_cmp(&error(&b.1)))?;
    Some(Warning::at(unlike.iter().map(|(level, _)| *level), Problem::UnrepresentativeSample { level, rows }))
}
