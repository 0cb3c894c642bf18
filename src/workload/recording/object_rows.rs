//! JSON objects as rows of cells, whose columns are paths.

use super::cells::CellValue;
use super::columns::RowCells;
use super::fields::{named_columns, normalized};
use super::json::Object;
use super::paths::{self, Found};
use super::settings::Settings;

pub struct ObjectRow<'a> {
    pub object: &'a Object,
    pub header: &'a [String],
    /// The item of each list that the row is in.
    pub items: Vec<usize>,
}

impl RowCells for ObjectRow<'_> {
    fn cell(&self, column: usize) -> Option<CellValue<'_>> {
        match paths::find(self.object, self.header.get(column)?, &self.items) {
            Found::Value(value) => CellValue::from_json(value),
            Found::List(_) | Found::Nothing => None,
        }
    }
}

/// One row, or one for each item where a column in use is in a list.
pub fn rows_of<'a>(object: &'a Object, header: &'a [String], used: &[usize]) -> Vec<ObjectRow<'a>> {
    let nested = used.iter().map(|column| header[*column].as_str()).filter(|path| path.contains(['.', '[']));
    let rows = paths::rows(object, &nested.collect::<Vec<_>>());
    rows.into_iter().map(|items| ObjectRow { object, header, items }).collect()
}

/// The paths in the settings.
pub struct NamedPaths(Vec<String>);

impl NamedPaths {
    pub fn of(settings: &Settings) -> NamedPaths {
        NamedPaths(named_columns(settings).into_iter().map(|(_, path)| path.to_owned()).collect())
    }

    pub fn unpack(&self, object: &mut Object) {
        self.0.iter().for_each(|path| paths::unpack(object, path));
    }

    /// Those that the sample has, and then the sample's own.
    pub fn header(&self, sample: &mut [Object]) -> Vec<String> {
        sample.iter_mut().for_each(|object| self.unpack(object));
        let listed = paths::listed(sample, normalized);
        let is_present = |path: &&String| sample.iter().any(|object| paths::is_present(object, path));
        let named = self.0.iter().filter(|path| !listed.contains(path)).filter(is_present);
        named.chain(&listed).cloned().collect()
    }
}

/// The cells of one column that are text.
pub fn texts(rows: &[ObjectRow], column: usize) -> Vec<String> {
    let text =
        |row: &ObjectRow| if let CellValue::Text(text) = row.cell(column)? { Some(text.to_owned()) } else { None };
    rows.iter().filter_map(text).collect()
}
