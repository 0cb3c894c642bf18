//! Detects the format of a recording whose rows are objects, as in JSON and Parquet, and reads it.

use serde_json::Value;

use super::cells::CommaMeaning;
use super::columns::ColumnLayout;
use super::conversations::ConversationReader;
use super::fields::unknown_format_error;
use super::json::{self, Object, Objects, ParsedObject, SAMPLE_ROWS, field};
use super::logs::reader::{ObjectFile, RecordReader, RecordRows, one_record};
use super::logs::values::{self, LogClock};
use super::named::NamedColumns;
use super::object_rows::{self, NamedPaths, ObjectRow, rows_of};
use super::{ReadResult, ReadResults, Settings, bodies, follow_ups, logs, vllm_bench, weka};
use crate::error::Result;
use crate::model::{Format, Reading};

/// Each call starts again from the first object.
type Open<'a> = &'a dyn Fn() -> Result<Objects>;

pub fn read(settings: &Settings, open: Open) -> Result<(Reading, ReadResults)> {
    let mut sample = json::sample(&settings.path, open()?)?;
    let header = NamedPaths::of(settings).header(&mut sample);
    let has = |name: &str| sample.iter().any(|object| field(object, name).is_some());
    let is_format = |format, is_detected: bool| settings.format.map_or(is_detected, |given| given == format);
    let has_named_lengths = settings.columns.input.is_some() && settings.columns.output.is_some();
    if has_named_lengths && settings.format.is_none() {
        return read_columns(settings, sample, open);
    }
    if is_format(Format::Weka, has("requests") && has("block_size")) {
        NamedColumns::refuse(settings, Format::Weka)?;
        return Ok((weka::reading(settings, &sample[0]), weka::entries(settings, 0, open()?)));
    }
    let layout = ColumnLayout::find(settings, &header, CommaMeaning::Unknown);
    let is_known_layout = layout.as_ref().is_some_and(|layout| layout.reading.format != Format::Columns);
    if !is_known_layout && let Some((reading, reader)) = ConversationReader::detect(settings, &sample) {
        // A list of messages that was named as the text is a conversation; other text is a prompt.
        if layout.is_none() || reading.format == Format::Wildchat {
            return read_records(settings, &sample, reading, reader, open()?);
        }
    }
    if layout.is_some() && settings.format != Some(Format::Aibrix) && settings.format != Some(Format::Openai) {
        return read_columns(settings, sample, open);
    }
    if is_format(Format::VllmBench, vllm_bench::is_result(&sample[0])) {
        NamedColumns::refuse(settings, Format::VllmBench)?;
        return vllm_bench::read(settings, &sample[0], open()?);
    }
    if is_format(Format::Aibrix, sample.iter().any(is_aibrix)) {
        let settings = Settings { format: Some(Format::Aibrix), ..settings.clone() };
        let requests = sample.into_iter().flat_map(aibrix_requests).collect();
        return read_columns(&settings, requests, &|| Ok(expanded(open()?, aibrix_requests)));
    }
    if let Some(log) = logs::detect(settings, &sample) {
        return logs::read_file(settings, log, sample, open()?);
    }
    if is_format(Format::Openai, sample.iter().any(bodies::is_request)) {
        let mut reading = bodies::reading_of_requests(&sample);
        reading.has_times &= settings.columns.time.is_none();
        let has_times = reading.has_times;
        let reader = move |line, request: &Object, _: &mut LogClock| {
            vec![ReadResult::of(line, bodies::request(line, request, has_times))]
        };
        return read_records(settings, &sample, reading, reader, open()?);
    }
    Err(unknown_format_error(settings, &header))
}

fn read_records(
    settings: &Settings,
    sample: &[Object],
    mut reading: Reading,
    reader: impl RecordReader + 'static,
    objects: Objects,
) -> Result<(Reading, ReadResults)> {
    let named = NamedColumns::find(settings, sample, &mut reading)?;
    let files = Box::new(std::iter::once(ObjectFile { name: None, objects }));
    Ok((reading, Box::new(RecordRows::new(files, one_record, Box::new(reader), LogClock::new(settings), named))))
}

fn read_columns(settings: &Settings, mut sample: Vec<Object>, open: Open) -> Result<(Reading, ReadResults)> {
    let named = NamedPaths::of(settings);
    let header = named.header(&mut sample);
    let layout = ColumnLayout::find(settings, &header, CommaMeaning::Unknown);
    let mut layout = layout.ok_or_else(|| unknown_format_error(settings, &header))?;
    let used = layout.used_columns();
    let rows: Vec<ObjectRow> =
        sample.iter().flat_map(|object| rows_of(object, &header, &used)).take(SAMPLE_ROWS).collect();
    layout.detect_units(settings, &rows, |column| {
        let (named, header) = (&named, &header);
        Ok(open()?.flatten().flat_map(move |(_, mut object)| {
            named.unpack(&mut object);
            object_rows::texts(&rows_of(&object, header, &[column]), column)
        }))
    })?;
    let reading = layout.reading;
    let entries = move |parsed: ParsedObject| match parsed {
        Ok((line, mut object)) => {
            named.unpack(&mut object);
            let rows = rows_of(&object, &header, &used);
            let entries = rows.iter().map(|row| layout.entry(line, row));
            match reading.format {
                Format::Abreast => entries.map(|entry| follow_ups::as_recorded(entry, &object)).collect(),
                _ => entries.collect(),
            }
        }
        Err(entry) => vec![entry],
    };
    Ok((reading, Box::new(open()?.flat_map(entries))))
}

fn expanded(objects: Objects, records: fn(Object) -> Vec<Object>) -> Objects {
    Box::new(objects.flat_map(move |parsed| match parsed {
        Ok((line, object)) => records(object).into_iter().map(|record| Ok((line, record))).collect(),
        Err(entry) => vec![Err(entry)],
    }))
}

/// AIBrix lists the requests of each moment.
fn is_aibrix(object: &Object) -> bool {
    let is_request = |request| ["prompt", "prompt_length"].iter().any(|key| values::has_key(request, key));
    field(object, "timestamp").is_some() && values::objects(object, &["requests"]).any(is_request)
}

fn aibrix_requests(mut moment: Object) -> Vec<Object> {
    let Some(mut requests) = values::take_objects(&mut moment, &["requests"]) else { return vec![moment] };
    for request in &mut requests {
        request.insert("timestamp".into(), field(&moment, "timestamp").cloned().unwrap_or(Value::Null));
    }
    requests
}
