//! The groups and tracks of a timeline, in the order in which they are shown.

use std::collections::BTreeMap;
use std::io;

use super::lanes::{LaneAllocator, time_of};
use super::selection::Selection;
use super::trace::{Trace, Track};
use crate::model::Run;

pub const MORE_LANES: &str = "more client lanes";
pub const CALLS: &str = "calls inside the engine";
pub const METRICS: &str = "metrics over time";

/// The rest are in a group that can be collapsed, so that one engine's lanes do not push the next off the screen.
const MAX_UNGROUPED_LANES: usize = 5;

pub struct Layout<'a> {
    pub engines: Vec<EngineTracks<'a>>,
    /// The lane of each selected request, by its position.
    pub lanes: BTreeMap<usize, Track>,
}

/// Perfetto hides those that stay empty.
pub struct EngineTracks<'a> {
    pub name: &'a str,
    pub levels: Track,
    pub batches: Track,
    pub calls: Track,
    pub metrics: Track,
}

impl<'a> Layout<'a> {
    pub fn write(run: &'a Run, selection: &Selection, trace: &mut Trace) -> io::Result<Layout<'a>> {
        let mut groups = Vec::new();
        for name in shown_engines(run, selection) {
            let is_simulated = run.manifest.engine(name).is_some_and(|engine| engine.simulated);
            let title =
                if is_simulated { format!("{name} ({})", run.manifest.simulated_word()) } else { name.to_owned() };
            groups.push((name, trace.top_group(&title)?));
        }
        let mut layout = Layout { engines: Vec::new(), lanes: BTreeMap::new() };
        for (name, group) in groups {
            let (levels, batches);
            match selection.focus {
                // Its batches explain a request best, and there may be dozens of other lanes.
                Some(focus) => {
                    let lane = trace.slice_track(group, &format!("request {}", run.requests[focus].request_id))?;
                    layout.lanes.insert(focus, lane);
                    batches = trace.slice_track(group, "batches")?;
                    layout.add_lanes(run, selection, name, group, trace)?;
                    levels = trace.slice_track(group, "levels")?;
                }
                None => {
                    levels = trace.slice_track(group, "levels")?;
                    layout.add_lanes(run, selection, name, group, trace)?;
                    batches = trace.slice_track(group, "batches")?;
                }
            }
            let calls = trace.group(group, CALLS)?;
            let metrics = trace.group(group, METRICS)?;
            layout.engines.push(EngineTracks { name, levels, batches, calls, metrics });
        }
        Ok(layout)
    }

    fn add_lanes(
        &mut self,
        run: &Run,
        selection: &Selection,
        engine: &str,
        mut group: Track,
        trace: &mut Trace,
    ) -> io::Result<()> {
        let mut positions = selection.requests.clone();
        positions.retain(|position| *run.requests[*position].engine == *engine && selection.focus != Some(*position));
        positions.sort_by_key(|position| run.requests[*position].start());
        let mut allocator = LaneAllocator::default();
        let lanes: Vec<usize> =
            positions.iter().map(|position| allocator.take(time_of(&run.requests[*position]))).collect();
        let mut tracks = Vec::new();
        for lane in 0..allocator.count() {
            if lane == MAX_UNGROUPED_LANES {
                group = trace.group(group, MORE_LANES)?;
            }
            tracks.push(trace.slice_track(group, &format!("client lane {}", lane + 1))?);
        }
        self.lanes.extend(positions.into_iter().zip(lanes.into_iter().map(|lane| tracks[lane])));
        Ok(())
    }

    pub fn engine(&self, name: &str) -> Option<&EngineTracks<'a>> {
        self.engines.iter().find(|engine| engine.name == name)
    }
}

/// Perfetto could put another engine above a request's own, so a request's timeline has no other.
fn shown_engines<'a>(run: &'a Run, selection: &Selection) -> Vec<&'a str> {
    match selection.focus {
        Some(focus) => vec![&run.requests[focus].engine],
        None => run.manifest.engines.iter().map(|engine| engine.name.as_str()).collect(),
    }
}
