//! One engine through a run: checked, made ready for each level, and restarted when it must be.

mod engine_set;
mod process;

use std::collections::HashMap;
use std::sync::Arc;

pub use engine_set::{agree, choose_mode, for_each, share_a_router};

use super::Step;
use super::probing::Probing;
use super::progress::Progress;
use crate::engines::{
    self, Deployment, EngineProcess, Identity, LaunchCommand, LaunchSettings, Lineup, LineupEntry, RequestEncoder,
    Vocabulary,
};
use crate::error::{Error, Exit, Result};
use crate::interrupt::abandonable;
use crate::machine::Gpus;
use crate::model::{EngineRecord, Trial};
use crate::replay::sampler::Sampler;
use crate::replay::{Destination, EventSender, PassRecord, Target};
use crate::tables::Folder;
use crate::time::Epoch;

/// Unrelated requests that a launched engine gets before any level.
const DISCARDED: usize = 4;

pub struct RunContext {
    pub folder: Folder,
    pub epoch: Epoch,
    pub event_sender: EventSender,
    pub gpus: Option<Arc<Gpus>>,
}

pub struct EngineHandle {
    pub number: usize,
    entry: LineupEntry,
    pub record: EngineRecord,
    pub samplers: Vec<Sampler>,
    /// Why it has dropped out of the run.
    pub failure: Option<Error>,
    /// With the command that it was started from, before its port was filled in.
    running: Option<(LaunchCommand, EngineProcess)>,
    pub probing: Probing,
    has_played: bool,
    /// Its record is from before the study was resumed, and the engine must still match it.
    is_resumed: bool,
    /// Its last level may have ended by hanging up on requests, which llama.cpp keeps in its queue.
    may_be_busy: bool,
    identity: Option<Identity>,
    vocabulary: Option<Vocabulary>,
    encoders: HashMap<String, Arc<RequestEncoder>>,
}

/// Everything about a step that decides how its requests are worded.
fn encoder_key(step: &Step) -> String {
    let (workload, demand) = (&step.level.workload, &step.demand);
    let shapes = (demand.has_text, demand.has_system_prompts, demand.has_conversations);
    format!("{:?}", (workload.endpoint, &workload.request, &workload.prompts.corpus, workload.history(), shapes))
}

impl EngineHandle {
    pub fn all(lineup: &Lineup) -> Vec<EngineHandle> {
        let handle = |(number, entry): (usize, &LineupEntry)| {
            let (provisional, cpus) = match &entry.deployment {
                Deployment::Attached(address) => (address.authority().to_owned(), None),
                Deployment::Launched(launch_settings) => (
                    entry.kind.as_ref().map(|kind| kind.name.clone()).unwrap_or_default(),
                    launch_settings.cpus.clone(),
                ),
            };
            let record =
                EngineRecord { name: entry.name.clone().unwrap_or(provisional), cpus, ..EngineRecord::default() };
            let (samplers, failure, running, identity, vocabulary, encoders) = Default::default();
            EngineHandle {
                number,
                entry: entry.clone(),
                record,
                samplers,
                failure,
                running,
                probing: Probing::Off,
                has_played: false,
                is_resumed: false,
                may_be_busy: false,
                identity,
                vocabulary,
                encoders,
            }
        };
        lineup.entries.iter().enumerate().map(handle).collect()
    }

    /// Learns how to word every kind of request among `steps`.
    pub fn preflight(&mut self, steps: &[Step], context: &RunContext, progress: &Progress) -> Result<()> {
        for step in steps {
            if self.encoders.contains_key(&encoder_key(step)) || self.failure.is_some() {
                continue;
            }
            let corpus = step.level.workload.prompts.corpus.as_deref().map(Vocabulary::read_corpus).transpose()?;
            let identity = match self.identity.clone().filter(|_| self.is_up()) {
                Some(identity) => identity,
                None => self.bring_up(step, context, progress)?,
            };
            let (known, workload, demand) = (self.vocabulary.clone(), step.level.workload.clone(), step.demand.clone());
            let (vocabulary, (encoder, refused, trial)) = abandonable(move || {
                let identity = Identity { http: identity.http.with_headers(&workload.request.headers), ..identity };
                let vocabulary = known.unwrap_or_else(|| Vocabulary::learn(&identity));
                let words = corpus.map_or(Ok(vocabulary.clone()), |text| vocabulary.with_corpus(&identity, &text))?;
                identity.negotiate(&words, &workload, &demand).map(|negotiated| (vocabulary, negotiated))
            })??;
            self.record.exact_lengths = vocabulary.is_exact;
            self.record.template_tokens = self.record.template_tokens.or(encoder.template_tokens());
            self.record.refused_options = refused;
            self.vocabulary = Some(vocabulary);
            self.first_requests().push(trial);
            self.encoders.insert(encoder_key(step), Arc::new(encoder));
            if self.launch_settings().is_some() {
                self.settle(step)?;
            }
            if step.probe && self.launch_settings().is_none() {
                self.find_probes(step)?;
            }
        }
        // A recording is fitted to the engines as they will be launched for it.
        match steps.iter().find(|step| step.level.workload.recording.as_ref().is_some_and(|recording| recording.fit)) {
            Some(step) if self.wanted_command(step)?.is_some_and(|wanted| !self.runs(&wanted)) => {
                self.bring_up(step, context, progress).map(drop)
            }
            _ => Ok(()),
        }
    }

    pub fn longest_request(&self) -> Option<u32> {
        self.identity.as_ref()?.capacity.longest_request()
    }

    /// A step for which it will be launched anew is checked against the size that it will be given.
    pub fn check_fit(&self, steps: &[Step]) -> Result<()> {
        for (step, (identity, encoder)) in steps
            .iter()
            .filter_map(|step| Some((step, self.identity.as_ref().zip(self.encoders.get(&encoder_key(step)))?)))
        {
            let is_relaunched = self.wanted_command(step)?.is_some_and(|wanted| !self.runs(&wanted));
            let limit = if is_relaunched {
                step.sizing.and_then(|sizing| sizing.kv_tokens)
            } else {
                identity.capacity.longest_request()
            };
            engines::check_fit(identity, limit, encoder, &step.level.workload, &step.demand)
                .map_err(|error| error.about(&self.record.name))?;
        }
        Ok(())
    }

    fn launch_settings(&self) -> Option<&LaunchSettings> {
        if let Deployment::Launched(launch_settings) = &self.entry.deployment { Some(launch_settings) } else { None }
    }

    fn is_up(&self) -> bool {
        self.launch_settings().is_none() || self.running.is_some()
    }

    fn runs(&self, command: &LaunchCommand) -> bool {
        self.running.as_ref().is_some_and(|(current, _)| current == command)
    }

    fn wanted_command(&self, step: &Step) -> Result<Option<LaunchCommand>> {
        let kind = self.entry.kind.as_ref();
        let parts = self.launch_settings().zip(kind).zip(kind.and_then(|kind| kind.launch.as_ref())).zip(step.sizing);
        parts
            .map(|(((launch_settings, kind), launch), sizing)| {
                LaunchCommand::new(&self.entry, kind, launch, launch_settings, &sizing)
            })
            .transpose()
    }

    /// An engine that cannot be started again drops out, and the others go on.
    pub fn get_ready(
        &mut self,
        step: &Step,
        restart: bool,
        in_turn: bool,
        context: &RunContext,
        progress: &Progress,
    ) -> Result<()> {
        let mut ready = || match self.wanted_command(step)? {
            Some(wanted)
                if !self.runs(&wanted)
                    || !self.probing.suits(&self.entry, step.probe)
                    || (restart && self.has_played) =>
            {
                self.bring_up(step, context, progress).and_then(|_| self.settle(step))
            }
            // A router may have put another model in this one's place. An engine that is down fails its level instead.
            None if in_turn => self
                .discard(step)
                .map(|trial| self.record.first_requests.push(trial))
                .or_else(|_| crate::interrupt::check()),
            // The answer to one more request comes when the queue before it is gone.
            _ if self.may_be_busy => self.discard(step).map(drop).or_else(|_| crate::interrupt::check()),
            _ => Ok(()),
        };
        match ready().and_then(|()| self.find_probes(step)) {
            Err(error) if error.exit == Exit::Engine => {
                progress.say(&format!("{} drops out: {error}", self.record.name));
                self.failure = Some(error.about(&self.record.name));
                self.stop_if(true);
                Ok(())
            }
            other => other,
        }
    }

    fn find_probes(&mut self, step: &Step) -> Result<()> {
        match self.identity.as_ref().filter(|_| step.probe) {
            Some(identity) => self.probing.find(&self.entry, identity)?,
            None => self.probing = Probing::Off,
        }
        Ok(())
    }

    /// Whether a resumed run may take it for the engine that `record` is of.
    pub fn could_be(&self, record: &EngineRecord) -> bool {
        self.entry.name.as_ref().is_none_or(|name| *name == record.name)
            && self.entry.kind.as_ref().is_none_or(|kind| kind.name == record.kind)
            && self.launch_settings().is_some() != record.launches.is_empty()
    }

    pub fn resume(&mut self, record: &EngineRecord) {
        self.record = record.clone();
        self.is_resumed = true;
    }

    fn first_requests(&mut self) -> &mut Vec<Trial> {
        match self.record.launches.last_mut() {
            Some(launch) => &mut launch.first_requests,
            None => &mut self.record.first_requests,
        }
    }

    fn discard(&self, step: &Step) -> Result<Trial> {
        let known = self.identity.clone().zip(self.encoders.get(&encoder_key(step)).cloned());
        let (identity, encoder) = known.ok_or_else(|| Error::engine("it has not passed its preflight"))?;
        let identity = Identity { http: identity.http.with_headers(&step.level.workload.request.headers), ..identity };
        abandonable(move || identity.discard_request(&encoder))?
    }

    pub fn settle(&mut self, step: &Step) -> Result<()> {
        while self.is_up() && self.first_requests().len() < DISCARDED {
            let trial = self.discard(step)?;
            self.first_requests().push(trial);
        }
        Ok(())
    }

    pub fn target(&mut self, step: &Step) -> Option<Target> {
        let (identity, encoder) =
            self.identity.as_ref().zip(self.encoders.get(&encoder_key(step))).filter(|_| self.failure.is_none())?;
        let record = PassRecord {
            engine: self.number as u32,
            capacity: identity.capacity,
            openings: encoder.openings(),
            ..PassRecord::default()
        };
        let window = &step.level.workload.window;
        (self.has_played, self.may_be_busy) = (true, window.cooldown || window.drain.is_some());
        match Destination::new(&identity.http.with_headers(&step.level.workload.request.headers), encoder.clone()) {
            Ok(destination) => Some(Target { destination: Arc::new(destination), record }),
            Err(error) => {
                self.failure = Some(error.about(&self.record.name));
                None
            }
        }
    }
}
