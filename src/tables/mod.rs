//! The run folder: its manifest and its Parquet tables. From here on it is the only input.

mod answers;
mod build;
mod column;
mod folder;
mod gather;
mod ideal;
mod lock;
mod manifest;
mod merge;
mod origin;
mod replayed;
mod rows;
mod spans;
mod table;

use std::collections::{HashMap, HashSet};

pub use build::build;
pub use folder::{Folder, file_name};
pub use gather::gather;
pub use ideal::{as_counted, prompt_pieces};
pub use lock::Access;
pub use manifest::{
    About, CALIBRATION, Caveat, FORMAT, LevelRecord, Manifest, Merged, Mode, RecordingRecord, Resume, Status,
};
pub use merge::Shards;
pub use replayed::as_recording;
pub use rows::{CachedSource, CountSource, Label, MetricRow, PassRow, RequestRow, ReuseRow, TokenRow};
pub use spans::keep_spans;
pub use table::{Table, Writer, read_all, read_batches};

use self::origin::check_one_run;
use crate::error::{Error, Result};

/// A run with its smaller tables in memory. Tokens are read as a stream.
pub struct Run {
    pub folder: Folder,
    pub manifest: Manifest,
    pub passes: Vec<PassRow>,
    /// In order of level, repeat, engine and time, without the abandoned ones.
    pub requests: Vec<RequestRow>,
    /// In order of time, and only the series that have a name of ours.
    pub metrics: Vec<MetricRow>,
    places: HashMap<Label, usize>,
    /// The ids of the requests that were left out of `requests`.
    abandoned: HashSet<Label>,
    /// The tokens of a run that was built in memory, each request's together. Such a run has no spans.
    tokens_in_memory: Option<Vec<TokenRow>>,
}

impl Run {
    pub fn open(folder: &Folder) -> Result<Run> {
        let _span = tracing::info_span!("read tables").entered();
        let manifest = folder.read_manifest()?;
        check_one_run(folder)?;
        let (passes, requests) = (read_all(folder)?, read_all(folder)?);
        let mut metrics = Vec::new();
        read_batches(folder, |rows: &mut Vec<MetricRow>| {
            metrics.extend(rows.drain(..).filter(|row| row.name.is_some()));
            Ok(())
        })?;
        Ok(Run::new(folder.clone(), manifest, passes, requests, metrics))
    }

    #[cfg(test)]
    pub fn in_memory(
        manifest: Manifest,
        passes: Vec<PassRow>,
        requests: Vec<RequestRow>,
        tokens: Vec<TokenRow>,
    ) -> Run {
        let run = Run::new(Folder::unlocked("memory".into()), manifest, passes, requests, Vec::new());
        Run { tokens_in_memory: Some(tokens), ..run }
    }

    fn new(
        folder: Folder,
        manifest: Manifest,
        passes: Vec<PassRow>,
        mut requests: Vec<RequestRow>,
        mut metrics: Vec<MetricRow>,
    ) -> Run {
        let abandoned = requests.extract_if(.., |request| request.phase == crate::plan::Phase::Abandoned);
        let abandoned = abandoned.map(|request| request.request_id).collect();
        ideal::sort(&mut requests);
        metrics.sort_by_key(|row| row.time_ns);
        let places = requests.iter().enumerate().map(|(place, request)| (request.request_id.clone(), place)).collect();
        Run { folder, manifest, passes, requests, metrics, places, abandoned, tokens_in_memory: None }
    }

    /// As a user names it, who may not know that it has no tables yet.
    pub fn at(path: &std::path::Path) -> Result<Run> {
        let folder = Folder::open(path)?;
        Run::open(&folder).map_err(|error| match folder.has_journal() {
            true => Error::input(format!("{} has no tables yet: it is still going, or it was killed", path.display()))
                .help("wait for it, or recover it with `abreast report`"),
            false => error,
        })
    }

    pub fn place_of(&self, request_id: &str) -> Option<usize> {
        self.places.get(request_id).copied()
    }

    /// The requests of the pass that `request` is in, itself included.
    pub fn peers_of(&self, request: &RequestRow) -> &[RequestRow] {
        let RequestRow { engine, level, repeat, .. } = request;
        self.requests_of(&PassRow { engine: engine.clone(), level: *level, repeat: *repeat, ..PassRow::default() }).1
    }

    /// One engine's requests in one repeat of one level, with the place of the first.
    pub fn requests_of(&self, pass: &PassRow) -> (usize, &[RequestRow]) {
        let order = |request: &RequestRow| {
            (request.level, request.repeat, &request.engine).cmp(&(pass.level, pass.repeat, &pass.engine))
        };
        let start = self.requests.partition_point(|request| order(request).is_lt());
        (start, &self.requests[start..][..self.requests[start..].partition_point(|request| order(request).is_eq())])
    }
}
