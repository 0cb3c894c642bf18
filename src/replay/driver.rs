//! Runs the dispatcher on the real clock, with a task for each request that it releases.

use std::rc::Rc;

use tokio::sync::mpsc::unbounded_channel;
use tokio::time::MissedTickBehavior;

use super::dispatch::{Dispatcher, Lookahead, Next, PassSessions, Release};
use super::exchange::{self, SharedAnswers};
use super::read_batching;
use super::worker::Worker;
use crate::model::Phase;
use crate::time::Nanos;

/// How often events go to the journal and a stop is checked for. The dispatcher's wake-ups are rounded up to the next
/// tick, which delays no request because the lookahead includes one tick.
const TICK: Nanos = Nanos::millis(20);

pub struct DriverEnd {
    pub last_measured_end: Nanos,
    pub was_stopped: bool,
}

/// `wait_for_start` blocks until the threads of all engines are ready, and returns their common start time.
pub async fn run(worker: &Rc<Worker>, should_stop: &dyn Fn() -> bool, wait_for_start: &dyn Fn() -> Nanos) -> DriverEnd {
    tokio::select! {
        () = send_primers(worker) => {}
        () = wait_for_stop(should_stop) => {}
    }
    let sessions = PassSessions::of(&worker.pass);
    let lookahead = Lookahead { horizon: worker.destination.lead_time() + TICK, urgent: TICK };
    let mut dispatcher = Dispatcher::<SharedAnswers>::new(&worker.pass, sessions, wait_for_start(), lookahead);
    // The channel holds at most one message for each open request.
    let (end_sender, mut ends) = unbounded_channel();
    let mut ticks = tokio::time::interval(TICK.to_duration());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let now = worker.clock.now();
        let Next::WakeAt(wake_at) = dispatcher.advance(now) else { break };
        for release in dispatcher.take_releases() {
            let worker = worker.clone();
            let end_sender = end_sender.clone();
            tokio::task::spawn_local(async move {
                let finished = exchange::run(&worker, &release).await;
                let _ = end_sender.send((release, finished));
            });
        }
        tokio::select! {
            Some((release, finished)) = ends.recv() => dispatcher.on_ended(&release, finished.end, finished.outcome),
            () = tokio::task::yield_now(), if wake_at <= now => {}
            _ = ticks.tick() => {
                if should_stop() {
                    dispatcher.stop();
                }
                read_batching::adjust();
                worker.clock.follow_wall_clock();
                worker.events.borrow_mut().flush();
            }
        }
    }
    DriverEnd { last_measured_end: dispatcher.last_measured_end(), was_stopped: dispatcher.was_stopped() }
}

/// Puts the shared prefixes in the engine's cache, one request at a time, before the pass starts.
async fn send_primers(worker: &Rc<Worker>) {
    for request in worker.pass.primers() {
        let primer = Release {
            request,
            phase: Phase::Warmup,
            user: None,
            due: worker.clock.now(),
            pause_after: None,
            conversation: SharedAnswers::default(),
        };
        exchange::run(worker, &primer).await;
    }
}

async fn wait_for_stop(should_stop: &dyn Fn() -> bool) {
    while !should_stop() {
        tokio::time::sleep(TICK.to_duration()).await;
    }
}
