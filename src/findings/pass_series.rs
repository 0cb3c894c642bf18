//! The tokens that an engine wrote and held over the time of a pass, or of a part of it.

use std::ops::RangeInclusive;

use crate::error::Result;
use crate::model::{PassRow, RequestRow, Run, TokenEvent};
use crate::time::Nanos;

const POINTS: usize = 200;

#[derive(Clone)]
pub struct PassSeries {
    pub times: RangeInclusive<Nanos>,
    pub step: Nanos,
    /// The tokens written in each step.
    pub tokens: Vec<f64>,
    /// At each step's start, the prompt and answer tokens of the requests that had begun and not ended. Until
    /// [`PassSeries::finish`], the change in them.
    pub held_tokens: Vec<f64>,
}

/// For each of the run's passes, over the part of it that lies in `times`. Reads only the tokens of that time.
pub fn within(run: &Run, times: RangeInclusive<Nanos>) -> Result<Vec<PassSeries>> {
    let clipped = |pass: &PassRow| pass.start_ns.max(*times.start())..=pass.end_ns.min(*times.end());
    let mut series: Vec<PassSeries> = run.passes.iter().map(|pass| PassSeries::new(clipped(pass))).collect();
    let positions = (0..run.requests.len()).filter(|position| run.requests[*position].overlaps(&times));
    run.some_answers(positions, |position, events| {
        let request = &run.requests[position];
        if let Some(pass) = run.passes.iter().position(|pass| pass.holds(request)) {
            series[pass].add(request, events);
        }
    })?;
    series.iter_mut().for_each(PassSeries::finish);
    Ok(series)
}

impl PassSeries {
    pub(super) fn new(times: RangeInclusive<Nanos>) -> PassSeries {
        let step = (*times.end() - *times.start()).times(1.0 / POINTS as f64) + Nanos(1);
        PassSeries { times, step: step.max(Nanos(1)), tokens: vec![0.0; POINTS], held_tokens: vec![0.0; POINTS + 1] }
    }

    pub fn time_of(&self, point: usize) -> Nanos {
        *self.times.start() + self.step.times(point as f64)
    }

    fn point_of(&self, time: Nanos) -> usize {
        ((time - *self.times.start()).0 / self.step.0).clamp(0, POINTS as i64 - 1) as usize
    }

    fn hold(&mut self, time: Nanos, change: f64) {
        let next_point = if time < *self.times.start() { 0 } else { self.point_of(time) + 1 };
        self.held_tokens[next_point] += change;
    }

    pub(super) fn add(&mut self, request: &RequestRow, events: &[TokenEvent]) {
        let weight = assumed_weight(request, events);
        let mut held = f64::from(request.prompt_tokens());
        self.hold(request.began_computing(), held);
        for event in events {
            let tokens = if event.assumed { weight } else { event.tokens.into() };
            if self.times.contains(&event.time_ns) {
                let point = self.point_of(event.time_ns);
                self.tokens[point] += tokens;
            }
            self.hold(event.time_ns, tokens);
            held += tokens;
        }
        self.hold(request.last_seen(), -held);
    }

    pub(super) fn finish(&mut self) {
        for point in 1..POINTS {
            self.held_tokens[point] += self.held_tokens[point - 1];
        }
        self.held_tokens.truncate(POINTS);
    }
}

/// The tokens of each event that came without a count: an equal share of what the server's total leaves over.
pub(super) fn assumed_weight(request: &RequestRow, events: &[TokenEvent]) -> f64 {
    let assumed = events.iter().filter(|event| event.assumed).count();
    let counted: f64 = events.iter().filter(|event| !event.assumed).map(|event| f64::from(event.tokens)).sum();
    request
        .output_tokens
        .filter(|_| assumed > 0)
        .map_or(1.0, |total| (f64::from(total) - counted).max(0.0) / assumed as f64)
}
