//! Times and durations: the system clocks, and the syntax of durations in files and flags.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;
use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use rustix::time::{ClockId, clock_gettime};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A duration, or a time since some epoch. Arithmetic saturates, since a stored time may be corrupt.
///
/// It is packed so that an `Option` of it takes 9 bytes and not 16. A run holds a dozen of those for each request.
#[repr(C, packed)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "i64", into = "i64")]
pub struct Nanos(pub i64);

impl From<i64> for Nanos {
    fn from(nanoseconds: i64) -> Nanos {
        Nanos(nanoseconds)
    }
}

impl From<Nanos> for i64 {
    fn from(time: Nanos) -> i64 {
        time.0
    }
}

impl Nanos {
    pub const ZERO: Nanos = Nanos(0);
    pub const NEVER: Nanos = Nanos(i64::MAX);

    pub const fn millis(count: i64) -> Nanos {
        Nanos(count * 1_000_000)
    }

    pub const fn secs(count: i64) -> Nanos {
        Nanos(count * 1_000_000_000)
    }

    pub fn from_secs(seconds: f64) -> Nanos {
        Nanos((seconds * 1e9).round() as i64)
    }

    pub fn as_secs(self) -> f64 {
        self.0 as f64 / 1e9
    }

    pub fn as_millis(self) -> f64 {
        self.0 as f64 / 1e6
    }

    pub fn as_micros(self) -> f64 {
        self.0 as f64 / 1e3
    }

    pub fn times(self, factor: f64) -> Nanos {
        Nanos((self.0 as f64 * factor).round() as i64)
    }

    pub fn to_duration(self) -> Duration {
        Duration::from_nanos(self.0.max(0) as u64)
    }
}

impl Add for Nanos {
    type Output = Nanos;
    fn add(self, other: Nanos) -> Nanos {
        Nanos(self.0.saturating_add(other.0))
    }
}

impl Sub for Nanos {
    type Output = Nanos;
    fn sub(self, other: Nanos) -> Nanos {
        Nanos(self.0.saturating_sub(other.0))
    }
}

impl fmt::Display for Nanos {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let seconds = self.as_secs();
        let whole = seconds.round() as i64;
        f.pad(&match seconds.abs() {
            0.0 => "0 s".to_owned(),
            ..0.000_999_5 => format!("{} µs", crate::text::figure(self.as_micros())),
            ..0.999_5 => format!("{} ms", crate::text::figure(self.as_millis())),
            ..120.0 => format!("{} s", crate::text::figure(seconds)),
            ..3600.0 => format!("{} min {} s", whole / 60, whole % 60),
            _ => format!("{} h {} min", whole / 3600, whole / 60 % 60),
        })
    }
}

fn read_clock(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    Nanos::secs(time.tv_sec) + Nanos(time.tv_nsec)
}

/// CLOCK_MONOTONIC, which probes inside the engines read too.
pub fn monotonic() -> Nanos {
    read_clock(ClockId::Monotonic)
}

pub fn unix() -> Nanos {
    read_clock(ClockId::Realtime)
}

/// The moment from which a run's times count, on both clocks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Epoch {
    pub monotonic_ns: Nanos,
    pub unix_ns: Nanos,
}

impl Epoch {
    /// Reads both clocks several times and keeps the fastest reading, in case the thread was preempted during one.
    pub fn now() -> Epoch {
        let readings = [(); 4].map(|()| (monotonic(), unix(), monotonic()));
        let (before, unix_ns, after) = readings.into_iter().min_by_key(|(a, _, b)| *b - *a).unwrap_or_default();
        Epoch { monotonic_ns: before + (after - before).times(0.5), unix_ns }
    }

    pub fn elapsed(&self) -> Nanos {
        monotonic() - self.monotonic_ns
    }
}

/// A duration as a file or a flag gives it: `250ms`, `1.5s`, `2m30s`.
#[derive(Clone, Copy, Debug, Default, PartialEq, JsonSchema)]
#[schemars(with = "String")]
pub struct Period(pub Nanos);

const MAX_PERIOD: Nanos = Nanos::secs(366 * 86_400);

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Period, String> {
        let expected = || format!("`{text}` is not a duration; write it like \"250ms\", \"30s\" or \"2m30s\"");
        let lowered = text.trim().to_lowercase();
        let mut rest = lowered.as_str();
        match rest.parse::<f64>() {
            Ok(0.0) => return Ok(Period::default()),
            Ok(1e-9..1e12) => return Err(format!("`{rest}` needs a unit; write \"{rest}s\" or \"{rest}ms\"")),
            _ if rest.is_empty() => return Err(expected()),
            _ => {}
        }
        // jiff's parser gets only the units, since it refuses `.5s`, `1.5d` and `30s 2m`.
        let mut total = Nanos::ZERO;
        while !rest.is_empty() {
            let (number, tail) = rest.split_at(rest.find(char::is_alphabetic).ok_or_else(expected)?);
            let (unit, tail) = tail.split_at(tail.find(|c: char| !c.is_alphabetic()).unwrap_or(tail.len()));
            let number = crate::text::decimal(number).filter(|number| *number >= 0.0).ok_or_else(expected)?;
            total = total + Nanos::from_secs(number * seconds_in(unit).ok_or_else(expected)?);
            rest = tail.trim_start();
        }
        if total > MAX_PERIOD {
            return Err(format!("`{text}` is past the limit of a year"));
        }
        Ok(Period(total))
    }
}

fn seconds_in(unit: &str) -> Option<f64> {
    // The Greek letter looks the same as the micro sign, which is the one that jiff knows.
    let one: Span = format!("1{}", unit.replace('\u{3bc}', "\u{b5}")).parse().ok()?;
    let duration = one.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
    Some(duration.as_nanos() as f64 / 1e9)
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}s", self.0.as_secs()))
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Period, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
        .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_write_them() {
        for (text, millis) in [
            ("250ms", 250),
            ("1.5s", 1500),
            ("2m30s", 150_000),
            ("1 H", 3_600_000),
            ("1,5 s", 1500),
            (".5 seconds", 500),
            ("30 secs 2 mins", 150_000),
            ("1.5d", 129_600_000),
            ("2000\u{b5}s", 2),
            ("2000\u{3bc}s", 2),
            ("2000us", 2),
            ("3000000ns", 3),
            ("2 hrs", 7_200_000),
        ] {
            assert_eq!(text.parse(), Ok(Period(Nanos::millis(millis))), "{text}");
        }
        assert_eq!("0".parse(), Ok(Period(Nanos::ZERO)));
    }

    #[test]
    fn a_duration_without_a_unit_or_out_of_range_is_refused() {
        assert!("30".parse::<Period>().unwrap_err().contains("\"30s\""));
        for text in ["", "-1s", "s", "5 parsecs", "1e30s", "nan", "400d", "1 month", "1s ago", "1,000ms"] {
            assert!(text.parse::<Period>().is_err(), "{text}");
        }
    }

    #[test]
    fn durations_show_in_a_fitting_unit() {
        let shown = [45_000, 999_700, 12_340_000, 2_500_000_000, 150_000_000_000].map(|n| Nanos(n).to_string());
        assert_eq!(shown, ["45 µs", "1 ms", "12.3 ms", "2.5 s", "2 min 30 s"]);
    }
}
