//! Detects a file's units from its values: of its times, the order of day and month, and the size of its blocks.

use super::cells::{CellValue, CommaMeaning};
use super::dates::ambiguous_day_and_month;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::model::{TimeUnit, Tokens};
use crate::time::Nanos;

impl TimeUnit {
    fn nanos(self) -> i64 {
        match self {
            TimeUnit::S => 1_000_000_000,
            TimeUnit::Ms => 1_000_000,
            TimeUnit::Us => 1000,
            TimeUnit::Ns => 1,
        }
    }

    /// If the times are dates between 2017 and 2039, their magnitude shows their unit.
    pub(super) fn of_unix_times(times: &[f64]) -> Option<TimeUnit> {
        [TimeUnit::S, TimeUnit::Ms, TimeUnit::Us, TimeUnit::Ns]
            .into_iter()
            .find(|unit| times.iter().all(|time| (1.5e18..2.2e18).contains(&(time * unit.nanos() as f64))))
    }

    /// The unit that a column's name ends in.
    pub(super) fn in_name(name: &str) -> Option<TimeUnit> {
        match name.to_lowercase().split(|c: char| !c.is_alphanumeric()).rfind(|word| !word.is_empty())? {
            "s" | "seconds" => Some(TimeUnit::S),
            "ms" => Some(TimeUnit::Ms),
            "us" => Some(TimeUnit::Us),
            "ns" => Some(TimeUnit::Ns),
            _ => None,
        }
    }

    pub(super) fn read(self, cell: CellValue, comma: CommaMeaning) -> Option<Nanos> {
        match cell.integer() {
            Some(whole) => whole.checked_mul(self.nanos()).map(Nanos),
            None => {
                let nanos = cell.number(comma)? * self.nanos() as f64;
                (nanos.abs() < 9e18).then(|| Nanos(nanos.round() as i64))
            }
        }
    }
}

pub fn detect_day_first(settings: &Settings, times: impl Iterator<Item = String>) -> Result<bool> {
    let mut days = std::collections::BTreeSet::new();
    for pair in times.filter_map(|time| ambiguous_day_and_month(&time)) {
        match pair {
            (13.., _) => return Ok(true),
            (_, 13..) => return Ok(false),
            pair => days.insert(pair),
        };
    }
    // If all rows are on one day, the order does not affect the times between them.
    let Some((first, second)) = days.last().filter(|_| days.len() > 1) else { return Ok(false) };
    let cause =
        format!("a date like {first:02}/{second:02} is ambiguous: either the day or the month could come first");
    Err(Error::file("read", &settings.path, cause).help("add --set recording.day_first=true, or false"))
}

/// The default size if it fits the rows, or else the only power of two that does. Each row is its input tokens and
/// its number of hashes. One odd row, or one in ten, is not held against a size.
pub fn detect_block_tokens(rows: &[(Tokens, usize)], default_size: Tokens) -> Option<Tokens> {
    let misfits =
        |fits: &dyn Fn(usize, usize) -> bool| rows.iter().filter(|(input, ids)| !fits(*input as usize, *ids)).count();
    let uncovered =
        |size: Tokens| misfits(&|input, ids| (input / size as usize..=input.div_ceil(size as usize)).contains(&ids));
    let surplus = misfits(&|input, ids| ids <= input.div_ceil(default_size as usize));
    [rows.len() / 10, 1].into_iter().find_map(|allowed| {
        let sizes: Vec<Tokens> = (0..=13).map(|power| 1 << power).filter(|size| uncovered(*size) <= allowed).collect();
        match sizes[..] {
            _ if uncovered(default_size) <= allowed => Some(default_size),
            [only] => Some(only),
            _ => (surplus <= allowed).then_some(default_size),
        }
    })
}
