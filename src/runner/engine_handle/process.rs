//! A handle's engine is launched or reached, sampled, and ended.

use super::{EngineHandle, Probing, Progress, RunContext, Step};
use crate::engines::{
    self, Deployment, EngineProcess, HEALTH_TIMEOUT, Http, Identity, KnownSettings, LaunchCommand, LaunchInfo,
    LaunchSettings,
};
use crate::error::{Error, Result};
use crate::interrupt::abandonable;
use crate::model::{EngineRecord, LaunchRecord};
use crate::replay::sampler::Sampler;
use crate::runner::resume::changes;

impl EngineHandle {
    pub(super) fn bring_up(&mut self, step: &Step, context: &RunContext, progress: &Progress) -> Result<Identity> {
        self.stop_if(true);
        let headers = &step.level.workload.request.headers;
        let (address, started) = match (self.wanted_command(step)?, self.entry.deployment.clone()) {
            (Some(command), Deployment::Launched(launch_settings)) => self
                .launch(command, &launch_settings, step.probe, context, progress)
                .map(|(address, started)| (address, Some(started)))?,
            (_, Deployment::Attached(address)) => (address, None),
            (None, Deployment::Launched(_)) => {
                return Err(Error::input("its engine file does not say how to launch it"));
            }
        };
        let (entry, http) = (self.entry.clone(), Http::new(address, self.entry.key.as_deref())?);
        let with_headers = http.with_headers(headers);
        let (identity, build) = abandonable(move || {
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
        let (engine, interval, is_local) =
            (self.number as u32, step.level.workload.scrape_interval.0, http.address.is_loopback());
        self.samplers =
            vec![Sampler::of_metrics(engine, &identity, interval, context.epoch, context.event_sender.clone())];
        let supervisor = self.running.as_ref().map(|(_, running)| running.supervisor_pid());
        if supervisor.is_some() || (is_local && context.gpus.is_some()) {
            self.samplers.push(Sampler::of_processes(
                engine,
                supervisor,
                context.gpus.clone(),
                interval,
                context.epoch,
                context.event_sender.clone(),
            ));
        }
        let Identity { kind, model, facts, capacity, .. } = identity.clone();
        if self.identity.is_none() {
            let found = EngineRecord {
                kind: kind.name.clone(),
                simulated: kind.simulated,
                guide: kind.guide(),
                url: http.address.to_string(),
                cpus: self.launch_settings().and_then(|launch_settings| launch_settings.cpus.clone()),
                is_local,
                model,
                facts,
                capacity,
                ..self.record.clone()
            };
            if self.is_resumed {
                changes::refuse(&changes::of_engine(&self.record, &found))?;
            } else {
                self.record = found;
            }
        }
        Ok(self.identity.insert(Identity { http, ..identity }).clone())
    }

    fn launch(
        &mut self,
        command: LaunchCommand,
        launch_settings: &LaunchSettings,
        probe: bool,
        context: &RunContext,
        progress: &Progress,
    ) -> Result<(engines::Address, LaunchInfo)> {
        command.find_program()?;
        let kind = self.entry.kind.clone().unwrap_or_default();
        let settings = KnownSettings::of(&kind);
        let log = context.folder.log_path(self.number, &self.record.name)?;
        progress.say(&format!("Starting {} (its log is {})", self.record.name, log.display()));
        let mut tried = command.clone();
        self.probing = if probe { Probing::arm(&self.entry, &mut tried)? } else { Probing::Off };
        let (running, ready_after_ns) = loop {
            let mut running = EngineProcess::start(&tried, &settings, launch_settings.cpus.as_deref(), &log)?;
            let http = Http::new(running.address.clone(), self.entry.key.as_deref())?;
            match running.wait_until_ready(&http, kind.ready_path(), launch_settings.ready_timeout) {
                Ok(waited) => break (running, waited),
                Err(error) => {
                    let is_optional = |flag: &String| kind.launch.iter().any(|launch| launch.optional.contains(flag));
                    let is_refused = |flag: &String| is_optional(flag) && running.refused_flag(flag);
                    let Some(place) = tried.args.iter().position(is_refused) else { return Err(error) };
                    tried.args.remove(place);
                }
            }
        };
        progress.say(&format!("{} was ready after {ready_after_ns}", self.record.name));
        self.record.launches.push(LaunchRecord {
            command: settings.redact_command(&running.command.words()),
            env: settings.redact_env(&running.command.env),
            ready_after_ns,
            levels: Some(Vec::new()),
            port: Some(running.address.port()),
            ..LaunchRecord::default()
        });
        self.record.env_settings = Some(settings.patterns);
        let supervisor_pid = running.supervisor_pid();
        let started = LaunchInfo { command: running.command.clone(), log: running.log_head(), supervisor_pid };
        let started = (running.address.clone(), started);
        (self.running, self.has_played) = (Some((command, running)), false);
        Ok(started)
    }

    /// Records which level its current launch is about to serve.
    pub fn note_level(&mut self, level: u32) {
        let launch = self.record.launches.last_mut().filter(|_| self.running.is_some());
        if let Some(levels) = launch.and_then(|launch| launch.levels.as_mut())
            && !levels.contains(&level)
        {
            levels.push(level);
        }
    }

    /// One that has died or hangs is started again for its next level.
    pub fn after_pass(&mut self, progress: &Progress) {
        let (Some((_, running)), Some(identity)) = (&mut self.running, &self.identity) else { return };
        let hang = running.hang_report(&identity.http, identity.kind.ready_path());
        if let Some(death) = running.exit_report().or(hang) {
            progress.say(&format!(
                "{} died: {}",
                self.record.name,
                death.lines().next().unwrap_or_default().trim_end_matches(" Its log ends:")
            ));
            self.record.died.get_or_insert(death);
            self.stop_if(true);
        }
    }

    /// Asks for its health check, and with `with_request` for a short answer too, since a proxy may outlive its engine.
    pub fn check_answers(&self, step: &Step, with_request: bool) -> Result<()> {
        let Some(Identity { http, kind, .. }) = self.identity.clone() else { return Ok(()) };
        let health = abandonable(move || http.get_within(kind.ready_path(), HEALTH_TIMEOUT.to_duration()))?;
        health.map_err(|cause| Error::engine(format!("its health check failed: {cause}")))?;
        if with_request { self.discard(step).map(drop) } else { Ok(()) }
    }

    /// The end of a launched engine's log, unless a warning quotes it already.
    pub fn log_tail(&self) -> String {
        self.running.as_ref().map(|(_, running)| running.log_tail()).unwrap_or_default()
    }

    pub fn stop_if(&mut self, should: bool) {
        if should && self.running.is_some() {
            self.samplers.clear();
            self.running = None;
        }
    }

    pub fn begin_stop(&mut self) {
        self.samplers.clear();
        self.running.iter_mut().for_each(|(_, running)| running.begin_stop());
    }
}
