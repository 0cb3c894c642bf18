//! What happens with one thing changed: the load, the cache, the slots or the batch.

use std::sync::Arc;

use super::settings::{self, Assignment};
use super::trial::Trial;
use crate::error::Result;
use crate::model::{Forecast, ServerSettings, Setting, Variation};
use crate::plan::Load;
use crate::workload::Workload;

const LOAD_FACTORS: [f64; 4] = [0.5, 1.5, 2.0, 4.0];

const SETTING_FACTORS: [(Setting, f64); 6] = [
    (Setting::KvTokens, 0.5),
    (Setting::KvTokens, 2.0),
    (Setting::Slots, 0.5),
    (Setting::Slots, 2.0),
    (Setting::BatchTokens, 0.25),
    (Setting::BatchTokens, 4.0),
];

impl Trial<'_> {
    /// None where that is no other load, as for one and a quarter users.
    pub fn times_the_load(&self, factor: f64) -> Option<Self> {
        let mut workload = Workload::clone(&self.level.workload);
        let (load, factor) = match self.level.load {
            Load::Users(users) => {
                let more = (f64::from(users) * factor).round();
                (Load::Users(more as u32), more / f64::from(users))
            }
            Load::Rate(rate) => (Load::Rate(rate * factor), factor),
            Load::Recorded { speed } => {
                let speed = speed.or(self.level.recorded.as_ref().map(|recorded| recorded.speed()))?;
                (Load::Recorded { speed: Some(speed * factor) }, factor)
            }
            Load::Stages => {
                for stage in workload.arrival.iter_mut().flat_map(|arrival| &mut arrival.stages) {
                    stage.rate *= factor;
                    stage.to = stage.to.map(|rate| rate * factor);
                }
                (Load::Stages, factor)
            }
        };
        if factor == 1.0 || factor == 0.0 {
            return None;
        }
        // Each user still has as many requests.
        if let (Load::Users(_), Some(requests)) = (load, &mut workload.window.requests) {
            *requests = (*requests as f64 * factor).ceil() as u64;
        }
        let mut trial = self.with_load(load);
        trial.level.workload = Arc::new(workload);
        Some(trial)
    }

    /// None if no engine would start with them.
    pub fn with_settings(&self, settings: ServerSettings) -> Option<Self> {
        settings::check(&settings).ok().map(|()| Trial { settings, ..self.clone() })
    }
}

/// `as_it_was` are the source's settings. A setting that is only `assumed` has no half and no double.
pub fn changes(trial: &Trial, as_it_was: ServerSettings, assumed: &[Setting]) -> Result<Vec<(Variation, Forecast)>> {
    let mut trials = Vec::new();
    trials.extend(
        trial.with_settings(as_it_was).filter(|_| as_it_was != trial.settings).map(|was| (Variation::AsItWas, was)),
    );
    for factor in LOAD_FACTORS {
        let is_whole_users = |users: u32| (f64::from(users) * factor).fract() == 0.0;
        let loaded = trial.times_the_load(factor).filter(|_| trial.record.users.is_none_or(is_whole_users));
        trials.extend(loaded.map(|loaded| (Variation::Load(factor, loaded.level.load.to_string()), loaded)));
    }
    for (setting, factor) in
        SETTING_FACTORS.into_iter().filter(|(setting, _)| *setting != Setting::KvTokens || !assumed.contains(setting))
    {
        let settings = settings::applied(trial.settings, &[Assignment::multiple(setting, factor)]);
        // The engine may round a cache to the size that it had.
        let is_other = if setting == Setting::KvTokens {
            settings.pool_tokens() != trial.settings.pool_tokens()
        } else {
            settings != trial.settings
        };
        let changed = trial.with_settings(settings).filter(|_| is_other);
        trials.extend(changed.map(|changed| (Variation::Setting(setting, factor), changed)));
    }
    let mut changes = Vec::new();
    for (variation, trial) in trials {
        // A lighter load may leave the window empty, and a heavier one may queue more than can be simulated.
        match trial.forecast(None) {
            Ok(found) => changes.push((variation, found.forecast)),
            Err(_) => trial.interrupt.check()?,
        }
    }
    Ok(changes)
}
