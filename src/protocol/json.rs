//! JSON values that several protocols have, read without allocating where the hot path needs that.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

/// A parsed `Value` takes forty times the memory of its text, so larger texts are not parsed into one.
const MAX_VALUE_BYTES: usize = 1 << 18;

/// A count, written as any JSON number.
#[derive(Clone, Copy, Deserialize)]
#[serde(transparent)]
pub struct Count(f64);

impl Count {
    /// None for -1 and the like, which servers send where they have no count.
    pub fn get(self) -> Option<u32> {
        (0.0..=f64::from(i32::MAX)).contains(&self.0).then_some(self.0 as u32)
    }
}

/// A value that is left as JSON text. For most events it only matters whether the value is there.
#[derive(Clone, Copy, Deserialize)]
#[serde(transparent)]
pub struct Raw<'a>(#[serde(borrow)] &'a RawValue);

impl<'a> Raw<'a> {
    pub fn json(self) -> &'a str {
        self.0.get()
    }

    /// None for an empty string, list or object, and for `false`.
    pub fn non_empty(self) -> Option<Self> {
        let json = self.json();
        let is_empty_container = json.starts_with(['[', '{']) && json[1..json.len() - 1].trim().is_empty();
        (!is_empty_container && json != "\"\"" && json != "false").then_some(self)
    }

    /// A string's text, or any other value's JSON.
    pub fn text(self) -> String {
        serde_json::from_str(self.json()).unwrap_or_else(|_| self.json().to_owned())
    }

    /// The length of a list, and 0 for any other value.
    pub fn item_count(self) -> u32 {
        serde_json::from_str::<Vec<IgnoredAny>>(self.json()).map_or(0, |items| items.len() as u32)
    }

    pub fn number(self) -> Option<f64> {
        self.json().parse().ok()
    }

    /// None for any value but a count.
    pub fn count(self) -> Option<u32> {
        Count(self.number()?).get()
    }
}

/// None if `json` is invalid or too large.
pub fn parse_small(json: &str) -> Option<Value> {
    if json.len() > MAX_VALUE_BYTES {
        return None;
    }
    serde_json::from_str(json).ok()
}

/// The text of a message's `content`, which is a string or a list of parts.
pub fn content_text(content: &Value) -> String {
    match content {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(|part| content_text(part.get("text").unwrap_or(part))).collect(),
        other => other.to_string(),
    }
}
