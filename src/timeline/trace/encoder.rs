//! What a trace format must be able to write.

use std::io;

use serde_json::Value;

use crate::time::Nanos;

/// A row of a timeline, or a group of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Track {
    /// From 1, in the order in which tracks are made.
    pub(super) id: u32,
    /// The id of the outermost group that it is in.
    pub(super) top_group: u32,
}

#[derive(Clone, Copy)]
pub enum TrackKind<'a> {
    Group,
    Slices,
    Counter { unit: &'a str },
}

pub struct Event<'a> {
    pub track: Track,
    pub name: &'a str,
    pub category: &'a str,
    /// Never negative.
    pub time: Nanos,
    /// An object of numbers, flags and text.
    pub args: Option<&'a Value>,
}

#[derive(Clone, Copy)]
pub enum ArrowEnd {
    Tail,
    Head,
}

pub trait Encoder {
    fn track(&mut self, track: Track, parent: Option<Track>, name: &str, kind: TrackKind) -> io::Result<()>;
    fn slice(&mut self, start: &Event, end: Nanos) -> io::Result<()>;
    fn instant(&mut self, event: &Event) -> io::Result<()>;
    fn counter(&mut self, track: Track, time: Nanos, value: f64) -> io::Result<()>;
    fn arrow_end(&mut self, event: &Event, arrow: u64, end: ArrowEnd) -> io::Result<()>;
    fn end(&mut self) -> io::Result<()>;
}
