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

pub use connection::Target;
pub use events::{Ended, Event, Health, PassRecord, Released, Scrape, Series};
pub use exchange::MOST_SPARES;
pub use outbox::{Inbox, Post, channel};
pub use system::{CLOCK_NAME, Timer};

use crate::error::{Error, Result};
use crate::plan::{Load, Pass};
use crate::time::{Epoch, Nanos};

/// One engine's part in a pass.
pub struct Player {
    pub target: Arc<Target>,
    /// Filled in as far as is known before the start.
    pub record: PassRecord,
}

/// What all passes of a run have in common.
pub struct Stage {
    pub epoch: Epoch,
    pub post: Post,
    /// Raised when the journal can take no more.
    pub halt: Arc<AtomicBool>,
    _stamping: Option<std::net::UdpSocket>,
}

/// What the tasks of one thread share.
struct Worker {
    target: Arc<Target>,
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

impl Stage {
    pub fn new(epoch: Epoch, post: Post, halt: Arc<AtomicBool>) -> Stage {
        Stage { epoch, post, halt, _stamping: system::keep_stamping_on() }
    }

    pub fn is_stopped(&self) -> bool {
        crate::interrupt::requested() || self.halt.load(Ordering::Relaxed)
    }

    /// Plays one pass on all `players` at once, each with `threads` threads, from `agreed_start` or else at once.
    pub fn play(&self, pass: &Pass, players: &[Player], threads: u32, agreed_start: Option<Nanos>) -> Result<()> {
        let (barrier, start) = (Barrier::new(players.len() * threads as usize), OnceLock::new());
        let early_requests = match pass.level.load {
            Load::Users(users) => users as usize,
            Load::Rate(rate) => (rate / 10.0) as usize,
            Load::Stages | Load::Recorded => 0,
        };
        let preparation = players.iter().map(|player| player.target.connect_time).max().unwrap_or_default().times(3.0)
            + Nanos::millis(5)
            + Nanos(150_000).times(early_requests.saturating_mul(players.len()).min(5000) as f64);
        let meet = || {
            barrier.wait();
            *start.get_or_init(|| {
                let start = agreed_start.unwrap_or(self.epoch.elapsed() + preparation);
                self.post.send(
                    players.iter().map(|player| Event::Pass(Box::new(player.record.started(pass, start)))).collect(),
                );
                start
            })
        };
        let results: Vec<Vec<Result<dispatch::Played>>> = std::thread::scope(|scope| {
            let spawn = |player, part| {
                let (pass, meet) = (Pass { shard: pass.shard.split(part, threads), ..pass.clone() }, &meet);
                scope.spawn(move || self.work(pass, player, meet))
            };
            let handles: Vec<Vec<_>> =
                players.iter().map(|player| (0..threads).map(|part| spawn(player, part)).collect()).collect();
            let join = |handle: std::thread::ScopedJoinHandle<_>| {
                handle.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            handles.into_iter().map(|parts| parts.into_iter().map(join).collect()).collect()
        });
        for (player, parts) in players.iter().zip(results) {
            let parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
            let record = player.record.started(pass, start.get().copied().unwrap_or_default()).ended(pass, &parts);
            self.post.send(vec![Event::Pass(Box::new(record))]);
        }
        Ok(())
    }

    fn work(&self, pass: Pass, player: &Player, meet: &dyn Fn() -> Nanos) -> Result<dispatch::Played> {
        let _span = tracing::info_span!("replay", engine = player.record.engine, level = pass.ordinal).entered();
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
            target: player.target.clone(),
            pass,
            engine: player.record.engine,
            clock: Rc::new(socket::Clock::new(self.epoch)),
            timer,
            outbox: RefCell::new(outbox::Outbox::new(self.post.clone())),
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
