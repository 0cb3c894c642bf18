//! Classes of operators, and what sampling them cost.

use crate::findings::steps::{Sampling, StepKind};
use crate::model::OperatorClass;
use crate::text::{count, counted, listed, percent};
use crate::time::Nanos;

pub const BETWEEN_OPERATORS: &str = "between operators";

pub fn class_name(class: OperatorClass) -> &'static str {
    match class {
        OperatorClass::Matmul => "matrix products",
        OperatorClass::Attention => "attention",
        OperatorClass::KvCache => "KV cache updates",
        OperatorClass::Norm => "norms",
        OperatorClass::Elementwise => "elementwise operators",
        OperatorClass::Embedding => "embedding",
        OperatorClass::Routing => "expert routing",
        OperatorClass::Copy => "copies",
        OperatorClass::Other => "other operators",
    }
}

fn kind_name(kind: StepKind) -> &'static str {
    match kind {
        StepKind::Prefill => "prefill",
        StepKind::Mixed => "mixed",
        StepKind::Decode => "decode",
    }
}

/// None where no step was sampled, which a warning says.
pub fn sampling(sampling: &Sampling) -> Option<String> {
    let coverage = percent(sampling.coverage?);
    let kinds = sampling.steps.iter();
    let kinds =
        kinds.map(|(kind, steps)| format!("{} of {} {}", count(steps.sampled), count(steps.all), kind_name(*kind)));
    let compared = counted(sampling.compared_steps, "step");
    let inflation = match sampling.inflation {
        None => "No plain step had the shape of a sampled one, so how much sampling slowed them is unknown".to_owned(),
        Some(inflation) => format!(
            "A sampled step took {} {} than plain steps of its shape (median of {compared})",
            percent(inflation.abs()),
            if inflation < 0.0 { "less" } else { "longer" },
        ),
    };
    let added = match sampling.added_ns > Nanos::ZERO {
        true => format!(" Sampling added {}, which the figures leave out.", sampling.added_ns),
        false => String::new(),
    };
    Some(format!(
        "{}: {} steps were sampled, and operators cover {coverage} of one. {inflation}.{added}",
        sampling.engine,
        listed(kinds)
    ))
}
