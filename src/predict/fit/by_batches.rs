//! Plays the arrivals that probes saw through the simulated scheduler, step for step beside the real one. Where both
//! made the same batch, the real step's length is a timing of that batch.

use super::timings::Timings;
use crate::model::{Agreement, Tokens};
use crate::predict::source::{ProbedPass, SourcePass};
use crate::simulator::costs::{PROMPT_TOKEN, REQUEST, TERMS, add_terms};
use crate::simulator::{End, Event, Job, Leftovers, Step, scheduler};
use crate::time::Nanos;

/// What the simulated scheduler did with one request.
#[derive(Clone, Default)]
struct Fate {
    cached_tokens: Option<Tokens>,
    preemptions: u32,
    output_tokens: Tokens,
    end: Option<End>,
    /// When it was taken in by an idle engine.
    idle_intake: Option<Nanos>,
}

/// `timings` is left out to compare alone. The scheduler must then choose each slot for itself.
pub fn follow(pass: &SourcePass, probed: &ProbedPass, mut timings: Option<&mut Timings>) -> Agreement {
    let mut scheduler = scheduler(pass.settings);
    scheduler.start_with(&Leftovers { slots: probed.slots.iter().map(|slot| (*slot, 0)).collect(), saved: Vec::new() });
    let mut fates = vec![Fate::default(); pass.requests.len()];
    let mut intakes = probed.intakes.iter().copied().peekable();
    let mut agreement = Agreement { steps: probed.steps.len() as u64, ..Agreement::default() };
    let mut open = 0;
    let mut step = Step::default();
    let mut start = Nanos::ZERO;
    let mut follows_sampling = false;
    // After the last real step, the scheduler may still refuse or fail requests.
    for real in probed.steps.iter().map(Some).chain([None]) {
        let scheduled = real.map_or(Nanos::NEVER, |real| real.scheduled);
        step.clear();
        while step.batch.is_empty() {
            // A step without a batch, which only ends requests, is not seen. So it comes before later arrivals if it can.
            let is_failing = open > 0 && scheduler.is_about_to_fail();
            while let Some((time, request)) = intakes.next_if(|(time, _)| *time <= scheduled && !is_failing) {
                if open == 0 {
                    fates[request].idle_intake = Some(time);
                    start = time;
                }
                open += 1;
                let job = &pass.requests[request].job;
                scheduler.add(Job { slot: job.slot.filter(|_| timings.is_some()), ..job.clone() });
            }
            if open == 0 {
                break;
            }
            step.clear();
            scheduler.step(&mut step);
            if real.is_none() && !step.batch.is_empty() {
                break;
            }
            open -= record(&step, &mut fates);
        }
        let Some(real) = real else { break };
        let mut batch: Vec<(u32, Tokens)> = step.batch.iter().map(|seat| (seat.job, seat.tokens)).collect();
        batch.sort_unstable();
        agreement.same_steps += u64::from(batch == real.batch);
        if let Some(timings) =
            timings.as_deref_mut().filter(|_| batch == real.batch && !real.is_sampled && !follows_sampling)
        {
            let mut terms = [0.0; TERMS];
            add_terms(&step.work, &mut terms);
            timings.add(terms, real.end - start, real.end);
            timings.shapes.add(&step);
            add_overheads(pass, &step, &fates, real.end, timings);
        }
        follows_sampling = real.is_sampled;
        start = real.end;
    }
    for ((request, fate), preemptions) in pass.requests.iter().zip(&fates).zip(&probed.preemptions) {
        let Some(end) = request.end else { continue };
        let has_same_cache = request.cached_tokens.is_none_or(|cached| fate.cached_tokens == Some(cached));
        let is_same =
            (fate.end, fate.output_tokens, fate.preemptions) == (Some(end), request.output_tokens, *preemptions);
        agreement.requests += 1;
        agreement.same_requests += u64::from(is_same && has_same_cache);
        agreement.cached_tokens += u64::from(request.cached_tokens.unwrap_or(0));
        agreement.preemptions += u64::from(*preemptions);
        agreement.cut += u64::from(end == End::Cut);
        agreement.failed += u64::from(matches!(end, End::KvFull | End::TooLong));
    }
    agreement
}

/// Returns how many requests ended.
fn record(step: &Step, fates: &mut [Fate]) -> usize {
    for seat in &step.batch {
        fates[seat.job as usize].output_tokens += Tokens::from(seat.yields_token);
    }
    let mut ended = 0;
    for (job, event) in &step.events {
        let fate = &mut fates[*job as usize];
        match event {
            Event::Began { cached_tokens } => fate.cached_tokens = Some(*cached_tokens),
            Event::Preempted => fate.preemptions += 1,
            Event::Ended(end) => {
                fate.end = Some(*end);
                ended += 1;
            }
        }
    }
    ended
}

/// A request that met an idle engine shows the way to the scheduler, and its first token the way back.
fn add_overheads(pass: &SourcePass, step: &Step, fates: &[Fate], end: Nanos, timings: &mut Timings) {
    for seat in step.batch.iter().filter(|seat| seat.yields_token && fates[seat.job as usize].output_tokens == 1) {
        let request = &pass.requests[seat.job as usize];
        let Some((intake, first_token)) = fates[seat.job as usize].idle_intake.zip(request.time_of(0)) else {
            continue;
        };
        let mut terms = [0.0; TERMS];
        terms[REQUEST] = 1.0;
        terms[PROMPT_TOKEN] = request.job.input.into();
        let in_burst = timings.rough.burst.unwrap_or_default().delay(pass.burst_of(request).len());
        timings.add(terms, (intake - request.arrival - in_burst) + (first_token - end), end);
    }
}

impl Agreement {
    pub fn add(&mut self, other: Agreement) {
        self.steps += other.steps;
        self.same_steps += other.same_steps;
        self.requests += other.requests;
        self.same_requests += other.same_requests;
        self.cached_tokens += other.cached_tokens;
        self.preemptions += other.preemptions;
        self.cut += other.cut;
        self.failed += other.failed;
    }
}
