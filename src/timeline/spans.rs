//! An engine's probed calls as Chrome trace events: its real processes and threads, and an arrow at each hand-off.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Map, Value, json};

use crate::findings::path::Crossing;
use crate::model::{Links, Span};
use crate::time::Nanos;

/// How far into its slice an arrow's end lies.
pub const INSIDE: Nanos = Nanos(2);

/// One engine's part of a timeline.
pub struct EngineSpans<'a> {
    pub name: &'a str,
    /// Its processes are numbered from here for sorting, so that they stay together.
    pub sort_index: i64,
    /// Added to its pids, where they are also another engine's, as in containers.
    pub pid_shift: u32,
    /// With times from the run's epoch: far from zero, microseconds in JSON lose their nanoseconds.
    pub spans: &'a [Span],
    pub links: Option<&'a Links>,
}

impl EngineSpans<'_> {
    /// Emits the spans that `keep` chooses, and an arrow for each of `crossings`, which must be of the same spans.
    pub fn events<E>(
        &self,
        keep: impl Fn(&Span) -> bool,
        crossings: &[Crossing],
        mut emit: impl FnMut(Value) -> Result<(), E>,
    ) -> Result<(), E> {
        // Requests in one batch share its hand-offs.
        let arrows: BTreeMap<_, _> =
            crossings.iter().map(|crossing| ((crossing.from, crossing.to), crossing)).collect();
        // An arrow without its slice would attach to another.
        let ends: BTreeSet<usize> = arrows.keys().flat_map(|&(from, to)| [from, to]).collect();
        let mut chosen: Vec<&Span> = self
            .spans
            .iter()
            .enumerate()
            .filter(|(at, span)| ends.contains(at) || keep(span))
            .map(|(_, span)| span)
            .collect();
        chosen.sort_by_key(|span| (span.start_ns, Reverse(span.end_ns)));
        self.names(&chosen).into_iter().try_for_each(&mut emit)?;
        let mut open: HashMap<(u32, u32), Vec<Nanos>> = HashMap::new();
        for span in chosen {
            // Perfetto drops a slice that ends after the one that it starts in.
            let around = open.entry((span.pid, span.tid)).or_default();
            around.retain(|end| *end > span.start_ns);
            let end = span.end_ns.min(around.last().copied().unwrap_or(Nanos::NEVER));
            around.push(end);
            emit(self.slice(span, end))?;
        }
        arrows.into_values().filter_map(|crossing| self.arrow(crossing)).flatten().try_for_each(emit)
    }

    pub fn pid(&self, span: &Span) -> u32 {
        span.pid.saturating_add(self.pid_shift)
    }

    /// In the order in which they first ran, which is the order of a request's path.
    fn names(&self, spans: &[&Span]) -> Vec<Value> {
        let mut events = Vec::new();
        let (mut processes, mut threads) = (BTreeSet::new(), BTreeSet::new());
        for span in spans {
            let mut describe = |what: &str, args: Value| {
                events.push(json!({ "ph": "M", "name": what, "pid": self.pid(span), "tid": span.tid, "args": args }));
            };
            if processes.insert(span.pid) {
                let name =
                    span.process.as_ref().map_or_else(|| self.name.to_owned(), |role| format!("{}: {role}", self.name));
                describe("process_name", json!({ "name": name }));
                describe(
                    "process_sort_index",
                    json!({ "sort_index": self.sort_index.saturating_add(processes.len() as i64) }),
                );
            }
            if threads.insert((span.pid, span.tid)) {
                describe("thread_name", json!({ "name": span.thread.as_deref().unwrap_or("thread") }));
                describe("thread_sort_index", json!({ "sort_index": threads.len() }));
            }
        }
        events
    }

    fn slice(&self, span: &Span, end: Nanos) -> Value {
        let counts = |counts: &[u32]| {
            (!counts.is_empty()).then(|| counts.iter().map(u32::to_string).collect::<Vec<_>>().join(" "))
        };
        let link = self.links.zip(span.file.as_deref()).and_then(|(links, file)| links.to(file, span.line));
        let texts = [
            ("source", span.source_location()),
            ("requests", Some(span.request_ids.join(" "))),
            ("mark", span.mark.map(|mark| mark.name().to_owned())),
            ("tokens", counts(&span.tokens)),
            ("prefill_tokens", counts(&span.prefill_tokens)),
            ("link", link),
        ];
        let mut args: Map<_, _> =
            texts.into_iter().filter_map(|(key, text)| Some((key.to_owned(), text?.into()))).collect();
        args.extend(span.value.map(|value| ("value".to_owned(), value.into())));
        json!({
            "ph": "X", "name": span.name, "cat": span.stage.name(), "pid": self.pid(span), "tid": span.tid,
            "ts": span.start_ns.as_micros(), "dur": (end - span.start_ns).as_micros().max(0.0), "args": args,
        })
    }

    /// Each end attaches to the slice that is innermost at its time, so it lies just inside the start of its own.
    fn arrow(&self, crossing: &Crossing) -> Option<Vec<Value>> {
        const LANDING: Nanos = Nanos(1000);
        let (from, to) = (self.spans.get(crossing.from)?, self.spans.get(crossing.to)?);
        let mut events = Vec::new();
        let mut arrival = to.start_ns;
        // Perfetto points an arrow at whichever slice starts later, so a wait gets a slice at its end to land on.
        if crossing.received > to.start_ns {
            arrival = (to.end_ns - LANDING).max(to.start_ns + INSIDE).max(from.start_ns + INSIDE);
            let landing = Span { name: format!("{} returns", to.name).into(), start_ns: arrival, ..to.clone() };
            events.push(self.slice(&landing, to.end_ns - INSIDE));
        }
        let id = flow_number((self.name, from.level, from.repeat, crossing.from, crossing.to));
        for (phase, span, start) in [("s", from, from.start_ns), ("f", to, arrival)] {
            events.push(json!({
                "ph": phase, "name": from.sends, "cat": "hand_off", "id": id, "bp": "e",
                "pid": self.pid(span), "tid": span.tid, "ts": (start + INSIDE).as_micros(),
            }));
        }
        Some(events)
    }
}

/// A flow's id must be a number that is unique in the whole timeline, and that JavaScript holds exactly.
pub fn flow_number(id: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    hasher.finish() >> 11
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(name: &str, tid: u32, start: i64, end: i64) -> Span {
        let (start_ns, end_ns) = (Nanos(start * 1000), Nanos(end * 1000));
        Span { name: name.into(), pid: 5, tid, start_ns, end_ns, sends: Some("queue".into()), ..Span::default() }
    }

    fn events(spans: &[Span], keep: bool, crossings: &[Crossing], phases: &str) -> Vec<Value> {
        let mut events = Vec::new();
        let engine = EngineSpans { name: "e", sort_index: 0, pid_shift: 0, spans, links: None };
        engine
            .events(
                |_| keep,
                crossings,
                |event| {
                    events.push(event);
                    Ok::<_, ()>(())
                },
            )
            .unwrap();
        events.retain(|event| phases.contains(event["ph"].as_str().unwrap()));
        events
    }

    #[test]
    fn slices_name_their_source_and_always_nest() {
        let spans = [
            Span { file: Some("a.py".into()), line: Some(7), ..span("outer", 1, 0, 10) },
            span("overhanging", 1, 4, 12),
        ];
        let slices = events(&spans, true, &[], "X");
        assert_eq!(slices[0]["args"]["source"], "a.py:7");
        assert_eq!([&slices[1]["ts"], &slices[1]["dur"]], [4.0, 6.0]);
    }

    #[test]
    fn an_arrow_runs_forward_once_and_brings_its_slices() {
        let spans = [span("send", 1, 10, 30), span("wait", 2, 0, 20), span("unrelated", 3, 0, 5)];
        let crossing = Crossing { from: 0, to: 1, sent: Nanos(10_000), received: Nanos(20_000) };
        let events = events(&spans, false, &[crossing, crossing], "Xsf");
        let seen: Vec<_> =
            events.iter().map(|event| (event["name"].as_str().unwrap(), event["ts"].as_f64().unwrap())).collect();
        assert_eq!(seen, [("wait", 0.0), ("send", 10.0), ("wait returns", 19.0), ("queue", 10.002), ("queue", 19.002)]);
        assert_eq!(events[3]["id"], events[4]["id"]);
    }
}
