//! Finds the passes that were lost because an engine stopped answering and did not come back.

use super::Runner;
use crate::error::{Error, Exit, Result};
use crate::model::{Outcome, PassRow, RequestRow, Run};
use crate::text::clipped;

/// The passes of `engine` since the last one that ended with an answer, in the order in which they were played.
pub fn last_passes<'a>(run: &'a Run, engine: &str) -> Vec<&'a PassRow> {
    let requests = |pass: &PassRow| run.requests_of(pass).1;
    let mut passes: Vec<&PassRow> =
        run.passes.iter().filter(|pass| *pass.engine == *engine && !requests(pass).is_empty()).collect();
    passes.sort_by_key(|pass| pass.start_ns);
    let Some(answered) = passes.iter().rposition(|pass| ends_with_an_answer(requests(pass))) else { return passes };
    // An engine that freezes under `window.drain` fails nothing. It leaves requests open, and answers none in later passes.
    let left_open = requests(passes[answered]).iter().any(|request| request.is_measured() && is_left_open(request));
    let is_silent = |pass: &&PassRow| pass.complete && !requests(pass).iter().any(is_answered);
    let froze = left_open && passes.get(answered + 1).is_some_and(is_silent);
    passes.split_off(if froze { answered } else { answered + 1 })
}

fn ends_with_an_answer(requests: &[RequestRow]) -> bool {
    let ended = requests.iter().filter(|request| is_answered(request) || request.outcome.is_failure());
    ended.max_by_key(|request| request.last_seen()).is_some_and(is_answered)
}

/// A refusal with a 4xx status also shows that the engine is up.
fn is_answered(request: &RequestRow) -> bool {
    let cancelled_as_planned = request.outcome == Outcome::Cancelled
        && request.planned_cancel_tokens.is_some_and(|planned| request.output_tokens >= Some(planned));
    request.is_ok() || cancelled_as_planned || matches!(request.http_status, Some(400..500))
}

fn is_left_open(request: &RequestRow) -> bool {
    request.outcome == Outcome::Cancelled && !is_answered(request)
}

impl Runner {
    /// Each attached engine whose last pass did not end with an answer, by its number and with such passes.
    /// A launched engine is checked after every pass, and is started again or drops out.
    pub(super) fn unanswered_passes<'a>(&self, run: &'a Run) -> Vec<(usize, Vec<&'a PassRow>)> {
        let attached = self.handles.iter().filter(|handle| handle.record.launches.is_empty());
        let with_passes = attached.map(|handle| (handle.number, last_passes(run, &handle.record.name)));
        with_passes.filter(|(_, passes)| !passes.is_empty()).collect()
    }

    /// Fails if the engine still does not answer. One that does was overloaded or failed some requests, which is a result.
    pub(super) fn check_is_back(&self, run: &Run, number: usize, passes: &[&PassRow]) -> Result<()> {
        let handle = &self.handles[number];
        let (Some(first), Some(last)) = (passes.first(), passes.last()) else { return Ok(()) };
        let Some(step) = self.steps.get(last.level as usize) else { return Ok(()) };
        let has_failures = run.requests_of(last).1.iter().any(|request| request.outcome.is_failure());
        let cause = match handle.check_answers(step, has_failures) {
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
}
