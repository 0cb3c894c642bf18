//! Linux's two precise clocks: the kernel's receive time of each read, and a timer without rounding or slack.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::net::UdpSocket;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create, timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;

use crate::replay::read_batching;
use crate::time::{Nanos, monotonic};

pub const CLOCK_NAME: &str = "kernel";

pub fn enable_timestamps(socket: BorrowedFd) {
    let on: libc::c_int = 1;
    // SAFETY: the option's value is a live int of the stated size. A refusal shows as reads without timestamps.
    unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_TIMESTAMPNS,
            (&raw const on).cast(),
            size_of_val(&on) as _,
        )
    };
}

/// The kernel enables timestamps shortly after the first socket asks for them, and disables them when the last such
/// socket closes. The returned socket keeps them enabled between passes.
pub fn keep_timestamps_enabled() -> Option<UdpSocket> {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok()?;
    enable_timestamps(socket.as_fd());
    Some(socket.into())
}

/// Gives the count of bytes written to `buffer`, and the wall-clock time at which the last of them arrived.
pub fn receive(socket: BorrowedFd, buffer: &mut [MaybeUninit<u8>]) -> io::Result<(usize, Option<Nanos>)> {
    let mut part = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let mut control = [0_u64; 8];
    // SAFETY: an all-zero msghdr is valid, and its pointers are to live buffers of the stated sizes. The control
    // message is read only if the kernel wrote one of the type that holds a timespec.
    unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        message.msg_iov = &raw mut part;
        message.msg_iovlen = 1;
        message.msg_control = control.as_mut_ptr().cast();
        message.msg_controllen = size_of_val(&control) as _;
        let count = usize::try_from(libc::recvmsg(socket.as_raw_fd(), &raw mut message, 0))
            .map_err(|_| io::Error::last_os_error())?;
        let header = libc::CMSG_FIRSTHDR(&raw const message);
        let stamped = !header.is_null()
            && ((*header).cmsg_level, (*header).cmsg_type) == (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS);
        let time = stamped.then(|| libc::CMSG_DATA(header).cast::<libc::timespec>().read_unaligned());
        Ok((count, time.map(|time| Nanos::secs(time.tv_sec as _) + Nanos(time.tv_nsec as _))))
    }
}

/// Wakes the tasks of one thread at absolute times of CLOCK_MONOTONIC. tokio's own timer rounds up to a millisecond.
#[derive(Clone)]
pub struct Timer(Rc<TimerState>);

struct TimerState {
    file: AsyncFd<OwnedFd>,
    /// By deadline, rank and serial number.
    waiting: RefCell<BTreeMap<(Nanos, i64, u64), oneshot::Sender<()>>>,
    serial: Cell<u64>,
}

impl Timer {
    /// To be called inside a `LocalSet`.
    pub fn new() -> io::Result<Timer> {
        let file = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        let file = unsafe { AsyncFd::register_with_interest(file, Interest::READABLE) }?;
        let state = Rc::new(TimerState { file, waiting: RefCell::default(), serial: Cell::new(0) });
        tokio::task::spawn_local(state.clone().wake_due_tasks());
        Ok(Timer(state))
    }

    /// Tasks with the same deadline wake in the order of their `rank`.
    pub async fn until(&self, deadline: Nanos, rank: i64) {
        if monotonic() >= deadline {
            return;
        }
        let (waker, woken) = oneshot::channel();
        self.0.serial.update(|serial| serial + 1);
        let key = (deadline, rank, self.0.serial.get());
        self.0.waiting.borrow_mut().insert(key, waker);
        if self.0.waiting.borrow().keys().next() == Some(&key) {
            self.0.arm(deadline);
        }
        let _ = woken.await;
    }
}

impl TimerState {
    fn arm(&self, deadline: Nanos) {
        read_batching::set_next_deadline(deadline);
        let it_value = Timespec { tv_sec: deadline.0 / 1_000_000_000, tv_nsec: deadline.0 % 1_000_000_000 };
        let _ = timerfd_settime(
            &self.file,
            TimerfdTimerFlags::ABSTIME,
            &Itimerspec { it_value, it_interval: Timespec::default() },
        );
    }

    /// Arming the timer again resets it, so it need not be read.
    async fn wake_due_tasks(self: Rc<Self>) {
        while let Ok(mut ready) = self.file.readable().await {
            ready.clear_ready();
            let mut waiting = self.waiting.borrow_mut();
            let now = monotonic();
            while let Some(due) = waiting.first_entry().filter(|first| first.key().0 <= now) {
                let _ = due.remove().send(());
            }
            read_batching::set_next_deadline(Nanos::NEVER);
            if let Some((next, ..)) = waiting.keys().next() {
                self.arm(*next);
            }
        }
    }
}
