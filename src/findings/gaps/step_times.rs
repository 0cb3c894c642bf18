//! Each engine's decode step against the size of its batch.

use serde::Serialize;

use super::decode_steps::{DecodeSteps, StepTime};
use super::level_times::LevelTimes;
use super::time_split::Evidence;
use crate::model::Run;

#[derive(Clone, Debug, Serialize)]
pub struct StepTimes {
    pub engine: String,
    /// Levels of one case, whose requests have the same lengths.
    pub levels: Vec<u32>,
    /// With probes a step is a forward pass. Without, it is the time between two tokens, and its batch is the requests
    /// that were being answered.
    pub evidence: Evidence,
    pub steps: Vec<StepTime>,
}

pub fn find(run: &Run, times: &[LevelTimes]) -> Vec<StepTimes> {
    let case = |times: &LevelTimes| run.manifest.level(times.level).map(|level| (&level.experiment, &level.case));
    let mut groups: Vec<Vec<&LevelTimes>> = Vec::new();
    for level in times {
        match groups.iter_mut().find(|group| group[0].engine == level.engine && case(group[0]) == case(level)) {
            Some(group) => group.push(level),
            None => groups.push(vec![level]),
        }
    }
    let step_times = |group: &Vec<&LevelTimes>| {
        let is_probed =
            times.iter().filter(|other| case(other) == case(group[0])).all(|other| other.by_probes.is_some());
        let mut steps = DecodeSteps::default();
        for level in group {
            steps.merge(if is_probed { &level.best().steps } else { &level.by_client.steps });
        }
        StepTimes {
            engine: group[0].engine.clone(),
            levels: group.iter().map(|level| level.level).collect(),
            evidence: if is_probed { Evidence::Probes } else { Evidence::Client },
            steps: steps.by_batch(),
        }
    };
    groups.iter().map(step_times).filter(|found| !found.steps.is_empty()).collect()
}
