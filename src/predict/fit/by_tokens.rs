//! Plays a source's requests through the simulated scheduler, on a clock that is set to each measured token time. The
//! work between two measured tokens of a request is then known, and the time between them is a timing of that work.

use super::timings::Timings;
use super::{bursts, intakes};
use crate::findings::stats::median_by;
use crate::model::Tokens;
use crate::predict::source::SourcePass;
use crate::simulator::costs::{Costs, PROMPT_TOKEN, REQUEST, TERMS, Terms, add_terms};
use crate::simulator::{Amount, Event, Fleet, Observer, Step};
use crate::time::Nanos;

struct Follower<'a> {
    pass: &'a SourcePass,
    intakes: Vec<Nanos>,
    costs: &'a Costs,
    /// The least number of a request's tokens in one timing.
    stride: Tokens,
    /// All work so far, of each replica.
    work: Vec<Terms>,
    /// When each replica's latest step ended.
    step_ends: Vec<Nanos>,
    progress: Vec<Progress>,
    /// How many requests the schedulers have been given.
    taken: usize,
    /// The measured tokens that have not been reached.
    times_left: usize,
    timings: &'a mut Timings,
}

#[derive(Clone, Default)]
struct Progress {
    tokens: Tokens,
    /// The next of the request's measured tokens.
    next_time: usize,
    /// Where its present timing began.
    since: Option<Box<Start>>,
    met_idle_engine: bool,
}

#[derive(Clone)]
struct Start {
    time: Nanos,
    work: Terms,
    tokens: Tokens,
}

impl Start {
    fn work_until(&self, next: &Start) -> Terms {
        std::array::from_fn(|term| next.work[term] - self.work[term])
    }
}

/// `costs` time the steps that yield no measured token.
pub fn follow(pass: &SourcePass, fleet: &mut Fleet, costs: &Costs, stride: Tokens, timings: &mut Timings) {
    let intakes = intakes::times(&pass.requests, costs, &timings.rough);
    for (request, intake) in pass.requests.iter().zip(&intakes) {
        fleet.submit(*intake, request.job.clone());
    }
    let replicas = pass.settings.replicas as usize;
    let mut follower = Follower {
        pass,
        intakes,
        costs,
        stride,
        work: vec![[0.0; TERMS]; replicas],
        step_ends: vec![Nanos(i64::MIN); replicas],
        progress: vec![Progress::default(); pass.requests.len()],
        taken: 0,
        times_left: pass.requests.iter().map(|request| request.token_times.len()).sum(),
        timings,
    };
    while fleet.next_time() < Nanos::NEVER {
        fleet.advance(&mut follower);
    }
}

impl Observer for Follower<'_> {
    fn took(&mut self, replica: usize, now: Nanos, job: u32) {
        let request = &self.pass.requests[job as usize];
        self.taken += 1;
        let mut start = Start { time: now, work: self.work[replica], tokens: 0 };
        // A request that had to wait is held back, so the simulated engine can be idle when the real one was not.
        let was_idle = request.began.map_or(now, |_| request.arrival) > self.step_ends[replica];
        if was_idle || request.began.is_none() {
            start.time = request.arrival + (now - self.intakes[job as usize]);
            if was_idle {
                start.time = start.time + self.costs.burst.unwrap_or_default().delay(self.pass.burst_of(request).len());
            }
            start.work[REQUEST] -= 1.0;
            start.work[PROMPT_TOKEN] -= f64::from(request.job.input);
        }
        let progress = &mut self.progress[job as usize];
        progress.since = Some(Box::new(start));
        progress.met_idle_engine = was_idle;
    }

    fn step(&mut self, replica: usize, start: Nanos, step: &Step) -> Nanos {
        for (job, _) in step.events.iter().filter(|(_, event)| matches!(event, Event::Began { .. })) {
            self.begin_prefill(replica, step, *job as usize);
        }
        add_terms(&step.work, &mut self.work[replica]);
        self.add_wakeups_of_held_requests(replica, start, step);
        if self.times_left > 0 && !step.batch.is_empty() {
            self.timings.shapes.add(step);
        }
        let mut measured = Vec::new();
        for seat in step.batch.iter().filter(|seat| seat.yields_token) {
            measured.extend(self.reach_next_token(replica, seat.job as usize));
        }
        self.timings.add_token_spacing(&measured);
        let end = median_by(measured, Nanos::cmp).unwrap_or_else(|| start + self.costs.step(&step.work));
        self.step_ends[replica] = end.max(start + Nanos(1));
        self.step_ends[replica]
    }
}

impl Follower<'_> {
    /// In a busy engine, the time before a prefill shows only where in a step its request arrived, so its timing starts
    /// anew. In an idle one, that time is the way to the scheduler.
    fn begin_prefill(&mut self, replica: usize, step: &Step, job: usize) {
        let Some(reported) = self.pass.requests[job].began else { return };
        let after = |done: &[Amount], time: Nanos| {
            let mut start = Start { time, work: self.work[replica], tokens: 0 };
            done.iter().for_each(|amount| start.work[*amount as usize] += step.work.amounts[*amount as usize]);
            start
        };
        let progress = &mut self.progress[job];
        if let Some(since) = progress.since.as_deref().filter(|_| progress.met_idle_engine) {
            let terms = since.work_until(&after(&Amount::INTAKE, reported));
            // The first of a burst also wait while the rest is read, which has a cost of its own.
            if self.pass.burst_of(&self.pass.requests[job]).len() < bursts::MIN_REQUESTS {
                self.timings.add_intake(terms, reported - since.time, reported);
            }
            return;
        }
        // A token that the engine held back, as it does a part of a character, puts a request in the wrong step.
        let short_step = Nanos::from_secs(self.timings.rough.whole_step_seconds(1));
        let step_start = self.step_ends[replica];
        let is_in_step = (reported - short_step.times(2.0)..reported).contains(&step_start);
        let start = if is_in_step { after(&Amount::READING, step_start) } else { after(&Amount::INTAKE, reported) };
        progress.since = Some(Box::new(start));
    }

    /// A request that had to wait is held back until its prefill began, so the scheduler does not count it as open.
    fn add_wakeups_of_held_requests(&mut self, replica: usize, now: Nanos, step: &Step) {
        if step.work.amounts[Amount::Wakeups as usize] > 0.0 {
            let held = self.pass.requests.partition_point(|request| request.arrival <= now).saturating_sub(self.taken);
            let tokens = step.work.amounts[Amount::OutputTokens as usize];
            self.work[replica][Amount::Wakeups as usize] += tokens * held as f64 / self.step_ends.len() as f64;
        }
    }

    /// Returns the token's time, if it was measured.
    fn reach_next_token(&mut self, replica: usize, job: usize) -> Option<Nanos> {
        let (request, progress) = (&self.pass.requests[job], &mut self.progress[job]);
        progress.tokens += 1;
        let (_, time) =
            *request.token_times.get(progress.next_time).filter(|(token, _)| *token + 1 == progress.tokens)?;
        progress.next_time += 1;
        self.times_left -= 1;
        let is_last = progress.next_time == request.token_times.len();
        let since = progress.since.as_deref_mut()?;
        if since.tokens == 0 || is_last || progress.tokens - since.tokens >= self.stride {
            let next = Start { time, work: self.work[replica], tokens: progress.tokens };
            self.timings.add_of_request(since.work_until(&next), time - since.time, time);
            *since = next;
        }
        if is_last {
            progress.since = None;
        }
        Some(time)
    }
}
