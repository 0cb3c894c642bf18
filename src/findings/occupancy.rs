//! How many requests were in flight at any moment, and how much KV cache they needed, from the client's times.

use crate::model::{PassRow, RequestRow, Reuse, Run};
use crate::time::Nanos;

/// The amount of a resource, such as slots or KV tokens, that requests hold over time.
pub struct Occupancy {
    /// In order of time, each with the sum up to and including itself.
    taken: Vec<(Nanos, u64)>,
    returned: Vec<(Nanos, u64)>,
}

impl Occupancy {
    pub fn new(entries: impl Iterator<Item = (Nanos, Nanos, u64)>) -> Occupancy {
        let (mut taken, mut returned): (Vec<_>, Vec<_>) =
            entries.map(|(from, until, amount)| ((from, amount), (until.max(from), amount))).unzip();
        for side in [&mut taken, &mut returned] {
            side.sort_unstable();
            (1..side.len()).for_each(|position| side[position].1 += side[position - 1].1);
        }
        Occupancy { taken, returned }
    }

    fn sum(side: &[(Nanos, u64)], count: usize) -> u64 {
        count.checked_sub(1).map_or(0, |last| side[last].1)
    }

    /// The total of all requests that held some at any time from `from` to `until`, both included.
    pub fn between(&self, from: Nanos, until: Nanos) -> u64 {
        let taken = Occupancy::sum(&self.taken, self.taken.partition_point(|(time, _)| *time <= until));
        taken.saturating_sub(Occupancy::sum(&self.returned, self.returned.partition_point(|(time, _)| *time < from)))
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

/// Each change in the number of requests in flight, in order. At one moment, ends come before starts.
pub fn in_flight<'a>(
    requests: impl IntoIterator<Item = &'a RequestRow>,
) -> impl ExactSizeIterator<Item = (Nanos, u32)> {
    let spans = requests.into_iter().filter_map(|request| Some((request.sent_ns?, request.last_seen())));
    let (mut starts, mut ends): (Vec<Nanos>, Vec<Nanos>) = spans.filter(|(sent, end)| end > sent).unzip();
    starts.sort_unstable();
    ends.sort_unstable();
    let (mut started, mut ended) = (0, 0);
    (0..2 * starts.len()).map(move |_| {
        let time = if started < starts.len() && starts[started] < ends[ended] {
            started += 1;
            starts[started - 1]
        } else {
            ended += 1;
            ends[ended - 1]
        };
        (time, (started - ended) as u32)
    })
}

pub fn reuse_of(run: &Run, engine: &str) -> Option<Reuse> {
    run.manifest.engine(engine)?.guide.cache.reuse
}

/// How many longest requests the KV cache holds, where that is all that its size says: the engine holds more or fewer
/// tokens in shorter requests, and always at least this many of them. None where the size holds for any length.
pub fn guaranteed_requests(run: &Run, pass: &PassRow) -> Option<u64> {
    run.manifest.engine(&pass.engine).filter(|engine| engine.kv_size_depends_on_length())?;
    Some(pass.kv_tokens?.checked_div(pass.context_tokens?.into())?.max(1))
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
    fn occupancy_is_the_sum_of_what_is_held() {
        let ledger = Occupancy::new(
            [(0, 10, 1), (5, 20, 10), (10, 30, 100)].map(|(a, b, n)| (Nanos(a), Nanos(b), n)).into_iter(),
        );
        assert_eq!([ledger.at(Nanos(4)), ledger.at(Nanos(10)), ledger.at(Nanos(31)), ledger.peak()], [1, 111, 0, 110]);
        assert_eq!((ledger.between(Nanos(11), Nanos(25)), ledger.next_return(Nanos(10))), (110, Some(Nanos(20))));
    }
}
