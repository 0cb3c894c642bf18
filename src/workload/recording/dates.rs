//! Dates and times of day in the spellings that logs and spreadsheets use.

use jiff::civil::Date;

use crate::time::Nanos;

const MONTHS: [&str; 12] = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

/// Reads the dates of one file. Rows mostly share their day, so the last one is remembered.
#[derive(Clone, Default)]
pub struct Dates {
    pub day_first: bool,
    last_day: Option<(String, Nanos)>,
}

impl Dates {
    pub fn new(day_first: bool) -> Dates {
        Dates { day_first, last_day: None }
    }

    /// The time since 1970, or since midnight if there is no date. A time without a zone is taken as UTC.
    pub fn read(&mut self, text: &str) -> Option<Nanos> {
        let (day, clock) = split(text.trim());
        let midnight = match &self.last_day {
            Some((known, midnight)) if known == day => *midnight,
            _ if day.is_empty() && clock.matches(':').count() >= 2 => Nanos::ZERO,
            _ => self.last_day.insert((day.to_owned(), midnight(day, self.day_first)?)).1,
        };
        Some(midnight + if clock.is_empty() { Nanos::ZERO } else { time_of_day(clock)? })
    }
}

/// The two leading numbers of a date such as 03/04/2024, whose order only the whole file can tell.
pub fn open_order(text: &str) -> Option<(u8, u8)> {
    let day = split(text.trim()).0;
    match day.split(['/', '-']).collect::<Vec<_>>()[..] {
        [first, second, _] if first.len() <= 2 => Some((first.parse().ok()?, second.parse().ok()?)),
        _ => None,
    }
}

fn split(text: &str) -> (&str, &str) {
    let Some(colon) = text.find(':') else { return (text, "") };
    let hour = text[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len();
    (text[..hour].trim_end_matches([' ', ',', '_']).trim_end_matches(['T', 't']), &text[hour..])
}

fn midnight(text: &str, day_first: bool) -> Option<Nanos> {
    let parts: Vec<&str> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|part| !part.is_empty()).collect();
    let named = parts.iter().find_map(|part| MONTHS.iter().position(|month| part.to_lowercase().starts_with(month)));
    let numbers: Vec<i16> = parts.iter().filter_map(|part| part.parse().ok()).collect();
    let (year, month, day) = match (named, &numbers[..]) {
        (Some(month), &[year @ 100..=9999, day] | &[day, year]) => (year, month as i16 + 1, day),
        (None, &[year @ 100..=9999, month, day]) => (year, month, day),
        (None, &[day, month, year]) if day_first || text.contains('.') => (year, month, day),
        (None, &[month, day, year]) => (year, month, day),
        _ => return None,
    };
    let date =
        Date::new(if year < 100 { 2000 + year } else { year }, month.try_into().ok()?, day.try_into().ok()?).ok()?;
    i64::try_from(date.duration_since(Date::new(1970, 1, 1).ok()?).as_nanos()).ok().map(Nanos)
}

fn time_of_day(text: &str) -> Option<Nanos> {
    let end = text.bytes().position(|byte| !matches!(byte, b'0'..=b'9' | b':' | b'.' | b',')).unwrap_or(text.len());
    let (clock, fraction) = text[..end].split_once(['.', ',']).unwrap_or((&text[..end], ""));
    let mut fields = clock.split(':').map(|field| field.parse::<u8>().ok().map(i64::from));
    let (mut hour, minute, second) = (fields.next()??, fields.next()??, fields.next().unwrap_or(Some(0))?);
    let digits = fraction.bytes().chain(std::iter::repeat(b'0')).take(9);
    let nanos = digits
        .map(|digit| char::from(digit).to_digit(10))
        .try_fold(0, |sum, digit| Some(sum * 10 + i64::from(digit?)))?;
    let mut rest = text[end..].trim();
    if let Some(half) = rest.get(..2).filter(|half| half.eq_ignore_ascii_case("am") || half.eq_ignore_ascii_case("pm"))
    {
        hour = hour % 12 + if half.eq_ignore_ascii_case("pm") { 12 } else { 0 };
        rest = rest[2..].trim();
    }
    let valid = hour < 24 && minute < 60 && second <= 60 && fields.next().is_none();
    valid.then_some(Nanos::secs(hour * 3600 + minute * 60 + second - zone_seconds(rest)?) + Nanos(nanos))
}

fn zone_seconds(text: &str) -> Option<i64> {
    let offset = text.trim_start_matches("UTC").trim_start_matches("GMT").trim_start_matches(['Z', 'z']);
    let sign = match offset.bytes().next() {
        None => return Some(0),
        Some(b'+') => 1,
        Some(b'-') => -1,
        Some(_) => return None,
    };
    let digits = &offset[1..];
    let (hours, minutes) = digits.split_once(':').or_else(|| digits.split_at_checked(2)).unwrap_or((digits, ""));
    let minutes = if minutes.is_empty() { 0 } else { minutes.parse::<u8>().ok()? };
    Some(sign * (i64::from(hours.parse::<u8>().ok()?) * 3600 + i64::from(minutes) * 60))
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
            "November 16, 2023 18:15:46.68 UTC",
        ] {
            assert_eq!(Dates::new(false).read(text), moment, "{text}");
        }
        assert_eq!(Dates::new(true).read("16/11/2023 18:15:46.68"), moment);
    }

    #[test]
    fn what_is_no_moment_is_not_guessed_at() {
        for text in ["", "soon", "2023-13-01 10:00:00", "2023-11-16 25:00:00", "15:46.7", "2023-11-16 10:00 PST", "é:é"]
        {
            assert_eq!(Dates::new(false).read(text), None, "{text}");
        }
    }
}
