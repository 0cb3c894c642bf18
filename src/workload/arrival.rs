//! When requests start: the `[arrival]` table, and pauses between them.

use std::fmt;
use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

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

/// One value, or a list of them with a level for each.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(untagged)]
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

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Sweep<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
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
            fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Sweep<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items)).map(Sweep::Many)
            }
        }
        deserializer.deserialize_any(Visitor(PhantomData))
    }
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
