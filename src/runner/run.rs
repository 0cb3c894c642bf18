//! A run in progress. Levels are added to it and played, and their results can be read back at any time.

use std::ops::Range;
use std::sync::Arc;

use super::context::RunContext;
use super::engine_handle::{self, EngineHandle};
use super::exclusive::{self, SharedGpu};
use super::level_plan::{self, LevelPlan};
use super::progress::Progress;
use super::resume::{self, EarlierRepeats};
use super::schedule::{self, PassSchedule};
use super::{open_files, order};
use crate::engines::Lineup;
use crate::error::{Error, Exit, Result};
use crate::findings::steps::without_sampling;
use crate::interrupt::Interrupt;
use crate::journal::Journal;
use crate::machine::{self, Gpus};
use crate::model::{
    About, Caveat, FORMAT, Hardware, Manifest, Mode, Resume, Run, Shard, Status, Tokens, TraceSeed, mix,
};
use crate::plan::{Load, Pass};
use crate::replay::sampler::Sampler;
use crate::replay::{self, EventReceiver, LoadGenerator, Target};
use crate::secrets;
use crate::tables::{self, Access, Folder, JournalPosition};
use crate::time::{Epoch, Nanos};

/// One thread keeps up with about this many streams, or new requests a second.
const STREAMS_PER_THREAD: f64 = 2000.0;

pub struct RunOptions {
    pub title: String,
    pub lineup: Lineup,
    pub folder: Folder,
    pub mode: Option<Mode>,
    /// Restart launched engines before each repeat of each level.
    pub restart: bool,
    pub salt: Option<u64>,
    pub percentiles: Vec<f64>,
    pub threads: Option<u32>,
    pub shard: Option<Shard>,
    /// When to begin, by the wall clock.
    pub start: Option<Nanos>,
    /// Keep the journal if the run ends partial, so that it can be resumed.
    pub can_resume: bool,
}

impl RunOptions {
    pub fn new(title: &str, lineup: Lineup, folder: Folder) -> RunOptions {
        RunOptions {
            title: title.to_owned(),
            lineup,
            folder,
            mode: None,
            restart: false,
            salt: None,
            percentiles: Vec::new(),
            threads: None,
            shard: None,
            start: None,
            can_resume: false,
        }
    }

    /// Shards derive their salt from the agreed start alone, so that all have the same one.
    fn salt(&self, epoch: Epoch) -> u64 {
        let derived = match self.start {
            Some(start) => mix(start.0 as u64, 0),
            None => mix(epoch.unix_ns.0 as u64, std::process::id().into()),
        };
        // 48 bits, so that a JSON reader that has only floats reads it exactly.
        self.salt.unwrap_or(derived >> 16)
    }
}

pub struct Runner {
    pub(super) handles: Vec<EngineHandle>,
    /// By level number.
    pub(super) levels: Vec<LevelPlan>,
    pub(super) manifest: Manifest,
    pub(super) context: RunContext,
    /// None until the first load is sent.
    pub(super) journal: Option<Journal>,
    pub(super) can_resume: bool,
    /// The caller gives the engines their turns, and stops them.
    pub(super) has_turns: bool,
    lineup: Lineup,
    asked_mode: Option<Mode>,
    /// What made the run exclusive although nobody asked, until the first preflight has shown the engines' devices.
    expected_shared_gpu: Option<SharedGpu>,
    /// For each level, a position in the journal that comes before all of its events.
    level_positions: Vec<JournalPosition>,
    /// The longest request of any level that has been added or reserved.
    longest_request: Tokens,
    earlier: EarlierRepeats,
    schedule: Option<PassSchedule>,
    threads: Option<u32>,
    generator: LoadGenerator,
    /// The queue that the journal will read, until the journal is created.
    event_receiver: Option<EventReceiver>,
}

impl Runner {
    pub fn new(options: RunOptions, interrupt: Interrupt) -> Runner {
        Runner::with_epoch(options, interrupt, Epoch::now())
    }

    /// Continues the interrupted run in `options.folder`. The caller adds the same levels again, and the repeats that
    /// were finished are skipped.
    pub fn resume(mut options: RunOptions, interrupt: Interrupt) -> Result<Runner> {
        options.folder = options.folder.locked(Access::Exclusive)?;
        let run = resume::open(&options.folder)?;
        let mut runner = Runner::with_epoch(options, interrupt, resume::continued_epoch(&run));
        let has_same_engines = runner.handles.len() == run.manifest.engines.len()
            && runner.handles.iter().zip(&run.manifest.engines).all(|(handle, record)| handle.matches(record));
        // The study goes on as it began, whatever its engines' settings suggest.
        let shared_a_gpu = runner.expected_shared_gpu.take().is_some() && run.manifest.exclusive == Some(true);
        exclusive::choose(&mut runner.manifest, &runner.lineup, runner.asked_mode, shared_a_gpu);
        resume::check_same_run(&run.manifest, &runner.manifest, has_same_engines)?;
        resume::environment::check(&runner.context.folder, &runner.lineup, &run.manifest)?;
        for (handle, record) in runner.handles.iter_mut().zip(&run.manifest.engines) {
            handle.resume(record);
        }
        runner.earlier = EarlierRepeats::of(&run);
        runner.manifest.about = run.manifest.about.clone();
        runner.manifest.notes.clear();
        if let Some(level) = runner.earlier.first_level_to_plan_again(&run.manifest) {
            runner.discard_levels_from(level);
        }
        runner.manifest.resumes.push(Resume { at_ns: runner.context.epoch.elapsed(), abandoned: Vec::new() });
        Ok(runner)
    }

    fn with_epoch(options: RunOptions, interrupt: Interrupt, epoch: Epoch) -> Runner {
        machine::make_room_for_files();
        let salt = options.salt(epoch);
        let RunOptions { title, lineup, folder, mode, restart, percentiles, threads, shard, start, can_resume, .. } =
            options;
        let gpus = Gpus::open().map(Arc::new);
        let (event_sender, event_receiver) = replay::channel();
        let command: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
        let mut about = About {
            title,
            abreast_version: env!("CARGO_PKG_VERSION").into(),
            command: secrets::redact_command(&command),
            salt,
            restarts: restart,
            clock: replay::CLOCK_NAME.into(),
            hardware: Hardware::read(gpus.as_deref()),
            kv_tokens: lineup.kv_tokens,
            kv_pool: lineup.kv_pool,
            price_per_hour: lineup.price_per_hour,
            memory_bandwidth_gb_s: lineup.memory_bandwidth_gb_s,
            peak_tflop_s: lineup.peak_tflop_s,
            published: lineup.published.clone(),
            matrices: lineup.matrices.clone(),
            percentiles,
            shard,
            start_unix_ns: start,
            wall_clock: start.map(|_| machine::wall_clock()),
            ..About::default()
        };
        let shared_gpu = SharedGpu::expected(&lineup, gpus.as_deref());
        exclusive::choose(&mut about, &lineup, mode, shared_gpu.is_some());
        let expected_shared_gpu = shared_gpu.filter(|_| about.exclusive == Some(true));
        Runner {
            handles: lineup
                .entries
                .iter()
                .enumerate()
                .map(|(number, entry)| EngineHandle::new(number, entry))
                .collect(),
            levels: Vec::new(),
            manifest: Manifest { format: FORMAT, status: Status::Partial, epoch, about },
            generator: LoadGenerator::new(epoch, event_sender.clone()),
            context: RunContext {
                folder,
                epoch,
                event_sender,
                gpus,
                waits_for_gpu_memory: false,
                progress: Progress::default(),
                interrupt,
            },
            journal: None,
            can_resume,
            has_turns: false,
            lineup,
            asked_mode: mode,
            expected_shared_gpu,
            level_positions: Vec::new(),
            longest_request: 0,
            earlier: EarlierRepeats::default(),
            schedule: start.map(|start| PassSchedule::new(start, epoch)),
            threads,
            event_receiver: Some(event_receiver),
        }
    }

    pub fn say(&self, text: &str) {
        self.context.progress.say(text);
    }

    pub fn add_caveats(&mut self, caveats: Vec<Caveat>) {
        self.manifest.caveats.extend(caveats);
    }

    /// A resumed run has the caveats of its earlier part, which its plan is about to give again.
    pub fn clear_caveats(&mut self) {
        self.manifest.caveats.clear();
    }

    pub fn level(&self, level: usize) -> &LevelPlan {
        &self.levels[level]
    }

    pub fn passes_per_repeat(&self) -> usize {
        let engines = self.handles.iter().filter(|handle| handle.failure.is_none());
        if self.manifest.mode == Mode::Alternate { engines.count() } else { 1 }
    }

    pub fn launches_for_each_pass(&self) -> bool {
        let has_launches = self.handles.iter().any(|handle| !handle.record.launches.is_empty());
        has_launches && (self.manifest.restarts || self.is_exclusive())
    }

    /// Whether this repeat was finished before the run was resumed.
    pub fn is_done(&self, level: usize, repeat: u32) -> bool {
        self.earlier.is_done(level as u32, repeat)
    }

    /// Launches the engines with enough context for these levels too, which saves a restart when they are added.
    pub fn reserve(&mut self, plans: &[LevelPlan]) {
        self.longest_request = plans.iter().map(LevelPlan::longest_request).fold(self.longest_request, Tokens::max);
    }

    /// Sends attached engines the warm-up requests that launched ones always get.
    pub fn warm_up(&mut self, level: usize) -> Result<()> {
        let plan = &self.levels[level];
        let interrupt = self.context.interrupt;
        let in_parallel = self.manifest.mode == Mode::Together;
        engine_handle::for_each(&mut self.handles, in_parallel, interrupt, |handle| handle.warm_up(plan, interrupt))
    }

    /// Plays these levels and returns their results. A plan holds the load, the cache settings that launched engines
    /// get, and which engines take part. Everything also goes to the journal, and so into the run's tables at its end.
    pub fn measure(&mut self, plans: Vec<LevelPlan>) -> Result<Run> {
        let levels = self.add(plans)?;
        self.play(levels.clone())?;
        self.results(levels)
    }

    /// A run in memory with only the passes, requests and tokens of `levels`, which have been played. It writes no
    /// table, and does not read the part of the journal that is older than those levels.
    pub fn results(&mut self, levels: impl IntoIterator<Item = usize>) -> Result<Run> {
        self.write_manifest()?;
        let levels: Vec<u32> = levels.into_iter().map(|level| level as u32).collect();
        let from = levels.iter().map(|level| self.level_positions[*level as usize]).min().unwrap_or_default();
        without_sampling(tables::read_levels(&self.context.folder, &self.manifest, &levels, from)?)
    }

    /// Adds levels to the run, and checks that every engine can serve them. Returns their numbers.
    pub fn add(&mut self, mut plans: Vec<LevelPlan>) -> Result<Range<usize>> {
        let _span = tracing::info_span!("preflight").entered();
        exclusive::check_mode(&self.manifest)?;
        if self.schedule.is_some() {
            if self.manifest.shard.is_some() {
                schedule::check_attached(&self.lineup)?;
            }
            PassSchedule::prepare(&mut plans, self.passes_per_repeat())?;
        }
        self.reserve(&plans);
        level_plan::set_sizings(&mut plans, &self.lineup, self.manifest.restarts, self.longest_request);
        open_files::check(&plans, &self.handles, &self.manifest)?;
        self.preflight(&plans)?;
        let context_limit = self.handles.iter().filter_map(EngineHandle::longest_request).min();
        level_plan::fit_recordings(&mut plans, context_limit);
        for handle in &self.handles {
            handle.check_fit(&plans)?;
        }
        // The preflight has measured the engines' speeds, which decide how many requests an open loop has open.
        open_files::check(&plans, &self.handles, &self.manifest)?;
        let first = self.levels.len();
        for plan in plans {
            self.register(plan)?;
        }
        Ok(first..self.levels.len())
    }

    /// Plays every repeat of these levels, interleaved.
    pub fn play(&mut self, levels: Range<usize>) -> Result<()> {
        for (level, repeat) in order::interleaved(&self.levels, levels, self.manifest.restarts) {
            if !self.is_done(level, repeat) {
                self.play_repeat(level, repeat)?;
            }
        }
        Ok(())
    }

    /// Abandons the loads that a search tried before the resume, and has not chosen this time.
    pub(super) fn discard_unchosen_levels(&mut self) {
        if self.has_only_searched_levels_left() {
            self.discard_levels_from(self.levels.len());
        }
    }

    /// Whether each level that the manifest has from before the resume, and that was not added again, is a search's.
    fn has_only_searched_levels_left(&self) -> bool {
        self.manifest.levels[self.levels.len()..].iter().all(|level| level.slo.as_ref().is_some_and(|slo| slo.search))
    }

    /// Removes the levels from `first` on that a resumed run has in its manifest. Their requests become abandoned.
    fn discard_levels_from(&mut self, first: usize) {
        self.earlier.abandon_from(first as u32);
        level_plan::truncate_manifest(&mut self.manifest, first);
    }

    /// Whether only one launched engine is up at a time, so that each may fill the GPU.
    fn is_exclusive(&self) -> bool {
        exclusive::is_exclusive(&self.manifest, &self.lineup)
    }

    /// Engines whose settings allow the same GPU may turn out to use different ones, or none. They then all stay up.
    fn confirm_shared_gpu(&mut self) {
        if self.expected_shared_gpu.take().is_none() {
            return;
        }
        let gpus_by_engine: Vec<Vec<u32>> =
            self.handles.iter().map(|handle| handle.launched_gpus(&self.context)).collect();
        match SharedGpu::find(&gpus_by_engine) {
            Some(SharedGpu { engines, gpu }) => {
                let [first, second] = engines.map(|engine| &self.handles[engine].record.name);
                self.say(&format!(
                    "{first} and {second} would share GPU {gpu}, so only one engine is up at a time. \
                     To keep all of them up, put exclusive = false in the lineup."
                ));
            }
            None => {
                exclusive::choose(&mut self.manifest, &self.lineup, self.asked_mode, false);
                self.say("The engines do not share a GPU.");
            }
        }
        self.update_gpu_waits();
    }

    /// An engine's GPU memory can be told from that of the others only if it is the one launched engine that is up.
    fn update_gpu_waits(&mut self) {
        self.context.waits_for_gpu_memory = self.is_exclusive() || self.lineup.launched_count() == 1;
    }

    fn preflight(&mut self, plans: &[LevelPlan]) -> Result<()> {
        if let Some(SharedGpu { gpu, .. }) = self.expected_shared_gpu {
            self.say(&format!("Several engines may use GPU {gpu}, so they are started one at a time."));
        }
        self.update_gpu_waits();
        let is_exclusive = self.is_exclusive();
        let in_parallel = !is_exclusive && !engine_handle::share_a_router(&self.lineup);
        let (context, manifest) = (&self.context, &self.manifest);
        engine_handle::for_each(&mut self.handles, in_parallel, context.interrupt, |handle| {
            match handle.preflight(plans, context) {
                Err(error) if error.exit == Exit::Engine && manifest.is_in_a_matrix(&handle.record.name) => {
                    handle.drop_out(error, context);
                }
                result => result?,
            }
            if is_exclusive {
                handle.stop_and_release_gpus(context);
            }
            Ok(())
        })?;
        if self.levels.is_empty() && self.handles.iter().all(|handle| handle.failure.is_some()) {
            return self.handles.iter_mut().find_map(|handle| handle.failure.take()).map_or(Ok(()), Err);
        }
        engine_handle::assign_names(&mut self.handles);
        engine_handle::share_vocabulary(&mut self.handles);
        self.confirm_shared_gpu();
        Ok(())
    }

    /// Gives a plan the next level number. In a resumed run, the manifest may have that level already.
    pub(super) fn register(&mut self, plan: LevelPlan) -> Result<()> {
        let number = self.levels.len();
        match (self.manifest.levels.get(number), &plan.chosen_for) {
            (None, _) => plan.add_to(&mut self.manifest),
            (Some(record), None) if plan.matches(record) => {}
            (Some(record), Some(engines)) if plan.matches(record) => {
                self.earlier.keep_repeats_of(number as u32, engines)
            }
            // A repeat that was measured again has led the search to another load.
            (Some(_), Some(_)) if self.has_only_searched_levels_left() => {
                self.discard_levels_from(number);
                plan.add_to(&mut self.manifest);
            }
            (Some(record), _) => {
                let difference = format!("its level “{}” had other settings", record.label);
                return Err(resume::different_run(&difference, &self.manifest.command));
            }
        }
        let has_earlier_repeats = (0..plan.level.workload.window.repeats).any(|repeat| self.is_done(number, repeat));
        let offset = self.journal.as_ref().map_or(0, Journal::length);
        let current = JournalPosition { resumes: self.manifest.resumes.len(), offset };
        self.level_positions.push(if has_earlier_repeats { JournalPosition::default() } else { current });
        self.levels.push(plan);
        Ok(())
    }

    fn play_repeat(&mut self, level: usize, repeat: u32) -> Result<()> {
        let plan = &self.levels[level];
        let taking_part = self.handles.iter().filter(|handle| plan.is_for(&handle.record.name));
        let engines = taking_part.map(|handle| handle.number);
        let mut groups: Vec<Vec<usize>> = match self.manifest.mode {
            Mode::Together => vec![engines.collect()],
            Mode::Alternate => engines.map(|engine| vec![engine]).collect(),
        };
        if repeat % 2 == 1 {
            groups.reverse();
        }
        let pass = self.pass(level, repeat);
        groups.iter().try_for_each(|engines| self.play_pass(&pass, engines))
    }

    pub(super) fn pass(&self, level: usize, repeat: u32) -> Pass {
        // Each resume changes the salt, since the engines may have cached the prompts of an abandoned repeat.
        let run_salt = (0..self.manifest.resumes.len() as u64).fold(self.manifest.salt, mix);
        let shard = self.manifest.shard.unwrap_or(Shard::WHOLE);
        Pass { level: self.levels[level].level.clone(), ordinal: level as u32, repeat, run_salt, shard }
    }

    /// Plays one pass on these engines at the same time.
    pub(super) fn play_pass(&mut self, pass: &Pass, engines: &[usize]) -> Result<()> {
        let interrupt = self.context.interrupt;
        interrupt.check()?;
        let targets = self.prepare_engines(pass, engines)?;
        let agreed_start = match &mut self.schedule {
            Some(schedule) => Some(schedule.wait_for(&self.levels[pass.ordinal as usize], &self.context)?),
            None => None,
        };
        if targets.is_empty() {
            return Ok(());
        }
        self.write_manifest()?;
        self.read_metrics(engines);
        self.context.progress.begin(pass, &self.manifest, engines);
        for engine in engines {
            let handle = &mut self.handles[*engine];
            handle.probing.begin_pass(&mut handle.record, self.levels[pass.ordinal as usize].operator_budget);
        }
        let began = self.context.epoch.elapsed();
        let should_stop = || interrupt.is_requested() || self.journal.as_ref().is_some_and(Journal::has_failed);
        let threads = self.threads_for(pass, targets.len());
        let mut played = self.generator.play(pass, &targets, threads, agreed_start, &should_stop);
        self.read_metrics(engines);
        self.context.event_sender.wait_until_written();
        self.context.progress.end();
        let is_exclusive = self.is_exclusive() && !self.has_turns;
        for engine in engines {
            let handle = &mut self.handles[*engine];
            let stored = handle.probing.store_spans(&mut handle.record, pass, began, &self.context);
            played = played.and(stored);
            handle.record_gpus(&self.context);
            if self.levels[pass.ordinal as usize].operator_budget.is_some() && !interrupt.is_requested() {
                handle.record_peak(&self.context);
            }
            handle.stop_if_dead(&self.context);
            if is_exclusive {
                handle.stop_and_release_gpus(&self.context);
            }
        }
        played?;
        interrupt.check()?;
        match self.journal.as_ref().and_then(Journal::failure) {
            Some(cause) => Err(Error::file("write to", &self.context.folder.path, cause)
                .help("free some space; `abreast report` rebuilds what was measured")),
            None => Ok(()),
        }
    }

    /// Returns a target for each of `engines` that has not dropped out.
    fn prepare_engines(&mut self, pass: &Pass, engines: &[usize]) -> Result<Vec<Target>> {
        let plan = &self.levels[pass.ordinal as usize];
        let context = &self.context;
        let restart = self.manifest.restarts;
        let mode = self.manifest.mode;
        let mut handles: Vec<&mut EngineHandle> = self.handles.iter_mut().collect();
        handles.retain(|handle| engines.contains(&handle.number) && handle.failure.is_none());
        engine_handle::for_each(&mut handles, true, context.interrupt, |handle| {
            handle.prepare(plan, restart, mode, context)
        })?;
        let trace_seed = TraceSeed::of(&self.manifest);
        let targets: Vec<Target> = handles.iter_mut().filter_map(|handle| handle.target(plan, trace_seed)).collect();
        if !targets.is_empty() {
            for handle in handles {
                handle.record_level(pass.ordinal);
            }
        }
        Ok(targets)
    }

    fn read_metrics(&mut self, engines: &[usize]) {
        let handles = self.handles.iter_mut().filter(|handle| engines.contains(&handle.number));
        Sampler::read_now(handles.flat_map(|handle| &mut handle.samplers));
    }

    /// The replay threads for each of `engines` engines. Together they take at most half the cores.
    fn threads_for(&self, pass: &Pass, engines: usize) -> u32 {
        let load = match pass.level.load {
            Load::Users(users) => users.into(),
            Load::Rate(rate) => rate,
            Load::Stages | Load::Recorded { .. } => 0.0,
        };
        let needed = (load / f64::from(pass.shard.count) / STREAMS_PER_THREAD).ceil() as u32;
        let cores = (self.manifest.hardware.cpu_count.unwrap_or(1) / 2 / engines).max(1);
        self.threads.unwrap_or(needed.clamp(1, cores as u32))
    }

    /// The first call also creates the journal.
    pub(super) fn write_manifest(&mut self) -> Result<()> {
        let folder = &self.context.folder;
        if let Some(event_receiver) = self.event_receiver.take() {
            let path = folder.journal_path(self.manifest.resumes.len());
            self.journal = Some(Journal::create(&path, event_receiver, self.context.progress.observer())?);
            if self.can_resume && self.manifest.resumes.is_empty() {
                resume::environment::store(folder, &self.lineup, self.manifest.salt)?;
            }
        }
        self.manifest.engines = self.handles.iter().map(|handle| handle.record.clone()).collect();
        for (record, plan) in self.manifest.levels.iter_mut().zip(&self.levels) {
            record.recording = plan.recording_record();
        }
        if let Some(resume) = self.manifest.resumes.last_mut() {
            resume.abandoned = self.earlier.abandoned();
        }
        folder.write_manifest(&self.manifest)
    }
}
