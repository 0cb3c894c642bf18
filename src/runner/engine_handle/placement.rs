//! Where a launched engine runs: below its supervisor, in a container that abreast started, or behind a container's
//! client that the user's own command started. That decides what can be measured of its processes.

use std::collections::BTreeMap;

use crate::engines::container::{self, Container};
use crate::engines::{self, EngineProcess, LaunchCommand, LaunchInfo, LaunchSettings, LineupEntry};
use crate::error::Result;
use crate::machine::{Process, ProcessTree};
use crate::model::Caveat;
use crate::runner::context::RunContext;

#[derive(Default)]
pub struct Placement {
    /// None where they cannot be seen.
    pub processes: Option<ProcessTree>,
    /// None if it is not known to be pinned.
    pub cpus: Option<Vec<usize>>,
    /// The container's client that its `command` runs.
    client: Option<&'static str>,
}

/// Checks that what an engine is launched from is there. For an image, makes `command` the one to run in the container.
pub fn prepare(
    entry: &LineupEntry,
    command: &mut LaunchCommand,
    settings: &LaunchSettings,
    context: &RunContext,
) -> Result<Option<Container>> {
    let Some(container_settings) = &settings.container else {
        command.find_program()?;
        return container::check_own_command(command).map(|()| None);
    };
    let uuids = context.gpus.as_ref().map(|gpus| gpus.uuids()).unwrap_or_default();
    let wants_gpus = !engines::possible_gpus(entry, &uuids).is_empty();
    let mut container = Container::new(container_settings, settings.cpus.as_deref(), wants_gpus)?;
    container.adapt(command, entry.model.as_deref());
    Ok(Some(container))
}

impl Placement {
    /// Of a launch that is ready, with what its facts are read from.
    pub fn find(
        running: &EngineProcess,
        settings: &LaunchSettings,
        container: Option<&Container>,
    ) -> (Placement, LaunchInfo) {
        let mut processes = running.processes();
        let pids = processes.as_mut().map(ProcessTree::pids).unwrap_or_default();
        let mut info = LaunchInfo {
            command: running.command.clone(),
            log: running.log_head(),
            pids,
            container: container.map(Container::describe),
        };
        if let Some(client) = container::client_among(&info.pids) {
            // The client has these variables, and the engine does not.
            info.command.env.clear();
            info.command.image_env = Some(BTreeMap::new());
            info.pids.clear();
            return (Placement { client: Some(client), ..Placement::default() }, info);
        }
        // A runtime may ignore the CPUs that it was given.
        let is_pinned = |cpus: &Vec<usize>| {
            let allowed = info.pids.first().and_then(|pid| Process(*pid).allowed_cpus());
            container.is_none() || allowed.is_some_and(|allowed| allowed.iter().all(|cpu| cpus.contains(cpu)))
        };
        (Placement { processes, cpus: settings.cpus.clone().filter(is_pinned), client: None }, info)
    }

    /// What the lineup asked for or expects, and did not get.
    pub fn caveat(&self, engine: &str, settings: &LaunchSettings) -> Option<Caveat> {
        let (message, remedy) = if let Some(client) = self.client {
            let message = format!(
                "{engine} was started through {client} by its `command`, so its CPU time and memory are unknown, and \
                 `env`, `cpus` and probes did not reach it"
            );
            (message, "give `image` in the lineup in place of `command`")
        } else if self.processes.is_none() {
            let message =
                format!("the processes of {engine}'s container cannot be seen, so its CPU time and memory are unknown");
            (message, "run abreast on the Linux machine that runs the container, and not in a container of its own")
        } else if settings.cpus.is_some() && self.cpus.is_none() {
            let message = format!("{engine}'s container was not kept to its `cpus`");
            (message, "allow the cpuset controller for this user, and put --cpuset-cpus in `container_args`")
        } else {
            return None;
        };
        Some(Caveat { message, remedy: remedy.into() })
    }
}
