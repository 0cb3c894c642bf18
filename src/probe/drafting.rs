//! Keeps the work of speculative decoding's drafter apart from the model's own.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::attribute::ProbeCall;
use crate::model::Work;

/// Removes the calls inside a call that drafts, so that all of its time is drafting. A draft model runs and samples
/// through the same functions as the model, and its batches would be taken for those of a request.
///
/// A drafting call whose value is 0 had no drafter, and is removed too.
pub fn fold_into_drafts(calls: &mut Vec<ProbeCall>) {
    calls.retain(|call| call.point.stage != Work::Draft || call.event.value != Some(0));
    if calls.iter().all(|call| call.point.stage != Work::Draft) {
        return;
    }
    calls.sort_by_key(|call| (call.event.start, Reverse(call.event.end), call.point.stage != Work::Draft));
    let mut drafting_until = HashMap::new();
    calls.retain(|call| {
        let is_inside = drafting_until.get(&call.thread()).is_some_and(|end| call.event.end <= *end);
        if !is_inside && call.point.stage == Work::Draft {
            drafting_until.insert(call.thread(), call.event.end);
        }
        !is_inside
    });
}
