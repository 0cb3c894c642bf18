//! Whether the limit on open files leaves a socket for every request that will be open at once.

use super::engine_handle::EngineHandle;
use super::level_plan::LevelPlan;
use crate::error::{Error, Result};
use crate::machine;
use crate::model::{Manifest, Mode};
use crate::plan::Load;
use crate::replay::MAX_SPARE_CONNECTIONS;
use crate::text::count;

/// For each engine, and once more for the run: logs, timers, scrapes and tables.
const OTHER_FILES: u64 = 16;

pub fn check(plans: &[LevelPlan], handles: &[EngineHandle], manifest: &Manifest) -> Result<()> {
    let sockets = |handle: &EngineHandle| {
        let at_once = plans.iter().map(|plan| open_at_once(plan, handle)).max().unwrap_or(0);
        let at_once = at_once.div_ceil(manifest.shard.map_or(1, |shard| shard.count).into());
        at_once + at_once.min(MAX_SPARE_CONNECTIONS as u64)
    };
    let sockets = handles.iter().map(sockets);
    let sockets = if manifest.mode == Mode::Together { sockets.sum() } else { sockets.max().unwrap_or(0) };
    let needed = sockets + OTHER_FILES * (handles.len() as u64 + 1);
    let limit = machine::raise_file_limit();
    if needed <= limit {
        return Ok(());
    }
    let message = format!("this load needs about {} open files, and the limit is {}", count(needed), count(limit));
    Err(Error::input(message)
        .help(format!("raise it with `ulimit -n {}`, or lower the load", needed.next_power_of_two())))
}

/// For an open loop, Little's law with the engine's lowest TPOT when idle, which gives a lower bound.
fn open_at_once(plan: &LevelPlan, handle: &EngineHandle) -> u64 {
    let demand = &plan.demand;
    let record = &handle.record;
    let rate = match plan.level.load {
        Load::Users(users) => return users.into(),
        Load::Rate(rate) => rate,
        Load::Stages | Load::Recorded { .. } => demand.requests as f64 / demand.last_release.as_secs().max(1.0),
    };
    let trials = record.launches.iter().flat_map(|launch| &launch.first_requests).chain(&record.first_requests);
    let tpots = trials.filter_map(|trial| Some(trial.decode_ns?.as_secs() / f64::from(trial.output_tokens?.max(1))));
    let output = demand.output_tokens as f64 / demand.requests.max(1) as f64;
    let latency = output * tpots.reduce(f64::min).unwrap_or(0.0);
    ((rate * latency) as u64).min(demand.requests)
}
