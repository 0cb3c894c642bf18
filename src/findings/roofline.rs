//! Each class's arithmetic and bytes against its device's peaks, and what bounds a level.

use std::collections::BTreeMap;

use serde::Serialize;

use super::probes::ProbeFindings;
use super::steps::{Step, StepKind};
use crate::model::{DevicePeak, OperatorClass, Run};

/// A class with less of a kind of step is left out.
const MIN_CLASS_SHARE: f64 = 0.02;

/// The operators whose arithmetic and bytes are known must take this much of a step for it to be judged.
const MIN_COUNTED_SHARE: f64 = 0.5;

#[derive(Clone, Debug, Serialize)]
pub struct Roofline {
    pub engine: String,
    pub level: u32,
    pub peak_gflop_s: Option<f64>,
    pub peak_gb_s: Option<f64>,
    pub classes: Vec<ClassRate>,
    /// Shares of the time in which the engine had work.
    pub server_share: f64,
    pub memory_share: f64,
    pub arithmetic_share: f64,
    /// The largest of those. None if the steps that cannot be judged take more.
    pub bound: Option<Bound>,
    /// In the steps with that bound, the share of the peak that was reached.
    pub peak_reached: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ClassRate {
    pub class: &'static str,
    #[serde(skip)]
    pub operator_class: OperatorClass,
    /// In steps with any prefill, or in those that only decode.
    pub prefill: bool,
    /// Of the time of those steps.
    pub share: f64,
    pub gflop_s: Option<f64>,
    pub gb_s: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    Memory,
    Arithmetic,
    /// The time outside operators: between steps, and in a forward pass between its operators.
    Server,
}

/// Operations or bytes, with the seconds of the operators that they were counted for.
#[derive(Clone, Copy, Default)]
struct Rate {
    count: f64,
    seconds: f64,
}

#[derive(Clone, Copy, Default)]
struct ClassSums {
    seconds: f64,
    flops: Rate,
    bytes: Rate,
}

/// Steps of one kind whose tokens are within a factor of two.
#[derive(Default)]
struct Shape {
    seconds: f64,
    sampled_seconds: f64,
    between_operators_seconds: f64,
    classes: [ClassSums; OperatorClass::ALL.len()],
}

impl Rate {
    fn add(&mut self, other: Rate, weight: f64) {
        self.count += weight * other.count;
        self.seconds += weight * other.seconds;
    }

    fn giga_per_s(self) -> Option<f64> {
        (self.count > 0.0 && self.seconds > 0.0).then(|| self.count / self.seconds / 1e9)
    }
}

impl ClassSums {
    fn add(&mut self, other: &ClassSums, weight: f64) {
        self.seconds += weight * other.seconds;
        self.flops.add(other.flops, weight);
        self.bytes.add(other.bytes, weight);
    }
}

impl Shape {
    fn add(&mut self, step: &Step) {
        self.seconds += step.plain_ns.as_secs();
        let Some(sample) = step.sample.as_ref().filter(|sample| sample.has_operators()) else { return };
        self.sampled_seconds += sample.times.total().as_secs();
        self.between_operators_seconds += sample.times.between_operators.as_secs();
        for (sums, class) in self.classes.iter_mut().zip(OperatorClass::ALL) {
            let work = sample.work(class);
            let [flops, bytes] = [work.flops, work.bytes].map(|counted| {
                counted.map_or(Rate::default(), |it| Rate { count: it.count as f64, seconds: it.time_ns.as_secs() })
            });
            sums.add(&ClassSums { seconds: sample.times.of(class).as_secs(), flops, bytes }, 1.0);
        }
    }

    /// What scales its sampled steps up to all of its steps.
    fn weight(&self) -> f64 {
        if self.sampled_seconds > 0.0 { self.seconds / self.sampled_seconds } else { 0.0 }
    }

    fn operators(&self) -> ClassSums {
        let mut all = ClassSums::default();
        self.classes.iter().for_each(|class| all.add(class, self.weight()));
        all
    }
}

/// For each engine and level whose operators were timed without too much inflation.
pub fn find(run: &Run, probes: &ProbeFindings) -> Vec<Roofline> {
    let trusted = probes.sampling.iter().filter(|sampling| !sampling.is_too_inflated());
    trusted.filter_map(|sampling| roofline(run, probes, &sampling.engine, sampling.level)).collect()
}

fn roofline(run: &Run, probes: &ProbeFindings, engine: &str, level: u32) -> Option<Roofline> {
    let mut shapes: BTreeMap<(bool, u32), Shape> = BTreeMap::new();
    let (mut pause_seconds, mut pauses, mut followed_steps) = (0.0, 0.0, 0.0);
    for steps in probes.steps_of(engine, level) {
        for step in &steps.all {
            shapes.entry((step.kind() != StepKind::Decode, step.tokens().max(1).ilog2())).or_default().add(step);
        }
        // The engine had work between two steps if a request was in both. Sampling lengthens the pause around a step.
        for pair in steps.all.windows(2).filter(|pair| share_a_request(&pair[0], &pair[1])) {
            followed_steps += 1.0;
            if pair.iter().all(|step| step.sample.is_none()) {
                pause_seconds += (pair[1].ran.start - pair[0].ran.end).as_secs().max(0.0);
                pauses += 1.0;
            }
        }
    }
    shapes.values().find(|shape| shape.sampled_seconds > 0.0)?;
    let between_steps = pause_seconds * followed_steps / f64::max(pauses, 1.0);
    let busy = between_steps + shapes.values().map(|shape| shape.seconds).sum::<f64>();
    let between_operators: f64 = shapes.values().map(|shape| shape.weight() * shape.between_operators_seconds).sum();
    let (peak_gflop_s, peak_gb_s) = peaks(run, engine);
    // Each with the seconds that its steps took, and the seconds that they would take at the peak.
    let (mut memory, mut arithmetic) = ((0.0, 0.0), (0.0, 0.0));
    for sums in shapes.values().map(Shape::operators) {
        let is_counted = sums.flops.seconds.min(sums.bytes.seconds) >= MIN_COUNTED_SHARE * sums.seconds;
        let Some((gflop_s, gb_s)) = peak_gflop_s.zip(peak_gb_s).filter(|_| is_counted) else { continue };
        let (to_compute, to_read) = (sums.flops.count / gflop_s / 1e9, sums.bytes.count / gb_s / 1e9);
        let bound = if to_read >= to_compute { &mut memory } else { &mut arithmetic };
        bound.0 += sums.seconds;
        bound.1 += to_read.max(to_compute);
    }
    let server = between_steps + between_operators;
    let candidates = [
        (Some(Bound::Memory), memory.0, Some(memory.1 / memory.0)),
        (Some(Bound::Arithmetic), arithmetic.0, Some(arithmetic.1 / arithmetic.0)),
        (Some(Bound::Server), server, None),
        (None, busy - memory.0 - arithmetic.0 - server, None),
    ];
    let (bound, _, peak_reached) = candidates.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(Roofline {
        engine: engine.to_owned(),
        level,
        peak_gflop_s,
        peak_gb_s,
        classes: [false, true].into_iter().flat_map(|prefill| class_rates(&shapes, prefill)).collect(),
        server_share: server / busy,
        memory_share: memory.0 / busy,
        arithmetic_share: arithmetic.0 / busy,
        bound,
        peak_reached,
    })
}

fn share_a_request(step: &Step, next: &Step) -> bool {
    let is_in_step = |request: u32| step.requests.iter().any(|seat| seat.request == Some(request));
    next.requests.iter().filter_map(|seat| seat.request).any(is_in_step)
}

/// The lineup's, or else those that the run found.
fn peaks(run: &Run, engine: &str) -> (Option<f64>, Option<f64>) {
    let found: Option<DevicePeak> = run.manifest.engine(engine).and_then(|engine| engine.peak);
    let gflop_s = run.manifest.peak_tflop_s.map(|peak| peak * 1e3).or(found.and_then(|peak| peak.gflop_s));
    (gflop_s, run.manifest.memory_bandwidth_gb_s.or(found.and_then(|peak| peak.gb_s)))
}

fn class_rates(shapes: &BTreeMap<(bool, u32), Shape>, prefill: bool) -> Vec<ClassRate> {
    let of_kind = || shapes.range((prefill, 0)..=(prefill, u32::MAX)).map(|(_, shape)| shape);
    let seconds: f64 = of_kind().map(|shape| shape.weight() * shape.sampled_seconds).sum();
    let rate = |(position, class): (usize, OperatorClass)| {
        let mut sums = ClassSums::default();
        of_kind().for_each(|shape| sums.add(&shape.classes[position], shape.weight()));
        ClassRate {
            class: class.name(),
            operator_class: class,
            prefill,
            share: sums.seconds / seconds,
            gflop_s: sums.flops.giga_per_s(),
            gb_s: sums.bytes.giga_per_s(),
        }
    };
    OperatorClass::ALL.into_iter().enumerate().map(rate).filter(|rate| rate.share >= MIN_CLASS_SHARE).collect()
}
