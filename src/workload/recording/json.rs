//! JSON recordings: one object to a line, or a list of them, or a single one.

use std::io::{self, BufRead};
use std::path::Path;

use serde_json::{Map, Value};

use super::cells::{Cell, Comma};
use super::columns::{self, Cells, Layout, plain};
use super::{Entries, Entry, Flaw, Settings, bodies, bytes, weka};
use crate::error::{Error, Result};
use crate::model::{Format, Reading};

const SAMPLE_ROWS: usize = 1000;
const SAMPLE_BYTES: usize = 4 << 20;

pub type Object = Map<String, Value>;

/// An object with its line, or what came in its place.
pub type Found = std::result::Result<(u64, Object), Entry>;

#[derive(Clone, Copy)]
pub struct Start {
    title_lines: usize,
    one_to_a_line: bool,
}

/// Where the JSON begins, if this is JSON at all.
pub fn find_start(head: &[u8]) -> Option<Start> {
    let lines: Vec<&[u8]> = head.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).take(100).collect();
    let opens = |line: &&[u8]| {
        line.starts_with(b"{")
            || line.strip_prefix(b"[").is_some_and(|rest| matches!(rest.trim_ascii(), [] | [b'{' | b']', ..]))
    };
    let title_lines = lines.iter().position(opens)?;
    let is_whole = |line: &&[u8]| line.starts_with(b"{") && line.ends_with(b"}");
    let first = lines[title_lines];
    let one_to_a_line =
        is_whole(&first) || (first.starts_with(b"{\"") && lines.get(title_lines + 1).is_none_or(is_whole));
    Some(Start { title_lines, one_to_a_line })
}

/// The field of this name, in any letter case.
pub fn field<'a>(object: &'a Object, name: &str) -> Option<&'a Value> {
    let spelled_otherwise = || object.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value);
    object.get(name).or_else(spelled_otherwise).filter(|value| !value.is_null())
}

pub fn objects(path: &Path, start: Start) -> Result<impl Iterator<Item = Found> + Send + use<>> {
    let (mut bytes, allowance) = bytes::open(path)?;
    for _ in 0..start.title_lines {
        bytes.skip_until(b'\n').map_err(|cause| Error::file("read", path, cause))?;
    }
    let (path, mut splitter) =
        (path.to_owned(), Some(Splitter { bytes, line: start.title_lines as u64 + 1, text: Vec::new() }));
    Ok(std::iter::from_fn(move || {
        let open = splitter.as_mut()?;
        let next = if start.one_to_a_line { open.next_line() } else { open.next_object() };
        allowance.reset();
        Some(match next.transpose()? {
            Ok(line) => {
                let text = String::from_utf8_lossy(&open.text);
                if matches!(text, std::borrow::Cow::Owned(_)) {
                    crate::input::warn_of_undecodable_text(&path, line);
                }
                serde_json::from_str(&text)
                    .map(|object| (line, object))
                    .map_err(|cause| Entry::Flaw(Flaw { line, reason: why_broken(&cause) }))
            }
            Err(cause) => {
                let error = Error::file("read", &path, format!("line {}: {cause}", open.line));
                splitter = None;
                Err(Entry::Broken(error))
            }
        })
    }))
}

/// Without the parser's own line and column, so that like flaws are counted together.
fn why_broken(cause: &serde_json::Error) -> String {
    match cause.to_string().split(" at line").next().unwrap_or_default() {
        _ if cause.is_data() => "it is not a JSON object".into(),
        "recursion limit exceeded" => "its JSON is nested past the limit of 128 levels".into(),
        reason => format!("broken JSON: {reason}"),
    }
}

struct Splitter<R> {
    bytes: R,
    line: u64,
    text: Vec<u8>,
}

impl<R: BufRead> Splitter<R> {
    fn next_line(&mut self) -> io::Result<Option<u64>> {
        self.text.clear();
        while self.text.trim_ascii().is_empty() {
            self.text.clear();
            if self.bytes.read_until(b'\n', &mut self.text)? == 0 {
                return Ok(None);
            }
            self.line += 1;
        }
        Ok(Some(self.line - 1))
    }

    /// Finds the next outermost object by its braces, so that a list need not fit in memory.
    fn next_object(&mut self) -> io::Result<Option<u64>> {
        self.text.clear();
        let (mut depth, mut in_string, mut escaped, mut first_line) = (0_u64, false, false, None);
        loop {
            let buffer = self.bytes.fill_buf()?;
            if buffer.is_empty() {
                return Ok(first_line);
            }
            let end = buffer.iter().position(|&byte| {
                self.line += u64::from(byte == b'\n');
                if depth == 0 && byte != b'{' {
                    return false;
                }
                first_line.get_or_insert(self.line);
                self.text.push(byte);
                match byte {
                    _ if std::mem::take(&mut escaped) => {}
                    b'\\' => escaped = in_string,
                    b'"' => in_string = !in_string,
                    b'{' if !in_string => depth += 1,
                    b'}' if !in_string => depth -= 1,
                    _ => {}
                }
                depth == 0
            });
            let used = end.map_or(buffer.len(), |end| end + 1);
            self.bytes.consume(used);
            if end.is_some() {
                return Ok(first_line);
            }
        }
    }
}

pub fn read(settings: &Settings, start: Start) -> Result<(Reading, Entries)> {
    read_objects(settings, || objects(&settings.path, start))
}

/// Reads whatever format the objects are in. `open` starts again from the first.
pub fn read_objects<I>(settings: &Settings, open: impl Fn() -> Result<I>) -> Result<(Reading, Entries)>
where
    I: Iterator<Item = Found> + Send + 'static,
{
    let sample = sample(settings, open()?)?;
    let header = header(&sample);
    let has = |name: &str| sample.iter().any(|object| field(object, name).is_some());
    let layout = Layout::find(settings, &header, Comma::Unknown);
    let is = |format, telling: bool| settings.format.map_or(telling, |given| given == format);
    if is(Format::Weka, has("requests") && has("block_size")) {
        return Ok((weka::reading(settings, &sample[0]), weka::entries(settings, 0, open()?)));
    }
    if is(Format::Sharegpt, has("conversations")) {
        return Ok(bodies::read_sharegpt(open()?));
    }
    if is(Format::Openai, layout.is_none() && settings.columns.input.is_none() && sample.iter().any(bodies::is_request))
    {
        return Ok(bodies::read_requests(&sample, open()?));
    }
    let mut layout = layout.ok_or_else(|| columns::unknown(settings, &header))?;
    let rows: Vec<Keyed> = sample.iter().map(|object| Keyed { object, header: &header }).collect();
    layout.calibrate(settings, &rows, |column| {
        let name = header[column].clone();
        Ok(open()?.filter_map(move |found| Some(field(&found.ok()?.1, &name)?.as_str()?.to_owned())))
    })?;
    let reading = layout.reading;
    let entry = move |found: Found| {
        found.map_or_else(
            |entry| entry,
            |(line, object)| layout.entry(line, &Keyed { object: &object, header: &header }),
        )
    };
    Ok((reading, Box::new(open()?.map(entry))))
}

/// The first objects; at least one.
fn sample(settings: &Settings, found: impl Iterator<Item = Found>) -> Result<Vec<Object>> {
    let (mut sample, mut flaws, mut bytes) = (Vec::new(), Vec::new(), 0);
    for found in found.take(SAMPLE_ROWS) {
        match found {
            Ok((_, object)) => {
                bytes += serde_json::to_vec(&object).map_or(0, |text| text.len());
                sample.push(object);
            }
            Err(Entry::Broken(error)) => return Err(error),
            Err(Entry::Flaw(flaw)) => flaws.push(flaw),
            Err(Entry::Row(_)) => {}
        }
        if bytes > SAMPLE_BYTES {
            break;
        }
    }
    super::refuse_if_mostly_flawed(&settings.path, sample.len(), &flaws)?;
    Ok(sample)
}

/// Every key of the sample, with those one level down as `usage.prompt_tokens`.
fn header(sample: &[Object]) -> Vec<String> {
    let mut header: Vec<String> = Vec::new();
    for (key, value) in sample.iter().flatten() {
        let inner = value.as_object().into_iter().flat_map(Map::keys).map(|inner| format!("{key}.{inner}"));
        for name in std::iter::once(key.clone()).chain(inner) {
            if header.len() < 200 && !header.contains(&name) && header.iter().all(|known| plain(known) != plain(&name))
            {
                header.push(name);
            }
        }
    }
    header
}

struct Keyed<'a> {
    object: &'a Object,
    header: &'a [String],
}

impl Cells for Keyed<'_> {
    fn cell(&self, column: usize) -> Option<Cell<'_>> {
        let name = self.header.get(column)?;
        let nested =
            || name.split_once('.').and_then(|(outer, inner)| field(field(self.object, outer)?.as_object()?, inner));
        Cell::from_json(field(self.object, name).or_else(nested)?)
    }
}
