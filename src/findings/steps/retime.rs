//! Takes the time that sampling added out of a run's requests, tokens and windows, so that it enters no speed figure.
//!
//! In a closed loop a delay moves everything after it, so the whole pass is retimed. In an open loop arrivals keep
//! their times, so each request is retimed from when it was due, and the window stays.

use std::collections::HashMap;
use std::sync::Arc;

use super::clock::PlainClock;
use crate::error::Result;
use crate::findings::path::Index;
use crate::model::{Label, Operator, PassRow, RequestRow, Run, Span, Streams, TokenEvent};
use crate::time::Nanos;

/// By engine, level and repeat. Only passes with sampled steps have one.
type Clocks = HashMap<(Label, u32, u32), PlainClock>;

/// A run without sampled steps is returned as it is.
pub fn without_sampling(run: Run) -> Result<Run> {
    if run.is_retimed() || run.manifest.levels.iter().all(|level| level.operator_budget.is_none()) {
        return Ok(run);
    }
    let mut clocks = Clocks::new();
    run.spans(|pass, spans| {
        if spans.iter().any(|span| span.sampling_start_ns.is_some()) {
            let clock = Index::new(spans).with_steps(&[], |_| None).steps.clock;
            clocks.insert((pass.engine.clone(), pass.level, pass.repeat), clock);
        }
    })?;
    clocks.retain(|_, clock| !clock.is_as_measured());
    if clocks.is_empty() {
        return Ok(run);
    }
    let measured = Arc::new(run);
    let streams = RetimedStreams { measured: measured.clone(), clocks };
    let passes = measured.passes.iter().map(|pass| streams.retimed_pass(pass)).collect();
    let requests = measured.requests.iter().map(|request| streams.retimed_request(request)).collect();
    Ok(Run::retimed(measured, passes, requests, Box::new(streams)))
}

struct RetimedStreams {
    measured: Arc<Run>,
    clocks: Clocks,
}

impl RetimedStreams {
    /// What each measured time of this request becomes. None if they stay.
    fn clock_of(&self, request: &RequestRow) -> Option<impl Fn(Nanos) -> Nanos> {
        let clock = self.clocks.get(&(request.engine.clone(), request.level, request.repeat))?;
        let kept = if request.users.is_some() { Nanos::ZERO } else { request.due_ns - clock.time(request.due_ns) };
        Some(move |time| clock.time(time) + kept)
    }

    fn retimed_pass(&self, pass: &PassRow) -> PassRow {
        let mut pass = pass.clone();
        let is_closed_loop = self.measured.manifest.level(pass.level).is_some_and(|level| level.users.is_some());
        if let Some(clock) = self.clocks.get(&(pass.engine.clone(), pass.level, pass.repeat)).filter(|_| is_closed_loop)
        {
            for time in [&mut pass.window_start_ns, &mut pass.window_end_ns, &mut pass.end_ns] {
                *time = clock.time(*time);
            }
        }
        pass
    }

    fn retimed_request(&self, measured: &RequestRow) -> RequestRow {
        let mut row = measured.clone();
        let Some(plain) = self.clock_of(measured) else { return row };
        row.due_ns = plain(row.due_ns);
        row.times_after_due().for_each(|time| *time = plain(*time));
        // The engine reports lengths and no times, so its phases are laid end to end around the first token.
        if let Some(first_token) = measured.first_token_ns {
            let began = first_token - measured.server_prefill_ns.unwrap_or_default();
            row.server_queue_ns = measured.server_queue_ns.map(|queue| plain(began) - plain(began - queue));
            row.server_prefill_ns = measured.server_prefill_ns.map(|_| plain(first_token) - plain(began));
            row.server_decode_ns =
                measured.server_decode_ns.map(|decode| plain(first_token + decode) - plain(first_token));
        }
        row
    }
}

impl Streams for RetimedStreams {
    fn answers(&self, _: &Run, positions: Option<&[usize]>, visit: &mut dyn FnMut(usize, &[TokenEvent])) -> Result<()> {
        let mut retimed = Vec::new();
        let visit_retimed = |position: usize, events: &[TokenEvent]| {
            let Some(plain) = self.clock_of(&self.measured.requests[position]) else { return visit(position, events) };
            retimed.clear();
            retimed.extend(events.iter().map(|event| TokenEvent { time_ns: plain(event.time_ns), ..event.clone() }));
            visit(position, &retimed);
        };
        match positions {
            Some(positions) => self.measured.some_answers(positions.iter().copied(), visit_retimed),
            None => self.measured.each_answer(visit_retimed),
        }
    }

    fn spans(&self, _: &Run, visit: &mut dyn FnMut(&PassRow, &[Span])) -> Result<()> {
        self.measured.spans(visit)
    }

    fn operators(&self, pass: &PassRow) -> Result<Vec<Operator>> {
        self.measured.operators(pass)
    }
}
