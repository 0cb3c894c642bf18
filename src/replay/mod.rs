//! The hot path: sends each request on time, and stamps each token with the kernel's receive time.
//!
//! Every engine has its own threads, so that a slow one cannot delay another. Nothing here touches the disk.

mod connection;
mod dispatch;
mod events;
mod exchange;
mod nap;
mod outbox;
pub mod sampler;
mod socket;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
mod system;
mod transfer;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, OnceLock};

pub use connection::Destination;
pub use events::{Ended, Health, JournalEvent, PassRecord, Released, Scrape, Series};
pub use exchange::MAX_SPARES;
pub use outbox::{EventReceiver, EventSender, channel};
pub use system::{CLOCK_NAME, Timer};

use crate::error::{Error, Result};
use crate::plan::{Load, Pass};
use crate::time::{Epoch, Nanos};

/// One engine's part in a pass.
pub struct Target {
    pub destination: Arc<Destination>,
    /// Filled in as far as is known before the start.
    pub record: PassRecord,
}

/// What all passes of a run have in common.
pub struct LoadGenerator {
    pub epoch: Epoch,
    pub event_sender: EventSender,
    /// Raised when the journal can take no more.
    pub halt: Arc<AtomicBool>,
    _stamping: Option<std::net::UdpSocket>,
}

/// What the tasks of one thread share.
struct Worker {
    destination: Arc<Destination>,
    pass: Pass,
    engine: u32,
    clock: Rc<socket::Clock>,
    timer: Timer,
    outbox: RefCell<outbox::Outbox>,
    spares: RefCell<Vec<connection::Connection>>,
    turnstile: tokio::sync::Mutex<()>,
    /// Every stream is read into it and parsed at once, so it stays in the CPU's cache.
    buffer: RefCell<Vec<u8>>,
}

impl Worker {
    /// Lets all that is ready to be read or sent go first, one caller at a time. Opening a connection takes as long
    /// as reading five tokens, so a thousand at once would leave streams unread for several of their gaps.
    async fn give_way(&self) {
        let _turn = self.turnstile.lock().await;
        tokio::task::yield_now().await;
    }
}

impl LoadGenerator {
    pub fn new(epoch: Epoch, event_sender: EventSender, halt: Arc<AtomicBool>) -> LoadGenerator {
        LoadGenerator { epoch, event_sender, halt, _stamping: system::keep_stamping_on() }
    }

    pub fn is_stopped(&self) -> bool {
        crate::interrupt::requested() || self.halt.load(Ordering::Relaxed)
    }

    /// Plays one pass on all `targets` at once, each with `threads` threads, from `agreed_start` or else at once.
    pub fn play(&self, pass: &Pass, targets: &[Target], threads: u32, agreed_start: Option<Nanos>) -> Result<()> {
        let (barrier, start) = (Barrier::new(targets.len() * threads as usize), OnceLock::new());
        let early_requests = match pass.level.load {
            Load::Users(users) => users as usize,
            Load::Rate(rate) => (rate / 10.0) as usize,
            Load::Stages | Load::Recorded => 0,
        };
        let preparation =
            targets.iter().map(|target| target.destination.connect_time).max().unwrap_or_default().times(3.0)
                + Nanos::millis(5)
                + Nanos(150_000).times(early_requests.saturating_mul(targets.len()).min(5000) as f64);
        let meet = || {
            barrier.wait();
            *start.get_or_init(|| {
                let start = agreed_start.unwrap_or(self.epoch.elapsed() + preparation);
                self.event_sender.send(
                    targets
                        .iter()
                        .map(|target| JournalEvent::Pass(Box::new(target.record.started(pass, start))))
                        .collect(),
                );
                start
            })
        };
        let results: Vec<Vec<Result<dispatch::Played>>> = std::thread::scope(|scope| {
            let spawn = |target, part| {
                let (pass, meet) = (Pass { shard: pass.shard.split(part, threads), ..pass.clone() }, &meet);
                scope.spawn(move || self.work(pass, target, meet))
            };
            let handles: Vec<Vec<_>> =
                targets.iter().map(|target| (0..threads).map(|part| spawn(target, part)).collect()).collect();
            let join = |handle: std::thread::ScopedJoinHandle<_>| {
                handle.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            handles.into_iter().map(|parts| parts.into_iter().map(join).collect()).collect()
        });
        for (target, parts) in targets.iter().zip(results) {
            let parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
            let record = target.record.started(pass, start.get().copied().unwrap_or_default()).ended(pass, &parts);
            self.event_sender.send(vec![JournalEvent::Pass(Box::new(record))]);
        }
        Ok(())
    }

    fn work(&self, pass: Pass, target: &Target, meet: &dyn Fn() -> Nanos) -> Result<dispatch::Played> {
        let _span = tracing::info_span!("replay", engine = target.record.engine, level = pass.ordinal).entered();
        crate::machine::prefer_prompt_wakeups();
        let ready =
            tokio::runtime::Builder::new_current_thread().enable_all().on_thread_park(nap::take).build().and_then(
                |runtime| {
                    let tasks = tokio::task::LocalSet::new();
                    let timer = tasks.block_on(&runtime, async { Timer::new() })?;
                    Ok((runtime, tasks, timer))
                },
            );
        let (runtime, tasks, timer) = ready.map_err(|cause| {
            meet();
            Error::input(format!("cannot start a replay thread: {cause}"))
                .help("raise the limit on open files with ulimit -n")
        })?;
        let worker = Rc::new(Worker {
            destination: target.destination.clone(),
            pass,
            engine: target.record.engine,
            clock: Rc::new(socket::Clock::new(self.epoch)),
            timer,
            outbox: RefCell::new(outbox::Outbox::new(self.event_sender.clone())),
            spares: RefCell::default(),
            turnstile: Default::default(),
            buffer: RefCell::new(vec![0; 1 << 16]),
        });
        let mut played = tasks.block_on(&runtime, dispatch::run(&worker, self, meet));
        // Whatever is still open records its cancellation as it is dropped.
        let _inside = runtime.enter();
        drop(tasks);
        worker.spares.take();
        played.end = worker.clock.now();
        played.health = worker.outbox.borrow_mut().close().join(worker.clock.health());
        Ok(played)
    }
}
