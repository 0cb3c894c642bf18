//! What a prediction is fitted to: a run, or a timed recording.

mod from_recording;
mod from_run;
mod observed;
mod open;
mod slot_log;

pub use observed::{Observed, ProbedPass, SourceEngine, SourcePass};
pub use open::Source;
