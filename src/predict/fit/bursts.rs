//! What a burst of requests costs the server before its scheduler gets any of them.

use crate::findings::stats::median;
use crate::predict::source::{SourceEngine, SourcePass};
use crate::simulator::Work;
use crate::simulator::costs::{BurstCost, Costs};
use crate::time::Nanos;

/// In a smaller burst, most of the wait is what a request has alone too.
const MIN_REQUESTS: usize = 8;

/// From the bursts that open a pass, less the reading that `costs` charge to the steps. None without such a burst, or
/// without reported starts.
pub fn cost(source: &SourceEngine, costs: &Costs) -> Option<BurstCost> {
    let seconds = median(source.passes.iter().filter_map(|pass| seconds_per_request(pass, costs)));
    Some(BurstCost(Nanos::from_secs(seconds?.max(0.0))))
}

fn seconds_per_request(pass: &SourcePass, costs: &Costs) -> Option<f64> {
    let first = pass.requests.first()?;
    let burst = pass.burst_of(first);
    let began = burst.iter().filter_map(|request| request.began).min()?;
    let mut reading = Work::default();
    burst.iter().for_each(|request| reading.add_reading(&request.job));
    (burst.len() >= MIN_REQUESTS)
        .then(|| (began - first.arrival - costs.intake(&reading)).as_secs() / burst.len() as f64)
}
