//! How much KV cache a pass's requests needed at any moment, as far as the client can tell.

use crate::model::{PassRow, RequestRow, Reuse, Run};
use crate::time::Nanos;

/// Running sums of an amount that requests take and give back.
pub struct Ledger {
    /// In order of time, each with the sum up to and including itself.
    taken: Vec<(Nanos, u64)>,
    returned: Vec<(Nanos, u64)>,
}

impl Ledger {
    pub fn new(entries: impl Iterator<Item = (Nanos, Nanos, u64)>) -> Ledger {
        let (mut taken, mut returned): (Vec<_>, Vec<_>) =
            entries.map(|(from, until, amount)| ((from, amount), (until.max(from), amount))).unzip();
        for side in [&mut taken, &mut returned] {
            side.sort_unstable();
            (1..side.len()).for_each(|position| side[position].1 += side[position - 1].1);
        }
        Ledger { taken, returned }
    }

    fn sum(side: &[(Nanos, u64)], count: usize) -> u64 {
        count.checked_sub(1).map_or(0, |last| side[last].1)
    }

    /// Of all that held it at some time from `from` to `until`, both included.
    pub fn between(&self, from: Nanos, until: Nanos) -> u64 {
        let taken = Ledger::sum(&self.taken, self.taken.partition_point(|(time, _)| *time <= until));
        taken.saturating_sub(Ledger::sum(&self.returned, self.returned.partition_point(|(time, _)| *time < from)))
    }

    pub fn at(&self, time: Nanos) -> u64 {
        self.between(time, time)
    }

    /// What is given back at the moment that more is taken does not count twice.
    pub fn peak(&self) -> u64 {
        self.taken.iter().map(|(time, _)| self.between(*time + Nanos(1), *time)).max().unwrap_or(0)
    }

    /// The first time after `time` at which some was given back.
    pub fn next_return(&self, time: Nanos) -> Option<Nanos> {
        self.returned.get(self.returned.partition_point(|(returned, _)| *returned <= time)).map(|(time, _)| *time)
    }
}

pub fn reuse_of(run: &Run, engine: &str) -> Option<Reuse> {
    run.manifest.engine(engine)?.guide.cache.reuse
}

/// A request's prompt and whole planned answer, in whole blocks.
pub fn whole_tokens(pass: &PassRow, request: &RequestRow) -> u64 {
    let tokens = u64::from(request.prompt_tokens()) + u64::from(request.planned_output_tokens);
    tokens.next_multiple_of(pass.block_tokens.unwrap_or(1).max(1).into())
}

/// The same, without the blocks that it shares with another request.
pub fn own_tokens(run: &Run, pass: &PassRow, request: &RequestRow) -> u64 {
    let shared = request.cached_tokens.filter(|_| reuse_of(run, &pass.engine) == Some(Reuse::Blocks));
    whole_tokens(pass, request).saturating_sub(shared.unwrap_or(0).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ledger_sums_what_is_held() {
        let ledger =
            Ledger::new([(0, 10, 1), (5, 20, 10), (10, 30, 100)].map(|(a, b, n)| (Nanos(a), Nanos(b), n)).into_iter());
        assert_eq!([ledger.at(Nanos(4)), ledger.at(Nanos(10)), ledger.at(Nanos(31)), ledger.peak()], [1, 111, 0, 110]);
        assert_eq!((ledger.between(Nanos(11), Nanos(25)), ledger.next_return(Nanos(10))), (110, Some(Nanos(20))));
    }
}
