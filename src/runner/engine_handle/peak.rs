//! The peaks of an engine's device, for its roofline.

use super::process::EngineHandle;
use crate::machine;
use crate::runner::context::RunContext;

impl EngineHandle {
    /// It keeps the engine's CPUs busy for half a second, so it is called only between passes.
    pub fn record_peak(&mut self, context: &RunContext) {
        let record = &mut self.record;
        if record.peak.is_some() {
            return;
        }
        record.peak = match (record.gpus.as_deref(), &context.gpus) {
            (Some(own @ [_, ..]), Some(gpus)) => Some(gpus.peak(own)),
            _ => record.computes_on_cpus_here().then(|| machine::cpu_peak(record.cpus.as_deref())),
        };
    }
}
