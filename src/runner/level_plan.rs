//! A run's levels: planned from workloads, with the cache size that launched engines get for each.

use std::sync::Arc;

use crate::engines::{Lineup, Sizing, Vocabulary};
use crate::error::{Error, Result};
use crate::model::TRACE;
use crate::model::{FirstRows, LevelRecord, Manifest, RecordingRecord, Tokens, load_name, mix};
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

/// A level, with the settings that the engines need for it.
#[derive(Clone)]
pub struct LevelPlan {
    pub experiment: String,
    pub level: Level,
    pub demand: Demand,
    /// None until the plan has been added to a run.
    pub sizing: Option<Sizing>,
    /// Follow each request through the engines.
    pub probe: bool,
    /// Time the operators of some steps, for up to this share of each pass. See [`LevelPlan::with_operators`].
    pub operator_budget: Option<f64>,
    /// For a level that a search chose, the engines that play it. All engines play any other level.
    pub chosen_for: Option<Vec<String>>,
    /// None until the run ends.
    pub first_rows: Option<FirstRows>,
}

pub fn levels_of(suite: &Suite) -> Result<Vec<Level>> {
    let mut levels = Vec::new();
    for case in &suite.cases {
        // The corpus is read here only so that an error in it comes before any engine is launched.
        if let Some(corpus) = &case.prompts.corpus {
            Vocabulary::read_corpus(corpus)?;
        }
        let recorded = open_recording(case)?;
        let mut workload = case.clone();
        if recorded.as_ref().is_some_and(|recorded| recorded.reading().has_messages) && !workload.endpoint_is_given {
            workload.endpoint = Endpoint::Chat;
        }
        levels.extend(Level::sweep(workload, recorded));
    }
    Ok(levels)
}

fn open_recording(workload: &Workload) -> Result<Option<Recorded>> {
    let Some(settings) = &workload.recording else { return Ok(None) };
    let recording =
        if Folder::is_run(&settings.path) { tables::as_recording(settings)? } else { Recording::open(settings)? };
    Recorded::new(recording, settings, workload.seed).map(Some)
}

impl LevelPlan {
    /// The share of a pass's time that timing operators may take, unless the user gives another.
    pub const OPERATOR_BUDGET: f64 = 0.02;

    pub fn new(experiment: &str, level: Level) -> Result<LevelPlan> {
        let label = level.label();
        LevelPlan::unless_empty(experiment, level)?.ok_or_else(|| {
            Error::input(format!("at {}, no request falls inside the window", load_name(&label)))
                .help("raise window.duration or the rate, or set window.requests")
        })
    }

    /// None if no request falls inside the window.
    pub fn unless_empty(experiment: &str, level: Level) -> Result<Option<LevelPlan>> {
        if level.load.is_recorded() && level.recorded.as_ref().is_some_and(|recorded| !recorded.reading().has_times) {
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
        Ok(Some(LevelPlan {
            experiment: experiment.to_owned(),
            level,
            demand,
            sizing: None,
            probe: false,
            operator_budget: None,
            chosen_for: None,
            first_rows: None,
        }))
    }

    /// One request, alone, to follow through the engines. Without a prompt its words are salted as any level's.
    pub fn trace(prompt: Option<&str>, endpoint: Endpoint) -> Result<LevelPlan> {
        let lengths = Lengths {
            input: prompt.is_none().then(|| Length::fixed(TRACE_TOKENS.0)),
            output: Length::fixed(TRACE_TOKENS.1),
        };
        let mut workload = Workload { endpoint, lengths: Some(lengths), ..Workload::default() };
        workload.prompts.texts.extend(prompt.map(str::to_owned));
        workload.window.requests = Some(1);
        let plan = LevelPlan::new(TRACE, Level { workload: Arc::new(workload), load: Load::Users(1), recorded: None })?;
        Ok(LevelPlan { probe: true, ..plan })
    }

    /// Operators are timed by probes, so this turns those on too.
    pub fn with_operators(self, budget: f64) -> LevelPlan {
        LevelPlan { probe: true, operator_budget: Some(budget), ..self }
    }

    pub fn all(suite: &Suite) -> Result<Vec<LevelPlan>> {
        let _span = tracing::info_span!("plan").entered();
        levels_of(suite)?.into_iter().map(|level| LevelPlan::new(&suite.name, level)).collect()
    }

    /// The time of all its repeats on one engine, without the wait for the last answers. None if it
    /// depends on the engine's speed.
    pub fn duration(&self) -> Option<Nanos> {
        Some(self.pass_duration()?.times(self.level.workload.window.repeats.into()))
    }

    /// The same for one repeat.
    pub fn pass_duration(&self) -> Option<Nanos> {
        let level = &self.level;
        let ends_at_last_arrival = self.users().is_none() && level.can_run_out() && self.demand.is_whole;
        let last_arrival = ends_at_last_arrival.then_some(self.demand.last_release);
        let window_length = last_arrival.into_iter().chain(level.duration()).min()?;
        Some(level.workload.window.warmup.0 + window_length)
    }

    pub(super) fn is_for(&self, engine: &str) -> bool {
        self.chosen_for.as_ref().is_none_or(|engines| engines.iter().any(|name| name == engine))
    }

    pub fn users(&self) -> Option<u32> {
        if let Load::Users(users) = self.level.load { Some(users) } else { None }
    }

    pub(super) fn fits_recording(&self) -> bool {
        self.level.workload.recording.as_ref().is_some_and(|recording| recording.fit)
    }

    /// The context in tokens that a launched engine needs. An endless plan is only sampled, so its stated maximum is used.
    pub fn longest_request(&self) -> Tokens {
        let workload = &self.level.workload;
        let seen = self.demand.longest_tokens();
        let bounds =
            workload.lengths.as_ref().and_then(|lengths| Some(lengths.input.as_ref()?.max + lengths.output.max));
        match bounds.filter(|bounds| !self.demand.is_whole && *bounds < seen.saturating_mul(2)) {
            _ if self.fits_recording() => seen.min(FIT_CONTEXT - 1),
            // JSON takes more tokens than prose, and the template adds to every call.
            _ if self.demand.has_text && self.demand.has_tools => seen.saturating_mul(2).saturating_add(256),
            _ if self.demand.has_text => seen.saturating_add(seen / 2 + 64),
            bounds => bounds.unwrap_or(0).max(seen),
        }
    }

    pub(super) fn recording_record(&self) -> Option<RecordingRecord> {
        let recorded = self.level.recorded.as_ref()?;
        let breaks = self.demand.cache_breaks.clone();
        let keeps_text = self.level.workload.keep_text;
        Some(RecordingRecord {
            reading: recorded.reading(),
            changes: recorded.changes(self.level.load),
            skipped: recorded.read_problems().skipped,
            assumed: recorded.tally().assumptions(),
            unsent: recorded.read_problems().unsent,
            first_rows: self.first_rows,
            cache_breaks: (breaks.follow_ups > 0).then(|| if keeps_text { breaks } else { breaks.without_words() }),
            is_mended: recorded.is_mended(),
        })
    }

    fn digest(&self) -> u64 {
        mix(self.demand.digest, self.users().unwrap_or(0).into()) >> 16
    }

    pub(super) fn matches(&self, record: &LevelRecord) -> bool {
        let window = &self.level.workload.window;
        self.level.label() == record.label
            && self.digest() == record.digest
            && window.repeats == record.repeats
            && window.warmup.0 == record.warmup_ns
            && self.level.duration() == record.duration_ns
    }

    /// Appends this level to the manifest's levels.
    pub fn add_to(&self, manifest: &mut Manifest) {
        let workload = &*self.level.workload;
        let resolved = serde_json::to_value(workload).unwrap_or_default();
        if manifest.workloads.last() != Some(&resolved) {
            manifest.workloads.push(resolved);
        }
        if manifest.levels.is_empty() {
            manifest.seed = workload.seed;
        }
        let record = self.record(manifest.workloads.len() - 1);
        manifest.levels.push(record);
        update_plan_digest(manifest);
    }

    /// `workload_position` is that of its workload among the manifest's.
    pub fn record(&self, workload_position: usize) -> LevelRecord {
        let workload = &*self.level.workload;
        LevelRecord {
            experiment: self.experiment.clone(),
            case: workload.name.clone(),
            label: self.level.label(),
            users: self.users(),
            rate: if let Load::Rate(rate) = self.level.load { Some(rate) } else { None },
            speed: self.level.load.speed(),
            workload: workload_position,
            repeats: workload.window.repeats,
            independent_repeats: !self.level.load.is_recorded(),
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
            random_words: workload.prompts.corpus.is_none() && !self.demand.has_text,
            operator_budget: self.operator_budget,
            digest: self.digest(),
        }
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
            None if self.level.recorded.as_ref().is_some_and(|recorded| recorded.is_mended()) => {
                format!("mended: input {seen}")
            }
            None => format!("as recorded: input {seen}"),
        }
    }
}

/// Keeps only the first `levels` levels, and their workloads.
pub fn truncate_manifest(manifest: &mut Manifest, levels: usize) {
    if levels < manifest.levels.len() {
        manifest.levels.truncate(levels);
        let workloads = manifest.levels.last().map_or(0, |level| level.workload.saturating_add(1));
        manifest.workloads.truncate(workloads);
        update_plan_digest(manifest);
    }
}

fn update_plan_digest(manifest: &mut Manifest) {
    let digest = manifest.levels.iter().map(|level| level.digest).fold(0, mix);
    manifest.plan_digest = format!("{digest:016x}");
}

/// Sets the cache size and the slots that launched engines get for each level.
pub fn set_sizings(plans: &mut [LevelPlan], lineup: &Lineup, restarts: bool, longest_in_run: Tokens) {
    for position in 0..plans.len() {
        let plan = &plans[position];
        let workload = &plan.level.workload;
        let sizing = if restarts {
            Sizing::new(lineup, &workload.cache, plan.users(), plan.longest_request(), workload.overload)
        } else {
            shared_sizing(plan, plans, lineup, longest_in_run)
        };
        plans[position].sizing = Some(sizing);
    }
}

/// Levels that ask for the same cache get the same sizing, and so share one launch. A level that overloads the cache
/// has a slot for each of its own users, since the size of a slot is what it tests.
fn shared_sizing(plan: &LevelPlan, plans: &[LevelPlan], lineup: &Lineup, longest_in_run: Tokens) -> Sizing {
    let cache_of = |plan: &LevelPlan| {
        let workload = &plan.level.workload;
        (workload.cache.kv_tokens, workload.cache.kv_pool, workload.cache.slots, workload.overload)
    };
    let group = || plans.iter().filter(|other| cache_of(other) == cache_of(plan));
    let workload = &plan.level.workload;
    let users = if workload.overload {
        plan.users()
    } else if group().all(|other| other.users().is_some()) {
        group().filter_map(LevelPlan::users).max()
    } else {
        None
    };
    let longest = group().map(LevelPlan::longest_request).max().unwrap_or(0);
    let sizing = Sizing::new(lineup, &workload.cache, users, longest, workload.overload);
    // With one context limit for all levels, an engine that has no slots needs no restart between them.
    if sizing.kv_tokens.is_none() { sizing } else { sizing.with_context(longest_in_run) }
}

/// Scales down the recordings that ask for it, until their longest request is under `limit`.
pub fn fit_recordings(plans: &mut [LevelPlan], limit: Option<Tokens>) {
    let longest_of = |plan: &LevelPlan| match &plan.level.recorded {
        Some(recorded) if recorded.is_streamed() => Demand::of_all(&plan.level).longest_tokens(),
        _ => plan.demand.longest_tokens(),
    };
    let path_of = |plan: &LevelPlan| plan.level.workload.recording.as_ref().map(|recording| recording.path.clone());
    let to_fit = || plans.iter().filter(|plan| plan.fits_recording() && limit.is_some());
    let own: Vec<_> = to_fit().map(|plan| (path_of(plan), longest_of(plan))).collect();
    let is_mended = |plan: &&LevelPlan| plan.level.recorded.as_ref().is_some_and(|recorded| recorded.is_mended());
    let mended_paths: Vec<_> = to_fit().filter(is_mended).map(path_of).collect();
    for (plan, (path, longest)) in plans.iter_mut().filter(|plan| plan.fits_recording()).zip(&own) {
        let (Some(recorded), Some(limit)) = (&plan.level.recorded, limit) else { continue };
        // Rounding may add a token to each length, an engine may keep one for itself, and text is only estimated.
        let room = f64::from(limit.saturating_sub(4).max(1)) * if plan.demand.has_text { 0.6 } else { 1.0 };
        // A recording is compared with its mended twin, so both get one scale.
        let twins = own.iter().filter(|(other, _)| other == path && mended_paths.contains(path));
        let longest = twins.map(|(_, tokens)| *tokens).max().unwrap_or(*longest);
        if f64::from(longest) > room {
            plan.level.recorded = Some(Arc::new(recorded.fitted(room / f64::from(longest))));
            plan.demand = Demand::of(&plan.level);
        }
    }
}
