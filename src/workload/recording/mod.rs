//! Recordings: public traces, logs and the output of `abreast record`, read into rows in order of arrival.

mod assumptions;
mod bodies;
mod bytes;
mod calls;
mod cells;
mod columns;
mod conversations;
mod dates;
mod delimited;
mod deltas;
mod fields;
mod follow_ups;
mod json;
mod logged_text;
mod logs;
mod named;
mod object_rows;
mod objects;
mod order;
mod parquet;
mod paths;
mod prompt_cells;
mod recent;
mod request_prompt;
mod row;
mod settings;
mod tally;
mod token_times;
mod units;
mod vllm_bench;
mod weka;

use std::sync::Arc;

pub use assumptions::Assumption;
pub use logged_text::set_total_tokens;
pub use request_prompt::{MAX_MESSAGES, chat_prompt, unsent_options, unsent_parts};
pub use row::{Detail, InvalidRow, KnownPrompt, ReadResult, ReadResults, Row, leading};
pub use settings::{Breaks, Settings};
pub use tally::{MeanLatency, RecordedLatency, Tally};

use self::row::refuse_if_mostly_invalid;
use self::tally::SharedTally;
use crate::error::{Error, Result};
use crate::model::{Format, Reading};

/// Rows up to this many bytes are held in memory and sorted whole; a larger file is streamed.
const MAX_LOADED_BYTES: usize = 48 << 20;

/// A larger file that is far from sorted, such as a folder of sessions, is also held in memory, up to this size.
const MAX_UNSORTED_BYTES: usize = 2 << 30;

pub struct Recording {
    pub reading: Reading,
    settings: Settings,
    loaded: Option<Arc<LoadedRows>>,
    /// For a streamed file: the text of its first rows shows conversations, so all rows are searched for them.
    has_conversations: bool,
    tally: SharedTally,
}

#[derive(Default)]
struct LoadedRows {
    rows: Vec<Row>,
    invalid_rows: Vec<InvalidRow>,
    bytes: usize,
}

impl LoadedRows {
    /// Reads until the rows take `limit` bytes. Returns whether the file ended first.
    fn fill(&mut self, entries: &mut ReadResults, limit: usize) -> Result<bool> {
        while self.bytes <= limit {
            match entries.next() {
                Some(ReadResult::Row(row)) => {
                    self.bytes += row.bytes();
                    self.rows.push(row);
                }
                Some(ReadResult::Invalid(invalid_row)) => {
                    self.bytes += size_of::<InvalidRow>() + invalid_row.reason.len();
                    self.invalid_rows.push(invalid_row);
                }
                Some(ReadResult::Fatal(error)) => return Err(error),
                None => return Ok(true),
            }
        }
        Ok(false)
    }

    /// Sorts the rows and links their turns. Returns whether their text shows conversations.
    fn arrange(&mut self, reading: &Reading) -> bool {
        self.rows.sort_by_key(|row| row.time);
        // Where the turns are cut from one transcript, none can change what an earlier one sent.
        let is_transcript = matches!(reading.format, Format::Sharegpt | Format::Wildchat | Format::Mtbench);
        reading.has_messages && !is_transcript && follow_ups::find_in_rows(&mut self.rows)
    }
}

impl Recording {
    pub fn open(settings: &Settings) -> Result<Recording> {
        let (reading, mut entries) = read(settings)?;
        let mut loaded = LoadedRows::default();
        let is_whole = loaded.fill(&mut entries, MAX_LOADED_BYTES)?;
        refuse_if_mostly_invalid(&settings.path, loaded.rows.len(), &loaded.invalid_rows)?;
        if !is_whole && order::is_nearly_sorted(&loaded.rows) {
            let has_conversations = loaded.arrange(&reading);
            let tally = SharedTally::default();
            return Ok(Recording { reading, settings: settings.clone(), loaded: None, has_conversations, tally });
        }
        if !is_whole && !loaded.fill(&mut entries, MAX_UNSORTED_BYTES)? {
            let cause = "it is not in order of time, and past the limit of 2 GiB of rows that are sorted in memory";
            return Err(Error::file("read", &settings.path, cause).help("sort it by time, or take a part of it"));
        }
        Ok(Recording::in_memory(settings, reading, loaded))
    }

    /// For rows that were read some other way, such as an earlier run's.
    pub fn from_rows(settings: &Settings, reading: Reading, rows: Vec<Row>) -> Result<Recording> {
        refuse_if_mostly_invalid(&settings.path, rows.len(), &[])?;
        Ok(Recording::in_memory(settings, reading, LoadedRows { rows, ..LoadedRows::default() }))
    }

    fn in_memory(settings: &Settings, reading: Reading, mut loaded: LoadedRows) -> Recording {
        let has_conversations = loaded.arrange(&reading);
        let loaded = Some(Arc::new(loaded));
        Recording { reading, settings: settings.clone(), loaded, has_conversations, tally: SharedTally::default() }
    }

    pub fn is_streamed(&self) -> bool {
        self.loaded.is_none()
    }

    /// Every row in order of arrival; ties keep the file's order.
    pub fn entries(&self) -> ReadResults {
        self.tally.counting(calls::linked(self.sorted_entries()))
    }

    /// Of the rows that the longest pass so far has read.
    pub fn tally(&self) -> Tally {
        self.tally.get()
    }

    fn sorted_entries(&self) -> ReadResults {
        let Some(loaded) = self.loaded.clone() else {
            return match read(&self.settings) {
                Ok((_, entries)) if self.has_conversations => {
                    follow_ups::find_in_stream(Box::new(order::WindowSorter::new(entries)))
                }
                Ok((_, entries)) => Box::new(order::WindowSorter::new(entries)),
                Err(error) => Box::new(std::iter::once(ReadResult::Fatal(error))),
            };
        };
        let invalid_rows = loaded.invalid_rows.clone().into_iter().map(ReadResult::Invalid);
        Box::new(
            invalid_rows
                .chain((0..loaded.rows.len()).map(move |position| ReadResult::Row(loaded.rows[position].clone()))),
        )
    }
}

/// Chooses the reader by the file's content, since extensions are unreliable.
fn read(settings: &Settings) -> Result<(Reading, ReadResults)> {
    if settings.path.is_dir() {
        return logs::read_folder(settings)?.map_or_else(|| weka::read_folder(settings), Ok);
    }
    let head = bytes::head(&settings.path)?;
    if head.starts_with(b"PAR1") {
        return parquet::read(settings);
    }
    if head.starts_with(b"version https://git-lfs.github.com/spec/") {
        let error = Error::file("read", &settings.path, "this is a Git LFS pointer, and not the file itself");
        return Err(error.help("run `git lfs pull` in its repository, or download the file"));
    }
    if let Some(read) = delimited::read_as_objects(settings, &head) {
        return read;
    }
    match json::find_start(&head) {
        Some(start) => objects::read(settings, &|| json::objects(&settings.path, start)),
        None => delimited::read(settings, &head),
    }
}

#[cfg(test)]
mod tests;
