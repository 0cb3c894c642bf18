//! Decides when each request of a pass is due: at a planned time, or after another request has ended. The same rules
//! serve open, closed and recorded load.
//!
//! The dispatcher is a state machine without I/O or a clock. A driver, on real or virtual time, repeats three steps:
//!
//! 1. Call [`Dispatcher::advance`] with the current time.
//! 2. Send each of [`Dispatcher::take_releases`] at its due time.
//! 3. Wait for the time that `advance` asked for, or for a request to end, and report that to [`Dispatcher::on_ended`].

use std::collections::{HashMap, VecDeque};
use std::iter::Peekable;

use crate::model::{Outcome, Phase};
use crate::plan::{Level, Load, Pass, Request, Session, Sessions};
use crate::time::Nanos;

/// The least time from a failed request to the one that follows it. Without it, a user would send thousands of
/// requests a second to an engine that is down.
const FAILURE_BACKOFF: Nanos = Nanos::millis(100);

const PHASES: [Phase; 3] = [Phase::Warmup, Phase::Measured, Phase::Cooldown];

/// A request to send at `due`, which may still be in the future.
pub struct Release<C> {
    pub request: Request,
    pub phase: Phase,
    pub user: Option<u32>,
    pub due: Nanos,
    /// The pause from this request's end to the next request that waits for it. None if none waits.
    pub pause_after: Option<Nanos>,
    /// A clone of the value that all requests of its conversation get. A driver keeps earlier answers in it.
    pub conversation: C,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    /// Call `advance` again at this time, or sooner if a request ends. It is `Nanos::NEVER` if only an end can help.
    WakeAt(Nanos),
    /// The pass is over. The driver cancels the requests that are still open.
    Done,
}

/// How long before their due time an open loop's requests are released. A virtual clock needs no lookahead.
#[derive(Clone, Copy, Default)]
pub struct Lookahead {
    /// Sessions that start within this time are released one for each call, so that a driver can send in between.
    pub horizon: Nanos,
    /// Sessions that start within this time are all released in one call.
    pub urgent: Nanos,
}

/// The sessions of each phase. The first of each is generated up front, since that can take long for a recording.
pub struct PassSessions([Peekable<Sessions>; 3]);

impl PassSessions {
    pub fn of(pass: &Pass) -> PassSessions {
        let window = &pass.level.workload.window;
        PassSessions(PHASES.map(|phase| {
            let is_used = match phase {
                Phase::Warmup => window.warmup.0 > Nanos::ZERO,
                Phase::Cooldown => window.cooldown,
                _ => true,
            };
            let sessions = if is_used { pass.sessions(phase) } else { Box::new(std::iter::empty()) };
            let mut sessions = sessions.peekable();
            sessions.peek();
            sessions
        }))
    }
}

/// The sessions of one phase that have not started.
struct PhaseQueue {
    sessions: Peekable<Sessions>,
    /// In a closed loop, sessions go to the users in turn, however fast each user is. These wait for their user.
    assigned: HashMap<u32, VecDeque<Session>>,
    start: Nanos,
    /// No request of this phase is due at or after this time.
    end: Nanos,
}

impl PhaseQueue {
    fn new(sessions: Peekable<Sessions>, start: Nanos, end: Nanos) -> PhaseQueue {
        PhaseQueue { sessions, assigned: HashMap::new(), start, end }
    }

    /// In an open loop, when the next session starts.
    fn next_arrival(&mut self) -> Option<Nanos> {
        let session = self.sessions.peek()?;
        Some(session.requests.first().map_or(Nanos::ZERO, |first| self.start + first.at))
    }

    /// In a closed loop of `users`, the next session of `user`.
    fn next_for(&mut self, user: u32, users: u32) -> Option<Session> {
        loop {
            if let Some(session) = self.assigned.get_mut(&user).and_then(VecDeque::pop_front) {
                return Some(session);
            }
            let session = self.sessions.next()?;
            if !session.requests.is_empty() {
                let owner = (session.number % u64::from(users)) as u32;
                self.assigned.entry(owner).or_default().push_back(session);
            }
        }
    }
}

/// A closed loop's user, during one session.
struct User {
    phase: Phase,
    unfinished_requests: usize,
    last_end: Nanos,
    think_time: Nanos,
}

pub struct Dispatcher<C> {
    level: Level,
    lookahead: Lookahead,
    queues: [PhaseQueue; 3],
    users: HashMap<u32, User>,
    /// Each request that was taken from the plan and has not ended, by index, with the requests that wait for it.
    unfinished: HashMap<i64, Vec<Release<C>>>,
    /// How many of those the pass waits for, which is all but the cooldown's.
    awaited: usize,
    /// When each turn of a recorded conversation ended. The next turn may be taken from the plan only later.
    recorded_ends: HashMap<i64, Nanos>,
    /// A recording's turns come as separate sessions, so they all share one value.
    recorded_conversation: C,
    releases: Vec<Release<C>>,
    last_measured_due: Nanos,
    last_measured_end: Nanos,
    is_stopped: bool,
}

impl<C: Clone + Default> Dispatcher<C> {
    /// The pass's warm-up begins at `start`.
    pub fn new(pass: &Pass, sessions: PassSessions, start: Nanos, lookahead: Lookahead) -> Self {
        let level = &pass.level;
        let window_start = start + level.workload.window.warmup.0;
        let window_end = level.duration().map_or(Nanos::NEVER, |duration| window_start + duration);
        let PassSessions([warmup, measured, cooldown]) = sessions;
        let mut dispatcher = Dispatcher {
            level: level.clone(),
            lookahead,
            queues: [
                PhaseQueue::new(warmup, start, window_start),
                PhaseQueue::new(measured, window_start, window_end),
                PhaseQueue::new(cooldown, window_end, Nanos::NEVER),
            ],
            users: HashMap::new(),
            unfinished: HashMap::new(),
            awaited: 0,
            recorded_ends: HashMap::new(),
            recorded_conversation: C::default(),
            releases: Vec::new(),
            last_measured_due: window_start,
            last_measured_end: Nanos::ZERO,
            is_stopped: false,
        };
        if let Load::Users(users) = level.load {
            for user in (0..users).filter(|user| pass.shard.holds((*user).into())) {
                dispatcher.start_next_session(user, Phase::Warmup, start + level.stagger(user));
            }
        }
        dispatcher
    }

    /// Releases the sessions that start by `now` or within the lookahead, and says when to call again.
    pub fn advance(&mut self, now: Nanos) -> Next {
        if self.is_stopped {
            self.releases.clear();
            return Next::Done;
        }
        let next_arrival = if self.is_closed_loop() { Nanos::NEVER } else { self.release_arrivals(now) };
        let end = self.end_time();
        if now >= end {
            self.releases.clear();
            return Next::Done;
        }
        Next::WakeAt(next_arrival.min(end))
    }

    /// The requests that have been released since the last call.
    pub fn take_releases(&mut self) -> impl Iterator<Item = Release<C>> {
        self.releases.drain(..)
    }

    /// Releases what waited for this request: later turns, or its user's next session.
    pub fn on_ended(&mut self, release: &Release<C>, end: Nanos, outcome: Outcome) {
        if release.phase == Phase::Measured {
            self.last_measured_end = self.last_measured_end.max(end);
        }
        let resume_at = match outcome {
            Outcome::Ok | Outcome::Cancelled => end,
            _ => end.max(release.due + FAILURE_BACKOFF),
        };
        let dependents = self.finish(release, resume_at);
        self.release(dependents);
    }

    /// Ends the pass early.
    pub fn stop(&mut self) {
        self.is_stopped = true;
    }

    pub fn was_stopped(&self) -> bool {
        self.is_stopped
    }

    /// The latest end so far of a measured request. A window that is limited by count ends there.
    pub fn last_measured_end(&self) -> Nanos {
        self.last_measured_end
    }

    fn queue(&mut self, phase: Phase) -> &mut PhaseQueue {
        &mut self.queues[phase as usize]
    }

    fn is_closed_loop(&self) -> bool {
        matches!(self.level.load, Load::Users(_))
    }

    /// When the pass ends if no further request ends before then.
    fn end_time(&mut self) -> Nanos {
        if !self.is_closed_loop() && self.queue(Phase::Measured).next_arrival().is_some() {
            return Nanos::NEVER;
        }
        let window_end = self.queue(Phase::Measured).end;
        if self.awaited == 0 {
            return if self.level.can_run_out() { Nanos::ZERO } else { window_end };
        }
        let drain_start = if window_end == Nanos::NEVER { self.last_measured_due } else { window_end };
        self.level.workload.window.drain.map_or(Nanos::NEVER, |drain| drain_start + drain.0)
    }

    /// Takes an open loop's sessions from the plan. Returns when the next one comes within the lookahead.
    fn release_arrivals(&mut self, now: Nanos) -> Nanos {
        let mut wake_at = Nanos::NEVER;
        for phase in PHASES {
            if phase == Phase::Cooldown {
                self.start_cooldown_after_counted_window();
            }
            while let Some(arrival) = self.queue(phase).next_arrival() {
                if arrival > now + self.lookahead.horizon {
                    if arrival < Nanos::NEVER {
                        wake_at = wake_at.min(arrival - self.lookahead.horizon);
                    }
                    break;
                }
                let phase_start = self.queue(phase).start;
                if let Some(session) = self.queue(phase).sessions.next() {
                    self.start_session(session, phase, None, phase_start);
                }
                if arrival > now + self.lookahead.urgent {
                    return now;
                }
            }
        }
        wake_at
    }

    /// A window without a duration has no planned end, so its cooldown starts at its last arrival.
    fn start_cooldown_after_counted_window(&mut self) {
        if self.queue(Phase::Cooldown).start == Nanos::NEVER && self.queue(Phase::Measured).next_arrival().is_none() {
            self.queue(Phase::Cooldown).start = self.last_measured_due;
        }
    }

    /// Gives a user who is free at `free_at` the next session, from `from_phase` or the first later phase that has one.
    fn start_next_session(&mut self, user: u32, from_phase: Phase, free_at: Nanos) {
        let Load::Users(users) = self.level.load else { return };
        for phase in PHASES.into_iter().skip(from_phase as usize) {
            let queue = self.queue(phase);
            if free_at >= queue.end {
                continue;
            }
            let Some(session) = queue.next_for(user, users) else { continue };
            let start = if phase == Phase::Measured { free_at.max(queue.start) } else { free_at };
            let unfinished_requests = session.requests.len();
            self.users
                .insert(user, User { phase, unfinished_requests, last_end: start, think_time: session.think_time });
            self.start_session(session, phase, Some(user), start);
            return;
        }
    }

    /// The planned times of the session's requests count from `start`.
    fn start_session(&mut self, session: Session, phase: Phase, user: Option<u32>, start: Nanos) {
        let conversation =
            if self.level.recorded.is_some() { self.recorded_conversation.clone() } else { C::default() };
        let mut ready = Vec::new();
        for request in session.requests {
            self.awaited += usize::from(phase != Phase::Cooldown);
            self.unfinished.insert(request.index, Vec::new());
            let due = start + request.at;
            let mut release =
                Release { request, phase, user, due, pause_after: None, conversation: conversation.clone() };
            if let Some(after) = release.request.after {
                if let Some(dependents) = self.unfinished.get_mut(&after.index) {
                    dependents.push(release);
                    continue;
                }
                if let Some(end) = self.recorded_ends.get(&after.index) {
                    release.due = due.max(*end + after.pause);
                }
            }
            ready.push(release);
        }
        self.release(ready);
    }

    /// A request that would be due after its phase has ended is dropped, and so is everything that waits for it.
    fn release(&mut self, mut ready: Vec<Release<C>>) {
        ready.reverse();
        while let Some(mut release) = ready.pop() {
            let phase_end = self.queue(release.phase).end;
            if release.due >= phase_end {
                ready.extend(self.finish(&release, phase_end));
                continue;
            }
            if release.phase == Phase::Measured {
                self.last_measured_due = self.last_measured_due.max(release.due);
            }
            release.pause_after = self.pause_after(&release);
            self.releases.push(release);
        }
    }

    fn pause_after(&self, release: &Release<C>) -> Option<Nanos> {
        let next_turn = self.unfinished.get(&release.request.index).and_then(|dependents| dependents.first());
        match next_turn.and_then(|next_turn| next_turn.request.after) {
            Some(after) => Some(after.pause),
            None => Some(self.users.get(&release.user?)?.think_time),
        }
    }

    /// Marks a request as over at `end`. Returns the requests that waited for it, with their due times set.
    fn finish(&mut self, release: &Release<C>, end: Nanos) -> Vec<Release<C>> {
        self.awaited -= usize::from(release.phase != Phase::Cooldown);
        if release.request.turn.is_some() && self.level.load.is_recorded() {
            self.recorded_ends.insert(release.request.index, end);
        }
        if let Some(user) = release.user {
            self.finish_for_user(user, end);
        }
        let mut dependents = self.unfinished.remove(&release.request.index).unwrap_or_default();
        for dependent in &mut dependents {
            let pause = dependent.request.after.map_or(Nanos::ZERO, |after| after.pause);
            dependent.due = dependent.due.max(end + pause);
        }
        dependents
    }

    fn finish_for_user(&mut self, number: u32, end: Nanos) {
        let Some(user) = self.users.get_mut(&number) else { return };
        user.unfinished_requests -= 1;
        user.last_end = user.last_end.max(end);
        if user.unfinished_requests == 0 {
            let free_at = user.last_end + user.think_time;
            let phase = user.phase;
            self.start_next_session(number, phase, free_at);
        }
    }
}

#[cfg(test)]
mod tests;
