//! One operator that a model ran in a sampled step: a ggml node, a PyTorch operator or a GPU kernel.

use std::collections::HashMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::time::Nanos;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Operator {
    pub engine: Arc<str>,
    pub level: u32,
    pub repeat: u32,
    /// The `step` of its batch's span, in the same pass.
    pub step: u32,
    pub name: Arc<str>,
    pub class: OperatorClass,
    /// From 0. None before the first layer and after the last.
    pub layer: Option<u32>,
    /// The operators of one step are in order, and do not overlap.
    pub start_ns: Nanos,
    pub end_ns: Nanos,
    /// Multiplications and additions.
    pub flops: Option<u64>,
    /// What it reads and writes, each byte counted once.
    pub bytes: Option<u64>,
}

/// What an operator does, in terms that hold for every engine and device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OperatorClass {
    /// Products with the model's weights.
    Matmul,
    /// Mixing tokens: attention's scores, softmax and values, or a recurrent layer's convolution and scan.
    Attention,
    /// Storing keys and values, or loading and storing a recurrent state.
    KvCache,
    Norm,
    /// Activations, rotary embeddings and residual sums.
    Elementwise,
    Embedding,
    /// Choosing experts, and weighting their results.
    Routing,
    Copy,
    #[default]
    Other,
}

impl OperatorClass {
    pub const ALL: [OperatorClass; 9] = [
        OperatorClass::Matmul,
        OperatorClass::Attention,
        OperatorClass::KvCache,
        OperatorClass::Norm,
        OperatorClass::Elementwise,
        OperatorClass::Embedding,
        OperatorClass::Routing,
        OperatorClass::Copy,
        OperatorClass::Other,
    ];

    /// As the `class` column has it.
    pub fn name(self) -> &'static str {
        match self {
            OperatorClass::Matmul => "matmul",
            OperatorClass::Attention => "attention",
            OperatorClass::KvCache => "kv_cache",
            OperatorClass::Norm => "norm",
            OperatorClass::Elementwise => "elementwise",
            OperatorClass::Embedding => "embedding",
            OperatorClass::Routing => "routing",
            OperatorClass::Copy => "copy",
            OperatorClass::Other => "other",
        }
    }

    pub fn from_name(name: &str) -> Option<OperatorClass> {
        OperatorClass::ALL.into_iter().find(|class| class.name() == name)
    }
}

impl Operator {
    /// `operators` are those of one pass, in order of step.
    pub fn by_step(operators: &[Operator]) -> HashMap<u32, &[Operator]> {
        operators.chunk_by(|a, b| a.step == b.step).map(|of_step| (of_step[0].step, of_step)).collect()
    }

    pub fn duration(&self) -> Nanos {
        (self.end_ns - self.start_ns).max(Nanos::ZERO)
    }
}
