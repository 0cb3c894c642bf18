//! Intervals of time, and the division of one interval among labels whose own intervals overlap.

use crate::time::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Interval {
    pub start: Nanos,
    pub end: Nanos,
}

/// What the client saw of a request, on the spans' clock.
#[derive(Clone, Copy, Debug)]
pub struct ClientTimes<'a> {
    pub sent: Nanos,
    /// Each event that carried output.
    pub tokens: &'a [Nanos],
    pub end: Nanos,
}

impl Interval {
    pub fn length(self) -> Nanos {
        (self.end - self.start).max(Nanos::ZERO)
    }

    pub fn overlap(self, other: Interval) -> Option<Interval> {
        let shared = Interval { start: self.start.max(other.start), end: self.end.min(other.end) };
        (shared.start < shared.end).then_some(shared)
    }
}

/// The parts of `sorted`, which must not overlap each other, that lie in `window`.
pub fn within(sorted: &[Interval], window: Interval) -> impl Iterator<Item = Interval> {
    let first = sorted.partition_point(|interval| interval.end <= window.start);
    sorted[first..].iter().map_while(move |interval| interval.overlap(window))
}

/// An interval in which each moment goes to the first label that claims it.
pub struct Partition<Label> {
    claimed: Vec<(Interval, Label)>,
    /// In order.
    pub free: Vec<Interval>,
}

impl<Label: Copy> Partition<Label> {
    pub fn of(whole: Interval) -> Self {
        Partition { claimed: Vec::new(), free: Vec::from_iter(whole.overlap(whole)) }
    }

    /// Every moment in order, with `rest` for those that nothing claimed.
    pub fn finish(self, rest: Label) -> Vec<(Interval, Label)> {
        let mut all = self.claimed;
        all.extend(self.free.into_iter().map(|gap| (gap, rest)));
        all.sort_unstable_by_key(|(interval, _)| *interval);
        all
    }

    /// Where these claims overlap each other, the one that starts first wins.
    pub fn claim(&mut self, claims: impl IntoIterator<Item = (Interval, Label)>) {
        let mut claims: Vec<_> = claims.into_iter().collect();
        claims.sort_by_key(|(interval, _)| *interval);
        let mut claims = claims.into_iter().peekable();
        for mut gap in std::mem::take(&mut self.free) {
            while let Some(&(claim, label)) = claims.peek().filter(|(claim, _)| claim.start < gap.end) {
                if let Some(won) = claim.overlap(gap) {
                    self.free.extend(gap.overlap(Interval { end: won.start, ..gap }));
                    self.claimed.push((won, label));
                    gap.start = won.end;
                }
                if claim.end > gap.end {
                    break;
                }
                claims.next();
            }
            self.free.extend(gap.overlap(gap));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from(start: i64, end: i64) -> Interval {
        Interval { start: Nanos(start), end: Nanos(end) }
    }

    #[test]
    fn each_moment_goes_to_its_first_claim() {
        let mut shares = Partition::of(from(0, 100));
        shares.claim([(from(30, 40), 'a'), (from(-5, 10), 'a')]);
        shares.claim([(from(20, 60), 'b'), (from(50, 70), 'c'), (from(90, 80), 'd')]);
        shares.claimed.sort();
        let expected = [(0, 10, 'a'), (20, 30, 'b'), (30, 40, 'a'), (40, 60, 'b'), (60, 70, 'c')];
        assert_eq!(shares.claimed, expected.map(|(start, end, label)| (from(start, end), label)));
        assert_eq!(shares.free, [from(10, 20), from(70, 100)]);
    }
}
