//! An engine's state in a run, and its process: launched or reached, sampled, and stopped.

use std::collections::HashMap;
use std::sync::Arc;

use super::placement::{self, Placement};
use super::{entry_record, gpu_memory};
use crate::engines::container;
use crate::engines::{
    self, BlockHistory, Deployment, EngineProcess, Http, Identity, KnownSettings, LaunchCommand, LaunchInfo,
    LaunchSettings, LineupEntry, RequestEncoder, Sizing, Vocabulary,
};
use crate::error::{Error, Result};
use crate::machine::{MemoryUsed, ProcessTree};
use crate::model::{Caveat, EngineRecord, LaunchRecord, REPLICA_CHECK_READINGS};
use crate::replay::sampler::Sampler;
use crate::runner::context::RunContext;
use crate::runner::level_plan::LevelPlan;
use crate::runner::probing::Probing;
use crate::runner::resume::changes;
use crate::text::count;
use crate::time::Nanos;

pub struct EngineHandle {
    /// Its position in the lineup.
    pub number: usize,
    pub record: EngineRecord,
    pub samplers: Vec<Sampler>,
    /// Why it has dropped out of the run.
    pub failure: Option<Error>,
    pub probing: Probing,
    /// What could not be controlled about its launches.
    pub caveats: Vec<Caveat>,
    /// Set where it has a sizing of its own, in place of each level's.
    pub fixed_sizing: Option<Sizing>,
    pub(super) entry: LineupEntry,
    blocks: BlockHistory,
    /// It has served a pass since it was launched.
    pub(super) has_played: bool,
    /// Its last pass may have ended by cancelling requests, which llama.cpp keeps in its queue.
    pub(super) may_have_queue: bool,
    pub(super) identity: Option<Identity>,
    pub(super) vocabulary: Option<Vocabulary>,
    pub(super) encoders: HashMap<String, Arc<RequestEncoder>>,
    /// With the command that it was launched from, before its port was filled in.
    running: Option<(LaunchCommand, EngineProcess)>,
    /// Of its current launch.
    placement: Placement,
    /// From before its last launch, until the wait for that memory.
    gpu_memory_before: Option<MemoryUsed>,
    /// Its record is from before the run was resumed, and the engine must still match it.
    is_resumed: bool,
}

impl EngineHandle {
    pub fn new(number: usize, entry: &LineupEntry) -> EngineHandle {
        let (provisional_name, cpus) = match &entry.deployment {
            Deployment::Attached(address) => (address.authority().to_owned(), None),
            Deployment::Launched(launch_settings) => {
                (entry.kind.as_ref().map(|kind| kind.name.clone()).unwrap_or_default(), launch_settings.cpus.clone())
            }
        };
        let name = entry.name.clone().unwrap_or(provisional_name);
        EngineHandle {
            number,
            record: EngineRecord { name, cpus, entry: Some(entry_record::of(entry)), ..EngineRecord::default() },
            samplers: Vec::new(),
            failure: None,
            probing: Probing::Off,
            caveats: Vec::new(),
            fixed_sizing: None,
            entry: entry.clone(),
            blocks: BlockHistory::new(entry.model.as_deref()),
            has_played: false,
            may_have_queue: false,
            identity: None,
            vocabulary: None,
            encoders: HashMap::new(),
            running: None,
            placement: Placement::default(),
            gpu_memory_before: None,
            is_resumed: false,
        }
    }

    /// Whether its lineup entry agrees with a record from before a resume.
    pub fn matches(&self, record: &EngineRecord) -> bool {
        if record.is_waiting_for_launch() {
            return self.launch_settings().is_some() && self.record.name == record.name;
        }
        self.entry.name.as_ref().is_none_or(|name| *name == record.name)
            && self.entry.kind.as_ref().is_none_or(|kind| kind.name == record.kind)
            && self.launch_settings().is_some() != record.launches.is_empty()
    }

    pub fn resume(&mut self, record: &EngineRecord) {
        self.record = record.clone();
        self.is_resumed = !record.is_waiting_for_launch();
    }

    /// None for an attached engine.
    pub(super) fn launch_settings(&self) -> Option<&LaunchSettings> {
        if let Deployment::Launched(launch_settings) = &self.entry.deployment { Some(launch_settings) } else { None }
    }

    pub(super) fn is_up(&self) -> bool {
        self.launch_settings().is_none() || self.running.is_some()
    }

    pub(super) fn sizing_for(&self, plan: &LevelPlan) -> Option<Sizing> {
        self.fixed_sizing.or(plan.sizing)
    }

    /// The command that launches it for a level. None for an attached engine.
    pub(super) fn command_for(&self, plan: &LevelPlan) -> Result<Option<LaunchCommand>> {
        let (Some(launch_settings), Some(kind), Some(sizing)) =
            (self.launch_settings(), &self.entry.kind, self.sizing_for(plan))
        else {
            return Ok(None);
        };
        kind.launch
            .as_ref()
            .map(|launch| {
                let sizing = sizing.with_blocks(&self.blocks);
                LaunchCommand::new(&self.entry, kind, launch, launch_settings, &sizing, &plan.level.workload)
            })
            .transpose()
    }

    /// Whether it is a launched engine that is not running with the command for this level.
    pub(super) fn needs_other_command(&self, plan: &LevelPlan) -> Result<bool> {
        let current = self.running.as_ref().map(|(command, _)| command);
        Ok(self.command_for(plan)?.is_some_and(|wanted| current != Some(&wanted)))
    }

    /// Launches the engine for a level, or connects to an attached one, and reads what it is.
    pub(super) fn start(&mut self, plan: &LevelPlan, context: &RunContext) -> Result<Identity> {
        self.stop_and_release_gpus(context);
        let (address, started) = match (self.command_for(plan)?, self.entry.deployment.clone()) {
            (Some(command), Deployment::Launched(launch_settings)) => {
                let (address, started) = self.launch(command, &launch_settings, plan.probe, context)?;
                (address, Some(started))
            }
            (_, Deployment::Attached(address)) => (address, None),
            (None, Deployment::Launched(_)) => {
                return Err(Error::input("its engine file does not say how to launch it"));
            }
        };
        let entry = self.entry.clone();
        let http = Http::new(address, self.entry.key.as_deref())?;
        let with_headers = http.for_workload(&plan.level.workload);
        let (identity, build) = context.interrupt.run_blocking(move || {
            let identity = Identity::find(&entry, with_headers, started.as_ref())?;
            let build = engines::inspect_build(&identity, started.as_ref());
            Ok::<_, Error>((identity, build))
        })??;
        match self.record.launches.last_mut() {
            Some(launch) => {
                launch.facts = Some(identity.facts.clone());
                launch.build = Some(build);
            }
            None => self.record.build = Some(build),
        }
        if self.learn_blocks(plan, &identity, context)? {
            return self.start(plan, context);
        }
        self.start_samplers(&identity, plan.level.workload.scrape_interval.0, context);
        if self.identity.is_none() {
            self.record_identity(&identity)?;
        }
        Ok(self.identity.insert(Identity { http: http.at(identity.http.address.clone()), ..identity }).clone())
    }

    /// Whether what this launch holds shows that the level needs another number of blocks. That happens only once.
    fn learn_blocks(&mut self, plan: &LevelPlan, identity: &Identity, context: &RunContext) -> Result<bool> {
        let Some(sizing) = self.sizing_for(plan) else { return Ok(false) };
        self.blocks.add_launch(sizing.context_tokens, &identity.facts);
        let needs_launch = self.needs_other_command(plan)?;
        if let Some((held, wanted)) = identity.capacity.kv_tokens.zip(sizing.kv_tokens).filter(|_| needs_launch) {
            let (name, held, wanted) = (&self.record.name, count(held), count(wanted));
            context
                .progress
                .say(&format!("{name}'s KV cache holds {held} tokens, so it is started again for {wanted}"));
        }
        Ok(needs_launch)
    }

    fn start_samplers(&mut self, identity: &Identity, interval: Nanos, context: &RunContext) {
        let engine = self.number as u32;
        let RunContext { epoch, event_sender, gpus, .. } = context;
        self.samplers = vec![Sampler::of_metrics(engine, identity, interval, *epoch, event_sender.clone())];
        if self.running.is_none() {
            (0..REPLICA_CHECK_READINGS).for_each(|_| Sampler::read_now(&mut self.samplers));
        }
        if let Some(processes) = self.processes(identity, context) {
            let sampler =
                Sampler::of_processes(engine, processes, gpus.clone(), interval, *epoch, event_sender.clone());
            self.samplers.push(sampler);
        }
        if identity.http.address.is_loopback() && !identity.kind.simulated {
            self.samplers.extend(Sampler::of_cpu_energy(engine, interval, *epoch, event_sender.clone()));
        }
    }

    /// None if they cannot be seen, or have nothing to show: of an attached engine only the GPUs are read.
    fn processes(&self, identity: &Identity, context: &RunContext) -> Option<ProcessTree> {
        let address = &identity.http.address;
        match &self.running {
            Some(_) if self.placement.processes.is_some() => self.placement.processes.clone(),
            _ if self.is_up() && address.is_loopback() && context.gpus.is_some() => {
                Some(ProcessTree::listening_at(address.host(), address.port()))
            }
            _ => None,
        }
    }

    /// Adds the GPUs that it computes on now to its record. Call it after a request, which may have loaded the model.
    pub fn record_gpus(&mut self, context: &RunContext) {
        let (Some(gpus), Some(identity)) = (&context.gpus, &self.identity) else { return };
        let pids = self.processes(identity, context).map(|mut processes| processes.pids());
        let own = self.record.gpus.get_or_insert_default();
        own.extend(gpus.used_by(&pids.unwrap_or_default()));
        own.sort_unstable();
        own.dedup();
    }

    /// The GPUs that it was seen to use, or else those that it may use. Empty for an attached engine.
    pub fn launched_gpus(&self, context: &RunContext) -> Vec<u32> {
        let Some(gpus) = context.gpus.as_ref().filter(|_| self.launch_settings().is_some()) else { return Vec::new() };
        let gpu_use = self.record.launches.last().and_then(|launch| launch.build.as_ref()?.gpu.as_ref());
        match &self.record.gpus {
            _ if gpu_use.is_some_and(|gpu_use| gpu_use.is_used == Some(false)) => Vec::new(),
            Some(seen) if !seen.is_empty() => seen.clone(),
            _ => engines::possible_gpus(&self.entry, &gpus.uuids()),
        }
    }

    /// In a resumed run, this checks the earlier record and leaves it as it is.
    fn record_identity(&mut self, identity: &Identity) -> Result<()> {
        let Identity { http, kind, model, facts, capacity, .. } = identity.clone();
        let found = EngineRecord {
            kind: kind.name.clone(),
            simulated: kind.simulated,
            guide: kind.guide(),
            url: http.address.to_string(),
            cpus: self.placement.cpus.clone(),
            is_local: http.address.is_loopback(),
            model,
            facts,
            capacity,
            ..self.record.clone()
        };
        if self.is_resumed {
            return changes::refuse(&changes::of_engine(&self.record, &found));
        }
        self.record = found;
        Ok(())
    }

    fn launch(
        &mut self,
        command: LaunchCommand,
        launch_settings: &LaunchSettings,
        probe: bool,
        context: &RunContext,
    ) -> Result<(engines::Address, LaunchInfo)> {
        let mut tried = command.clone();
        let mut container = placement::prepare(&self.entry, &mut tried, launch_settings, context)?;
        let kind = self.entry.kind.clone().unwrap_or_default();
        let mut settings = KnownSettings::of(&kind);
        // A varied value is part of the engine's name, so it is no secret.
        settings.patterns.extend(self.entry.varied_from.iter().flat_map(|varied| varied.vary.keys().cloned()));
        let log = context.folder.log_path(self.number, &self.record.name)?;
        context.progress.say(&format!("Starting {} (its log is {})", self.record.name, log.display()));
        self.gpu_memory_before = context.gpus.as_ref().map(|gpus| gpus.memory_used());
        self.probing = if probe { Probing::add_to(&self.entry, &mut tried, container.as_mut())? } else { Probing::Off };
        // An optional flag that this version of the engine refuses is removed, and the launch is tried again.
        let (running, ready_after_ns) = loop {
            let cpus = launch_settings.cpus.as_deref();
            let mut running = EngineProcess::start(&tried, container.as_ref(), &settings, cpus, &log)?;
            let http = Http::new(running.address.clone(), self.entry.key.as_deref())?;
            match running.wait_until_ready(&http, kind.ready_path(), launch_settings.ready_timeout, context.interrupt) {
                Ok(waited) => break (running, waited),
                Err(error) => {
                    let is_optional = |flag: &String| kind.launch.iter().any(|launch| launch.optional.contains(flag));
                    let is_refused = |flag: &String| is_optional(flag) && running.refused_flag(flag);
                    let Some(position) = tried.args.iter().position(is_refused) else {
                        return Err(container::with_image_help(error, &tried));
                    };
                    tried.args.remove(position);
                }
            }
        };
        context.progress.say(&format!("{} was ready after {ready_after_ns}", self.record.name));
        self.record.launches.push(LaunchRecord {
            command: settings.redact_command(&running.command.words()),
            env: settings.redact_env(&running.command.env),
            ready_after_ns,
            levels: Some(Vec::new()),
            port: Some(running.address.port()),
            ..LaunchRecord::default()
        });
        self.record.env_settings = Some(settings.patterns);
        let (placement, started) = Placement::find(&running, launch_settings, container.as_ref());
        let caveat = placement.caveat(&self.record.name, launch_settings);
        self.caveats.extend(caveat.filter(|_| self.record.launches.len() == 1));
        self.placement = placement;
        let address = running.address.clone();
        self.running = Some((command, running));
        self.has_played = false;
        Ok((address, started))
    }

    /// Records which level its current launch is about to serve.
    pub fn record_level(&mut self, level: u32) {
        let launch = self.record.launches.last_mut().filter(|_| self.running.is_some());
        if let Some(levels) = launch.and_then(|launch| launch.levels.as_mut())
            && !levels.contains(&level)
        {
            levels.push(level);
        }
    }

    /// Stops a launched engine that has died or hangs, so that it is launched again for its next pass.
    pub fn stop_if_dead(&mut self, context: &RunContext) {
        let (Some((_, running)), Some(identity)) = (&mut self.running, &self.identity) else { return };
        let hang = running.hang_report(&identity.http, identity.kind.ready_path(), context.interrupt);
        if let Some(death) = running.exit_report().or(hang) {
            let summary = death.lines().next().unwrap_or_default().trim_end_matches(" Its log ends:");
            context.progress.say(&format!("{} died: {summary}", self.record.name));
            self.record.died.get_or_insert(death);
            self.stop();
        }
    }

    /// The end of a launched engine's log. Empty if it has died, since a warning then quotes the log.
    pub fn log_tail(&self) -> String {
        self.running.as_ref().map(|(_, running)| running.log_tail()).unwrap_or_default()
    }

    /// Stops a launched engine, and waits until it has exited.
    pub fn stop(&mut self) {
        if self.running.is_some() {
            self.shut_down();
            self.running = None;
        }
    }

    /// Stops a launched engine, and waits until the next can have its GPU memory.
    pub fn stop_and_release_gpus(&mut self, context: &RunContext) {
        self.stop();
        let before = self.gpu_memory_before.take().filter(|_| context.waits_for_gpu_memory);
        if let Some((before, gpus)) = before.zip(context.gpus.as_deref()) {
            let own = self.launched_gpus(context);
            self.caveats.extend(gpu_memory::wait_for_release(&self.record.name, &own, &before, gpus, context));
        }
    }

    /// Stops sampling, and tells a launched engine to exit without waiting for it.
    pub fn shut_down(&mut self) {
        self.samplers.clear();
        let is_killable = self.entry.kind.iter().flat_map(|kind| &kind.launch).any(|launch| launch.killable);
        if let Some((_, running)) = &mut self.running {
            running.begin_stop(is_killable && self.may_have_queue && matches!(self.probing, Probing::Off));
        }
    }
}
