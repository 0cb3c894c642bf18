//! Plays one pass on several engines at once: starts the replay threads together, and records the pass's start and end.

use std::io;
use std::rc::Rc;
use std::sync::{Arc, Barrier, OnceLock};

use tokio::runtime::Runtime;
use tokio::task::LocalSet;

use super::connection::Destination;
use super::event_queue::EventSender;
use super::events::{Health, JournalEvent, PassRecord};
use super::system::{self, Timer};
use super::worker::Worker;
use super::{driver, read_batching};
use crate::error::{Error, Result};
use crate::plan::{Load, Pass};
use crate::time::{Epoch, Nanos};

/// The time allowed for preparing each request that is due at the start of a pass, and how many are allowed for.
const PREPARATION_PER_REQUEST: Nanos = Nanos(150_000);
const MAX_PREPARED_REQUESTS: usize = 5000;

/// One engine in a pass.
pub struct Target {
    pub destination: Arc<Destination>,
    /// With the fields that are known before the pass starts.
    pub record: PassRecord,
}

/// What all passes of a run have in common.
pub struct LoadGenerator {
    epoch: Epoch,
    event_sender: EventSender,
    _timestamp_socket: Option<std::net::UdpSocket>,
}

/// How one thread's part of a pass ended.
struct ThreadEnd {
    end: Nanos,
    last_measured_end: Nanos,
    was_stopped: bool,
    health: Health,
}

impl LoadGenerator {
    pub fn new(epoch: Epoch, event_sender: EventSender) -> LoadGenerator {
        LoadGenerator { epoch, event_sender, _timestamp_socket: system::keep_timestamps_enabled() }
    }

    /// Plays one pass on all `targets`, with `threads` threads for each. It starts at `agreed_start`, or else as soon
    /// as all are ready, and ends early once `should_stop` returns true.
    pub fn play(
        &self,
        pass: &Pass,
        targets: &[Target],
        threads: u32,
        agreed_start: Option<Nanos>,
        should_stop: &(dyn Fn() -> bool + Sync),
    ) -> Result<()> {
        let barrier = Barrier::new(targets.len() * threads as usize);
        let start = OnceLock::new();
        let wait_for_start = || {
            barrier.wait();
            *start.get_or_init(|| {
                let start = agreed_start.unwrap_or(self.epoch.elapsed() + preparation_time(pass, targets));
                let records = targets.iter().map(|target| start_record(target, pass, start));
                self.event_sender.send(records.map(|record| JournalEvent::Pass(Box::new(record))).collect());
                start
            })
        };
        let results = std::thread::scope(|scope| {
            let mut handles = Vec::new();
            for target in targets {
                for thread in 0..threads {
                    let part = Pass { shard: pass.shard.split(thread, threads), ..pass.clone() };
                    handles.push(scope.spawn(|| self.run_thread(part, target, should_stop, &wait_for_start)));
                }
            }
            let joined = handles.into_iter().map(|handle| handle.join());
            joined.map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect::<Vec<_>>()
        });
        let start = start.get().copied().unwrap_or_default();
        let mut results = results.into_iter();
        for target in targets {
            let ends = results.by_ref().take(threads as usize).collect::<Result<Vec<_>>>()?;
            let record = end_record(start_record(target, pass, start), pass, &ends);
            self.event_sender.send(vec![JournalEvent::Pass(Box::new(record))]);
        }
        Ok(())
    }

    fn run_thread(
        &self,
        pass: Pass,
        target: &Target,
        should_stop: &dyn Fn() -> bool,
        wait_for_start: &dyn Fn() -> Nanos,
    ) -> Result<ThreadEnd> {
        let engine = target.record.engine;
        let _span = tracing::info_span!("replay", engine, level = pass.ordinal).entered();
        crate::machine::prefer_prompt_wakeups();
        let (runtime, tasks, timer) = start_runtime().map_err(|cause| {
            // The other threads would otherwise wait for this one for ever.
            wait_for_start();
            Error::input(format!("cannot start a replay thread: {cause}"))
                .help("raise the limit on open files with ulimit -n")
        })?;
        let destination = target.destination.clone();
        let worker = Rc::new(Worker::new(destination, pass, engine, self.epoch, timer, self.event_sender.clone()));
        let driven = tasks.block_on(&runtime, driver::run(&worker, should_stop, wait_for_start));
        // Each request that is still open records its cancellation as its task is dropped.
        let _runtime_context = runtime.enter();
        drop(tasks);
        worker.spare_connections.take();
        let end = worker.clock.now();
        let health = worker.events.borrow_mut().close().combined_with(worker.clock.health());
        Ok(ThreadEnd { end, last_measured_end: driven.last_measured_end, was_stopped: driven.was_stopped, health })
    }
}

fn start_runtime() -> io::Result<(Runtime, LocalSet, Timer)> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().on_thread_park(read_batching::sleep_before_polling).build()?;
    let tasks = LocalSet::new();
    let timer = tasks.block_on(&runtime, async { Timer::new() })?;
    Ok((runtime, tasks, timer))
}

/// How long it takes to encode the first requests of a pass and open their connections.
fn preparation_time(pass: &Pass, targets: &[Target]) -> Nanos {
    let first_requests = match pass.level.load {
        Load::Users(users) => users as usize,
        Load::Rate(rate) => (rate / 10.0) as usize,
        Load::Stages | Load::Recorded { .. } => 0,
    };
    let prepared = first_requests.saturating_mul(targets.len()).min(MAX_PREPARED_REQUESTS);
    let connect_time = targets.iter().map(|target| target.destination.connect_time).max().unwrap_or_default();
    connect_time.times(3.0) + Nanos::millis(5) + PREPARATION_PER_REQUEST.times(prepared as f64)
}

fn start_record(target: &Target, pass: &Pass, start: Nanos) -> PassRecord {
    let window_start = start + pass.level.workload.window.warmup.0;
    let window_end = pass.level.duration().map(|duration| window_start + duration);
    PassRecord { level: pass.ordinal, repeat: pass.repeat, start, window_start, window_end, ..target.record.clone() }
}

fn end_record(started: PassRecord, pass: &Pass, threads: &[ThreadEnd]) -> PassRecord {
    let end = threads.iter().map(|thread| thread.end).max().unwrap_or(started.start);
    let is_whole = threads.iter().all(|thread| !thread.was_stopped);
    let mut window_end = started.window_end.unwrap_or(end).min(end);
    if is_whole && pass.level.can_run_out() {
        let last_measured_end = threads.iter().map(|thread| thread.last_measured_end).max();
        window_end = window_end.min(last_measured_end.unwrap_or(end));
    }
    let window_end = window_end.max(started.window_start);
    let health = threads.iter().fold(Health::default(), |health, thread| health.combined_with(thread.health));
    PassRecord { window_end: Some(window_end), end: Some(end), is_whole, health, ..started }
}
