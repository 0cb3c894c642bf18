//! How a budget is divided: the window of a trial, and the size of the final round.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::findings::tuning::MIN_REPEATS;
use crate::time::Nanos;

const MIN_DURATION: Nanos = Nanos::secs(1);
const MAX_OPENING_DURATION: Nanos = Nanos::secs(15);

/// The final round gets this share of the budget, unless it needs more to prove anything, or cannot use it.
const FINAL_SHARE: f64 = 0.4;

/// A gain of such a logarithm is worth claiming and hard to prove, so its round gets a larger share.
const SMALL_GAINS: Range<f64> = 0.04..0.2;
const FINAL_SHARE_OF_A_SMALL_GAIN: f64 = 0.55;

/// Launches and last answers take longer on some days.
const SAFETY_FACTOR: f64 = 1.1;

pub const USUAL_REPEATS: u32 = 6;

/// Entrants and repeats, in order of preference. With three repeats an interval is twice as wide as with five, so a
/// second finalist is given up before the fourth repeat is.
const ROUND_SIZES: [(u32, u32); 7] = [(3, 6), (3, 5), (2, 6), (2, 5), (3, 4), (2, 4), (2, MIN_REPEATS)];

/// Of one pass of a trial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TrialWindow {
    pub warmup: Nanos,
    pub duration: Nanos,
    pub drain: Nanos,
    /// In a trial that is not dropped after its first.
    pub passes: u32,
}

/// What the workload asks of a trial's window.
#[derive(Clone, Copy, Debug)]
pub struct WindowNeeds {
    /// The time in which an open loop sends enough requests.
    pub enough_arrivals: Nanos,
    /// The time of a conversation.
    pub session: Nanos,
    /// The workload's own window and warm-up.
    pub own_duration: Option<Nanos>,
    pub own_warmup: Nanos,
    /// Under an SLO a request counts only if it ends.
    pub needs_last_answers: bool,
}

/// What the first trials showed of the times that nobody chooses.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub launch: Nanos,
    /// The mean request.
    pub request: Nanos,
}

/// What one entrant's turn in the final round takes.
#[derive(Clone, Copy, Debug)]
pub struct TurnCost {
    /// The launch, the warm-up and the wait for the last answers.
    pub fixed: Nanos,
    /// Once for each entrant.
    pub greedy_check: Nanos,
    pub least_window: Nanos,
    /// Long enough that its start, with nothing cached, does not decide.
    pub steady_window: Nanos,
    /// The workload's own.
    pub full_window: Nanos,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoundSize {
    pub entrants: u32,
    pub repeats: u32,
    pub window: Nanos,
}

impl TrialWindow {
    /// Before anything is known of the engines' speed.
    pub fn opening(budget: Nanos) -> TrialWindow {
        let duration = in_tenths(budget.times(0.01)).clamp(MIN_DURATION, MAX_OPENING_DURATION);
        TrialWindow { warmup: duration.times(0.5), duration, drain: budget.times(0.05).max(duration), passes: 1 }
    }

    /// But for a conversation, no window is longer.
    pub fn longest(budget: Nanos) -> Nanos {
        budget.times(0.04)
    }

    /// Long enough for two rounds of requests, for what the workload needs, and to be worth a launch. Where a launch
    /// costs less than a pass, a promising setting gets another trial in place of a second pass.
    pub fn of(budget: Nanos, pace: Pace, needs: WindowNeeds) -> TrialWindow {
        let wanted = [pace.request.times(2.0), pace.launch.times(0.125), needs.enough_arrivals, budget.times(0.005)];
        let wanted = wanted.into_iter().max().unwrap_or_default().min(TrialWindow::longest(budget));
        let duration = in_tenths(wanted.max(needs.session.min(budget.times(0.06)))).max(MIN_DURATION);
        let duration = duration.min(needs.own_duration.unwrap_or(duration));
        let most_warmup = needs.own_warmup.clamp(duration.times(0.25), duration.times(0.5));
        let drain = pace.request.times(3.0).min(budget.times(0.05)).max(MIN_DURATION);
        TrialWindow {
            warmup: pace.request.clamp(duration.times(0.1), most_warmup),
            duration,
            drain: if needs.needs_last_answers { drain } else { duration.times(0.05) },
            passes: if pace.launch > duration { 2 } else { 1 },
        }
    }

    pub fn trial_time(self, pace: Pace) -> Nanos {
        pace.launch + (self.warmup + self.duration + pace.request.min(self.drain)).times(self.passes.into())
    }
}

impl TurnCost {
    pub fn time(self, size: RoundSize) -> Nanos {
        let of_entrant = (self.fixed + size.window).times(size.repeats.into()) + self.greedy_check;
        of_entrant.times(f64::from(size.entrants) * SAFETY_FACTOR)
    }

    fn shortest_window(self) -> Nanos {
        self.least_window.min(self.full_window)
    }

    /// Of the smallest round that can prove a gain.
    pub fn least_time(self) -> Nanos {
        self.time(RoundSize { entrants: 2, repeats: MIN_REPEATS, window: self.shortest_window() })
    }

    /// Whether that round is likely to end in time. One that does not loses nothing, since a resume goes on with it.
    pub fn may_fit(self, time: Nanos) -> bool {
        self.least_time().times(SAFETY_FACTOR.powi(-2)) <= time
    }

    /// What the search leaves for the final round, where it expects a gain with this logarithm.
    pub fn reserve(self, budget: Nanos, gain: f64) -> Nanos {
        let share = if SMALL_GAINS.contains(&gain) { FINAL_SHARE_OF_A_SMALL_GAIN } else { FINAL_SHARE };
        let (entrants, repeats) = ROUND_SIZES[0];
        let most = self.time(RoundSize { entrants, repeats, window: self.full_window });
        budget.times(share).min(most).max(self.least_time().times(SAFETY_FACTOR))
    }

    /// The largest round of at most `entrants` that fits into `time`, with a steady window if it can. The workload
    /// may ask for more repeats.
    pub fn round_within(self, time: Nanos, entrants: u32, asked_repeats: u32) -> Option<RoundSize> {
        let asked = (asked_repeats > USUAL_REPEATS).then_some([(3, asked_repeats), (2, asked_repeats)]);
        let least = RoundSize { entrants: entrants.min(2), repeats: MIN_REPEATS, window: self.shortest_window() };
        let sizes = asked.into_iter().flatten().chain(ROUND_SIZES);
        let with_window_of = |least: Nanos, (most, repeats): (u32, u32)| {
            let bare = RoundSize { entrants: most.min(entrants), repeats, window: Nanos::ZERO };
            let passes = f64::from(bare.entrants) * f64::from(repeats) * SAFETY_FACTOR;
            let window = (time - self.time(bare)).times(passes.recip());
            let window = in_tenths(window).min(self.full_window);
            (window >= least.clamp(self.shortest_window(), self.full_window)).then_some(RoundSize { window, ..bare })
        };
        let with_enough_repeats = sizes.clone().filter(|(_, repeats)| *repeats > MIN_REPEATS);
        let steady = with_enough_repeats.map(|size| with_window_of(self.steady_window, size));
        let fitting = steady.chain(sizes.map(|size| with_window_of(Nanos::ZERO, size))).flatten().next();
        fitting.or(self.may_fit(time).then_some(least))
    }
}

/// Rounded down to tenths of a second, since a report shows it.
fn in_tenths(time: Nanos) -> Nanos {
    Nanos::millis(100 * (time.0 / Nanos::millis(100).0))
}
