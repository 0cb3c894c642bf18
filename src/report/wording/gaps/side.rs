//! What a gap's sentences know of each of its two engines.

use crate::findings::gaps::LevelTimes;
use crate::findings::precision::kv_precision;
use crate::findings::{Findings, LevelResult, launches};
use crate::model::{EngineRecord, HandicapRecord, KvPool, LaunchRecord, Metric, PassRow};

/// Of a KV cache.
const FULL: f64 = 0.9;

/// One side of a gap. The two may be from different runs.
pub struct Side<'a> {
    /// What the sentences call it.
    pub(super) name: String,
    pub(super) findings: &'a Findings,
    pub(super) engine: &'a EngineRecord,
    pub(super) times: &'a LevelTimes,
    pub(super) result: &'a LevelResult,
}

impl<'a> Side<'a> {
    pub fn of(findings: &'a Findings, engine: &str, level: u32) -> Option<Side<'a>> {
        Some(Side {
            name: engine.to_owned(),
            findings,
            engine: findings.run.manifest.engine(engine)?,
            times: findings.times_of(engine, level)?,
            result: findings.result(engine, level)?,
        })
    }

    pub fn named(self, name: &str) -> Side<'a> {
        Side { name: name.to_owned(), ..self }
    }

    pub(super) fn pass(&self) -> Option<&'a PassRow> {
        self.findings.run.passes.iter().find(|pass| *pass.engine == self.engine.name && pass.level == self.times.level)
    }

    pub(super) fn launch(&self) -> Option<&'a LaunchRecord> {
        let measured = launches::measured(&self.findings.run.manifest, self.engine);
        measured
            .into_iter()
            .find(|launch| launch.levels.as_ref().is_none_or(|levels| levels.contains(&self.times.level)))
    }

    pub(super) fn handicaps(&self) -> &'a [HandicapRecord] {
        let build = self.launch().and_then(|launch| launch.build.as_ref()).or(self.engine.build.as_ref());
        build.map_or(&[], |build| &build.handicaps)
    }

    pub(super) fn kv_precision(&self) -> Option<String> {
        kv_precision(self.launch().and_then(|launch| launch.facts.as_ref()).unwrap_or(&self.engine.facts))
    }

    pub(super) fn advice(&self, key: &str) -> Option<String> {
        self.engine.guide.advice.get(key).cloned()
    }

    pub(super) fn has_preempted(&self) -> bool {
        self.result.gauges.get(&Metric::Preemptions).is_some_and(|gauge| gauge.increase > Some(0.0))
    }

    /// By its own gauge, or because the requests that its slots admit need more than it has.
    pub(super) fn has_full_kv_cache(&self) -> bool {
        let Some(pass) = self.pass().filter(|pass| pass.kv_pool != Some(KvPool::Split)) else { return false };
        let running = self.result.peak_in_flight.min(pass.slots.unwrap_or(u32::MAX));
        let needed = f64::from(running) * (self.times.computed_prompt_tokens.unwrap_or(0.0) + self.times.output_tokens);
        let is_too_small =
            !self.engine.kv_size_depends_on_length() && pass.kv_tokens.is_some_and(|tokens| (tokens as f64) < needed);
        self.has_preempted()
            || is_too_small
            || self.result.gauges.get(&Metric::KvUsage).is_some_and(|usage| usage.max >= FULL)
    }
}
