//! What every section of the report draws on.

use crate::findings::Findings;
use crate::model::Run;
use crate::report::chart::Colour;

#[derive(Clone, Copy)]
pub struct ReportInput<'a> {
    pub run: &'a Run,
    pub findings: &'a Findings,
}

impl<'a> ReportInput<'a> {
    pub fn label(self, level: u32) -> &'a str {
        self.run.manifest.level(level).map_or("", |level| &level.label)
    }

    /// The levels that measure speed, each sweep from its lightest load up.
    pub fn speed_levels(self) -> impl Iterator<Item = u32> + use<'a> {
        self.findings.scaling().iter().flat_map(|scaling| scaling.levels.iter().copied())
    }

    pub fn colour(self, engine: &str) -> Colour {
        self.run.manifest.engine_index(engine).map_or(Colour::Plain, Colour::Engine)
    }
}
