//! From launch to ready, and an engine's first request against its next ones.

use serde::Serialize;

use super::stats::{Basis, median};
use crate::model::{EngineRecord, Run, Trial};
use crate::time::Nanos;

#[derive(Clone, Debug, Serialize)]
pub struct ColdStart {
    pub engine: String,
    pub launches: usize,
    /// The first launch, which may read the weights from disk. None for an attached engine.
    pub ready_s: Option<f64>,
    /// The median of the later launches.
    pub ready_again_s: Option<f64>,
    pub first_request: TtftSplit,
    /// The medians of those that followed it.
    pub next_requests: TtftSplit,
    /// Measured where the engine reports its prefill. Otherwise load is what the first TTFT has above the next ones.
    pub split_basis: Basis,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct TtftSplit {
    pub ttft_ms: Option<f64>,
    /// The part of the TTFT that was not prefill: loading, compiling and waiting.
    pub load_ms: Option<f64>,
    pub prefill_ms: Option<f64>,
    pub decode_ms_per_token: Option<f64>,
}

pub fn find(run: &Run) -> Vec<ColdStart> {
    run.manifest.engines.iter().filter_map(of_engine).collect()
}

pub fn of_engine(engine: &EngineRecord) -> Option<ColdStart> {
    let trials = engine.first_used_launch().map_or(&engine.first_requests, |launch| &launch.first_requests);
    let (first, next) = trials.split_at_checked(1).filter(|(_, next)| next.len() >= 2)?;
    let is_reported = trials.iter().all(|trial| trial.prefill_ns.is_some());
    let usual_ttft = median_ms(next, |trial| trial.ttft_ns);
    let split = |trials: &[Trial]| {
        let ttft_ms = median_ms(trials, |trial| trial.ttft_ns);
        let prefill = if is_reported { median_ms(trials, |trial| trial.prefill_ns) } else { usual_ttft };
        let prefill_ms = prefill.zip(ttft_ms).map(|(prefill, ttft)| prefill.min(ttft));
        TtftSplit {
            ttft_ms,
            load_ms: ttft_ms.zip(prefill_ms).map(|(ttft, prefill)| ttft - prefill),
            prefill_ms,
            decode_ms_per_token: median_ms(trials, |trial| {
                let gaps = trial.output_tokens?.checked_sub(1).filter(|gaps| *gaps > 0)?;
                Some(trial.decode_ns?.times(f64::from(gaps).recip()))
            }),
        }
    };
    let mut ready = engine.launches.iter().map(|launch| launch.ready_after_ns.as_secs());
    Some(ColdStart {
        engine: engine.name.clone(),
        launches: engine.launches.len(),
        ready_s: ready.next(),
        ready_again_s: median(ready),
        first_request: split(first),
        next_requests: split(next),
        split_basis: if is_reported { Basis::Measured } else { Basis::Estimated },
    })
}

fn median_ms(trials: &[Trial], of: fn(&Trial) -> Option<Nanos>) -> Option<f64> {
    median(trials.iter().filter_map(of).map(Nanos::as_millis))
}
