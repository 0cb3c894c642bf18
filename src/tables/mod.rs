//! The run folder: how a run is stored as a manifest and Parquet tables, and read back.

mod build;
mod column;
mod folder;
mod from_journal;
mod gather;
mod ideal;
mod lock;
mod merge;
mod open;
mod operators;
mod origin;
mod replayed;
mod rows;
mod run_writer;
mod spans;
mod stored;
mod table;

pub use build::build;
pub use folder::{Folder, file_name};
pub use from_journal::{JournalPosition, read_levels};
pub use gather::gather;
pub use lock::Access;
pub use merge::Shards;
pub use open::{open, open_during, open_path, scan_requests};
pub use replayed::as_recording;
pub use rows::TokenRow;
pub use run_writer::RunWriter;
pub use spans::keep_probed;
pub use table::{StoredRow, Writer, read_all, read_batches};
