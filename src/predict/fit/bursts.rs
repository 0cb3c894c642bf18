//! What a burst of requests costs the server before its scheduler gets any of them.

use super::timings::Timings;
use crate::findings::stats::median;
use crate::predict::source::{SourceEngine, SourcePass};
use crate::simulator::Work;
use crate::simulator::costs::{BurstCost, Costs, TERMS, add_terms};
use crate::time::Nanos;

/// In a smaller burst, most of the wait is what a request has alone too.
pub const MIN_REQUESTS: usize = 8;

/// The burst that opens a pass.
struct Burst {
    requests: usize,
    reading: Work,
    /// From its arrival until its first prefill began.
    wait: Nanos,
    began: Nanos,
}

impl Burst {
    /// None without such a burst, or without reported starts.
    fn of(pass: &SourcePass) -> Option<Burst> {
        let first = pass.requests.first()?;
        let burst = pass.burst_of(first);
        let began = burst.iter().filter_map(|request| request.began).min()?;
        let mut reading = Work::default();
        burst.iter().for_each(|request| reading.add_reading(&request.job));
        (burst.len() >= MIN_REQUESTS).then(|| Burst {
            requests: burst.len(),
            reading,
            wait: began - first.arrival,
            began,
        })
    }
}

/// For each request, the wait less the reading that `costs` charge to the steps.
pub fn cost(source: &SourceEngine, costs: &Costs) -> Option<BurstCost> {
    let of_a_request = |burst: Burst| (burst.wait - costs.intake(&burst.reading)).as_secs() / burst.requests as f64;
    let seconds = median(source.passes.iter().filter_map(Burst::of).map(of_a_request))?;
    Some(BurstCost(Nanos::from_secs(seconds.max(0.0))))
}

/// For a fit that charges more for reading the bursts than they waited. Their waits then time that reading.
pub fn add_waits(source: &SourceEngine, timings: &mut Timings) {
    for burst in source.passes.iter().filter_map(Burst::of) {
        let mut terms = [0.0; TERMS];
        add_terms(&burst.reading, &mut terms);
        timings.add_of_burst(terms, burst.wait, burst.began);
    }
}
