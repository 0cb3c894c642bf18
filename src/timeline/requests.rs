//! Each request in its lane: its whole time, its wait for the first token, and how it ended.

use std::io;

use serde_json::{Value, json};

use super::lanes::time_of;
use super::layout::Layout;
use super::setbacks::Setbacks;
use super::trace::{Trace, Track};
use crate::findings::Basis;
use crate::findings::exhaustion::{Behaviour, Incident, is_cut};
use crate::findings::path::Interval;
use crate::model::{Outcome, RequestRow, Run};
use crate::text::count;
use crate::time::Nanos;

pub fn write(run: &Run, layout: &Layout, setbacks: &Setbacks, trace: &mut Trace) -> io::Result<()> {
    for (&position, &lane) in &layout.lanes {
        let request = &run.requests[position];
        let time = time_of(request);
        let part = if trace.shows(time.start) && trace.shows(time.end) { "" } else { " (part)" };
        let name = format!("{} {}{part}", kind(request), request.request_id);
        trace.slice(lane, &name, "request", time, Some(&arguments(request)))?;
        write_wait(request, setbacks.incident(position, Behaviour::Queued), lane, trace)?;
        write_ending(request, lane, trace)?;
    }
    Ok(())
}

fn kind(request: &RequestRow) -> &'static str {
    if request.outcome.is_failure() {
        "FAILED"
    } else if is_cut(request) {
        "CUT"
    } else if request.outcome == Outcome::Cancelled {
        "cancelled"
    } else if request.is_measured() {
        "request"
    } else {
        "unmeasured"
    }
}

fn arguments(request: &RequestRow) -> Value {
    let mut arguments = json!({
        "request_id": *request.request_id,
        "outcome": if is_cut(request) { "cut".to_owned() } else { request.outcome.name() },
        "finish_reason": request.finish_reason.as_deref(),
        "error": request.error.as_deref(),
        "phase": request.phase,
        "level": request.level,
        "index": request.index,
        "input_tokens": request.input_tokens,
        "cached_tokens": request.cached_tokens,
        "ideal_cached_tokens": request.ideal_cached_tokens,
        "output_tokens": request.output_tokens,
        "planned_output_tokens": request.planned_output_tokens,
        "ttft_ms": request.ttft().map(Nanos::as_millis),
        "tpot_ms": request.tpot().map(Nanos::as_millis),
        "send_lag_ms": request.sent_ns.map(|sent| (sent - request.due_ns).as_millis()),
    });
    arguments.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    arguments
}

fn write_wait(request: &RequestRow, queued: Option<&Incident>, lane: Track, trace: &mut Trace) -> io::Result<()> {
    let Interval { start, end } = time_of(request);
    let end = request.first_token_ns.unwrap_or(end).clamp(start, end);
    let name = if request.first_token_ns.is_some() { "wait for first token" } else { "wait" };
    trace.slice(lane, name, "wait", Interval { start, end }, None)?;

    let began = request.began_computing().clamp(start, end);
    let has_phases = start < began && began < end;
    let queue = match queued.map(|incident| incident.basis) {
        Some(Basis::Measured) => Some("queue: no KV cache room"),
        Some(_) => Some("queue: no KV cache room (inferred)"),
        None => has_phases.then_some("queue"),
    };
    if let Some(queue) = queue {
        trace.slice(lane, queue, "wait", Interval { start, end: began }, None)?;
    }
    if has_phases {
        trace.slice(lane, "prefill", "wait", Interval { start: began, end }, None)?;
    }
    Ok(())
}

fn write_ending(request: &RequestRow, lane: Track, trace: &mut Trace) -> io::Result<()> {
    let (id, end) = (&*request.request_id, time_of(request).end);
    if request.outcome.is_failure() {
        let args = json!({"request_id": id, "error": request.error.as_deref()});
        trace.instant(lane, &request.outcome.name(), "failure", end, &args)?;
    } else if is_cut(request) {
        let (written, planned) = (count(request.output_tokens.unwrap_or(0)), count(request.planned_output_tokens));
        let name = format!("cut after {written} of {planned} tokens");
        trace.instant(lane, &name, "cut", end, &json!({"request_id": id}))?;
    }
    Ok(())
}
