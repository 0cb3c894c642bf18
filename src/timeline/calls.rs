//! An engine's probed calls on a track for each of its threads, with an arrow at each hand-off.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;

use serde_json::{Map, Value};

use super::trace::{Trace, Track};
use crate::findings::path::{Crossing, Interval};
use crate::model::{Links, Span};
use crate::time::Nanos;

/// How far into its slice an arrow's end lies.
pub const INSIDE: Nanos = Nanos(2);

/// The track of each pid and tid in one pass.
pub type ThreadTracks = HashMap<(u32, u32), Track>;

/// One engine's calls, over all its passes. A thread takes over the track of an earlier one with the same name, so a
/// restart adds no tracks.
pub struct Calls<'a> {
    group: Track,
    links: Option<&'a Links>,
    /// By name, each with the end of its last call.
    tracks: HashMap<String, Vec<(Track, Nanos)>>,
}

impl<'a> Calls<'a> {
    pub fn new(group: Track, links: Option<&'a Links>) -> Calls<'a> {
        Calls { group, links, tracks: HashMap::new() }
    }

    /// Writes the spans that `keep` chooses, and an arrow for each of `crossings`, which must be of the same spans.
    pub fn write_pass(
        &mut self,
        spans: &[Span],
        keep: impl Fn(&Span) -> bool,
        crossings: &[Crossing],
        trace: &mut Trace,
    ) -> io::Result<ThreadTracks> {
        // Requests in one batch share its hand-offs.
        let arrows: BTreeMap<_, _> =
            crossings.iter().map(|crossing| ((crossing.from, crossing.to), crossing)).collect();
        // An arrow without its slice would attach to another.
        let ends: BTreeSet<usize> = arrows.keys().flat_map(|&(from, to)| [from, to]).collect();
        let chosen = spans.iter().enumerate().filter(|(at, span)| ends.contains(at) || keep(span));
        let mut chosen: Vec<&Span> = chosen.map(|(_, span)| span).collect();
        chosen.sort_by_key(|span| (span.start_ns, Reverse(span.end_ns)));
        let tracks = self.assign_tracks(&chosen, trace)?;
        let mut open: HashMap<(u32, u32), Vec<Nanos>> = HashMap::new();
        for span in chosen {
            // Perfetto drops a slice that ends after the one that it starts in.
            let around = open.entry((span.pid, span.tid)).or_default();
            around.retain(|end| *end > span.start_ns);
            let end = span.end_ns.min(around.last().copied().unwrap_or(Nanos::NEVER));
            around.push(end);
            self.write_call(span, &span.name, Interval { start: span.start_ns, end }, &tracks, trace)?;
        }
        for crossing in arrows.into_values() {
            self.write_arrow(spans, crossing, &tracks, trace)?;
        }
        Ok(tracks)
    }

    /// New tracks are in the order in which their threads first ran, which is the order of a request's path.
    fn assign_tracks(&mut self, by_start: &[&Span], trace: &mut Trace) -> io::Result<ThreadTracks> {
        let mut ends: HashMap<(u32, u32), Nanos> = HashMap::new();
        for span in by_start {
            let end = ends.entry((span.pid, span.tid)).or_insert(span.end_ns);
            *end = span.end_ns.max(*end);
        }
        let mut assigned = ThreadTracks::new();
        for span in by_start {
            let Some(end) = ends.remove(&(span.pid, span.tid)) else { continue };
            let thread = span.thread.as_deref().unwrap_or("thread");
            let name = span.process.as_ref().map_or_else(|| thread.to_owned(), |role| format!("{role}: {thread}"));
            let tracks = self.tracks.entry(name.clone()).or_default();
            let number = tracks.iter().position(|(_, last_end)| *last_end < span.start_ns).unwrap_or(tracks.len());
            if number == tracks.len() {
                let name = if number == 0 { name } else { format!("{name} {}", number + 1) };
                tracks.push((trace.slice_track(self.group, &name)?, end));
            }
            tracks[number].1 = end;
            assigned.insert((span.pid, span.tid), tracks[number].0);
        }
        Ok(assigned)
    }

    fn write_call(
        &self,
        span: &Span,
        name: &str,
        time: Interval,
        tracks: &ThreadTracks,
        trace: &mut Trace,
    ) -> io::Result<()> {
        let Some(track) = tracks.get(&(span.pid, span.tid)) else { return Ok(()) };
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
        let numbers = [("value", span.value), ("pid", Some(span.pid.into())), ("tid", Some(span.tid.into()))];
        let mut args = Map::new();
        args.extend(texts.into_iter().filter_map(|(key, text)| Some((key.to_owned(), text?.into()))));
        args.extend(numbers.into_iter().filter_map(|(key, number)| Some((key.to_owned(), number?.into()))));
        trace.slice(*track, name, span.stage.name(), time, Some(&Value::Object(args)))
    }

    /// Each end attaches to the slice that is innermost at its time, so it lies just inside the start of its own.
    fn write_arrow(
        &self,
        spans: &[Span],
        crossing: &Crossing,
        tracks: &ThreadTracks,
        trace: &mut Trace,
    ) -> io::Result<()> {
        const LANDING: Nanos = Nanos(1000);
        let with_track = |at: usize| spans.get(at).and_then(|span| Some((span, *tracks.get(&(span.pid, span.tid))?)));
        let Some(((from, from_track), (to, to_track))) = with_track(crossing.from).zip(with_track(crossing.to)) else {
            return Ok(());
        };
        let mut arrival = to.start_ns;
        // Perfetto points an arrow at whichever slice starts later, so a wait gets a slice at its end to land on.
        if crossing.received > to.start_ns {
            arrival = (to.end_ns - LANDING).max(to.start_ns + INSIDE).max(from.start_ns + INSIDE);
            let landing = Interval { start: arrival, end: to.end_ns - INSIDE };
            self.write_call(to, &format!("{} returns", to.name), landing, tracks, trace)?;
        }
        let name = from.sends.as_deref().unwrap_or("hand-off");
        trace.arrow(name, "hand_off", (from_track, from.start_ns + INSIDE), (to_track, arrival + INSIDE))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::timeline::trace::Format;

    fn span(name: &str, tid: u32, start: i64, end: i64) -> Span {
        let (start_ns, end_ns) = (Nanos(start * 1000), Nanos(end * 1000));
        Span { name: name.into(), pid: 5, tid, start_ns, end_ns, sends: Some("queue".into()), ..Span::default() }
    }

    fn events(passes: &[&[Span]], keep: bool, crossings: &[Crossing], phases: &str) -> Vec<Value> {
        let mut out = Vec::new();
        let always = Interval { start: Nanos::ZERO, end: Nanos::NEVER };
        let mut trace = Trace::begin(Format::Chrome, &mut out, always, &json!({})).unwrap();
        let mut calls = Calls::new(trace.top_group("engine").unwrap(), None);
        for spans in passes {
            calls.write_pass(spans, |_| keep, crossings, &mut trace).unwrap();
        }
        trace.end().unwrap();
        let events = serde_json::from_slice::<Value>(&out).unwrap()["traceEvents"].take();
        let mut events: Vec<Value> = serde_json::from_value(events).unwrap();
        events.retain(|event| phases.contains(event["ph"].as_str().unwrap()));
        events
    }

    #[test]
    fn slices_name_their_source_and_always_nest() {
        let spans = [
            Span { file: Some("a.py".into()), line: Some(7), ..span("outer", 1, 0, 10) },
            span("overhanging", 1, 4, 12),
        ];
        let slices = events(&[&spans], true, &[], "X");
        assert_eq!(slices[0]["args"]["source"], "a.py:7");
        assert_eq!([&slices[1]["ts"], &slices[1]["dur"]], [4.0, 6.0]);
    }

    #[test]
    fn an_arrow_runs_forward_once_and_brings_its_slices() {
        let spans = [span("send", 1, 10, 30), span("wait", 2, 0, 20), span("unrelated", 3, 0, 5)];
        let crossing = Crossing { from: 0, to: 1, sent: Nanos(10_000), received: Nanos(20_000) };
        let events = events(&[&spans], false, &[crossing, crossing], "Xsf");
        let seen: Vec<_> =
            events.iter().map(|event| (event["name"].as_str().unwrap(), event["ts"].as_f64().unwrap())).collect();
        assert_eq!(seen, [("wait", 0.0), ("send", 10.0), ("wait returns", 19.0), ("queue", 10.002), ("queue", 19.002)]);
        assert_eq!(events[3]["id"], events[4]["id"]);
    }

    #[test]
    fn threads_that_run_together_get_a_track_each_and_a_restart_gets_none() {
        let before = [span("a", 1, 0, 10), span("b", 2, 5, 15)];
        let after = [Span { pid: 6, ..span("c", 3, 20, 30) }];
        let slices = events(&[&before, &after], true, &[], "X");
        assert_ne!(slices[0]["tid"], slices[1]["tid"]);
        assert_eq!(slices[2]["tid"], slices[0]["tid"]);
        assert_eq!([&slices[2]["args"]["pid"], &slices[2]["args"]["tid"]], [6, 3]);
    }
}
