//! A TCP socket that remembers when its request was written, and when the bytes of its latest read arrived.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::events::Health;
use super::{read_batching, system};
use crate::time::{Epoch, Nanos};

/// NTP slews the wall clock and the monotonic clock alike, so a larger change in their difference is a clock step.
const CLOCK_STEP: Nanos = Nanos(100_000);

/// Gives the time since the run's epoch, and converts the kernel's wall-clock timestamps to it.
pub struct Clock {
    epoch: Epoch,
    wall_at_epoch: Cell<Nanos>,
    health: Cell<Health>,
}

impl Clock {
    pub fn new(epoch: Epoch) -> Clock {
        Clock { epoch, wall_at_epoch: Cell::new(wall_at(epoch)), health: Cell::default() }
    }

    pub fn now(&self) -> Nanos {
        self.epoch.elapsed()
    }

    pub fn monotonic(&self, time: Nanos) -> Nanos {
        self.epoch.monotonic_ns + time
    }

    pub fn health(&self) -> Health {
        self.health.get()
    }

    pub fn follow_wall_clock(&self) {
        let wall = wall_at(self.epoch);
        if (wall - self.wall_at_epoch.get()).0.abs() > CLOCK_STEP.0 {
            self.wall_at_epoch.set(wall);
            self.health.update(|health| Health { clock_steps: health.clock_steps + 1, ..health });
        }
    }

    /// When a read's bytes arrived. A clock step can make a timestamp impossible, and then the current time is used.
    fn arrival(&self, timestamp: Option<Nanos>, not_before: Nanos) -> Nanos {
        let now = self.now();
        let mut health = self.health.get();
        let stamped = timestamp
            .map(|timestamp| timestamp - self.wall_at_epoch.get())
            .filter(|time| (not_before - CLOCK_STEP..=now + CLOCK_STEP).contains(time));
        match stamped {
            Some(time) => {
                health.longest_read_delay = health.longest_read_delay.max(now - time);
                read_batching::note_read(time - not_before);
            }
            None => health.unstamped_reads += 1,
        }
        self.health.set(health);
        stamped.unwrap_or(now).max(not_before)
    }
}

fn wall_at(epoch: Epoch) -> Nanos {
    let now = Epoch::now();
    now.unix_ns - (now.monotonic_ns - epoch.monotonic_ns)
}

#[derive(Default)]
pub struct Timestamps {
    /// Just before the first write since this was cleared.
    pub first_write: Cell<Option<Nanos>>,
    pub last_read: Cell<Nanos>,
    pub reads: Cell<u64>,
}

pub struct Socket {
    stream: TcpStream,
    clock: Rc<Clock>,
    timestamps: Rc<Timestamps>,
}

impl Socket {
    pub fn new(stream: TcpStream, clock: Rc<Clock>, timestamps: Rc<Timestamps>) -> io::Result<Socket> {
        stream.set_nodelay(true)?;
        system::enable_timestamps(stream.as_fd());
        Ok(Socket { stream, clock, timestamps })
    }

    /// Whether the server has closed it while it waited for its request.
    pub fn is_stale(&self) -> bool {
        use rustix::net::{RecvFlags, recv};
        !matches!(
            recv(&self.stream, &mut [0_u8; 1], RecvFlags::PEEK),
            Ok((1.., _)) | Err(rustix::io::Errno::WOULDBLOCK)
        )
    }

    fn note_write(&self) {
        self.timestamps.first_write.update(|first| first.or_else(|| Some(self.clock.now())));
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let (count, timestamp) = loop {
            ready!(self.stream.poll_read_ready(context))?;
            // SAFETY: `receive` only writes bytes, and never makes one uninitialized.
            let space = unsafe { buffer.unfilled_mut() };
            let mut received = None;
            let outcome = self.stream.try_io(Interest::READABLE, || {
                let (count, _) = *received.insert(system::receive(self.stream.as_fd(), space)?);
                // A short read has emptied the socket. Reporting WouldBlock saves a system call that would find it empty.
                if (1..space.len()).contains(&count) { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
            });
            match (received, outcome) {
                (Some(received), _) => break received,
                (None, Err(error))
                    if !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
                {
                    return Poll::Ready(Err(error));
                }
                _ => {}
            }
        };
        // SAFETY: the kernel has written `count` bytes there.
        unsafe { buffer.assume_init(count) };
        buffer.advance(count);
        if count > 0 {
            let not_before = self.timestamps.last_read.get().max(self.timestamps.first_write.get().unwrap_or_default());
            self.timestamps.last_read.set(self.clock.arrival(timestamp, not_before));
            self.timestamps.reads.update(|reads| reads + 1);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        ready!(self.stream.poll_write_ready(context))?;
        self.note_write();
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
