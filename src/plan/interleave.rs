//! A plan's requests in the order in which an engine with no latency would get them. Concurrent conversations
//! alternate, which decides how large a cache they need.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::{Load, Request, Sessions};
use crate::time::Nanos;

/// Conversations stop being opened while this many of their requests are waiting.
const MAX_WAITING: usize = 20_000;

pub fn interleaved(sessions: Sessions, load: Load) -> Box<dyn Iterator<Item = Request>> {
    match load {
        Load::Recorded { .. } => Box::new(sessions.flat_map(|session| session.requests)),
        Load::Users(users) => Box::new(round_robin(sessions, users as usize)),
        Load::Rate(_) | Load::Stages => Box::new(in_release_order(sessions)),
    }
}

fn round_robin(sessions: Sessions, users: usize) -> impl Iterator<Item = Request> {
    let mut sessions = sessions.fuse().map(|session| session.requests.into_iter());
    let mut open = VecDeque::new();
    let mut waiting = 0;
    std::iter::from_fn(move || {
        let starting = if open.len() < users && waiting < MAX_WAITING { sessions.next() } else { None };
        waiting += starting.as_ref().map_or(0, ExactSizeIterator::len);
        let mut turns = starting.or_else(|| open.pop_front())?;
        let request = turns.next()?;
        waiting -= 1;
        if turns.len() > 0 {
            open.push_back(turns);
        }
        Some(request)
    })
}

fn in_release_order(sessions: Sessions) -> impl Iterator<Item = Request> {
    let mut sessions = sessions.fuse().peekable();
    let mut waiting = BTreeMap::<(Nanos, i64), Request>::new();
    std::iter::from_fn(move || {
        let next = waiting.first_key_value().map_or(Nanos::NEVER, |((release, _), _)| *release);
        let has_room = waiting.len() < MAX_WAITING;
        let starting =
            sessions.next_if(|session| has_room && session.requests.first().is_some_and(|first| first.at < next));
        let mut releases = HashMap::new();
        for request in starting.into_iter().flat_map(|session| session.requests) {
            let chained = request.after.and_then(|after| Some(*releases.get(&after.index)? + after.pause));
            let release = chained.unwrap_or(request.at);
            if request.turn.is_some() {
                releases.insert(request.index, release);
            }
            waiting.insert((release, request.index), request);
        }
        waiting.pop_first().map(|(_, request)| request)
    })
}
