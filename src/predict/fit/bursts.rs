//! What a burst of requests costs the server before its scheduler gets any of them.

use crate::findings::stats::median;
use crate::predict::source::{SourceEngine, SourcePass};

/// In a smaller burst, most of the wait is what a request has alone too.
const MIN_REQUESTS: usize = 8;

/// For each request, from the bursts that open a pass. Without one, or without reported starts, it is taken as nothing.
pub fn seconds_per_request(source: &SourceEngine) -> f64 {
    median(source.passes.iter().filter_map(of_opening_burst)).unwrap_or(0.0).max(0.0)
}

fn of_opening_burst(pass: &SourcePass) -> Option<f64> {
    let first = pass.requests.first()?;
    let burst = pass.burst_of(first);
    let began = burst.iter().filter_map(|request| request.began).min()?;
    (burst.len() >= MIN_REQUESTS).then(|| (began - first.arrival).as_secs() / burst.len() as f64)
}
