//! Splits the time of a level's requests by what the client saw, and by the phases that the engine reports.

use std::collections::HashMap;

use super::decode_steps::DecodeSteps;
use super::prefill_starts;
use super::time_split::{Evidence, Part, TimeSplit, mean_over, time_ms};
use crate::error::Result;
use crate::findings::engine_level::EngineLevel;
use crate::findings::occupancy::Occupancy;
use crate::findings::path::{Interval, Partition};
use crate::findings::stats::median;
use crate::model::{RequestRow, Run, TokenEvent};
use crate::time::Nanos;

/// Tokens are read for this many stretches of each pass, each of this many consecutive requests.
const STRETCHES: usize = 8;
const STRETCH_REQUESTS: usize = 32;

/// Sums over the requests that count for latency.
#[derive(Default)]
struct Totals {
    waiting: Nanos,
    prefill: Nanos,
    streaming: Nanos,
    /// The part of `streaming` in which another request was in prefill.
    beside_prefill: Nanos,
    server: Nanos,
    later_tokens: u64,
    has_estimates: bool,
    /// Of the requests whose tokens were read: how many, and the tokens beyond one in their first events.
    first_events: (f64, f64),
    steps: DecodeSteps,
    /// Of each token that came while another request was in prefill.
    ms_beside_prefill: Vec<f64>,
}

/// What went on around the requests of one pass whose tokens are read.
struct Surroundings {
    engine_level: usize,
    prefills: PrefillTimes,
    streaming: Occupancy,
}

/// The times in which any request was in prefill, in order, each with the length of all before it.
struct PrefillTimes(Vec<(Interval, Nanos)>);

impl PrefillTimes {
    fn of(prefills: impl Iterator<Item = Interval>) -> PrefillTimes {
        let mut all = Partition::of(Interval { start: Nanos(i64::MIN / 2), end: Nanos::NEVER });
        all.claim(prefills.map(|prefill| (prefill, true)));
        let mut before = Nanos::ZERO;
        let mut times = Vec::new();
        for (prefill, _) in all.finish(false).into_iter().filter(|(_, is_prefill)| *is_prefill) {
            times.push((prefill, before));
            before = before + prefill.length();
        }
        PrefillTimes(times)
    }

    fn until(&self, time: Nanos) -> Nanos {
        let Some(last) = self.0.partition_point(|(prefill, _)| prefill.start < time).checked_sub(1) else {
            return Nanos::ZERO;
        };
        let (prefill, before) = self.0[last];
        before + (prefill.end.min(time) - prefill.start)
    }

    fn between(&self, start: Nanos, end: Nanos) -> Nanos {
        self.until(end) - self.until(start)
    }
}

/// In the order of `engine_levels`. None where no request counts.
pub fn read(run: &Run, engine_levels: &[&EngineLevel]) -> Result<Vec<Option<TimeSplit>>> {
    let mut totals: Vec<Totals> = engine_levels.iter().map(|_| Totals::default()).collect();
    let mut surroundings = Vec::new();
    let mut sampled = HashMap::new();
    for (position, engine_level) in engine_levels.iter().enumerate() {
        for (_, pass) in &engine_level.passes {
            let (first, requests) = run.requests_of(pass);
            let starts = prefill_starts::of(requests);
            totals[position].add_pass(requests, &starts);
            let stretches = stretches(requests);
            sampled.extend(stretches.iter().flatten().map(|at| (first + at, surroundings.len())));
            surroundings.push(Surroundings::of(position, requests, &starts, &stretches));
        }
    }
    run.some_answers(sampled.keys().copied(), |position, events| {
        if let Some(around) = sampled.get(&position).map(|pass| &surroundings[*pass]) {
            totals[around.engine_level].add_tokens(&run.requests[position], events, around);
        }
    })?;
    Ok(totals.into_iter().zip(engine_levels).map(|(totals, engine_level)| totals.split(engine_level)).collect())
}

/// Positions in `requests`, spread over the pass.
fn stretches(requests: &[RequestRow]) -> Vec<Vec<usize>> {
    let counted: Vec<usize> = (0..requests.len()).filter(|at| requests[*at].counts_for_latency()).collect();
    let parts = counted.chunks(counted.len().div_ceil(STRETCHES).max(1));
    parts.map(|part| part[..part.len().min(STRETCH_REQUESTS)].to_vec()).collect()
}

fn prefill_of((request, start): (&RequestRow, &Nanos)) -> Option<Interval> {
    Some(Interval { start: *start, end: request.first_token_ns? })
}

impl Surroundings {
    fn of(engine_level: usize, requests: &[RequestRow], starts: &[Nanos], stretches: &[Vec<usize>]) -> Surroundings {
        let time_of = |stretch: &Vec<usize>| {
            Some(requests[*stretch.first()?].due_ns..=stretch.iter().map(|at| requests[*at].last_seen()).max()?)
        };
        let times: Vec<_> = stretches.iter().filter_map(time_of).collect();
        let near =
            || requests.iter().zip(starts).filter(|(request, _)| times.iter().any(|time| request.overlaps(time)));
        let streams = near().filter_map(|(request, _)| Some((request.first_token_ns?, request.last_token_ns?, 1)));
        Surroundings {
            engine_level,
            prefills: PrefillTimes::of(near().filter_map(prefill_of)),
            streaming: Occupancy::new(streams),
        }
    }
}

impl Totals {
    fn add_pass(&mut self, requests: &[RequestRow], starts: &[Nanos]) {
        let prefills = PrefillTimes::of(requests.iter().zip(starts).filter_map(prefill_of));
        let before_prefill = |(request, start): (&RequestRow, &Nanos)| {
            request.first_token_ns.and(request.sent_ns).map(|sent| *start - sent)
        };
        // No request began sooner, so this much is the way to the engine and not its queue.
        let way_in = requests.iter().zip(starts).filter_map(before_prefill).min().unwrap_or_default();
        // Requests are in order of their due times.
        let mut earlier_end = None;
        for (at, (request, start)) in requests.iter().zip(starts).enumerate() {
            let is_next_due = requests.get(at + 1).is_some_and(|next| next.due_ns < *start);
            let was_alone = earlier_end <= request.sent_ns && !is_next_due;
            earlier_end = earlier_end.max(Some(request.last_seen()));
            let times = request.sent_ns.zip(request.first_token_ns).zip(request.last_token_ns);
            let Some(((sent, first), last)) = times.filter(|_| request.counts_for_latency()) else { continue };
            let waiting = if was_alone { Nanos::ZERO } else { *start - sent - way_in };
            self.waiting = self.waiting + waiting;
            self.prefill = self.prefill + (first - *start);
            self.streaming = self.streaming + (last - first);
            self.beside_prefill = self.beside_prefill + prefills.between(first, last);
            self.server = self.server + (*start - sent - waiting) + (request.last_seen() - last);
            self.later_tokens += u64::from(request.streamed_tokens().unwrap_or(0).saturating_sub(1));
            self.has_estimates |= !prefill_starts::is_reported(request);
        }
    }

    /// Events that came in one read are taken together, since they have one time.
    fn add_tokens(&mut self, request: &RequestRow, events: &[TokenEvent], around: &Surroundings) {
        let in_events: u64 = events.iter().map(|event| u64::from(event.tokens)).sum();
        let weight = f64::from(request.streamed_tokens().unwrap_or(0)) / in_events.max(1) as f64;
        let first_tokens = events.first().map_or(1.0, |first| weight * f64::from(first.tokens));
        self.first_events = (self.first_events.0 + 1.0, self.first_events.1 + (first_tokens - 1.0).max(0.0));
        let reads: Vec<&[TokenEvent]> = events.chunk_by(|_, later| later.merged).collect();
        for pair in reads.windows(2) {
            let (start, end) = (pair[0][0].time_ns, pair[1][0].time_ns);
            let tokens = weight * pair[1].iter().map(|event| f64::from(event.tokens)).sum::<f64>();
            if tokens == 0.0 {
                continue;
            }
            let gap = end - start;
            // The tokens of one step leave one after another, so a prefill that ended in the step before reaches in.
            if around.prefills.between(start, end) > gap.times(0.2) {
                self.ms_beside_prefill.push(gap.as_millis() / tokens);
            } else {
                self.steps.add(around.streaming.at(start + gap.times(0.5)) as usize, gap.as_millis(), tokens);
            }
        }
    }

    fn split(self, engine_level: &EngineLevel) -> Option<TimeSplit> {
        // Only what a token took beyond a plain step is charged to others' prefill, which may have run elsewhere.
        let plain_ms = self.steps.mean_ms().or_else(|| median(self.ms_beside_prefill));
        let requests = engine_level.measured().filter(|request| request.counts_for_latency()).count() as f64;
        let early_tokens = requests * self.first_events.1 / self.first_events.0.max(1.0);
        let plain_for = |tokens: f64| plain_ms.map(|ms| ms * tokens);
        let beyond_plain =
            plain_for(self.later_tokens as f64 - early_tokens).map_or(0.0, |plain| self.streaming.as_millis() - plain);
        let others_prefill = beyond_plain.min(self.beside_prefill.as_millis()).max(0.0);
        let mut before_first_event = [self.waiting, self.server, self.prefill].map(Nanos::as_millis);
        // Decode that came before the first event was taken for prefill, or where that is reported, for time before it.
        let mut early_decode = 0.0;
        for part in if self.has_estimates { [2, 1, 0] } else { [1, 0, 2] } {
            let moved = (plain_for(early_tokens).unwrap_or(0.0) - early_decode).min(before_first_event[part]).max(0.0);
            before_first_event[part] -= moved;
            early_decode += moved;
        }
        let [waiting, server, prefill] = before_first_event;
        let sums = [
            (Part::Waiting, waiting),
            (Part::Prefill, prefill),
            (Part::Decode, self.streaming.as_millis() - others_prefill + early_decode),
            (Part::OthersPrefill, others_prefill),
            (Part::Server, server),
        ];
        let evidence = if self.has_estimates { Evidence::Client } else { Evidence::Reported };
        let means = sums.map(|(part, sum)| (part, sum / requests));
        Some(TimeSplit::new(mean_over(engine_level, time_ms)?, evidence, &means, self.steps))
    }
}
