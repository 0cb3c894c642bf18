//! Dates and times of day in the spellings that logs and spreadsheets use.

use jiff::civil::{Date, Time};
use jiff::fmt::strtime;

use crate::time::Nanos;

/// Reads the timestamps of one file. Consecutive rows mostly share their day and often their second, so the last of
/// each is cached.
#[derive(Clone, Default)]
pub struct TimestampParser {
    day_first: bool,
    last_date: Option<(String, Nanos)>,
    /// The text before and after the fraction of a second, with the time of day that they give.
    last_second: Option<(String, String, Nanos)>,
}

impl TimestampParser {
    pub fn new(day_first: bool) -> TimestampParser {
        TimestampParser { day_first, ..TimestampParser::default() }
    }

    /// The time since 1970, or since midnight if there is no date. A time without a zone is taken as UTC.
    pub fn read(&mut self, text: &str) -> Option<Nanos> {
        let (date, time) = split_date_and_time(text.trim());
        let midnight = match &self.last_date {
            Some((last, midnight)) if last == date => *midnight,
            _ if date.is_empty() && time.matches(':').count() >= 2 => Nanos::ZERO,
            _ => self.last_date.insert((date.to_owned(), midnight(date, self.day_first)?)).1,
        };
        Some(midnight + if time.is_empty() { Nanos::ZERO } else { self.time_of_day(time)? })
    }

    fn time_of_day(&mut self, text: &str) -> Option<Nanos> {
        let end = text.bytes().position(|byte| !matches!(byte, b'0'..=b'9' | b':' | b'.' | b','));
        let (digits, suffix) = text.split_at(end.unwrap_or(text.len()));
        let (clock, fraction) = digits.split_once(['.', ',']).unwrap_or((digits, ""));
        let whole_seconds = match &self.last_second {
            Some((last_clock, last_suffix, time)) if last_clock == clock && last_suffix == suffix => *time,
            _ => self.last_second.insert((clock.to_owned(), suffix.to_owned(), utc_time_of_day(clock, suffix)?)).2,
        };
        if fraction.is_empty() {
            return Some(whole_seconds);
        }
        let nanos = strtime::parse("%f", &fraction[..fraction.len().min(9)]).ok()?.subsec_nanosecond()?;
        Some(whole_seconds + Nanos(nanos.into()))
    }
}

/// The two leading numbers of a date such as 03/04/2024, either of which may be the day.
pub fn ambiguous_day_and_month(text: &str) -> Option<(u8, u8)> {
    let (date, _) = split_date_and_time(text.trim());
    match date.split(['/', '-']).collect::<Vec<_>>()[..] {
        [first, second, _] if first.len() <= 2 => Some((first.parse().ok()?, second.parse().ok()?)),
        _ => None,
    }
}

fn split_date_and_time(text: &str) -> (&str, &str) {
    let Some(colon) = text.find(':') else { return (text, "") };
    let hour = text[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len();
    (text[..hour].trim_end_matches([' ', ',', '_']).trim_end_matches(['T', 't']), &text[hour..])
}

/// Takes the numbers and the month's name from between any separators, and ignores other words, such as a weekday.
fn midnight(text: &str, day_first: bool) -> Option<Nanos> {
    let parts: Vec<&str> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|part| !part.is_empty()).collect();
    let named_month = parts.iter().find_map(|part| strtime::parse("%b", part.get(..3)?).ok()?.month());
    let numbers: Vec<i16> = parts.iter().filter_map(|part| part.parse().ok()).collect();
    let (year, month, day) = match (named_month, &numbers[..]) {
        (Some(month), &[year @ 100..=9999, day] | &[day, year]) => (year, month.into(), day),
        (None, &[year @ 100..=9999, month, day]) => (year, month, day),
        (None, &[day, month, year]) if day_first || text.contains('.') => (year, month, day),
        (None, &[month, day, year]) => (year, month, day),
        _ => return None,
    };
    let year = if year < 100 { 2000 + year } else { year };
    let date = Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok()?;
    let since_1970 = date.duration_since(Date::new(1970, 1, 1).ok()?);
    since_1970.as_nanos().try_into().ok().map(Nanos)
}

/// `clock` is `H:M` or `H:M:S`. `suffix` may hold AM or PM, and then a zone.
fn utc_time_of_day(clock: &str, suffix: &str) -> Option<Nanos> {
    const HALF_A_DAY: i64 = 12 * 3600;
    let format = if clock.matches(':').count() == 1 { "%H:%M" } else { "%H:%M:%S" };
    let seconds = seconds_since_midnight(format, clock)?;
    let suffix = suffix.trim();
    let (seconds, zone) = match suffix.split_at_checked(2) {
        Some((half, zone)) if half.eq_ignore_ascii_case("am") => (seconds % HALF_A_DAY, zone),
        Some((half, zone)) if half.eq_ignore_ascii_case("pm") => (seconds % HALF_A_DAY + HALF_A_DAY, zone),
        _ => (seconds, suffix),
    };
    // jiff reads a leap second as second 59, which would put it before the end of that second.
    let leap_second = i64::from(clock.ends_with(":60"));
    Some(Nanos::secs(seconds + leap_second - offset_seconds(zone.trim())?))
}

/// jiff's own format for offsets refuses an hour of one digit, as in `GMT+1`.
fn offset_seconds(zone: &str) -> Option<i64> {
    let offset = zone.trim_start_matches("UTC").trim_start_matches("GMT").trim_start_matches(['Z', 'z']);
    let (sign, digits) = match offset.split_at_checked(1) {
        None if offset.is_empty() => return Some(0),
        Some(("+", digits)) => (1, digits.trim_end_matches(':')),
        Some(("-", digits)) => (-1, digits.trim_end_matches(':')),
        _ => return None,
    };
    let format = match digits.len() {
        _ if digits.contains(':') => "%H:%M",
        ..=2 => "%H",
        _ => "%H%M",
    };
    Some(sign * seconds_since_midnight(format, digits)?)
}

fn seconds_since_midnight(format: &str, text: &str) -> Option<i64> {
    let time = strtime::parse(format, text).ok()?.to_time().ok()?;
    Some(time.duration_since(Time::MIN).as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_moment_reads_alike_in_every_spelling() {
        // `date -u -d '2023-11-16 18:15:46' +%s` gives 1700158546.
        let moment = Some(Nanos(1_700_158_546_680_000_000));
        for text in [
            "2023-11-16 18:15:46.6800000",
            "2023-11-16T18:15:46.68Z",
            "2023-11-16 19:15:46,68+01:00",
            "2023/11/16 13:15:46.68 -0500",
            "16.11.2023 18:15:46,680",
            "11/16/2023 6:15:46.68 PM",
            "11/16/23, 18:15:46.68",
            "Thu, 16 Nov 2023 18:15:46.68 GMT",
            "2023-11-16 19:15:46.680000000123 GMT+1",
            "2023-11-16_23:45:46.68+5:30",
            "16-NOV-23 6:15:46.68pm -00",
            "November 16, 2023 18:15:46.68 UTC",
        ] {
            assert_eq!(TimestampParser::new(false).read(text), moment, "{text}");
        }
        assert_eq!(TimestampParser::new(true).read("16/11/2023 18:15:46.68"), moment);
    }

    #[test]
    fn consecutive_times_that_differ_only_in_their_zone_or_fraction_are_told_apart() {
        let mut parser = TimestampParser::default();
        let read =
            ["12:00:01 AM", "12:00:01 PM", "12:00:01.5 PM", "23:59:60", "1970-01-02 0:1"].map(|text| parser.read(text));
        assert_eq!(read, [1000, 43_201_000, 43_201_500, 86_400_000, 86_460_000].map(|ms| Some(Nanos::millis(ms))));
    }

    #[test]
    fn text_that_is_no_valid_time_is_refused() {
        for text in [
            "",
            "soon",
            "2023-13-01 10:00:00",
            "2023-11-16 25:00:00",
            "10:75:00",
            "15:46.7",
            "2023-11-16 10:00 PST",
            "é:é",
        ] {
            assert_eq!(TimestampParser::new(false).read(text), None, "{text}");
        }
    }
}
