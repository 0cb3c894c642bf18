//! What every section of the report draws on.

use crate::findings::Findings;
use crate::model::Run;
use crate::report::chart::Colour;
use crate::report::wording::pools;

#[derive(Clone, Copy)]
pub struct ReportInput<'a> {
    pub run: &'a Run,
    pub findings: &'a Findings,
}

impl<'a> ReportInput<'a> {
    /// Above the figures of all engines.
    pub fn label(self, level: u32) -> String {
        pools::shared_label(self.run, level).unwrap_or_else(|| self.run.manifest.label(level))
    }

    /// Beside the figures of one engine.
    pub fn label_on(self, engine: &str, level: u32) -> String {
        pools::label_on(self.run, engine, level).unwrap_or_else(|| self.run.manifest.label(level))
    }

    /// The name of the sweep of these levels, above the figures of all engines.
    pub fn sweep_name(self, stored_name: &str, levels: &[u32]) -> String {
        let case = levels.first().and_then(|level| pools::shared_case(self.run, *level));
        case.unwrap_or_else(|| stored_name.to_owned())
    }

    /// The levels that measure speed, each sweep from its lightest load up.
    pub fn speed_levels(self) -> impl Iterator<Item = u32> + use<'a> {
        self.findings.scaling().iter().flat_map(|scaling| scaling.levels.iter().copied())
    }

    pub fn colour(self, engine: &str) -> Colour {
        self.run.manifest.engine_index(engine).map_or(Colour::Plain, Colour::Engine)
    }
}
