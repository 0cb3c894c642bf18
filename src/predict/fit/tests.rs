//! Fits to sources whose true costs are planted.

use super::{Fit, free_run};
use crate::model::{BatchShape, EngineRecord, Figure, KvPool, Routing, SchedulerKind, ServerSettings};
use crate::predict::source::{Observed, SourceEngine, SourcePass};
use crate::simulator::{Amount, Content, End, Event, Fleet, Job, Observer, Seat, Step, Totals, scheduler};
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
    seconds: fn(&Step) -> f64,
    token_spacing: Nanos,
    requests: Vec<Observed>,
    /// How far into its step the timer of a prefill starts.
    timer_delay: Nanos,
}

impl Observer for Engine {
    fn step(&mut self, _: usize, start: Nanos, step: &Step) -> Nanos {
        let end = start + Nanos::from_secs((self.seconds)(step));
        for (job, _) in step.events.iter().filter(|(_, event)| matches!(event, Event::Began { .. })) {
            self.requests[*job as usize].began = Some(start + self.timer_delay);
        }
        for (later, seat) in (0..).zip(step.batch.iter().rev().filter(|seat| seat.yields_token)) {
            let times = &mut self.requests[seat.job as usize].token_times;
            times.push((times.len() as u32, end - self.token_spacing.times(later.into())));
        }
        end
    }
}

fn request(id: u32, seed: u32, arrival: Nanos) -> Observed {
    let input = 50 + (id + seed) * 137 % 400;
    Observed {
        job: Job {
            id,
            content: Content::new(std::iter::empty(), input, id.into(), None),
            input,
            output: 20,
            slot: None,
        },
        arrival,
        after: None,
        follows_any: false,
        began: None,
        token_times: Vec::new(),
        cached_tokens: None,
        end: Some(End::Complete),
        output_tokens: 20,
    }
}

fn true_step_seconds(step: &Step) -> f64 {
    true_seconds(step.batch.iter().map(|seat| seat.tokens).sum())
}

/// `delay` is each request's way to the scheduler.
fn served(requests: Vec<Observed>, timer_delay: Nanos, delay: impl Fn(&Observed) -> Nanos) -> SourcePass {
    served_by(Engine { seconds: true_step_seconds, token_spacing: Nanos::ZERO, requests, timer_delay }, SETTINGS, delay)
}

fn served_by(mut engine: Engine, settings: ServerSettings, delay: impl Fn(&Observed) -> Nanos) -> SourcePass {
    let mut fleet = Fleet::new(settings);
    engine.requests.iter().for_each(|request| fleet.submit(request.arrival + delay(request), request.job.clone()));
    while fleet.next_time() < Nanos::NEVER {
        fleet.advance(&mut engine);
    }
    SourcePass { level: None, settings, is_fresh: true, requests: engine.requests, probed: None }
}

fn fit_of(passes: Vec<SourcePass>) -> Fit {
    let settings = passes[0].settings;
    Fit::of(&SourceEngine { record: EngineRecord::default(), settings, assumed: Vec::new(), passes }).unwrap()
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

#[test]
fn scattered_slots_and_tokens_written_one_by_one_do_not_bend_the_cost_of_a_forward_pass() {
    let settings = ServerSettings { scheduler: SchedulerKind::Slots, slots: 16, kv_pool: KvPool::Split, ..SETTINGS };
    let seconds = |step: &Step| {
        let tokens = step.batch.iter().filter(|seat| seat.yields_token).count() as f64;
        step.work.passes.iter().map(|size| true_seconds(*size)).sum::<f64>() + 4e-3 * tokens
    };
    let scattered = |id: u32| {
        let mut request = request(id, 0, Nanos::from_secs(0.41 * f64::from(id) + 0.013 * f64::from(id * id % 29)));
        request.job.slot = Some((id * id * 7 % 31 % 16) as u16);
        request
    };
    let requests = (0..200).map(scattered).collect();
    let engine = Engine { seconds, token_spacing: Nanos::millis(4), requests, timer_delay: Nanos::ZERO };
    let fit = fit_of(vec![served_by(engine, settings, |_| Nanos::ZERO)]);
    assert!((fit.costs.token_spacing.as_secs() / 4e-3 - 1.0).abs() < 0.02, "{:?}", fit.costs);
    let mut step = Step::default();
    (0..4).for_each(|job| step.add_seat(Seat { job, tokens: 1, position: 200, yields_token: true }));
    step.work.passes.push(4);
    let ratio = fit.costs.step(&step.work).as_secs() / seconds(&step);
    assert!((ratio - 1.0).abs() < 0.08, "{ratio} {:?}", fit.costs);
}

#[test]
fn the_wait_for_a_single_slot_is_no_cost_of_a_request() {
    let settings = ServerSettings { slots: 1, ..SETTINGS };
    let requests = (0..40).map(|id| request(id, 0, Nanos::millis(100 * i64::from(id)))).collect();
    let seconds = |step: &Step| true_seconds(step.batch[0].tokens);
    let engine = Engine { seconds, token_spacing: Nanos::ZERO, requests, timer_delay: Nanos::ZERO };
    let fit = fit_of(vec![served_by(engine, settings, |_| Nanos::ZERO)]);
    assert!(fit.record.errors.values().all(|error| error.abs() < 0.02), "{:?}", fit.record.errors);
}

#[test]
fn a_source_with_one_batch_size_does_not_claim_to_know_a_single_request() {
    let settings = ServerSettings { slots: 4, ..SETTINGS };
    let on_a_cpu: fn(&Step) -> f64 = |step| 2e-3 * step.batch.len() as f64;
    for (seconds, truth) in [(on_a_cpu, 2e-3), (|_| 8e-3, 8e-3)] {
        let requests = (0..200).map(|id| request(id, 0, Nanos::ZERO)).collect();
        let engine = Engine { seconds, token_spacing: Nanos::ZERO, requests, timer_delay: Nanos::ZERO };
        let fit = fit_of(vec![served_by(engine, settings, |_| Nanos::ZERO)]);
        let mut step = Step::default();
        step.add_seat(Seat { job: 0, tokens: 1, position: 200, yields_token: true });
        step.work.passes.push(1);
        let shortfall = fit.record.seen.shortfall(BatchShape::of(&step)).unwrap();
        let error = (fit.costs.step(&step.work).as_secs() / truth).ln().abs();
        let margin = fit.margin(&Totals { busy_seconds: 1.0, shortfall, ..Totals::default() }, settings.kv_pool);
        assert!(error < margin.of_all.min(0.8), "{error}");
    }
}

#[test]
fn compiling_for_a_new_batch_size_is_not_charged_to_a_size_that_repeats() {
    let seconds =
        |step: &Step| true_seconds(step.work.passes[0]) + 8e-3 * step.work.amounts[Amount::NewGraphs as usize];
    let requests = (0..600).map(|id| request(id * id % 601, 0, Nanos::millis(500 * i64::from(id))));
    let requests = (0..).zip(requests).map(|(id, it)| Observed { job: Job { id, ..it.job }, ..it }).collect();
    let engine = Engine { seconds, token_spacing: Nanos::ZERO, requests, timer_delay: Nanos::ZERO };
    let fit = fit_of(vec![served_by(engine, ServerSettings { prefix_caching: false, ..SETTINGS }, |_| Nanos::ZERO)]);
    let mut scheduler = scheduler(SETTINGS);
    for (id, truth) in [(0, true_seconds(100) + 8e-3), (1, true_seconds(100))] {
        let content = Content::new(std::iter::empty(), 100, id.into(), None);
        scheduler.add(Job { id, content, input: 100, output: 1, slot: None });
        let mut step = Step::default();
        scheduler.step(&mut step);
        let ratio = (fit.costs.request_overhead(100) + fit.costs.step(&step.work)).as_secs() / truth;
        assert!((ratio - 1.0).abs() < 0.03, "request {id}: {ratio} {:?}", fit.costs);
    }
}

#[test]
fn a_log_that_ends_halfway_does_not_show_the_slots() {
    let settings = ServerSettings { scheduler: SchedulerKind::Slots, slots: 4, kv_pool: KvPool::Split, ..SETTINGS };
    let hides_slots = |logged: u32| {
        let mut requests: Vec<Observed> = (0..20).map(|id| request(id, 0, Nanos::ZERO)).collect();
        requests.iter_mut().take(logged as usize).for_each(|request| request.job.slot = Some(0));
        let passes = vec![SourcePass { level: None, settings, is_fresh: true, requests, probed: None }];
        SourceEngine { record: EngineRecord::default(), settings, assumed: Vec::new(), passes }.hides_slots()
    };
    assert_eq!([0, 10, 19, 20].map(hides_slots), [true, true, false, false]);
}

#[test]
fn a_closed_loop_whose_burst_was_taken_in_reverse_keeps_its_queue_when_it_is_simulated() {
    let settings = ServerSettings { slots: 1, ..SETTINGS };
    let service = Nanos::from_secs(true_seconds(100) + 19.0 * true_seconds(1));
    let of_a_user = |id: u32| {
        let after =
            id.checked_sub(10).map(|ended| ((if ended < 10 { 9 - ended } else { ended }) as usize, Nanos(1000)));
        let arrival = after.map_or(Nanos::ZERO, |_| service.times(f64::from(id - 9)) + Nanos(1000));
        let request = request(id, 0, arrival);
        let job = Job { content: Content::new(std::iter::empty(), 100, id.into(), None), input: 100, ..request.job };
        Observed { job, after, follows_any: after.is_some(), ..request }
    };
    let seconds = |step: &Step| true_seconds(step.batch[0].tokens);
    let requests = (0..14).map(of_a_user).collect();
    let engine = Engine { seconds, token_spacing: Nanos::ZERO, requests, timer_delay: Nanos::ZERO };
    let fit = fit_of(vec![served_by(engine, settings, |request| Nanos(20 - i64::from(request.job.id)))]);
    assert!(fit.record.errors[&Figure::TtftMeanMs].abs() < 0.02, "{:?}", fit.record.errors);
    assert!(fit.record.pass_errors[&Figure::TtftP99Ms] < 0.02, "{:?}", fit.record.pass_errors);
}

#[test]
fn attention_over_a_whole_slot_has_its_own_cost_only_if_the_source_shows_it() {
    let settings = ServerSettings {
        scheduler: SchedulerKind::Slots,
        slots: 1,
        block_tokens: 256,
        kv_pool: KvPool::Split,
        ..SETTINGS
    };
    let seconds = |step: &Step| {
        let [pairs, strided] = [Amount::ScannedPairs, Amount::StridedPairs].map(|it| step.work.amounts[it as usize]);
        true_seconds(step.batch[0].tokens) + 4e-7 * pairs + 2e-7 * strided
    };
    for (kv_tokens, saving) in [(768, 1.0 / 3.0), (4096, 0.0)] {
        let longer = |id: u32| {
            let request = request(id, 0, Nanos::secs(id.into()));
            let input = 20 + id * 137 % 720;
            let content = Content::new(std::iter::empty(), input, id.into(), None);
            Observed { job: Job { content, input, ..request.job }, ..request }
        };
        let requests = (0..200).map(longer).collect();
        let engine = Engine { seconds, token_spacing: Nanos::ZERO, requests, timer_delay: Nanos::ZERO };
        let fit = fit_of(vec![served_by(engine, ServerSettings { kv_tokens, ..settings }, |_| Nanos::ZERO)]);
        let [pairs, strided] =
            [Amount::ScannedPairs, Amount::StridedPairs].map(|it| fit.costs.coefficients[it as usize]);
        assert!((strided / (pairs + strided) - saving).abs() < 0.05, "{kv_tokens}: {pairs} {strided}");
    }
}

#[test]
fn prompts_of_one_length_are_charged_by_the_token_and_other_lengths_get_a_wider_margin() {
    let of_one_length = |id: u32| {
        let request = request(id, 0, Nanos::secs(id.into()));
        let content = Content::new(std::iter::empty(), 1000, id.into(), None);
        Observed { job: Job { content, input: 1000, ..request.job }, ..request }
    };
    let fit = fit_of(vec![served((0..40).map(of_one_length).collect(), Nanos::ZERO, |_| Nanos::ZERO)]);
    let mut scheduler = scheduler(SETTINGS);
    let content = Content::new(std::iter::empty(), 100, 0, None);
    scheduler.add(Job { id: 0, content, input: 100, output: 1, slot: None });
    let mut step = Step::default();
    scheduler.step(&mut step);
    let ratio = (fit.costs.request_overhead(100) + fit.costs.step(&step.work)).as_secs() / true_seconds(100);
    assert!((0.7..1.3).contains(&ratio), "{ratio} {:?}", fit.costs);
    let distances = [100, 1100, 2000].map(|tokens| fit.record.seen.prompt_distance(tokens));
    assert_eq!(distances, [Some(10f64.ln()), None, Some(2f64.ln())]);
    let of_many_lengths = (0..40).map(|id| request(id, 0, Nanos::secs(id.into()))).collect();
    let fit = fit_of(vec![served(of_many_lengths, Nanos::ZERO, |_| Nanos::ZERO)]);
    assert_eq!(fit.record.seen.prompt_distance(10), None);
}

#[test]
fn requests_that_began_together_on_an_idle_engine_are_fitted_as_one_step() {
    let in_fours = |id: u32| request(id, 0, Nanos::secs((id / 4).into()) + Nanos::millis((id % 4).into()));
    let until_the_last = |request: &Observed| Nanos::millis((3 - request.job.id % 4).into());
    let mut pass = served((0..80).map(in_fours).collect(), Nanos::ZERO, until_the_last);
    for request in &mut pass.requests {
        request.began = request.began.map(|began| began + Nanos(300_000 * i64::from(request.job.id % 4)));
    }
    let fit = fit_of(vec![pass]);
    let ratio = fit.costs.whole_step_seconds(1000) / true_seconds(1000);
    assert!(fit.record.seen.largest.tokens > 1100 && (ratio - 1.0).abs() < 0.05, "{ratio} {:?}", fit.record.seen);
}

#[test]
fn short_prefills_may_be_faster_with_an_emptier_host_cache_than_the_sources_and_slower_with_a_fuller() {
    let settings = ServerSettings {
        scheduler: SchedulerKind::Slots,
        slots: 1,
        kv_pool: KvPool::Split,
        host_cache_tokens: 1 << 30,
        ..SETTINGS
    };
    // Each of 201 requests lists the prompts before it, which is 100 on average.
    let requests = (0..201).map(|id| request(id, 0, Nanos::secs(id.into()))).collect();
    let engine = Engine { seconds: true_step_seconds, token_spacing: Nanos::ZERO, requests, timer_delay: Nanos::ZERO };
    let fit = fit_of(vec![served_by(engine, settings, |_| Nanos::ZERO)]);
    let cases =
        [(100.0, 0.004, [1.0, 1.0]), (0.0, 0.004, [0.5, 1.0]), (300.0, 0.004, [1.0, 2.0]), (0.0, 1.0, [1.0, 1.0])];
    for (listed_prompts, prefill_seconds, expected) in cases {
        let totals = Totals { prompts: 1, listed_prompts, prefill_seconds, ..Totals::default() };
        let margin = fit.margin(&totals, KvPool::Split);
        let ends = [-1.0, 1.0].map(|shift| (100.0 * margin.times(shift).one_sided.exp()).round() / 100.0);
        assert_eq!(ends, expected, "{listed_prompts} prompts in {prefill_seconds} s");
    }
}

#[test]
fn logging_the_host_cache_may_come_after_the_first_token() {
    let requests = (0..40).map(|id| request(id, 0, Nanos::secs(id.into()))).collect();
    let mut fit = fit_of(vec![served(requests, Nanos::ZERO, |_| Nanos::ZERO)]);
    fit.costs.coefficients[Amount::LoggedPrompts as usize] = 1e-5;
    // That is 6 ms for each request, which has three tokens after its first.
    let totals = Totals { prompts: 2, output_tokens: 8, listed_prompts: 1200.0, ..Totals::default() };
    let widened = |figure| {
        let (low, high) = fit.with_late_logging(figure, (10.0, 20.0), &totals);
        (low.round(), high.round())
    };
    let figures = [Figure::TtftMeanMs, Figure::TpotMeanMs, Figure::OutputTokensPerS];
    assert_eq!(figures.map(widened), [(4.0, 20.0), (10.0, 22.0), (10.0, 20.0)]);
}
