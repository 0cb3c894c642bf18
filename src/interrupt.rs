//! Ctrl-C. The first asks everything to wind down and keep what was measured; the third ends the process.

use std::sync::atomic::{AtomicU8, Ordering};

use crate::error::{Error, Exit, Result};

static SIGNALS: AtomicU8 = AtomicU8::new(0);

extern "C" fn on_signal(_: libc::c_int) {
    if SIGNALS.fetch_add(1, Ordering::Relaxed) >= 2 {
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { libc::_exit(Exit::Interrupted as i32) }
    }
}

/// A file at its size limit then fails to grow as on a full disk. Ignoring the signal would pass on to engines.
extern "C" fn on_file_too_large(_: libc::c_int) {}

/// From here on SIGINT, SIGTERM and SIGHUP only raise a flag. One that the parent ignores, as nohup does, stays so.
pub fn catch() {
    // SAFETY: the handler does nothing.
    unsafe { libc::signal(libc::SIGXFSZ, on_file_too_large as *const () as libc::sighandler_t) };
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler touches one atomic and calls only `_exit`.
        unsafe {
            if libc::signal(signal, on_signal as *const () as libc::sighandler_t) == libc::SIG_IGN
                && signal == libc::SIGHUP
            {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

/// Winds down as an interrupt does, so that one engine's failure need not wait for another's long start.
pub fn give_up() {
    SIGNALS.fetch_max(1, Ordering::Relaxed);
}

pub fn requested() -> bool {
    SIGNALS.load(Ordering::Relaxed) > 0
}

pub fn check() -> Result<()> {
    if requested() { Err(Error::interrupted()) } else { Ok(()) }
}

/// Runs blocking `work` on a thread of its own, and gives up on it at an interrupt.
pub fn abandonable<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(work()));
    loop {
        match receiver.recv_timeout(std::time::Duration::from_millis(50)) {
            Ok(done) => return Ok(done),
            Err(std::sync::mpsc::RecvTimeoutError::Timeout) => check()?,
            Err(_) => return Err(Error::engine("a worker thread ended without a result")),
        }
    }
}
