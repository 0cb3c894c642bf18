//! Opens a run folder as a run: all of it, or only what happened during some time.

use std::ops::RangeInclusive;
use std::path::Path;

use super::origin::check_one_run;
use super::stored::{LeftOut, StoredStreams};
use super::table::{ReadFilter, read_some_batches};
use super::{Folder, read_all};
use crate::error::{Error, Result};
use crate::model::{MetricRow, MetricStore, PassRow, Phase, RequestRow, Run};
use crate::time::Nanos;

/// What [`scan_requests`] reads: which request each is, when it ran, and how it ended.
const SCANNED_COLUMNS: [&str; 12] = [
    "engine",
    "level",
    "users",
    "request_id",
    "phase",
    "due_ns",
    "sent_ns",
    "last_token_ns",
    "end_ns",
    "output_tokens",
    "outcome",
    "model_load",
];

pub fn open(folder: &Folder) -> Result<Run> {
    let _span = tracing::info_span!("read tables").entered();
    let manifest = folder.read_manifest()?;
    check_one_run(folder)?;
    let passes = read_all(folder)?;
    let mut requests: Vec<RequestRow> = read_all(folder)?;
    let abandoned = requests.extract_if(.., |request| request.phase == Phase::Abandoned);
    let left_out = LeftOut::Abandoned(abandoned.map(|request| request.request_id).collect());
    let metrics = read_metrics(folder, &ReadFilter::WHOLE)?;
    let stored = StoredStreams { folder: folder.clone(), left_out };
    Ok(Run::new(folder.path.clone(), manifest, passes, requests, metrics, Box::new(stored)))
}

/// Opens a run that a user named.
pub fn open_path(path: &Path) -> Result<Run> {
    let folder = Folder::open(path)?;
    open(&folder).map_err(|error| unless_unfinished(&folder, error))
}

/// A run with only the passes, requests and metrics that overlap `times`. Reading it costs as much as those do,
/// however large the whole run is.
pub fn open_during(folder: &Folder, times: RangeInclusive<Nanos>) -> Result<Run> {
    let manifest = folder.read_manifest()?;
    let overlaps = |other: RangeInclusive<Nanos>| other.start() <= times.end() && other.end() >= times.start();
    let filter = ReadFilter::with_times(&overlaps);
    let mut requests = Vec::new();
    read_some_batches(folder, &filter, |rows: &mut Vec<RequestRow>| {
        requests.extend(rows.drain(..).filter(|request| request.phase != Phase::Abandoned && request.overlaps(&times)));
        Ok(())
    })?;
    let mut passes: Vec<PassRow> = read_all(folder)?;
    passes.retain(|pass| overlaps(pass.start_ns..=pass.end_ns) || requests.iter().any(|request| pass.holds(request)));
    let metrics = read_metrics(folder, &filter)?;
    let stored = StoredStreams { folder: folder.clone(), left_out: LeftOut::Unknown };
    Ok(Run::new(folder.path.clone(), manifest, passes, requests, metrics, Box::new(stored)))
}

/// Visits every request of a run that a user named, without keeping any. Only the fields of [`SCANNED_COLUMNS`] are set.
pub fn scan_requests(folder: &Folder, mut visit: impl FnMut(&RequestRow)) -> Result<()> {
    let filter = ReadFilter { columns: Some(&SCANNED_COLUMNS), ..ReadFilter::WHOLE };
    let visit_batch = |rows: &mut Vec<RequestRow>| {
        rows.iter().filter(|request| request.phase != Phase::Abandoned).for_each(&mut visit);
        Ok(())
    };
    folder.read_manifest()?;
    let scanned = check_one_run(folder).and_then(|()| read_some_batches(folder, &filter, visit_batch));
    scanned.map_err(|error| unless_unfinished(folder, error))
}

fn read_metrics(folder: &Folder, filter: &ReadFilter) -> Result<MetricStore> {
    // The engines' own names for their series are not part of a run in memory.
    let columns = ["engine", "time_ns", "name", "labels", "value", "increase", "rate"];
    let mut metrics = MetricStore::default();
    read_some_batches(folder, &ReadFilter { columns: Some(&columns), ..*filter }, |rows: &mut Vec<MetricRow>| {
        rows.iter().for_each(|row| metrics.add(row));
        Ok(())
    })?;
    Ok(metrics)
}

/// The user may not know that the run has no tables yet.
fn unless_unfinished(folder: &Folder, error: Error) -> Error {
    if !folder.has_journal() {
        return error;
    }
    Error::input(format!("{} has no tables yet: it is still going, or it was killed", folder.path.display()))
        .help("wait for it, or recover it with `abreast report`")
}
