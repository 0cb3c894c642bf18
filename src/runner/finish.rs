//! The end of a run: the engines are stopped, and the tables and the report are built from the journal.

use super::engine_handle::EngineHandle;
use super::run::Runner;
use super::{first_rows, unanswered};
use crate::error::{Error, Exit, Result};
use crate::findings::Findings;
use crate::model::{Caveat, Manifest, Outcome, PassRow, RequestRow, Run, Status};
use crate::text::clipped;
use crate::{report, tables};

pub struct FinishedRun {
    pub findings: Findings,
    /// Why it stopped early, or why it counts as failed.
    pub error: Option<Error>,
}

/// `error` is why the run stopped early.
pub fn set_status(manifest: &mut Manifest, error: Option<&Error>) {
    manifest.status = if error.is_none() { Status::Complete } else { Status::Partial };
    let note =
        |error: &Error| if error.exit == Exit::Interrupted { "it was interrupted".into() } else { error.to_string() };
    manifest.notes.extend(error.map(note));
}

impl Runner {
    /// `played` is the result of playing the levels. The run folder is completed even if that is an error.
    pub fn finish(mut self, played: Result<()>) -> Result<FinishedRun> {
        let folder = self.context.folder.clone();
        self.handles.iter_mut().for_each(EngineHandle::shut_down);
        let Some(journal) = &mut self.journal else {
            drop(self);
            folder.remove_if_empty();
            return Err(played.err().unwrap_or_else(|| Error::engine("no engine was left to send to")));
        };
        journal.release_reserved_space();
        self.warn_of_failed_settings();
        self.manifest.caveats.extend(self.handles.iter_mut().flat_map(|handle| handle.caveats.drain(..)));
        let mut error = played.err().or_else(|| self.recording_error()).or_else(|| self.take_engine_failure());
        self.context.event_sender.wait_until_written();
        let with_recovery_help = |error: Error| {
            error.help(format!(
                "what was measured is safe in the journal; free some space or mend the file, and run `abreast report {}`",
                folder.path.display()
            ))
        };
        let run = self.build_tables(&mut error).map_err(with_recovery_help)?;
        // This reads the remaining tables back, so the journal is removed only once all are known to be readable.
        let findings = report::derive(&folder, run).map_err(with_recovery_help)?;
        if error.is_none() || !self.can_resume {
            folder.remove_journals(&self.manifest);
        }
        let error = error.or_else(|| self.engine_without_completions(&findings.run));
        Ok(FinishedRun { findings, error })
    }

    fn recording_error(&self) -> Option<Error> {
        self.levels.iter().find_map(|plan| plan.level.recorded.as_ref()?.read_problems().broken).map(Error::input)
    }

    /// A setting of a matrix that does not start is a result, as long as another engine is left.
    fn warn_of_failed_settings(&mut self) {
        if self.handles.iter().all(|handle| handle.failure.is_some()) {
            return;
        }
        for handle in &mut self.handles {
            if let Some(failure) = handle.failure.take_if(|_| self.manifest.is_in_a_matrix(&handle.record.name)) {
                let remedy = "it was left out from then on; correct its flags, or take its values out of `vary`".into();
                self.manifest.caveats.push(Caveat { message: failure.to_string(), remedy });
            }
        }
    }

    fn take_engine_failure(&mut self) -> Option<Error> {
        self.handles.iter_mut().find_map(|handle| handle.failure.take())
    }

    /// Sets `error` if the tables show that an attached engine stopped answering, and it still does not answer.
    fn build_tables(&mut self, error: &mut Option<Error>) -> Result<Run> {
        let folder = self.context.folder.clone();
        self.write_final_manifest(error.as_ref())?;
        tables::build(&folder, &folder, &self.manifest)?;
        let mut run = tables::open(&folder)?;
        first_rows::measure(&mut self.levels, &run);
        if self.levels.iter().any(|plan| plan.first_rows.is_some()) {
            self.write_manifest()?;
            run.manifest = folder.read_manifest()?;
        }
        let unanswered = self.unanswered_passes(&run);
        if error.is_none() && !unanswered.is_empty() {
            // The check can take minutes, and a kill during it must not leave a run that counts as complete.
            self.manifest.status = Status::Partial;
            self.write_manifest()?;
            *error = unanswered.iter().find_map(|(engine, passes)| self.check_recovered(&run, *engine, passes).err());
            self.write_final_manifest(error.as_ref())?;
            run.manifest = folder.read_manifest()?;
        }
        Ok(run)
    }

    /// Writes the manifest as complete, or as partial with the reason.
    fn write_final_manifest(&mut self, error: Option<&Error>) -> Result<()> {
        set_status(&mut self.manifest, error);
        self.write_manifest()
    }

    /// The number of each attached engine whose last passes did not end with an answer, with those passes.
    /// A launched engine needs no such check: it is checked after every pass, and is restarted or drops out.
    fn unanswered_passes<'a>(&self, run: &'a Run) -> Vec<(usize, Vec<&'a PassRow>)> {
        let attached = self.handles.iter().filter(|handle| handle.record.launches.is_empty());
        let with_passes = attached.map(|handle| (handle.number, unanswered::last_passes(run, &handle.record.name)));
        with_passes.filter(|(_, passes)| !passes.is_empty()).collect()
    }

    /// Fails if the engine still does not answer. If it does, it was overloaded or failed some requests, which is a result.
    fn check_recovered(&self, run: &Run, engine: usize, passes: &[&PassRow]) -> Result<()> {
        let handle = &self.handles[engine];
        let (Some(first), Some(last)) = (passes.first(), passes.last()) else { return Ok(()) };
        let Some(plan) = self.levels.get(last.level as usize) else { return Ok(()) };
        let has_failures = run.requests_of(last).1.iter().any(|request| request.outcome.is_failure());
        let cause = match handle.check_health(plan, has_failures, self.context.interrupt) {
            Err(error) if error.exit != Exit::Interrupted => clipped(&error.to_string(), 300),
            result => return result,
        };
        let label = run.manifest.level(first.level).map_or("", |level| &level.label);
        let error = Error::engine(format!(
            "{} stopped answering during “{label}”, repeat {}, and has not come back: {cause}",
            handle.record.name,
            first.repeat + 1
        ));
        Err(error.help(match self.can_resume {
            true => "start it again as it was, and add --resume to measure the lost repeats",
            false => "look in its log, start it again, and repeat the run",
        }))
    }

    /// An error for the first engine that got requests and completed none, unless every level was meant to overload it.
    /// A tuning's turn may be too brief for a slow setting.
    fn engine_without_completions(&self, run: &Run) -> Option<Error> {
        if run.manifest.levels.iter().all(|level| level.overload) || (self.has_turns && is_only_slow(run)) {
            return None;
        }
        let was_served = |request: &RequestRow| {
            request.is_ok() || (request.outcome == Outcome::Cancelled && request.planned_cancel_tokens.is_some())
        };
        let any_served = run.requests.iter().any(was_served);
        for handle in &self.handles {
            let engine = &handle.record;
            if any_served && run.manifest.is_in_a_matrix(&engine.name) {
                continue;
            }
            let requests = || run.requests.iter().filter(|request| *request.engine == engine.name);
            if requests().next().is_some() && !requests().any(was_served) {
                let cause = requests().find_map(|request| request.error.as_deref());
                let cause = cause.unwrap_or("each was still open at the end");
                return Some(Error::engine(format!(
                    "{} completed no request: {cause}\n{}",
                    engine.name,
                    handle.log_tail()
                )));
            }
        }
        None
    }
}

/// The engine was writing answers, and the run ended before any of them did.
fn is_only_slow(run: &Run) -> bool {
    let requests = || run.requests.iter();
    requests().all(|request| request.outcome == Outcome::Cancelled) && requests().any(|it| it.first_token_ns.is_some())
}
