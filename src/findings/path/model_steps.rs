//! Makes steps of an index's batches, and of the operators of those that were sampled.

use std::collections::HashMap;

use super::batches::Batch;
use super::index::{Index, interval_of};
use super::intervals::{Interval, Partition};
use crate::findings::steps::{Step, StepRequest, StepSample, Steps};
use crate::model::{Operator, Span, Work};
use crate::time::Nanos;

impl Index<'_> {
    /// From here on, stage times leave out what sampling added, and the model's are divided by class.
    /// `position_of` finds a request in the run by its id.
    pub fn with_steps(mut self, operators: &[Operator], position_of: impl Fn(&str) -> Option<usize>) -> Self {
        let operators = Operator::by_step(operators);
        let mut calls: HashMap<usize, Vec<Interval>> = HashMap::new();
        for links in &self.links {
            if let Some(batch) = links.batch {
                calls.entry(batch).or_default().extend(&links.own_time);
            }
        }
        let mut steps = Vec::new();
        for Batch { at, span, ran } in self.batches() {
            let Some(calls) = calls.remove(&at) else { continue };
            let forward_ns = covered(&calls);
            let own_operators = span.step.and_then(|number| operators.get(&number)).copied().unwrap_or_default();
            let sample = sampled_times(span, &calls)
                .map(|(disturbed, profiled)| Box::new(StepSample::new(disturbed, profiled, forward_ns, own_operators)));
            let requests = requests_of(span, &position_of);
            self.step_positions.insert(at, steps.len());
            steps.push(Step { number: span.step, ran, forward_ns, plain_ns: forward_ns, requests, sample });
        }
        self.steps = Steps::new(steps);
        self
    }

    /// The position of the span that lists the batch whose forward pass a process ran at `time`.
    /// The spans must be in order of start.
    pub fn batch_running(&self, pid: u32, time: Nanos) -> Option<usize> {
        let is_running = |span: &Span| {
            let Interval { start, end } = interval_of(span);
            span.stage == Work::Forward && span.pid == pid && (start..=end).contains(&time)
        };
        let begun = self.spans.partition_point(|span| span.start_ns <= time);
        (0..begun).rev().find_map(|at| self.links[at].batch.filter(|_| is_running(&self.spans[at])))
    }
}

/// Several workers may run one batch at once, and its time counts once.
fn covered(calls: &[Interval]) -> Nanos {
    let mut time = Partition::of(Interval { start: Nanos(i64::MIN), end: Nanos::NEVER });
    time.claim(calls.iter().map(|call| (*call, true)));
    let parts = time.finish(false).into_iter().filter(|(_, is_covered)| *is_covered);
    parts.fold(Nanos::ZERO, |sum, (part, _)| sum + part.length())
}

/// When sampling disturbed the engine, and the part of that in which the model ran.
fn sampled_times(batch: &Span, calls: &[Interval]) -> Option<(Interval, Interval)> {
    let disturbed = Interval { start: batch.sampling_start_ns?, end: batch.sampling_end_ns? };
    let parts = calls.iter().filter_map(|call| call.overlap(disturbed));
    let profiled = parts.reduce(|a, b| Interval { start: a.start.min(b.start), end: a.end.max(b.end) })?;
    Some((disturbed, profiled))
}

fn requests_of(batch: &Span, position_of: impl Fn(&str) -> Option<usize>) -> Vec<StepRequest> {
    let request = |(index, tokens): (usize, &u32)| StepRequest {
        request: batch.request_ids.get(index).and_then(|id| position_of(id)?.try_into().ok()),
        tokens: *tokens,
        prefill_tokens: batch.prefill_tokens.get(index).copied().unwrap_or(0),
        position: batch.positions.get(index).copied(),
    };
    batch.tokens.iter().enumerate().map(request).collect()
}
