//! The one loop behind open, closed and recorded load: a request is released at a time, or after another one.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::iter::Peekable;
use std::rc::Rc;

use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::exchange::{self, Finished, Job};
use super::{Health, LoadGenerator, Worker};
use crate::engines::Answers;
use crate::model::Phase;
use crate::plan::{Load, Session, Sessions};
use crate::time::Nanos;

/// How often events go to the journal, and an interrupt is looked for.
const TICK: Nanos = Nanos::millis(20);

/// Without this a user would ask an engine that is down thousands of times a second.
const AFTER_FAILURE: Nanos = Nanos::millis(100);

const PHASES: [Phase; 3] = [Phase::Warmup, Phase::Measured, Phase::Cooldown];

#[derive(Default)]
pub struct Played {
    pub end: Nanos,
    pub last_measured_end: Nanos,
    pub is_whole: bool,
    pub health: Health,
}

/// One phase's sessions. In a closed loop they are dealt to the users in turn, however fast each one is.
struct PhaseSessions {
    sessions: Peekable<Sessions>,
    dealt: HashMap<u32, VecDeque<Session>>,
    start: Nanos,
    /// No request of this phase is released from here on.
    end: Nanos,
}

struct User {
    /// The requests of its session that have not ended, and when the latest of the others did.
    open: usize,
    free_at: Nanos,
    think_time: Nanos,
    phase: Phase,
}

/// A request that has been taken from the plan, and has not ended.
#[derive(Default)]
struct Open {
    followers: Vec<(Job, Nanos)>,
}

struct Dispatcher<'a> {
    worker: &'a Rc<Worker>,
    sources: [PhaseSessions; 3],
    users: HashMap<u32, User>,
    open: HashMap<i64, Open>,
    /// When turns of recorded conversations ended, for later turns that the plan has not yet reached.
    ended: HashMap<i64, Nanos>,
    /// The answers that those turns quote.
    answers: Rc<RefCell<Answers>>,
    /// Open requests that the pass waits for: all but the cool-down's.
    awaited: usize,
    /// The latest release so far of a measured request.
    last_release: Nanos,
    /// Holds at most one message for each open request.
    finished: UnboundedSender<(Job, Nanos, Finished)>,
    played: Played,
}

pub async fn run(worker: &Rc<Worker>, generator: &LoadGenerator, meet: &dyn Fn() -> Nanos) -> Played {
    let (pass, clock) = (&worker.pass, &worker.clock);
    for request in pass.primers() {
        let job = Job { request, phase: Phase::Warmup, user: None, answers: Rc::default() };
        tokio::select! {
            _ = exchange::run(worker, &job, clock.now(), false) => {}
            () = async { while !generator.is_stopped() { tokio::time::sleep(TICK.to_duration()).await } } => break,
        }
    }
    let window = &pass.level.workload.window;
    let sessions = PHASES.map(|phase| {
        let is_used = [window.warmup.0 > Nanos::ZERO, true, window.cooldown][phase as usize];
        let mut sessions = if is_used { pass.sessions(phase) } else { Box::new(std::iter::empty()) }.peekable();
        sessions.peek();
        sessions
    });
    let (finished, mut on_finished) = unbounded_channel();
    let mut dispatcher = Dispatcher::new(worker, sessions, meet(), finished);
    let mut ticks = tokio::time::interval(TICK.to_duration());
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut has_more = true;
    while !dispatcher.is_over() {
        tokio::select! {
            Some((job, due, finished)) = on_finished.recv() => dispatcher.on_finished(&job, due, &finished),
            () = tokio::task::yield_now(), if has_more => has_more = dispatcher.look_ahead(),
            _ = ticks.tick() => {
                if generator.is_stopped() {
                    return dispatcher.played;
                }
                has_more = dispatcher.look_ahead();
                super::nap::adjust();
                clock.follow_wall_clock();
                worker.outbox.borrow_mut().flush();
            }
        }
    }
    Played { is_whole: true, ..dispatcher.played }
}

impl<'a> Dispatcher<'a> {
    fn new(
        worker: &'a Rc<Worker>,
        sessions: [Peekable<Sessions>; 3],
        start: Nanos,
        finished: UnboundedSender<(Job, Nanos, Finished)>,
    ) -> Self {
        let level = &worker.pass.level;
        let window_start = start + level.workload.window.warmup.0;
        let window_end = level.duration().map_or(Nanos::NEVER, |duration| window_start + duration);
        let mut spans = [(start, window_start), (window_start, window_end), (window_end, Nanos::NEVER)].into_iter();
        let sources = sessions.map(|sessions| {
            let (start, end) = spans.next().unwrap_or_default();
            PhaseSessions { sessions, dealt: HashMap::new(), start, end }
        });
        let (users, open, ended, played) = Default::default();
        let mut dispatcher = Dispatcher {
            worker,
            sources,
            users,
            open,
            ended,
            answers: Rc::default(),
            awaited: 0,
            last_release: window_start,
            finished,
            played,
        };
        if let Load::Users(users) = level.load {
            for user in (0..users).filter(|user| worker.pass.shard.holds((*user).into())) {
                dispatcher.next_session(user, Phase::Warmup, start + level.stagger(user));
            }
        }
        dispatcher
    }

    fn source(&mut self, phase: Phase) -> &mut PhaseSessions {
        &mut self.sources[phase as usize]
    }

    fn is_over(&mut self) -> bool {
        let (level, now) = (&self.worker.pass.level, self.worker.clock.now());
        let window_end = self.source(Phase::Measured).end;
        let all_taken = match level.load {
            Load::Users(_) => self.awaited == 0,
            _ => self.source(Phase::Measured).sessions.peek().is_none(),
        };
        let closed_at = if window_end == Nanos::NEVER { self.last_release } else { window_end };
        let drained_enough = level.workload.window.drain.is_some_and(|drain| now > closed_at + drain.0);
        let can_end = now >= window_end || level.can_run_out();
        (all_taken && self.awaited == 0 && can_end)
            || (drained_enough && (all_taken || matches!(level.load, Load::Users(_))))
    }

    /// In an open loop, takes from the plan what must be made ready before the next tick, and says whether more
    /// may be left. It takes one session ahead of its time, so that no send waits behind many.
    fn look_ahead(&mut self) -> bool {
        if matches!(self.worker.pass.level.load, Load::Users(_)) {
            return false;
        }
        let now = self.worker.clock.now();
        let horizon = now + self.worker.destination.lead() + TICK;
        if self.source(Phase::Measured).sessions.peek().is_none() && self.source(Phase::Cooldown).start == Nanos::NEVER
        {
            self.source(Phase::Cooldown).start = self.last_release;
        }
        for phase in PHASES {
            let start = self.source(phase).start;
            let is_near = |session: &Session| session.requests.first().is_none_or(|first| start + first.at <= horizon);
            while let Some(session) = self.source(phase).sessions.next_if(is_near) {
                let can_wait = session.requests.first().is_some_and(|first| start + first.at > now + TICK);
                self.admit(session, phase, None, start);
                if can_wait {
                    return true;
                }
            }
        }
        false
    }

    /// Gives a user who is free at `time` the next session, from `phase` or the first later one that has one.
    fn next_session(&mut self, user: u32, phase: Phase, time: Nanos) {
        let Load::Users(users) = self.worker.pass.level.load else { return };
        for phase in PHASES.into_iter().skip(phase as usize) {
            let source = self.source(phase);
            while time < source.end
                && source.dealt.get(&user).is_none_or(VecDeque::is_empty)
                && let Some(session) = source.sessions.next()
            {
                if !session.requests.is_empty() {
                    source.dealt.entry((session.number % u64::from(users)) as u32).or_default().push_back(session);
                }
            }
            if let Some(session) =
                source.dealt.get_mut(&user).filter(|_| time < source.end).and_then(VecDeque::pop_front)
            {
                let time = if phase == Phase::Measured { time.max(source.start) } else { time };
                self.users.insert(
                    user,
                    User { open: session.requests.len(), free_at: time, think_time: session.think_time, phase },
                );
                return self.admit(session, phase, Some(user), time);
            }
        }
    }

    fn admit(&mut self, session: Session, phase: Phase, user: Option<u32>, start: Nanos) {
        let answers = if self.worker.pass.level.recorded.is_some() { self.answers.clone() } else { Rc::default() };
        let mut ready = Vec::new();
        for request in session.requests {
            self.awaited += usize::from(phase != Phase::Cooldown);
            self.open.insert(request.index, Open::default());
            let (earliest, after) = (start + request.at, request.after);
            let job = Job { request, phase, user, answers: Rc::clone(&answers) };
            match after.and_then(|after| self.open.get_mut(&after.index)) {
                Some(parent) => parent.followers.push((job, earliest)),
                None => {
                    let paused = after.and_then(|after| Some(*self.ended.get(&after.index)? + after.pause));
                    ready.push((job, earliest.max(paused.unwrap_or_default())));
                }
            }
        }
        self.release(ready);
    }

    /// What would start after its phase is dropped, along with all that waits for it.
    fn release(&mut self, mut ready: Vec<(Job, Nanos)>) {
        ready.reverse();
        while let Some((job, due)) = ready.pop() {
            if due >= self.source(job.phase).end {
                ready.extend(self.close(&job, self.sources[job.phase as usize].end));
                continue;
            }
            if job.phase == Phase::Measured {
                self.last_release = self.last_release.max(due);
            }
            let lead = self.worker.destination.lead();
            let next_turn = self.open.get(&job.request.index).and_then(|open| open.followers.first()?.0.request.after);
            let pause = next_turn
                .map(|after| after.pause)
                .or(job.user.and_then(|user| Some(self.users.get(&user)?.think_time)));
            let (worker, finished) = (self.worker.clone(), self.finished.clone());
            tokio::task::spawn_local(async move {
                let outcome = exchange::run(&worker, &job, due, pause.is_some_and(|pause| pause < lead)).await;
                let _ = finished.send((job, due, outcome));
            });
        }
    }

    fn on_finished(&mut self, job: &Job, due: Nanos, finished: &Finished) {
        if job.phase == Phase::Measured {
            self.played.last_measured_end = self.played.last_measured_end.max(finished.end);
        }
        let went_well = matches!(finished.outcome, crate::model::Outcome::Ok | crate::model::Outcome::Cancelled);
        let followers = self.close(job, if went_well { finished.end } else { finished.end.max(due + AFTER_FAILURE) });
        self.release(followers);
    }

    /// Gives the requests that waited for this one, each with its time.
    fn close(&mut self, job: &Job, end: Nanos) -> Vec<(Job, Nanos)> {
        self.awaited -= usize::from(job.phase != Phase::Cooldown);
        if job.request.turn.is_some() && self.worker.pass.level.load == Load::Recorded {
            self.ended.insert(job.request.index, end);
        }
        if let Some((number, user)) = job.user.and_then(|number| Some((number, self.users.get_mut(&number)?))) {
            (user.open, user.free_at) = (user.open - 1, user.free_at.max(end));
            if user.open == 0 {
                let (phase, time) = (user.phase, user.free_at + user.think_time);
                self.next_session(number, phase, time);
            }
        }
        let followers = self.open.remove(&job.request.index).unwrap_or_default().followers;
        let timed = |(job, earliest): (Job, Nanos)| {
            let due = earliest.max(end + job.request.after.map_or(Nanos::ZERO, |after| after.pause));
            (job, due)
        };
        followers.into_iter().map(timed).collect()
    }
}
