//! One engine of a run, as a source.

use std::collections::HashMap;

use super::observed::{Observed, ProbedPass, ProbedStep, SourceEngine, SourcePass};
use super::slot_log::SlotLog;
use crate::error::Result;
use crate::findings::launches;
use crate::findings::path::Index;
use crate::model::{
    Capacity, ContentId, EngineRecord, ErrorKind, LevelRole, Mark, Outcome, PassRow, RequestRow, Run, SchedulerKind,
    Simulation, Span, TokenEvent, Tokens, Work, prompt_pieces,
};
use crate::predict::settings::{self, Assignment};
use crate::simulator::{BURST, Content, End, Job};
use crate::tables::Folder;
use crate::time::Nanos;

/// Over all passes. A longer source adds time to the fit, and no accuracy.
const MAX_OUTPUT_TOKENS: u64 = 2_000_000;

/// `run` is on the clock without operator sampling.
pub fn read(run: &Run, record: &EngineRecord, simulation: &Simulation, was: &[Assignment]) -> Result<SourceEngine> {
    let mut own: Vec<&PassRow> = run.passes.iter().filter(|pass| *pass.engine == record.name).collect();
    own.sort_by_key(|pass| pass.start_ns);
    let launches = launches::of_passes(record, own.iter().map(|pass| pass.level));
    let (own, launches): (Vec<&PassRow>, Vec<_>) =
        own.into_iter().zip(launches).filter(|(pass, _)| pass.lost_events == 0).unzip();
    let settings_of = |number: Option<usize>| {
        let launch = number.and_then(|number| launches[number]);
        let launched = launch.and_then(|launch| record.launches[launch].facts.as_ref());
        let hardware = Some(&run.manifest.hardware).filter(|_| record.is_local && !record.computes_on_cpus_here());
        let capacity = number.map_or(record.capacity, |number| capacity_of(own[number]));
        let (settings, assumed) =
            settings::of_source(simulation, capacity, launched.unwrap_or(&record.facts), hardware);
        (settings::applied(settings, was), assumed)
    };
    let number = run.manifest.engines.iter().position(|engine| engine.name == record.name);
    let log = number.filter(|_| simulation.scheduler == SchedulerKind::Slots);
    let mut slots =
        log.map(|number| SlotLog::open(&Folder::log_of(&run.path, number, &record.name))).unwrap_or_default();
    let mut passes = Vec::new();
    let mut places: HashMap<usize, (usize, usize)> = HashMap::new();
    for (number, pass) in own.iter().enumerate() {
        let (first, rows) = run.requests_of(pass);
        let kept = leading_requests(rows, record, MAX_OUTPUT_TOKENS / own.len() as u64);
        places.extend(kept.iter().enumerate().map(|(position, row)| (first + row, (number, position))));
        let is_new_launch = number == 0 || launches[number] != launches[number - 1];
        passes.push(SourcePass {
            level: run.manifest.level(pass.level).map(|level| (level.case.clone(), level.label.clone())),
            settings: settings_of(Some(number)).0,
            is_fresh: is_new_launch || run.manifest.restarts || run.manifest.exclusive == Some(true),
            requests: observe(rows, &kept, first, record, &mut slots),
            probed: None,
        });
    }
    run.some_answers(places.keys().copied(), |position, events| {
        if let Some((pass, place)) = places.get(&position) {
            add_token_times(&mut passes[*pass].requests[*place], events);
        }
    })?;
    for pass in passes.iter_mut().zip(&own) {
        forget_times_after_last_arrival(pass.0, run.requests_of(pass.1).1, record);
    }
    run.spans(|pass, spans| {
        if let Some(number) = own.iter().position(|own| *own == pass) {
            let place = |id: &str| Some(places.get(&run.position_of(id)?)?.1);
            passes[number].probed = probed(spans, passes[number].requests.len(), place);
        }
    })?;
    let usual = own.iter().position(|pass| run.manifest.role(pass.level) == LevelRole::Speed);
    let (settings, mut assumed) = settings_of(usual.or((!own.is_empty()).then_some(0)));
    assumed.retain(|setting| was.iter().all(|given| given.setting != *setting));
    Ok(SourceEngine { record: record.clone(), settings, assumed, passes })
}

fn capacity_of(pass: &PassRow) -> Capacity {
    let PassRow { context_tokens, slots, block_tokens, kv_tokens, kv_pool, .. } = *pass;
    Capacity { context_tokens, slots, block_tokens, kv_tokens, kv_pool }
}

/// How the scheduler ended it. None if something else did.
fn end_of(row: &RequestRow, record: &EngineRecord) -> Option<End> {
    if row.is_ok() {
        let is_cut = row.is_short() && row.finish_reason.as_deref() == Some("length");
        return Some(if is_cut { End::Cut } else { End::Complete });
    }
    match record.guide.explain(row.error.as_deref()?)?.kind {
        ErrorKind::KvExhausted => Some(End::KvFull),
        ErrorKind::TooLong => Some(End::TooLong),
        _ => None,
    }
}

fn made_work(row: &RequestRow, record: &EngineRecord) -> bool {
    let has_run = row.output_tokens > Some(0) || row.outcome == Outcome::Cancelled || end_of(row, record).is_some();
    row.sent_ns.is_some() && row.prompt_tokens() > 0 && has_run
}

/// Positions in `rows`, by the time of sending.
fn leading_requests(rows: &[RequestRow], record: &EngineRecord, max_output_tokens: u64) -> Vec<usize> {
    let mut kept: Vec<usize> = (0..rows.len()).filter(|row| made_work(&rows[*row], record)).collect();
    kept.sort_by_key(|row| rows[*row].sent_ns);
    let mut tokens = 0;
    let fitting = kept.iter().take_while(|row| {
        tokens += u64::from(rows[**row].output_tokens.unwrap_or(0)) + 20;
        tokens <= max_output_tokens
    });
    let fitting = fitting.count();
    kept.truncate(fitting.max(1));
    kept
}

/// From then on, requests that are left out shared the engine.
fn forget_times_after_last_arrival(pass: &mut SourcePass, rows: &[RequestRow], record: &EngineRecord) {
    let is_whole = rows.iter().filter(|row| made_work(row, record)).count() == pass.requests.len();
    let Some(last) = pass.requests.last().map(|last| last.arrival).filter(|_| !is_whole) else { return };
    pass.requests.iter_mut().for_each(|request| request.token_times.retain(|(_, time)| *time <= last));
}

fn observe(
    rows: &[RequestRow],
    kept: &[usize],
    first_serial: usize,
    record: &EngineRecord,
    slots: &mut SlotLog,
) -> Vec<Observed> {
    let mut latest: HashMap<(Option<u32>, Option<u64>), (usize, Nanos)> = HashMap::new();
    let mut observed = Vec::new();
    for (position, number) in kept.iter().enumerate() {
        let row = &rows[*number];
        let (input, end) = (row.prompt_tokens(), end_of(row, record));
        let arrival = row.sent_ns.unwrap_or(row.due_ns);
        let output_tokens = row.output_tokens.unwrap_or(0);
        // The simulated scheduler must find for itself that a request is cut or fails.
        let output =
            if end.is_some_and(|end| end != End::Complete) { row.planned_output_tokens } else { output_tokens };
        // The lengths of text are estimates, which the server's count of the whole prompt corrects.
        let scale = row.estimated_input_tokens.map_or(1.0, |estimate| f64::from(input) / f64::from(estimate.max(1)));
        let pieces = prompt_pieces(row).map(|(content, tokens)| (content, (f64::from(tokens) * scale) as Tokens));
        let content = Content::new(pieces, input, (first_serial + number) as u64, row.answer_id.map(ContentId));
        let chain = row.user.map_or((None, row.session), |user| (Some(user), None));
        let earlier = (chain != (None, None)).then(|| latest.insert(chain, (position, row.last_seen()))).flatten();
        let after = earlier.filter(|(_, ended)| *ended <= arrival).map(|(earlier, ended)| (earlier, arrival - ended));
        let reported = row.first_token_ns.zip(row.server_prefill_ns).map(|(first, prefill)| first - prefill);
        let last = row.last_token_ns.zip(output_tokens.checked_sub(1)).filter(|(_, token)| *token > 0);
        let first = row.first_token_ns.filter(|_| !row.has_hidden_reasoning() && !row.model_load);
        // A request that was given up before its first token is taken to have waited until then.
        let waited_until = (end.is_none() && row.first_token_ns.is_none()).then(|| row.last_seen());
        observed.push(Observed {
            job: Job { id: position as u32, content, input, output: output.max(1), slot: slots.take_slot(row) },
            arrival,
            after,
            follows_any: row.user.is_some()
                && row.turn.unwrap_or(0) == 0
                && after.is_some_and(|(_, pause)| pause < BURST),
            began: reported.or(row.admitted_ns).or(waited_until),
            token_times: first
                .map(|time| (0, time))
                .into_iter()
                .chain(last.map(|(time, token)| (token, time)))
                .collect(),
            cached_tokens: row.cached_tokens,
            end,
            output_tokens,
        });
    }
    observed
}

/// Only if the events account for every token. An event of several tokens gives the time of its last one.
fn add_token_times(request: &mut Observed, events: &[TokenEvent]) {
    let in_events: u64 = events.iter().map(|event| u64::from(event.tokens)).sum();
    if in_events != u64::from(request.output_tokens) || request.time_of(0).is_none() {
        return;
    }
    request.token_times.truncate(1);
    let mut tokens: Tokens = 0;
    for (position, event) in events.iter().enumerate() {
        tokens += event.tokens;
        let is_last_of_read = events.get(position + 1).is_none_or(|next| !next.merged);
        if is_last_of_read && event.tokens > 0 && tokens > 1 {
            request.token_times.push((tokens - 1, event.time_ns));
        }
    }
}

/// None unless the scheduler was seen to take in every request that is in a batch.
fn probed(spans: &[Span], requests: usize, place: impl Fn(&str) -> Option<usize>) -> Option<ProbedPass> {
    let index = Index::new(spans);
    let batches = index.batches();
    let scheduler = batches.first().map(|batch| (batch.span.pid, batch.span.tid))?;
    let mut intakes: Vec<Option<Nanos>> = vec![None; requests];
    let mut preemptions = vec![0; requests];
    let mut slots: Vec<(Nanos, usize)> = Vec::new();
    for span in spans {
        let [id] = &span.request_ids[..] else { continue };
        let Some(request) = place(id) else { continue };
        if span.receives.is_some()
            && (span.pid, span.tid) == scheduler
            && matches!(span.stage, Work::Queue | Work::Schedule)
        {
            intakes[request] = Some(intakes[request].map_or(span.start_ns, |earlier| earlier.min(span.start_ns)));
        }
        preemptions[request] += u32::from(span.mark == Some(Mark::Preempted));
        let slot = span.value.filter(|_| span.mark == Some(Mark::Slot)).and_then(|slot| usize::try_from(slot).ok());
        slots.extend(slot.map(|slot| (span.start_ns, slot)));
    }
    let mut steps = Vec::new();
    for batch in &batches {
        let seats = batch.span.request_ids.iter().zip(&batch.span.tokens);
        let seats: Option<Vec<(u32, Tokens)>> = seats.map(|(id, tokens)| Some((place(id)? as u32, *tokens))).collect();
        let Some(mut seats) = seats else { break };
        if seats.iter().any(|(request, _)| intakes[*request as usize].is_none()) {
            return None;
        }
        seats.sort_unstable();
        let is_sampled = batch.span.sampling_start_ns.is_some();
        steps.push(ProbedStep { scheduled: batch.span.start_ns, end: batch.ran.end, is_sampled, batch: seats });
    }
    slots.sort_unstable();
    let mut first_uses: Vec<usize> = Vec::new();
    for (_, slot) in slots {
        if !first_uses.contains(&slot) {
            first_uses.push(slot);
        }
    }
    let mut intakes: Vec<(Nanos, usize)> =
        intakes.into_iter().zip(0..).filter_map(|(time, at)| Some((time?, at))).collect();
    intakes.sort_unstable();
    (!steps.is_empty()).then_some(ProbedPass { steps, intakes, slots: first_uses, preemptions })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_was_given_up_in_the_queue_does_not_run_before_that() {
        let (sent_ns, end_ns) = (Some(Nanos::secs(1)), Some(Nanos::secs(9)));
        let row = RequestRow {
            sent_ns,
            end_ns,
            input_tokens: Some(50),
            outcome: Outcome::Cancelled,
            ..RequestRow::default()
        };
        let observed = observe(&[row], &[0], 0, &EngineRecord::default(), &mut SlotLog::default());
        assert_eq!(observed[0].began, end_ns);
    }
}
