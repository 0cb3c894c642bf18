//! The one Parquet writer and reader. A table is a struct; a column that an older file lacks reads as its default.

use std::fs::File;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::{FileReader, RowGroupReader, SerializedFileReader};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;

use super::folder::{Draft, Folder};
use crate::error::{Error, Result};
use crate::input::contain_panic;
use crate::time::Nanos;

const GROUP_ROWS: usize = 1 << 16;

/// No group that abreast wrote is larger in memory: it closes one with the first request that fills it.
const MOST_GROUP_BYTES: usize = 1 << 30;

pub trait Table: Clone + Default {
    const FILE: &str;
    fn schema() -> String;
    fn write_columns(rows: &[Self], group: &mut SerializedRowGroupWriter<File>) -> ParquetResult<()>;
    fn read_column(rows: &mut [Self], name: &str, group: &dyn RowGroupReader, place: usize) -> ParquetResult<()>;
}

macro_rules! table {
    ($(#[$about:meta])* $file:literal => $row:ident { $($(#[$doc:meta])* $name:ident: $type:ty,)* }) => {
        $(#[$about])*
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct $row { $($(#[$doc])* pub $name: $type,)* }

        $crate::tables::table::columns!($file => $row { $($name,)* });
    };
}

/// Makes a table of a struct that an earlier stage defines.
macro_rules! columns {
    ($file:literal => $row:ident { $($name:ident,)* }) => {
        impl $crate::tables::Table for $row {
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

            fn read_column(rows: &mut [Self], name: &str, group: &dyn parquet::file::reader::RowGroupReader, place: usize) -> parquet::errors::Result<()> {
                let depth = group.metadata().column(place).column_descr().max_def_level();
                match name {
                    $(stringify!($name) => $crate::tables::column::read(rows.iter_mut().map(|row| &mut row.$name), group.get_column_reader(place)?, depth),)*
                    _ => Ok(()),
                }
            }
        }
    };
}
pub(super) use {columns, table};

pub struct Writer<T> {
    draft: Draft,
    file: SerializedFileWriter<File>,
    rows: Vec<T>,
}

impl<T: Table> Writer<T> {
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
        let file = SerializedFileWriter::new(file, Arc::new(schema), Arc::new(properties.build()))
            .map_err(|cause| draft.failed(cause))?;
        Ok(Writer { draft, file, rows: Vec::new() })
    }

    /// Rows that are added together stay in one row group.
    pub fn add(&mut self, rows: impl IntoIterator<Item = T>) -> Result<()> {
        self.rows.extend(rows);
        if self.rows.len() >= GROUP_ROWS { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let written = self
            .file
            .next_row_group()
            .and_then(|mut group| T::write_columns(&self.rows, &mut group).and_then(|()| group.close()));
        self.rows.clear();
        written.map(drop).map_err(|cause| self.draft.failed(cause))
    }

    /// The file is on disk before it has its name, since the journal may go once it has.
    pub fn finish(mut self) -> Result<()> {
        if !self.rows.is_empty() {
            self.flush()?;
        }
        let file = self.file.into_inner().map_err(|cause| self.draft.failed(cause))?;
        file.sync_data().map_err(|cause| self.draft.failed(cause))?;
        self.draft.publish()
    }

    pub fn write_all(folder: &Folder, rows: impl IntoIterator<Item = T>) -> Result<()> {
        let mut writer = Writer::create(folder)?;
        rows.into_iter().try_for_each(|row| writer.add([row]))?;
        writer.finish()
    }
}

pub fn read_groups<T: Table>(folder: &Folder, each: impl FnMut(&mut Vec<T>)) -> Result<()> {
    read_some_groups(folder, |_| true, each)
}

/// Passes over each group whose `time_ns` is known to lie in a range that is not wanted.
pub fn read_some_groups<T: Table>(
    folder: &Folder,
    is_wanted: impl Fn(RangeInclusive<Nanos>) -> bool,
    mut each: impl FnMut(&mut Vec<T>),
) -> Result<()> {
    let path = folder.path.join(T::FILE);
    let failed = |cause: String| {
        Error::file("read", &path, cause)
            .help("restore it from a copy; it can be rebuilt only while the run's journal is there")
    };
    if !path.is_file() {
        return Err(failed("it is missing".into()));
    }
    let file = contain_panic(|| SerializedFileReader::try_from(path.as_path())).map_err(failed)?;
    let mut rows = Vec::new();
    let groups = file.metadata().row_groups().iter().enumerate();
    for (number, _) in groups.filter(|(_, group)| times_in(group).is_none_or(&is_wanted)) {
        let read = || {
            let group = file.get_row_group(number)?;
            let count = group.metadata().num_rows();
            if !(0..=(MOST_GROUP_BYTES / size_of::<T>()) as i64).contains(&count) {
                return Err(parquet::errors::ParquetError::General(format!("a row group claims {count} rows")));
            }
            rows.clear();
            rows.resize(count as usize, T::default());
            let name = |place: usize| {
                group.metadata().column(place).column_path().parts().first().cloned().unwrap_or_default()
            };
            (0..group.num_columns()).try_for_each(|place| T::read_column(&mut rows, &name(place), &*group, place))
        };
        contain_panic(read).map_err(failed)?;
        each(&mut rows);
    }
    Ok(())
}

fn times_in(group: &RowGroupMetaData) -> Option<RangeInclusive<Nanos>> {
    match group.columns().iter().find(|column| column.column_descr().name() == "time_ns")?.statistics()? {
        Statistics::Int64(times) => Some(Nanos(*times.min_opt()?)..=Nanos(*times.max_opt()?)),
        _ => None,
    }
}

pub fn read_all<T: Table>(folder: &Folder) -> Result<Vec<T>> {
    let mut all = Vec::new();
    read_groups(folder, |rows| all.append(rows))?;
    Ok(all)
}
