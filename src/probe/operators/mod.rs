//! Times the operators of sampled steps. The engine only copies names, times and shapes into its probe folder. They
//! become classes, layers, arithmetic and bytes here, after the pass.

mod control;
mod flatten;
mod ggml;
mod layers;
mod rules;
mod sampled_step;
mod torch;
mod work;

pub use control::{create_control, start_sampling};
pub use rules::OperatorRules;
pub use sampled_step::{SampledStep, collect_samples};

#[cfg(test)]
mod tests;
