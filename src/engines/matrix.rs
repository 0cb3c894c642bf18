//! `vary` in a lineup: an entry for each combination of its values.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::secrets;
use crate::text::count;

/// Each flag or variable with its values, in the order of the file.
#[derive(Clone, Debug, Default, JsonSchema)]
#[schemars(with = "std::collections::BTreeMap<String, Vec<VariedValue>>")]
pub struct Vary(Vec<(String, Vec<VariedValue>)>);

/// `true` gives a flag that takes no value, and `false` leaves the flag out.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, a number, true or false")]
pub enum VariedValue {
    Present(bool),
    Number(serde_json::Number),
    Text(String),
}

/// One entry of the matrix.
#[derive(Clone, Default)]
pub struct Combination {
    /// As in `parallel=2`, one for each key that has several values.
    pub labels: Vec<String>,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
}

/// A key of `vary`, and what is wrong with it.
pub struct VaryError {
    pub key: String,
    pub message: String,
    pub help: &'static str,
}

impl Vary {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(key, _)| key.as_str())
    }

    pub fn to_json(&self) -> serde_json::Map<String, serde_json::Value> {
        self.0.iter().map(|(key, values)| (key.clone(), serde_json::json!(values))).collect()
    }

    pub fn lists(&self) -> &[(String, Vec<VariedValue>)] {
        &self.0
    }

    /// `limit` is the most combinations.
    pub fn check(&self, limit: usize) -> Result<(), VaryError> {
        let size = self.0.iter().fold(1_usize, |size, (_, values)| size.saturating_mul(values.len()));
        for (key, values) in &self.0 {
            let refuse = |message: String, help| VaryError { key: key.clone(), message, help };
            if size > limit {
                let message = format!("`vary` gives {} combinations, and the limit is {}", count(size), count(limit));
                return Err(refuse(message, "remove some values, or vary a few flags at a time"));
            }
            check(key, values).map_err(|(message, help)| refuse(message, help))?;
        }
        Ok(())
    }

    /// The first key changes slowest.
    pub fn combinations(&self, limit: usize) -> Result<Vec<Combination>, VaryError> {
        self.check(limit)?;
        let mut combinations = vec![Combination::default()];
        for (key, values) in &self.0 {
            let extended = |combination: &Combination| {
                values.iter().map(|value| combination.with(key, value, values.len() > 1)).collect::<Vec<_>>()
            };
            combinations = combinations.iter().flat_map(extended).take(limit).collect();
        }
        Ok(combinations)
    }
}

fn is_flag(key: &str) -> bool {
    key.starts_with('-')
}

pub(super) fn check(key: &str, values: &[VariedValue]) -> Result<(), (String, &'static str)> {
    let is_variable = !key.is_empty() && key.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
    let mut seen = std::collections::HashSet::new();
    let repeated = values.iter().find(|value| !seen.insert(*value));
    if !(is_variable || is_flag(key)) || key.contains([' ', '=']) {
        let help = "write a flag with its dashes, like \"--parallel\", or a variable in capitals, like OMP_NUM_THREADS";
        Err((format!("`{key}` is neither a flag nor an environment variable"), help))
    } else if secrets::is_secret_name(key) {
        values.iter().for_each(|value| secrets::remember(&value.to_string()));
        Err((format!("`{key}` holds a secret, and varied values become engines' names"), "move it to `args` or `env`"))
    } else if values.is_empty() {
        Err((format!("`{key}` has no values"), "give a list like [2, 8]"))
    } else if let Some(value) = repeated {
        Err((format!("`{key}` has the value {value} twice"), "remove one of them"))
    } else if is_variable && values.contains(&VariedValue::Present(true)) {
        Err((format!("the variable {key} needs a value"), "write 1 or \"true\""))
    } else {
        Ok(())
    }
}

impl Combination {
    fn with(&self, key: &str, value: &VariedValue, is_labelled: bool) -> Combination {
        let mut combination = self.clone();
        match value {
            VariedValue::Present(false) => {}
            VariedValue::Present(true) => combination.args.push(key.to_owned()),
            _ if is_flag(key) => combination.args.extend([key.to_owned(), value.to_string()]),
            _ => combination.env.push((key.to_owned(), value.to_string())),
        }
        if is_labelled {
            combination.labels.push(format!("{}={value}", key.trim_start_matches('-')));
        }
        combination
    }
}

impl fmt::Display for VariedValue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            VariedValue::Present(is_present) => is_present.fmt(f),
            VariedValue::Number(number) => number.fmt(f),
            VariedValue::Text(text) => text.fmt(f),
        }
    }
}

impl<'de> Deserialize<'de> for Vary {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Vary, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Vary;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(r#"a table like { "--parallel" = [2, 8] }"#)
            }
            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Vary, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Vary)
            }
        }
        deserializer.deserialize_map(Visitor)
    }
}
