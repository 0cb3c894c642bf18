//! A recording's bytes as UTF-8 with plain line ends: unzipped, decoded, and with a limit on each record.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::error::{Error, Result};

/// The longest line, CSV row or JSON object, with any blank lines before it.
const MAX_RECORD_BYTES: u64 = 64 << 20;

/// The limit on the compression ratio. That of real traces is below 50.
const MAX_EXPANSION: u64 = 250;

/// The ratio is not checked until this much has been decompressed.
const MIN_CHECKED_BYTES: u64 = 16 << 20;

const BUFFER_BYTES: usize = 1 << 16;

/// The bytes read since the current record began. A read fails once they exceed the limit.
#[derive(Clone, Default)]
pub struct RecordBytes(Arc<AtomicU64>);

impl RecordBytes {
    pub fn reset(&self) {
        self.0.store(0, Ordering::Relaxed);
    }
}

struct RecordLimitReader {
    inner: Box<dyn Read + Send>,
    record: RecordBytes,
    /// Lines end in a bare CR, as spreadsheets on a Mac can still save them.
    has_cr_line_ends: bool,
}

impl Read for RecordLimitReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.inner.read(buffer)?;
        if self.record.0.fetch_add(read as u64, Ordering::Relaxed) > MAX_RECORD_BYTES {
            return Err(io::Error::other(format!("a record is past the limit of {} MiB", MAX_RECORD_BYTES >> 20)));
        }
        if self.has_cr_line_ends {
            buffer[..read].iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
        }
        Ok(read)
    }
}

/// Fails as soon as the compression ratio so far exceeds the limit.
struct GzipReader {
    decoder: MultiGzDecoder<BufReader<File>>,
    produced: u64,
}

impl Read for GzipReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.decoder.read(buffer)?;
        self.produced += read as u64;
        if self.produced > MIN_CHECKED_BYTES
            && self.produced / MAX_EXPANSION > self.decoder.get_mut().stream_position()?
        {
            let cause =
                format!("it unzips to more than {MAX_EXPANSION} times its size; if that is right, unzip it first");
            return Err(io::Error::other(cause));
        }
        Ok(read)
    }
}

pub fn open(path: &Path) -> Result<(impl BufRead + Send + use<>, RecordBytes)> {
    let record = RecordBytes::default();
    let limited = limited(path, record.clone()).map_err(|cause| Error::file("read", path, cause))?;
    Ok((BufReader::with_capacity(BUFFER_BYTES, limited), record))
}

/// The file's first bytes, for detecting its format.
pub fn head(path: &Path) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    open(path)?.0.take(1 << 18).read_to_end(&mut head).map_err(|cause| Error::file("read", path, cause))?;
    Ok(head)
}

fn limited(path: &Path, record: RecordBytes) -> io::Result<RecordLimitReader> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a plain file, and a recording is read more than once; save it first"));
    }
    let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(path)?);
    let unzipped: Box<dyn Read + Send> = if file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        Box::new(GzipReader { decoder: MultiGzDecoder::new(file), produced: 0 })
    } else {
        Box::new(file)
    };
    // UTF-8 passes as it is, so that ids which differ only in invalid bytes stay different.
    let mut inner = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(unzipped);
    let mut start = Vec::new();
    inner.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut start)?;
    let has_cr_line_ends = start.contains(&b'\r') && !start.contains(&b'\n');
    Ok(RecordLimitReader { inner: Box::new(Cursor::new(start).chain(inner)), record, has_cr_line_ends })
}
