//! When requests start: the `[arrival]` table, and pauses between them.

use std::fmt;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::sweep::Sweep;
use crate::time::Period;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Arrival {
    /// By default `closed` with `users`, and `poisson` with a `rate`.
    pub process: Option<ArrivalProcess>,
    /// Requests a second, or conversations a second. A list is a sweep.
    pub rate: Option<Sweep<f64>>,
    /// Rates that follow each other within one level, in place of `rate`.
    pub stages: Vec<RateStage>,
    /// For `gamma`: the gaps' standard deviation over their mean. 1 is Poisson, and more is burstier.
    pub cv: Option<f64>,
    /// Users who each wait for their answer before they ask again. A list is a sweep.
    pub users: Option<Sweep<u32>>,
    /// Another name for `users`.
    #[serde(skip_serializing)]
    #[schemars(with = "Option<Sweep<u32>>")]
    pub concurrency: (),
    /// From the end of a user's answer to the next request.
    pub think_time: Option<Pause>,
    /// The users' first requests are spread evenly over this time.
    pub stagger: Option<Period>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Process")]
pub enum ArrivalProcess {
    Closed,
    Poisson,
    Constant,
    Gamma,
}

impl Arrival {
    pub fn process(&self) -> ArrivalProcess {
        self.process.unwrap_or(if self.users.is_some() { ArrivalProcess::Closed } else { ArrivalProcess::Poisson })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Stage")]
pub struct RateStage {
    pub duration: Period,
    pub rate: f64,
    /// The rate at the stage's end, which makes it a ramp.
    pub to: Option<f64>,
}

/// A duration, or a table that names a `dist`.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Pause {
    Fixed(Period),
    Random(RandomPause),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "dist", rename_all = "snake_case", deny_unknown_fields)]
pub enum RandomPause {
    Exponential { mean: Period },
    Uniform { min: Period, max: Period },
}

impl Default for Pause {
    fn default() -> Self {
        Pause::Fixed(Period::default())
    }
}

impl Pause {
    /// The inverse of the cumulative distribution function.
    pub fn quantile(self, quantile: f64) -> crate::time::Nanos {
        match self {
            Pause::Fixed(pause) => pause.0,
            Pause::Random(RandomPause::Exponential { mean }) => mean.0.times(-(1.0 - quantile).ln()),
            Pause::Random(RandomPause::Uniform { min, max }) => min.0 + (max.0 - min.0).times(quantile),
        }
    }
}

impl<'de> Deserialize<'de> for Pause {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Pause, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Pause;
            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(r#"a duration like "2s", or a table like { dist = "exponential", mean = "2s" }"#)
            }
            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Pause, E> {
                self.visit_str(&number.to_string())
            }
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Pause, E> {
                text.parse().map(Pause::Fixed).map_err(E::custom)
            }
            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Pause, A::Error> {
                match RandomPause::deserialize(MapAccessDeserializer::new(map))? {
                    RandomPause::Uniform { min, max } if min.0 > max.0 => {
                        Err(de::Error::custom("`min` is above `max`"))
                    }
                    pause => Ok(Pause::Random(pause)),
                }
            }
        }
        deserializer.deserialize_any(Visitor)
    }
}
