//! Ctrl-C. The first asks everything to stop and keep what was measured, and the third ends the process.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use crate::error::{Error, Exit, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

static SIGNALS: AtomicU8 = AtomicU8::new(0);

extern "C" fn on_signal(_: libc::c_int) {
    if SIGNALS.fetch_add(1, Ordering::Relaxed) >= 2 {
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { libc::_exit(Exit::Interrupted as i32) }
    }
}

/// With a handler, a write past the file size limit fails as on a full disk. Launched engines would inherit `SIG_IGN`.
extern "C" fn on_file_too_large(_: libc::c_int) {}

/// Says whether the user has asked to stop. A command gets it from [`Interrupt::install`] and passes it on.
#[derive(Clone, Copy)]
pub struct Interrupt {
    signals: &'static AtomicU8,
    deadline: Option<Instant>,
}

impl Interrupt {
    /// From here on SIGINT, SIGTERM and SIGHUP only set a flag. SIGHUP stays ignored if it was, as under nohup.
    pub fn install() -> Interrupt {
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGXFSZ, on_file_too_large as *const () as libc::sighandler_t) };
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            // SAFETY: the handler touches one atomic and calls only `_exit`.
            let previous = unsafe { libc::signal(signal, on_signal as *const () as libc::sighandler_t) };
            if signal == libc::SIGHUP && previous == libc::SIG_IGN {
                // SAFETY: `SIG_IGN` runs no code.
                unsafe { libc::signal(signal, libc::SIG_IGN) };
            }
        }
        Interrupt { signals: &SIGNALS, deadline: None }
    }

    /// The same, which also counts as requested once this much time has passed.
    pub fn or_after(self, time: Duration) -> Interrupt {
        Interrupt { deadline: Instant::now().checked_add(time), ..self }
    }

    /// Has the effect of a first Ctrl-C.
    pub fn request(self) {
        self.signals.fetch_max(1, Ordering::Relaxed);
    }

    pub fn is_requested(self) -> bool {
        self.signals.load(Ordering::Relaxed) > 0 || self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    pub fn check(self) -> Result<()> {
        if self.is_requested() { Err(Error::interrupted()) } else { Ok(()) }
    }

    /// Runs blocking `work` on a thread of its own, and stops waiting for it at an interrupt.
    pub fn run_blocking<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let (sender, receiver) = channel();
        std::thread::spawn(move || sender.send(work()));
        loop {
            match receiver.recv_timeout(POLL_INTERVAL) {
                Ok(result) => return Ok(result),
                Err(RecvTimeoutError::Timeout) => self.check()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::engine("a worker thread ended without a result"));
                }
            }
        }
    }
}
