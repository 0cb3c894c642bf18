//! The part of a run that came before a resume.

use std::collections::{BTreeMap, BTreeSet};

use super::changes;
use crate::error::{Error, Result};
use crate::model::{CALIBRATION, Manifest, Run, Status};
use crate::runner::unanswered;
use crate::tables::{self, Folder};
use crate::text::{listed, shell_line};
use crate::time::{Epoch, Nanos};

/// Builds the tables of an interrupted run from its journal, and reads them.
pub fn open(folder: &Folder) -> Result<Run> {
    if folder.read_manifest()?.status == Status::Complete || !folder.has_journal() {
        let error = Error::input(format!("{} has nothing left to run", folder.path.display()));
        return Err(error.help("leave out --resume, and choose another --out"));
    }
    tables::open(&tables::gather(folder, None)?)
}

/// An epoch from which the run's times go on. The monotonic clock restarts at a reboot, so the wall clock is used.
pub fn continued_epoch(run: &Run) -> Epoch {
    let now = Epoch::now();
    let last_scrape = run.metrics.last_time();
    let last_recorded = run.passes.iter().map(|pass| pass.end_ns).chain(last_scrape).max().unwrap_or_default();
    let elapsed = (now.unix_ns - run.manifest.epoch.unix_ns).max(last_recorded + Nanos::secs(2));
    Epoch { monotonic_ns: now.monotonic_ns - elapsed, unix_ns: now.unix_ns - elapsed }
}

pub fn check_same_run(earlier: &Manifest, now: &Manifest, has_same_engines: bool) -> Result<()> {
    if earlier.title != now.title || earlier.mode != now.mode || !has_same_engines {
        let engines = listed(earlier.engines.iter().map(|engine| &engine.name));
        return Err(different_run(&format!("it is a {} of {engines}", earlier.title), &earlier.command));
    }
    if earlier.engines.iter().any(|engine| engine.is_local) {
        let changed = changes::of_hardware(&earlier.hardware, &now.hardware);
        changes::refuse(&changed).map_err(|error| error.about("this machine"))?;
    }
    Ok(())
}

pub fn different_run(difference: &str, command: &[String]) -> Error {
    let error = Error::input(format!("this is not the run that was interrupted: {difference}"));
    error.help(format!("add --resume to the command that began it: {}", shell_line(command)))
}

/// The repeats that were begun before the resume, by level and repeat. There are none in a new run.
#[derive(Default)]
pub struct EarlierRepeats(BTreeMap<(u32, u32), EarlierRepeat>);

#[derive(Default)]
struct EarlierRepeat {
    /// The engines that had a pass in it.
    engines: BTreeSet<String>,
    /// One of its passes was interrupted, or came after its engine had stopped answering.
    has_lost_pass: bool,
    /// It counts, and is not played again.
    is_done: bool,
}

impl EarlierRepeats {
    /// A repeat is done if every engine has a complete pass in it.
    pub fn of(run: &Run) -> EarlierRepeats {
        let mut repeats: BTreeMap<(u32, u32), EarlierRepeat> = BTreeMap::new();
        for pass in &run.passes {
            let repeat = repeats.entry((pass.level, pass.repeat)).or_default();
            repeat.engines.insert(pass.engine.to_string());
            repeat.has_lost_pass |= !pass.complete;
        }
        for engine in &run.manifest.engines {
            for pass in unanswered::last_passes(run, &engine.name) {
                repeats.entry((pass.level, pass.repeat)).or_default().has_lost_pass = true;
            }
        }
        for repeat in repeats.values_mut() {
            repeat.is_done = !repeat.has_lost_pass && repeat.engines.len() == run.manifest.engines.len();
        }
        EarlierRepeats(repeats)
    }

    pub fn is_done(&self, level: u32, repeat: u32) -> bool {
        self.0.get(&(level, repeat)).is_some_and(|repeat| repeat.is_done)
    }

    pub fn abandoned(&self) -> Vec<(u32, u32)> {
        self.0.iter().filter(|(_, repeat)| !repeat.is_done).map(|(key, _)| *key).collect()
    }

    /// For a level that only `engines` play, a repeat is done if those have complete passes. The manifest does not say
    /// which engines they are, so this is known only when the search chooses the level again.
    pub fn keep_repeats_of(&mut self, level: u32, engines: &[String]) {
        for (_, repeat) in self.0.range_mut((level, 0)..=(level, u32::MAX)) {
            repeat.is_done = !repeat.has_lost_pass && engines.iter().all(|engine| repeat.engines.contains(engine));
        }
    }

    /// Abandons every repeat of the levels from `first` on, whatever levels get those numbers next.
    pub fn abandon_from(&mut self, first: u32) {
        for (_, repeat) in self.0.range_mut((first, 0)..) {
            *repeat = EarlierRepeat { has_lost_pass: true, ..EarlierRepeat::default() };
        }
    }

    /// A study sizes its levels by its calibration. If part of that will be measured again and no later repeat is done,
    /// this is the first level after the calibration.
    pub fn first_level_to_plan_again(&self, manifest: &Manifest) -> Option<usize> {
        let calibration_levels = manifest.levels.iter().take_while(|level| level.experiment == CALIBRATION).count();
        let first_other = (calibration_levels as u32, 0);
        let calibration_changes = self.0.range(..first_other).any(|(_, repeat)| !repeat.is_done);
        let has_other_results = self.0.range(first_other..).any(|(_, repeat)| repeat.is_done);
        (calibration_changes && !has_other_results).then_some(calibration_levels)
    }
}
