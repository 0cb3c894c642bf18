//! A trace as a tree of named tracks and a stream of events with explicit times, in either format that Perfetto reads.

mod chrome;
mod encoder;
mod protobuf;

use std::io::{self, Write};

use serde_json::{Value, json};

use self::chrome::Chrome;
pub use self::encoder::Track;
use self::encoder::{ArrowEnd, Encoder, Event, TrackKind};
use self::protobuf::Protobuf;
use crate::findings::path::Interval;
use crate::time::Nanos;

#[derive(Clone, Copy)]
pub enum Format {
    /// Chrome's JSON, which other tools read too. Its groups do not nest, and Perfetto adds a number to every name.
    Chrome,
    /// Perfetto's own, which it shows with exactly our names and in our order.
    Protobuf,
}

/// A group's tracks are shown in the order in which they are made. Perfetto chooses the order of the top groups.
///
/// The slices of a track must nest. Of two that share an edge, write the outer or the earlier one first.
pub struct Trace<'a> {
    encoder: Box<dyn Encoder + 'a>,
    /// What lies outside this time is left out.
    window: Interval,
    tracks: u32,
    arrows: u64,
}

impl<'a> Trace<'a> {
    pub fn begin(format: Format, out: &'a mut dyn Write, window: Interval, about: &Value) -> io::Result<Trace<'a>> {
        let encoder: Box<dyn Encoder> = match format {
            Format::Chrome => Box::new(Chrome::begin(out, about)?),
            Format::Protobuf => Box::new(Protobuf::new(out)),
        };
        let window = Interval { start: window.start.max(Nanos::ZERO), end: window.end };
        Ok(Trace { encoder, window, tracks: 0, arrows: 0 })
    }

    pub fn end(mut self) -> io::Result<()> {
        self.encoder.end()
    }

    /// Make all of these before any other track: Perfetto takes a thread with its process's number for a main thread.
    pub fn top_group(&mut self, name: &str) -> io::Result<Track> {
        self.add(None, name, TrackKind::Group)
    }

    pub fn group(&mut self, parent: Track, name: &str) -> io::Result<Track> {
        self.add(Some(parent), name, TrackKind::Group)
    }

    pub fn slice_track(&mut self, parent: Track, name: &str) -> io::Result<Track> {
        self.add(Some(parent), name, TrackKind::Slices)
    }

    pub fn counter_track(&mut self, parent: Track, name: &str, unit: &str) -> io::Result<Track> {
        self.add(Some(parent), name, TrackKind::Counter { unit })
    }

    fn add(&mut self, parent: Option<Track>, name: &str, kind: TrackKind) -> io::Result<Track> {
        self.tracks += 1;
        let track = Track { id: self.tracks, top_group: parent.map_or(self.tracks, |parent| parent.top_group) };
        self.encoder.track(track, parent, name, kind)?;
        Ok(track)
    }

    pub fn shows(&self, time: Nanos) -> bool {
        (self.window.start..=self.window.end).contains(&time)
    }

    /// A slice that reaches beyond the window is clipped, and has its whole length as an argument.
    pub fn slice(
        &mut self,
        track: Track,
        name: &str,
        category: &str,
        time: Interval,
        args: Option<&Value>,
    ) -> io::Result<()> {
        let time = Interval { start: time.start, end: time.end.max(time.start) };
        if self.shows(time.start) && self.shows(time.end) {
            return self.encoder.slice(&Event { track, name, category, time: time.start, args }, time.end);
        }
        let Some(shown) = time.overlap(self.window) else { return Ok(()) };
        let mut args = args.filter(|args| args.is_object()).cloned().unwrap_or(json!({}));
        args["unclipped_ms"] = time.length().as_millis().into();
        self.encoder.slice(&Event { track, name, category, time: shown.start, args: Some(&args) }, shown.end)
    }

    pub fn instant(&mut self, track: Track, name: &str, category: &str, time: Nanos, args: &Value) -> io::Result<()> {
        if !self.shows(time) {
            return Ok(());
        }
        self.encoder.instant(&Event { track, name, category, time, args: Some(args) })
    }

    pub fn counter(&mut self, track: Track, time: Nanos, value: f64) -> io::Result<()> {
        if !self.shows(time) {
            return Ok(());
        }
        self.encoder.counter(track, time, if value.is_finite() { (value * 1e3).round() / 1e3 } else { 0.0 })
    }

    /// Each end attaches to the slice that is innermost on its track at its time.
    pub fn arrow(&mut self, name: &str, category: &str, from: (Track, Nanos), to: (Track, Nanos)) -> io::Result<()> {
        if !self.shows(from.1) || !self.shows(to.1) {
            return Ok(());
        }
        self.arrows += 1;
        for (end, (track, time)) in [(ArrowEnd::Tail, from), (ArrowEnd::Head, to)] {
            self.encoder.arrow_end(&Event { track, name, category, time, args: None }, self.arrows, end)?;
        }
        Ok(())
    }
}
