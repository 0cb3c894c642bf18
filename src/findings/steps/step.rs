//! One step of a model: a batch and its forward pass.

use serde::Serialize;

use super::class_times::ClassTimes;
use crate::findings::path::Interval;
use crate::model::{Operator, OperatorClass};
use crate::time::Nanos;

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    /// The `step` of its span. None in runs of earlier releases.
    pub number: Option<u32>,
    /// From the model's first call for it to the end of its last, as measured.
    pub ran: Interval,
    /// The time in those calls, as measured.
    pub forward_ns: Nanos,
    /// What figures use: `forward_ns`, or for a sampled step what it would have taken without sampling.
    pub plain_ns: Nanos,
    pub requests: Vec<StepRequest>,
    pub sample: Option<Box<StepSample>>,
}

/// One request's part of a step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StepRequest {
    /// Its position in the run's requests. None for another client's.
    pub request: Option<u32>,
    pub tokens: u32,
    pub prefill_tokens: u32,
    /// How many tokens it had in the KV cache before.
    pub position: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StepKind {
    Prefill,
    /// Some of its requests were in prefill, and some were decoding.
    Mixed,
    Decode,
}

/// What was measured of a sampled step.
#[derive(Clone, Debug, PartialEq)]
pub struct StepSample {
    /// From before the profiler started until it had stopped.
    pub disturbed: Interval,
    /// The part of that in which the model ran.
    pub profiled: Interval,
    /// The median time of the nearest plain steps of the same shape, if there are any.
    pub twin_ns: Option<Nanos>,
    /// As measured. All of it is between operators if the step's operators were lost.
    pub times: ClassTimes,
    work: [ClassWork; OperatorClass::ALL.len()],
}

/// The arithmetic and the bytes of one class of operators.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ClassWork {
    pub flops: Option<Counted>,
    pub bytes: Option<Counted>,
}

/// A sum over the operators for which it is known, with the time of just those.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counted {
    pub count: f64,
    pub time_ns: Nanos,
}

impl Step {
    pub fn tokens(&self) -> u64 {
        self.requests.iter().map(|request| u64::from(request.tokens)).sum()
    }

    pub fn prefill_tokens(&self) -> u64 {
        self.requests.iter().map(|request| u64::from(request.prefill_tokens)).sum()
    }

    /// The tokens that its requests had in the KV cache before it, as far as that is known.
    pub fn context_tokens(&self) -> u64 {
        self.requests.iter().filter_map(|request| request.position).map(u64::from).sum()
    }

    pub fn kind(&self) -> StepKind {
        match self.requests.iter().filter(|request| request.prefill_tokens > 0).count() {
            0 => StepKind::Decode,
            prefilling if prefilling == self.requests.len() => StepKind::Prefill,
            _ => StepKind::Mixed,
        }
    }

    /// The time that sampling it took from the engine. Noise can make it negative.
    pub fn added_ns(&self) -> Nanos {
        let around = self.sample.as_ref().map(|sample| sample.disturbed.length() - sample.profiled.length());
        around.unwrap_or_default() + self.forward_ns - self.plain_ns
    }
}

impl StepSample {
    pub fn new(disturbed: Interval, profiled: Interval, forward_ns: Nanos, operators: &[Operator]) -> StepSample {
        let mut times = ClassTimes::default();
        let mut work = [ClassWork::default(); OperatorClass::ALL.len()];
        for operator in operators {
            times.count(operator.class, operator.duration());
            let ClassWork { flops, bytes } = &mut work[operator.class as usize];
            for (sum, count) in [(flops, operator.flops), (bytes, operator.bytes)] {
                let Some(count) = count else { continue };
                let sum = sum.get_or_insert_default();
                sum.count += count as f64;
                sum.time_ns = sum.time_ns + operator.duration();
            }
        }
        times.between_operators = (forward_ns - times.in_operators()).max(Nanos::ZERO);
        StepSample { disturbed, profiled, twin_ns: None, times, work }
    }

    pub fn work(&self, class: OperatorClass) -> ClassWork {
        self.work[class as usize]
    }

    pub fn has_operators(&self) -> bool {
        self.times.in_operators() > Nanos::ZERO
    }
}
