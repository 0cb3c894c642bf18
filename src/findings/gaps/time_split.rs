//! The time of one engine's mean request at one level, in parts that add up to it.

use serde::{Serialize, Serializer};

use super::decode_steps::DecodeSteps;
use crate::findings::engine_level::EngineLevel;
use crate::findings::steps::ClassTimes;
use crate::model::{OperatorClass, RequestRow};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// For a slot, for room in the KV cache, or for the steps of other requests before its own prefill.
    Waiting,
    Prefill,
    Decode,
    /// What the prefill of other requests added to its decode.
    OthersPrefill,
    /// HTTP, tokenizing, scheduling, sampling and writing.
    Server,
    /// Speculative decoding's guesses.
    Draft,
    Class(OperatorClass),
    /// In a forward pass and in no operator, such as building the graph.
    BetweenOperators,
    /// What probes could not assign, and the client's own lateness.
    Unaccounted,
}

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    /// The start of each prefill is an estimate.
    Client,
    /// The engine reported when each prefill began.
    Reported,
    Probes,
    Operators,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct PartTime {
    pub name: Part,
    pub ms: f64,
}

#[derive(Clone, Debug)]
pub struct TimeSplit {
    pub evidence: Evidence,
    pub total_ms: f64,
    pub stages: Vec<PartTime>,
    /// The same, with the forward passes split by class. Empty without operators.
    pub classes: Vec<PartTime>,
    /// The time of all forward passes by class, in each repeat. Empty without operators.
    pub classes_in_repeats: Vec<ClassTimes>,
    pub steps: DecodeSteps,
}

impl Part {
    pub fn key(self) -> &'static str {
        match self {
            Part::Waiting => "waiting",
            Part::Prefill => "prefill",
            Part::Decode => "decode",
            Part::OthersPrefill => "others_prefill",
            Part::Server => "server_overhead",
            Part::Draft => "draft",
            Part::Class(class) => class.name(),
            Part::BetweenOperators => "between_operators",
            Part::Unaccounted => "unaccounted",
        }
    }

    pub fn is_forward_pass(self) -> bool {
        matches!(self, Part::Prefill | Part::Decode | Part::OthersPrefill | Part::Class(_) | Part::BetweenOperators)
    }
}

impl Serialize for Part {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.key())
    }
}

/// Over the requests that count for latency.
pub fn mean_over(engine_level: &EngineLevel, value: impl Fn(&RequestRow) -> f64) -> Option<f64> {
    let counted = engine_level.measured().filter(|request| request.counts_for_latency());
    let (sum, requests) = counted.fold((0.0, 0u64), |(sum, requests), request| (sum + value(request), requests + 1));
    (requests > 0).then(|| sum / requests as f64)
}

pub fn time_ms(request: &RequestRow) -> f64 {
    (request.last_seen() - request.start()).as_millis()
}

impl TimeSplit {
    /// `stages` are means. What they leave of the mean request is unaccounted.
    pub fn new(total_ms: f64, evidence: Evidence, stages: &[(Part, f64)], steps: DecodeSteps) -> TimeSplit {
        let mut stages: Vec<PartTime> = stages.iter().map(|(name, ms)| PartTime { name: *name, ms: *ms }).collect();
        let rest = total_ms - stages.iter().map(|stage| stage.ms).sum::<f64>();
        stages.push(PartTime { name: Part::Unaccounted, ms: rest });
        TimeSplit { evidence, total_ms, stages, classes: Vec::new(), classes_in_repeats: Vec::new(), steps }
    }
}

pub fn ms_in(parts: &[PartTime], name: Part) -> f64 {
    parts.iter().find(|part| part.name == name).map_or(0.0, |part| part.ms)
}
