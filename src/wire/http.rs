//! The framing of one HTTP/1.1 response (RFC 9112, sections 6 and 7). It borrows each read, and keeps only an
//! incomplete last line, so a thread's streams can share one buffer.

const MAX_HEAD_BYTES: usize = 1 << 16;
const MAX_HEADERS: usize = 128;

#[derive(Default)]
pub struct ResponseParser {
    next: Part,
    partial_line: Vec<u8>,
    status: Option<u16>,
}

/// What the next byte belongs to, with the count of bytes left in it.
#[derive(Clone, Copy, Default, PartialEq)]
enum Part {
    #[default]
    Head,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Sized(u64),
    UntilClosed,
    Over,
}

impl ResponseParser {
    /// None until the head is whole.
    pub fn status(&self) -> Option<u16> {
        self.status
    }

    pub fn is_over(&self) -> bool {
        self.next == Part::Over
    }

    /// Whether the body is complete if the connection closes now.
    pub fn may_close(&self) -> bool {
        matches!(self.next, Part::UntilClosed | Part::Over)
    }

    /// Takes the next piece of the body off `bytes`. None once they are used up, or the body is over.
    pub fn next_body_part<'a>(&mut self, bytes: &mut &'a [u8]) -> Result<Option<&'a [u8]>, String> {
        while !bytes.is_empty() {
            let next = self.next;
            let mut up_to = |left: u64, more: fn(u64) -> Part, then: Part| {
                let (piece, rest) = bytes.split_at(left.min(bytes.len() as u64) as usize);
                let left = left - piece.len() as u64;
                *bytes = rest;
                self.next = if left > 0 { more(left) } else { then };
                Ok(Some(piece))
            };
            match next {
                Part::Chunk(left) => return up_to(left, Part::Chunk, Part::ChunkEnd),
                Part::Sized(left) => return up_to(left, Part::Sized, Part::Over),
                Part::UntilClosed => return Ok(Some(std::mem::take(bytes))),
                Part::Head => self.read_head(bytes)?,
                Part::ChunkSize | Part::ChunkEnd => self.read_line(bytes)?,
                Part::Over => break,
            }
        }
        Ok(None)
    }

    fn read_head(&mut self, bytes: &mut &[u8]) -> Result<(), String> {
        let earlier = self.partial_line.len();
        let taken = bytes.len().min(MAX_HEAD_BYTES - earlier);
        self.partial_line.extend_from_slice(&bytes[..taken]);
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Response::new(&mut headers);
        match head.parse(&self.partial_line).map_err(|cause| cause.to_string())? {
            httparse::Status::Complete(length) => {
                self.next = part_after_head(&head)?;
                self.status = head.code.filter(|_| self.next != Part::Head);
                *bytes = &bytes[length - earlier..];
                self.partial_line = Vec::new();
            }
            _ if self.partial_line.len() == MAX_HEAD_BYTES => {
                return Err(format!("its head is past the limit of {} KiB", MAX_HEAD_BYTES >> 10));
            }
            _ => *bytes = &[],
        }
        Ok(())
    }

    fn read_line(&mut self, bytes: &mut &[u8]) -> Result<(), String> {
        let broken = || "its chunks are malformed".to_owned();
        let end = bytes.iter().position(|byte| *byte == b'\n');
        let (mut line, rest) = bytes.split_at(end.map_or(bytes.len(), |end| end + 1));
        *bytes = rest;
        if self.partial_line.len() + line.len() > MAX_HEAD_BYTES {
            return Err(broken());
        }
        if end.is_none() || !self.partial_line.is_empty() {
            self.partial_line.extend_from_slice(line);
            line = &self.partial_line;
        }
        if end.is_some() {
            self.next = match (self.next, httparse::parse_chunk_size(line)) {
                (Part::ChunkEnd, _) if line == b"\r\n" => Part::ChunkSize,
                (Part::ChunkSize, Ok(httparse::Status::Complete((_, size)))) if line[0].is_ascii_hexdigit() => {
                    if size == 0 { Part::Over } else { Part::Chunk(size) }
                }
                _ => return Err(broken()),
            };
            self.partial_line.clear();
        }
        Ok(())
    }
}

/// What follows a head: after an interim one, such as `100 Continue`, another head.
fn part_after_head(head: &httparse::Response) -> Result<Part, String> {
    let value = |name: &str| {
        let header = head.headers.iter().rfind(|header| header.name.eq_ignore_ascii_case(name))?;
        header.value.rsplit(|byte| *byte == b',').next().map(<[u8]>::trim_ascii)
    };
    Ok(match (head.code, value("transfer-encoding"), value("content-length")) {
        (Some(100 | 102..=199), ..) => Part::Head,
        (Some(101 | 204 | 304), ..) => Part::Over,
        (_, Some(coding), _) if coding.eq_ignore_ascii_case(b"chunked") => Part::ChunkSize,
        (_, None, Some(length)) => match str::from_utf8(length).ok().and_then(|length| length.parse().ok()) {
            Some(0) => Part::Over,
            Some(length) => Part::Sized(length),
            None => return Err("its content-length is not a number".into()),
        },
        _ => Part::UntilClosed,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The status, the body, and whether it may end there.
    fn read(bytes: &[u8], size: usize) -> (Option<u16>, Vec<u8>, Result<bool, String>) {
        let (mut response, mut body) = (ResponseParser::default(), Vec::new());
        let read = bytes.chunks(size).try_for_each(|mut bytes| {
            while let Some(piece) = response.next_body_part(&mut bytes)? {
                body.extend(piece);
            }
            Ok(())
        });
        (response.status(), body, read.map(|()| response.may_close()))
    }

    #[test]
    fn each_framing_gives_its_body_and_knows_whether_it_is_whole() {
        let malformed = || Err("its chunks are malformed".to_owned());
        for (rest, body, end) in [
            ("\r\nuntil closed", "until closed", Ok(true)),
            ("Content-Length: 2\r\n\r\nabc", "ab", Ok(true)),
            ("Content-Length: 4\r\n\r\nabc", "abc", Ok(false)),
            ("Content-Length: 1\r\nTransfer-Encoding: Chunked\r\n\r\n2;x=y\r\nab\r\n0\r\nA: b\r\n\r\n", "ab", Ok(true)),
            ("Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n", "ab", Ok(false)),
            ("Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n", "a", malformed()),
            ("Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n\r\n", "a", malformed()),
            ("Transfer-Encoding: chunked\r\n\r\n10000000000000000\r\n", "", malformed()),
        ] {
            let bytes = format!("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n{rest}");
            assert_eq!(read(bytes.as_bytes(), 1000), (Some(200), body.into(), end), "{rest}");
        }
        assert_eq!(read(b"SSH-2.0", 3), (None, vec![], Err("invalid HTTP version".into())));
        let endless = format!("HTTP/1.1 200 OK\r\nA: {}", "b".repeat(MAX_HEAD_BYTES));
        assert_eq!(read(endless.as_bytes(), 5000).2, Err("its head is past the limit of 64 KiB".into()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_chunks_come_through_any_split(chunks in prop::collection::vec("(?s).{1,40}", 0..6), size in 1..60_usize) {
            let framed: String = chunks.iter().map(|chunk| format!("{:X}\r\n{chunk}\r\n", chunk.len())).collect();
            let bytes = format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{framed}0\r\n\r\n");
            prop_assert_eq!(read(bytes.as_bytes(), size), (Some(200), chunks.concat().into(), Ok(true)));
        }

        #[test]
        fn any_bytes_read_alike_wherever_they_are_split(
            text in "(HTTP/1.1 [12]00 OK\r\n)?(transfer-encoding: chunked\r\n|content-length: [0-9x]\r\n)?(\r\n|\n|[0-3af;]|.){0,20}",
            size in 1..20_usize,
        ) {
            prop_assert_eq!(read(text.as_bytes(), size), read(text.as_bytes(), 1000));
        }
    }
}
