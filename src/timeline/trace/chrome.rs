//! Chrome's JSON trace format. A top group is a process, and each track in it is a thread or a counter.
//!
//! tracing-chrome takes no explicit times, counters or second process, so the events are written here.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::encoder::{ArrowEnd, Encoder, Event, Track, TrackKind};
use crate::time::Nanos;

pub struct Chrome<'a> {
    out: &'a mut dyn Write,
    separator: &'static str,
    /// By track: its name and its unit, which Perfetto joins with a space.
    counters: HashMap<u32, (Value, Value)>,
}

/// Microseconds with every nanosecond, so that slices that touch never overlap.
struct Micros(Nanos);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let nanos = self.0.0;
        write!(f, "{}.{:03}", nanos / 1000, nanos % 1000)
    }
}

impl<'a> Chrome<'a> {
    pub fn begin(out: &'a mut dyn Write, about: &Value) -> io::Result<Chrome<'a>> {
        write!(out, r#"{{"otherData":{about},"traceEvents":["#)?;
        Ok(Chrome { out, separator: "\n", counters: HashMap::new() })
    }

    fn write(&mut self, event: impl fmt::Display) -> io::Result<()> {
        write!(self.out, "{}{event}", std::mem::replace(&mut self.separator, ",\n"))
    }

    /// `fields` are those of its phase.
    fn event(&mut self, event: &Event, fields: fmt::Arguments) -> io::Result<()> {
        let (name, category, time) = (Value::from(event.name), event.category, Micros(event.time));
        let Track { id: tid, top_group: pid } = event.track;
        self.write(format_args!(r#"{{{fields},"name":{name},"cat":"{category}","pid":{pid},"tid":{tid},"ts":{time}"#))?;
        match event.args {
            Some(args) => write!(self.out, r#","args":{args}}}"#),
            None => self.out.write_all(b"}"),
        }
    }

    fn metadata(&mut self, track: Track, name: &str, args: Value) -> io::Result<()> {
        self.write(json!({"ph": "M", "name": name, "pid": track.top_group, "tid": track.id, "args": args}))
    }
}

impl Encoder for Chrome<'_> {
    /// Perfetto writes the pid or the tid after every name, so each name ends with a word for that number.
    fn track(&mut self, track: Track, parent: Option<Track>, name: &str, kind: TrackKind) -> io::Result<()> {
        match kind {
            TrackKind::Group if parent.is_some() => Ok(()),
            TrackKind::Group => {
                self.metadata(track, "process_name", json!({"name": format!("{name} · group")}))?;
                self.metadata(track, "process_sort_index", json!({"sort_index": track.id}))
            }
            TrackKind::Slices => {
                self.metadata(track, "thread_name", json!({"name": format!("{name} · track")}))?;
                self.metadata(track, "thread_sort_index", json!({"sort_index": track.id}))
            }
            TrackKind::Counter { unit } => {
                self.counters.insert(track.id, (name.into(), format!("({unit})").into()));
                Ok(())
            }
        }
    }

    fn slice(&mut self, start: &Event, end: Nanos) -> io::Result<()> {
        self.event(start, format_args!(r#""ph":"X","dur":{}"#, Micros(end - start.time)))
    }

    fn instant(&mut self, event: &Event) -> io::Result<()> {
        self.event(event, format_args!(r#""ph":"i","s":"t""#))
    }

    fn counter(&mut self, track: Track, time: Nanos, value: f64) -> io::Result<()> {
        let Some((name, unit)) = self.counters.get(&track.id) else { return Ok(()) };
        let (pid, time) = (track.top_group, Micros(time));
        let event = format!(r#"{{"ph":"C","name":{name},"pid":{pid},"ts":{time},"args":{{{unit}:{value}}}}}"#);
        self.write(event)
    }

    fn arrow_end(&mut self, event: &Event, arrow: u64, end: ArrowEnd) -> io::Result<()> {
        let phase = match end {
            ArrowEnd::Tail => 's',
            ArrowEnd::Head => 'f',
        };
        self.event(event, format_args!(r#""ph":"{phase}","id":{arrow},"bp":"e""#))
    }

    fn end(&mut self) -> io::Result<()> {
        self.out.write_all(b"\n]}\n")
    }
}
