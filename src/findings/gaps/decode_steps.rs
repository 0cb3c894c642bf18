//! How long a step takes that only decodes, by the number of requests in it.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::findings::stats::median;

/// A batch size with fewer timings is left out.
const MIN_TIMINGS: usize = 5;

#[derive(Clone, Debug, Default)]
pub struct DecodeSteps {
    ms_by_batch: BTreeMap<usize, Vec<f32>>,
    /// Over all requests in the steps.
    total_ms: f64,
    seats: f64,
    /// Each timing is of a whole batch, and not of one request in it.
    counts_batches: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct StepTime {
    /// The requests in a step.
    pub batch: usize,
    /// The median.
    pub ms: f64,
    pub timings: usize,
}

impl DecodeSteps {
    /// One request waited `ms` for `steps` steps.
    pub fn add(&mut self, batch: usize, ms: f64, steps: f64) {
        self.ms_by_batch.entry(batch.max(1)).or_default().push((ms / steps) as f32);
        self.total_ms += ms;
        self.seats += steps;
    }

    /// All requests of a batch waited `ms` for one step.
    pub fn add_batch(&mut self, batch: usize, ms: f64) {
        self.ms_by_batch.entry(batch).or_default().push(ms as f32);
        self.total_ms += ms * batch as f64;
        self.seats += batch as f64;
        self.counts_batches = true;
    }

    pub fn merge(&mut self, other: &DecodeSteps) {
        for (batch, times) in &other.ms_by_batch {
            self.ms_by_batch.entry(*batch).or_default().extend(times);
        }
        self.total_ms += other.total_ms;
        self.seats += other.seats;
    }

    /// As a request meets them: a step counts once for each request in it.
    pub fn mean_ms(&self) -> Option<f64> {
        (self.seats > 0.0).then(|| self.total_ms / self.seats)
    }

    /// The same from each batch size's median, which a preemption or a stall does not move.
    pub fn typical_ms(&self) -> Option<f64> {
        let steps = self.by_batch();
        let seats = |step: &StepTime| (step.timings * if self.counts_batches { step.batch } else { 1 }) as f64;
        let all: f64 = steps.iter().map(seats).sum();
        (all > 0.0).then(|| steps.iter().map(|step| step.ms * seats(step)).sum::<f64>() / all)
    }

    pub fn by_batch(&self) -> Vec<StepTime> {
        let step_time = |(batch, times): (&usize, &Vec<f32>)| {
            let ms = median(times.iter().copied().map(f64::from)).filter(|_| times.len() >= MIN_TIMINGS)?;
            Some(StepTime { batch: *batch, ms, timings: times.len() })
        };
        self.ms_by_batch.iter().filter_map(step_time).collect()
    }
}
