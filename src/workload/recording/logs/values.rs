//! The values in a log's records, whose keys each export spells in its own way.

use std::borrow::Cow;

use serde_json::Value;

use crate::model::{TimeUnit, Tokens};
use crate::time::Nanos;
use crate::workload::recording::cells::{CellValue, CommaMeaning};
use crate::workload::recording::dates::{TimestampParser, ambiguous_day_and_month};
use crate::workload::recording::json::Object;
use crate::workload::recording::settings::Settings;

/// Whether two keys differ only in letter case and punctuation, as `startTime` and `start_time` do.
fn is_same_key(first: &str, second: &str) -> bool {
    fn letters(key: &str) -> impl Iterator<Item = u8> {
        key.bytes().filter(u8::is_ascii_alphanumeric).map(|byte| byte.to_ascii_lowercase())
    }
    letters(first).eq(letters(second))
}

/// Whether it has the key, with or without a value.
pub fn has_key(object: &Object, name: &str) -> bool {
    object.keys().any(|key| is_same_key(key, name))
}

/// The value of the first of these keys that has one.
pub fn get<'a>(object: &'a Object, names: &[&str]) -> Option<&'a Value> {
    let spelled_otherwise = |name: &str| Some(object.iter().find(|(key, _)| is_same_key(key, name))?.1);
    let has_value = |value: &&Value| CellValue::from_json(value).is_some();
    names.iter().find_map(|name| object.get(*name).or_else(|| spelled_otherwise(name)).filter(has_value))
}

pub fn text<'a>(object: &'a Object, names: &[&str]) -> Option<&'a str> {
    get(object, names)?.as_str().map(str::trim)
}

pub fn id(object: &Object, names: &[&str]) -> Option<u64> {
    Some(CellValue::from_json(get(object, names)?)?.id())
}

pub fn number(object: &Object, names: &[&str]) -> Option<f64> {
    CellValue::from_json(get(object, names)?)?.number(CommaMeaning::Unknown)
}

pub fn is_true(object: &Object, name: &str) -> bool {
    get(object, &[name]).is_some_and(|value| {
        *value == true || value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case("true"))
    })
}

pub fn tokens(object: &Object, names: &[&str]) -> Result<Option<Tokens>, String> {
    let found = names.iter().find_map(|name| Some((name, CellValue::from_json(get(object, &[name])?)?)));
    found.map(|(name, cell)| cell.tokens(CommaMeaning::Unknown).map_err(|why| format!("`{name}` {why}"))).transpose()
}

/// A list or an object, also where it is stored as a string of JSON. Any other value is left as it is.
pub fn unpacked(value: &Value) -> Cow<'_, Value> {
    let json = value.as_str().filter(|text| text.trim_start().starts_with(['{', '[']));
    json.and_then(|text| serde_json::from_str(text).ok()).map_or(Cow::Borrowed(value), Cow::Owned)
}

/// The object under one of these keys; an empty one if there is none.
pub fn inner<'a>(object: &'a Object, names: &[&str]) -> Cow<'a, Object> {
    match get(object, names).map(unpacked) {
        Some(Cow::Borrowed(Value::Object(inner))) => Cow::Borrowed(inner),
        Some(Cow::Owned(Value::Object(inner))) => Cow::Owned(inner),
        _ => Cow::Owned(Object::new()),
    }
}

/// The objects in the list under one of these keys.
pub fn objects<'a>(object: &'a Object, names: &[&str]) -> impl Iterator<Item = &'a Object> + use<'a> {
    get(object, names).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_object)
}

/// Takes the objects out of the list under one of these keys. None if there is no such list.
pub fn take_objects(object: &mut Object, names: &[&str]) -> Option<Vec<Object>> {
    let is_named = |key: &str| names.iter().any(|name| is_same_key(key, name));
    let list = object.iter_mut().find_map(|(key, value)| value.as_array_mut().filter(|_| is_named(key)))?;
    Some(list.drain(..).filter_map(|item| if let Value::Object(item) = item { Some(item) } else { None }).collect())
}

/// Reads a log's times: dates, or Unix times whose magnitude shows their unit.
#[derive(Clone)]
pub struct LogClock {
    given_unit: Option<TimeUnit>,
    is_day_order_given: bool,
    dates: TimestampParser,
    /// That of the last time that was read. None for a date.
    pub unit: Option<TimeUnit>,
}

impl LogClock {
    pub fn new(settings: &Settings) -> LogClock {
        LogClock {
            given_unit: settings.time_unit,
            is_day_order_given: settings.day_first.is_some(),
            dates: TimestampParser::new(settings.day_first.unwrap_or(false)),
            unit: None,
        }
    }

    pub fn required(&mut self, object: &Object, names: &[&str]) -> Result<Nanos, String> {
        self.optional(object, names)?.ok_or_else(|| format!("`{}` is missing", names[0]))
    }

    pub fn optional(&mut self, object: &Object, names: &[&str]) -> Result<Option<Nanos>, String> {
        let cell = get(object, names).and_then(CellValue::from_json);
        cell.map(|cell| self.read(cell).map_err(|why| format!("`{}` {why}", names[0]))).transpose()
    }

    fn read(&mut self, cell: CellValue) -> Result<Nanos, &'static str> {
        let time = match (cell.number(CommaMeaning::Unknown), cell) {
            (Some(number), _) => {
                let unit = self.given_unit.or_else(|| TimeUnit::of_unix_times(&[number]));
                self.unit = Some(unit.ok_or("is not a Unix time; give its unit with recording.time_unit")?);
                unit.and_then(|unit| unit.read(cell, CommaMeaning::Unknown))
            }
            (None, CellValue::Text(text)) if !self.is_day_order_given && ambiguous_day_and_month(text).is_some() => {
                return Err("may have the day or the month first; set recording.day_first to true or false");
            }
            (None, CellValue::Text(text)) => self.dates.read(text),
            (None, _) => None,
        };
        time.ok_or("is not a time")
    }
}
