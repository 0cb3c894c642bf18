//! A run's levels: planned from workloads, sized for the launched engines, and fitted to their limits.

use std::sync::Arc;

use crate::engines::{Lineup, Sizing, Vocabulary};
use crate::error::{Error, Result};
use crate::findings::traced::TRACE;
use crate::model::{LevelRecord, Manifest, RecordingRecord, Tokens, mix};
use crate::plan::Demand;
use crate::plan::{Level, Load, Recorded};
use crate::tables::{self, Folder};
use crate::text::{count, figure};
use crate::time::Nanos;
use crate::workload::recording::Recording;
use crate::workload::{Endpoint, Length, Lengths, Suite, Workload};

/// The context that an engine is launched with for a recording that will be fitted to it.
const FIT_CONTEXT: Tokens = 4096;

/// The lengths of a traced request's prompt and answer.
const TRACE_TOKENS: (Tokens, Tokens) = (128, 16);

#[derive(Clone)]
pub struct Step {
    pub experiment: String,
    pub level: Level,
    pub demand: Demand,
    /// None until the step has been added to a run.
    pub sizing: Option<Sizing>,
    /// Follow each request through the engines.
    pub probe: bool,
    /// The engines that play it, if not all.
    pub only: Option<Vec<String>>,
}

pub fn levels_of(suite: &Suite) -> Result<Vec<Level>> {
    let levels = |workload: &Workload| {
        workload.prompts.corpus.as_deref().map(Vocabulary::read_corpus).transpose()?;
        let recorded = workload.recording.as_ref().map(|settings| {
            let recording = if Folder::is_run(&settings.path) {
                tables::as_recording(settings)?
            } else {
                Recording::open(settings)?
            };
            Recorded::new(recording, settings, workload.seed)
        });
        let (mut workload, recorded) = (workload.clone(), recorded.transpose()?);
        if recorded.as_ref().is_some_and(|recorded| recorded.reading().has_messages) && !workload.endpoint_is_given {
            workload.endpoint = Endpoint::Chat;
        }
        Ok(Level::sweep(workload, recorded))
    };
    Ok(suite.cases.iter().map(levels).collect::<Result<Vec<_>>>()?.concat())
}

impl Step {
    pub fn new(experiment: &str, level: Level) -> Result<Step> {
        let label = level.label();
        Step::unless_empty(experiment, level)?.ok_or_else(|| {
            Error::input(format!("at {label}, no request falls inside the window"))
                .help("raise window.duration or the rate, or set window.requests")
        })
    }

    /// None if no request falls inside the window.
    pub(super) fn unless_empty(experiment: &str, level: Level) -> Result<Option<Step>> {
        if level.load == Load::Recorded && level.recorded.as_ref().is_some_and(|recorded| !recorded.reading().has_times)
        {
            let error = Error::input("the recording has no times, so it needs an arrival process");
            return Err(error.help("add --set arrival.users=8, or --set arrival.rate=2"));
        }
        let demand = Demand::of(&level);
        if let Some(broken) = level.recorded.as_ref().and_then(|recorded| recorded.read_problems().broken) {
            return Err(Error::input(broken));
        }
        if demand.requests == 0 {
            return Ok(None);
        }
        demand.check()?;
        Ok(Some(Step { experiment: experiment.to_owned(), level, demand, sizing: None, probe: false, only: None }))
    }

    /// One chat request, alone, to follow through the engines. Without a prompt its words are salted as any level's.
    pub fn trace(prompt: Option<&str>) -> Result<Step> {
        let lengths = Lengths {
            input: prompt.is_none().then(|| Length::fixed(TRACE_TOKENS.0)),
            output: Length::fixed(TRACE_TOKENS.1),
        };
        let mut workload = Workload { endpoint: Endpoint::Chat, lengths: Some(lengths), ..Workload::default() };
        workload.prompts.texts.extend(prompt.map(str::to_owned));
        workload.window.requests = Some(1);
        let step = Step::new(TRACE, Level { workload: Arc::new(workload), load: Load::Users(1), recorded: None })?;
        Ok(Step { probe: true, ..step })
    }

    pub fn all(suite: &Suite) -> Result<Vec<Step>> {
        let _span = tracing::info_span!("plan").entered();
        levels_of(suite)?.into_iter().map(|level| Step::new(&suite.name, level)).collect()
    }

    /// The time of all its repeats on one engine, without the wait for the last answers. None if the engine decides.
    pub fn duration(&self) -> Option<Nanos> {
        let (level, window) = (&self.level, &self.level.workload.window);
        let by_arrivals = (!matches!(level.load, Load::Users(_)) && level.can_run_out() && self.demand.is_whole)
            .then_some(self.demand.last_release);
        Some((window.warmup.0 + by_arrivals.into_iter().chain(level.duration()).min()?).times(window.repeats.into()))
    }

    fn users(&self) -> Option<u32> {
        if let Load::Users(users) = self.level.load { Some(users) } else { None }
    }

    fn is_fitted(&self) -> bool {
        self.level.workload.recording.as_ref().is_some_and(|recording| recording.fit)
    }

    /// The most that a launched engine must take, which for a sample of an endless plan is the stated bounds.
    pub fn longest(&self) -> Tokens {
        let (workload, seen) = (&self.level.workload, self.demand.longest_tokens());
        let bounds =
            workload.lengths.as_ref().and_then(|lengths| Some(lengths.input.as_ref()?.max + lengths.output.max));
        match bounds.filter(|bounds| !self.demand.is_whole && *bounds < seen.saturating_mul(2)) {
            _ if self.is_fitted() => seen.min(FIT_CONTEXT - 1),
            _ if self.demand.has_text => seen.saturating_add(seen / 2 + 64),
            bounds => bounds.unwrap_or(0).max(seen),
        }
    }

    pub(super) fn recording_record(&self) -> Option<RecordingRecord> {
        let recorded = self.level.recorded.as_ref()?;
        Some(RecordingRecord {
            reading: recorded.reading(),
            changes: recorded.changes(),
            skipped: recorded.read_problems().skipped,
        })
    }

    fn digest(&self) -> u64 {
        mix(self.demand.digest, self.users().unwrap_or(0).into()) >> 16
    }

    pub(super) fn is_as(&self, record: &LevelRecord) -> bool {
        let window = &self.level.workload.window;
        (self.level.label(), self.digest(), window.repeats, window.warmup.0, self.level.duration())
            == (record.label.clone(), record.digest, record.repeats, record.warmup_ns, record.duration_ns)
    }

    /// Adds itself to the manifest's levels.
    pub(super) fn enter(&self, manifest: &mut Manifest) {
        let workload = &*self.level.workload;
        let resolved = serde_json::to_value(workload).unwrap_or_default();
        if manifest.workloads.last() != Some(&resolved) {
            manifest.workloads.push(resolved);
        }
        let record = LevelRecord {
            experiment: self.experiment.clone(),
            case: workload.name.clone(),
            label: self.level.label(),
            users: self.users(),
            rate: if let Load::Rate(rate) = self.level.load { Some(rate) } else { None },
            workload: manifest.workloads.len() - 1,
            repeats: workload.window.repeats,
            independent_repeats: self.level.load != Load::Recorded,
            warmup_ns: workload.window.warmup.0,
            duration_ns: self.level.duration(),
            lengths: self.lengths(),
            fixed_length: workload.request.fixed_length,
            greedy: workload
                .request
                .body
                .get("temperature")
                .is_none_or(|temperature| temperature.as_f64() == Some(0.0)),
            overload: workload.overload,
            primed_tokens: workload.prefix.tokens.filter(|_| workload.prefix.prime),
            slo: workload.slo.is_set().then(|| workload.slo.clone()),
            recording: self.recording_record(),
            unsalted: !workload.prompts.texts.is_empty(),
            digest: self.digest(),
        };
        if manifest.levels.is_empty() {
            manifest.seed = workload.seed;
        }
        manifest.levels.push(record);
        manifest.plan_digest =
            format!("{:016x}", manifest.levels.iter().fold(0, |digest, level| mix(digest, level.digest)));
    }

    fn lengths(&self) -> String {
        let input = self.demand.input.figures(false);
        let seen = format!("median {}, max {}", figure(input.median), count(input.max));
        match &self.level.workload.lengths {
            Some(lengths) => format!(
                "input {}; output {}",
                lengths.input.as_ref().map_or("given texts".into(), ToString::to_string),
                lengths.output
            ),
            None => format!("as recorded: input {seen}"),
        }
    }
}

/// Levels that ask for the same cache share one sizing, and so one launch. With restarts each has its own slots,
/// and so has one that overloads the cache, where the size of a slot is what is tested.
pub fn size(steps: &mut [Step], lineup: &Lineup, restarts: bool, longest_of_all: Tokens) {
    let cache = |step: &Step| {
        let workload = &step.level.workload;
        (workload.cache.kv_tokens, workload.cache.kv_pool, workload.cache.slots, workload.overload)
    };
    let sizings = steps.iter().map(|step| {
        let alike = || steps.iter().filter(|other| cache(other) == cache(step));
        let users = if restarts || step.level.workload.overload {
            step.users()
        } else {
            alike().map(Step::users).collect::<Option<Vec<_>>>().and_then(|users| users.into_iter().max())
        };
        let longest = if restarts { step.longest() } else { alike().map(Step::longest).max().unwrap_or(0) };
        let sizing = Sizing::new(lineup, &step.level.workload.cache, users, longest, step.level.workload.overload);
        // One limit for all levels spares an engine without slots its restarts.
        if restarts || sizing.kv_tokens.is_none() { sizing } else { sizing.with_context(longest_of_all) }
    });
    let sizings: Vec<Sizing> = sizings.collect();
    steps.iter_mut().zip(sizings).for_each(|(step, sizing)| step.sizing = Some(sizing));
}

/// Scales down the recordings that ask for it, until their longest request is under `limit`.
pub fn fit(steps: &mut [Step], limit: Option<Tokens>) {
    for step in steps.iter_mut().filter(|step| step.is_fitted()) {
        let (Some(recorded), Some(limit)) = (&step.level.recorded, limit) else { continue };
        // Rounding may add a token to each length, an engine may keep one for itself, and text is only estimated.
        let room = f64::from(limit.saturating_sub(4).max(1)) * if step.demand.has_text { 0.6 } else { 1.0 };
        let longest =
            if recorded.is_streamed() { Demand::of_all(&step.level) } else { step.demand.clone() }.longest_tokens();
        if f64::from(longest) > room {
            step.level.recorded = Some(Arc::new(recorded.fitted(room / f64::from(longest))));
            step.demand = Demand::of(&step.level);
        }
    }
}
