//! A load that is one value, or a list of values with a level for each.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

/// One value, or a list of them with a level for each.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(transform = allow_text)]
pub enum Sweep<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> Sweep<T> {
    pub fn values(&self) -> &[T] {
        match self {
            Sweep::One(value) => std::slice::from_ref(value),
            Sweep::Many(values) => values,
        }
    }
}

impl<'de, T: Deserialize<'de> + FromStr> Deserialize<'de> for Sweep<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de> + FromStr> de::Visitor<'de> for Visitor<T> {
            type Value = Sweep<T>;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a number, or a list of numbers like [1, 8, 64]")
            }
            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Sweep<T>, E> {
                T::deserialize(number.into_deserializer()).map(Sweep::One)
            }
            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Sweep<T>, E> {
                T::deserialize(number.into_deserializer()).map(Sweep::One)
            }
            fn visit_f64<E: de::Error>(self, number: f64) -> Result<Sweep<T>, E> {
                T::deserialize(number.into_deserializer()).map(Sweep::One)
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Sweep<T>, E> {
                text.parse().map_err(E::custom)
            }
            fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Sweep<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items)).map(Sweep::Many)
            }
        }
        deserializer.deserialize_any(Visitor(PhantomData))
    }
}

/// A list may also be written as text, as in "1,4,16".
fn allow_text(schema: &mut schemars::Schema) {
    if let Some(serde_json::Value::Array(forms)) = schema.get_mut("anyOf") {
        forms.push(serde_json::json!({ "type": "string" }));
    }
}

/// Reads `4`, `1,4,16`, `1 4 16` and `[1, 4, 16]`.
impl<T: FromStr> FromStr for Sweep<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Sweep<T>, String> {
        let items = text.trim().trim_start_matches('[').trim_end_matches(']').split([',', ' ']);
        let items: Vec<&str> = items.filter(|item| !item.is_empty()).collect();
        let has_leading_zero = |item: &&str| item.len() > 1 && item.starts_with('0') && !item.contains('.');
        if items.len() > 1 && (items[0] == "0" || items[1..].iter().any(has_leading_zero)) {
            return Err(format!(
                "a comma separates the values of a list; write one number like 1000 or 0.5, not `{text}`"
            ));
        }
        let values: Option<Vec<T>> = items.iter().map(|item| item.parse().ok()).collect();
        let kind = if "0.5".parse::<T>().is_ok() { "number" } else { "whole number" };
        let values = values.filter(|values| !values.is_empty());
        let mut values = values.ok_or_else(|| format!("`{text}` is not a {kind}, or a list like 1,4,16"))?;
        Ok(if values.len() == 1 { Sweep::One(values.remove(0)) } else { Sweep::Many(values) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_with_commas_spaces_or_brackets() {
        for text in ["1,4,16", "1, 4, 16,", "1 4 16", "[1,4,16]"] {
            assert_eq!(text.parse::<Sweep<u32>>().unwrap().values(), [1, 4, 16], "{text}");
        }
        assert_eq!("0.5,2".parse::<Sweep<f64>>().unwrap().values(), [0.5, 2.0]);
    }

    #[test]
    fn a_comma_that_belongs_to_one_number_is_refused() {
        for text in ["1,000", "0,5", "1,05", "", ",", "four"] {
            assert!(text.parse::<Sweep<f64>>().is_err(), "{text}");
        }
    }
}
