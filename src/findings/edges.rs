//! How much a window's rates depend on where its edges cut the requests.
//!
//! Users who start together prefill and decode in step, so a window can hold one round of answers more or less than its
//! length accounts for. That happens in the same way in every repeat, and so their spread does not show it.

use std::collections::HashMap;

use serde::Serialize;

use super::stats::median;
use crate::model::{PassRow, RequestRow};
use crate::time::Nanos;

/// A window's rates if each request is spread evenly over its cycle: from when it was due until its user's next was.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct SpreadRates {
    pub requests_per_s: f64,
    pub input_tokens_per_s: f64,
    pub output_tokens_per_s: f64,
}

pub fn spread_rates(pass: &PassRow, requests: &[RequestRow]) -> SpreadRates {
    let pauses = pauses(requests);
    let usual_pause = Nanos::from_secs(median(pauses.iter().flatten().map(|pause| pause.as_secs())).unwrap_or(0.0));
    let mut rates = SpreadRates::default();
    for (request, pause) in requests.iter().zip(pauses).filter(|(request, _)| !request.outcome.is_failure()) {
        let end = request.last_seen() + pause.unwrap_or(usual_pause);
        let inside = end.min(pass.window_end_ns) - request.due_ns.max(pass.window_start_ns);
        if inside <= Nanos::ZERO {
            continue;
        }
        let weight = inside.as_secs() / (end - request.due_ns).as_secs() / pass.window_seconds();
        if request.is_ok() {
            rates.requests_per_s += weight;
        }
        if request.is_ok() || request.first_token_ns.is_some() {
            rates.input_tokens_per_s += weight * f64::from(request.prompt_tokens());
        }
        rates.output_tokens_per_s += weight * f64::from(request.output_tokens.unwrap_or(0));
    }
    rates
}

/// For each request of a closed loop, the time from its end until its user's next request was due.
fn pauses(requests: &[RequestRow]) -> Vec<Option<Nanos>> {
    let mut pauses = vec![None; requests.len()];
    let mut latest_of_user = HashMap::new();
    for (position, request) in requests.iter().enumerate() {
        if let Some(earlier) = request.user.and_then(|user| latest_of_user.insert(user, position)) {
            pauses[earlier] = Some((request.due_ns - requests[earlier].last_seen()).max(Nanos::ZERO));
        }
    }
    pauses
}
