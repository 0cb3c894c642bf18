//! Where a request changed thread or process.
//!
//! Spans say only which queue or socket they write or read. Whether that crosses anything follows from the pids and
//! tids that were observed, so an engine that runs its worker in its own loop shows no hand-off to it.

use std::collections::{HashMap, HashSet, VecDeque};

use serde::Serialize;

use super::index::{IndexedRequest, Thread, thread_of};
use crate::findings::stats::median_by;
use crate::model::{Mark, Span};
use crate::time::Nanos;

/// One hand-off of a request. `from` and `to` are positions in the indexed spans.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Crossing {
    pub from: usize,
    pub to: usize,
    pub sent: Nanos,
    pub received: Nanos,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct HandOffs {
    /// One by one, in order.
    pub first_token: Vec<HandOff>,
    /// Those of all later tokens, folded.
    pub steady: Vec<HandOff>,
}

/// The hand-offs on one token's way, added up.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HandOffTotal {
    pub count: usize,
    pub between_processes: usize,
    /// The sum of their medians.
    pub time: Nanos,
}

impl HandOffs {
    pub fn of_first_token(&self) -> HandOffTotal {
        total(self.first_token.iter().map(|hand_off| (hand_off, 1)))
    }

    /// A route counts as often as the typical later token takes it: twice, once, or not at all.
    pub fn of_later_token(&self, later_tokens: usize) -> HandOffTotal {
        let per_token = |hand_off: &HandOff| (hand_off.count + later_tokens / 2) / later_tokens.max(1);
        total(self.steady.iter().map(|hand_off| (hand_off, per_token(hand_off))))
    }
}

fn total<'a>(hand_offs: impl Iterator<Item = (&'a HandOff, usize)>) -> HandOffTotal {
    let mut total = HandOffTotal::default();
    for (hand_off, times) in hand_offs {
        total.count += times;
        total.time = total.time + hand_off.median_ns.times(times as f64);
        if hand_off.crosses == Boundary::Process {
            total.between_processes += times;
        }
    }
    total
}

/// Its times run from the sender's mark to the receiver's, and so include any wait for a busy receiver.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HandOff {
    pub from: HandOffEnd,
    pub to: HandOffEnd,
    pub crosses: Boundary,
    pub through: String,
    /// When the first began, from the request being sent.
    pub at_ns: Nanos,
    pub count: usize,
    pub median_ns: Nanos,
    pub min_ns: Nanos,
    pub max_ns: Nanos,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HandOffEnd {
    pub function: String,
    pub pid: u32,
    pub tid: u32,
    pub process: Option<String>,
    pub thread: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Boundary {
    Thread,
    Process,
}

/// One queue or socket, as far as one request goes.
#[derive(Default)]
struct Channel {
    waiting: VecDeque<(usize, Nanos)>,
    /// The last message that was received from it, and the threads that have received that.
    last: Option<(usize, Nanos)>,
    had_by: Vec<Thread>,
}

impl Channel {
    /// If no message is waiting, a new thread receives the last one again: it was broadcast, or put back.
    fn take(&mut self, thread: Thread) -> Option<(usize, Nanos)> {
        if let Some(next) = self.waiting.pop_front() {
            self.last = Some(next);
            self.had_by.clear();
        }
        let is_new = !self.had_by.contains(&thread);
        self.had_by.extend(is_new.then_some(thread));
        self.last.filter(|_| is_new)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Direction {
    Send,
    Receive,
}

/// In the order in which they were sent.
pub(super) fn crossings(request: &IndexedRequest) -> Vec<Crossing> {
    let spans = request.index.spans;
    let mut marks = Vec::new();
    for visit in request.visits() {
        let span = visit.span;
        if let Some(channel) = span.sends.as_deref().filter(|_| !span.resumed) {
            marks.push((
                if span.sends_after { span.end_ns } else { span.start_ns },
                Direction::Send,
                visit.at,
                channel,
            ));
        }
        if let Some(channel) = span.receives.as_deref() {
            marks.push((
                if request.index.only_blocks(visit.at) { span.end_ns } else { span.start_ns },
                Direction::Receive,
                visit.at,
                channel,
            ));
        }
    }
    marks.sort_unstable();
    let mut channels: HashMap<&str, Channel> = HashMap::new();
    let mut crossings = Vec::new();
    for (time, side, at, name) in marks {
        let (channel, thread) = (channels.entry(name).or_default(), thread_of(&spans[at]));
        if side == Direction::Send {
            channel.waiting.push_back((at, time));
        } else if let Some((from, sent)) = channel.take(thread).filter(|(from, _)| thread_of(&spans[*from]) != thread) {
            crossings.push(Crossing { from, to: at, sent, received: time });
        }
    }
    crossings.sort_by_key(|crossing| crossing.sent);
    crossings
}

pub(super) fn summarised(request: &IndexedRequest, crossings: &[Crossing], sent: Nanos) -> HandOffs {
    let spans = request.index.spans;
    let decoding = request.marked(Mark::Batch).find(|visit| visit.prefill_tokens() == 0);
    let decoding = decoding.map_or(Nanos::NEVER, |visit| visit.span.start_ns);
    let mut hand_offs = HandOffs::default();
    let mut seen = HashSet::new();
    let mut positions = HashMap::new();
    let mut steady: Vec<(&Span, &Span, Nanos, Vec<Nanos>)> = Vec::new();
    for crossing in crossings {
        let (from, to, time) = (&spans[crossing.from], &spans[crossing.to], crossing.received - crossing.sent);
        let route = (&from.name, thread_of(from), &to.name, thread_of(to));
        // The first token is still on its way out when the second is begun.
        if seen.insert(route) || crossing.sent < decoding {
            hand_offs.first_token.push(hand_off(from, to, crossing.sent - sent, vec![time]));
        } else {
            let position = *positions.entry(route).or_insert(steady.len());
            steady.extend((position == steady.len()).then(|| (from, to, crossing.sent - sent, Vec::new())));
            steady[position].3.push(time);
        }
    }
    hand_offs.steady = steady.into_iter().map(|(from, to, at, times)| hand_off(from, to, at, times)).collect();
    hand_offs
}

fn hand_off(from: &Span, to: &Span, at_ns: Nanos, times: Vec<Nanos>) -> HandOff {
    let end = |span: &Span| HandOffEnd {
        function: span.name.to_string(),
        pid: span.pid,
        tid: span.tid,
        process: span.process.as_deref().map(str::to_owned),
        thread: span.thread.as_deref().map(str::to_owned),
    };
    HandOff {
        from: end(from),
        to: end(to),
        crosses: if from.pid == to.pid { Boundary::Thread } else { Boundary::Process },
        through: from.sends.as_deref().unwrap_or_default().to_owned(),
        at_ns,
        count: times.len(),
        median_ns: median_by(times.iter().copied(), Nanos::cmp).unwrap_or_default(),
        min_ns: times.iter().copied().min().unwrap_or_default(),
        max_ns: times.iter().copied().max().unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(between_processes: bool, count: usize) -> HandOff {
        let receiver = Span { pid: between_processes.into(), ..Span::default() };
        hand_off(&Span::default(), &receiver, Nanos::ZERO, vec![Nanos::millis(1); count])
    }

    #[test]
    fn a_route_counts_as_often_as_each_later_token_takes_it() {
        let steady = vec![route(true, 15), route(true, 30), route(false, 16), route(false, 1)];
        let total = HandOffs { steady, ..HandOffs::default() }.of_later_token(15);
        assert_eq!(total, HandOffTotal { count: 4, between_processes: 3, time: Nanos::millis(4) });
    }
}
