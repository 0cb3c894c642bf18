//! JSON recordings: one object to a line, or a list of them, or a single one.

use std::io::{self, BufRead};
use std::path::Path;

use serde_json::{Map, Value};

use super::row::refuse_if_mostly_invalid;
use super::{InvalidRow, ReadResult, bytes};
use crate::error::{Error, Result};

pub const SAMPLE_ROWS: usize = 1000;
const SAMPLE_BYTES: usize = 4 << 20;

pub type Object = Map<String, Value>;

/// An object with its line number, or the problem that was found instead.
pub type ParsedObject = std::result::Result<(u64, Object), ReadResult>;

pub type Objects = Box<dyn Iterator<Item = ParsedObject> + Send>;

#[derive(Clone, Copy)]
pub struct JsonStart {
    title_lines: usize,
    is_json_lines: bool,
}

/// Where the JSON begins, if this is JSON at all.
pub fn find_start(head: &[u8]) -> Option<JsonStart> {
    let lines: Vec<&[u8]> = head.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).take(100).collect();
    let opens = |line: &&[u8]| {
        line.starts_with(b"{")
            || line.strip_prefix(b"[").is_some_and(|rest| matches!(rest.trim_ascii(), [] | [b'{' | b']', ..]))
    };
    let title_lines = lines.iter().position(opens)?;
    let is_whole = |line: &&[u8]| line.starts_with(b"{") && line.ends_with(b"}");
    let first = lines[title_lines];
    let is_json_lines =
        is_whole(&first) || (first.starts_with(b"{\"") && lines.get(title_lines + 1).is_none_or(is_whole));
    Some(JsonStart { title_lines, is_json_lines })
}

/// The field of this name, in any letter case.
pub fn field<'a>(object: &'a Object, name: &str) -> Option<&'a Value> {
    let spelled_otherwise = || object.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value);
    object.get(name).or_else(spelled_otherwise).filter(|value| !value.is_null())
}

pub fn objects(path: &Path, start: JsonStart) -> Result<Objects> {
    let (mut bytes, record_bytes) = bytes::open(path)?;
    for _ in 0..start.title_lines {
        bytes.skip_until(b'\n').map_err(|cause| Error::file("read", path, cause))?;
    }
    let path = path.to_owned();
    let mut splitter = Some(Splitter { bytes, line: start.title_lines as u64 + 1, text: Vec::new() });
    Ok(Box::new(std::iter::from_fn(move || {
        let open = splitter.as_mut()?;
        let next = if start.is_json_lines { open.next_line() } else { open.next_object() };
        record_bytes.reset();
        Some(match next.transpose()? {
            Ok(line) => {
                let text = String::from_utf8_lossy(&open.text);
                if matches!(text, std::borrow::Cow::Owned(_)) {
                    crate::input::warn_of_undecodable_text(&path, line);
                }
                serde_json::from_str(&text)
                    .map(|object| (line, object))
                    .map_err(|cause| ReadResult::Invalid(InvalidRow { line, reason: syntax_error(&cause) }))
            }
            Err(cause) => {
                let error = Error::file("read", &path, format!("line {}: {cause}", open.line));
                splitter = None;
                Err(ReadResult::Fatal(error))
            }
        })
    })))
}

/// For a file in a folder. What keeps it from being read is its only item.
pub fn objects_of_file(path: &Path) -> Objects {
    let start =
        bytes::head(path).and_then(|head| find_start(&head).ok_or_else(|| Error::file("read", path, "it is not JSON")));
    let opened = start.and_then(|start| objects(path, start));
    opened.unwrap_or_else(|error| Box::new(std::iter::once(Err(ReadResult::Fatal(error)))))
}

/// The first objects; at least one.
pub fn sample(path: &Path, parsed: Box<dyn Iterator<Item = ParsedObject> + '_>) -> Result<Vec<Object>> {
    let mut sample = Vec::new();
    let mut invalid_rows = Vec::new();
    let mut bytes = 0;
    for parsed in parsed.take(SAMPLE_ROWS) {
        match parsed {
            Ok((_, object)) => {
                bytes += serde_json::to_vec(&object).map_or(0, |text| text.len());
                sample.push(object);
            }
            Err(ReadResult::Fatal(error)) => return Err(error),
            Err(ReadResult::Invalid(invalid_row)) => invalid_rows.push(invalid_row),
            Err(ReadResult::Row(_)) => {}
        }
        if bytes > SAMPLE_BYTES {
            break;
        }
    }
    refuse_if_mostly_invalid(path, sample.len(), &invalid_rows)?;
    Ok(sample)
}

/// Leaves out the line and column, so that equal problems are counted together.
fn syntax_error(cause: &serde_json::Error) -> String {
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

    /// Finds the next top-level object by matching braces, so that a whole list need not fit in memory.
    fn next_object(&mut self) -> io::Result<Option<u64>> {
        self.text.clear();
        let mut depth = 0_u64;
        let mut in_string = false;
        let mut escaped = false;
        let mut first_line = None;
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
