//! Checks on a known request that the probes read ids aright. An engine's next version may keep them elsewhere.

use std::ops::RangeInclusive;

use crate::model::{Mark, Span, Work};
use crate::time::Nanos;

/// An engine that schedules ahead may begin one more batch after a request's last token.
const LATE_BATCH: Nanos = Nanos::secs(1);

/// What is wrong with how the spans follow `request_id`, which must have completed. Empty if nothing is.
///
/// `life` is when the client had it open.
/// `input_tokens` is the length of its prompt as the server reported it: the batches must add up to that.
pub fn check_ids(
    spans: &[Span],
    request_id: &str,
    life: RangeInclusive<Nanos>,
    input_tokens: Option<u64>,
) -> Vec<String> {
    let own: Vec<(&Span, usize)> = spans
        .iter()
        .filter_map(|span| Some((span, span.request_ids.iter().position(|id| id == request_id)?)))
        .collect();
    if own.is_empty() {
        return vec![format!(
            "no probe saw the request {request_id}; its X-Request-Id must reach the engine over plain HTTP"
        )];
    }
    let mut problems = Vec::new();
    let reached = |work| own.iter().any(|(span, _)| span.stage == work);
    let batched = own.iter().any(|(span, _)| span.mark == Some(Mark::Batch));
    for (was_seen, place) in [
        (reached(Work::Queue), "the queue"),
        (batched, "a batch"),
        (reached(Work::Forward), "the model"),
        (reached(Work::Write), "its answer"),
    ] {
        if !was_seen {
            problems.push(format!("the request {request_id} could not be followed to {place}"));
        }
    }
    if own.iter().any(|(span, _)| {
        span.mark == Some(Mark::Batch) && !(*life.start()..=*life.end() + LATE_BATCH).contains(&span.start_ns)
    }) {
        problems.push(format!(
            "the batches of {request_id} lie outside its time: the engine's clock is not this machine's"
        ));
    }
    let prefilled = own.iter().filter(|(span, _)| span.mark == Some(Mark::Batch)).filter_map(|&(span, at)| {
        let tokens = span.prefill_tokens.get(at).filter(|tokens| **tokens > 0)?;
        Some(u64::from(*span.positions.get(at)?) + u64::from(*tokens))
    });
    let preempted = own.iter().any(|(span, _)| span.mark == Some(Mark::Preempted));
    if let (Some(seen), Some(reported), false) = (prefilled.max(), input_tokens, preempted)
        && seen != reported
    {
        problems.push(format!(
            "the batches of {request_id} show a prompt of {seen} tokens, and the server reports {reported}"
        ));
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
        assert_eq!(check_ids(&followed(), "r", LIFE, Some(42)), [""; 0]);
        assert!(check_ids(&followed(), "r", LIFE, Some(43))[0].contains("42 tokens, and the server reports 43"));
    }

    #[test]
    fn another_machines_clock_is_noticed() {
        assert!(check_ids(&followed(), "r", Nanos(5)..=Nanos(9), None)[0].contains("clock"));
    }

    #[test]
    fn it_says_where_the_trail_ends() {
        assert_eq!(check_ids(&followed()[..2], "r", LIFE, None), ["the request r could not be followed to its answer"]);
        assert!(check_ids(&followed(), "unseen", LIFE, None)[0].starts_with("no probe saw"));
    }
}
