//! A request's path as a list of functions, with the calls that repeat for each token folded into one line.

use std::collections::HashMap;

use serde::Serialize;

use super::index::{IndexedRequest, thread_of};
use crate::model::{Span, Work};
use crate::time::Nanos;

/// All of a request's calls of one function on one thread. Times include the calls inside.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Call {
    pub name: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Its source on the web, where the revision is known.
    pub link: Option<String>,
    pub pid: u32,
    pub tid: u32,
    pub process: Option<String>,
    pub thread: Option<String>,
    pub stage: Work,
    /// Its first call did nothing but wait, and ended at `at_ns`.
    pub blocks: bool,
    /// How many listed functions were around its first call, on its thread.
    pub depth: usize,
    /// When the first call began, or ended if it only waited, from the request being sent. Negative for a
    /// connection that was opened ahead.
    pub at_ns: Nanos,
    /// How long the first call took.
    pub first_ns: Nanos,
    pub calls: u64,
    /// Without the time for which a coroutine was suspended.
    pub total_ns: Nanos,
}

/// In the order in which the request reached them.
pub(super) fn folded(request: &IndexedRequest, sent: Nanos) -> Vec<Call> {
    let index = request.index;
    let key = |at: usize| {
        let span = &index.spans[at];
        (thread_of(span), &*span.name, span.file.as_deref(), span.line)
    };
    let mut positions: HashMap<_, usize> = HashMap::new();
    let mut calls: Vec<Call> = Vec::new();
    for visit in request.visits() {
        let span = visit.span;
        let position = positions.get(&key(visit.at)).copied().unwrap_or_else(|| {
            let mut around = std::iter::successors(index.links[visit.at].parent, |at| index.links[*at].parent);
            let depth = around.find_map(|at| positions.get(&key(at))).map_or(0, |parent| calls[*parent].depth + 1);
            let blocks = index.only_blocks(visit.at);
            let reached = if blocks { span.end_ns } else { span.start_ns };
            calls.push(first_call(span, blocks, depth, reached - sent));
            positions.insert(key(visit.at), calls.len() - 1);
            calls.len() - 1
        });
        let call = &mut calls[position];
        call.calls += u64::from(!span.resumed || call.calls == 0);
        call.total_ns = call.total_ns + span.duration();
        if call.calls == 1 {
            call.first_ns = call.total_ns;
        }
    }
    calls.sort_by_key(|call| call.at_ns);
    calls
}

fn first_call(span: &Span, blocks: bool, depth: usize, at_ns: Nanos) -> Call {
    Call {
        name: span.name.to_string(),
        file: span.file.as_deref().map(str::to_owned),
        line: span.line,
        link: None,
        pid: span.pid,
        tid: span.tid,
        process: span.process.as_deref().map(str::to_owned),
        thread: span.thread.as_deref().map(str::to_owned),
        stage: span.stage,
        blocks,
        depth,
        at_ns,
        first_ns: Nanos::ZERO,
        calls: 0,
        total_ns: Nanos::ZERO,
    }
}
