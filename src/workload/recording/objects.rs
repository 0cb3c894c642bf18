//! Detects the format of a recording whose rows are objects, as in JSON and Parquet, and reads it.

use serde_json::Map;

use super::cells::{CellValue, CommaMeaning};
use super::columns::{self, ColumnLayout, RowCells, normalized};
use super::json::{Object, ParsedObject, field};
use super::row::refuse_if_mostly_invalid;
use super::{ReadResult, ReadResults, Settings, bodies, follow_ups, weka};
use crate::error::Result;
use crate::model::{Format, Reading};

const SAMPLE_ROWS: usize = 1000;
const SAMPLE_BYTES: usize = 4 << 20;
const MAX_HEADER_KEYS: usize = 200;

/// Each call of `open` starts again from the first object.
pub fn read<I>(settings: &Settings, open: impl Fn() -> Result<I>) -> Result<(Reading, ReadResults)>
where
    I: Iterator<Item = ParsedObject> + Send + 'static,
{
    let sample = sample(settings, open()?)?;
    let header = header(&sample);
    let has = |name: &str| sample.iter().any(|object| field(object, name).is_some());
    let layout = ColumnLayout::find(settings, &header, CommaMeaning::Unknown);
    let is_format = |format, is_detected: bool| settings.format.map_or(is_detected, |given| given == format);
    if is_format(Format::Weka, has("requests") && has("block_size")) {
        return Ok((weka::reading(settings, &sample[0]), weka::entries(settings, 0, open()?)));
    }
    if is_format(Format::Sharegpt, has("conversations")) {
        return Ok(bodies::read_sharegpt(open()?));
    }
    if is_format(
        Format::Openai,
        layout.is_none() && settings.columns.input.is_none() && sample.iter().any(bodies::is_request),
    ) {
        return Ok(bodies::read_requests(&sample, open()?));
    }
    let mut layout = layout.ok_or_else(|| columns::unknown_format_error(settings, &header))?;
    let rows: Vec<ObjectRow> = sample.iter().map(|object| ObjectRow { object, header: &header }).collect();
    layout.detect_units(settings, &rows, |column| {
        let name = header[column].clone();
        Ok(open()?.filter_map(move |parsed| Some(field(&parsed.ok()?.1, &name)?.as_str()?.to_owned())))
    })?;
    let reading = layout.reading;
    let is_own_format = reading.format == Format::Abreast;
    let entry = move |parsed: ParsedObject| match parsed {
        Ok((line, object)) => {
            let entry = layout.entry(line, &ObjectRow { object: &object, header: &header });
            if is_own_format { follow_ups::as_recorded(entry, &object) } else { entry }
        }
        Err(entry) => entry,
    };
    Ok((reading, Box::new(open()?.map(entry))))
}

/// The first objects; at least one.
fn sample(settings: &Settings, parsed: impl Iterator<Item = ParsedObject>) -> Result<Vec<Object>> {
    let mut sample = Vec::new();
    let mut invalid_rows = Vec::new();
    let mut bytes = 0;
    for parsed in parsed.take(SAMPLE_ROWS) {
        match parsed {
            Ok((_, object)) => {
                bytes += serde_json::to_vec(&object).map_or(0, |text| text.len());
                sample.push(object);
            }
            Err(ReadResult::Fatal(error)) => return Err(error),
            Err(ReadResult::Invalid(invalid_row)) => invalid_rows.push(invalid_row),
            Err(ReadResult::Row(_)) => {}
        }
        if bytes > SAMPLE_BYTES {
            break;
        }
    }
    refuse_if_mostly_invalid(&settings.path, sample.len(), &invalid_rows)?;
    Ok(sample)
}

/// Every key of the sample, with those one level down as `usage.prompt_tokens`.
fn header(sample: &[Object]) -> Vec<String> {
    let mut header: Vec<String> = Vec::new();
    for (key, value) in sample.iter().flatten() {
        let inner = value.as_object().into_iter().flat_map(Map::keys).map(|inner| format!("{key}.{inner}"));
        for name in std::iter::once(key.clone()).chain(inner) {
            if header.len() < MAX_HEADER_KEYS
                && !header.contains(&name)
                && header.iter().all(|known| normalized(known) != normalized(&name))
            {
                header.push(name);
            }
        }
    }
    header
}

struct ObjectRow<'a> {
    object: &'a Object,
    header: &'a [String],
}

impl RowCells for ObjectRow<'_> {
    fn cell(&self, column: usize) -> Option<CellValue<'_>> {
        let name = self.header.get(column)?;
        let nested =
            || name.split_once('.').and_then(|(outer, inner)| field(field(self.object, outer)?.as_object()?, inner));
        CellValue::from_json(field(self.object, name).or_else(nested)?)
    }
}
