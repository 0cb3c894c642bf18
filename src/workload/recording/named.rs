//! Columns that are named for a file that has a reader of its own. They replace what that reader found.

use super::cells::CommaMeaning;
use super::columns::ColumnLayout;
use super::fields::{RowField, named_columns, unknown_format_error};
use super::json::Object;
use super::object_rows::{NamedPaths, ObjectRow, texts};
use super::row::ReadResult;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::model::{Format, Reading};

const READ_AS_COLUMNS: &str = "name both recording.columns.input and .output to read it as plain columns";

pub struct NamedColumns {
    paths: NamedPaths,
    header: Vec<String>,
    layout: ColumnLayout,
}

impl NamedColumns {
    /// For a format in which a request is not one record.
    pub fn refuse(settings: &Settings, format: Format) -> Result<()> {
        named_columns(settings).first().map_or(Ok(()), |(_, name)| Err(does_not_apply(settings, name, format)))
    }

    /// None if there are none. A column of times changes the `reading`.
    pub fn find(settings: &Settings, sample: &[Object], reading: &mut Reading) -> Result<Option<NamedColumns>> {
        let named = named_columns(settings);
        if let Some((_, name)) = named.iter().find(|(field, _)| *field == RowField::Hashes) {
            return Err(does_not_apply(settings, name, reading.format));
        }
        if named.is_empty() && reading.format != Format::Openai {
            return Ok(None);
        }
        let paths = NamedPaths::of(settings);
        let mut sample = sample.to_vec();
        let header = paths.header(&mut sample);
        let layout = ColumnLayout::beside(reading.format, settings, &header, CommaMeaning::Unknown);
        let mut layout = layout.ok_or_else(|| unknown_format_error(settings, &header))?;
        let rows: Vec<ObjectRow> =
            sample.iter().map(|object| ObjectRow { object, header: &header, items: Vec::new() }).collect();
        layout.detect_units(settings, &rows, |column| Ok(texts(&rows, column).into_iter()))?;
        if layout.reading.has_times {
            reading.has_times = true;
            reading.time_unit = layout.reading.time_unit;
        }
        Ok((!layout.used_columns().is_empty()).then_some(NamedColumns { paths, header, layout }))
    }

    /// `entries` are those that were read from `record`.
    pub fn amend(&mut self, mut record: Object, entries: Vec<ReadResult>) -> Vec<ReadResult> {
        self.paths.unpack(&mut record);
        let cells = ObjectRow { object: &record, header: &self.header, items: Vec::new() };
        let amended = entries.into_iter().map(|entry| match entry {
            ReadResult::Row(row) => ReadResult::of(row.line, self.layout.amended(row, &cells)),
            other => other,
        });
        amended.collect()
    }
}

fn does_not_apply(settings: &Settings, name: &str, format: Format) -> Error {
    let cause = format!("the column `{name}` cannot be used in a file of {format}");
    Error::file("read", &settings.path, cause).help(format!("leave it out, or {READ_AS_COLUMNS}"))
}
