//! The run folder: how a run is stored as a manifest and Parquet tables, and read back.

mod answers;
mod build;
mod column;
mod folder;
mod from_journal;
mod gather;
mod ideal;
mod lock;
mod merge;
mod origin;
mod replayed;
mod rows;
mod spans;
mod table;

use std::collections::HashSet;

pub use build::build;
pub use folder::{Folder, file_name};
pub use from_journal::{JournalPosition, read_levels};
pub use gather::gather;
pub use lock::Access;
pub use merge::Shards;
pub use replayed::as_recording;
pub use rows::TokenRow;
pub use spans::keep_spans;
pub use table::{Table, Writer, read_all, read_batches};

use self::origin::check_one_run;
use crate::error::{Error, Result};
use crate::model::{Label, MetricRow, PassRow, Phase, RequestRow, Run, Span, Streams, TokenEvent};

/// A run folder's tokens and spans, which are read as they are needed.
struct Stored {
    folder: Folder,
    /// The ids of the requests that a resumed study abandoned. They have tokens, and are not in the run.
    abandoned: HashSet<Label>,
}

impl Streams for Stored {
    fn answers(
        &self,
        run: &Run,
        positions: Option<&[usize]>,
        visit: &mut dyn FnMut(usize, &[TokenEvent]),
    ) -> Result<()> {
        self.read_answers(run, positions, visit)
    }

    fn spans(&self, run: &Run, visit: &mut dyn FnMut(&PassRow, &[Span])) -> Result<()> {
        spans::read(&self.folder, run, visit)
    }
}

pub fn open(folder: &Folder) -> Result<Run> {
    let _span = tracing::info_span!("read tables").entered();
    let manifest = folder.read_manifest()?;
    check_one_run(folder)?;
    let passes = read_all(folder)?;
    let mut requests: Vec<RequestRow> = read_all(folder)?;
    let abandoned = requests.extract_if(.., |request| request.phase == Phase::Abandoned);
    let stored = Stored { folder: folder.clone(), abandoned: abandoned.map(|request| request.request_id).collect() };
    let mut metrics = Vec::new();
    read_batches(folder, |rows: &mut Vec<MetricRow>| {
        metrics.extend(rows.drain(..).filter(|row| row.name.is_some()));
        Ok(())
    })?;
    Ok(Run::new(folder.path.clone(), manifest, passes, requests, metrics, Box::new(stored)))
}

/// Opens a run that a user named, who may not know that it has no tables yet.
pub fn open_path(path: &std::path::Path) -> Result<Run> {
    let folder = Folder::open(path)?;
    open(&folder).map_err(|error| match folder.has_journal() {
        true => Error::input(format!("{} has no tables yet: it is still going, or it was killed", path.display()))
            .help("wait for it, or recover it with `abreast report`"),
        false => error,
    })
}
