//! An engine's lineup entry as a run stores it, so that the report can show a lineup that repeats the run.

use std::path::PathBuf;

use crate::engines::{Deployment, KnownSettings, LaunchSettings, LineupEntry};
use crate::model::EntryRecord;

pub fn of(entry: &LineupEntry) -> EntryRecord {
    if let Some(varied) = &entry.varied_from {
        return EntryRecord { vary: varied.vary.clone(), ..of(&varied.base) };
    }
    let text = |path: &PathBuf| path.to_string_lossy().into_owned();
    let record = EntryRecord {
        name: entry.name.clone(),
        kind: entry.kind.as_ref().map(|kind| kind.name.clone()),
        is_authenticated: entry.key.is_some(),
        model: entry.model.clone(),
        source: entry.source.as_ref().map(text),
        probe_dir: entry.probe_dir.as_ref().map(text),
        price_per_hour: entry.price_per_hour,
        disclosure: entry.disclosure.clone(),
        ..EntryRecord::default()
    };
    let Deployment::Launched(launch) = &entry.deployment else { return EntryRecord { is_attached: true, ..record } };
    let settings = KnownSettings::of(&entry.kind.clone().unwrap_or_default());
    let container = launch.container.as_ref();
    EntryRecord {
        image: container.map(|container| container.image.clone()),
        container: container.and_then(|container| container.runtime),
        container_args: container.map(|container| settings.redact_command(&container.args)).unwrap_or_default(),
        command: launch.command.as_deref().map(|command| settings.redact_command(command)),
        args: settings.redact_command(&launch.args),
        env: settings.redact_env(&launch.env),
        ready_timeout_ns: Some(launch.ready_timeout)
            .filter(|timeout| *timeout != LaunchSettings::DEFAULT_READY_TIMEOUT),
        ..record
    }
}
