//! Checks on a known request that the probes read request ids correctly. An engine's next version may keep them elsewhere.

use std::ops::RangeInclusive;

use crate::model::{Mark, Span, Work};
use crate::time::Nanos;

/// An engine that schedules ahead may begin one more batch after a request's last token.
const LATE_BATCH: Nanos = Nanos::secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IdProblem {
    /// No span has the request's id.
    NeverSeen,
    NotFollowedTo(PathPoint),
    /// Its batches lie outside the time in which the client had it open.
    OtherClock,
    /// The prompt's tokens by the batches, and by the server's usage.
    PromptLength {
        seen: u64,
        reported: u64,
    },
}

/// What every completed request passes through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PathPoint {
    Queue,
    Batch,
    Model,
    Response,
}

/// What is wrong with how the spans follow `request_id`, which must have completed. Empty if nothing is.
///
/// `life` is when the client had it open.
/// `input_tokens` is the length of its prompt as the server reported it: the batches must add up to that.
pub fn check_ids(
    spans: &[Span],
    request_id: &str,
    life: RangeInclusive<Nanos>,
    input_tokens: Option<u64>,
) -> Vec<IdProblem> {
    let own: Vec<(&Span, usize)> = spans
        .iter()
        .filter_map(|span| Some((span, span.request_ids.iter().position(|id| id == request_id)?)))
        .collect();
    if own.is_empty() {
        return vec![IdProblem::NeverSeen];
    }
    let mut problems = Vec::new();
    let reached = |work| own.iter().any(|(span, _)| span.stage == work);
    let batched = own.iter().any(|(span, _)| span.mark == Some(Mark::Batch));
    for (was_seen, point) in [
        (reached(Work::Queue), PathPoint::Queue),
        (batched, PathPoint::Batch),
        (reached(Work::Forward), PathPoint::Model),
        (reached(Work::Write), PathPoint::Response),
    ] {
        if !was_seen {
            problems.push(IdProblem::NotFollowedTo(point));
        }
    }
    if own.iter().any(|(span, _)| {
        span.mark == Some(Mark::Batch) && !(*life.start()..=*life.end() + LATE_BATCH).contains(&span.start_ns)
    }) {
        problems.push(IdProblem::OtherClock);
    }
    let prefilled = own.iter().filter(|(span, _)| span.mark == Some(Mark::Batch)).filter_map(|&(span, at)| {
        let tokens = span.prefill_tokens.get(at).filter(|tokens| **tokens > 0)?;
        Some(u64::from(*span.positions.get(at)?) + u64::from(*tokens))
    });
    let preempted = own.iter().any(|(span, _)| span.mark == Some(Mark::Preempted));
    if let (Some(seen), Some(reported), false) = (prefilled.max(), input_tokens, preempted)
        && seen != reported
    {
        problems.push(IdProblem::PromptLength { seen, reported });
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFE: RangeInclusive<Nanos> = Nanos(0)..=Nanos(9);

    fn followed() -> Vec<Span> {
        let of = |stage| Span { request_ids: vec!["other".into(), "r".into()], stage, ..Span::default() };
        let batch =
            Span { mark: Some(Mark::Batch), prefill_tokens: vec![0, 12], positions: vec![9, 30], ..of(Work::Forward) };
        vec![of(Work::Queue), batch, of(Work::Write)]
    }

    #[test]
    fn cached_and_computed_tokens_must_make_the_prompt() {
        assert_eq!(check_ids(&followed(), "r", LIFE, Some(42)), []);
        assert_eq!(check_ids(&followed(), "r", LIFE, Some(43)), [IdProblem::PromptLength { seen: 42, reported: 43 }]);
    }

    #[test]
    fn another_machines_clock_is_noticed() {
        assert_eq!(check_ids(&followed(), "r", Nanos(5)..=Nanos(9), None), [IdProblem::OtherClock]);
    }

    #[test]
    fn it_names_the_first_point_that_the_request_was_not_followed_to() {
        assert_eq!(check_ids(&followed()[..2], "r", LIFE, None), [IdProblem::NotFollowedTo(PathPoint::Response)]);
        assert_eq!(check_ids(&followed(), "unseen", LIFE, None), [IdProblem::NeverSeen]);
    }
}
