//! The selected requests' calls inside the engines, joined to the client's lanes by arrows.

use std::collections::{HashMap, HashSet};
use std::io;

use serde_json::json;

use super::pids::{FIRST_PID, pid_of};
use super::selection::Selection;
use super::spans::{EngineSpans, INSIDE, flow_number};
use super::trace::{Trace, Track};
use crate::findings::path::Index;
use crate::model::{Label, Mark, PassRow, RequestRow, Run, Span, Work};
use crate::time::Nanos;

/// `lanes` holds the client's track for each request, by its position.
pub fn write(run: &Run, selection: &Selection, lanes: &HashMap<usize, Track>, trace: &mut Trace) -> io::Result<()> {
    let (mut written, mut owners) = (Ok(()), HashMap::<u32, Label>::new());
    let read = run.spans(|pass, spans| {
        let (first, requests) = run.requests_of(pass);
        let positions = selection.probed.iter().filter(|position| (first..first + requests.len()).contains(position));
        let chosen: Vec<_> =
            positions.filter_map(|position| Some((&run.requests[*position], *lanes.get(position)?))).collect();
        if written.is_ok() && !chosen.is_empty() {
            let engine = engine_spans(run, pass, spans, &mut owners);
            written = write_pass(&engine, &chosen, selection.span, trace);
        }
    });
    written.and(read.map_err(|error| io::Error::other(error.to_string())))
}

fn engine_spans<'a>(
    run: &'a Run,
    pass: &'a PassRow,
    spans: &'a [Span],
    owners: &mut HashMap<u32, Label>,
) -> EngineSpans<'a> {
    let pids: HashSet<u32> = spans.iter().map(|span| span.pid).collect();
    let clashes = pids.into_iter().filter(|pid| *owners.entry(*pid).or_insert(pass.engine.clone()) != pass.engine);
    let number = pid_of(run, &pass.engine) - FIRST_PID;
    let coverage = run.manifest.engine(&pass.engine).and_then(|engine| engine.probes.as_ref());
    EngineSpans {
        name: &pass.engine,
        sort_index: i64::from(FIRST_PID) + 100 * (i64::from(number) + 1),
        pid_shift: if clashes.count() > 0 { (number + 1).saturating_mul(2 * FIRST_PID) } else { 0 },
        spans,
        links: coverage.and_then(|coverage| coverage.upstream.as_ref()),
    }
}

fn write_pass(
    engine: &EngineSpans,
    chosen: &[(&RequestRow, Track)],
    (from, until): (Nanos, Nanos),
    trace: &mut Trace,
) -> io::Result<()> {
    let index = Index::new(engine.spans);
    let ids: HashSet<&str> = chosen.iter().map(|(request, _)| &*request.request_id).collect();
    let keep = |span: &Span| {
        span.end_ns >= from && span.start_ns <= until && span.request_ids.iter().any(|id| ids.contains(id.as_str()))
    };
    let mut crossings: Vec<_> = ids.iter().flat_map(|id| index.crossings(id)).collect();
    crossings.retain(|crossing| crossing.sent >= from && crossing.received <= until);
    engine.events(keep, &crossings, |event| trace.event(event))?;
    for (request, lane) in chosen {
        let own = || index.spans_of(&request.request_id).filter(|span| keep(span));
        let inside = |span: &Span| (Track { pid: engine.pid(span), tid: span.tid }, span.start_ns + INSIDE);
        setbacks(own(), *lane, trace)?;
        // The thread that reads and writes its socket, which is not the one that accepts it.
        let server = own().rfind(|span| span.stage == Work::Http).map(|span| (span.pid, span.tid));
        let serving = |work| own().filter(move |span| span.stage == work && Some((span.pid, span.tid)) == server);
        let sent = request.sent_ns.filter(|sent| *sent >= from);
        let taken = sent.and_then(|sent| serving(Work::Http).find(|span| span.start_ns > sent));
        if let Some((sent, taken)) = sent.zip(taken) {
            arrow(trace, ("request", &request.request_id), (*lane, sent + INSIDE), inside(taken))?;
        }
        let first = request.first_token_ns.filter(|first| (from..=until).contains(first));
        let wrote = first.and_then(|first| serving(Work::Write).rfind(|span| span.start_ns + INSIDE < first));
        if let Some((first, wrote)) = first.zip(wrote) {
            arrow(trace, ("first token", &request.request_id), inside(wrote), (*lane, first + INSIDE))?;
        }
    }
    Ok(())
}

/// Marks a request's lane where the engine held it back. A waiting request may be refused at every step.
fn setbacks<'a>(spans: impl Iterator<Item = &'a Span>, lane: Track, trace: &mut Trace) -> io::Result<()> {
    let is_setback = |mark: &Mark| matches!(mark, Mark::Preempted | Mark::Deferred | Mark::KvFailure);
    let mut marks: Vec<_> = spans
        .filter_map(|span| Some((span.mark.filter(|mark| is_setback(mark) || *mark == Mark::Batch)?, span)))
        .collect();
    marks.dedup_by_key(|(mark, _)| *mark);
    marks.into_iter().filter(|(mark, _)| is_setback(mark)).try_for_each(|(mark, span)| {
        trace.instant(
            lane,
            mark.name(),
            "setback",
            span.start_ns,
            &json!({"function": span.name, "source": span.source_location()}),
        )
    })
}

fn arrow(
    trace: &mut Trace,
    (name, request_id): (&str, &str),
    from: (Track, Nanos),
    to: (Track, Nanos),
) -> io::Result<()> {
    let id = flow_number((name, request_id));
    [("s", from), ("f", to)].into_iter().try_for_each(|(phase, (Track { pid, tid }, time))| {
        let ts = time.as_micros();
        trace.event(
            json!({"ph": phase, "name": name, "cat": "socket", "id": id, "bp": "e", "pid": pid, "tid": tid, "ts": ts}),
        )
    })
}
