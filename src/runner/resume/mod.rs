//! Going on with an interrupted run in its own folder, on its own clock.

pub mod changes;
pub mod environment;

use std::collections::BTreeSet;

use super::{Options, Runner, unanswered};
use crate::error::{Error, Result};
use crate::model::{CALIBRATION, Resume, Run, Status};
use crate::tables::{self, Access};
use crate::text::{listed, shell_line};
use crate::time::{Epoch, Nanos};

impl Runner {
    /// The levels must be added again as they were. The repeats that every engine finished are then passed over,
    /// except those since an engine stopped answering.
    pub fn resume(mut options: Options) -> Result<Runner> {
        options.folder = options.folder.locked(Access::Exclusive)?;
        let folder = options.folder.clone();
        if folder.read_manifest()?.status == Status::Complete || !folder.has_journal() {
            let error = Error::input(format!("{} has nothing left to run", folder.path.display()));
            return Err(error.help("leave out --resume, and choose another --out"));
        }
        let run = tables::open(&tables::gather(&folder, None)?)?;
        let mut runner = Runner::on_clock(options, carried_on(&run));
        let (old, new) = (&run.manifest, &runner.manifest);
        let is_same = |(handle, record): (&super::EngineHandle, &crate::model::EngineRecord)| handle.could_be(record);
        let has_same_engines =
            runner.handles.len() == old.engines.len() && runner.handles.iter().zip(&old.engines).all(is_same);
        if (&old.title, old.mode) != (&new.title, new.mode) || !has_same_engines {
            let engines = listed(old.engines.iter().map(|engine| &engine.name));
            return Err(differs(&format!("it is a {} of {engines}", old.title), &old.command));
        }
        if old.engines.iter().any(|engine| engine.is_local) {
            let changed = changes::of_hardware(&old.hardware, &new.hardware);
            changes::refuse(&changed).map_err(|error| error.about("this machine"))?;
        }
        environment::check(&folder, &runner.lineup, old)?;
        let lost = old.engines.iter().flat_map(|engine| unanswered::last_passes(&run, &engine.name));
        let lost: BTreeSet<(u32, u32)> = lost.map(|pass| (pass.level, pass.repeat)).collect();
        let is_done = |(level, repeat): &(u32, u32)| {
            let whole =
                run.passes.iter().filter(|pass| (pass.level, pass.repeat) == (*level, *repeat) && pass.complete);
            whole.count() == old.engines.len() && !lost.contains(&(*level, *repeat))
        };
        let begun: BTreeSet<(u32, u32)> = run.passes.iter().map(|pass| (pass.level, pass.repeat)).collect();
        let (done, abandoned): (Vec<_>, Vec<_>) = begun.into_iter().partition(is_done);
        runner.handles.iter_mut().zip(&old.engines).for_each(|(handle, record)| handle.resume(record));
        runner.done = done;
        runner.manifest.about = run.manifest.about.clone();
        runner.manifest.notes.clear();
        // The other levels were sized by the calibration, so they are planned anew if part of it is measured again.
        let calibration_levels = old.levels.iter().take_while(|level| level.experiment == CALIBRATION).count();
        let is_calibration = |(level, _): &(u32, u32)| (*level as usize) < calibration_levels;
        if abandoned.iter().any(is_calibration) && runner.done.iter().all(is_calibration) {
            runner.manifest.levels.truncate(calibration_levels);
            let workloads = runner.manifest.levels.last().map_or(0, |level| level.workload.saturating_add(1));
            runner.manifest.workloads.truncate(workloads);
        }
        runner.manifest.resumes.push(Resume { at_ns: runner.context.epoch.elapsed(), abandoned });
        Ok(runner)
    }

    pub fn is_done(&self, level: usize, repeat: u32) -> bool {
        self.done.contains(&(level as u32, repeat))
    }
}

/// The monotonic clock may have begun anew since, so the wall clock says how much later it is.
fn carried_on(run: &Run) -> Epoch {
    let (now, then) = (Epoch::now(), run.manifest.epoch);
    let last = run.passes.iter().map(|pass| pass.end_ns).chain(run.metrics.last().map(|row| row.time_ns)).max();
    let elapsed = (now.unix_ns - then.unix_ns).max(last.unwrap_or_default() + Nanos::secs(2));
    Epoch { monotonic_ns: now.monotonic_ns - elapsed, unix_ns: now.unix_ns - elapsed }
}

pub(super) fn differs(how: &str, command: &[String]) -> Error {
    let error = Error::input(format!("this is not the run that was interrupted: {how}"));
    error.help(format!("add --resume to the command that began it: {}", shell_line(command)))
}
