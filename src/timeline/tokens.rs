//! Each request's answer in its lane: its tokens, and the stalls and preemptions between them.

use std::collections::HashSet;
use std::io;

use serde_json::{Value, json};

use super::lanes::time_of;
use super::layout::Layout;
use super::probed::Resumptions;
use super::selection::Selection;
use super::setbacks::Setbacks;
use super::trace::{Trace, Track};
use crate::findings::Basis;
use crate::findings::exhaustion::{self, Behaviour, Incident};
use crate::findings::path::{Interval, STALL_FACTOR};
use crate::findings::stats::median_by;
use crate::model::{OutputKind, RequestRow, Run, TokenEvent};
use crate::time::Nanos;

/// `explain` tells of a stall that takes this share of its request's time.
const NOTABLE_SHARE: f64 = 0.05;

#[derive(Clone, Copy)]
enum Pause {
    Stall,
    Preemption,
    InferredPreemption,
}

struct Answer<'a> {
    request: &'a RequestRow,
    lane: Track,
    /// As the analysis of KV exhaustion has it.
    preemption: Option<&'a Incident>,
    /// When probes saw it run again after each preemption.
    resumptions: &'a [Nanos],
}

pub fn write(
    run: &Run,
    selection: &Selection,
    layout: &Layout,
    setbacks: &Setbacks,
    resumptions: &Resumptions,
    trace: &mut Trace,
) -> io::Result<()> {
    let answer = |position: usize| {
        Some(Answer {
            request: &run.requests[position],
            lane: *layout.lanes.get(&position)?,
            preemption: setbacks.incident(position, Behaviour::Preempted),
            resumptions: resumptions.get(&position).map_or(&[], Vec::as_slice),
        })
    };
    let mut drawn = HashSet::new();
    let mut written = Ok(());
    let read = run.some_answers(selection.detailed.iter().copied(), |position, events| {
        if let Some(answer) = answer(position).filter(|_| written.is_ok()) {
            written = answer.write_each_token(events, trace);
            drawn.insert(position);
        }
    });
    written.and(read.map_err(|error| io::Error::other(error.to_string())))?;
    for &position in selection.requests.iter().filter(|position| !drawn.contains(position)) {
        if let Some(answer) = answer(position) {
            answer.write_outline(setbacks.longest_gap(position), trace)?;
        }
    }
    Ok(())
}

impl Answer<'_> {
    /// Each later token is the slice from the event before it.
    fn write_each_token(&self, events: &[TokenEvent], trace: &mut Trace) -> io::Result<()> {
        let (Some(first), Some(last)) = (events.first(), events.last()) else { return Ok(()) };
        trace.instant(self.lane, "first token", "token", first.time_ns, &json!({"tokens": first.tokens}))?;
        let gap_of = |pair: &[TokenEvent]| Interval { start: pair[0].time_ns, end: pair[1].time_ns };
        let usual = median_by(events.windows(2).map(|pair| gap_of(pair).length()), Nanos::cmp);
        for pair in events.windows(2) {
            let gap = gap_of(pair);
            match self.pause(gap, usual) {
                Some(pause) => self.write_pause(pause, gap, Some(&pair[1]), trace)?,
                None => self.write_token(&pair[1], gap, trace)?,
            }
        }
        let tail = Interval { start: last.time_ns, end: time_of(self.request).end };
        match self.pause(tail, usual) {
            Some(pause) => self.write_pause(pause, tail, None, trace),
            None => Ok(()),
        }
    }

    /// One slice for all tokens, or two with the longest pause between them.
    fn write_outline(&self, longest_gap: Option<Interval>, trace: &mut Trace) -> io::Result<()> {
        let Some((start, end)) = self.request.first_token_ns.zip(self.request.last_token_ns) else { return Ok(()) };
        let Some(tokens) = Interval { start, end }.overlap(time_of(self.request)) else { return Ok(()) };
        let gap = longest_gap.and_then(|gap| gap.overlap(tokens));
        let Some((pause, gap)) = gap.and_then(|gap| Some((self.pause(gap, None)?, gap))) else {
            return trace.slice(self.lane, "tokens", "decode", tokens, None);
        };
        trace.slice(self.lane, "tokens", "decode", Interval { end: gap.start, ..tokens }, None)?;
        self.write_pause(pause, gap, None, trace)?;
        trace.slice(self.lane, "tokens", "decode", Interval { start: gap.end, ..tokens }, None)
    }

    /// `usual` is the median gap, if the tokens were read.
    fn pause(&self, gap: Interval, usual: Option<Nanos>) -> Option<Pause> {
        if self.resumptions.iter().any(|time| (gap.start..gap.end).contains(time)) {
            return Some(Pause::Preemption);
        }
        let is_this_gap = |incident: &&Incident| (incident.from, incident.until) == (gap.start, gap.end);
        if self.preemption.filter(is_this_gap).is_some_and(|incident| incident.basis != Basis::Measured) {
            return Some(Pause::InferredPreemption);
        }
        let notable = time_of(self.request).length().times(NOTABLE_SHARE);
        let is_explained = usual.is_some_and(|usual| gap.length() > usual.times(STALL_FACTOR).max(notable));
        let is_between_tokens = Some(gap.end) <= self.request.last_token_ns;
        let is_in_waterfall = is_between_tokens && exhaustion::is_stall(self.request, gap.length());
        (is_explained || is_in_waterfall).then_some(Pause::Stall)
    }

    /// `event` is the one that ended it.
    fn write_pause(
        &self,
        pause: Pause,
        gap: Interval,
        event: Option<&TokenEvent>,
        trace: &mut Trace,
    ) -> io::Result<()> {
        let (name, evidence) = match pause {
            Pause::Stall => ("STALL", "the gap is far longer than this request's other gaps"),
            Pause::Preemption => ("PREEMPTED", "probes saw the engine preempt this request"),
            Pause::InferredPreemption => (
                "PREEMPTED (inferred)",
                "the engine counts its preemptions without naming them, so they are given to the longest stalls",
            ),
        };
        let mut args = event.map_or(json!({}), arguments);
        args["request_id"] = self.request.request_id.as_str().into();
        args["evidence"] = evidence.into();
        trace.slice(self.lane, name, "pause", gap, Some(&args))
    }

    fn write_token(&self, event: &TokenEvent, gap: Interval, trace: &mut Trace) -> io::Result<()> {
        let TokenEvent { kind, tokens, merged, text, .. } = event;
        let name = match (kind, tokens) {
            (OutputKind::Reasoning, _) => "reasoning",
            (OutputKind::ToolCall, _) => "tool call",
            (_, 1) => "token",
            _ => "tokens",
        };
        let args = (*tokens != 1 || *merged || text.is_some()).then(|| arguments(event));
        trace.slice(self.lane, name, "token", gap, args.as_ref())
    }
}

fn arguments(event: &TokenEvent) -> Value {
    json!({"tokens": event.tokens, "merged": event.merged, "text": event.text.as_deref().unwrap_or_default()})
}
