//! Fits to sources whose true costs are planted.

use super::Fit;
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

/// It starts the timer of a prefill only some way into the step.
struct Engine(Vec<Observed>);

impl Observer for Engine {
    fn step(&mut self, _: usize, start: Nanos, step: &Step) -> Nanos {
        let end = start + Nanos::from_secs(true_seconds(step.batch.iter().map(|seat| seat.tokens).sum()));
        for (job, _) in step.events.iter().filter(|(_, event)| matches!(event, Event::Began { .. })) {
            self.0[*job as usize].began = Some(start + Nanos::from_secs(0.007));
        }
        for seat in step.batch.iter().filter(|seat| seat.yields_token) {
            let times = &mut self.0[seat.job as usize].token_times;
            times.push((times.len() as u32, end));
        }
        end
    }
}

#[test]
fn a_prefill_whose_start_is_reported_late_keeps_its_cost() {
    let request = |id: u32| Observed {
        job: {
            let input = 50 + id * 137 % 400;
            Job { id, content: Content::new(std::iter::empty(), input, id.into(), None), input, output: 20 }
        },
        arrival: Nanos::from_secs(0.15 * f64::from(id)),
        after: None,
        began: None,
        token_times: Vec::new(),
        cached_tokens: None,
        end: Some(End::Complete),
        output_tokens: 20,
    };
    let mut engine = Engine((0..100).map(request).collect());
    let mut fleet = Fleet::new(SETTINGS);
    engine.0.iter().for_each(|request| fleet.submit(request.arrival, request.job.clone()));
    while fleet.next_time() < Nanos::NEVER {
        fleet.advance(&mut engine);
    }
    let pass = SourcePass { level: None, settings: SETTINGS, is_fresh: true, requests: engine.0, probed: None };
    let source =
        SourceEngine { record: EngineRecord::default(), settings: SETTINGS, assumed: Vec::new(), passes: vec![pass] };
    let fit = Fit::of(&source).unwrap();
    assert!(fit.record.errors.values().all(|error| error.abs() < 0.02), "{:?}", fit.record.errors);
    let fitted = fit.costs.whole_step_seconds(256);
    assert!((fitted / true_seconds(256) - 1.0).abs() < 0.02, "{fitted} {:?}", fit.record.errors);
}
