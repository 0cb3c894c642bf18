//! When each pass of a run with an agreed start begins. Shards never talk, so all of it follows from the plan.

use std::sync::Arc;

use super::Step;
use crate::engines::{Deployment, Lineup};
use crate::error::{Error, Result};
use crate::interrupt;
use crate::time::{Epoch, Nanos, Period};
use crate::workload::Workload;

/// How long open requests may go on after a window that another pass follows, unless the workload says.
const DEFAULT_DRAIN: Nanos = Nanos::secs(30);

/// Between two passes, for closing the one and connecting for the other.
const GAP: Nanos = Nanos::secs(3);
const LEAD: Nanos = Nanos::secs(1);

pub struct Timetable {
    /// From the run's epoch.
    next: Nanos,
    has_begun: bool,
}

impl Timetable {
    pub fn new(start_unix: Nanos, epoch: Epoch) -> Timetable {
        Timetable { next: start_unix - epoch.unix_ns, has_begun: false }
    }

    /// Makes sure that every pass but the last has a known end.
    pub fn prepare(steps: &mut [Step], turns: usize) -> Result<()> {
        if steps.iter().any(|step| step.level.workload.slo.search) {
            return Err(Error::input("a search chooses its levels as it goes, which an agreed start cannot allow for")
                .help("add --set slo.search=false, and list the loads"));
        }
        let passes: usize = steps.iter().map(|step| step.level.workload.window.repeats as usize * turns).sum();
        for step in steps.iter_mut().filter(|_| passes > 1) {
            if step.duration().is_none() {
                let error = Error::input(format!(
                    "nobody can know when {} ends, and so when the next pass begins",
                    step.level.label()
                ));
                return Err(error.help("set window.duration, or run a single level and repeat"));
            }
            let mut workload = Workload::clone(&step.level.workload);
            workload.window.drain.get_or_insert(Period(DEFAULT_DRAIN));
            step.level.workload = Arc::new(workload);
        }
        Ok(())
    }

    /// Waits until shortly before the next pass, and gives its start.
    pub fn wait_for(&mut self, step: &Step, epoch: Epoch) -> Result<Nanos> {
        let (start, window) = (self.next, &step.level.workload.window);
        if !std::mem::replace(&mut self.has_begun, true) && epoch.elapsed() > start {
            let error = Error::input(format!("the agreed start passed {} ago", epoch.elapsed() - start));
            return Err(
                error.help("choose a --start by which every shard has finished its preflight, and check the clocks")
            );
        }
        let pass = step.duration().map_or(Nanos::ZERO, |all| all.times(f64::from(window.repeats).recip()));
        self.next = start + pass + window.drain.map_or(Nanos::ZERO, |drain| drain.0) + GAP;
        while epoch.elapsed() < start - LEAD {
            interrupt::check()?;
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
