//! Finds the batch that a call of the model works on. The call names only its requests, which many batches share.

use std::collections::{HashMap, HashSet};

use crate::model::{Span, Work};

/// How many batches one scheduler may be ahead of the model.
const MAX_BATCHES_IN_FLIGHT: usize = 4;

/// Takes batches and calls in the order of their starts. A batch's number is its position in that order.
pub(super) struct BatchMatcher<'a> {
    spans: &'a [Span],
    /// For each batch, the position of the span that lists it.
    batches: Vec<usize>,
    /// The latest batches of each process, since each data-parallel engine has a scheduler of its own.
    in_flight: HashMap<u32, Vec<usize>>,
    /// For each process and thread, the first batch that it has not started.
    next_to_start: HashMap<(u32, u32), usize>,
    /// For each function on each thread, the first batch that it has not been called for.
    next_to_call: HashMap<(u32, u32, &'a str), usize>,
}

impl<'a> BatchMatcher<'a> {
    pub fn new(spans: &'a [Span]) -> BatchMatcher<'a> {
        BatchMatcher {
            spans,
            batches: Vec::new(),
            in_flight: HashMap::new(),
            next_to_start: HashMap::new(),
            next_to_call: HashMap::new(),
        }
    }

    pub fn add_batch(&mut self, at: usize) {
        let in_flight = self.in_flight.entry(self.spans[at].pid).or_default();
        if in_flight.len() == MAX_BATCHES_IN_FLIGHT {
            in_flight.remove(0);
        }
        in_flight.push(self.batches.len());
        self.batches.push(at);
    }

    /// The position of the span that lists the call's batch.
    ///
    /// A thread starts batches in order, so that is the first one with the same requests that it has not started. If
    /// there is none, the call waits for a result. Results come in order too: vLLM on a GPU starts the next batch,
    /// and then waits for the one before.
    pub fn batch_of(&mut self, call: &'a Span) -> Option<usize> {
        let listing = |number: usize| &self.spans[self.batches[number]];
        let in_flight = self.in_flight.values().flatten().copied();
        let candidates: Vec<usize> =
            in_flight.filter(|number| same_ids(&listing(*number).request_ids, &call.request_ids)).collect();
        let newest = *candidates.iter().max()?;
        let first_from = |next: usize| candidates.iter().copied().filter(|number| *number >= next).min();
        let next_to_start = self.next_to_start.entry((call.pid, call.tid)).or_default();
        let next_to_call = self.next_to_call.entry((call.pid, call.tid, &call.name)).or_default();
        let number = match first_from(*next_to_start) {
            Some(unstarted) => unstarted,
            // Where the model's own call lists the batch, as in llama.cpp, no scheduler runs ahead. Its waits are
            // for the newest batch, and a batch that yields no token has none.
            None if listing(newest).stage == Work::Forward => newest,
            None => first_from(*next_to_call).unwrap_or(newest),
        };
        *next_to_start = (number + 1).max(*next_to_start);
        *next_to_call = number + 1;
        Some(self.batches[number])
    }
}

fn same_ids(these: &[String], those: &[String]) -> bool {
    these == those || (these.len() == those.len() && these.iter().collect::<HashSet<_>>() == those.iter().collect())
}
