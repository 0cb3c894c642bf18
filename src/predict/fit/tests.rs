//! Fits to sources whose true costs are planted.

use super::{Fit, free_run};
use crate::model::{EngineRecord, KvPool, Routing, SchedulerKind, ServerSettings};
use crate::predict::source::{Observed, SourceEngine, SourcePass};
use crate::simulator::{Content, End, Event, Fleet, Job, Observer, Step};
use crate::time::Nanos;

const SETTINGS: ServerSettings = ServerSettings {
    scheduler: SchedulerKind::TokenBudget,
    slots: 64,
    batch_tokens: 2048,
    micro_batch_tokens: None,
    kv_tokens: 100_000,
    block_tokens: 16,
    kv_pool: KvPool::Unified,
    prefix_caching: true,
    host_cache_tokens: 0,
    replicas: 1,
    routing: Routing::LeastLoaded,
};

fn true_seconds(tokens: u32) -> f64 {
    0.01 + 2e-4 * f64::from(tokens)
}

struct Engine {
    requests: Vec<Observed>,
    /// How far into its step the timer of a prefill starts.
    timer_delay: Nanos,
}

impl Observer for Engine {
    fn step(&mut self, _: usize, start: Nanos, step: &Step) -> Nanos {
        let end = start + Nanos::from_secs(true_seconds(step.batch.iter().map(|seat| seat.tokens).sum()));
        for (job, _) in step.events.iter().filter(|(_, event)| matches!(event, Event::Began { .. })) {
            self.requests[*job as usize].began = Some(start + self.timer_delay);
        }
        for seat in step.batch.iter().filter(|seat| seat.yields_token) {
            let times = &mut self.requests[seat.job as usize].token_times;
            times.push((times.len() as u32, end));
        }
        end
    }
}

fn request(id: u32, seed: u32, arrival: Nanos) -> Observed {
    let input = 50 + (id + seed) * 137 % 400;
    Observed {
        job: Job { id, content: Content::new(std::iter::empty(), input, id.into(), None), input, output: 20 },
        arrival,
        after: None,
        began: None,
        token_times: Vec::new(),
        cached_tokens: None,
        end: Some(End::Complete),
        output_tokens: 20,
    }
}

/// `delay` is each request's way to the scheduler.
fn served(requests: Vec<Observed>, timer_delay: Nanos, delay: impl Fn(&Observed) -> Nanos) -> SourcePass {
    let mut engine = Engine { requests, timer_delay };
    let mut fleet = Fleet::new(SETTINGS);
    engine.requests.iter().for_each(|request| fleet.submit(request.arrival + delay(request), request.job.clone()));
    while fleet.next_time() < Nanos::NEVER {
        fleet.advance(&mut engine);
    }
    SourcePass { level: None, settings: SETTINGS, is_fresh: true, requests: engine.requests, probed: None }
}

fn fit_of(passes: Vec<SourcePass>) -> Fit {
    Fit::of(&SourceEngine { record: EngineRecord::default(), settings: SETTINGS, assumed: Vec::new(), passes }).unwrap()
}

#[test]
fn a_prefill_whose_start_is_reported_late_keeps_its_cost() {
    let requests = (0..100).map(|id| request(id, 0, Nanos::from_secs(0.15 * f64::from(id)))).collect();
    let fit = fit_of(vec![served(requests, Nanos::millis(7), |_| Nanos::ZERO)]);
    assert!(fit.record.errors.values().all(|error| error.abs() < 0.02), "{:?}", fit.record.errors);
    let fitted = fit.costs.whole_step_seconds(256);
    assert!((fitted / true_seconds(256) - 1.0).abs() < 0.02, "{fitted} {:?}", fit.record.errors);
}

#[test]
fn a_burst_waits_until_all_of_it_is_read_and_its_first_request_then_runs_alone() {
    let burst = |size: u32| {
        let requests = (0..size).map(|id| request(id, size, Nanos::ZERO)).collect();
        served(requests, Nanos::ZERO, |request| Nanos::millis(20 * i64::from(size)) + Nanos(request.job.id.into()))
    };
    let fit = fit_of([1, 2, 8, 16].map(burst).into());
    let unseen = burst(40);
    let simulated = free_run::play(&unseen, &mut Fleet::new(SETTINGS), &fit.costs, false, |_| {});
    for (real, simulated) in unseen.requests.iter().zip(simulated) {
        let ratio = simulated.first_token.unwrap().as_secs() / real.time_of(0).unwrap().as_secs();
        assert!((ratio - 1.0).abs() < 0.02, "request {}: {ratio}", real.job.id);
    }
}
