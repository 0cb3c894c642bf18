//! Distributions of lengths: how they are written, and what makes one valid.

use std::fmt;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::model::Tokens;
use crate::text::{count, figure, listed};

/// The longest prompt or answer.
pub const MAX_TOKENS: Tokens = 10_000_000;

/// The 95th percentile of the standard normal distribution.
const Z_95: f64 = 1.644_853_626_951_472;

/// A whole number, or a table that names a `dist`. Draws beyond `min` or `max` are set to that bound.
#[derive(Clone, Debug, JsonSchema)]
#[schemars(with = "LengthSyntax")]
pub struct Length {
    pub distribution: LengthDistribution,
    pub min: Tokens,
    pub max: Tokens,
    syntax: LengthSyntax,
}

#[derive(Clone, Debug)]
pub enum LengthDistribution {
    /// Every whole number from `min` to `max` is equally likely. A fixed length has `min` equal to `max`.
    Uniform,
    Normal {
        mean: f64,
        sd: f64,
    },
    LogNormal {
        median: f64,
        sigma: f64,
    },
    /// Each with its weight. A histogram is a mixture of uniform bins.
    Mixture(Vec<(f64, Length)>),
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "Written")]
enum LengthSyntax {
    Number(Tokens),
    DistributionTable(Box<DistributionTable>),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Dist {
    Fixed,
    Uniform,
    Normal,
    Lognormal,
    Histogram,
    Mixture,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Distribution")]
struct DistributionTable {
    dist: Dist,
    value: Option<Tokens>,
    mean: Option<f64>,
    #[serde(alias = "stddev", alias = "std")]
    sd: Option<f64>,
    median: Option<f64>,
    p95: Option<f64>,
    /// The standard deviation of a lognormal's logarithm.
    sigma: Option<f64>,
    /// A histogram's lengths, one for each weight.
    values: Option<Vec<Tokens>>,
    /// A histogram's bin edges, one more than its weights. A bin holds its lower edge; the last holds both.
    edges: Option<Vec<Tokens>>,
    weights: Option<Vec<f64>>,
    /// A mixture's distributions, one for each weight.
    parts: Option<Vec<Length>>,
    min: Option<Tokens>,
    max: Option<Tokens>,
}

impl Length {
    pub fn fixed(tokens: Tokens) -> Length {
        Length::between(tokens, tokens)
    }

    fn between(min: Tokens, max: Tokens) -> Length {
        Length { distribution: LengthDistribution::Uniform, min, max, syntax: LengthSyntax::Number(min) }
    }

    fn check_bounds(self) -> Result<Length, String> {
        match self {
            Length { min: 0, .. } | Length { max: 0, .. } => Err("a length is at least 1".into()),
            Length { min, max, .. } if min.max(max) > MAX_TOKENS => {
                Err(format!("{} is past the limit of {}", count(min.max(max)), count(MAX_TOKENS)))
            }
            Length { min, max, .. } if min > max => Err(format!("`min` ({min}) is above `max` ({max})")),
            length => Ok(length),
        }
    }
}

impl DistributionTable {
    fn into_length(self) -> Result<Length, String> {
        self.check_keys()?;
        let mut min = self.min.unwrap_or(1);
        let mut max = self.max.unwrap_or(MAX_TOKENS);
        let distribution = match self.dist {
            Dist::Fixed => {
                min = self.value.ok_or("a fixed length needs a `value`")?;
                max = min;
                LengthDistribution::Uniform
            }
            Dist::Uniform if self.min.is_some() && self.max.is_some() => LengthDistribution::Uniform,
            Dist::Uniform => return Err("a uniform length needs `min` and `max`".into()),
            Dist::Normal => LengthDistribution::Normal {
                mean: in_range("mean", self.mean, 1.0)?,
                sd: in_range("sd", self.sd, 0.0)?,
            },
            Dist::Lognormal => self.lognormal()?,
            Dist::Histogram => self.weighted(self.bins()?)?,
            Dist::Mixture => self.weighted(self.parts.clone().ok_or("a mixture needs `parts` and `weights`")?)?,
        };
        Length { distribution, min, max, syntax: LengthSyntax::DistributionTable(Box::new(self)) }.check_bounds()
    }

    /// Refuses a key of another distribution, which would otherwise be ignored silently.
    fn check_keys(&self) -> Result<(), String> {
        let allowed: &[&str] = match self.dist {
            Dist::Fixed => &["value"],
            Dist::Uniform => &["min", "max"],
            Dist::Normal => &["mean", "sd", "min", "max"],
            Dist::Lognormal => &["median", "p95", "sigma", "mean", "sd", "min", "max"],
            Dist::Histogram => &["values", "edges", "weights", "min", "max"],
            Dist::Mixture => &["parts", "weights", "min", "max"],
        };
        match self.given_keys().iter().skip(1).find(|(key, _)| !allowed.contains(&key.as_str())) {
            Some((key, _)) => {
                Err(format!("`{key}` does not belong to this distribution, which takes {}", listed(allowed)))
            }
            None => Ok(()),
        }
    }

    fn given_keys(&self) -> serde_json::Map<String, serde_json::Value> {
        let Ok(serde_json::Value::Object(mut fields)) = serde_json::to_value(self) else { return Default::default() };
        fields.retain(|_, value| !value.is_null());
        fields
    }

    fn lognormal(&self) -> Result<LengthDistribution, String> {
        match (self.median, self.p95, self.sigma, self.mean, self.sd) {
            (Some(_), Some(_), None, None, None) => {
                let median = in_range("median", self.median, 1.0)?;
                Ok(LengthDistribution::LogNormal {
                    median,
                    sigma: (in_range("p95", self.p95, median)? / median).ln() / Z_95,
                })
            }
            (Some(_), None, Some(_), None, None) => Ok(LengthDistribution::LogNormal {
                median: in_range("median", self.median, 1.0)?,
                sigma: in_range("sigma", self.sigma, 0.0)?,
            }),
            (None, None, None, Some(_), Some(_)) => {
                let mean = in_range("mean", self.mean, 1.0)?;
                let variance_factor = 1.0 + (in_range("sd", self.sd, 0.0)? / mean).powi(2);
                Ok(LengthDistribution::LogNormal {
                    median: mean / variance_factor.sqrt(),
                    sigma: variance_factor.ln().sqrt(),
                })
            }
            _ => Err("a lognormal length needs `median` and `p95`, `median` and `sigma`, or `mean` and `sd`".into()),
        }
    }

    fn bins(&self) -> Result<Vec<Length>, String> {
        match (&self.values, &self.edges) {
            (Some(values), None) => values.iter().map(|value| Length::fixed(*value).check_bounds()).collect(),
            (None, Some(edges)) if edges.is_sorted_by(|a, b| a < b) => {
                let top = |edge: Tokens| if Some(&edge) == edges.last() { edge } else { edge - 1 };
                edges.windows(2).map(|bin| Length::between(bin[0].max(1), top(bin[1]).max(1)).check_bounds()).collect()
            }
            (None, Some(_)) => Err("`edges` must rise from one to the next".into()),
            _ => Err("a histogram needs `weights`, and either `values` or `edges`".into()),
        }
    }

    fn weighted(&self, parts: Vec<Length>) -> Result<LengthDistribution, String> {
        let weights = self.weights.clone().unwrap_or_else(|| vec![1.0; parts.len()]);
        if weights.len() != parts.len() {
            return Err(format!("there are {} weights for {} choices; give one for each", weights.len(), parts.len()));
        }
        let total: f64 = weights.iter().sum();
        if weights.iter().any(|weight| *weight < 0.0) || !total.is_normal() {
            return Err("weights are 0 or more, and at least one is above 0".into());
        }
        Ok(LengthDistribution::Mixture(weights.iter().map(|weight| weight / total).zip(parts).collect()))
    }
}

fn in_range(key: &str, value: Option<f64>, min: f64) -> Result<f64, String> {
    match value {
        Some(value) if (min..=MAX_TOKENS.into()).contains(&value) => Ok(value),
        Some(value) => Err(format!("`{key}` is {value}; it must be from {} to {}", figure(min), count(MAX_TOKENS))),
        None => Err(format!("this distribution needs `{key}`")),
    }
}

impl<'de> Deserialize<'de> for Length {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Length, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Length;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(r#"a whole number, or a table like { dist = "uniform", min = 64, max = 256 }"#)
            }
            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Length, E> {
                self.visit_u64(number.max(0) as u64)
            }
            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Length, E> {
                Length::fixed(number.try_into().unwrap_or(Tokens::MAX)).check_bounds().map_err(E::custom)
            }
            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Length, A::Error> {
                DistributionTable::deserialize(MapAccessDeserializer::new(map))?
                    .into_length()
                    .map_err(de::Error::custom)
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}

impl Serialize for Length {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.syntax {
            LengthSyntax::Number(number) => number.serialize(serializer),
            LengthSyntax::DistributionTable(table) => table.given_keys().serialize(serializer),
        }
    }
}

impl fmt::Display for Length {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let LengthSyntax::DistributionTable(table) = &self.syntax else { return self.min.fmt(f) };
        let plain = |value: &serde_json::Value| {
            value.as_f64().map_or_else(|| value.to_string().replace('"', ""), |n| n.to_string())
        };
        let fields: Vec<String> =
            table.given_keys().iter().map(|(key, value)| format!("{key} {}", plain(value))).collect();
        f.write_str(fields.join(", ").trim_start_matches("dist "))
    }
}
