//! Perfetto's own trace format: a sequence of `TracePacket` messages, each with a `TrackDescriptor` or a `TrackEvent`.
//!
//! The modules of constants have the names and numbers of the few fields of Perfetto's schema that are written.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::Value;

use super::encoder::{ArrowEnd, Encoder, Event, Track, TrackKind};
use crate::time::Nanos;

mod trace {
    pub const PACKET: u64 = 1;
}

mod trace_packet {
    pub const TIMESTAMP: u64 = 8;
    pub const TRUSTED_PACKET_SEQUENCE_ID: u64 = 10;
    pub const TRACK_EVENT: u64 = 11;
    pub const TRACK_DESCRIPTOR: u64 = 60;
}

mod track_descriptor {
    pub const UUID: u64 = 1;
    pub const NAME: u64 = 2;
    pub const PARENT_UUID: u64 = 5;
    pub const COUNTER: u64 = 8;
    pub const CHILD_ORDERING: u64 = 11;
    pub const SIBLING_ORDER_RANK: u64 = 12;

    pub const ORDERING_EXPLICIT: u64 = 3;
}

mod track_event {
    pub const DEBUG_ANNOTATIONS: u64 = 4;
    pub const TYPE: u64 = 9;
    pub const TRACK_UUID: u64 = 11;
    pub const CATEGORIES: u64 = 22;
    pub const NAME: u64 = 23;
    pub const DOUBLE_COUNTER_VALUE: u64 = 44;
    pub const FLOW_IDS: u64 = 47;

    pub const TYPE_SLICE_BEGIN: u64 = 1;
    pub const TYPE_SLICE_END: u64 = 2;
    pub const TYPE_INSTANT: u64 = 3;
    pub const TYPE_COUNTER: u64 = 4;
}

mod debug_annotation {
    pub const BOOL_VALUE: u64 = 2;
    pub const INT_VALUE: u64 = 4;
    pub const DOUBLE_VALUE: u64 = 5;
    pub const STRING_VALUE: u64 = 6;
    pub const NAME: u64 = 10;
}

#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    fn integer(mut self, field: u64, value: u64) -> Message {
        self.varint(field << 3);
        self.varint(value);
        self
    }

    fn double(self, field: u64, value: f64) -> Message {
        self.fixed64(field, value.to_bits())
    }

    fn fixed64(mut self, field: u64, value: u64) -> Message {
        self.varint(field << 3 | 1);
        self.0.extend(value.to_le_bytes());
        self
    }

    fn bytes(mut self, field: u64, value: impl AsRef<[u8]>) -> Message {
        self.varint(field << 3 | 2);
        self.varint(value.as_ref().len() as u64);
        self.0.extend(value.as_ref());
        self
    }

    fn message(self, field: u64, inner: Message) -> Message {
        self.bytes(field, inner.0)
    }
}

pub struct Protobuf<'a> {
    out: &'a mut dyn Write,
    /// An arrow is a field of the slices that it joins, so slices are kept until all arrows are known.
    slices: BTreeMap<Track, Vec<Slice>>,
    arrow_ends: Vec<(Track, Nanos, u64)>,
}

struct Slice {
    start: Nanos,
    /// None for an instant.
    end: Option<Nanos>,
    begin_event: Message,
}

impl<'a> Protobuf<'a> {
    pub fn new(out: &'a mut dyn Write) -> Protobuf<'a> {
        Protobuf { out, slices: BTreeMap::new(), arrow_ends: Vec::new() }
    }

    fn packet(&mut self, packet: Message) -> io::Result<()> {
        let packet = packet.integer(trace_packet::TRUSTED_PACKET_SEQUENCE_ID, 1);
        self.out.write_all(&Message::default().message(trace::PACKET, packet).0)
    }

    fn event(&mut self, track: Track, time: Nanos, event: Message) -> io::Result<()> {
        let event = event.integer(track_event::TRACK_UUID, track.id.into());
        let packet = Message::default().integer(trace_packet::TIMESTAMP, time.0 as u64);
        self.packet(packet.message(trace_packet::TRACK_EVENT, event))
    }
}

fn named(event: &Event) -> Message {
    let mut message =
        Message::default().bytes(track_event::NAME, event.name).bytes(track_event::CATEGORIES, event.category);
    for (name, value) in event.args.and_then(Value::as_object).into_iter().flatten() {
        if let Some(annotation) = annotation(name, value) {
            message = message.message(track_event::DEBUG_ANNOTATIONS, annotation);
        }
    }
    message
}

fn annotation(name: &str, value: &Value) -> Option<Message> {
    let annotation = Message::default().bytes(debug_annotation::NAME, name);
    match value {
        Value::Bool(flag) => Some(annotation.integer(debug_annotation::BOOL_VALUE, (*flag).into())),
        Value::String(text) => Some(annotation.bytes(debug_annotation::STRING_VALUE, text)),
        _ => match value.as_i64() {
            Some(whole) => Some(annotation.integer(debug_annotation::INT_VALUE, whole as u64)),
            None => Some(annotation.double(debug_annotation::DOUBLE_VALUE, value.as_f64()?)),
        },
    }
}

impl Encoder for Protobuf<'_> {
    fn track(&mut self, track: Track, parent: Option<Track>, name: &str, kind: TrackKind) -> io::Result<()> {
        use track_descriptor::*;

        let mut descriptor = Message::default().integer(UUID, track.id.into());
        descriptor = descriptor.integer(SIBLING_ORDER_RANK, track.id.into());
        if let Some(parent) = parent {
            descriptor = descriptor.integer(PARENT_UUID, parent.id.into());
        }
        descriptor = match kind {
            TrackKind::Group => descriptor.bytes(NAME, name).integer(CHILD_ORDERING, ORDERING_EXPLICIT),
            TrackKind::Slices => descriptor.bytes(NAME, name),
            TrackKind::Counter { unit } => descriptor.bytes(NAME, format!("{name} ({unit})")).bytes(COUNTER, []),
        };
        self.packet(Message::default().message(trace_packet::TRACK_DESCRIPTOR, descriptor))
    }

    fn slice(&mut self, start: &Event, end: Nanos) -> io::Result<()> {
        let begin_event = named(start).integer(track_event::TYPE, track_event::TYPE_SLICE_BEGIN);
        self.slices.entry(start.track).or_default().push(Slice { start: start.time, end: Some(end), begin_event });
        Ok(())
    }

    fn instant(&mut self, event: &Event) -> io::Result<()> {
        let begin_event = named(event).integer(track_event::TYPE, track_event::TYPE_INSTANT);
        self.slices.entry(event.track).or_default().push(Slice { start: event.time, end: None, begin_event });
        Ok(())
    }

    fn counter(&mut self, track: Track, time: Nanos, value: f64) -> io::Result<()> {
        let event = Message::default().integer(track_event::TYPE, track_event::TYPE_COUNTER);
        self.event(track, time, event.double(track_event::DOUBLE_COUNTER_VALUE, value))
    }

    /// Perfetto points an arrow at the slice that starts later.
    fn arrow_end(&mut self, event: &Event, arrow: u64, _: ArrowEnd) -> io::Result<()> {
        self.arrow_ends.push((event.track, event.time, arrow));
        Ok(())
    }

    /// Perfetto sorts events by time, and keeps the order of those with the same time.
    fn end(&mut self) -> io::Result<()> {
        let mut tracks = std::mem::take(&mut self.slices);
        for slices in tracks.values_mut() {
            slices.sort_by_key(|slice| slice.start);
        }
        for (track, time, arrow) in &self.arrow_ends {
            let Some(slices) = tracks.get_mut(track) else { continue };
            let begun = slices.partition_point(|slice| slice.start <= *time);
            if let Some(innermost) = slices[..begun].iter_mut().rfind(|slice| slice.end >= Some(*time)) {
                let event = std::mem::take(&mut innermost.begin_event);
                innermost.begin_event = event.fixed64(track_event::FLOW_IDS, *arrow);
            }
        }
        for (track, slices) in tracks {
            for Slice { start, end, begin_event } in slices {
                self.event(track, start, begin_event)?;
                if let Some(end) = end {
                    self.event(track, end, Message::default().integer(track_event::TYPE, track_event::TYPE_SLICE_END))?;
                }
            }
        }
        Ok(())
    }
}
