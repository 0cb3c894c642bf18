//! A timed recording, as a source.

use std::collections::BTreeMap;
use std::path::Path;

use super::observed::{Observed, SourceEngine, SourcePass};
use crate::engines::kind::Kind;
use crate::error::{Error, Result};
use crate::model::{Capacity, EngineRecord, Simulation};
use crate::predict::settings::{self, Assignment};
use crate::simulator::{Content, End, Job};
use crate::time::Nanos;
use crate::workload::recording::{Assumption, ReadResult, Recording, Row, Settings};

/// The fit simulates them a hundred times, so only the first rows of a longer recording are used.
const MAX_OUTPUT_TOKENS: u64 = 500_000;

pub fn read(settings: &Settings, kind: &Kind, simulation: &Simulation, was: &[Assignment]) -> Result<SourceEngine> {
    let recording = Recording::open(settings)?;
    let mut requests: Vec<Observed> = Vec::new();
    let mut tokens = 0;
    let mut out_of_order = 0;
    for entry in recording.entries() {
        match entry {
            ReadResult::Row(row) if tokens > MAX_OUTPUT_TOKENS => {
                // From here on, requests that are left out shared the engine.
                requests.iter_mut().for_each(|request| request.token_times.retain(|(_, time)| *time <= row.time));
                break;
            }
            ReadResult::Row(row) if row.unsendable().is_none() => {
                tokens += u64::from(row.output) + 20;
                let is_out_of_order = row
                    .detail
                    .as_ref()
                    .is_some_and(|detail| detail.assumed.contains(&Assumption::TokenTimesOutOfOrder));
                out_of_order += usize::from(is_out_of_order);
                requests.push(observe(&row, requests.len()));
            }
            ReadResult::Row(_) | ReadResult::Invalid(_) => {}
            ReadResult::Fatal(error) => return Err(error),
        }
    }
    if 2 * out_of_order > requests.len() {
        let error = Error::input(format!(
            "in most rows of {}, a token comes before the request's arrival",
            settings.path.display()
        ));
        return Err(
            error.help("the times of tokens count from the same moment as the arrivals, and not from each arrival")
        );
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
    Error::input(format!("{} has no times of first or last tokens after their arrivals, so no speed can be fitted to it", path.display())).help(
        "name a run or a timed recording first, and this file after it as the workload: `abreast run profile` makes such a run",
    )
}

fn observe(row: &Row, position: usize) -> Observed {
    let timing = row.detail.as_ref().and_then(|detail| detail.timing);
    let after_arrival = |time: Option<Nanos>| time.filter(|time| *time > Nanos::ZERO).map(|time| row.time + time);
    let last = after_arrival(timing.and_then(|timing| timing.last_token)).map(|time| (row.output - 1, time));
    // An answer that was not streamed has one time, which is that of its end.
    let first = after_arrival(timing.and_then(|timing| timing.first_token)).map(|time| (0, time));
    let first = first.filter(|(_, first)| last.is_none_or(|(token, last)| token > 0 && *first < last));
    let segments = row.segments();
    let pieces = segments.iter().map(|segment| (segment.content, segment.tokens));
    let content = Content::new(pieces, row.input, position as u64, None);
    Observed {
        job: Job { id: position as u32, content, input: row.input, output: row.output, slot: None },
        arrival: row.time,
        after: None,
        follows_any: false,
        began: None,
        token_times: first.into_iter().chain(last).collect(),
        cached_tokens: None,
        end: Some(End::Complete),
        output_tokens: row.output,
    }
}
