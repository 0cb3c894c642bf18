//! What the reader of a log implements, and the loop that gives it the records of its files.

use std::collections::VecDeque;

use super::values::{self, LogClock};
use crate::model::Format;
use crate::workload::recording::assumptions::Assumption;
use crate::workload::recording::json::{Object, Objects};
use crate::workload::recording::named::NamedColumns;
use crate::workload::recording::recent::RecentMap;
use crate::workload::recording::row::ReadResult;

pub struct LogFormat {
    pub format: Format,
    /// Whether an object at the top of a file is of this format.
    pub recognizes: fn(&Object) -> bool,
    /// The records in such an object, such as the spans in a batch.
    pub records: fn(Object) -> Vec<Object>,
    pub reader: fn() -> Box<dyn RecordReader>,
    /// A call spans several records, so no column can be named for it.
    pub is_transcript: bool,
}

pub trait RecordReader: Send {
    /// Gives the rows that this record completes.
    fn read(&mut self, line: u64, record: &Object, clock: &mut LogClock) -> Vec<ReadResult>;

    /// Gives the rows that were still open.
    fn end_file(&mut self) -> Vec<ReadResult> {
        Vec::new()
    }
}

impl<F: FnMut(u64, &Object, &mut LogClock) -> Vec<ReadResult> + Send> RecordReader for F {
    fn read(&mut self, line: u64, record: &Object, clock: &mut LogClock) -> Vec<ReadResult> {
        self(line, record, clock)
    }
}

pub fn one_record(object: Object) -> Vec<Object> {
    vec![object]
}

pub struct ObjectFile {
    /// None for the file that the user named.
    pub name: Option<String>,
    pub objects: Objects,
}

pub struct RecordRows {
    files: Box<dyn Iterator<Item = ObjectFile> + Send>,
    file: Option<ObjectFile>,
    records: fn(Object) -> Vec<Object>,
    reader: Box<dyn RecordReader>,
    clock: LogClock,
    named: Option<NamedColumns>,
    ready: VecDeque<ReadResult>,
    /// The parent of each span that is no call.
    pub plain_parents: RecentMap<u64>,
}

impl RecordRows {
    pub fn new(
        files: Box<dyn Iterator<Item = ObjectFile> + Send>,
        records: fn(Object) -> Vec<Object>,
        reader: Box<dyn RecordReader>,
        clock: LogClock,
        named: Option<NamedColumns>,
    ) -> RecordRows {
        RecordRows {
            files,
            file: None,
            records,
            reader,
            clock,
            named,
            ready: VecDeque::new(),
            plain_parents: RecentMap::default(),
        }
    }

    fn read(&mut self, line: u64, object: Object) -> Vec<ReadResult> {
        let mut entries = Vec::new();
        let pages = page_count(&object).filter(|pages| *pages > 1);
        for record in (self.records)(object) {
            let mut read = self.reader.read(line, &record, &mut self.clock);
            if read.is_empty()
                && let Some(parent) = values::id(&record, &["parentSpanId", "parent_id", "parentObservationId"])
                && let Some(span) = values::id(&record, &["spanId", "id"])
            {
                self.plain_parents.insert(span, parent);
            }
            for entry in &mut read {
                if let (ReadResult::Row(row), Some(pages)) = (entry, pages) {
                    row.detail.get_or_insert_default().assumed.push(Assumption::Pages(pages));
                }
            }
            entries.extend(match &mut self.named {
                Some(named) => named.amend(record, read),
                None => read,
            });
        }
        entries
    }
}

/// For one page of an API's answer.
fn page_count(object: &Object) -> Option<u32> {
    let count = |object: &Object| values::tokens(object, &["totalPages"]).unwrap_or_default();
    object.get("data")?;
    count(object).or_else(|| count(&values::inner(object, &["meta"])))
}

impl Iterator for RecordRows {
    type Item = ReadResult;

    fn next(&mut self) -> Option<ReadResult> {
        while self.ready.is_empty() {
            let mut file = self.file.take().or_else(|| self.files.next())?;
            let parsed = file.objects.next();
            let has_ended = parsed.is_none();
            let entries = match parsed {
                Some(Ok((line, object))) => self.read(line, object),
                Some(Err(entry)) => vec![entry],
                None => self.reader.end_file(),
            };
            self.ready.extend(entries.into_iter().map(|entry| entry.in_file(file.name.as_deref())));
            self.file = (!has_ended).then_some(file);
        }
        self.ready.pop_front()
    }
}
