//! Other systems: a token is timed when it is read, and sends wait on tokio's timer, which may be a millisecond late.

use std::io;
use std::mem::MaybeUninit;
use std::net::UdpSocket;
use std::os::fd::BorrowedFd;

use crate::time::{Nanos, monotonic};

pub const CLOCK_NAME: &str = "read";

pub fn enable_timestamps(_socket: BorrowedFd) {}

pub fn keep_timestamps_enabled() -> Option<UdpSocket> {
    None
}

pub fn receive(socket: BorrowedFd, buffer: &mut [MaybeUninit<u8>]) -> io::Result<(usize, Option<Nanos>)> {
    let (filled, _) = rustix::io::read(socket, buffer)?;
    Ok((filled.len(), None))
}

#[derive(Clone)]
pub struct Timer;

impl Timer {
    pub fn new() -> io::Result<Timer> {
        Ok(Timer)
    }

    pub async fn until(&self, deadline: Nanos, _rank: i64) {
        if deadline > monotonic() {
            tokio::time::sleep((deadline - monotonic()).to_duration()).await;
        }
    }
}
