//! The wait until a stopped engine's GPU memory is free.
//!
//! A driver may free memory seconds after a process has ended. vLLM refuses to start unless 92% of the GPU is free,
//! and llama.cpp silently moves layers to the CPU.

use crate::machine::{self, Gpus, MemoryUsed};
use crate::model::Caveat;
use crate::runner::context::RunContext;
use crate::text::figure;
use crate::time::{Nanos, monotonic};

const RELEASE_TIMEOUT: Nanos = Nanos::secs(30);
const POLL_INTERVAL: Nanos = Nanos::millis(100);

/// Waits until the engine's GPUs have no more memory in use than `before` its launch. Returns a caveat if that does
/// not happen.
pub fn wait_for_release(
    engine: &str,
    own: &[u32],
    before: &MemoryUsed,
    gpus: &Gpus,
    context: &RunContext,
) -> Option<Caveat> {
    let deadline = monotonic() + RELEASE_TIMEOUT;
    let unreleased = || machine::unreleased_memory(own, before, &gpus.memory_used());
    let (gpu, _) = unreleased()?;
    context.progress.say(&format!("Waiting for the memory that {engine} held on GPU {gpu} to be free"));
    while !context.interrupt.is_requested() {
        std::thread::sleep(POLL_INTERVAL.to_duration());
        let (gpu, bytes) = unreleased()?;
        if monotonic() > deadline {
            let gibibytes = figure(bytes as f64 / f64::from(1 << 30));
            let message = format!(
                "{RELEASE_TIMEOUT} after {engine} had stopped, GPU {gpu} had {gibibytes} GiB more in use than before \
                 its launch, so later launches had less memory"
            );
            context.progress.say(&message);
            return Some(Caveat { message, remedy: "find what holds the memory with nvidia-smi, and stop it".into() });
        }
    }
    None
}
