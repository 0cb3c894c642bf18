//! A pass's time as it would have run without sampling.

use super::step::Step;
use crate::findings::path::Interval;
use crate::time::Nanos;

/// It stands still while a profiler starts or stops, and runs through a sampled step in the time of a plain one.
#[derive(Clone, Debug, Default)]
pub struct PlainClock {
    /// Measured times in order, each with how much had been taken out by then. Between two, that grows evenly.
    taken_out: Vec<(Nanos, Nanos)>,
}

impl PlainClock {
    pub fn of(steps: &[Step]) -> PlainClock {
        let mut sampled: Vec<_> = steps.iter().filter_map(|step| Some((step.sample.as_deref()?, step))).collect();
        sampled.sort_by_key(|(sample, _)| sample.disturbed);
        let mut taken_out: Vec<(Nanos, Nanos)> = Vec::new();
        for (sample, step) in sampled {
            let (reached, before) = taken_out.last().copied().unwrap_or((Nanos(i64::MIN), Nanos::ZERO));
            // Data-parallel workers may sample at the same time, and that time can be taken out only once.
            if sample.disturbed.start < reached {
                continue;
            }
            let started = before + (sample.profiled.start - sample.disturbed.start);
            taken_out.extend([
                (sample.disturbed.start, before),
                (sample.profiled.start, started),
                (sample.profiled.end, started + (step.forward_ns - step.plain_ns)),
                (sample.disturbed.end, before + step.added_ns()),
            ]);
        }
        PlainClock { taken_out }
    }

    pub fn is_as_measured(&self) -> bool {
        self.taken_out.is_empty()
    }

    /// Never earlier for a later `measured`.
    pub fn time(&self, measured: Nanos) -> Nanos {
        let next = self.taken_out.partition_point(|(time, _)| *time <= measured);
        let Some(&(start, before)) = self.taken_out[..next].last() else { return measured };
        let Some(&(end, after)) = self.taken_out.get(next) else { return measured - before };
        let share = (measured - start).as_secs() / (end - start).as_secs();
        measured - before - (after - before).times(share)
    }

    /// The inverse of [`PlainClock::time`]. Where the clock stood still, it gives the end of that.
    pub fn measured(&self, plain: Nanos) -> Nanos {
        let next = self.taken_out.partition_point(|(time, taken_out)| *time - *taken_out <= plain);
        let Some(&(start, before)) = self.taken_out[..next].last() else { return plain };
        let Some(&(end, after)) = self.taken_out.get(next) else { return plain + before };
        let share = (plain + before - start).as_secs() / (end - after - (start - before)).as_secs();
        start + (end - start).times(share)
    }

    pub fn length(&self, measured: Interval) -> Nanos {
        Interval { start: self.time(measured.start), end: self.time(measured.end) }.length()
    }
}
