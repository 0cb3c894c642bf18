//! Conducts a run: brings the engines up, plays each level on them, and leaves a whole run folder however it ends.

mod engine_handle;
mod open_files;
mod order;
mod probing;
mod progress;
mod resume;
mod search;
mod steps;
mod timetable;
mod unanswered;

use std::sync::Arc;

pub use steps::{Step, levels_of};

use self::engine_handle::{EngineHandle, RunContext};
use self::progress::Progress;
use self::timetable::Timetable;
use crate::engines::Lineup;
use crate::error::{Error, Exit, Result};
use crate::findings::Findings;
use crate::journal::Journal;
use crate::machine::Gpus;
use crate::model::{About, Caveat, FORMAT, Hardware, Manifest, Mode, Run, Shard, Status, Tokens, mix};
use crate::plan::{Load, Pass};
use crate::replay::sampler::Sampler;
use crate::replay::{self, LoadGenerator};
use crate::tables::{self, Folder};
use crate::time::{Epoch, Nanos};
use crate::{interrupt, report, secrets};

/// One thread keeps up with about this many streams, or new requests a second.
const STREAMS_ON_A_THREAD: f64 = 2000.0;

pub struct Options {
    pub title: String,
    pub lineup: Lineup,
    pub folder: Folder,
    pub mode: Option<Mode>,
    /// Restart launched engines before each repeat of each level.
    pub restart: bool,
    pub salt: Option<u64>,
    pub threads: Option<u32>,
    pub shard: Option<Shard>,
    /// When to begin, by the wall clock.
    pub start: Option<Nanos>,
    /// Keep the journal if the run ends partial, so that it can be resumed.
    pub can_resume: bool,
}

impl Options {
    pub fn new(title: &str, lineup: Lineup, folder: Folder) -> Options {
        let (mode, restart, salt, threads, shard, start) = Default::default();
        Options {
            title: title.to_owned(),
            lineup,
            folder,
            mode,
            restart,
            salt,
            threads,
            shard,
            start,
            can_resume: false,
        }
    }
}

pub struct Runner {
    lineup: Lineup,
    handles: Vec<EngineHandle>,
    steps: Vec<Step>,
    /// The longest request of any level so far, or yet to come.
    longest: Tokens,
    /// The levels and repeats that the run had finished before it was resumed.
    done: Vec<(u32, u32)>,
    can_resume: bool,
    timetable: Option<Timetable>,
    manifest: Manifest,
    threads: Option<u32>,
    context: RunContext,
    generator: LoadGenerator,
    /// Until the first load is sent, the queue that the journal will read.
    event_receiver: Option<replay::EventReceiver>,
    journal: Option<Journal>,
    progress: Progress,
}

/// What a finished run leaves.
pub struct Concluded {
    pub run: Run,
    pub findings: Findings,
    /// Why it stopped early, or why it counts as failed.
    pub error: Option<Error>,
}

impl Runner {
    pub fn new(options: Options) -> Runner {
        Runner::on_clock(options, Epoch::now())
    }

    fn on_clock(options: Options, epoch: Epoch) -> Runner {
        crate::machine::make_room_for_files();
        interrupt::catch();
        let Options { title, lineup, folder, mode, restart, salt, threads, shard, start, can_resume } = options;
        let (gpus, (event_sender, event_receiver)) = (Gpus::open().map(Arc::new), replay::channel());
        let about = About {
            title,
            abreast_version: env!("CARGO_PKG_VERSION").into(),
            command: secrets::redact_command(
                &std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>(),
            ),
            // Small enough to survive a JSON reader that has only floats.
            salt: salt.unwrap_or_else(|| {
                mix(start.unwrap_or(epoch.unix_ns).0 as u64, start.map_or(std::process::id().into(), |_| 0)) >> 16
            }),
            mode: engine_handle::choose_mode(&lineup, mode),
            restarts: restart,
            clock: replay::CLOCK_NAME.into(),
            hardware: Hardware::read(gpus.as_deref()),
            memory_bandwidth_gb_s: lineup.memory_bandwidth_gb_s,
            published: lineup.published.clone(),
            shard,
            start_unix_ns: start,
            wall_clock: start.map(|_| crate::machine::wall_clock()),
            ..About::default()
        };
        Runner {
            handles: EngineHandle::all(&lineup),
            lineup,
            steps: Vec::new(),
            longest: 0,
            done: Vec::new(),
            can_resume,
            timetable: start.map(|start| Timetable::new(start, epoch)),
            manifest: Manifest { format: FORMAT, status: Status::Partial, epoch, about },
            threads,
            context: RunContext { folder, epoch, event_sender: event_sender.clone(), gpus },
            generator: LoadGenerator::new(epoch, event_sender),
            event_receiver: Some(event_receiver),
            journal: None,
            progress: Progress::default(),
        }
    }

    pub fn say(&self, text: &str) {
        self.progress.say(text);
    }

    /// With restarts in turn, only one launched engine is up at a time, so that each may fill the GPU.
    fn is_exclusive(&self) -> bool {
        self.manifest.restarts && self.manifest.mode == Mode::Alternate
    }

    /// Has the engines launched with room for these levels too, which spares a restart when they are added.
    pub fn reserve(&mut self, steps: &[Step]) {
        self.longest = steps.iter().map(Step::longest).fold(self.longest, Tokens::max);
    }

    /// Gives running engines the discarded requests that launched ones always get.
    pub fn warm_up(&mut self, level: usize) -> Result<()> {
        let step = &self.steps[level];
        engine_handle::for_each(&mut self.handles, self.manifest.mode == Mode::Together, |handle| handle.settle(step))
    }

    pub fn disclose(&mut self, caveats: Vec<Caveat>) {
        self.manifest.caveats = caveats;
    }

    /// Adds levels to the run and checks them on every engine. Gives their numbers.
    pub fn add(&mut self, mut steps: Vec<Step>) -> Result<std::ops::Range<usize>> {
        let _span = tracing::info_span!("preflight").entered();
        if self.timetable.is_some() {
            self.manifest.shard.iter().try_for_each(|_| timetable::check_attached(&self.lineup))?;
            Timetable::prepare(&mut steps, if self.manifest.mode == Mode::Alternate { self.handles.len() } else { 1 })?;
        }
        self.reserve(&steps);
        steps::size(&mut steps, &self.lineup, self.manifest.restarts, self.longest);
        open_files::check(&steps, &self.handles, &self.manifest)?;
        let (is_exclusive, context, progress) = (self.is_exclusive(), &self.context, &self.progress);
        let check = |handle: &mut EngineHandle| {
            handle.preflight(&steps, context, progress)?;
            handle.stop_if(is_exclusive);
            Ok(())
        };
        engine_handle::for_each(
            &mut self.handles,
            !is_exclusive && !engine_handle::share_a_router(&self.lineup),
            check,
        )?;
        engine_handle::agree(&mut self.handles);
        steps::fit(&mut steps, self.handles.iter().filter_map(EngineHandle::longest_request).min());
        self.handles.iter().try_for_each(|handle| handle.check_fit(&steps))?;
        // The engines' speeds are known now, which decide how many requests an open loop has at once.
        open_files::check(&steps, &self.handles, &self.manifest)?;
        let numbers = self.steps.len()..self.steps.len() + steps.len();
        for step in steps {
            match self.manifest.levels.get(self.steps.len()) {
                None => step.enter(&mut self.manifest),
                Some(earlier) if step.is_as(earlier) => {}
                Some(earlier) => {
                    return Err(resume::differs(
                        &format!("its level “{}” was planned otherwise", earlier.label),
                        &self.manifest.command,
                    ));
                }
            }
            self.steps.push(step);
        }
        Ok(numbers)
    }

    pub fn step(&self, level: usize) -> &Step {
        &self.steps[level]
    }

    /// Plays every repeat of these levels, interleaved.
    pub fn play(&mut self, levels: std::ops::Range<usize>) -> Result<()> {
        for (level, repeat) in order::interleaved(&self.steps, levels, self.manifest.restarts) {
            self.play_repeat(level, repeat)?;
        }
        Ok(())
    }

    fn play_repeat(&mut self, level: usize, repeat: u32) -> Result<()> {
        if self.is_done(level, repeat) {
            return Ok(());
        }
        let takes_part = |handle: &&EngineHandle| {
            self.steps[level].only.as_ref().is_none_or(|only| only.contains(&handle.record.name))
        };
        let numbers = self.handles.iter().filter(takes_part).map(|handle| handle.number);
        let mut turns: Vec<Vec<usize>> = match self.manifest.mode {
            Mode::Together => vec![numbers.collect()],
            Mode::Alternate => numbers.map(|number| vec![number]).collect(),
        };
        if repeat % 2 == 1 {
            turns.reverse();
        }
        let run_salt =
            (0..self.manifest.resumes.len()).fold(self.manifest.salt, |salt, resume| mix(salt, resume as u64));
        let pass = Pass {
            level: self.steps[level].level.clone(),
            ordinal: level as u32,
            repeat,
            run_salt,
            shard: self.manifest.shard.unwrap_or(Shard::WHOLE),
        };
        turns.iter().try_for_each(|turn| self.play_turn(&pass, turn))
    }

    fn play_turn(&mut self, pass: &Pass, turn: &[usize]) -> Result<()> {
        interrupt::check()?;
        let (step, context, progress, is_exclusive) =
            (&self.steps[pass.ordinal as usize], &self.context, &self.progress, self.is_exclusive());
        let (restart, in_turn) = (self.manifest.restarts, self.manifest.mode == Mode::Alternate);
        let mut playing: Vec<&mut EngineHandle> = self
            .handles
            .iter_mut()
            .filter(|handle| turn.contains(&handle.number) && handle.failure.is_none())
            .collect();
        engine_handle::for_each(&mut playing, true, |handle| {
            handle.get_ready(step, restart, in_turn, context, progress)
        })?;
        let targets: Vec<_> = playing.iter_mut().filter_map(|handle| handle.target(step)).collect();
        let agreed_start =
            self.timetable.as_mut().map(|timetable| timetable.wait_for(step, context.epoch)).transpose()?;
        if targets.is_empty() {
            return Ok(());
        }
        playing.iter_mut().for_each(|handle| handle.note_level(pass.ordinal));
        self.write_manifest()?;
        self.read_gauges(turn);
        let heading = self.progress.heading(pass, self.manifest.levels.len());
        self.progress.begin(heading, pass, &self.manifest.engines, turn, self.context.epoch);
        let began = self.context.epoch.elapsed();
        let should_stop =
            || interrupt::requested() || self.journal.as_ref().is_some_and(|journal| journal.failure().is_some());
        let mut played =
            self.generator.play(pass, &targets, self.threads_for(pass, targets.len()), agreed_start, &should_stop);
        self.read_gauges(turn);
        self.context.event_sender.wait_until_written();
        self.progress.end();
        for handle in self.handles.iter_mut().filter(|handle| turn.contains(&handle.number)) {
            played = played.and(handle.probing.keep(&mut handle.record, pass, began, &self.context));
            handle.after_pass(&self.progress);
            handle.stop_if(is_exclusive);
        }
        played?;
        interrupt::check()?;
        match self.journal.as_ref().and_then(Journal::failure) {
            Some(cause) => Err(Error::file("write to", &self.context.folder.path, cause)
                .help("free some space; `abreast report` rebuilds what was measured")),
            None => Ok(()),
        }
    }

    fn read_gauges(&mut self, turn: &[usize]) {
        Sampler::read_now(
            self.handles
                .iter_mut()
                .filter(|handle| turn.contains(&handle.number))
                .flat_map(|handle| &mut handle.samplers),
        );
    }

    fn threads_for(&self, pass: &Pass, targets: usize) -> u32 {
        let load = match pass.level.load {
            Load::Users(users) => users.into(),
            Load::Rate(rate) => rate,
            Load::Stages | Load::Recorded => 0.0,
        };
        let cores = (self.manifest.hardware.cpu_count.unwrap_or(1) / 2 / targets).max(1);
        self.threads.unwrap_or(
            ((load / f64::from(pass.shard.count) / STREAMS_ON_A_THREAD).ceil() as u32).clamp(1, cores as u32),
        )
    }

    /// The first call opens the journal, and so claims the folder.
    fn write_manifest(&mut self) -> Result<()> {
        let folder = &self.context.folder;
        if let Some(event_receiver) = self.event_receiver.take() {
            let journal = Journal::create(
                &folder.journal_path(self.manifest.resumes.len()),
                event_receiver,
                self.progress.observer(),
            )?;
            self.journal = Some(journal);
            if self.can_resume && self.manifest.resumes.is_empty() {
                resume::environment::store(folder, &self.lineup, self.manifest.salt)?;
            }
        }
        self.manifest.engines = self.handles.iter().map(|handle| handle.record.clone()).collect();
        for (record, step) in self.manifest.levels.iter_mut().zip(&self.steps) {
            record.recording = step.recording_record();
        }
        folder.write_manifest(&self.manifest)
    }

    /// What has been measured up to now, for a run that decides its next levels by it.
    pub fn findings_so_far(&mut self) -> Result<(Run, Findings)> {
        self.write_manifest()?;
        tables::build(&self.context.folder, &self.context.folder, &self.manifest)?;
        let run = tables::open(&self.context.folder)?;
        Findings::of(&run).map(|findings| (run, findings))
    }

    /// Ends the engines and derives everything.
    pub fn conclude(mut self, played: Result<()>) -> Result<Concluded> {
        let folder = self.context.folder.clone();
        self.handles.iter_mut().for_each(EngineHandle::begin_stop);
        if self.journal.is_none() {
            drop(self);
            folder.remove_if_empty();
            return Err(played.err().unwrap_or_else(|| Error::engine("no engine was left to send to")));
        }
        self.journal.iter_mut().for_each(Journal::drop_reserved_space);
        let unread =
            self.steps.iter().find_map(|step| step.level.recorded.as_ref()?.read_problems().broken).map(Error::input);
        let mut error =
            played.err().or(unread).or_else(|| self.handles.iter_mut().find_map(|handle| handle.failure.take()));
        self.context.event_sender.wait_until_written();
        let keep = |error: Error| {
            error.help(format!(
                "what was measured is safe in the journal; free some space or mend the file, and run `abreast report {}`",
                folder.path.display()
            ))
        };
        self.write_ending(error.as_ref()).map_err(keep)?;
        tables::build(&folder, &folder, &self.manifest).map_err(keep)?;
        let mut run = tables::open(&folder).map_err(keep)?;
        let unanswered = self.unanswered_passes(&run);
        if error.is_none() && !unanswered.is_empty() {
            // The check can take minutes, and a kill during it must not leave a run that counts as complete.
            self.manifest.status = Status::Partial;
            self.write_manifest().map_err(keep)?;
            error = unanswered.iter().find_map(|(number, passes)| self.check_is_back(&run, *number, passes).err());
            self.write_ending(error.as_ref()).map_err(keep)?;
            run.manifest = folder.read_manifest().map_err(keep)?;
        }
        // This reads the remaining tables back, so the journal goes only once all are known to be readable.
        let (run, findings) = report::derive_from(&folder, run).map_err(keep)?;
        if error.is_none() || !self.can_resume {
            folder.remove_journals(&self.manifest);
        }
        let error = error.or_else(|| silent_engine(&run, &self.handles));
        Ok(Concluded { run, findings, error })
    }

    /// Writes the manifest as complete, or as partial with the reason.
    fn write_ending(&mut self, error: Option<&Error>) -> Result<()> {
        self.manifest.status = if error.is_none() { Status::Complete } else { Status::Partial };
        self.manifest.notes.extend(error.map(|error| {
            if error.exit == Exit::Interrupted { "it was interrupted".into() } else { error.to_string() }
        }));
        self.write_manifest()
    }
}

/// An engine that completed nothing, unless overloading it was the experiment.
fn silent_engine(run: &Run, handles: &[EngineHandle]) -> Option<Error> {
    use crate::model::Outcome;
    let silent =
        run.manifest.engines.iter().filter(|_| run.manifest.levels.iter().any(|level| !level.overload)).find_map(
            |engine| {
                let requests: Vec<_> = run.requests.iter().filter(|request| *request.engine == engine.name).collect();
                let served = |request: &&crate::model::RequestRow| {
                    request.is_ok()
                        || (request.outcome == Outcome::Cancelled && request.planned_cancel_tokens.is_some())
                };
                let cause = || {
                    requests
                        .iter()
                        .find_map(|request| request.error.clone())
                        .unwrap_or("each was still open at the end".into())
                };
                let log = handles.iter().find(|handle| handle.record.name == engine.name).map(EngineHandle::log_tail);
                (!requests.is_empty() && !requests.iter().any(served))
                    .then(|| format!("{} completed no request: {}\n{}", engine.name, cause(), log.unwrap_or_default()))
            },
        );
    silent.map(Error::engine)
}
