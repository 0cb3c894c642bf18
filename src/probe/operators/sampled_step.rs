//! The steps that an engine sampled in one pass.

use std::fs;
use std::path::Path;

use super::control::{GGML, TORCH, files_with, pid_of, stop_sampling};
use super::rules::Classifier;
use super::{flatten, ggml, torch};
use crate::error::{Error, Result};
use crate::model::{Operator, Span};
use crate::probe::manifest::ProbeManifest;
use crate::time::Nanos;

/// Its times are on CLOCK_MONOTONIC.
#[derive(Debug)]
pub struct SampledStep {
    /// The position of the span that lists its batch.
    pub batch: usize,
    /// From before the profiler started until it had stopped.
    pub start: Nanos,
    pub end: Nanos,
    /// In order. They lack their pass and their step.
    pub operators: Vec<Operator>,
}

/// Ends sampling, and reads its results. `batch_running` finds the span of the batch that a process ran at a time.
/// A step without one is left out: it came before the pass, or it found no room in the KV cache.
pub fn collect_samples(
    folder: &Path,
    spans: &[Span],
    batch_running: impl Fn(u32, Nanos) -> Option<usize>,
) -> Result<Vec<SampledStep>> {
    stop_sampling(folder);
    let Some(rules) = ProbeManifest::read(folder)?.probes.operators else { return Ok(Vec::new()) };
    let classifier = Classifier::new(&rules).map_err(Error::input)?;
    let read = |path: &Path| fs::read(path).map_err(|cause| Error::file("read", path, cause));
    let batch_of = |path: &Path, time: Nanos| batch_running(pid_of(path)?, time);
    let mut steps = Vec::new();
    for path in files_with(folder, GGML) {
        for (start, end, nodes) in ggml::parse(&read(&path)?) {
            let Some(batch) = batch_of(&path, start) else { continue };
            steps.push(SampledStep {
                batch,
                start,
                end,
                operators: ggml::operators(&nodes, &spans[batch], &classifier),
            });
        }
    }
    for path in files_with(folder, TORCH) {
        for (torch::StepTimes { start, end, running }, events) in torch::parse(&read(&path)?) {
            let Some(batch) = batch_of(&path, running) else { continue };
            let operators = flatten::operators(&events, &spans[batch], &classifier);
            steps.push(SampledStep { batch, start, end, operators });
        }
    }
    steps.iter_mut().for_each(SampledStep::put_in_sequence);
    steps.sort_by_key(|step| step.batch);
    steps.dedup_by_key(|step| step.batch);
    Ok(steps)
}

impl SampledStep {
    /// Kernels on two streams may run at once. Each moment goes to the one that started first.
    fn put_in_sequence(&mut self) {
        let mut reached = self.start;
        for operator in &mut self.operators {
            operator.start_ns = operator.start_ns.max(reached);
            operator.end_ns = operator.end_ns.min(self.end).max(operator.start_ns);
            reached = operator.end_ns;
        }
    }
}
