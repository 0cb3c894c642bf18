//! The journal: an append-only, checksummed record of a run as it happens. Parquet is unreadable without its footer,
//! so the tables are derived from this, by the same code whether the run ended well or was killed.
//!
//! After an 8-byte magic number come frames: a length and a CRC-32, each a little-endian u32, and then records.

mod record;

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::replay::{EventReceiver, JournalEvent};

const MAGIC: &[u8; 8] = b"abreast1";
const FRAME_HEADER: usize = 8;

/// What is written is safe from a kill at once, and from a power cut after this long.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// Disk space that is reserved at the start, so that a run which fills the disk can still be closed.
const RESERVED_BYTES: usize = 1 << 20;

pub struct Journal {
    /// An unlinked file, so that not even a kill leaves it behind.
    reserved_space: Option<File>,
    state: Arc<WriterState>,
}

struct WriterState {
    /// The file's length up to the end of its last whole frame.
    length: AtomicU64,
    /// The first error. Nothing is written after it.
    failure: OnceLock<io::Error>,
}

impl Journal {
    /// Writes every batch from `event_receiver` on a thread of its own, and also passes it to `observe`.
    pub fn create(
        path: &Path,
        event_receiver: EventReceiver,
        observe: impl FnMut(&[JournalEvent]) + Send + 'static,
    ) -> Result<Journal> {
        let created = File::create_new(path).and_then(|mut file| file.write_all(MAGIC).map(|()| file));
        let file = created.map_err(|cause| Error::file("write", path, cause))?;
        let state = Arc::new(WriterState { length: AtomicU64::new(MAGIC.len() as u64), failure: OnceLock::new() });
        let writer_state = state.clone();
        std::thread::spawn(move || write_batches(file, &event_receiver, &writer_state, observe));
        Ok(Journal { reserved_space: reserved_space(&path.with_extension("reserved")).ok(), state })
    }

    pub fn release_reserved_space(&mut self) {
        self.reserved_space = None;
    }

    /// The offset at which the next frame starts.
    pub fn length(&self) -> u64 {
        self.state.length.load(Ordering::Relaxed)
    }

    pub fn has_failed(&self) -> bool {
        self.state.failure.get().is_some()
    }

    pub fn failure(&self) -> Option<String> {
        self.state.failure.get().map(ToString::to_string)
    }
}

fn write_batches(
    mut file: File,
    batches: &EventReceiver,
    state: &WriterState,
    mut observe: impl FnMut(&[JournalEvent]),
) {
    let mut frame = Vec::new();
    let mut last_sync = Instant::now();
    // After a failure the queue is still emptied, so that no sender blocks.
    for batch in batches.iter().filter(|_| state.failure.get().is_none()) {
        let _span = tracing::info_span!("journal", events = batch.events.len()).entered();
        encode_frame(&batch.events, &mut frame);
        let mut written = file.write_all(&frame);
        if last_sync.elapsed() > SYNC_INTERVAL {
            written = written.and_then(|()| file.sync_data());
            last_sync = Instant::now();
        }
        observe(&batch.events);
        match written {
            Ok(()) => _ = state.length.fetch_add(frame.len() as u64, Ordering::Relaxed),
            Err(cause) => _ = state.failure.set(cause),
        }
        drop(batch.written);
    }
}

fn reserved_space(path: &Path) -> io::Result<File> {
    let mut file = File::create_new(path)?;
    std::fs::remove_file(path)?;
    file.write_all(&vec![0; RESERVED_BYTES]).map(|()| file)
}

fn encode_frame(events: &[JournalEvent], frame: &mut Vec<u8>) {
    frame.clear();
    frame.resize(FRAME_HEADER, 0);
    events.iter().for_each(|event| record::encode(event, frame));
    let (header, records) = frame.split_at_mut(FRAME_HEADER);
    header[..4].copy_from_slice(&(records.len() as u32).to_le_bytes());
    header[4..].copy_from_slice(&crc32fast::hash(records).to_le_bytes());
}

/// Passes on every event up to the first damaged or unfinished frame. Returns the number of bytes left unread.
pub fn read(path: &Path, each: impl FnMut(JournalEvent) -> Result<()>) -> Result<u64> {
    read_from(path, 0, each)
}

/// The same from `offset`, which is 0 or an earlier [`Journal::length`].
pub fn read_from(path: &Path, offset: u64, each: impl FnMut(JournalEvent) -> Result<()>) -> Result<u64> {
    let failed = |cause| Error::file("read", path, cause);
    let mut file = File::open(path).map_err(failed)?;
    let left = file.metadata().map_err(failed)?.len().saturating_sub(offset);
    file.seek(SeekFrom::Start(offset)).map_err(failed)?;
    let source = BufReader::with_capacity(1 << 18, file);
    if offset == 0 { read_whole(source, left, each) } else { read_frames(source, left, each) }
}

fn read_whole(mut source: impl Read, length: u64, each: impl FnMut(JournalEvent) -> Result<()>) -> Result<u64> {
    let mut magic = [0; MAGIC.len()];
    if source.read_exact(&mut magic).is_err() || magic != *MAGIC {
        return Ok(length);
    }
    read_frames(source, length.saturating_sub(MAGIC.len() as u64), each)
}

fn read_frames(mut source: impl Read, mut left: u64, mut each: impl FnMut(JournalEvent) -> Result<()>) -> Result<u64> {
    let mut header = [0; FRAME_HEADER];
    let mut records = Vec::new();
    while source.read_exact(&mut header).is_ok() {
        let [length, checksum] =
            [0, 4].map(|at| u32::from_le_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]]));
        records.clear();
        let is_whole = u64::from(length) <= left
            && source.by_ref().take(length.into()).read_to_end(&mut records).is_ok_and(|read| read == length as usize);
        if !is_whole || crc32fast::hash(&records) != checksum {
            break;
        }
        let mut rest = &records[..];
        while !rest.is_empty() {
            let Some(event) = record::decode(&mut rest) else { return Ok(left) };
            each(event)?;
        }
        left = left.saturating_sub(FRAME_HEADER as u64 + u64::from(length));
    }
    Ok(left)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::OutputKind;
    use crate::protocol::Output;
    use crate::replay::{Ended, Released};
    use crate::time::Nanos;

    fn event() -> impl Strategy<Value = JournalEvent> {
        let kinds = prop::sample::select(vec![
            OutputKind::Content,
            OutputKind::Reasoning,
            OutputKind::ToolCall,
            OutputKind::Empty,
        ]);
        prop_oneof![
            (any::<(u64, i64, u32, bool, bool, Option<String>)>(), kinds).prop_map(
                |((key, time, tokens, assumed, merged, text), kind)| {
                    JournalEvent::Output {
                        key,
                        output: Output { time: Nanos(time), kind, tokens, assumed, merged, text: text.map(Into::into) },
                    }
                }
            ),
            any::<(u64, i64, i64)>().prop_map(|(key, connected, sent)| JournalEvent::Sent {
                key,
                connecting: Nanos(1),
                connected: Nanos(connected),
                sent: Nanos(sent)
            }),
            any::<(u64, String)>().prop_map(|(key, id)| JournalEvent::Released(Box::new(Released {
                key,
                id,
                ..Released::default()
            }))),
            any::<(u64, Option<String>)>().prop_map(|(key, error)| JournalEvent::Ended(Box::new(Ended {
                key,
                error,
                ..Ended::default()
            }))),
        ]
    }

    fn events_in(bytes: &[u8]) -> Vec<JournalEvent> {
        let mut events = Vec::new();
        read_whole(bytes, bytes.len() as u64, |event| {
            events.push(event);
            Ok(())
        })
        .unwrap();
        events
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_cut_or_a_flipped_bit_costs_only_the_frames_from_there_on(
            batches in prop::collection::vec(prop::collection::vec(event(), 0..4), 0..5),
            position in any::<prop::sample::Index>(),
        ) {
            let (mut bytes, mut frame, mut ends) = (MAGIC.to_vec(), Vec::new(), Vec::new());
            for batch in &batches {
                encode_frame(batch, &mut frame);
                bytes.extend(&frame);
                ends.push(bytes.len());
            }
            prop_assert_eq!(events_in(&bytes), batches.concat());
            let position = position.index(bytes.len());
            let intact = batches[..ends.iter().filter(|end| **end <= position).count()].concat();
            prop_assert_eq!(&events_in(&bytes[..position]), &intact);
            bytes[position] ^= 0x10;
            prop_assert_eq!(&events_in(&bytes), &intact);
        }

        #[test]
        fn whatever_decodes_from_any_bytes_encodes_to_the_same_event(tag in 0..7_u8, noise in any::<Vec<u8>>()) {
            let bytes = [vec![tag], noise].concat();
            if let Some(event) = record::decode(&mut &bytes[..]) {
                let mut again = Vec::new();
                record::encode(&event, &mut again);
                prop_assert_eq!(record::decode(&mut &again[..]), Some(event));
            }
        }
    }
}
