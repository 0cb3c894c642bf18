//! A lane for each concurrent request: its wait, its first token, each later token, and how it failed.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::io;

use serde_json::{Value, json};

use super::pids::pid_of;
use super::selection::Selection;
use super::trace::{Trace, Track};
use crate::model::{OutputKind, RequestRow, Run, TokenEvent};
use crate::time::Nanos;

/// One engine's lanes. A request takes the lowest that is free.
#[derive(Default)]
struct LaneAllocator {
    busy: BinaryHeap<Reverse<(Nanos, u32)>>,
    free: BinaryHeap<Reverse<u32>>,
    count: u32,
}

impl LaneAllocator {
    fn take(&mut self, (start, end): (Nanos, Nanos)) -> u32 {
        while let Some(Reverse((_, lane))) = self.busy.peek().copied().filter(|Reverse((until, _))| *until <= start) {
            self.busy.pop();
            self.free.push(Reverse(lane));
        }
        let lane = self.free.pop().map_or(self.count, |Reverse(lane)| lane);
        self.count = self.count.max(lane + 1);
        self.busy.push(Reverse((end + Nanos(1), lane)));
        lane
    }
}

fn span(request: &RequestRow) -> (Nanos, Nanos) {
    (request.start(), request.last_seen().max(request.start() + Nanos(1)))
}

/// Gives the lane of each request that shows its tokens, by its position.
pub fn write(run: &Run, selection: &Selection, trace: &mut Trace) -> io::Result<HashMap<usize, Track>> {
    let (mut in_order, mut lanes, mut tracks) =
        (selection.requests.clone(), HashMap::<u32, LaneAllocator>::new(), HashMap::new());
    in_order.sort_by_key(|position| run.requests[*position].start());
    for position in in_order {
        let request = &run.requests[position];
        let pid = pid_of(run, &request.engine);
        let lanes = lanes.entry(pid).or_default();
        let (known, lane) = (lanes.count, lanes.take(span(request)));
        let track = Track { pid, tid: lane + 1 };
        if lane == known {
            trace.name_thread(track, "lane")?;
        }
        let is_detailed = selection.detailed.binary_search(&position).is_ok();
        write_request(request, is_detailed, track, trace)?;
        tracks.extend(is_detailed.then_some((position, track)));
    }
    let mut written = Ok(());
    let read = run.some_answers(tracks.keys().copied(), |position, events| {
        if let Some(track) = tracks.get(&position).filter(|_| written.is_ok()) {
            written = write_tokens(events, *track, trace);
        }
    });
    written.and(read.map_err(|error| io::Error::other(error.to_string()))).map(|()| tracks)
}

fn write_request(request: &RequestRow, is_detailed: bool, track: Track, trace: &mut Trace) -> io::Result<()> {
    let (start, end) = span(request);
    let outcome = request.outcome.name();
    let name = match (request.outcome.is_failure(), request.is_measured()) {
        (true, _) => format!("FAILED {}", request.request_id),
        (false, true) => format!("request {}", request.request_id),
        (false, false) => format!("unmeasured {}", request.request_id),
    };
    trace.slice(track, &name, "request", (start, end), Some(&arguments(request)))?;
    let waited_until = request.first_token_ns.unwrap_or(end).clamp(start, end);
    trace.slice(
        track,
        if request.first_token_ns.is_some() { "wait for first token" } else { "wait" },
        "wait",
        (start, waited_until),
        None,
    )?;
    let began = Some(request.began_computing()).filter(|began| (start..waited_until).contains(began));
    if let Some(began) = began.filter(|began| *began > start) {
        trace.slice(track, "queue", "wait", (start, began), None)?;
        trace.slice(track, "prefill", "wait", (began, waited_until), None)?;
    }
    if let Some(last) = request.last_token_ns.filter(|last| !is_detailed && *last > waited_until) {
        trace.slice(track, "tokens", "decode", (waited_until, last.min(end)), None)?;
    }
    if request.outcome.is_failure() {
        trace.instant(
            track,
            &outcome,
            "failure",
            end,
            &json!({"request_id": *request.request_id, "error": request.error.as_deref()}),
        )?;
    }
    Ok(())
}

fn arguments(request: &RequestRow) -> Value {
    let mut arguments = json!({
        "request_id": *request.request_id,
        "outcome": request.outcome,
        "error": request.error.as_deref(),
        "phase": request.phase,
        "level": request.level,
        "index": request.index,
        "input_tokens": request.input_tokens,
        "cached_tokens": request.cached_tokens,
        "ideal_cached_tokens": request.ideal_cached_tokens,
        "output_tokens": request.output_tokens,
        "ttft_ms": request.ttft().map(Nanos::as_millis),
        "tpot_ms": request.tpot().map(Nanos::as_millis),
        "send_lag_ms": request.sent_ns.map(|sent| (sent - request.due_ns).as_millis()),
    });
    arguments.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    arguments
}

/// Each later token is the slice from the event before it.
fn write_tokens(events: &[TokenEvent], track: Track, trace: &mut Trace) -> io::Result<()> {
    trace.instant(track, "first token", "token", events[0].time_ns, &json!({"tokens": events[0].tokens}))?;
    for pair in events.windows(2) {
        let TokenEvent { time_ns, kind, tokens, merged, text, .. } = &pair[1];
        let name = match (kind, tokens) {
            (OutputKind::Reasoning, _) => "reasoning",
            (OutputKind::ToolCall, _) => "tool call",
            (_, 1) => "token",
            _ => "tokens",
        };
        let args = (*tokens != 1 || *merged || text.is_some())
            .then(|| json!({"tokens": tokens, "merged": merged, "text": text.as_deref().unwrap_or_default()}));
        trace.slice(track, name, "token", (pair[0].time_ns, *time_ns), args.as_ref())?;
    }
    Ok(())
}
