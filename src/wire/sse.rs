//! Server-sent events, by the WHATWG grammar. The result is the same wherever the bytes are split.

/// An engine may echo a whole prompt's ids in one event.
pub const MAX_EVENT_BYTES: usize = 16 << 20;

const MAX_INVALID_BYTES: usize = 2048;

#[derive(Default)]
pub struct SseParser {
    /// The start of a line whose end has not arrived.
    line: Vec<u8>,
    data: Vec<u8>,
    is_error: bool,
    /// It has a type of its own, as in `event: ping`.
    is_named: bool,
    after_carriage_return: bool,
    started: bool,
    /// The first lines that are not valid in an event stream, such as those of a web page.
    pub invalid_lines: Vec<u8>,
}

pub struct SseEvent<'a> {
    pub data: &'a [u8],
    /// Sent as `event: error`, or in the `error:` field of older llama.cpp.
    pub is_error: bool,
}

pub struct EventTooLong;

impl SseParser {
    pub fn feed(&mut self, mut bytes: &[u8], on_event: &mut impl FnMut(SseEvent)) -> Result<(), EventTooLong> {
        while !bytes.is_empty() {
            if std::mem::take(&mut self.after_carriage_return) && bytes[0] == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            if self.line.len() + self.data.len() + end.unwrap_or(bytes.len()) > MAX_EVENT_BYTES {
                return Err(EventTooLong);
            }
            let Some(end) = end else {
                self.line.extend_from_slice(bytes);
                break;
            };
            self.end_line(&bytes[..end], on_event);
            self.after_carriage_return = bytes[end] == b'\r';
            bytes = &bytes[end + 1..];
        }
        Ok(())
    }

    /// Gives the last event if no blank line followed it. The grammar would drop it, though it may be complete.
    pub fn finish(&mut self, on_event: &mut impl FnMut(SseEvent)) {
        self.end_line(b"", on_event);
        self.end_line(b"", on_event);
    }

    fn end_line(&mut self, rest: &[u8], on_event: &mut impl FnMut(SseEvent)) {
        if self.line.is_empty() {
            return self.parse_line(rest, on_event);
        }
        let mut line = std::mem::take(&mut self.line);
        line.extend_from_slice(rest);
        self.parse_line(&line, on_event);
    }

    fn parse_line(&mut self, mut line: &[u8], on_event: &mut impl FnMut(SseEvent)) {
        if !std::mem::replace(&mut self.started, true) {
            line = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line);
        }
        if line.is_empty() {
            let data = self.data.trim_ascii();
            let is_keep_alive = self.is_named && !self.is_error && !data.starts_with(b"{") && data != b"[DONE]";
            if !data.is_empty() && !is_keep_alive {
                on_event(SseEvent { data, is_error: self.is_error });
            }
            self.data.clear();
            self.is_error = false;
            self.is_named = false;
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
            _ => self.invalid_lines.extend(line.iter().chain(b"\n").take(MAX_INVALID_BYTES - self.invalid_lines.len())),
        }
    }
}
