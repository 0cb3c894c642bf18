//! The client's cache breaks in a replayed recording: what they cost each engine, and what mending them gained.

use std::collections::HashMap;

use serde::Serialize;

use super::prefill::PrefillCost;
use crate::findings::engine_level::EngineLevel;
use crate::findings::stats::{mean_and_error, sectioning_margin};
use crate::model::{CacheBreaks, LevelRecord, RecordingRecord, RequestRow, Run, Tokens};

/// The differences in TTFT are cut into this many sections, whose spread gives the interval.
const SECTIONS: usize = 5;

/// A case that replays a recording with its breaks. A sweep has the same breaks at every level, so this is of its first.
#[derive(Serialize)]
pub struct ClientBreaks {
    pub level: u32,
    #[serde(flatten)]
    pub breaks: CacheBreaks,
    pub costs: Vec<BreakCost>,
    pub mended: Vec<MendGain>,
}

/// The lost tokens at the speed at which this engine computes a prompt alone.
#[derive(Serialize)]
pub struct BreakCost {
    pub engine: String,
    pub estimated_lost_ms: f64,
}

/// One engine at one load, over the requests that it completed both with the breaks and mended.
#[derive(Serialize)]
pub struct MendGain {
    pub engine: String,
    pub level: u32,
    pub mended_level: u32,
    pub requests: usize,
    /// Those that did not complete both times, and so are in none of the figures.
    pub left_out_requests: usize,
    /// With the breaks, and mended. None where the engine does not report its cached tokens.
    pub computed_tokens: Option<(u64, u64)>,
    pub mean_ttft_ms: (f64, f64),
    /// Half the width of the 95% interval of the difference between the two. None with a single request.
    pub margin_ms: Option<f64>,
}

pub fn find(run: &Run) -> Vec<ClientBreaks> {
    let engine_levels = EngineLevel::all(run);
    let mut found = Vec::new();
    let mut workload = None;
    for (record, level) in run.manifest.levels.iter().zip(0..) {
        let Some(RecordingRecord { cache_breaks: Some(breaks), is_mended: false, .. }) = &record.recording else {
            continue;
        };
        if workload.replace(record.workload) != Some(record.workload) {
            found.push(ClientBreaks { level, breaks: breaks.clone(), costs: costs(run, breaks), mended: Vec::new() });
        }
        let Some((case, mended_level)) = found.last_mut().zip(mended_twin(run, record)) else { continue };
        for broken in engine_levels.iter().filter(|engine_level| engine_level.level == level) {
            let mended =
                engine_levels.iter().find(|other| other.level == mended_level && other.engine == broken.engine);
            case.mended.extend(mended.and_then(|mended| gain(broken, mended)));
        }
    }
    found
}

fn costs(run: &Run, breaks: &CacheBreaks) -> Vec<BreakCost> {
    let Some(lost) = Tokens::try_from(breaks.lost_tokens()).ok().filter(|lost| *lost > 0) else { return Vec::new() };
    let mut costs = Vec::new();
    for engine in run.manifest.engines.iter().filter(|engine| !engine.has_prefix_caching_off()) {
        let time = PrefillCost::fit(run, engine).and_then(|cost| cost.saved(lost)).filter(|time| time.0 > 0);
        costs.extend(time.map(|time| BreakCost { engine: engine.name.clone(), estimated_lost_ms: time.as_millis() }));
    }
    costs
}

/// The level at the same load whose workload differs only in being mended.
fn mended_twin(run: &Run, record: &LevelRecord) -> Option<u32> {
    let settings = |level: &LevelRecord| {
        let mut workload = run.manifest.workloads.get(level.workload)?.clone();
        workload.as_object_mut()?.remove("name");
        workload.get_mut("recording")?.as_object_mut()?.remove("breaks");
        Some(workload)
    };
    let is_twin = |other: &LevelRecord| {
        other.recording.as_ref().is_some_and(|recording| recording.is_mended)
            && other.load_label() == record.load_label()
            && settings(other) == settings(record)
    };
    run.manifest.levels.iter().zip(0..).find(|(other, _)| is_twin(other)).map(|(_, level)| level)
}

fn gain(broken: &EngineLevel, mended: &EngineLevel) -> Option<MendGain> {
    let is_timed = |request: &&RequestRow| request.counts_for_latency() && request.ttft().is_some();
    let twins: HashMap<_, _> =
        mended.measured().filter(is_timed).map(|request| ((request.repeat, request.index), request)).collect();
    let with_twin = |request| Some((request, *twins.get(&key_of(request))?));
    let pairs: Vec<(&RequestRow, &RequestRow)> = broken.measured().filter(is_timed).filter_map(with_twin).collect();

    let ttft_ms = |request: &RequestRow| request.ttft().unwrap_or_default().as_millis();
    let (before, after): (Vec<f64>, Vec<f64>) = pairs.iter().map(|(a, b)| (ttft_ms(a), ttft_ms(b))).unzip();
    let mean = |values: &[f64]| Some(mean_and_error(values)?.0);
    let mean_ttft_ms = (mean(&before)?, mean(&after)?);
    let differences: Vec<f64> = before.iter().zip(&after).map(|(before, after)| before - after).collect();
    let sections: Vec<f64> = differences.chunks((pairs.len() / SECTIONS).max(1)).filter_map(mean).collect();

    let computed =
        |request: &RequestRow| Some(u64::from(request.prompt_tokens().saturating_sub(request.cached_tokens?)));
    let computed_before: Option<u64> = pairs.iter().map(|(request, _)| computed(request)).sum();
    let computed_after: Option<u64> = pairs.iter().map(|(_, request)| computed(request)).sum();
    Some(MendGain {
        engine: broken.engine.to_string(),
        level: broken.level,
        mended_level: mended.level,
        requests: pairs.len(),
        left_out_requests: broken.measured().count() - pairs.len(),
        computed_tokens: computed_before.zip(computed_after),
        mean_ttft_ms,
        margin_ms: sectioning_margin(mean_ttft_ms.0 - mean_ttft_ms.1, &sections),
    })
}

fn key_of(request: &RequestRow) -> (u32, i64) {
    (request.repeat, request.index)
}
