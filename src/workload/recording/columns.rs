//! The formats that have one request to a row. They differ only in their columns' names and units.

use std::collections::HashMap;

use super::assumptions::Assumption;
use super::cells::{CellValue, CommaMeaning};
use super::dates::{TimestampParser, ambiguous_day_and_month};
use super::deltas::TurnJoiner;
use super::fields::RowField::{self, *};
use super::fields::{FIELD_COUNT, INPUT_NAMES, KNOWN_FORMATS, KnownFormat, OUTPUT_NAMES, named_columns, normalized};
use super::prompt_cells::PromptCells;
use super::settings::Turns;
use super::token_times::TokenTimeColumn;
use super::units::{detect_block_tokens, detect_day_first};
use super::{Detail, KnownPrompt, ReadResult, Row, Settings, logged_text};
use crate::error::{Error, Result};
use crate::model::{Format, Reading, TimeUnit, Tokens};
use crate::time::Nanos;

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
    /// Of the first and of the last token.
    token_times: [Option<TokenTimeColumn>; 2],
    /// For the formats in which a session's rows may hold only the new turn.
    joiner: Option<TurnJoiner>,
}

impl ColumnLayout {
    pub fn find(settings: &Settings, header: &[String], comma: CommaMeaning) -> Option<ColumnLayout> {
        let has_column = |name: &str| position(header, name).is_some();
        let fits = |known: &&KnownFormat| match settings.format {
            Some(format) => known.format == format,
            None if known.format == Format::Mooncake && has_column("textinput") => true,
            None => known.names[..known.identifying].iter().all(|(_, name)| has_column(name)),
        };
        let known = KNOWN_FORMATS.iter().find(fits);
        let mut layout = ColumnLayout::new(known.map_or(Format::Columns, |known| known.format), header, comma);
        for (field, name) in known.map_or(&[][..], |known| known.names) {
            layout.columns[*field as usize] = position(header, name);
        }
        layout.add_named(settings)?;
        layout.reading.time_unit = known.and_then(|known| known.time_unit);
        layout.reading.block_tokens = layout.has(Hashes).then(|| known.map_or(512, |known| known.block_tokens));
        let has_text = layout.has(Text) || layout.has(Messages);
        if has_text {
            layout.add_usual(Output, &OUTPUT_NAMES);
        }
        (has_text || (layout.has(Input) && layout.has(Output))).then_some(layout)
    }

    /// The columns that are named for a file that another reader takes. None if one of them is absent.
    pub fn beside(format: Format, settings: &Settings, header: &[String], comma: CommaMeaning) -> Option<ColumnLayout> {
        let mut layout = ColumnLayout::new(format, header, comma);
        layout.add_named(settings)?;
        if format == Format::Openai {
            layout.add_usual(Input, &INPUT_NAMES);
            layout.add_usual(Output, &OUTPUT_NAMES);
        }
        Some(layout)
    }

    fn new(format: Format, header: &[String], comma: CommaMeaning) -> ColumnLayout {
        ColumnLayout {
            reading: Reading { format, time_unit: None, block_tokens: None, has_times: false, has_messages: false },
            columns: [None; FIELD_COUNT],
            header: header.to_vec(),
            comma,
            dates: TimestampParser::default(),
            session_times: HashMap::new(),
            token_times: [None; 2],
            joiner: None,
        }
    }

    fn add_named(&mut self, settings: &Settings) -> Option<()> {
        for (field, name) in named_columns(settings) {
            self.columns[field as usize] = Some(position(&self.header, name)?);
        }
        self.reading.has_times = self.has(Time) || self.has(Delay);
        self.reading.has_messages = self.has(Messages);
        Some(())
    }

    fn add_usual(&mut self, field: RowField, names: &[&str]) {
        let usual = names.iter().find_map(|name| position(&self.header, name));
        self.columns[field as usize] = self.columns[field as usize].or(usual);
    }

    fn has(&self, field: RowField) -> bool {
        self.columns[field as usize].is_some()
    }

    pub fn used_columns(&self) -> Vec<usize> {
        self.columns.iter().flatten().copied().collect()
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
        self.token_times =
            [self.token_time(settings, sample, FirstToken)?, self.token_time(settings, sample, LastToken)?];
        self.joiner = self.joiner(settings, sample);
        Ok(())
    }

    fn time_unit(&self, settings: &Settings, times: &[f64]) -> Result<TimeUnit> {
        let fractional_mooncake =
            self.reading.format == Format::Mooncake && times.iter().any(|time| time.fract() != 0.0);
        let by_format = self.reading.time_unit.filter(|_| !fractional_mooncake);
        let by_name = TimeUnit::in_name(self.name(Time));
        settings.time_unit.or(by_name).or(TimeUnit::of_unix_times(times)).or(by_format).ok_or_else(|| {
            let why = if fractional_mooncake { ": Mooncake writes whole milliseconds, guidellm seconds" } else { "" };
            self.unit_error(settings, Time, why)
        })
    }

    fn unit_error(&self, settings: &Settings, field: RowField, why: &str) -> Error {
        let cause = format!("`{}` could be in seconds or in milliseconds{why}", self.name(field));
        Error::file("read", &settings.path, cause).help("add --set recording.time_unit=s, or ms, us or ns")
    }

    fn block_tokens(&self, settings: &Settings, sample: &[impl RowCells], default_size: Tokens) -> Result<Tokens> {
        let counts =
            |row| Some((self.cell(row, Input)?.tokens(self.comma).ok()?, self.cell(row, Hashes)?.ids()?.len()));
        let rows: Vec<(Tokens, usize)> = sample.iter().filter_map(counts).filter(|(_, ids)| *ids > 0).collect();
        detect_block_tokens(&rows, default_size).ok_or_else(|| {
            let name = self.name(Hashes);
            let cause =
                format!("there are more `{name}` than blocks of {default_size} tokens, and no one other size fits");
            Error::file("read", &settings.path, cause).help("give the size with --set recording.block_tokens=N")
        })
    }

    /// Its unit is the one in its name, or else that of the arrivals.
    fn token_time(
        &mut self,
        settings: &Settings,
        sample: &[impl RowCells],
        field: RowField,
    ) -> Result<Option<TokenTimeColumn>> {
        let cells: Vec<CellValue> = sample.iter().filter_map(|row| self.cell(row, field)).collect();
        let numbers: Vec<f64> = cells.iter().filter_map(|cell| cell.number(self.comma)).collect();
        let mut column = TokenTimeColumn { unit: self.reading.time_unit, is_duration: false };
        if numbers.len() * 2 > cells.len() {
            let unit = TimeUnit::in_name(self.name(field)).or(TimeUnit::of_unix_times(&numbers));
            let unit = unit.or(self.reading.time_unit).or(settings.time_unit);
            column.unit = Some(unit.ok_or_else(|| self.unit_error(settings, field, ""))?);
        }
        let mut times = Vec::new();
        for row in sample {
            let arrival = self.cell(row, Time).and_then(|cell| self.time(cell));
            let time = self.cell(row, field).and_then(|cell| column.time(cell, self.comma, &mut self.dates));
            times.extend(arrival.zip(time));
        }
        let is_never_a_date = !self.has(Time) && column.unit.is_some() && TimeUnit::of_unix_times(&numbers).is_none();
        let name = normalized(self.name(field));
        let is_as_defined = self.reading.format == Format::Timed && matches!(&*name, "firsttokens" | "lasttokens");
        column.is_duration = !is_as_defined && (is_never_a_date || TokenTimeColumn::is_duration(&name, &times));
        Ok(self.has(field).then_some(column))
    }

    fn joiner(&mut self, settings: &Settings, sample: &[impl RowCells]) -> Option<TurnJoiner> {
        let may_have_deltas = matches!(self.reading.format, Format::Mooncake | Format::Aibrix);
        if !(may_have_deltas || settings.turns.is_some()) || !self.has(Session) {
            return None;
        }
        let rows: Vec<Row> = sample.iter().filter_map(|cells| self.row(0, cells).ok()).collect();
        self.session_times.clear();
        Some(TurnJoiner::new(settings.turns, &rows))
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
        let row = self.row(line, cells).and_then(|mut row| {
            // aiperf sends a list of messages as it is, unless the row says otherwise.
            let is_delta = matches!(self.cell(cells, MessageMode), Some(CellValue::Text("delta")));
            let stated = self.cell(cells, Messages).map(|_| if is_delta { Turns::Delta } else { Turns::Whole });
            self.joiner.as_mut().map_or(Ok(()), |joiner| joiner.join(&mut row, stated))?;
            Ok(row)
        });
        ReadResult::of(line, row)
    }

    /// A row of another reader, with the values of these columns in place of its own.
    pub fn amended(&mut self, mut row: Row, cells: &impl RowCells) -> std::result::Result<Row, String> {
        if self.reading.has_times {
            let time = self.cell(cells, Time).ok_or_else(|| self.missing(Time))?;
            row.time = self.time(time).ok_or_else(|| format!("`{}` is not a time", self.name(Time)))?;
        }
        let detail = row.detail.get_or_insert_default();
        if let Some(output) = self.tokens(cells, Output)? {
            row.output = output;
            detail.assumed.retain(|assumed| !assumed.is_of_output());
        }
        if let Some(input) = self.tokens(cells, Input)? {
            detail.assumed.retain(|assumed| !assumed.is_of_input());
            row.input = match std::mem::take(&mut detail.prompt) {
                KnownPrompt::Segments(text) => logged_text::set_prompt(detail, text.into_vec(), Some(input)),
                _ => input,
            };
        }
        if self.has(Session) {
            detail.session = self.cell(cells, Session).map(CellValue::id);
            detail.assumed.retain(|assumed| *assumed != Assumption::SessionFromTrace);
        }
        self.add_timing(&mut row, cells);
        Ok(row)
    }

    fn tokens(&self, cells: &impl RowCells, field: RowField) -> std::result::Result<Option<Tokens>, String> {
        let tokens = self.cell(cells, field).map(|cell| cell.tokens(self.comma));
        tokens.transpose().map_err(|why| format!("`{}` {why}", self.name(field)))
    }

    fn missing(&self, field: RowField) -> String {
        let named = [field, Text, Messages].into_iter().find(|field| self.has(*field)).unwrap_or(field);
        format!("`{}` is missing", self.name(named))
    }

    fn row(&mut self, line: u64, cells: &impl RowCells) -> std::result::Result<Row, String> {
        let mut input = self.tokens(cells, Input)?;
        let mut output = self.tokens(cells, Output)?;
        let mut detail = self.detail(cells)?;
        if let Some(detail) = &mut detail {
            let [messages, tools, system, text, hashes] =
                [Messages, Tools, System, Text, Hashes].map(|field| self.cell(cells, field));
            let prompt = PromptCells { messages, tools, system, text, hashes, reading: self.reading };
            prompt.read([self.name(Text), self.name(Hashes)], detail, &mut input, &mut output)?;
        }
        let input = input.ok_or_else(|| self.missing(Input))?;
        let output = output.ok_or_else(|| self.missing(Output))?;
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
                None if self.reading.has_times => return Err(self.missing(Time)),
                None => Nanos::ZERO,
            }
        };
        let mut row = Row { line, time, input, output, detail };
        self.add_timing(&mut row, cells);
        Ok(row)
    }

    fn add_timing(&mut self, row: &mut Row, cells: &impl RowCells) {
        let Some(detail) = row.detail.as_deref_mut().filter(|_| self.has(FirstToken) || self.has(LastToken)) else {
            return;
        };
        let own = detail.timing.map_or([None; 2], |timing| [timing.first_token, timing.last_token]);
        let mut is_duration = false;
        let [first, last] = [(0, FirstToken), (1, LastToken)].map(|(position, field)| {
            let Some(column) = self.token_times[position] else { return own[position] };
            let cell = self.cell(cells, field)?;
            is_duration |= column.is_duration;
            // A time that cannot be read is named like one before the arrival.
            let time = column.time(cell, self.comma, &mut self.dates);
            Some(time.map_or(Nanos(-1), |time| column.since(row.time, time)))
        });
        detail.assumed.extend(is_duration.then_some(Assumption::TokenTimesAreDurations));
        detail.set_timing(first, last);
    }

    fn time(&mut self, cell: CellValue) -> Option<Nanos> {
        match (self.reading.time_unit, cell) {
            (Some(unit), _) => unit.read(cell, self.comma),
            (None, CellValue::Text(text)) => self.dates.read(text),
            (None, CellValue::Json(_) | CellValue::Undecodable(_)) => None,
        }
    }

    fn detail(&self, cells: &impl RowCells) -> std::result::Result<Option<Box<Detail>>, String> {
        if self.columns[Session as usize..].iter().all(Option::is_none) {
            return Ok(None);
        }
        let pause =
            self.cell(cells, Delay).map(|delay| TimeUnit::Ms.read(delay, self.comma).filter(|pause| pause.0 >= 0));
        let pause = pause.map(|pause| pause.ok_or("`delay` is not a number of milliseconds")).transpose()?;
        // With delays and no session column, the whole file is one session.
        let single_session =
            (self.columns[Delay as usize].is_some() && self.columns[Session as usize].is_none()).then_some(0);
        Ok(Some(Box::new(Detail {
            session: self.cell(cells, Session).map(CellValue::id).or(single_session),
            id: self.cell(cells, Id).map(CellValue::id),
            parent: self.cell(cells, Parent).filter(|parent| parent.integer() != Some(-1)).map(CellValue::id),
            pause,
            ..Detail::default()
        })))
    }
}

/// A column of exactly this name, or else one that differs only in letter case and punctuation.
fn position(header: &[String], name: &str) -> Option<usize> {
    let plain = normalized(name);
    let exact = header.iter().position(|column| column == name);
    exact.or_else(|| header.iter().position(|column| normalized(column) == plain))
}
