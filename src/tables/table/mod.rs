//! The one Parquet writer and reader. A table is a struct; a column that an older file lacks reads as its default.

use std::fs::File;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{KeyValue, RowGroupMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;

use super::column;
use super::folder::{Draft, Folder};
use crate::error::{Error, Result};
use crate::input::contain_panic;
use crate::model::Manifest;
use crate::time::Nanos;

/// A row group is closed once it has this many rows.
const GROUP_ROWS: usize = 1 << 16;

/// Rows are read this many at a time, few enough to stay in the CPU's cache while each column is filled in.
const READ_ROWS: usize = 1 << 11;

/// Rows that were added together are split at this many, since other readers hold a whole row group in memory.
const MAX_GROUP_ROWS: usize = 1 << 20;

/// The columns, of any table, that bound when a row's events happened.
const TIME_COLUMNS: [&str; 6] = ["time_ns", "start_ns", "due_ns", "sent_ns", "last_token_ns", "end_ns"];

/// The key in a file's metadata under which it names its run.
const RUN_KEY: &str = "abreast.run";

pub trait StoredRow: Clone + Default {
    const FILE: &str;
    fn schema() -> String;
    fn write_columns(rows: &[Self], group: &mut SerializedRowGroupWriter<File>) -> ParquetResult<()>;
    /// None for a column that this table does not have.
    fn column_reader(
        name: &str,
        group: &dyn RowGroupReader,
        position: usize,
    ) -> Option<ParquetResult<column::Reader<Self>>>;
}

/// Makes a table of a struct, with a column for each of the fields named.
macro_rules! columns {
    ($file:literal => $row:ident { $($name:ident,)* }) => {
        impl $crate::tables::StoredRow for $row {
            const FILE: &str = $file;

            fn schema() -> String {
                let row = Self::default();
                [$($crate::tables::column::Field::schema(&row.$name, stringify!($name))),*].join("\n")
            }

            fn write_columns(rows: &[Self], group: &mut parquet::file::writer::SerializedRowGroupWriter<std::fs::File>) -> parquet::errors::Result<()> {
                $(if let Some(column) = group.next_column()? {
                    $crate::tables::column::write(rows.iter().map(|row| &row.$name), column)?;
                })*
                Ok(())
            }

            fn column_reader(name: &str, group: &dyn parquet::file::reader::RowGroupReader, position: usize) -> Option<parquet::errors::Result<$crate::tables::column::Reader<Self>>> {
                match name {
                    $(stringify!($name) => Some($crate::tables::column::reader(group, position, |row: &mut Self| &mut row.$name)),)*
                    _ => None,
                }
            }
        }
    };
}
pub(super) use columns;

pub struct Writer<T> {
    draft: Draft,
    file: SerializedFileWriter<File>,
    rows: Vec<T>,
}

impl<T: StoredRow> Writer<T> {
    pub fn create(folder: &Folder) -> Result<Writer<T>> {
        let (draft, file) = folder.draft(T::FILE)?;
        let schema =
            parse_message_type(&format!("message row {{ {} }}", T::schema())).map_err(|cause| draft.failed(cause))?;
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_statistics_enabled(EnabledStatistics::None);
        // Times never repeat, but lie close together.
        for times in schema.get_fields().iter().map(|field| field.name()).filter(|name| name.ends_with("_ns")) {
            properties = properties
                .set_column_dictionary_enabled(times.into(), false)
                .set_column_encoding(times.into(), Encoding::DELTA_BINARY_PACKED)
                .set_column_statistics_enabled(times.into(), EnabledStatistics::Chunk);
        }
        // A page's values are buffered at 8 bytes each, and a list's lengths encode to as little as one bit each.
        let lengths = ["prefix_tokens", "list", "element"].map(String::from).to_vec();
        properties = properties.set_column_data_page_size_limit(lengths.into(), 1 << 15);
        let file = SerializedFileWriter::new(file, Arc::new(schema), Arc::new(properties.build()))
            .map_err(|cause| draft.failed(cause))?;
        Ok(Writer { draft, file, rows: Vec::new() })
    }

    /// A table of measurements. It names its run, so that it is not read along with another run's tables.
    pub fn of_run(folder: &Folder, manifest: &Manifest) -> Result<Writer<T>> {
        let mut writer = Writer::create(folder)?;
        let run = format!("{}-{}", i64::from(manifest.epoch.unix_ns), manifest.salt);
        writer.file.append_key_value_metadata(KeyValue::new(RUN_KEY.into(), run));
        Ok(writer)
    }

    /// Rows that are added together stay in one row group, unless they are too many for one.
    pub fn add(&mut self, rows: impl IntoIterator<Item = T>) -> Result<()> {
        for row in rows {
            self.rows.push(row);
            if self.rows.len() == MAX_GROUP_ROWS {
                self.flush()?;
            }
        }
        if self.rows.len() >= GROUP_ROWS { self.flush() } else { Ok(()) }
    }

    /// Writes the rows that wait if it has ever held a whole group, and frees their memory.
    pub fn flush_if_large(&mut self) -> Result<()> {
        if self.rows.capacity() >= GROUP_ROWS && !self.rows.is_empty() {
            self.flush()?;
        }
        self.rows.shrink_to_fit();
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let written = self
            .file
            .next_row_group()
            .and_then(|mut group| T::write_columns(&self.rows, &mut group).and_then(|()| group.close()));
        self.rows.clear();
        written.map(drop).map_err(|cause| self.draft.failed(cause))
    }

    /// Syncs the file before it renames it, since the journal may be removed right after.
    pub fn finish(mut self) -> Result<()> {
        if !self.rows.is_empty() {
            self.flush()?;
        }
        let file = self.file.into_inner().map_err(|cause| self.draft.failed(cause))?;
        file.sync_data().map_err(|cause| self.draft.failed(cause))?;
        self.draft.publish()
    }

    pub fn finish_with(mut self, rows: impl IntoIterator<Item = T>) -> Result<()> {
        rows.into_iter().try_for_each(|row| self.add([row]))?;
        self.finish()
    }

    pub fn write_all(folder: &Folder, rows: impl IntoIterator<Item = T>) -> Result<()> {
        Writer::create(folder)?.finish_with(rows)
    }
}

/// The error for a table that is damaged, or is not as abreast wrote it.
pub fn unreadable(folder: &Folder, file: &str, cause: impl std::fmt::Display) -> Error {
    Error::file("read", &folder.path.join(file), cause)
        .help("restore it from a copy; it can be rebuilt only while the run's journal is there")
}

fn open(folder: &Folder, file: &str) -> Result<SerializedFileReader<File>> {
    let path = folder.path.join(file);
    if !path.is_file() {
        return Err(unreadable(folder, file, "it is missing"));
    }
    contain_panic(|| SerializedFileReader::try_from(path.as_path())).map_err(|cause| unreadable(folder, file, cause))
}

/// The run that a table names as its own. None for an older table, and for one that another program rewrote.
pub fn run_of(folder: &Folder, file: &str) -> Result<Option<String>> {
    let table = open(folder, file)?;
    let mut metadata = table.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    Ok(metadata.find(|entry| entry.key == RUN_KEY).and_then(|entry| entry.value.clone()))
}

/// Which columns and row groups of a table are read.
pub struct ReadFilter<'a> {
    /// None for all. The others keep their defaults.
    pub columns: Option<&'a [&'a str]>,
    /// A row group is skipped if all its times are known to lie in a range for which this is false.
    pub has_times: &'a dyn Fn(RangeInclusive<Nanos>) -> bool,
}

impl<'a> ReadFilter<'a> {
    pub const WHOLE: ReadFilter<'static> = ReadFilter { columns: None, has_times: &|_| true };

    pub fn with_times(has_times: &'a dyn Fn(RangeInclusive<Nanos>) -> bool) -> ReadFilter<'a> {
        ReadFilter { columns: None, has_times }
    }
}

/// Gives all rows in order, a batch at a time, so that a row group of any size can be read.
pub fn read_batches<T: StoredRow>(folder: &Folder, each: impl FnMut(&mut Vec<T>) -> Result<()>) -> Result<()> {
    read_some_batches(folder, &ReadFilter::WHOLE, each)
}

/// As [`read_batches`], for only some columns or row groups.
pub fn read_some_batches<T: StoredRow>(
    folder: &Folder,
    filter: &ReadFilter,
    mut each: impl FnMut(&mut Vec<T>) -> Result<()>,
) -> Result<()> {
    let file = open(folder, T::FILE)?;
    let failed = |cause: String| unreadable(folder, T::FILE, cause);
    let mut rows = Vec::new();
    for (number, group) in file.metadata().row_groups().iter().enumerate() {
        if times_in(group).is_some_and(|times| !(filter.has_times)(times)) {
            continue;
        }
        let mut columns =
            contain_panic(|| column_readers::<T>(&*file.get_row_group(number)?, filter)).map_err(failed)?;
        let claimed = group.num_rows();
        let mut left = usize::try_from(claimed).map_err(|_| failed(format!("a row group claims {claimed} rows")))?;
        while left > 0 {
            rows.clear();
            rows.resize(left.min(READ_ROWS), T::default());
            left -= rows.len();
            contain_panic(|| columns.iter_mut().try_for_each(|read| read(&mut rows))).map_err(failed)?;
            each(&mut rows)?;
        }
    }
    Ok(())
}

fn column_readers<T: StoredRow>(
    group: &dyn RowGroupReader,
    filter: &ReadFilter,
) -> ParquetResult<Vec<column::Reader<T>>> {
    let mut readers = Vec::new();
    for (position, column) in group.metadata().columns().iter().enumerate() {
        let name = column.column_path().parts().first().map_or("", String::as_str);
        if filter.columns.is_none_or(|columns| columns.contains(&name)) {
            readers.extend(T::column_reader(name, group, position).transpose()?);
        }
    }
    if readers.is_empty() {
        return Err(ParquetError::General("it has none of this table's columns".into()));
    }
    Ok(readers)
}

/// Gives each chunk of consecutive rows that belong together, whole, wherever the row groups end.
pub fn read_chunks<T: StoredRow>(
    folder: &Folder,
    filter: &ReadFilter,
    belong_together: impl Fn(&T, &T) -> bool,
    mut each: impl FnMut(&mut [T]) -> Result<()>,
) -> Result<()> {
    // The last chunk of a batch waits here, since the next batch may continue it.
    let mut pending: Vec<T> = Vec::new();
    read_some_batches(folder, filter, |rows: &mut Vec<T>| {
        if let Some(last) = pending.last() {
            let continuing = rows.iter().take_while(|row| belong_together(last, row)).count();
            pending.extend(rows.drain(..continuing));
            if rows.is_empty() {
                return Ok(());
            }
            each(&mut pending)?;
        }
        let last_start = rows.windows(2).rposition(|pair| !belong_together(&pair[0], &pair[1]));
        pending = rows.split_off(last_start.map_or(0, |before| before + 1));
        rows.chunk_by_mut(&belong_together).try_for_each(&mut each)
    })?;
    if pending.is_empty() { Ok(()) } else { each(&mut pending) }
}

/// From the earliest to the latest time in a row group. None if the file's statistics do not say.
fn times_in(group: &RowGroupMetaData) -> Option<RangeInclusive<Nanos>> {
    let mut bounds = Vec::new();
    for column in group.columns().iter().filter(|column| TIME_COLUMNS.contains(&column.column_descr().name())) {
        let Statistics::Int64(times) = column.statistics()? else { return None };
        let is_all_null = times.null_count_opt() == u64::try_from(group.num_rows()).ok();
        if !is_all_null {
            bounds.extend([*times.min_opt()?, *times.max_opt()?]);
        }
    }
    Some(Nanos(*bounds.iter().min()?)..=Nanos(*bounds.iter().max()?))
}

pub fn read_all<T: StoredRow>(folder: &Folder) -> Result<Vec<T>> {
    let mut all = Vec::new();
    read_batches(folder, |rows| {
        all.append(rows);
        Ok(())
    })?;
    Ok(all)
}

#[cfg(test)]
mod tests;
