//! One value of a row, from CSV text or from JSON, and the numbers that people write in it.

use std::borrow::Cow;

use serde_json::Value;

use crate::model::{ContentId, Tokens};
use crate::workload::MAX_TOKENS;

#[derive(Clone, Copy)]
pub enum CellValue<'a> {
    Text(&'a str),
    /// Never a string or null.
    Json(&'a Value),
    /// CSV text that is not UTF-8. It still serves as an id.
    Undecodable(&'a [u8]),
}

/// What a comma between digits means, as far as the file's separator shows.
#[derive(Clone, Copy, PartialEq)]
pub enum CommaMeaning {
    Decimal,
    Unknown,
}

impl<'a> CellValue<'a> {
    pub fn from_text(text: &'a str) -> Option<CellValue<'a>> {
        let text = text.trim();
        (!text.is_empty()).then_some(CellValue::Text(text))
    }

    pub fn from_json(value: &'a Value) -> Option<CellValue<'a>> {
        match value {
            Value::Null => None,
            Value::String(text) => (!text.trim().is_empty()).then_some(CellValue::Text(text)),
            other => Some(CellValue::Json(other)),
        }
    }

    pub fn number(self, comma: CommaMeaning) -> Option<f64> {
        match self {
            CellValue::Json(value) => value.as_f64(),
            CellValue::Text(text) => number(text.trim(), comma),
            CellValue::Undecodable(_) => None,
        }
    }

    /// Exact even for a number that a float cannot hold, such as a time in nanoseconds.
    pub fn integer(self) -> Option<i64> {
        match self {
            CellValue::Json(value) => value.as_i64(),
            CellValue::Text(text) => text.parse().ok(),
            CellValue::Undecodable(_) => None,
        }
    }

    pub fn tokens(self, comma: CommaMeaning) -> Result<Tokens, &'static str> {
        let number = match self {
            CellValue::Text(text) => text.parse::<u32>().map(f64::from).ok().or_else(|| count(text.trim(), comma)),
            CellValue::Json(value) => value.as_f64(),
            CellValue::Undecodable(_) => None,
        };
        match number {
            None => Err("is not a number"),
            Some(number) if number < 0.0 => Err("is negative"),
            Some(number) if number.fract() != 0.0 => Err("is not a whole number"),
            Some(number) if number > MAX_TOKENS.into() => Err("is past the limit of 10,000,000 tokens"),
            Some(number) => Ok(number as Tokens),
        }
    }

    /// A number as itself, and anything else by its hash.
    pub fn id(self) -> u64 {
        match (self.integer(), self) {
            (Some(number), _) => number as u64,
            (None, CellValue::Text(text)) => ContentId::of_text(text).0,
            (None, CellValue::Undecodable(bytes)) => ContentId::of_bytes(bytes).0,
            (None, CellValue::Json(value)) => ContentId::of_text(&value.to_string()).0,
        }
    }

    /// Its JSON, or the list that its text holds.
    pub fn json(self) -> Option<Cow<'a, Value>> {
        match self {
            CellValue::Json(value) => Some(Cow::Borrowed(value)),
            CellValue::Text(text) => serde_json::from_str(text).ok().filter(Value::is_array).map(Cow::Owned),
            CellValue::Undecodable(_) => None,
        }
    }

    /// A JSON list, or its text with or without brackets and commas.
    pub fn ids(self) -> Option<Vec<u64>> {
        match self {
            CellValue::Json(value) => {
                value.as_array()?.iter().map(|id| CellValue::from_json(id).map(CellValue::id)).collect()
            }
            CellValue::Text(text) => Some(
                text.split(['[', ']', ',', ';', ' ']).filter_map(CellValue::from_text).map(CellValue::id).collect(),
            ),
            CellValue::Undecodable(_) => None,
        }
    }
}

/// Removes the spaces and marks that group digits, and converts full-width characters to ASCII.
fn plain_digits(text: &str) -> String {
    let narrow = |c: char| match c {
        '！'..='～' => char::from((u32::from(c) - u32::from('！')) as u8 + b'!'),
        other => other,
    };
    text.chars().map(narrow).filter(|c| !c.is_whitespace() && !['\'', '_'].contains(c)).collect()
}

fn number(text: &str, comma: CommaMeaning) -> Option<f64> {
    if let Ok(number) = text.parse::<f64>() {
        return number.is_finite().then_some(number);
    }
    let text = plain_digits(text);
    match (text.rfind('.'), text.rfind(',')) {
        (Some(point), Some(mark)) if point > mark => crate::text::decimal(&text.replace(',', "")),
        (Some(_), Some(_)) => text.replace('.', "").replace(',', ".").parse().ok(),
        (None, Some(_)) if comma == CommaMeaning::Decimal => text.replace(',', ".").parse().ok(),
        _ => crate::text::decimal(&text),
    }
    .filter(|number: &f64| number.is_finite())
}

/// Token counts are whole, so `1,234` and `1.234` both group thousands. Only `374.000` needs the file's convention.
fn count(text: &str, comma: CommaMeaning) -> Option<f64> {
    let text = plain_digits(text);
    let decimal_mark = if comma == CommaMeaning::Decimal { ',' } else { '.' };
    let groups: Vec<&str> = text.split([',', '.']).collect();
    let grouped =
        groups.len() > 1 && (1..=3).contains(&groups[0].len()) && groups[1..].iter().all(|group| group.len() == 3);
    let zero_fraction = text.strip_suffix("000").is_some_and(|rest| rest.ends_with(decimal_mark));
    if grouped && !zero_fraction && groups[0] != "0" { groups.concat().parse().ok() } else { number(&text, comma) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_counts_read_in_either_convention() {
        let read = |text, comma| CellValue::Text(text).tokens(comma);
        for text in
            ["1234", "1,234", "1.234", "1 234", "１２３４", "1234.0", "1234,00", "1,234.00", "1.234,00", "1.234e3"]
        {
            assert_eq!(
                (read(text, CommaMeaning::Decimal), read(text, CommaMeaning::Unknown)),
                (Ok(1234), Ok(1234)),
                "{text}"
            );
        }
        assert_eq!((read("2,000", CommaMeaning::Unknown), read("2.000", CommaMeaning::Unknown)), (Ok(2000), Ok(2)));
        assert_eq!((read("2,000", CommaMeaning::Decimal), read("2.000", CommaMeaning::Decimal)), (Ok(2), Ok(2000)));
        for text in ["-3", "1.5", "0.125", "many", "NaN", "1e99"] {
            assert!(read(text, CommaMeaning::Unknown).is_err(), "{text}");
        }
    }
}
