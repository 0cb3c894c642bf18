//! Levels that differ only in load.

use super::results::LevelResult;
use crate::model::{LevelRecord, LevelRole, Run};

/// One case of one experiment.
pub struct Sweep<'a> {
    pub first: &'a LevelRecord,
    pub role: LevelRole,
    /// From the lightest load up.
    pub levels: Vec<u32>,
    results: &'a [LevelResult],
    run: &'a Run,
}

impl<'a> Sweep<'a> {
    pub fn all(run: &'a Run, results: &'a [LevelResult]) -> Vec<Sweep<'a>> {
        let mut sweeps: Vec<Sweep> = Vec::new();
        for (record, level) in run.manifest.levels.iter().zip(0..) {
            if run.manifest.role(level) == LevelRole::Calibration || results.iter().all(|result| result.level != level)
            {
                continue;
            }
            let is_ours = |sweep: &&mut Sweep| {
                (&sweep.first.experiment, &sweep.first.case) == (&record.experiment, &record.case)
                    && sweep.first.users.is_some() == record.users.is_some()
            };
            match sweeps.iter_mut().find(is_ours) {
                Some(sweep) => sweep.levels.push(level),
                None => sweeps.push(Sweep {
                    first: record,
                    role: run.manifest.role(level),
                    levels: vec![level],
                    results,
                    run,
                }),
            }
        }
        let load = |level: &u32| run.manifest.level(*level).and_then(LevelRecord::load).unwrap_or(0.0);
        sweeps.iter_mut().for_each(|sweep| sweep.levels.sort_by(|a, b| load(a).total_cmp(&load(b))));
        sweeps
    }

    /// The sweeps that measure speed. Where any has several levels, those with a single level are left out.
    pub fn of_speed(run: &'a Run, results: &'a [LevelResult]) -> Vec<Sweep<'a>> {
        let mut sweeps = Sweep::all(run, results);
        // Given prompts may have been cached before the run, so their speed says nothing.
        sweeps.retain(|sweep| matches!(sweep.role, LevelRole::Speed | LevelRole::Trace) && !sweep.first.unsalted);
        let longest = sweeps.iter().map(|sweep| sweep.levels.len()).max().unwrap_or(0);
        sweeps.retain(|sweep| sweep.levels.len() >= longest.min(2));
        sweeps
    }

    pub fn name(&self) -> String {
        self.first.case.clone().unwrap_or_else(|| self.first.experiment.clone())
    }

    /// Those that took part, in the lineup's order.
    pub fn engines(&self) -> Vec<&'a str> {
        let names = self.run.manifest.engines.iter().map(|engine| engine.name.as_str());
        names.filter(|name| self.results_of(name).next().is_some()).collect()
    }

    pub fn result(&self, engine: &str, level: u32) -> Option<&'a LevelResult> {
        self.results.iter().find(|result| result.engine == engine && result.level == level && result.valid)
    }

    pub fn results_of(&self, engine: &str) -> impl Iterator<Item = &'a LevelResult> {
        self.levels.iter().filter_map(move |level| self.result(engine, *level))
    }
}
