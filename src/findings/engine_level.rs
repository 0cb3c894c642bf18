//! The unit of analysis: all repeats of one level on one engine.

use std::collections::BTreeMap;

use super::sections::Sections;
use crate::model::{Label, LevelRole, PassRow, RequestRow, Run};

/// One engine's passes at one level.
pub struct EngineLevel<'a> {
    pub run: &'a Run,
    pub engine: &'a Label,
    pub level: u32,
    /// Each with its position among the run's passes.
    pub passes: Vec<(usize, &'a PassRow)>,
}

impl<'a> EngineLevel<'a> {
    /// By level, and then in the lineup's order.
    pub fn all(run: &'a Run) -> Vec<EngineLevel<'a>> {
        let mut engine_levels = BTreeMap::new();
        for (position, pass) in run.passes.iter().enumerate() {
            let key = (pass.level, run.manifest.engine_index(&pass.engine), &pass.engine);
            engine_levels
                .entry(key)
                .or_insert_with(|| EngineLevel { run, engine: &pass.engine, level: pass.level, passes: Vec::new() })
                .passes
                .push((position, pass));
        }
        engine_levels.into_values().collect()
    }

    /// Of every phase, each with its position among the run's requests.
    pub fn requests(&self) -> impl Iterator<Item = (usize, &'a RequestRow)> + Clone {
        self.passes.iter().flat_map(|(_, pass)| {
            let (first, requests) = self.run.requests_of(pass);
            (first..).zip(requests)
        })
    }

    pub fn measured(&self) -> impl Iterator<Item = &'a RequestRow> + Clone {
        self.requests().map(|(_, request)| request).filter(|request| request.is_measured())
    }

    pub fn role(&self) -> LevelRole {
        self.run.manifest.role(self.level)
    }

    pub fn sections(&self) -> Sections {
        let level = self.run.manifest.level(self.level);
        if level.is_some_and(|level| level.users.is_none() && !level.independent_repeats) {
            return Sections::QuarterOfEachRepeat;
        }
        Sections::for_repeats(self.passes.len())
    }

    /// The measured requests in order, each as its section and its position among the run's requests.
    pub fn sectioned(&self, sections: Sections) -> Vec<(usize, usize)> {
        let mut found = Vec::new();
        for (pass_index, (_, pass)) in self.passes.iter().enumerate() {
            let (first, requests) = self.run.requests_of(pass);
            let positions: Vec<usize> =
                (first..first + requests.len()).filter(|position| self.run.requests[*position].is_measured()).collect();
            for (rank, position) in positions.iter().enumerate() {
                let progress = (rank as f64 + 0.5) / positions.len() as f64;
                found.push((sections.index(pass_index, self.passes.len(), progress), *position));
            }
        }
        found
    }

    /// The passes that rates are taken from. An interrupted one has a shorter window, so it is used only where no
    /// complete one exists.
    pub fn counted_passes(&self) -> Vec<&'a PassRow> {
        let with_window = || self.passes.iter().map(|(_, pass)| *pass).filter(|pass| pass.window_seconds() > 0.0);
        let has_complete = with_window().any(|pass| pass.complete);
        with_window().filter(|pass| pass.complete || !has_complete).collect()
    }
}
