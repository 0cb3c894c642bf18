//! One pass of a workload on a simulated fleet: the real dispatcher, driven by a virtual clock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::costs::{Costs, TERMS, Terms, add_terms};
use super::fleet::{Fleet, Observer};
use super::job::{Content, Job};
use super::step::{Amount, End, Event, Leftovers, Occupancy, Step};
use crate::error::{Error, Result};
use crate::model::{BatchShape, Outcome, Phase, Piece, SeenShapes, ServerSettings, SharedList, Tokens, load_name};
use crate::plan::{Pass, Request};
use crate::replay::dispatch::{Dispatcher, Lookahead, Next, PassSessions, Release};
use crate::time::Nanos;
use crate::workload::{Segment, TextSource};

/// More than this many open requests mean a load far beyond what the fleet serves, whose queue would fill the memory.
const MAX_OPEN_REQUESTS: usize = 500_000;

/// The steps' terms are summed over a sample, since that takes longer than the step itself.
const SUMMED_STEPS: u64 = 13;

/// A request that has ended, or that was open when its pass did.
pub struct Served {
    /// Without its prompt. In overload, those of the waiting requests would take most of the memory.
    pub release: Release<()>,
    pub prefix: Prefix,
    pub input_tokens: Tokens,
    /// False if a part of the prompt is text, whose tokens are estimated.
    pub is_exact: bool,
    /// When it reached the router.
    pub arrived_ns: Nanos,
    /// When its prefill began, and with how many tokens cached.
    pub began: Option<(Nanos, Tokens)>,
    pub token_times: Vec<Nanos>,
    pub end_ns: Nanos,
    /// None if the pass ended first.
    pub end: Option<End>,
    pub preemptions: u32,
}

/// The pieces of a prompt that another may have too, as a request's row has them.
#[derive(Default)]
pub struct Prefix {
    pub ids: SharedList<u64>,
    pub tokens: SharedList<Tokens>,
}

/// Takes what a pass produces.
pub trait Sink {
    /// Called before any request of the window is sent. It may end sooner than planned.
    fn window(&mut self, _start: Nanos, _planned_end: Nanos) {}

    fn request(&mut self, served: &Served) -> Result<()>;

    /// What it wants kept of a request that is being sent.
    fn prefix(&mut self, request: &Request) -> Prefix;

    /// How often to call `reading`.
    fn reading_interval(&self) -> Nanos {
        Nanos::NEVER
    }

    fn reading(&mut self, _time: Nanos, _occupancy: Occupancy, _totals: &Totals) -> Result<()> {
        Ok(())
    }
}

/// Sums over the steps of a pass.
#[derive(Clone)]
pub struct Totals {
    pub steps: u64,
    pub output_tokens: u64,
    pub preemptions: u64,
    /// The steps in which a request waited for room in the KV cache.
    pub kv_waits: u64,
    pub busy_seconds: f64,
    /// Of those, in steps that the source had nothing like.
    pub unseen_seconds: f64,
    /// The same, each second times how much larger or smaller its batch is.
    pub excess: f64,
    pub shortfall: f64,
    /// Of the busy seconds, in steps with a prefill.
    pub prefill_seconds: f64,
    /// The prompts in the host cache, at each of its updates.
    pub listed_prompts: f64,
    pub prompts: u64,
    /// The sum of how far their lengths are from the source's only one.
    pub prompt_distance: f64,
    pub largest: BatchShape,
    /// Of a sample of the steps.
    pub terms: Terms,
}

pub struct PassEnd {
    /// After its primers.
    pub start: Nanos,
    pub window_start: Nanos,
    pub window_end: Nanos,
    pub end: Nanos,
    pub totals: Totals,
    pub leftovers: Leftovers,
}

/// A simulated engine.
#[derive(Clone, Copy)]
pub struct Server<'a> {
    pub settings: ServerSettings,
    pub costs: &'a Costs,
    pub seen: &'a SeenShapes,
    pub leftovers: &'a Leftovers,
}

/// Keeps the open requests, by their job ids.
struct Recorder<'a> {
    server: Server<'a>,
    open: Vec<Option<Served>>,
    unused_ids: Vec<u32>,
    jobs: u64,
    ends: BinaryHeap<Reverse<(Nanos, u32)>>,
    totals: Totals,
}

impl Served {
    pub fn outcome(&self) -> Outcome {
        let request = &self.release.request;
        match self.end {
            None => Outcome::Cancelled,
            Some(End::Complete) if request.cancel_after.is_some_and(|tokens| tokens < request.output_tokens) => {
                Outcome::Cancelled
            }
            Some(End::Complete | End::Cut) => Outcome::Ok,
            Some(End::TooLong) => Outcome::HttpError,
            Some(End::KvFull) => Outcome::EngineError,
        }
    }
}

/// The start of a prompt that another may have too.
pub fn shareable_pieces(request: &Request) -> impl Iterator<Item = Piece> {
    let shareable =
        request.prompt.iter().take_while(|segment| segment.source != TextSource::UniqueWords || segment.tokens == 0);
    shareable.flat_map(|segment| segment.pieces(segment.tokens)).filter(|(_, tokens)| *tokens > 0)
}

impl Default for Totals {
    fn default() -> Totals {
        Totals {
            steps: 0,
            output_tokens: 0,
            preemptions: 0,
            kv_waits: 0,
            busy_seconds: 0.0,
            unseen_seconds: 0.0,
            excess: 0.0,
            shortfall: 0.0,
            prefill_seconds: 0.0,
            listed_prompts: 0.0,
            prompts: 0,
            prompt_distance: 0.0,
            largest: BatchShape::default(),
            terms: [0.0; TERMS],
        }
    }
}

impl Totals {
    pub fn add(&mut self, other: &Totals) {
        self.steps += other.steps;
        self.output_tokens += other.output_tokens;
        self.preemptions += other.preemptions;
        self.kv_waits += other.kv_waits;
        self.busy_seconds += other.busy_seconds;
        self.unseen_seconds += other.unseen_seconds;
        self.excess += other.excess;
        self.shortfall += other.shortfall;
        self.prefill_seconds += other.prefill_seconds;
        self.listed_prompts += other.listed_prompts;
        self.prompts += other.prompts;
        self.prompt_distance += other.prompt_distance;
        self.largest = self.largest.with(other.largest);
        self.terms.iter_mut().zip(other.terms).for_each(|(term, other)| *term += other);
    }
}

impl BatchShape {
    pub fn of(step: &Step) -> BatchShape {
        BatchShape {
            requests: step.batch.len() as u32,
            tokens: step.work.passes.iter().copied().max().unwrap_or(0),
            context_tokens: step.batch.iter().map(|seat| seat.position + seat.tokens).max().unwrap_or(0),
        }
    }
}

impl Recorder<'_> {
    fn submit(&mut self, mut release: Release<()>, fleet: &mut Fleet, sink: &mut impl Sink) {
        let request = &release.request;
        let id = self.unused_ids.pop().unwrap_or_else(|| {
            self.open.push(None);
            (self.open.len() - 1) as u32
        });
        self.jobs += 1;
        let input = request.input_tokens();
        let output = request.cancel_after.unwrap_or(Tokens::MAX).min(request.output_tokens).max(1);
        let content = Content::new(shareable_pieces(request), input, self.jobs, request.answer);
        let arrived_ns = fleet.send(release.due, Job { id, content, input, output, slot: None }, self.server.costs);
        let is_exact = request.prompt.iter().all(Segment::is_exact);
        let prefix = sink.prefix(request);
        release.request.prompt = Default::default();
        let end_ns = Nanos::NEVER;
        self.open[id as usize] = Some(Served {
            release,
            prefix,
            input_tokens: input,
            is_exact,
            arrived_ns,
            began: None,
            token_times: Vec::new(),
            end_ns,
            end: None,
            preemptions: 0,
        });
    }

    fn next_end(&self) -> Nanos {
        self.ends.peek().map_or(Nanos::NEVER, |Reverse((time, _))| *time)
    }

    fn take_ended(&mut self) -> Option<Served> {
        let Reverse((_, id)) = self.ends.pop()?;
        self.unused_ids.push(id);
        self.open[id as usize].take()
    }
}

impl Observer for Recorder<'_> {
    fn step(&mut self, _: usize, start: Nanos, step: &Step) -> Nanos {
        let length = self.server.costs.step(&step.work);
        let end = start + length;
        let totals = &mut self.totals;
        for (job, time) in self.server.costs.token_times(step, start, end) {
            if let Some(served) = &mut self.open[job] {
                served.token_times.push(time);
            }
            totals.output_tokens += 1;
        }
        for &(job, event) in &step.events {
            let Some(served) = &mut self.open[job as usize] else { continue };
            match event {
                Event::Began { cached_tokens } => {
                    totals.prompts += 1;
                    totals.prompt_distance += self.server.seen.prompt_distance(served.input_tokens).unwrap_or(0.0);
                    served.began = Some((start + self.server.costs.intake(&step.work), cached_tokens));
                }
                Event::Preempted => {
                    served.preemptions += 1;
                    totals.preemptions += 1;
                }
                Event::Ended(how) => {
                    served.end = Some(how);
                    served.end_ns = served.token_times.last().copied().filter(|last| *last > start).unwrap_or(end);
                    self.ends.push(Reverse((served.end_ns, job)));
                }
            }
        }
        let shape = BatchShape::of(step);
        totals.largest = totals.largest.with(shape);
        totals.busy_seconds += length.as_secs();
        totals.prefill_seconds += step.work.amounts[Amount::PrefillSteps as usize] * length.as_secs();
        totals.listed_prompts += step.work.amounts[Amount::ListedPrompts as usize];
        let (excess, shortfall) = (self.server.seen.excess(shape), self.server.seen.shortfall(shape));
        if excess.or(shortfall).is_some() && !step.batch.is_empty() {
            totals.unseen_seconds += length.as_secs();
            totals.excess += excess.unwrap_or(0.0) * length.as_secs();
            totals.shortfall += shortfall.unwrap_or(0.0) * length.as_secs();
        }
        totals.kv_waits += u64::from(step.waited_for_kv);
        if totals.steps < 1000 || totals.steps.is_multiple_of(SUMMED_STEPS) {
            add_terms(&step.work, &mut totals.terms);
        }
        totals.steps += 1;
        end
    }
}

/// The engine starts at `start`, with nothing cached that this pass could reuse.
pub fn play(pass: &Pass, server: Server, start: Nanos, sink: &mut impl Sink) -> Result<PassEnd> {
    let mut fleet = Fleet::new(server.settings);
    fleet.start_with(server.leftovers);
    let mut recorder = Recorder {
        server,
        open: Vec::new(),
        unused_ids: Vec::new(),
        jobs: 0,
        ends: BinaryHeap::new(),
        totals: Totals::default(),
    };
    let mut now = start;
    for request in pass.primers() {
        recorder.submit(
            Release { request, phase: Phase::Warmup, user: None, due: now, pause_after: None, conversation: () },
            &mut fleet,
            sink,
        );
        while fleet.next_time() < Nanos::NEVER {
            fleet.advance(&mut recorder);
        }
        if let Some(served) = recorder.take_ended() {
            now = served.end_ns;
            sink.request(&served)?;
        }
    }
    let start = now;
    let window_start = start + pass.level.workload.window.warmup.0;
    let planned_end = pass.level.duration().map_or(Nanos::NEVER, |duration| window_start + duration);
    sink.window(window_start, planned_end);
    let mut dispatcher = Dispatcher::<()>::new(pass, PassSessions::of(pass), now, Lookahead::default());
    let mut next_reading = if sink.reading_interval() == Nanos::NEVER { Nanos::NEVER } else { now };
    while let Next::WakeAt(wake_at) = dispatcher.advance(now) {
        dispatcher.take_releases().for_each(|release| recorder.submit(release, &mut fleet, sink));
        if recorder.open.len() > MAX_OPEN_REQUESTS {
            let error = Error::input(format!(
                "at {}, more than 500,000 requests would be waiting at once",
                load_name(&pass.level.label())
            ));
            return Err(error.help("lower the load, or add replicas with --with replicas=N"));
        }
        loop {
            let until = wake_at.min(recorder.next_end());
            let next = fleet.next_time();
            if next_reading <= until.min(next) && until.min(next) < Nanos::NEVER {
                sink.reading(next_reading, fleet.occupancy(), &recorder.totals)?;
                // An idle fleet is read once, however long the pause.
                let is_idle = next == Nanos::NEVER && until < Nanos::NEVER && recorder.ends.is_empty();
                next_reading = (next_reading + sink.reading_interval()).max(if is_idle { until } else { now });
            } else if next < until {
                fleet.advance(&mut recorder);
            } else {
                break;
            }
        }
        let next = wake_at.min(recorder.next_end());
        if next == Nanos::NEVER {
            break;
        }
        now = now.max(next);
        if recorder.next_end() == next
            && let Some(served) = recorder.take_ended()
        {
            dispatcher.on_ended(&served.release, served.end_ns, served.outcome());
            sink.request(&served)?;
        }
    }
    for mut served in recorder.open.drain(..).flatten().filter(|served| served.release.due < now) {
        served.token_times.retain(|time| *time <= now);
        served.began = served.began.filter(|(time, _)| *time <= now);
        if served.end_ns > now {
            served.end = None;
            served.end_ns = now;
        }
        sink.request(&served)?;
    }
    if sink.reading_interval() < Nanos::NEVER {
        sink.reading(now, Occupancy::default(), &recorder.totals)?;
    }
    let mut window_end = planned_end.min(now);
    if pass.level.can_run_out() {
        window_end = window_end.min(dispatcher.last_measured_end());
    }
    let window_end = window_end.max(window_start);
    Ok(PassEnd { start, window_start, window_end, end: now, totals: recorder.totals, leftovers: fleet.leftovers() })
}
