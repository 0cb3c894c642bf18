//! The steps of an engine's model: what each held, how long it took, and for a sampled one what its operators did.
//!
//! Timing operators slows a step down. So every figure counts a sampled step at the time of plain steps like it.

mod class_times;
mod clock;
mod pass_steps;
mod retime;
mod shares;
mod step;
mod summary;
mod twins;

pub use self::class_times::{ClassTimes, ForwardTime};
pub use self::pass_steps::Steps;
pub use self::retime::without_sampling;
pub use self::step::{Step, StepKind, StepRequest, StepSample};
pub use self::summary::{PassSteps, Sampling};

#[cfg(test)]
mod tests;
