//! Reads the ring of events that one probed process writes, while it runs or after it died.
//!
//! The file is a header and a ring, in the machine's byte order. ring.c and abreast_ring.py write it.
//!
//! | Part | Fields |
//! |---|---|
//! | Header, 64 bytes | `abreast1`; then u64: capacity, head, (the writer's own), pid |
//! | Record | u64 stamp, serial; i64 start, end, value; u32 length, tid; u16 site, flags; u32 keys; the keys |
//! | Key | u8 kind, phase; u16 text length; i32 number, tokens, position; the text |
//!
//! Positions count all bytes ever written, and `head` is the next. A record starts at its position modulo the capacity,
//! and may run on past the ring's end. Its stamp derives from its position and is written last, so a record that is
//! unfinished, or left from an earlier lap, is never taken for one.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use super::fields::Fields;
use crate::time::Nanos;

const MAGIC: [u8; 8] = *b"abreast1";
const HEADER_BYTES: usize = 64;
const RECORD_BYTES: usize = 56;
const MAX_RECORD_BYTES: u64 = 1 << 18;
const STAMP: u64 = 0xAB5E_A57A_B5EA_57AB;

#[derive(Clone, Debug, PartialEq)]
pub struct ProbeEvent {
    pub site: u16,
    pub tid: u32,
    pub start: Nanos,
    pub end: Nanos,
    pub resumed: bool,
    pub value: Option<i64>,
    pub keys: Vec<CallKey>,
}

/// An id that a call read, with its share of the batch if the call is one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallKey {
    pub id: EntityId,
    pub tokens: Option<u32>,
    pub position: Option<u32>,
    pub prefill: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EntityId {
    /// A client's id, or `None` for a request that came without one.
    Request(Option<InternedId>),
    /// The engine's id for a request, the same in all its processes.
    NamedTask(InternedId),
    /// The engine's id for a request, within this process.
    Task(i32),
    Slot(i32),
    Socket(i32),
}

/// An id, as an index into an [`IdInterner`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InternedId(usize);

/// Stores each id's text once, since a batch repeats its ids at every step.
#[derive(Default)]
pub struct IdInterner {
    texts: Vec<String>,
    known: std::collections::HashMap<String, InternedId>,
}

impl IdInterner {
    pub fn intern(&mut self, text: &str) -> InternedId {
        if let Some(name) = self.known.get(text) {
            return *name;
        }
        let name = InternedId(self.texts.len());
        self.texts.push(text.to_owned());
        self.known.insert(text.to_owned(), name);
        name
    }

    pub fn text(&self, name: InternedId) -> &str {
        &self.texts[name.0]
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Ring {
    pub pid: u32,
    pub events: Vec<ProbeEvent>,
    /// The oldest events, which newer ones have replaced.
    pub overwritten: u64,
    /// Events among those read that were too long or never finished.
    pub skipped: u64,
}

struct RingHeader {
    capacity: u64,
    head: u64,
    pid: u32,
}

impl RingHeader {
    fn parse(bytes: &[u8]) -> Option<RingHeader> {
        let mut fields = Fields(bytes.strip_prefix(&MAGIC)?);
        let mut word = || fields.take(u64::from_ne_bytes);
        let capacity = word()?;
        let head = word()?;
        let _writers_own = word()?;
        let pid = word()?;
        (capacity > 0 && capacity.is_multiple_of(8)).then_some(RingHeader { capacity, head, pid: pid.try_into().ok()? })
    }

    fn read(file: &mut File) -> io::Result<RingHeader> {
        let mut bytes = [0; HEADER_BYTES];
        file.rewind()?;
        file.read_exact(&mut bytes)?;
        RingHeader::parse(&bytes).ok_or_else(|| io::Error::other("it is not an event buffer"))
    }
}

pub fn read(path: &Path, names: &mut IdInterner) -> io::Result<Ring> {
    let mut file = File::open(path)?;
    let header = RingHeader::read(&mut file)?;
    let mut bytes = Vec::new();
    (&file).take(header.head.min(header.capacity.saturating_add(MAX_RECORD_BYTES))).read_to_end(&mut bytes)?;
    // Records that the writer overwrote during the copy may be torn, so they are skipped.
    let oldest = RingHeader::read(&mut file)?.head.saturating_sub(header.capacity);
    Ok(parse(&header, &bytes, oldest, names))
}

fn parse(header: &RingHeader, bytes: &[u8], oldest: u64, names: &mut IdInterner) -> Ring {
    let mut ring = Ring { pid: header.pid, ..Ring::default() };
    let mut first_serial = u64::MAX;
    let mut last_serial = 0;
    let mut position = oldest.max(header.head.saturating_sub(header.capacity)) & !7;
    while position < header.head {
        let offset = position % header.capacity;
        let rest = usize::try_from(offset).ok().and_then(|offset| bytes.get(offset..)).unwrap_or_default();
        let step = match record(rest, position, names) {
            Some((event, serial, length)) => {
                ring.events.push(event);
                first_serial = first_serial.min(serial);
                last_serial = last_serial.max(serial);
                length
            }
            // A file that was cut short has nothing more on this lap.
            None if rest.is_empty() => header.capacity - offset,
            None => 8,
        };
        position = position.saturating_add(step);
    }
    if !ring.events.is_empty() {
        ring.overwritten = if oldest > 0 { first_serial } else { 0 };
        ring.skipped = (last_serial - ring.overwritten).saturating_sub(ring.events.len() as u64 - 1);
    }
    ring
}

/// The event at the start of `bytes`, with its serial number and its length.
fn record(bytes: &[u8], position: u64, names: &mut IdInterner) -> Option<(ProbeEvent, u64, u64)> {
    let mut fields = Fields(bytes);
    fields.take(u64::from_ne_bytes).filter(|stamp| *stamp == position ^ STAMP)?;
    let serial = fields.take(u64::from_ne_bytes)?;
    let start = Nanos(fields.take(i64::from_ne_bytes)?);
    let end = Nanos(fields.take(i64::from_ne_bytes)?);
    let value = Some(fields.take(i64::from_ne_bytes)?).filter(|value| *value != i64::MIN);
    let length = fields.take(u32::from_ne_bytes)?;
    let tid = fields.take(u32::from_ne_bytes)?;
    let site = fields.take(u16::from_ne_bytes)?;
    let flags = fields.take(u16::from_ne_bytes)?;
    let count = fields.take(u32::from_ne_bytes)?;
    let mut fields = Fields(bytes.get(RECORD_BYTES..length as usize)?);
    let keys = (0..count).map(|_| key(&mut fields, names)).collect::<Option<_>>()?;
    let event = ProbeEvent { site, tid, start, end, resumed: flags & 1 == 1, value, keys };
    (start <= end).then_some((event, serial, length.into()))
}

fn key(fields: &mut Fields, names: &mut IdInterner) -> Option<CallKey> {
    let [kind, phase] = fields.take(|bytes: [u8; 2]| bytes)?;
    let length = fields.take(u16::from_ne_bytes)?;
    let number = fields.take(i32::from_ne_bytes)?;
    let mut count = || fields.take(i32::from_ne_bytes).map(|count| u32::try_from(count).ok());
    let tokens = count()?;
    let position = count()?;
    let text = String::from_utf8_lossy(fields.0.split_off(..usize::from(length))?);
    let name = Some(text.trim_ascii()).filter(|text| !text.is_empty()).map(|text| names.intern(text));
    let id = match kind {
        1 => EntityId::Request(name),
        2 => name.map_or(EntityId::Task(number), EntityId::NamedTask),
        3 => EntityId::Slot(number),
        4 => EntityId::Socket(number),
        _ => return None,
    };
    Some(CallKey { id, tokens, position, prefill: (phase != 0).then_some(phase == 1) })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// 80 bytes: event `serial` starts at 10 × serial, and serves the request "r<serial>".
    fn planted_record(serial: u64) -> Vec<u8> {
        let text = format!("r{serial:07}");
        let words = [(serial * 80) ^ STAMP, serial, serial * 10, serial * 10 + 5, 1 << 63].map(u64::to_ne_bytes);
        let fields: [&[u8]; 9] = [
            words.as_flattened(),
            &80u32.to_ne_bytes(),
            &7u32.to_ne_bytes(),
            &[0; 4],
            &1u32.to_ne_bytes(),
            &[1, 0],
            &8u16.to_ne_bytes(),
            &[0xff; 12],
            text.as_bytes(),
        ];
        fields.concat()
    }

    fn planted_ring(capacity: u64, records: u64) -> (RingHeader, Vec<u8>) {
        let mut bytes = vec![0; capacity as usize + 80];
        for serial in 0..records {
            bytes[(serial * 80 % capacity) as usize..][..80].copy_from_slice(&planted_record(serial));
        }
        (RingHeader { capacity, head: records * 80, pid: 42 }, bytes)
    }

    fn starts(header: &RingHeader, bytes: &[u8]) -> (Vec<i64>, u64, u64) {
        let ring = parse(header, bytes, header.head.saturating_sub(header.capacity), &mut IdInterner::default());
        (ring.events.iter().map(|event| event.start.0).collect(), ring.overwritten, ring.skipped)
    }

    #[test]
    fn a_record_reads_back_whole() {
        let (header, bytes) = planted_ring(800, 1);
        let mut names = IdInterner::default();
        let events = parse(&header, &bytes, 0, &mut names).events;
        let keys = vec![CallKey {
            id: EntityId::Request(Some(names.intern("r0000000"))),
            tokens: None,
            position: None,
            prefill: None,
        }];
        assert_eq!(
            events,
            [ProbeEvent { site: 0, tid: 7, start: Nanos(0), end: Nanos(5), resumed: false, value: None, keys }]
        );
    }

    #[test]
    fn a_full_ring_keeps_the_newest_and_counts_the_rest() {
        let (header, bytes) = planted_ring(264, 10);
        assert_eq!(starts(&header, &bytes), (vec![70, 80, 90], 7, 0));
    }

    #[test]
    fn an_unfinished_record_is_counted_and_hides_no_other() {
        let (header, mut bytes) = planted_ring(800, 3);
        bytes[80..88].fill(0);
        assert_eq!(starts(&header, &bytes), (vec![0, 20], 0, 1));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn a_cut_ring_gives_the_records_that_are_whole(records in 0..20u64, cut in 0..1700usize) {
            let (header, bytes) = planted_ring(1600, records);
            let whole: Vec<i64> = (0..records.min(cut as u64 / 80) as i64).map(|serial| serial * 10).collect();
            prop_assert_eq!(starts(&header, &bytes[..cut.min(bytes.len())]).0, whole);
        }

        #[test]
        fn no_damage_makes_the_reader_panic(
            records in 0..40u64,
            damage in prop::collection::vec((0..880usize, any::<u8>()), 0..60),
            forged in prop::option::of((1..u64::MAX / 8, any::<u64>())),
        ) {
            let (mut header, mut bytes) = planted_ring(800, records);
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            if let Some((words, head)) = forged {
                (header.capacity, header.head) = (words * 8, head);
            }
            starts(&header, &bytes);
        }

        #[test]
        fn any_file_is_read_or_refused(tail in prop::collection::vec(any::<u8>(), 0..400), magic: bool) {
            let file = tempfile::NamedTempFile::new().unwrap();
            let bytes = [if magic { &MAGIC[..] } else { &[] }, &tail].concat();
            std::fs::write(&file, &bytes).unwrap();
            let _ = read(file.path(), &mut IdInterner::default());
            crate::probe::notes::Notes::parse(&bytes);
        }
    }
}
