//! The simulator for a search: fitted once to some runs of an engine, and then asked about many settings.

use std::path::PathBuf;

use super::fit::Fit;
use super::settings;
use super::source::{Source, SourceEngine};
use super::trial::Trial;
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::model::{ServerSettings, TrialFigures};
use crate::runner::LevelPlan;
use crate::workload::recording;

pub struct EngineModel {
    fit: Fit,
    source: SourceEngine,
}

impl EngineModel {
    /// Each run has the one engine, with the same step costs.
    pub fn fit(runs: &[PathBuf]) -> Result<EngineModel> {
        let mut engines = Vec::new();
        for path in runs {
            let named = recording::Settings { path: path.clone(), ..Default::default() };
            engines.extend(Source::open(&named, None, &[])?.engines);
        }
        let joined = engines.into_iter().reduce(|mut first, next| {
            first.passes.extend(next.passes);
            first
        });
        let source = joined.ok_or_else(|| Error::input("none of its first trials ran"))?;
        Ok(EngineModel { fit: Fit::of(&source)?, source })
    }

    /// Those of the first run.
    pub fn settings(&self) -> ServerSettings {
        self.source.settings
    }

    pub fn host_cache_tokens(&self, mib: f64) -> u64 {
        settings::host_cache_tokens(mib, &self.source.record.facts)
    }

    /// None if no engine would start with these settings, or if their queue grows past what can be simulated.
    pub fn play(
        &self,
        plan: &LevelPlan,
        settings: ServerSettings,
        interrupt: Interrupt,
    ) -> Result<Option<TrialFigures>> {
        if settings::check(&settings).is_err() {
            return Ok(None);
        }
        let trial = Trial {
            fit: &self.fit,
            settings,
            level: plan.level.clone(),
            record: plan.record(0),
            leftovers: Default::default(),
            interrupt,
        };
        let played = trial.figures();
        interrupt.check()?;
        Ok(played.ok().flatten())
    }
}
