//! All that a gap needs to know of one engine at one level.

use super::time_split::{TimeSplit, mean_over, time_ms};
use super::{client, probed};
use crate::error::Result;
use crate::findings::engine_level::EngineLevel;
use crate::findings::probes::ProbeFindings;
use crate::findings::sections::Sections;
use crate::model::{LevelRole, Run};

pub struct LevelTimes {
    pub engine: String,
    pub level: u32,
    pub by_client: TimeSplit,
    pub by_probes: Option<TimeSplit>,
    /// The mean request's time in each section of the level.
    pub section_ms: Vec<Option<f64>>,
    /// Whether the sections are whole repeats, so that their spread holds the noise between passes.
    pub has_repeats: bool,
    /// Of the mean request.
    pub output_tokens: f64,
    /// None where the engine does not report its cached tokens.
    pub computed_prompt_tokens: Option<f64>,
    pub slots: Option<u32>,
    /// Its quickest TTFT without the cache, less its quickest with it. None unless it had prompts of both kinds.
    pub reuse_saving_ms: Option<f64>,
}

impl LevelTimes {
    /// For each level that completed a request. Given prompts may have been cached before the run, so they are left out.
    pub fn read(run: &Run, probes: &ProbeFindings) -> Result<Vec<LevelTimes>> {
        let _span = tracing::info_span!("split times").entered();
        let all = EngineLevel::all(run);
        let is_wanted = |engine_level: &&EngineLevel| {
            let is_salted = run.manifest.level(engine_level.level).is_some_and(|level| !level.unsalted);
            is_salted && !matches!(engine_level.role(), LevelRole::Calibration | LevelRole::Trace)
        };
        let wanted: Vec<&EngineLevel> = all.iter().filter(is_wanted).collect();
        let splits = client::read(run, &wanted)?.into_iter().zip(&wanted);
        Ok(splits.filter_map(|(split, engine_level)| LevelTimes::of(engine_level, split?, probes)).collect())
    }

    fn of(engine_level: &EngineLevel, by_client: TimeSplit, probes: &ProbeFindings) -> Option<LevelTimes> {
        let sections = engine_level.sections();
        let mut sums = vec![(0.0, 0u64); sections.count()];
        for (section, position) in engine_level.sectioned(sections) {
            let request = &engine_level.run.requests[position];
            if request.counts_for_latency() {
                sums[section] = (sums[section].0 + time_ms(request), sums[section].1 + 1);
            }
        }
        let reports_cache = engine_level.measured().any(|request| request.cached_tokens.is_some());
        let quickest_ttft = |is_cached: bool| {
            let of_kind = engine_level.requests().filter(|(_, request)| {
                request.cached_tokens.is_some_and(|cached| (cached > request.prompt_tokens() / 4) == is_cached)
            });
            of_kind.filter_map(|(_, request)| request.ttft()).min()
        };
        Some(LevelTimes {
            engine: engine_level.engine.to_string(),
            level: engine_level.level,
            by_client,
            by_probes: probed::split(engine_level, probes),
            section_ms: sums.iter().map(|(sum, requests)| (*requests > 0).then(|| sum / *requests as f64)).collect(),
            has_repeats: matches!(Sections::for_repeats(engine_level.passes.len()), Sections::Repeats(_))
                && engine_level.run.manifest.prediction.is_none(),
            output_tokens: mean_over(engine_level, |request| request.output_tokens.unwrap_or(0).into())?,
            computed_prompt_tokens: mean_over(engine_level, |request| request.computed_tokens())
                .filter(|_| reports_cache),
            reuse_saving_ms: quickest_ttft(false)
                .zip(quickest_ttft(true))
                .map(|(cold, warm)| (cold - warm).as_millis()),
            slots: engine_level.passes.first().and_then(|(_, pass)| pass.slots),
        })
    }

    /// By the strongest evidence that it has.
    pub fn best(&self) -> &TimeSplit {
        self.by_probes.as_ref().unwrap_or(&self.by_client)
    }
}
