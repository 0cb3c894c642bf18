//! Differences between two runs that could explain a change in place of the one that is being tested.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::findings::LevelResult;
use crate::model::{EngineRecord, Forecast, LevelRecord, Manifest, Run};
use crate::secrets::HIDDEN;

/// A new build or setting is usually what a comparison is for, so it is not among these.
#[derive(Clone, Debug, PartialEq)]
pub enum Confounder {
    Requests,
    Model,
    Hardware,
    /// The mode, or the number of engines.
    Schedule,
    OnlyOneSimulated,
    /// Variables whose values are not stored, so that a change in them cannot be seen.
    HiddenVariables(BTreeSet<String>),
    /// An attached engine may have had the second run's prompts cached.
    SameSalt,
    /// A prediction is of other slots than were measured, at the level with this label.
    Slots {
        label: String,
        predicted: u32,
        measured: u32,
    },
}

pub fn find(
    before: &Manifest,
    after: &Manifest,
    engines: &[(&EngineRecord, &EngineRecord)],
    levels: &[(&LevelRecord, &LevelRecord)],
) -> Vec<Confounder> {
    let machine = |manifest: &Manifest| {
        let hardware = &manifest.hardware;
        let gpus: Vec<_> = hardware.gpus.iter().map(|gpu| gpu.model.clone()).collect();
        (hardware.cpu.clone(), hardware.cpu_count, gpus)
    };
    let schedule =
        |manifest: &Manifest| (manifest.engines.len() > 1).then_some((manifest.mode, manifest.engines.len()));
    let any = |differs: fn(&EngineRecord, &EngineRecord) -> bool| engines.iter().any(|(old, new)| differs(old, new));
    let variables = engines.iter().flat_map(|(_, new)| &new.launches).flat_map(|launch| &launch.env);
    let hidden: BTreeSet<String> =
        variables.filter(|(_, value)| *value == HIDDEN).map(|(name, _)| name.clone()).collect();
    let reuses_salt = before.salt == after.salt && before.epoch != after.epoch;
    let is_predicted = before.prediction.is_some() || after.prediction.is_some();
    // A prediction from a recording knows neither its machine nor its model.
    let lacks_machine = is_predicted && [before, after].iter().any(|run| run.hardware.system.is_empty());
    let candidates = [
        (sent_different_requests(before, after, levels), Confounder::Requests),
        (any(|old, new| old.model != new.model) && !lacks_machine, Confounder::Model),
        (machine(before) != machine(after) && !lacks_machine, Confounder::Hardware),
        (!is_predicted && schedule(before) != schedule(after), Confounder::Schedule),
        (!is_predicted && any(|old, new| old.simulated != new.simulated), Confounder::OnlyOneSimulated),
        (!is_predicted && !hidden.is_empty(), Confounder::HiddenVariables(hidden)),
        (!is_predicted && reuses_salt && any(|_, new| new.launches.is_empty()), Confounder::SameSalt),
    ];
    candidates.into_iter().filter(|(holds, _)| *holds).map(|(_, confounder)| confounder).collect()
}

/// None where both have a slot for every user.
pub fn other_slots(forecast: &Forecast, run: &Run, result: &LevelResult) -> Option<Confounder> {
    let pass = run.passes.iter().find(|pass| *pass.engine == result.engine && pass.level == result.level)?;
    let (predicted, measured) = (forecast.settings.slots, pass.slots?);
    let matters = predicted != measured && result.users.is_none_or(|users| users > predicted.min(measured));
    matters.then(|| Confounder::Slots { label: result.label.clone(), predicted, measured })
}

fn sent_different_requests(before: &Manifest, after: &Manifest, levels: &[(&LevelRecord, &LevelRecord)]) -> bool {
    let sent = |manifest: &Manifest, level: &LevelRecord| {
        let workload = manifest.workloads.get(level.workload).unwrap_or(&Value::Null);
        let encoding = (workload["endpoint"].clone(), workload["request"]["body"].clone());
        (level.digest, level.rate, level.speed, level.fixed_length, encoding)
    };
    // Runs of earlier releases sent the first repeat's arrivals and lengths in every repeat.
    let draws_differ = |old: &LevelRecord, new: &LevelRecord| {
        old.independent_repeats != new.independent_repeats && old.repeats.min(new.repeats) > 1 && old.users.is_none()
    };
    levels.iter().any(|(old, new)| sent(before, old) != sent(after, new) || draws_differ(old, new))
}
