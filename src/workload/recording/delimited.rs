//! CSV and similar files: separated by commas, semicolons, tabs or bars, perhaps with title rows above the header.

use std::io::BufRead;

use csv::{ByteRecord, ReaderBuilder};

use super::cells::{CellValue, CommaMeaning};
use super::columns::{ColumnLayout, RowCells};
use super::fields::{named_columns, unknown_format_error};
use super::json::{Object, Objects};
use super::{InvalidRow, ReadResult, ReadResults, Settings, bytes, logs, objects};
use crate::error::{Error, Result};
use crate::model::Reading;

const SEPARATORS: [u8; 4] = *b",;\t|";
const MAX_TITLE_LINES: usize = 100;
const SAMPLE_ROWS: usize = 1000;

impl RowCells for ByteRecord {
    fn cell(&self, column: usize) -> Option<CellValue<'_>> {
        let bytes = self.get(column)?;
        str::from_utf8(bytes).map_or(Some(CellValue::Undecodable(bytes.trim_ascii())), CellValue::from_text)
    }
}

#[derive(Clone, Copy)]
struct CsvHeader {
    line: usize,
    separator: u8,
    columns: usize,
}

struct Records {
    reader: csv::Reader<Box<dyn BufRead + Send>>,
    record_bytes: bytes::RecordBytes,
    header: CsvHeader,
    record: ByteRecord,
}

impl Records {
    fn open(settings: &Settings, header: CsvHeader) -> Result<Records> {
        let (mut bytes, record_bytes) = bytes::open(&settings.path)?;
        for _ in 0..header.line {
            bytes.skip_until(b'\n').map_err(|cause| Error::file("read", &settings.path, cause))?;
        }
        // With LF as the only line end, the reader's line count is right for CRLF files too; cells are trimmed.
        let mut builder = ReaderBuilder::new();
        builder.delimiter(header.separator).terminator(csv::Terminator::Any(b'\n')).has_headers(false).flexible(true);
        Ok(Records { reader: builder.from_reader(Box::new(bytes)), record_bytes, header, record: ByteRecord::new() })
    }

    /// Moves to the next row that is not empty, and returns the line on which it ends.
    fn advance(&mut self) -> csv::Result<Option<u64>> {
        while self.reader.read_byte_record(&mut self.record)? {
            if !self.record.as_slice().trim_ascii().is_empty() {
                self.record_bytes.reset();
                let first = self.record.position().map_or(0, csv::Position::line);
                let next = self.reader.position().line();
                return Ok(Some(self.header.line as u64 + first.max(next - 1)));
            }
        }
        Ok(None)
    }

    fn has_surplus_cells(&self) -> bool {
        self.record.iter().skip(self.header.columns).any(|cell| !cell.trim_ascii().is_empty())
    }

    fn owned(mut self) -> impl Iterator<Item = ByteRecord> {
        std::iter::from_fn(move || self.advance().ok()?.map(|_| self.record.clone()))
    }
}

fn surplus_cells(line: u64) -> ReadResult {
    let reason = "it has more cells than the header, as from an unquoted decimal comma".into();
    ReadResult::Invalid(InvalidRow { line, reason })
}

/// Reads the rows as objects, if the header is that of a log or a column's path leads into a cell of JSON.
pub fn read_as_objects(settings: &Settings, head: &[u8]) -> Option<Result<(Reading, ReadResults)>> {
    let leads_into = |name: &String| {
        let rests = named_columns(settings).into_iter().filter_map(|(_, path)| path.strip_prefix(name.as_str()));
        rests.into_iter().any(|rest| !name.is_empty() && rest.starts_with(['.', '[']))
    };
    let detection = Settings::default();
    let holds_objects = |names: &Vec<String>| {
        let keys: Object = names.iter().map(|name| (name.clone(), serde_json::Value::Null)).collect();
        logs::detect(&detection, &[keys]).is_some() || names.iter().any(leads_into)
    };
    let is_json = |names: &Vec<String>| names.iter().any(|name| name.contains(['{', '"', ':']));
    let mut candidates = possible_headers(head).into_iter().filter(|(_, names)| !is_json(names));
    let (header, names) = candidates.find(|(_, names)| names.len() > 1 && holds_objects(names))?;
    Some(objects::read(settings, &|| rows_as_objects(settings, header, names.clone())))
}

fn rows_as_objects(settings: &Settings, header: CsvHeader, names: Vec<String>) -> Result<Objects> {
    let path = settings.path.clone();
    let mut records = Some(Records::open(settings, header)?);
    Ok(Box::new(std::iter::from_fn(move || {
        let open = records.as_mut()?;
        Some(match open.advance().transpose()? {
            Ok(line) if open.has_surplus_cells() => Err(surplus_cells(line)),
            Ok(line) => {
                if str::from_utf8(open.record.as_slice()).is_err() {
                    crate::input::warn_of_undecodable_text(&path, line);
                }
                let cells = open.record.iter().map(|cell| String::from_utf8_lossy(cell.trim_ascii()).into());
                Ok((line, names.iter().cloned().zip(cells).collect()))
            }
            Err(cause) => {
                records = None;
                Err(ReadResult::Fatal(Error::file("read", &path, cause)))
            }
        })
    })))
}

pub fn read(settings: &Settings, head: &[u8]) -> Result<(Reading, ReadResults)> {
    let (mut layout, header) = find_header(settings, head)?;
    let sample: Vec<ByteRecord> = Records::open(settings, header)?.owned().take(SAMPLE_ROWS).collect();
    layout.detect_units(settings, &sample, |column| {
        let text = move |record: ByteRecord| record.get(column).map(|time| String::from_utf8_lossy(time).into_owned());
        Ok(Records::open(settings, header)?.owned().filter_map(text))
    })?;
    let reading = layout.reading;
    let path = settings.path.clone();
    let mut records = Some(Records::open(settings, header)?);
    let entries = std::iter::from_fn(move || {
        let open = records.as_mut()?;
        Some(match open.advance().transpose()? {
            Ok(line) if open.has_surplus_cells() => surplus_cells(line),
            Ok(line) => {
                if layout.has_undecodable_prompt(&open.record) {
                    crate::input::warn_of_undecodable_text(&path, line);
                }
                layout.entry(line, &open.record)
            }
            Err(cause) => {
                records = None;
                ReadResult::Fatal(Error::file("read", &path, cause))
            }
        })
    });
    Ok((reading, Box::new(entries)))
}

/// Each of the first lines, split by each separator.
fn possible_headers(head: &[u8]) -> Vec<(CsvHeader, Vec<String>)> {
    let mut headers = Vec::new();
    for (position, line) in String::from_utf8_lossy(head).split('\n').enumerate().take(MAX_TITLE_LINES) {
        for separator in SEPARATORS {
            let mut reader = ReaderBuilder::new().delimiter(separator).has_headers(false).from_reader(line.as_bytes());
            let Some(Ok(record)) = reader.records().next() else { continue };
            let names: Vec<String> = record.iter().map(|name| name.trim().to_owned()).collect();
            headers.push((CsvHeader { line: position + 1, separator, columns: names.len() }, names));
        }
    }
    headers
}

fn find_header(settings: &Settings, head: &[u8]) -> Result<(ColumnLayout, CsvHeader)> {
    let mut widest = Vec::new();
    for (header, names) in possible_headers(head) {
        let comma = if header.separator == b';' { CommaMeaning::Decimal } else { CommaMeaning::Unknown };
        if let Some(layout) = ColumnLayout::find(settings, &names, comma) {
            return Ok((layout, header));
        }
        if names.iter().filter(|name| !name.is_empty()).count() > widest.len() {
            widest = names;
        }
    }
    Err(match head {
        _ if head.trim_ascii().is_empty() => Error::file("read", &settings.path, "it is empty"),
        [b'P', b'K', 3, 4, ..] => {
            Error::file("read", &settings.path, "it is a spreadsheet or a zip archive").help("save it as CSV")
        }
        _ if head.contains(&0) => Error::file("read", &settings.path, "it is not text, gzip or Parquet"),
        _ => unknown_format_error(settings, &widest),
    })
}
