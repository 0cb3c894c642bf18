//! Under heavy load, a replay thread sleeps briefly before it polls its sockets, so that one wake-up serves many reads.
//!
//! A wake-up costs more CPU than reading a token. The sleep costs no accuracy, because the kernel timestamps each read
//! and the sleep is far shorter than the ITL.

use std::cell::Cell;

use crate::time::{Nanos, monotonic};

/// Below this, a wake-up for each read costs little.
const MIN_READS_PER_S: f64 = 4000.0;

/// The sleep lasts a twentieth of the mean ITL, and an ITL counts as at most 20 ms. So it is at most 1 ms.
const SHARE_OF_ITL: f64 = 0.05;
const MAX_ITL: Nanos = Nanos::millis(20);

/// An ordinary sleep may end this late, so it is set to end this long before the next send.
const SLEEP_SLACK: Nanos = Nanos(150_000);

#[derive(Clone, Copy, Default)]
struct ReadRate {
    since: Nanos,
    reads: u32,
    itl_sum: Nanos,
    /// Computed from the reads before `since`.
    sleep: Nanos,
}

thread_local! {
    static READ_RATE: Cell<ReadRate> = Cell::default();
    static NEXT_DEADLINE: Cell<Nanos> = const { Cell::new(Nanos::NEVER) };
}

/// Called for each read that has a kernel timestamp, with the time since the previous read of its socket.
pub fn note_read(itl: Nanos) {
    let mut rate = READ_RATE.get();
    rate.reads = rate.reads.saturating_add(1);
    rate.itl_sum = rate.itl_sum + itl.min(MAX_ITL);
    READ_RATE.set(rate);
}

/// The sleep never runs past this time of the monotonic clock.
#[cfg(target_os = "linux")]
pub fn set_next_deadline(deadline: Nanos) {
    NEXT_DEADLINE.set(deadline);
}

/// Sets the length of the sleep from the reads since the last call.
pub fn adjust() {
    let rate = READ_RATE.get();
    let now = monotonic();
    let sleep = sleep_length(rate.reads, rate.itl_sum, now - rate.since);
    READ_RATE.set(ReadRate { since: now, sleep, ..ReadRate::default() });
}

fn sleep_length(reads: u32, itl_sum: Nanos, period: Nanos) -> Nanos {
    let is_heavy = reads > 0 && f64::from(reads) >= MIN_READS_PER_S * period.as_secs();
    if is_heavy { itl_sum.times(SHARE_OF_ITL / f64::from(reads)) } else { Nanos::ZERO }
}

pub fn sleep_before_polling() {
    let sleep = READ_RATE.get().sleep;
    if sleep > SLEEP_SLACK {
        let until_deadline = NEXT_DEADLINE.get() - monotonic();
        std::thread::sleep((sleep.min(until_deadline) - SLEEP_SLACK).to_duration());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_sleeps_only_under_many_reads_and_less_for_fast_streams() {
        let sleep =
            |reads: u32, itl_ms: i64| sleep_length(reads, Nanos::millis(itl_ms * i64::from(reads)), Nanos::millis(20));
        let sleeps = [sleep(0, 20), sleep(79, 20), sleep(1000, 20), sleep(1000, 2)];
        assert_eq!(sleeps, [0, 0, 1_000_000, 100_000].map(Nanos));
    }
}
