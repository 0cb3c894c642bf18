//! All steps of one pass, with what follows from the sampled ones.

use super::class_times::ClassTimes;
use super::clock::PlainClock;
use super::shares::Shares;
use super::step::Step;
use super::twins::set_plain_times;
use crate::time::Nanos;

#[derive(Clone, Debug, Default)]
pub struct Steps {
    /// By start.
    pub all: Vec<Step>,
    pub clock: PlainClock,
    shares: Shares,
}

impl Steps {
    pub fn new(mut all: Vec<Step>) -> Steps {
        if all.iter().all(|step| step.sample.is_none()) {
            return Steps { all, ..Steps::default() };
        }
        set_plain_times(&mut all);
        Steps { clock: PlainClock::of(&all), shares: Shares::of(&all), all }
    }

    pub fn has_operators(&self) -> bool {
        !self.shares.is_empty()
    }

    /// Divides `time` of the step at `position` as the sampled steps most like it divided theirs.
    pub fn by_class(&self, position: usize, time: Nanos) -> Option<ClassTimes> {
        self.shares.for_step(position).map(|shares| shares.scaled_to(time))
    }
}
