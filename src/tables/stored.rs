//! The tokens and spans of a stored run, which are read as they are needed. Each request's tokens are checked against
//! `requests.parquet`.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::table::{ReadFilter, read_chunks, unreadable};
use super::{Folder, StoredRow, TokenRow, operators, spans};
use crate::error::{Error, Result};
use crate::model::{Operator, PassRow, RequestId, RequestRow, Run, Span, Streams, TokenEvent};
use crate::text::clipped;
use crate::time::Nanos;

pub struct StoredStreams {
    pub folder: Folder,
    pub left_out: LeftOut,
}

/// The requests that have tokens in the folder and are not in the run.
pub enum LeftOut {
    /// By id, those that a resumed study abandoned.
    Abandoned(HashSet<RequestId>),
    /// Any, since only a part of the run was opened.
    Unknown,
}

impl Streams for StoredStreams {
    fn spans(&self, run: &Run, visit: &mut dyn FnMut(&PassRow, &[Span])) -> Result<()> {
        spans::read(&self.folder, run, visit)
    }

    fn operators(&self, pass: &PassRow) -> Result<Vec<Operator>> {
        operators::read(&self.folder, pass)
    }

    fn answers(
        &self,
        run: &Run,
        positions: Option<&[usize]>,
        visit: &mut dyn FnMut(usize, &[TokenEvent]),
    ) -> Result<()> {
        let mut wanted = vec![positions.is_none(); run.requests.len()];
        let mut streams = Vec::new();
        for position in positions.into_iter().flatten() {
            wanted[*position] = true;
            streams.extend(run.requests[*position].first_token_ns.zip(run.requests[*position].last_token_ns));
        }
        let may_hold_wanted = |times: RangeInclusive<Nanos>| {
            positions.is_none() || streams.iter().any(|(first, last)| first <= times.end() && last >= times.start())
        };
        let mut visited = vec![false; run.requests.len()];
        let mut events = Vec::new();
        let check_and_visit = |rows: &mut [TokenRow]| {
            let id = rows[0].request_id.clone();
            let position = match run.position_of(&id) {
                Some(position) if wanted[position] => position,
                None if !self.may_be_left_out(&id) => return Err(self.mismatch(&id, "is not in requests.parquet")),
                _ => return Ok(()),
            };
            if visited[position] || !has_first_and_last(&run.requests[position], rows) {
                return Err(self.mismatch(&id, "has rows that are apart, or that do not match requests.parquet"));
            }
            visited[position] = true;
            restore_order(rows);
            events.clear();
            events.extend(rows.iter().map(TokenRow::event));
            visit(position, &events);
            Ok(())
        };
        read_chunks(
            &self.folder,
            &ReadFilter::with_times(&may_hold_wanted),
            |a: &TokenRow, b| a.request_id == b.request_id,
            check_and_visit,
        )?;
        for (position, request) in run.requests.iter().enumerate() {
            if wanted[position] && !visited[position] && request.first_token_ns.is_some() {
                return Err(self.mismatch(&request.request_id, "has no rows, though it had tokens"));
            }
        }
        Ok(())
    }
}

impl StoredStreams {
    fn may_be_left_out(&self, request_id: &str) -> bool {
        match &self.left_out {
            LeftOut::Abandoned(ids) => ids.contains(request_id),
            LeftOut::Unknown => true,
        }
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
