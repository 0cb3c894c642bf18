//! Server-sent events, by the WHATWG grammar. The reading is the same wherever the bytes are split.

/// An engine may echo a whole prompt's ids in one event.
pub const MAX_EVENT_BYTES: usize = 16 << 20;

const STRAY_KEPT: usize = 2048;

#[derive(Default)]
pub struct Parser {
    /// The start of a line that a read ended in.
    line: Vec<u8>,
    data: Vec<u8>,
    is_error: bool,
    /// It has a type of its own, as in `event: ping`.
    is_named: bool,
    after_return: bool,
    started: bool,
    /// The first lines that are no field of the grammar, such as those of a web page.
    pub stray: Vec<u8>,
}

pub struct Event<'a> {
    pub data: &'a [u8],
    /// Sent as `event: error`, or in the `error:` field of older llama.cpp.
    pub is_error: bool,
}

pub struct TooLong;

impl Parser {
    pub fn feed(&mut self, mut bytes: &[u8], each: &mut impl FnMut(Event)) -> Result<(), TooLong> {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.after_return) && bytes[0] == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            if self.line.len() + self.data.len() + end.unwrap_or(bytes.len()) > MAX_EVENT_BYTES {
                return Err(TooLong);
            }
            let Some(end) = end else {
                self.line.extend_from_slice(bytes);
                break;
            };
            self.end_line(&bytes[..end], each);
            self.after_return = bytes[end] == b'\r';
            bytes = &bytes[end + 1..];
        }
        Ok(())
    }

    /// Gives the event that the stream ended in, if any. The grammar would drop it, though it may be whole.
    pub fn finish(&mut self, each: &mut impl FnMut(Event)) {
        self.end_line(b"", each);
        self.end_line(b"", each);
    }

    fn end_line(&mut self, rest: &[u8], each: &mut impl FnMut(Event)) {
        if self.line.is_empty() {
            return self.take_line(rest, each);
        }
        let mut line = std::mem::take(&mut self.line);
        line.extend_from_slice(rest);
        self.take_line(&line, each);
    }

    fn take_line(&mut self, mut line: &[u8], each: &mut impl FnMut(Event)) {
        if !std::mem::replace(&mut self.started, true) {
            line = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line);
        }
        if line.is_empty() {
            let data = self.data.trim_ascii();
            let is_aside = self.is_named && !self.is_error && !data.starts_with(b"{") && data != b"[DONE]";
            if !data.is_empty() && !is_aside {
                each(Event { data, is_error: self.is_error });
            }
            self.data.clear();
            (self.is_error, self.is_named) = (false, false);
            return;
        }
        let colon = memchr::memchr(b':', line).unwrap_or(line.len());
        let value = line.get(colon + 1..).unwrap_or_default();
        let value = value.strip_prefix(b" ").unwrap_or(value);
        match &line[..colon] {
            name @ (b"data" | b"error") => {
                self.is_error |= name == b"error";
                self.data.extend_from_slice(value);
                self.data.push(b'\n');
            }
            b"event" => {
                self.is_error |= value.trim_ascii() == b"error";
                self.is_named = !matches!(value.trim_ascii(), b"" | b"message");
            }
            b"" | b"id" | b"retry" => {}
            _ => self.stray.extend(line.iter().chain(b"\n").take(STRAY_KEPT - self.stray.len())),
        }
    }
}
