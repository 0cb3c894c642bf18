//! Finds the passes that were lost because an engine stopped answering and did not come back.

use crate::model::{Outcome, PassRow, RequestRow, Run};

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
