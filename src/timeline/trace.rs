//! The Chrome trace format, written as a stream with explicit times.

use std::fmt;
use std::io::{self, Write};

use serde_json::{Value, json};

use crate::time::Nanos;

#[derive(Clone, Copy)]
pub struct Track {
    pub pid: u32,
    pub tid: u32,
}

pub struct Trace<'a> {
    out: &'a mut dyn Write,
    separator: &'static str,
}

/// Microseconds with every nanosecond, so that slices that touch never overlap.
struct Micros(Nanos);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let nanos = self.0.0.max(0);
        write!(f, "{}.{:03}", nanos / 1000, nanos % 1000)
    }
}

impl<'a> Trace<'a> {
    pub fn begin(out: &'a mut dyn Write, about: &Value) -> io::Result<Trace<'a>> {
        write!(out, r#"{{"otherData":{about},"traceEvents":["#)?;
        Ok(Trace { out, separator: "\n" })
    }

    pub fn end(self) -> io::Result<()> {
        self.out.write_all(b"\n]}\n")
    }

    pub fn event(&mut self, event: impl fmt::Display) -> io::Result<()> {
        write!(self.out, "{}{event}", std::mem::replace(&mut self.separator, ",\n"))
    }

    pub fn name_process(&mut self, pid: u32, name: &str) -> io::Result<()> {
        self.event(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
        self.event(json!({"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}))
    }

    pub fn name_thread(&mut self, Track { pid, tid }: Track, name: &str) -> io::Result<()> {
        self.event(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}))
    }

    pub fn slice(
        &mut self,
        Track { pid, tid }: Track,
        name: &str,
        category: &str,
        (start, end): (Nanos, Nanos),
        args: Option<&Value>,
    ) -> io::Result<()> {
        let (name, time, duration) = (Value::from(name), Micros(start), Micros(end - start.max(Nanos::ZERO)));
        self.event(format_args!(
            r#"{{"ph":"X","name":{name},"cat":"{category}","pid":{pid},"tid":{tid},"ts":{time},"dur":{duration}"#
        ))?;
        match args {
            Some(args) => write!(self.out, r#","args":{args}}}"#),
            None => self.out.write_all(b"}"),
        }
    }

    pub fn instant(
        &mut self,
        Track { pid, tid }: Track,
        name: &str,
        category: &str,
        time: Nanos,
        args: &Value,
    ) -> io::Result<()> {
        let (name, time) = (Value::from(name), Micros(time));
        self.event(format_args!(
            r#"{{"ph":"i","s":"t","name":{name},"cat":"{category}","pid":{pid},"tid":{tid},"ts":{time},"args":{args}}}"#
        ))
    }

    /// Perfetto names the track "`name` `unit`".
    pub fn counter(&mut self, pid: u32, (name, unit): (&str, &str), time: Nanos, value: f64) -> io::Result<()> {
        let (time, value) = (Micros(time), if value.is_finite() { (value * 1e3).round() / 1e3 } else { 0.0 });
        self.event(format_args!(r#"{{"ph":"C","name":"{name}","pid":{pid},"ts":{time},"args":{{"{unit}":{value}}}}}"#))
    }
}
