//! Divides a request's time among stages and named waits.
//!
//! An engine does several things for a request at once, such as writing one token while it computes the next. Each
//! moment goes to one stage: the model first, then other work for the request, then whatever it was seen to wait for.
//! A moment with no such evidence stays unaccounted.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use super::ClientTimes;
use super::hand_offs::Crossing;
use super::index::{IndexedRequest, Thread, Visit, thread_of};
use super::intervals::{Interval, Partition, within};
use crate::findings::steps::{ClassTimes, ForwardTime};
use crate::model::{Mark, Work};
use crate::time::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestStage {
    /// From the client's write until the server first takes the request up.
    Arrival,
    Http,
    Template,
    Tokenize,
    /// From the engine's queue until the first batch.
    Queue,
    /// Without probes: all that came before the prefill that the engine reports.
    BeforePrefill,
    /// Without probes or reported phases.
    BeforeFirstToken,
    CacheLookup,
    Schedule,
    Prefill,
    Decode,
    /// Speculative decoding guessed its next tokens.
    Draft,
    Sample,
    Detokenize,
    Write,
    HandOff,
    /// Decoding, in a batch that also held another request's prefill.
    BehindPrefill,
    /// A thread that it needed was at work for other requests.
    BehindOthers,
    /// From a preemption until the next batch.
    Preempted,
    /// From the server's last write until the client had it.
    Delivery,
    Unaccounted,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Breakdown {
    /// From sent to end.
    pub total_ns: Nanos,
    /// Those that it met, in the order of [`RequestStage`].
    pub stages: Vec<StageTime>,
    /// Where operators were timed: its time in the model, by their classes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forward_ns: Option<ForwardTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct StageTime {
    pub stage: RequestStage,
    /// Its share of the total. These add up to it.
    pub time_ns: Nanos,
    /// The time that its functions ran, including what overlapped other stages.
    pub busy_ns: Nanos,
}

impl Breakdown {
    pub fn of(timeline: &Timeline) -> Breakdown {
        Breakdown::timed_by(timeline, Interval::length)
    }

    fn timed_by(timeline: &Timeline, length: impl Fn(Interval) -> Nanos) -> Breakdown {
        let mut breakdown = Breakdown::default();
        for (part, stage) in timeline {
            breakdown.total_ns = breakdown.total_ns + length(*part);
            breakdown.count(*stage, length(*part), Nanos::ZERO);
        }
        breakdown
    }

    pub fn add(&mut self, other: &Breakdown) {
        self.total_ns = self.total_ns + other.total_ns;
        other.stages.iter().for_each(|time| self.count(time.stage, time.time_ns, time.busy_ns));
        if let Some(forward) = &other.forward_ns {
            self.forward_ns.get_or_insert_default().add(forward);
        }
    }

    fn count(&mut self, stage: RequestStage, time_ns: Nanos, busy_ns: Nanos) {
        match self.stages.binary_search_by_key(&stage, |known| known.stage) {
            Ok(at) => {
                let known = &mut self.stages[at];
                (known.time_ns, known.busy_ns) = (known.time_ns + time_ns, known.busy_ns + busy_ns);
            }
            Err(at) => self.stages.insert(at, StageTime { stage, time_ns, busy_ns }),
        }
    }

    pub fn time_in(&self, stage: RequestStage) -> Nanos {
        self.stages.iter().find(|time| time.stage == stage).map_or(Nanos::ZERO, |time| time.time_ns)
    }

    /// The share of the total that falls into named stages and waits.
    pub fn accounted(&self) -> Option<f64> {
        (self.total_ns > Nanos::ZERO)
            .then(|| 1.0 - self.time_in(RequestStage::Unaccounted).as_secs() / self.total_ns.as_secs())
    }
}

/// Every moment from sent to end, in order, with its stage.
pub type Timeline = Vec<(Interval, RequestStage)>;

pub(super) fn timeline(request: &IndexedRequest, crossings: &[Crossing], times: ClientTimes) -> Timeline {
    let mut shares = Partition::of(Interval { start: times.sent, end: times.end });
    let (model, other): (Vec<_>, Vec<_>) = work(request).partition(|(_, stage)| {
        matches!(
            stage,
            RequestStage::Prefill
                | RequestStage::Decode
                | RequestStage::Draft
                | RequestStage::BehindPrefill
                | RequestStage::Sample
        )
    });
    shares.claim(model);
    // A sender is often still in its call, off its core, while the receiver is at work.
    let (passing, other): (Vec<_>, Vec<_>) = other.into_iter().partition(|(_, stage)| *stage == RequestStage::HandOff);
    shares.claim(other);
    shares.claim(passing);
    shares.claim(out_of_batches(request));
    for (thread, window) in needed_threads(request, crossings, times) {
        claim_for_others(&mut shares, request, thread, window);
    }
    shares.claim(
        crossings
            .iter()
            .map(|crossing| (Interval { start: crossing.sent, end: crossing.received }, RequestStage::HandOff)),
    );
    shares.claim(on_the_wire(request, times));
    shares.finish(RequestStage::Unaccounted)
}

pub(super) fn breakdown(request: &IndexedRequest, timeline: &Timeline, times: ClientTimes) -> Breakdown {
    let clock = &request.index.steps.clock;
    let life = Interval { start: times.sent, end: times.end };
    let mut breakdown = Breakdown::timed_by(timeline, |part| clock.length(part));
    for (part, stage) in work(request).filter_map(|(part, stage)| Some((part.overlap(life)?, stage))) {
        breakdown.count(stage, Nanos::ZERO, clock.length(part));
    }
    breakdown.forward_ns = request.index.steps.has_operators().then(|| forward_time(request, life, &breakdown));
    breakdown
}

/// Each call of the model is divided as the sampled steps most like its own were.
fn forward_time(request: &IndexedRequest, life: Interval, breakdown: &Breakdown) -> ForwardTime {
    let index = request.index;
    let mut stages: BTreeMap<RequestStage, ClassTimes> = BTreeMap::new();
    for visit in request.visits() {
        let links = &index.links[visit.at];
        let Some(step) = links.batch.and_then(|batch| index.step_positions.get(&batch)) else { continue };
        let time = within(&links.own_time, life).fold(Nanos::ZERO, |sum, part| sum + index.steps.clock.length(part));
        if let Some((stage, times)) = stage_of(request, visit).zip(index.steps.by_class(*step, time)) {
            stages.entry(stage).or_default().add(&times);
        }
    }
    // Several workers may run one batch at once, and its time counts once.
    let of = |stage| stages.get(&stage).copied().unwrap_or_default().scaled_to(breakdown.time_in(stage));
    ForwardTime {
        prefill: of(RequestStage::Prefill),
        decode: of(RequestStage::Decode),
        behind_prefill: of(RequestStage::BehindPrefill),
    }
}

pub(super) fn totals(
    parts: impl Iterator<Item = (Interval, RequestStage)>,
    window: Interval,
) -> BTreeMap<RequestStage, Nanos> {
    let mut totals = BTreeMap::new();
    for (part, stage) in parts.filter_map(|(part, stage)| Some((part.overlap(window)?, stage))) {
        let total: &mut Nanos = totals.entry(stage).or_default();
        *total = *total + part.length();
    }
    totals
}

/// When a function was running for the request.
fn work<'a>(request: &'a IndexedRequest) -> impl Iterator<Item = (Interval, RequestStage)> + 'a {
    let staged = request.visits().filter_map(|visit| Some((visit.at, stage_of(request, visit)?)));
    staged.flat_map(|(at, stage)| request.index.links[at].own_time.iter().map(move |time| (*time, stage)))
}

fn stage_of(request: &IndexedRequest, visit: Visit) -> Option<RequestStage> {
    Some(match visit.span.stage {
        Work::Wait => return None,
        Work::Http => RequestStage::Http,
        Work::Template => RequestStage::Template,
        Work::Tokenize => RequestStage::Tokenize,
        Work::Queue => RequestStage::Queue,
        Work::CacheLookup => RequestStage::CacheLookup,
        Work::Schedule => RequestStage::Schedule,
        Work::Draft => RequestStage::Draft,
        Work::Sample => RequestStage::Sample,
        Work::Detokenize => RequestStage::Detokenize,
        Work::Write => RequestStage::Write,
        Work::HandOff => RequestStage::HandOff,
        Work::Forward => {
            let batch = &request.index.spans[request.index.links[visit.at].batch?];
            let prefilled = batch.request_ids.iter().zip(&batch.prefill_tokens).filter(|(_, tokens)| **tokens > 0);
            match prefilled.map(|(id, _)| id == request.id).max() {
                Some(true) => RequestStage::Prefill,
                Some(false) => RequestStage::BehindPrefill,
                None => RequestStage::Decode,
            }
        }
    })
}

/// From joining the queue, and from each preemption, until the next batch, or until the engine gave the request up.
fn out_of_batches(request: &IndexedRequest) -> Vec<(Interval, RequestStage)> {
    let mut waits = Vec::new();
    let mut since = request
        .visits()
        .find(|visit| visit.span.stage == Work::Queue)
        .map(|visit| (visit.span.start_ns, RequestStage::Queue));
    let mut last_refusal = None;
    for Visit { span, .. } in request.visits() {
        match span.mark {
            Some(Mark::Preempted) => since = Some((span.start_ns, RequestStage::Preempted)),
            Some(Mark::Batch | Mark::Failed) => {
                waits.extend(since.take().map(|(start, stage)| (Interval { start, end: span.start_ns }, stage)));
            }
            _ if matches!(span.stage, Work::Queue | Work::Schedule) => last_refusal = Some(span.end_ns),
            _ => {}
        }
    }
    waits.extend(since.zip(last_refusal).map(|((start, stage), end)| (Interval { start, end }, stage)));
    waits
}

/// The threads that could hold the request up, and when: the engine's while it was in batches, and its others
/// before and after that.
fn needed_threads(request: &IndexedRequest, crossings: &[Crossing], times: ClientTimes) -> Vec<(Thread, Interval)> {
    let in_engine = |visit: &Visit| visit.span.stage == Work::Forward || visit.span.mark == Some(Mark::Batch);
    let first = request.visits().find(in_engine).map_or(times.end, |visit| visit.span.start_ns);
    let engine: HashSet<Thread> = request.visits().filter(in_engine).map(|visit| thread_of(visit.span)).collect();
    let on_engine = request.visits().filter(|visit| engine.contains(&thread_of(visit.span)));
    let last = on_engine.map(|visit| visit.span.end_ns).max().unwrap_or(times.end);
    let mut needed: Vec<_> = engine.iter().map(|thread| (*thread, Interval { start: first, end: last })).collect();
    let ends = [
        (Work::Http, Interval { start: times.sent, end: first }),
        (Work::Write, Interval { start: last, end: times.end }),
    ];
    for (work, window) in ends {
        let server = request.visits().rfind(|visit| visit.span.stage == work);
        let until = |visit: Visit| Interval { end: window.end.min(visit.span.end_ns), ..window };
        needed.extend(server.map(|visit| (thread_of(visit.span), until(visit))));
    }
    let early = crossings.iter().filter(|crossing| crossing.received <= first || crossing.received > last);
    needed.extend(early.map(|crossing| {
        (thread_of(&request.index.spans[crossing.to]), Interval { start: crossing.sent, end: crossing.received })
    }));
    needed
}

/// The request's own work has been claimed, so whatever else the thread did was for others.
fn claim_for_others(shares: &mut Partition<RequestStage>, request: &IndexedRequest, thread: Thread, window: Interval) {
    let busy = request.index.busy.get(&thread).map_or(&[][..], Vec::as_slice);
    let claims: Vec<_> = within(&shares.free, window).flat_map(|gap| within(busy, gap)).collect();
    if !claims.is_empty() {
        shares.claim(claims.into_iter().map(|time| (time, RequestStage::BehindOthers)));
    }
}

/// Named only when the probes saw the request's very first and last steps: otherwise they would hide what was missed.
fn on_the_wire(request: &IndexedRequest, times: ClientTimes) -> impl Iterator<Item = (Interval, RequestStage)> {
    let working = || request.visits().map(|visit| visit.span).filter(|span| span.stage != Work::Wait);
    let first = working().find(|span| span.end_ns >= times.sent).filter(|span| span.stage == Work::Http);
    let written = working().filter(|span| span.stage == Work::Write).map(|span| span.end_ns).max();
    let computed = working().rfind(|span| span.stage == Work::Forward).map(|span| span.start_ns);
    let written = written.filter(|written| computed.is_none_or(|computed| computed < *written));
    let arrival = first.map(|span| (Interval { start: times.sent, end: span.start_ns }, RequestStage::Arrival));
    arrival.into_iter().chain(written.map(|start| (Interval { start, end: times.end }, RequestStage::Delivery)))
}
