//! Doubts about a run as a whole.

use super::{Warning, WarningKind};
use crate::model::{Manifest, Run, Status};
use crate::text::listed;
use crate::time::Nanos;

pub fn find(run: &Run) -> Vec<Warning> {
    let (manifest, mut warnings) = (&run.manifest, Vec::new());
    let simulated: Vec<&str> =
        manifest.engines.iter().filter(|engine| engine.simulated).map(|engine| &*engine.name).collect();
    if !simulated.is_empty() {
        warnings.push(Warning::new(
            WarningKind::Simulated,
            format!("the figures of {} are simulated", listed(simulated)),
            "measure a real engine before drawing conclusions",
        ));
    }
    if manifest.status == Status::Partial {
        let why = manifest.notes.last().map_or("it was killed, or is still going", String::as_str);
        warnings.push(Warning::new(
            WarningKind::Partial,
            format!("the run is partial: {why}"),
            "what was measured stands; run it again for the rest",
        ));
    }
    warnings.extend(about_shards(manifest));
    let caveats = manifest.caveats.iter();
    warnings.extend(caveats.map(|caveat| Warning::new(WarningKind::Uncontrolled, &caveat.message, &caveat.remedy)));
    let skipped = manifest
        .levels
        .iter()
        .filter_map(|level| level.recording.as_ref())
        .flat_map(|recording| recording.skipped.sentences());
    let remedy = "mend those lines, if they should have been sent";
    warnings.extend(
        std::collections::BTreeSet::from_iter(skipped)
            .into_iter()
            .map(|sentence| Warning::new(WarningKind::SkippedRows, sentence, remedy)),
    );
    warnings
}

fn about_shards(manifest: &Manifest) -> Vec<Warning> {
    let warn = |message: String, remedy: &str| Warning::new(WarningKind::Shards, message, remedy);
    let part = manifest.shard.map(|shard| {
        warn(
            format!("this is shard {} of {}, with its part of the load", shard.index, shard.count),
            "`abreast report` merges the shards' folders",
        )
    });
    let missing = manifest.merged.as_ref().filter(|merged| !merged.missing.is_empty()).map(|merged| {
        let message = format!(
            "of {} shards these are missing, and their load with them: {}",
            merged.shards,
            listed(&merged.missing)
        );
        warn(message, "name every shard's folder; if one never ran, the engines had less load than planned")
    });
    let unsure = manifest
        .merged
        .as_ref()
        .filter(|merged| merged.clock_uncertainty_ns.is_none_or(|apart| apart > Nanos::millis(50)));
    let unsure = unsure.map(|merged| {
        let apart = merged.clock_uncertainty_ns.map_or("any distance".into(), |apart| apart.to_string());
        let message =
            format!("the shards' clocks may have been {apart} apart, which blurs the window's edges but no latency");
        warn(message, "run chrony or another NTP client on each machine")
    });
    [part, missing, unsure].into_iter().flatten().collect()
}
