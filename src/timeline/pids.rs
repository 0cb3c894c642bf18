//! The process ids under which a timeline shows what the client saw of each engine.

use crate::model::Run;

/// Linux process ids end below this, so ours never clash with those of probed processes.
pub const FIRST_PID: u32 = 5_000_000;

pub fn pid_of(run: &Run, engine: &str) -> u32 {
    FIRST_PID + run.manifest.engine_index(engine).unwrap_or(run.manifest.engines.len()) as u32
}
