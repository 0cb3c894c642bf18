//! The formats that have one request to a row. They differ only in their columns' names and units.

use std::collections::HashMap;

use super::cells::{CellValue, CommaMeaning};
use super::dates::{TimestampParser, ambiguous_day_and_month};
use super::{Detail, InvalidRow, KnownPrompt, ReadResult, Row, Settings, bodies};
use crate::error::{Error, Result};
use crate::model::{Format, Reading, TimeUnit, Tokens};
use crate::text::{closest, listed};
use crate::time::Nanos;
use crate::workload::{Role, Segment, total_tokens};

#[derive(Clone, Copy, PartialEq)]
pub enum RowField {
    Time,
    Input,
    Output,
    Session,
    Hashes,
    Id,
    Parent,
    Delay,
    Text,
    Messages,
    BlockTokens,
}
use RowField::*;

const FIELD_COUNT: usize = BlockTokens as usize + 1;

struct KnownFormat {
    format: Format,
    /// The first `identifying` names identify the format.
    names: &'static [(RowField, &'static str)],
    identifying: usize,
    time_unit: Option<TimeUnit>,
    block_tokens: Tokens,
}

#[rustfmt::skip]
const KNOWN_FORMATS: [KnownFormat; 6] = [
    KnownFormat { format: Format::Azure, identifying: 2, time_unit: None, block_tokens: 512,
        names: &[(Input, "contexttokens"), (Output, "generatedtokens"), (Time, "timestamp")] },
    KnownFormat { format: Format::Burstgpt, identifying: 2, time_unit: Some(TimeUnit::S), block_tokens: 512,
        names: &[(Input, "requesttokens"), (Output, "responsetokens"), (Time, "timestamp"), (Session, "sessionid")] },
    KnownFormat { format: Format::Vidur, identifying: 2, time_unit: Some(TimeUnit::S), block_tokens: 512,
        names: &[(Input, "numprefilltokens"), (Output, "numdecodetokens"), (Time, "arrivedat")] },
    KnownFormat { format: Format::Bailian, identifying: 4, time_unit: Some(TimeUnit::S), block_tokens: 16,
        names: &[(Id, "chatid"), (Parent, "parentchatid"), (Input, "inputlength"), (Output, "outputlength"),
            (Time, "timestamp"), (Hashes, "hashids")] },
    KnownFormat { format: Format::Abreast, identifying: 3, time_unit: Some(TimeUnit::Ms), block_tokens: 16,
        names: &[(BlockTokens, "blocktokens"), (Time, "timems"), (Input, "inputtokens"), (Output, "outputtokens"),
            (Hashes, "hashids"), (Session, "session"), (Id, "id"), (Parent, "parent"), (Delay, "delayms"),
            (Messages, "messages"), (Text, "prompt")] },
    KnownFormat { format: Format::Mooncake, identifying: 1, time_unit: Some(TimeUnit::Ms), block_tokens: 512,
        names: &[(Output, "outputlength"), (Input, "inputlength"), (Time, "timestamp"), (Hashes, "hashids"),
            (Session, "sessionid"), (Delay, "delay"), (Text, "textinput"), (Messages, "messages")] },
];

/// A name without its letter case, spaces and punctuation.
pub fn normalized(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// A row's cells by their position in the header.
pub trait RowCells {
    fn cell(&self, column: usize) -> Option<CellValue<'_>>;
}

/// Which column of one file holds each field, and in which units.
pub struct ColumnLayout {
    pub reading: Reading,
    columns: [Option<usize>; FIELD_COUNT],
    header: Vec<String>,
    comma: CommaMeaning,
    dates: TimestampParser,
    /// The latest time in each session, which a row with a delay and no time gets.
    session_times: HashMap<Option<u64>, Nanos>,
}

impl ColumnLayout {
    pub fn find(settings: &Settings, header: &[String], comma: CommaMeaning) -> Option<ColumnLayout> {
        let plain_header: Vec<String> = header.iter().map(|name| normalized(name)).collect();
        let position = |name: &str| plain_header.iter().position(|column| *column == normalized(name));
        let named = named_columns(settings);
        let fits = |known: &&KnownFormat| match settings.format {
            Some(format) => known.format == format,
            None if known.format == Format::Mooncake && position("textinput").is_some() => true,
            None => known.names[..known.identifying].iter().all(|(_, name)| position(name).is_some()),
        };
        let known = KNOWN_FORMATS.iter().find(fits);
        let mut columns = [None; FIELD_COUNT];
        for (field, name) in known.map_or(&[][..], |known| known.names) {
            columns[*field as usize] = position(name);
        }
        for (field, name) in named {
            columns[field as usize] = Some(position(name)?);
        }
        let has = |field: RowField| columns[field as usize].is_some();
        let reading = Reading {
            format: known.map_or(Format::Columns, |known| known.format),
            time_unit: known.and_then(|known| known.time_unit),
            block_tokens: has(Hashes).then(|| known.map_or(512, |known| known.block_tokens)),
            has_times: has(Time) || has(Delay),
            has_messages: has(Messages),
        };
        let has_lengths = has(Text) || has(Messages) || (has(Input) && has(Output));
        has_lengths.then(|| ColumnLayout {
            reading,
            columns,
            header: header.to_vec(),
            comma,
            dates: TimestampParser::default(),
            session_times: HashMap::new(),
        })
    }

    /// Detects the time unit, the date order and the block size from the first rows. `all_times` is called only if
    /// those leave the order of day and month ambiguous.
    pub fn detect_units<I: Iterator<Item = String>>(
        &mut self,
        settings: &Settings,
        sample: &[impl RowCells],
        all_times: impl FnOnce(usize) -> Result<I>,
    ) -> Result<()> {
        let times: Vec<CellValue> = sample.iter().filter_map(|row| self.cell(row, Time)).collect();
        let numbers: Vec<f64> = times.iter().filter_map(|time| time.number(self.comma)).collect();
        let texts =
            || times.iter().filter_map(|time| if let CellValue::Text(text) = time { Some(*text) } else { None });
        if texts().any(|text| text.matches(':').count() == 1 && !text.contains([' ', 'T'])) {
            let error =
                Error::file("read", &settings.path, "its times hold only minutes and seconds, so their hour is lost");
            return Err(error.help("a spreadsheet saves what it shows: format the column as yyyy-mm-dd hh:mm:ss.000"));
        }
        if let Some(column) = self.columns[Time as usize]
            && texts().any(|text| ambiguous_day_and_month(text).is_some())
        {
            let day_first = match settings.day_first {
                Some(given) => given,
                None => detect_day_first(settings, all_times(column)?)?,
            };
            self.dates = TimestampParser::new(day_first);
        }
        self.reading.has_times &= !times.is_empty() || self.columns[Delay as usize].is_some();
        self.reading.time_unit =
            if numbers.len() * 2 > times.len() { Some(self.time_unit(settings, &numbers)?) } else { None };
        if let Some(default_size) = self.reading.block_tokens {
            let stated = sample.iter().find_map(|row| self.cell(row, BlockTokens)?.tokens(self.comma).ok());
            let given = settings.block_tokens.or(stated.filter(|tokens| *tokens > 0));
            self.reading.block_tokens = match given {
                Some(tokens) => Some(tokens),
                None => Some(self.block_tokens(settings, sample, default_size)?),
            };
        }
        Ok(())
    }

    fn time_unit(&self, settings: &Settings, times: &[f64]) -> Result<TimeUnit> {
        let name = self.name(Time).to_lowercase();
        let by_name = [
            ("ms", TimeUnit::Ms),
            ("us", TimeUnit::Us),
            ("ns", TimeUnit::Ns),
            ("s", TimeUnit::S),
            ("seconds", TimeUnit::S),
        ]
        .into_iter()
        .find(|(unit, _)| name.split(|c: char| !c.is_alphanumeric()).rfind(|word| !word.is_empty()) == Some(unit));
        // If the times are dates between 2017 and 2039, their magnitude shows their unit.
        let by_size = [TimeUnit::S, TimeUnit::Ms, TimeUnit::Us, TimeUnit::Ns]
            .into_iter()
            .find(|unit| times.iter().all(|time| (1.5e18..2.2e18).contains(&(time * unit.nanos() as f64))));
        let fractional_mooncake =
            self.reading.format == Format::Mooncake && times.iter().any(|time| time.fract() != 0.0);
        let by_format = self.reading.time_unit.filter(|_| !fractional_mooncake);
        settings.time_unit.or(by_name.map(|(_, unit)| unit)).or(by_size).or(by_format).ok_or_else(|| {
            let why = if fractional_mooncake { ": Mooncake writes whole milliseconds, guidellm seconds" } else { "" };
            let cause = format!("`{}` could be in seconds or in milliseconds{why}", self.name(Time));
            Error::file("read", &settings.path, cause).help("add --set recording.time_unit=s, or ms, us or ns")
        })
    }

    /// The format's default block size if it fits the rows, or else the only power of two that does.
    fn block_tokens(&self, settings: &Settings, sample: &[impl RowCells], default_size: Tokens) -> Result<Tokens> {
        let counts =
            |row| Some((self.cell(row, Input)?.tokens(self.comma).ok()?, self.cell(row, Hashes)?.ids()?.len()));
        let rows: Vec<(Tokens, usize)> = sample.iter().filter_map(counts).filter(|(_, ids)| *ids > 0).collect();
        let nearly_all = |holds: &dyn Fn(usize, usize) -> bool| {
            rows.iter().filter(|(input, ids)| holds(*input as usize, *ids)).count() * 10 >= rows.len() * 9
        };
        let covers = |size: &Tokens| {
            nearly_all(&|input, ids| (input / *size as usize..=input.div_ceil(*size as usize)).contains(&ids))
        };
        match (0..=13).map(|power| 1 << power).filter(covers).collect::<Vec<Tokens>>()[..] {
            _ if covers(&default_size) => Ok(default_size),
            [only] => Ok(only),
            _ if nearly_all(&|input, ids| ids <= input.div_ceil(default_size as usize)) => Ok(default_size),
            _ => {
                let cause = format!(
                    "there are more `{}` than blocks of {default_size} tokens, and no one other size fits",
                    self.name(Hashes)
                );
                Err(Error::file("read", &settings.path, cause)
                    .help("give the size with --set recording.block_tokens=N"))
            }
        }
    }

    fn cell<'a>(&self, row: &'a impl RowCells, field: RowField) -> Option<CellValue<'a>> {
        row.cell(self.columns[field as usize]?)
    }

    fn name(&self, field: RowField) -> &str {
        self.columns[field as usize].map_or("?", |column| &self.header[column])
    }

    /// Of all cells only a prompt's text is sent, so only there do invalid bytes change the load.
    pub fn has_undecodable_prompt(&self, cells: &impl RowCells) -> bool {
        matches!(self.cell(cells, Text), Some(CellValue::Undecodable(_)))
    }

    pub fn entry(&mut self, line: u64, cells: &impl RowCells) -> ReadResult {
        self.row(line, cells).map_or_else(|reason| ReadResult::Invalid(InvalidRow { line, reason }), ReadResult::Row)
    }

    fn row(&mut self, line: u64, cells: &impl RowCells) -> std::result::Result<Row, String> {
        let tokens = |field| {
            self.cell(cells, field)
                .map(|cell| cell.tokens(self.comma).map_err(|why| format!("`{}` {why}", self.name(field))))
        };
        let missing = |field| format!("`{}` is missing", self.name(field));
        let input = tokens(Input).transpose()?;
        let output = tokens(Output).transpose()?;
        let detail = self.detail(cells, input)?;
        let text_tokens = detail.as_ref().and_then(|detail| match &detail.prompt {
            KnownPrompt::Segments(text) => Some(total_tokens(text)),
            _ => None,
        });
        let input = text_tokens.or(input).ok_or_else(|| missing(Input))?;
        let output = output.or(text_tokens.map(|_| bodies::DEFAULT_OUTPUT)).ok_or_else(|| missing(Output))?;
        let stated = self.cell(cells, Time).filter(|_| self.reading.has_times);
        let stated = stated
            .map(|time| self.time(time).ok_or_else(|| format!("`{}` is not a time", self.name(Time))))
            .transpose()?;
        let time = if self.columns[Delay as usize].is_some() {
            let latest = self.session_times.entry(detail.as_ref().and_then(|detail| detail.session)).or_default();
            *latest = stated.unwrap_or(*latest);
            *latest
        } else {
            match stated {
                Some(time) => time,
                None if self.reading.has_times => return Err(format!("`{}` is missing", self.name(Time))),
                None => Nanos::ZERO,
            }
        };
        Ok(Row { line, time, input, output, detail })
    }

    fn time(&mut self, cell: CellValue) -> Option<Nanos> {
        match (self.reading.time_unit, cell) {
            (Some(unit), _) => unit.read(cell, self.comma),
            (None, CellValue::Text(text)) => self.dates.read(text),
            (None, CellValue::Json(_) | CellValue::Undecodable(_)) => None,
        }
    }

    fn detail(&self, cells: &impl RowCells, input: Option<Tokens>) -> std::result::Result<Option<Box<Detail>>, String> {
        if self.columns[Session as usize..].iter().all(Option::is_none) {
            return Ok(None);
        }
        let counted = |mut text: Vec<Segment>| {
            if let Some(tokens) = input {
                bodies::set_total_tokens(&mut text, tokens);
            }
            KnownPrompt::Segments(text.into())
        };
        let prompt = match (self.cell(cells, Messages), self.cell(cells, Text), self.cell(cells, Hashes)) {
            (Some(CellValue::Json(messages)), ..) => counted(bodies::messages(messages)?),
            (_, Some(CellValue::Text(text)), _) => counted(vec![Segment::text(text.to_owned(), Role::User)]),
            (_, Some(CellValue::Undecodable(bytes)), _) => {
                counted(vec![Segment::text(String::from_utf8_lossy(bytes).into_owned(), Role::User)])
            }
            (.., Some(hashes)) => KnownPrompt::Hashes {
                scope: 0,
                ids: hashes.ids().ok_or_else(|| format!("`{}` is not a list of ids", self.name(Hashes)))?.into(),
                block_tokens: self.reading.block_tokens.unwrap_or(1),
            },
            _ => KnownPrompt::Nothing,
        };
        let pause =
            self.cell(cells, Delay).map(|delay| TimeUnit::Ms.read(delay, self.comma).filter(|pause| pause.0 >= 0));
        let pause = pause.map(|pause| pause.ok_or("`delay` is not a number of milliseconds")).transpose()?;
        // With delays and no session column, the whole file is one session.
        let single_session =
            (self.columns[Delay as usize].is_some() && self.columns[Session as usize].is_none()).then_some(0);
        Ok(Some(Box::new(Detail {
            prompt,
            session: self.cell(cells, Session).map(CellValue::id).or(single_session),
            id: self.cell(cells, Id).map(CellValue::id),
            parent: self.cell(cells, Parent).filter(|parent| parent.integer() != Some(-1)).map(CellValue::id),
            pause,
            ..Detail::default()
        })))
    }
}

impl TimeUnit {
    fn nanos(self) -> i64 {
        match self {
            TimeUnit::S => 1_000_000_000,
            TimeUnit::Ms => 1_000_000,
            TimeUnit::Us => 1000,
            TimeUnit::Ns => 1,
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

fn named_columns(settings: &Settings) -> Vec<(RowField, &str)> {
    let super::settings::ColumnNames { time, input, output, session, hash_ids, text } = &settings.columns;
    let named = [(Time, time), (Input, input), (Output, output), (Session, session), (Hashes, hash_ids), (Text, text)];
    named.into_iter().filter_map(|(field, name)| Some((field, name.as_deref()?))).collect()
}

fn detect_day_first(settings: &Settings, times: impl Iterator<Item = String>) -> Result<bool> {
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

/// Why no layout was found for a file with this header.
pub fn unknown_format_error(settings: &Settings, header: &[String]) -> Error {
    let header: Vec<String> = header.iter().take(30).map(|name| crate::text::clipped(name, 40)).collect();
    let column_list = format!("its columns are {}", listed(header.iter().map(|name| format!("`{name}`"))));
    let absent = named_columns(settings)
        .into_iter()
        .find(|(_, name)| header.iter().all(|column| normalized(column) != normalized(name)));
    match absent {
        Some((_, name)) => {
            let guess =
                closest(name, header.iter().map(String::as_str)).map(|guess| format!("did you mean `{guess}`?"));
            Error::file("read", &settings.path, format!("it has no column `{name}`")).help(guess.unwrap_or(column_list))
        }
        None => {
            let column_like = |words: &[&str]| {
                let name = header.iter().find(|name| words.iter().any(|word| normalized(name).contains(word)));
                name.map_or("NAME", String::as_str)
            };
            let settings_line = [
                ("input", column_like(&["input", "prompt", "context", "prefill"])),
                ("output", column_like(&["output", "completion", "generated", "response", "decode"])),
                ("time", column_like(&["time", "date", "arriv", "start", "created"])),
            ]
            .map(|(key, name)| ["--set".to_owned(), format!("recording.columns.{key}={name}")]);
            Error::file("read", &settings.path, format!("it is in no known format; {column_list}"))
                .help(format!("name them: {}", crate::text::shell_line(settings_line.as_flattened())))
        }
    }
}
