//! Prepares an engine for a level: the preflight, warm-up requests, and a launch with the level's settings.

use std::sync::Arc;

use super::process::EngineHandle;
use crate::engines::{self, HEALTH_TIMEOUT, Identity, Negotiated, RequestEncoder, Vocabulary};
use crate::error::{Error, Exit, Result};
use crate::interrupt::Interrupt;
use crate::model::{Mode, TraceSeed, Trial};
use crate::replay::{Destination, PassRecord, Target};
use crate::runner::context::RunContext;
use crate::runner::level_plan::LevelPlan;
use crate::runner::probing::Probing;

/// How many unrelated requests a launched engine gets before any level, the preflight's included.
const WARM_UP_REQUESTS: usize = 4;

/// Everything about a level that decides how its requests are encoded.
fn encoder_key(plan: &LevelPlan) -> String {
    let workload = &plan.level.workload;
    let demand = &plan.demand;
    let shapes = (demand.has_text, demand.has_system_prompts, demand.has_conversations);
    let shapes = (shapes, demand.has_tools, demand.has_tool_calls, demand.has_reasoning);
    format!("{:?}", (workload.endpoint, &workload.request, &workload.prompts.corpus, workload.history(), shapes))
}

fn add_new<T: PartialEq>(known: &mut Vec<T>, mut found: Vec<T>) {
    found.retain(|item| !known.contains(item));
    known.extend(found);
}

impl EngineHandle {
    /// Finds out how to encode every kind of request among `plans`.
    pub fn preflight(&mut self, plans: &[LevelPlan], context: &RunContext) -> Result<()> {
        for plan in plans {
            if self.failure.is_none() && !self.encoders.contains_key(&encoder_key(plan)) {
                self.negotiate(plan, context)?;
            }
        }
        // A recording is fitted to the limits that the engine has when it is launched for that recording.
        if let Some(plan) = plans.iter().find(|plan| plan.fits_recording())
            && self.needs_other_command(plan)?
        {
            self.start(plan, context)?;
        }
        Ok(())
    }

    fn negotiate(&mut self, plan: &LevelPlan, context: &RunContext) -> Result<()> {
        let workload = plan.level.workload.clone();
        let corpus = workload.prompts.corpus.as_deref().map(Vocabulary::read_corpus).transpose()?;
        let identity = match self.identity.clone().filter(|_| self.is_up()) {
            Some(identity) => identity,
            None => self.start(plan, context)?,
        };
        let known_vocabulary = self.vocabulary.clone();
        let demand = plan.demand.clone();
        let (vocabulary, Negotiated { encoder, trial, refused_options, changes }) =
            context.interrupt.run_blocking(move || {
                let identity = Identity { http: identity.http.for_workload(&workload), ..identity };
                let vocabulary = known_vocabulary.unwrap_or_else(|| Vocabulary::learn(&identity));
                let words = corpus.map_or(Ok(vocabulary.clone()), |text| vocabulary.with_corpus(&identity, &text))?;
                identity.negotiate(&words, &workload, &demand).map(|negotiated| (vocabulary, negotiated))
            })??;
        self.record.exact_lengths = vocabulary.is_exact;
        self.record.template_tokens = self.record.template_tokens.or(encoder.template_tokens());
        add_new(&mut self.record.refused_options, refused_options);
        add_new(&mut self.record.request_changes, changes);
        self.vocabulary = Some(vocabulary);
        self.first_requests().push(trial);
        self.record_gpus(context);
        self.encoders.insert(encoder_key(plan), Arc::new(encoder));
        if self.launch_settings().is_some() {
            self.warm_up(plan, context.interrupt)?;
        } else if plan.probe {
            self.find_probes(plan)?;
        }
        Ok(())
    }

    pub fn longest_request(&self) -> Option<u32> {
        self.identity.as_ref()?.capacity.longest_request()
    }

    /// If the engine will be relaunched for a level, that level is checked against the cache size that it will then get.
    pub fn check_fit(&self, plans: &[LevelPlan]) -> Result<()> {
        for plan in plans {
            let Some((identity, encoder)) = self.identity_and_encoder(plan) else { continue };
            let limit = if self.needs_other_command(plan)? {
                self.sizing_for(plan).and_then(|sizing| sizing.kv_tokens)
            } else {
                identity.capacity.longest_request()
            };
            engines::check_fit(identity, limit, encoder, &plan.level.workload, &plan.demand)
                .map_err(|error| error.about(&self.record.name))?;
        }
        Ok(())
    }

    /// Prepares for one pass. An engine that cannot be started drops out of the run, and the others go on.
    pub fn prepare(&mut self, plan: &LevelPlan, restart: bool, mode: Mode, context: &RunContext) -> Result<()> {
        let prepared = self.relaunch_or_flush(plan, restart, mode, context).and_then(|()| self.find_probes(plan));
        match prepared {
            Err(error) if error.exit == Exit::Engine => {
                self.drop_out(error, context);
                Ok(())
            }
            other => other,
        }
    }

    /// It gets no more load. The cause is given at the end of the run.
    pub fn drop_out(&mut self, cause: Error, context: &RunContext) {
        let summary = cause.to_string();
        let summary = summary.lines().next().unwrap_or_default().trim_end_matches(" Its log ends:");
        context.progress.say(&format!("{} drops out: {summary}", self.record.name));
        if let Some(kind) = self.entry.kind.as_ref().filter(|_| self.record.kind.is_empty()) {
            self.record.kind = kind.name.clone();
            self.record.simulated = kind.simulated;
        }
        self.failure = Some(cause.about(&self.record.name));
        self.stop_and_release_gpus(context);
    }

    fn relaunch_or_flush(&mut self, plan: &LevelPlan, restart: bool, mode: Mode, context: &RunContext) -> Result<()> {
        let interrupt = context.interrupt;
        let is_launched = self.command_for(plan)?.is_some();
        let needs_launch = self.needs_other_command(plan)?
            || !self.probing.suits(&self.entry, plan.probe)
            || (restart && self.has_played);
        if is_launched && needs_launch {
            self.start(plan, context)?;
            return self.warm_up(plan, interrupt);
        }
        // A router may have unloaded this model while another engine had its turn, and one request loads it again.
        let may_be_unloaded = !is_launched && mode == Mode::Alternate;
        // One request also flushes the queue: it is answered only after the requests before it.
        if may_be_unloaded || self.may_have_queue {
            match self.send_trial(plan, interrupt) {
                Ok(trial) if may_be_unloaded => self.record.first_requests.push(trial),
                Ok(_) => {}
                // An engine that is down fails the requests of its level, which is a result.
                Err(_) => interrupt.check()?,
            }
        }
        Ok(())
    }

    fn find_probes(&mut self, plan: &LevelPlan) -> Result<()> {
        match self.identity.as_ref().filter(|_| plan.probe) {
            Some(identity) => self.probing.find(&self.entry, identity)?,
            None => self.probing = Probing::Off,
        }
        Ok(())
    }

    fn identity_and_encoder(&self, plan: &LevelPlan) -> Option<(&Identity, &Arc<RequestEncoder>)> {
        self.identity.as_ref().zip(self.encoders.get(&encoder_key(plan)))
    }

    fn first_requests(&mut self) -> &mut Vec<Trial> {
        match self.record.launches.last_mut() {
            Some(launch) => &mut launch.first_requests,
            None => &mut self.record.first_requests,
        }
    }

    /// Sends one short request that is no part of the load.
    fn send_trial(&self, plan: &LevelPlan, interrupt: Interrupt) -> Result<Trial> {
        let (identity, encoder) =
            self.identity_and_encoder(plan).ok_or_else(|| Error::engine("it has not passed its preflight"))?;
        let http = identity.http.for_workload(&plan.level.workload);
        let identity = Identity { http, ..identity.clone() };
        let encoder = encoder.clone();
        interrupt.run_blocking(move || identity.discard_request(&encoder))?
    }

    pub fn warm_up(&mut self, plan: &LevelPlan, interrupt: Interrupt) -> Result<()> {
        while self.is_up() && self.first_requests().len() < WARM_UP_REQUESTS {
            let trial = self.send_trial(plan, interrupt)?;
            self.first_requests().push(trial);
        }
        Ok(())
    }

    /// Calls its health check. `with_request` also sends a short request, since a proxy may outlive its engine.
    pub fn check_health(&self, plan: &LevelPlan, with_request: bool, interrupt: Interrupt) -> Result<()> {
        let Some(Identity { http, kind, .. }) = self.identity.clone() else { return Ok(()) };
        let health =
            interrupt.run_blocking(move || http.get_within(kind.ready_path(), HEALTH_TIMEOUT.to_duration()))?;
        health.map_err(|cause| Error::engine(format!("its health check failed: {cause}")))?;
        if with_request {
            self.send_trial(plan, interrupt)?;
        }
        Ok(())
    }

    /// Where to send a pass's requests. None if the engine has dropped out.
    pub fn target(&mut self, plan: &LevelPlan, trace_seed: TraceSeed) -> Option<Target> {
        let (identity, encoder) = self.identity_and_encoder(plan).filter(|_| self.failure.is_none())?;
        let record = PassRecord {
            engine: self.number as u32,
            capacity: identity.capacity,
            openings: encoder.openings(),
            ..PassRecord::default()
        };
        let workload = &plan.level.workload;
        let http = identity.http.for_workload(workload);
        let destination = Destination::new(&http, encoder.clone(), workload.request.traceparent.then_some(trace_seed));
        self.has_played = true;
        self.may_have_queue = workload.window.cooldown || workload.window.drain.is_some();
        match destination {
            Ok(destination) => Some(Target { destination: Arc::new(destination), record }),
            Err(error) => {
                self.failure = Some(error.about(&self.record.name));
                None
            }
        }
    }
}
