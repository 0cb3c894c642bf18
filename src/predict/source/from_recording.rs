//! A timed recording, as a source.

use std::collections::BTreeMap;
use std::path::Path;

use super::observed::{Observed, SourceEngine, SourcePass};
use crate::engines::kind::Kind;
use crate::error::{Error, Result};
use crate::model::{Capacity, EngineRecord, Simulation};
use crate::predict::settings::{self, Assignment};
use crate::simulator::{Content, End, Job};
use crate::workload::recording::{ReadResult, Recording, Row, Settings};

/// The fit simulates them a hundred times, so only the first rows of a longer recording are used.
const MAX_OUTPUT_TOKENS: u64 = 500_000;

pub fn read(settings: &Settings, kind: &Kind, simulation: &Simulation, was: &[Assignment]) -> Result<SourceEngine> {
    let recording = Recording::open(settings)?;
    let mut requests: Vec<Observed> = Vec::new();
    let mut tokens = 0;
    for entry in recording.entries() {
        match entry {
            ReadResult::Row(row) if tokens > MAX_OUTPUT_TOKENS => {
                // From here on, requests that are left out shared the engine.
                requests.iter_mut().for_each(|request| request.token_times.retain(|(_, time)| *time <= row.time));
                break;
            }
            ReadResult::Row(row) if row.unsendable().is_none() => {
                tokens += u64::from(row.output) + 20;
                requests.push(observe(&row, requests.len()));
            }
            ReadResult::Row(_) | ReadResult::Invalid(_) => {}
            ReadResult::Fatal(error) => return Err(error),
        }
    }
    if requests.iter().all(|request| request.token_times.is_empty()) {
        return Err(untimed(&settings.path));
    }
    let (stated, mut assumed) = settings::of_source(simulation, Capacity::default(), &BTreeMap::new(), None);
    assumed.retain(|setting| was.iter().all(|given| given.setting != *setting));
    let settings = settings::applied(stated, was);
    let record = EngineRecord {
        name: kind.name.clone(),
        kind: kind.name.clone(),
        guide: kind.guide(),
        ..EngineRecord::default()
    };
    let passes = vec![SourcePass { level: None, settings, is_fresh: true, requests, probed: None }];
    Ok(SourceEngine { record, settings, assumed, passes })
}

fn untimed(path: &Path) -> Error {
    Error::input(format!("{} has no times of first or last tokens, so no speed can be fitted to it", path.display())).help(
        "name a run or a timed recording first, and this file after it as the workload: `abreast run profile` makes such a run",
    )
}

fn observe(row: &Row, position: usize) -> Observed {
    let timing = row.detail.as_ref().and_then(|detail| detail.timing);
    let first = timing.and_then(|timing| timing.first_token).map(|time| (0, row.time + time));
    let last = timing
        .and_then(|timing| timing.last_token)
        .map(|time| (row.output - 1, row.time + time))
        .filter(|(token, _)| *token > 0 || first.is_none());
    let segments = row.segments();
    let pieces = segments.iter().map(|segment| (segment.content, segment.tokens));
    let content = Content::new(pieces, row.input, position as u64, None);
    Observed {
        job: Job { id: position as u32, content, input: row.input, output: row.output },
        arrival: row.time,
        after: None,
        began: None,
        token_times: first.into_iter().chain(last).collect(),
        cached_tokens: None,
        end: Some(End::Complete),
        output_tokens: row.output,
    }
}
