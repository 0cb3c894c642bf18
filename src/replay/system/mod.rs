//! Receive timestamps and timers, which differ between operating systems.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(not(target_os = "linux"))]
mod portable;

#[cfg(target_os = "linux")]
pub use linux::{CLOCK_NAME, Timer, enable_timestamps, keep_timestamps_enabled, receive};
#[cfg(not(target_os = "linux"))]
pub use portable::{CLOCK_NAME, Timer, enable_timestamps, keep_timestamps_enabled, receive};
