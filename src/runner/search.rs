//! The search for the highest load that meets the SLO: double it until it misses, then halve the gap.

use std::ops::Range;

use super::{Runner, Step};
use crate::error::Result;
use crate::findings::capacity::Capacity;
use crate::model::Caveat;
use crate::plan::{Level, Load};

/// The search ends when the loads that pass and that miss are this close.
const CLOSE_ENOUGH: f64 = 1.1;

/// How far from its first loads it goes, up and down.
const REACH: (f64, f64) = (1024.0, 16.0);

impl Runner {
    /// Plays `levels`, and for each sweep among them that asks for a search, as many more as that takes.
    pub fn play_and_search(&mut self, levels: Range<usize>) -> Result<()> {
        self.play(levels.clone())?;
        let mut starts: Vec<Step> = levels.map(|level| self.step(level).clone()).collect();
        starts.retain(|step| step.level.workload.slo.search);
        starts.dedup_by(|a, b| a.level.workload.name == b.level.workload.name);
        starts.iter().try_for_each(|start| self.search(start))
    }

    fn search(&mut self, start: &Step) -> Result<()> {
        let name = start.level.workload.name.as_ref().unwrap_or(&start.experiment);
        let mut tried = Vec::new();
        loop {
            let (_, findings) = self.findings_so_far()?;
            let open = findings.capacity.iter().filter(|capacity| capacity.name == *name);
            let open =
                open.filter_map(|capacity| Some((capacity.engine.clone(), next_load(start.level.load, capacity)?)));
            // An engine that has dropped out would otherwise ask for the same load for ever.
            let open: Vec<(String, Load)> = open.filter(|wish| !tried.contains(wish)).collect();
            let Some((_, load)) = open.first().cloned() else { return Ok(()) };
            let wishes: Vec<_> = open.into_iter().filter(|(_, wanted)| *wanted == load).collect();
            let step = Step::unless_empty(&start.experiment, Level { load, ..start.level.clone() })
                .map_err(|error| error.about(&format!("the search could not plan {load}")))?;
            let only = Some(wishes.iter().map(|(engine, _)| engine.clone()).collect());
            tried.extend(wishes);
            match step {
                Some(step) => {
                    let added = self.add(vec![Step { only, ..step }])?;
                    self.play(added)?;
                }
                None => self.manifest.caveats.push(Caveat {
                    message: format!(
                        "the search of {name} stopped before {load}, where no request falls inside the window"
                    ),
                    remedy: "raise window.duration, or set window.requests".into(),
                }),
            }
        }
    }
}

fn next_load(first: Load, capacity: &Capacity) -> Option<Load> {
    let (start, as_load): (f64, fn(f64) -> Load) = match first {
        Load::Users(users) => (users.into(), |users| Load::Users(users as u32)),
        Load::Rate(rate) => (rate, Load::Rate),
        Load::Stages | Load::Recorded => return None,
    };
    let next = match (capacity.passing_load, capacity.failing_load) {
        (Some(passing), None) => Some(passing * 2.0).filter(|next| *next <= start * REACH.0),
        (None, Some(failing)) => Some(failing / 2.0).filter(|next| *next >= start / REACH.1),
        (Some(passing), Some(failing)) => (failing > passing * CLOSE_ENOUGH).then(|| passing.midpoint(failing)),
        (None, None) => None,
    };
    let known = [capacity.passing_load.map(as_load), Some(Load::Users(0))];
    next.map(as_load).filter(|next| !known.contains(&Some(*next)))
}
