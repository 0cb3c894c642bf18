//! Recordings: public traces, logs and the output of `abreast record`, read into rows in order of arrival.

mod bodies;
mod bytes;
mod cells;
mod columns;
mod dates;
mod delimited;
mod follow_ups;
mod json;
mod objects;
mod order;
mod parquet;
mod request_prompt;
mod row;
mod settings;
mod weka;

use std::sync::Arc;

pub use request_prompt::{MAX_MESSAGES, chat_prompt};
pub use row::{Detail, InvalidRow, KnownPrompt, ReadResult, ReadResults, Row};
pub use settings::{Breaks, Settings};

use self::row::refuse_if_mostly_invalid;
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
        // ShareGPT's turns are cut from one transcript, so none can change what an earlier one sent.
        reading.has_messages && reading.format != Format::Sharegpt && follow_ups::find_in_rows(&mut self.rows)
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
            return Ok(Recording { reading, settings: settings.clone(), loaded: None, has_conversations });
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
        Recording { reading, settings: settings.clone(), loaded: Some(Arc::new(loaded)), has_conversations }
    }

    pub fn is_streamed(&self) -> bool {
        self.loaded.is_none()
    }

    /// Every row in order of arrival; ties keep the file's order.
    pub fn entries(&self) -> ReadResults {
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
        return weka::read_folder(settings);
    }
    let head = bytes::head(&settings.path)?;
    if head.starts_with(b"PAR1") {
        return parquet::read(settings);
    }
    match json::find_start(&head) {
        Some(start) => objects::read(settings, || json::objects(&settings.path, start)),
        None => delimited::read(settings, &head),
    }
}

#[cfg(test)]
mod tests;
