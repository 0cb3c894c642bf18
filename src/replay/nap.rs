//! Under heavy load, a replay thread sleeps a little before it looks at its sockets again.
//!
//! Being woken costs more than reading a token, so one wake-up for many reads saves most of the CPU. It costs no
//! accuracy, because the kernel has stamped each read, as long as the nap is far shorter than a stream's gaps.

use std::cell::Cell;

use crate::time::{Nanos, monotonic};

/// Below this, a wake-up for each read costs little.
const MIN_READS_PER_S: f64 = 4000.0;

/// A nap lasts a twentieth of the mean gap, and a gap counts as at most 20 ms: 1 ms at most.
const SHARE_OF_A_GAP: f64 = 0.05;
const MAX_GAP: Nanos = Nanos::millis(20);

/// An ordinary sleep may end this late, so it stops that far short of a send.
const SLACK: Nanos = Nanos(150_000);

#[derive(Clone, Copy, Default)]
struct Pace {
    since: Nanos,
    reads: u32,
    gaps: Nanos,
    nap: Nanos,
}

thread_local! {
    static PACE: Cell<Pace> = Cell::default();
    static NEXT_ALARM: Cell<Nanos> = const { Cell::new(Nanos::NEVER) };
}

/// For each read that the kernel stamped, with the time since its socket's read before.
pub fn note_read(gap: Nanos) {
    let pace = PACE.get();
    PACE.set(Pace { reads: pace.reads.saturating_add(1), gaps: pace.gaps + gap.min(MAX_GAP), ..pace });
}

#[cfg(target_os = "linux")]
pub fn note_alarm(deadline: Nanos) {
    NEXT_ALARM.set(deadline);
}

/// Sets the nap's length by the reads since the last call.
pub fn adjust() {
    let (pace, now) = (PACE.get(), monotonic());
    PACE.set(Pace { since: now, nap: length(pace.reads, pace.gaps, now - pace.since), ..Pace::default() });
}

fn length(reads: u32, gaps: Nanos, within: Nanos) -> Nanos {
    let is_heavy = reads > 0 && f64::from(reads) >= MIN_READS_PER_S * within.as_secs();
    if is_heavy { gaps.times(SHARE_OF_A_GAP / f64::from(reads)) } else { Nanos::ZERO }
}

pub fn take() {
    let nap = PACE.get().nap;
    if nap > SLACK {
        let nap = nap.min(NEXT_ALARM.get() - monotonic()) - SLACK;
        std::thread::sleep(nap.to_duration());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_many_reads_earn_a_nap_and_fast_streams_a_short_one() {
        let nap = |reads: u32, gap_ms: i64| length(reads, Nanos::millis(gap_ms * i64::from(reads)), Nanos::millis(20));
        assert_eq!([nap(0, 20), nap(79, 20), nap(1000, 20), nap(1000, 2)], [0, 0, 1_000_000, 100_000].map(Nanos));
    }
}
