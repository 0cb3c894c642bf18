//! Reads the spans once, for all that probes add to a timeline: calls, batches, marks on lanes, and arrows to them.

use std::collections::{BTreeSet, HashMap};
use std::io;

use serde_json::json;

use super::calls::{Calls, INSIDE, ThreadTracks};
use super::lanes::time_of;
use super::layout::Layout;
use super::selection::Selection;
use super::trace::{Trace, Track};
use super::{batches, operators};
use crate::findings::path::{Batch, Index};
use crate::model::{Mark, Operator, PassRow, RequestRow, Run, Span, Work};
use crate::time::Nanos;

/// By a request's position, when it ran again after each preemption.
pub type Resumptions = HashMap<usize, Vec<Nanos>>;

struct Writer<'a> {
    run: &'a Run,
    selection: &'a Selection,
    layout: &'a Layout<'a>,
    /// By engine.
    calls: HashMap<&'a str, Calls<'a>>,
    resumptions: Resumptions,
}

pub fn write(run: &Run, selection: &Selection, layout: &Layout, trace: &mut Trace) -> io::Result<Resumptions> {
    let mut writer = Writer { run, selection, layout, calls: HashMap::new(), resumptions: HashMap::new() };
    let mut written = Ok(());
    let read = run.spans_and_operators(|pass, spans, operators| {
        if written.is_ok() {
            written = writer.write_pass(pass, spans, operators, trace);
        }
    });
    written.and(read.map_err(|error| io::Error::other(error.to_string())))?;
    Ok(writer.resumptions)
}

impl Writer<'_> {
    fn write_pass(
        &mut self,
        pass: &PassRow,
        spans: &[Span],
        operators: &[Operator],
        trace: &mut Trace,
    ) -> io::Result<()> {
        let Writer { run, selection, layout, .. } = *self;
        let (first, requests) = run.requests_of(pass);
        let lanes = layout.lanes.range(first..first + requests.len());
        let Some(engine) = layout.engine(&pass.engine).filter(|_| lanes.clone().next().is_some()) else {
            return Ok(());
        };
        let ids_among = |positions: &[usize]| -> BTreeSet<&str> {
            let chosen = lanes.clone().filter(|(position, _)| positions.binary_search(position).is_ok());
            chosen.map(|(position, _)| run.requests[*position].request_id.as_str()).collect()
        };
        let serves = |span: &Span, ids: &BTreeSet<&str>| span.request_ids.iter().any(|id| ids.contains(id.as_str()));
        let index = Index::new(spans);

        let detailed = ids_among(&selection.detailed);
        let mut batches = index.batches();
        let is_in_window =
            |batch: &Batch| batch.ran.end >= selection.window.start && batch.ran.start <= selection.window.end;
        batches.retain(|batch| serves(batch.span, &detailed) && is_in_window(batch));
        batches::write(&batches, &operators::within_budget(run, &batches, operators), engine.batches, trace)?;

        let (probed, window) = (ids_among(&selection.probed), selection.window);
        let keep = |span: &Span| span.end_ns >= window.start && span.start_ns <= window.end && serves(span, &probed);
        let mut crossings: Vec<_> = probed.iter().flat_map(|id| index.crossings(id)).collect();
        crossings.retain(|crossing| crossing.sent >= window.start && crossing.received <= window.end);
        let coverage = run.manifest.engine(engine.name).and_then(|engine| engine.probes.as_ref());
        let links = coverage.and_then(|coverage| coverage.upstream.as_ref());
        let calls = self.calls.entry(engine.name).or_insert_with(|| Calls::new(engine.calls, links));
        let threads = calls.write_pass(spans, keep, &crossings, trace)?;

        for (&position, &lane) in lanes {
            let request = &run.requests[position];
            let own: Vec<&Span> = index.spans_of(&request.request_id).collect();
            write_setbacks(&own, lane, trace)?;
            self.resumptions.insert(position, resumptions(request, &own));
            if probed.contains(request.request_id.as_str()) {
                write_socket_arrows(request, &own, lane, &threads, trace)?;
            }
        }
        Ok(())
    }
}

/// Marks a request's lane where the engine held it back. A waiting request may be refused at every step.
fn write_setbacks(own: &[&Span], lane: Track, trace: &mut Trace) -> io::Result<()> {
    let is_setback = |mark: &Mark| matches!(mark, Mark::Preempted | Mark::Deferred | Mark::KvFailure);
    let mut marks: Vec<_> = own
        .iter()
        .filter_map(|span| Some((span.mark.filter(|mark| is_setback(mark) || *mark == Mark::Batch)?, span)))
        .collect();
    marks.dedup_by_key(|(mark, _)| *mark);
    for (mark, span) in marks.into_iter().filter(|(mark, _)| is_setback(mark)) {
        let args = json!({"function": span.name, "source": span.source_location()});
        trace.instant(lane, mark.name(), "setback", span.start_ns, &args)?;
    }
    Ok(())
}

/// A token that was computed before a preemption can reach the client after it. So the gap that a preemption caused
/// is the one in which the request ran again, or its last if it never did.
fn resumptions(request: &RequestRow, own: &[&Span]) -> Vec<Nanos> {
    let mut times = Vec::new();
    let mut is_preempted = false;
    for span in own {
        if span.mark == Some(Mark::Preempted) {
            is_preempted = true;
        } else if span.mark == Some(Mark::Batch) && is_preempted {
            is_preempted = false;
            times.push(span.start_ns);
        }
    }
    times.extend(is_preempted.then(|| time_of(request).end - Nanos(1)));
    times
}

/// From the lane to the call that took the request, and from the call that wrote its first token back to the lane.
fn write_socket_arrows(
    request: &RequestRow,
    own: &[&Span],
    lane: Track,
    threads: &ThreadTracks,
    trace: &mut Trace,
) -> io::Result<()> {
    // The thread that reads and writes its socket, which is not the one that accepts it.
    let server = own.iter().rfind(|span| span.stage == Work::Http).map(|span| (span.pid, span.tid));
    let Some(&track) = server.and_then(|server| threads.get(&server)) else { return Ok(()) };
    let serving = |work| own.iter().filter(move |span| span.stage == work && Some((span.pid, span.tid)) == server);
    let taken = request.sent_ns.and_then(|sent| serving(Work::Http).find(|span| span.start_ns > sent));
    if let Some((sent, taken)) = request.sent_ns.zip(taken) {
        trace.arrow("request", "socket", (lane, sent + INSIDE), (track, taken.start_ns + INSIDE))?;
    }
    let wrote =
        request.first_token_ns.and_then(|first| serving(Work::Write).rfind(|span| span.start_ns + INSIDE < first));
    if let Some((first, wrote)) = request.first_token_ns.zip(wrote) {
        trace.arrow("first token", "socket", (track, wrote.start_ns + INSIDE), (lane, first + INSIDE))?;
    }
    Ok(())
}
