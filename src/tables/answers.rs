//! Reads `tokens.parquet` one request at a time, and checks each request's rows against `requests.parquet`.

use std::ops::RangeInclusive;

use super::table::{read_chunks, unreadable};
use super::{RequestRow, Run, Table, TokenRow};
use crate::error::{Error, Result};
use crate::text::clipped;
use crate::time::Nanos;

impl Run {
    /// Gives each request that has any its place in `requests` and its events, in order.
    pub fn each_answer(&self, visit: impl FnMut(usize, &[TokenRow])) -> Result<()> {
        self.read_answers(&vec![true; self.requests.len()], |_| true, visit)
    }

    /// The same for those at `places`, without reading all of a large run.
    pub fn some_answers(
        &self,
        places: impl Iterator<Item = usize>,
        visit: impl FnMut(usize, &[TokenRow]),
    ) -> Result<()> {
        let mut wanted = vec![false; self.requests.len()];
        let mut streams = Vec::new();
        for place in places.filter(|place| *place < self.requests.len()) {
            wanted[place] = true;
            streams.extend(self.requests[place].first_token_ns.zip(self.requests[place].last_token_ns));
        }
        let overlaps = |times: RangeInclusive<Nanos>| {
            streams.iter().any(|(first, last)| first <= times.end() && last >= times.start())
        };
        self.read_answers(&wanted, overlaps, visit)
    }

    /// `wanted` says for each request whether to visit it, and `may_hold_wanted` for the times of each row group.
    fn read_answers(
        &self,
        wanted: &[bool],
        may_hold_wanted: impl Fn(RangeInclusive<Nanos>) -> bool,
        mut visit: impl FnMut(usize, &[TokenRow]),
    ) -> Result<()> {
        if let Some(tokens) = &self.tokens_in_memory {
            for events in tokens.chunk_by(|a, b| a.request_id == b.request_id) {
                if let Some(place) = self.place_of(&events[0].request_id).filter(|place| wanted[*place]) {
                    visit(place, events);
                }
            }
            return Ok(());
        }
        let mut visited = vec![false; self.requests.len()];
        let check_and_visit = |events: &mut [TokenRow]| {
            let id = events[0].request_id.clone();
            let place = match self.place_of(&id) {
                Some(place) if wanted[place] => place,
                None if !self.abandoned.contains(&id) => return Err(self.mismatch(&id, "is not in requests.parquet")),
                _ => return Ok(()),
            };
            if visited[place] || !has_first_and_last(&self.requests[place], events) {
                return Err(self.mismatch(&id, "has rows that are apart, or that do not match requests.parquet"));
            }
            visited[place] = true;
            restore_order(events);
            visit(place, events);
            Ok(())
        };
        read_chunks(&self.folder, may_hold_wanted, |a: &TokenRow, b| a.request_id == b.request_id, check_and_visit)?;
        for (place, request) in self.requests.iter().enumerate() {
            if wanted[place] && !visited[place] && request.first_token_ns.is_some() {
                return Err(self.mismatch(&request.request_id, "has no rows, though it had tokens"));
            }
        }
        Ok(())
    }

    fn mismatch(&self, request_id: &str, how: &str) -> Error {
        let cause = format!(
            "request `{}` {how}, so the file was sorted or filtered, or is from another run",
            clipped(request_id, 80)
        );
        unreadable(&self.folder, TokenRow::FILE, cause)
            .help("restore it from a copy; if it was only sorted, sort it again by request_id and time_ns")
    }
}

fn has_first_and_last(request: &RequestRow, events: &[TokenRow]) -> bool {
    events.iter().any(|event| Some(event.time_ns) == request.first_token_ns)
        && events.iter().rev().any(|event| Some(event.time_ns) == request.last_token_ns)
}

/// Sorting a file can reorder a request's events. Those of one read share a time, and all but the first are `merged`.
fn restore_order(events: &mut [TokenRow]) {
    let can_follow = |before: &TokenRow, event: &TokenRow| match event.merged {
        true => event.time_ns == before.time_ns,
        false => event.time_ns >= before.time_ns,
    };
    let starts_with_a_read = events.first().is_some_and(|first| !first.merged);
    if !starts_with_a_read || !events.is_sorted_by(can_follow) {
        events.sort_by_key(|event| (event.time_ns, event.merged));
    }
}
