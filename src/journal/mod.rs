//! The journal: an append-only, checksummed record of a run as it happens. Parquet is unreadable without its footer,
//! so the tables are derived from this, by the same code whether the run ended well or was killed.
//!
//! After an 8-byte mark come frames: a length and a CRC-32, each a little-endian u32, and then records.

mod record;

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::replay::{EventReceiver, JournalEvent};

const MARK: &[u8; 8] = b"abreast1";
const FRAME_HEADER: usize = 8;

/// What is written is safe from a kill at once, and from a power cut after this long.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// Room that is held from the start, so that a run which fills the disk can still be closed.
const RESERVED_BYTES: usize = 1 << 20;

pub struct Journal {
    /// A file without a name, which not even a kill can leave behind.
    reserved_space: Option<File>,
    /// Raised when a write fails, so that the run stops.
    pub halt: Arc<AtomicBool>,
    failure: Arc<Mutex<Option<io::Error>>>,
}

impl Journal {
    /// Writes whatever comes to `inbox` on a thread of its own, and shows it to `observe`.
    pub fn create(
        path: &Path,
        event_receiver: EventReceiver,
        mut observe: impl FnMut(&[JournalEvent]) + Send + 'static,
    ) -> Result<Journal> {
        let created = File::create_new(path).and_then(|mut file| file.write_all(MARK).map(|()| file));
        let mut file = created.map_err(|cause| Error::file("write", path, cause))?;
        let journal = Journal {
            reserved_space: reserved_space(&path.with_extension("ballast")).ok(),
            halt: Arc::default(),
            failure: Arc::default(),
        };
        let (halt, failure) = (journal.halt.clone(), journal.failure.clone());
        std::thread::spawn(move || {
            let (mut frame, mut synced) = (Vec::new(), Instant::now());
            for batch in event_receiver.iter().filter(|_| !halt.load(Ordering::Relaxed)) {
                let _span = tracing::info_span!("journal", events = batch.events.len()).entered();
                encode_frame(&batch.events, &mut frame);
                let mut written = file.write_all(&frame);
                if synced.elapsed() > SYNC_INTERVAL {
                    (written, synced) = (written.and_then(|()| file.sync_data()), Instant::now());
                }
                observe(&batch.events);
                if let Err(cause) = written {
                    *failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(cause);
                    halt.store(true, Ordering::Relaxed);
                }
                drop(batch.written);
            }
        });
        Ok(journal)
    }

    pub fn drop_reserved_space(&mut self) {
        self.reserved_space = None;
    }

    pub fn failure(&self) -> Option<String> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map(ToString::to_string)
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

/// Gives every event up to the first damaged or unfinished frame, and then the count of bytes left unread.
pub fn read(path: &Path, each: impl FnMut(JournalEvent) -> Result<()>) -> Result<u64> {
    let failed = |cause| Error::file("read", path, cause);
    let file = File::open(path).map_err(failed)?;
    let length = file.metadata().map_err(failed)?.len();
    read_frames(BufReader::with_capacity(1 << 18, file), length, each)
}

fn read_frames(mut source: impl Read, mut left: u64, mut each: impl FnMut(JournalEvent) -> Result<()>) -> Result<u64> {
    let (mut header, mut records) = ([0; FRAME_HEADER], Vec::new());
    if source.read_exact(&mut header).is_err() || header != *MARK {
        return Ok(left);
    }
    left = left.saturating_sub(MARK.len() as u64);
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
                        output: Output { time: Nanos(time), kind, tokens, assumed, merged, text },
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
        read_frames(bytes, bytes.len() as u64, |event| {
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
            let (mut bytes, mut frame, mut ends) = (MARK.to_vec(), Vec::new(), Vec::new());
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
