//! When each pass of a run with an agreed start begins. Shards do not communicate, so each computes the same times
//! from the plan.

use std::sync::Arc;

use super::context::RunContext;
use super::level_plan::LevelPlan;
use crate::engines::{Deployment, Lineup};
use crate::error::{Error, Result};
use crate::time::{Epoch, Nanos, Period};
use crate::workload::Workload;

/// How long open requests may go on after a window that another pass follows, unless the workload sets `drain`.
const DEFAULT_DRAIN: Nanos = Nanos::secs(30);

/// For closing one pass's connections and opening those of the next.
const TIME_BETWEEN_PASSES: Nanos = Nanos::secs(3);
const WAKE_BEFORE_START: Nanos = Nanos::secs(1);

pub struct PassSchedule {
    /// From the run's epoch.
    next_start: Nanos,
    has_begun: bool,
}

impl PassSchedule {
    pub fn new(start_unix: Nanos, epoch: Epoch) -> PassSchedule {
        PassSchedule { next_start: start_unix - epoch.unix_ns, has_begun: false }
    }

    /// Makes sure that every pass but the last has a known end.
    pub fn prepare(plans: &mut [LevelPlan], passes_per_repeat: usize) -> Result<()> {
        if plans.iter().any(|plan| plan.level.workload.slo.search) {
            return Err(Error::input("a search chooses its levels as it goes, which an agreed start cannot allow for")
                .help("add --set slo.search=false, and list the loads"));
        }
        let passes: usize =
            plans.iter().map(|plan| plan.level.workload.window.repeats as usize * passes_per_repeat).sum();
        for plan in plans.iter_mut().filter(|_| passes > 1) {
            if plan.duration().is_none() {
                let error = Error::input(format!(
                    "the end of {} is not known in advance, so the next pass has no agreed start",
                    plan.level.label()
                ));
                return Err(error.help("set window.duration, or run a single level and repeat"));
            }
            let mut workload = Workload::clone(&plan.level.workload);
            workload.window.drain.get_or_insert(Period(DEFAULT_DRAIN));
            plan.level.workload = Arc::new(workload);
        }
        Ok(())
    }

    /// Waits until shortly before the next pass, and gives its start.
    pub fn wait_for(&mut self, plan: &LevelPlan, context: &RunContext) -> Result<Nanos> {
        let epoch = context.epoch;
        let start = self.next_start;
        let window = &plan.level.workload.window;
        if !self.has_begun && epoch.elapsed() > start {
            let error = Error::input(format!("the agreed start passed {} ago", epoch.elapsed() - start));
            return Err(
                error.help("choose a --start by which every shard has finished its preflight, and check the clocks")
            );
        }
        self.has_begun = true;
        let pass = plan.pass_duration().unwrap_or_default();
        self.next_start = start + pass + window.drain.map_or(Nanos::ZERO, |drain| drain.0) + TIME_BETWEEN_PASSES;
        while epoch.elapsed() < start - WAKE_BEFORE_START {
            context.interrupt.check()?;
            std::thread::sleep(Nanos::millis(50).to_duration());
        }
        Ok(start)
    }
}

/// Each shard would otherwise launch an engine of its own, and give it a part of the load.
pub fn check_attached(lineup: &Lineup) -> Result<()> {
    if lineup.entries.iter().any(|entry| matches!(entry.deployment, Deployment::Launched(_))) {
        return Err(Error::input("shards share their engines, so they cannot launch any")
            .help("start each engine first, and name its URL"));
    }
    Ok(())
}
