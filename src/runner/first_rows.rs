//! Sets the part of a recording that each level sent beside the whole slice. In a closed loop only the run shows how
//! large that part was.

use std::sync::Arc;

use super::level_plan::LevelPlan;
use crate::model::{FirstRows, MeanLengths, Run};
use crate::plan::{Level, Request};
use crate::workload::Workload;

/// Reading this many rows of a recording takes about two seconds.
const MAX_SLICE_REQUESTS: u64 = 2_000_000;

/// All levels of a sweep get the slice of its first, so that it also shows if `fit` scaled them differently.
pub fn measure(plans: &mut [LevelPlan], run: &Run) {
    let mut last_slice: Option<(Arc<Workload>, MeanLengths)> = None;
    for (plan, number) in plans.iter_mut().zip(0..) {
        let Level { workload, recorded: Some(recorded), .. } = &plan.level else { continue };
        let can_end_early = plan.level.duration().is_some() || workload.window.requests.is_some();
        let Some(sent) = fewest_sent(run, number).filter(|_| can_end_early) else { continue };
        let slice = match &last_slice {
            Some((same, slice)) if Arc::ptr_eq(same, workload) => *slice,
            _ => mean_lengths(recorded.sendable_requests(), MAX_SLICE_REQUESTS),
        };
        last_slice = Some((workload.clone(), slice));
        let is_slice_whole = slice.requests < MAX_SLICE_REQUESTS;
        plan.first_rows = (sent < slice.requests).then(|| {
            let sent = mean_lengths(plan.level.measured_requests().filter(Request::is_sendable), sent);
            FirstRows { sent, slice, is_slice_whole }
        });
    }
}

/// In any complete pass of a level. A shard's requests stand for those of all shards.
fn fewest_sent(run: &Run, level: u32) -> Option<u64> {
    let passes = run.passes.iter().filter(|pass| pass.level == level && pass.complete);
    let counts = passes.map(|pass| run.requests_of(pass).1.iter().filter(|request| request.is_measured()).count());
    let shards = run.manifest.shard.map_or(1, |shard| shard.count);
    counts.filter(|count| *count > 0).min().map(|count| count as u64 * u64::from(shards))
}

fn mean_lengths(requests: impl Iterator<Item = Request>, max_requests: u64) -> MeanLengths {
    let (mut count, mut input, mut output) = (0, 0.0, 0.0);
    for request in requests.take(max_requests as usize) {
        count += 1;
        input += f64::from(request.input_tokens());
        output += f64::from(request.output_tokens);
    }
    let mean = |sum: f64| sum / count.max(1) as f64;
    MeanLengths { requests: count, input_tokens: mean(input), output_tokens: mean(output) }
}
