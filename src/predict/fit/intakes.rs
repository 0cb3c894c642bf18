//! When the simulated scheduler gets each request of a source, so that it joins the step that it really joined. A
//! prefill in another step would look free, and the decode steps beside it slow.

use crate::predict::source::Observed;
use crate::simulator::costs::Costs;
use crate::time::Nanos;

/// From one token of a request to its next, which is a step of a busy engine.
struct Gap {
    start: Nanos,
    end: Nanos,
    /// The middle of the step before.
    before: Nanos,
}

/// A prefill that began while no request was decoding.
struct Prefill {
    position: usize,
    began: Nanos,
    /// A moment in its first step.
    inside: Nanos,
}

/// `rough` gives the length of a short step.
pub fn times(requests: &[Observed], costs: &Costs, rough: &Costs) -> Vec<Nanos> {
    let mut gaps: Vec<Gap> = requests.iter().flat_map(gaps_of).collect();
    gaps.sort_unstable_by_key(|gap| gap.start);
    let short_step = Nanos::from_secs(rough.whole_step_seconds(1));
    let mut times = Vec::new();
    let mut without_decoding = Vec::new();
    for (position, request) in requests.iter().enumerate() {
        let arrived = request.arrival + costs.request_overhead(request.job.input);
        let Some(began) = request.began else {
            times.push(arrived);
            continue;
        };
        // The reported start may lie just outside its step. This moment lies well inside.
        let inside = began + request.time_of(0).map_or(short_step, |first| short_step.min((first - began).times(0.5)));
        match gaps[..gaps.partition_point(|gap| gap.start <= inside)].last().filter(|gap| gap.end > inside) {
            // This may be before it arrived. The tokens of a step are written one by one, and it can arrive among them.
            Some(gap) => times.push(gap.before),
            None => {
                times.push(arrived.max(began - short_step.times(0.5)).min(began.max(request.arrival)));
                without_decoding.extend(request.time_of(0).map(|_| Prefill { position, began, inside }));
            }
        }
    }
    join_those_that_began_together(without_decoding, &mut times);
    times
}

/// An idle scheduler would otherwise begin with the first of them alone. Users with equal lengths send like this.
fn join_those_that_began_together(mut prefills: Vec<Prefill>, times: &mut [Nanos]) {
    prefills.sort_by_key(|prefill| prefill.began);
    let mut rest = &prefills[..];
    while let Some(first) = rest.first() {
        let (together, later) = rest.split_at(rest.partition_point(|other| other.began <= first.inside).max(1));
        let latest = together.iter().map(|prefill| times[prefill.position]).fold(times[first.position], Nanos::max);
        together.iter().for_each(|prefill| times[prefill.position] = latest);
        rest = later;
    }
}

fn gaps_of(request: &Observed) -> impl Iterator<Item = Gap> {
    let mut earlier = request.began.unwrap_or(request.arrival);
    request.token_times.windows(2).filter_map(move |pair| {
        let ((token, start), (next, end)) = (pair[0], pair[1]);
        let before = start - (start - std::mem::replace(&mut earlier, start)).times(0.5);
        (next == token + 1).then_some(Gap { start, end, before })
    })
}
