//! Replicas of one engine behind a router, on a virtual clock.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::costs::{BurstCost, Costs};
use super::job::Job;
use super::slots::Slots;
use super::step::{Event, Leftovers, Occupancy, Scheduler, Step};
use super::token_budget::TokenBudget;
use crate::model::{Routing, SchedulerKind, ServerSettings};
use crate::time::Nanos;

/// Prefix-affine routing passes over a replica with more open requests than this many times the mean, and a few more.
const MAX_IMBALANCE: f64 = 1.25;
const IMBALANCE_SLACK: f64 = 4.0;

/// With less of a prompt cached, a replica is no better than another. All of them soon hold a common system prompt.
const MIN_AFFINITY: f64 = 0.1;

/// Requests that arrive within this time are a burst. A server reads all of them before its scheduler gets the first.
pub const BURST: Nanos = Nanos::millis(5);

/// Gives each step its length, and is told what happened in it.
pub trait Observer {
    /// A replica's scheduler has taken the request in, between two steps.
    fn took(&mut self, _replica: usize, _now: Nanos, _job: u32) {}

    /// Returns when the step ends, which is when its tokens and its ends take effect.
    fn step(&mut self, replica: usize, start: Nanos, step: &Step) -> Nanos;
}

pub fn scheduler(settings: ServerSettings) -> Box<dyn Scheduler> {
    match settings.scheduler {
        SchedulerKind::TokenBudget => Box::new(TokenBudget::new(settings)),
        SchedulerKind::Slots => Box::new(Slots::new(settings)),
    }
}

struct Replica {
    scheduler: Box<dyn Scheduler>,
    /// Routed to it during its present step.
    inbox: Vec<Job>,
    open: usize,
    /// How many of those end with its present step.
    ending: usize,
}

pub struct Fleet {
    routing: Routing,
    replicas: Vec<Replica>,
    /// By time, and then in order of submission.
    arrivals: BTreeMap<(Nanos, u64), Job>,
    /// Those whose burst is still to be read, by when the server has them, each with when it would reach the router
    /// alone.
    unread: BTreeMap<(Nanos, u64), (Nanos, Job)>,
    burst: BurstCost,
    /// The earliest of both.
    next_arrival: Nanos,
    submitted: u64,
    routed: usize,
    /// When each replica with open requests begins its next step.
    steps: BinaryHeap<Reverse<(Nanos, usize)>>,
    step: Step,
}

impl Fleet {
    pub fn new(settings: ServerSettings) -> Fleet {
        let replica = |_| Replica { scheduler: scheduler(settings), inbox: Vec::new(), open: 0, ending: 0 };
        Fleet {
            routing: settings.routing,
            replicas: (0..settings.replicas).map(replica).collect(),
            arrivals: BTreeMap::new(),
            unread: BTreeMap::new(),
            burst: BurstCost::default(),
            next_arrival: Nanos::NEVER,
            submitted: 0,
            routed: 0,
            steps: BinaryHeap::new(),
            step: Step::default(),
        }
    }

    /// Every replica has them.
    pub fn start_with(&mut self, leftovers: &Leftovers) {
        self.replicas.iter_mut().for_each(|replica| replica.scheduler.start_with(leftovers));
    }

    /// Those of the first replica.
    pub fn leftovers(&self) -> Leftovers {
        self.replicas.first().map(|replica| replica.scheduler.leftovers()).unwrap_or_default()
    }

    /// The request reaches the router at `time`.
    pub fn submit(&mut self, time: Nanos, job: Job) {
        self.submitted += 1;
        self.arrivals.insert((time, self.submitted), job);
        self.next_arrival = self.next_arrival.min(time);
    }

    /// A client sends the request at `time`. Returns when it would reach the router alone.
    pub fn send(&mut self, time: Nanos, job: Job, costs: &Costs) -> Nanos {
        let arrival = time + costs.request_overhead(job.input);
        if let Some(burst) = costs.burst {
            self.burst = burst;
            self.submitted += 1;
            let received = time + costs.request_overhead(0);
            self.unread.insert((received, self.submitted), (arrival, job));
            self.next_arrival = self.next_arrival.min(received);
        } else {
            self.submit(arrival, job);
        }
        arrival
    }

    /// The replicas share the work. They get the requests one by one, so an idle one begins with the first alone.
    fn read_burst(&mut self) {
        let end = self.next_arrival + BURST;
        let burst: Vec<_> = self.unread.extract_if(..(end, 0), |_, _| true).collect();
        let delay = self.burst.delay(burst.len().div_ceil(self.replicas.len()));
        for (position, ((_, order), (arrival, job))) in (0..).zip(burst) {
            self.arrivals.insert((arrival + delay + Nanos(10 * position), order), job);
        }
        self.find_next_arrival();
    }

    fn find_next_arrival(&mut self) {
        let firsts = [self.arrivals.keys().next(), self.unread.keys().next()];
        self.next_arrival = firsts.into_iter().flatten().min().map_or(Nanos::NEVER, |(time, _)| *time);
    }

    /// When [`Fleet::advance`] has something to do.
    pub fn next_time(&self) -> Nanos {
        self.next_arrival.min(self.next_step())
    }

    fn next_step(&self) -> Nanos {
        self.steps.peek().map_or(Nanos::NEVER, |Reverse((time, _))| *time)
    }

    /// Routes the next arrival or runs the next step, whichever is earlier.
    pub fn advance(&mut self, observer: &mut impl Observer) {
        if self.next_arrival <= self.next_step() {
            if self.unread.keys().next().is_some_and(|(time, _)| *time == self.next_arrival) {
                return self.read_burst();
            }
            let Some(((time, _), job)) = self.arrivals.pop_first() else { return };
            self.find_next_arrival();
            let number = self.route(&job);
            let replica = &mut self.replicas[number];
            if replica.open == 0 {
                self.steps.push(Reverse((time, number)));
            }
            replica.open += 1;
            replica.inbox.push(job);
            return;
        }
        let Some(Reverse((now, number))) = self.steps.pop() else { return };
        let replica = &mut self.replicas[number];
        replica.open -= std::mem::take(&mut replica.ending);
        if replica.open == 0 {
            return;
        }
        self.step.clear();
        for job in replica.inbox.drain(..) {
            observer.took(number, now, job.id);
            self.step.work.add_reading(&job);
            replica.scheduler.add(job);
        }
        replica.scheduler.step(&mut self.step);
        replica.ending = self.step.events.iter().filter(|(_, event)| matches!(event, Event::Ended(_))).count();
        self.steps.push(Reverse((observer.step(number, now, &self.step), number)));
    }

    fn route(&mut self, job: &Job) -> usize {
        let count = self.replicas.len();
        self.routed += 1;
        // Ties go to the replicas in turn.
        let in_turn = || (0..count).map(|offset| (self.routed + offset) % count);
        let least_loaded = || in_turn().min_by_key(|number| self.replicas[*number].open).unwrap_or(0);
        match self.routing {
            _ if count == 1 => 0,
            Routing::RoundRobin => self.routed % count,
            Routing::LeastLoaded => least_loaded(),
            Routing::PrefixAffine => {
                let mean = self.replicas.iter().map(|replica| replica.open).sum::<usize>() as f64 / count as f64;
                let has_room =
                    |number: &usize| self.replicas[*number].open as f64 <= MAX_IMBALANCE * mean + IMBALANCE_SLACK;
                let merit = |number: &usize| {
                    let replica = &self.replicas[*number];
                    let cached = f64::from(replica.scheduler.cached_tokens(job)) / f64::from(job.input);
                    (Reverse((cached / MIN_AFFINITY) as u32), replica.open)
                };
                in_turn().filter(has_room).min_by_key(merit).unwrap_or(0)
            }
        }
    }

    /// Over all replicas.
    pub fn occupancy(&self) -> Occupancy {
        let mut total = Occupancy::default();
        for replica in &self.replicas {
            let own = replica.scheduler.occupancy();
            total.running += own.running;
            total.waiting += own.waiting + replica.inbox.len();
            total.kv_tokens += own.kv_tokens;
        }
        total
    }
}
