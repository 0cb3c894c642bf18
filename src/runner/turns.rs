//! A run whose caller says which engine plays next. An engine is first launched for its first turn, and stays up until
//! the caller ends that turn, so that no launch is spent on a preflight alone.

use super::level_plan::LevelPlan;
use super::open_files;
use super::run::Runner;
use crate::engines::Sizing;
use crate::error::{Error, Result};
use crate::model::EngineRecord;

impl Runner {
    /// Adds these levels. Each engine has its own sizing for all of them.
    pub fn begin_turns(&mut self, plans: Vec<LevelPlan>, sizings: &[Sizing]) -> Result<()> {
        self.has_turns = true;
        self.context.waits_for_gpu_memory = true;
        self.context.progress.show_only_passes();
        for (handle, sizing) in self.handles.iter_mut().zip(sizings) {
            handle.fixed_sizing = Some(*sizing);
        }
        open_files::check(&plans, &self.handles, &self.manifest)?;
        plans.into_iter().try_for_each(|plan| self.register(plan))
    }

    /// Launches the engine if it is new to this kind of request, and checks that it can serve the level.
    pub fn check_turn(&mut self, engine: usize, level: usize) -> Result<()> {
        let plans = std::slice::from_ref(&self.levels[level]);
        let handle = &mut self.handles[engine];
        handle.preflight(plans, &self.context)?;
        handle.check_fit(plans).map_err(|error| Error::engine(error.to_string()))
    }

    /// False if the engine has dropped out.
    pub fn play_turn(&mut self, engine: usize, level: usize, repeat: u32) -> Result<bool> {
        let pass = self.pass(level, repeat);
        self.play_pass(&pass, &[engine])?;
        Ok(self.handles[engine].failure.is_none())
    }

    pub fn end_turn(&mut self, engine: usize) {
        self.handles[engine].stop_and_release_gpus(&self.context);
    }

    pub fn drop_out(&mut self, engine: usize, cause: Error) {
        self.handles[engine].drop_out(cause, &self.context);
    }

    pub fn engine(&self, engine: usize) -> &EngineRecord {
        &self.handles[engine].record
    }
}
