//! The schedulers on cases that are small enough to work out by hand. `tests/cli/predict/real.rs` sets them beside the
//! real ones.

use super::step::Scheduler;
use super::{Amount, Content, End, Event, Job, Leftovers, Step, scheduler};
use crate::model::{ContentId, KvPool, Routing, SchedulerKind, ServerSettings, Tokens};

const BLOCKS: ServerSettings = ServerSettings {
    scheduler: SchedulerKind::TokenBudget,
    slots: 8,
    batch_tokens: 100,
    micro_batch_tokens: None,
    kv_tokens: 1000,
    block_tokens: 10,
    kv_pool: KvPool::Unified,
    prefix_caching: true,
    host_cache_tokens: 0,
    replicas: 1,
    routing: Routing::LeastLoaded,
};

const SLOTS: ServerSettings = ServerSettings {
    scheduler: SchedulerKind::Slots,
    slots: 2,
    batch_tokens: 512,
    micro_batch_tokens: Some(512),
    kv_tokens: 512,
    block_tokens: 256,
    kv_pool: KvPool::Split,
    ..BLOCKS
};

/// Its first `shared.1` tokens are those of the group `shared.0`.
fn job(id: u32, shared: (u64, Tokens), input: Tokens, output: Tokens) -> Job {
    let content = Content::new([(ContentId(shared.0), shared.1)].into_iter(), input, id.into(), None);
    Job { id, content, input, output, slot: None }
}

/// Adds the jobs at once, and gives every step until all have ended.
fn serve(scheduler: &mut dyn Scheduler, jobs: impl IntoIterator<Item = Job>) -> Vec<Step> {
    let mut open = jobs.into_iter().map(|job| scheduler.add(job)).count();
    let mut steps = Vec::new();
    while open > 0 {
        let mut step = Step::default();
        scheduler.step(&mut step);
        open -= step.events.iter().filter(|(_, event)| matches!(event, Event::Ended(_))).count();
        steps.push(step);
    }
    steps
}

fn batches(steps: &[Step]) -> Vec<Vec<(u32, Tokens)>> {
    steps.iter().map(|step| step.batch.iter().map(|seat| (seat.job, seat.tokens)).collect()).collect()
}

fn events(steps: &[Step]) -> Vec<(u32, Event)> {
    steps.iter().flat_map(|step| step.events.clone()).collect()
}

fn cached(scheduler: &mut dyn Scheduler, job: Job) -> Tokens {
    match serve(scheduler, [job])[0].events[0].1 {
        Event::Began { cached_tokens } => cached_tokens,
        other => panic!("{other:?}"),
    }
}

#[test]
fn running_requests_take_the_budget_first_and_a_long_prompt_is_chunked() {
    let steps = serve(&mut *scheduler(BLOCKS), [job(0, (0, 0), 30, 3), job(1, (0, 0), 200, 2)]);
    assert_eq!(batches(&steps), [vec![(0, 30), (1, 70)], vec![(0, 1), (1, 99)], vec![(0, 1), (1, 31)], vec![(1, 1)]]);
}

#[test]
fn whole_blocks_are_reused_and_the_end_of_the_oldest_prompt_is_evicted_first() {
    let mut engine = scheduler(ServerSettings { kv_tokens: 100, ..BLOCKS });
    assert_eq!(cached(&mut *engine, job(0, (1, 60), 60, 1)), 0);
    assert_eq!(cached(&mut *engine, job(1, (1, 60), 60, 1)), 50, "the last token is always computed");
    assert_eq!(cached(&mut *engine, job(2, (1, 37), 39, 1)), 30);
    // Three blocks hold nothing. After them go the two copies of the sixth block, and the fifth.
    assert_eq!(cached(&mut *engine, job(3, (2, 60), 60, 1)), 0);
    assert_eq!(cached(&mut *engine, job(4, (1, 60), 60, 1)), 40);
}

#[test]
fn the_last_request_is_preempted_and_goes_on_from_its_cached_blocks() {
    let steps = serve(
        &mut *scheduler(ServerSettings { kv_tokens: 60, ..BLOCKS }),
        [job(0, (0, 0), 28, 10), job(1, (0, 0), 28, 10)],
    );
    assert_eq!(steps[3].events, [(1, Event::Preempted)], "both need a fourth block for their 31st token");
    // The first took the second's third block. It has 28 + 3 tokens, of which 20 are still cached.
    assert_eq!(batches(&steps)[9..11], [vec![(0, 1)], vec![(1, 11)]]);
    assert_eq!(steps.len(), 17);
}

#[test]
fn a_slot_cuts_an_answer_at_its_end_and_refuses_a_prompt_that_fills_it() {
    let steps = serve(&mut *scheduler(SLOTS), [job(0, (0, 0), 250, 100), job(1, (0, 0), 256, 1)]);
    assert_eq!(steps.len(), 6);
    assert!(
        events(&steps).contains(&(0, Event::Ended(End::Cut)))
            && events(&steps).contains(&(1, Event::Ended(End::TooLong)))
    );
}

#[test]
fn a_full_unified_pool_fails_every_running_request_and_then_serves_the_deferred() {
    let jobs = [job(0, (0, 0), 250, 100), job(1, (0, 0), 250, 100), job(2, (0, 0), 250, 2)];
    let steps = serve(&mut *scheduler(ServerSettings { kv_pool: KvPool::Unified, ..SLOTS }), jobs);
    let ends: Vec<_> = events(&steps).into_iter().filter(|(_, event)| matches!(event, Event::Ended(_))).collect();
    assert_eq!(
        ends,
        [(1, End::KvFull), (0, End::KvFull), (2, End::Complete)].map(|(job, end)| (job, Event::Ended(end)))
    );
    assert_eq!(steps.iter().position(|step| step.batch.is_empty()), Some(7), "500 cells, and then 2 for each step");
}

#[test]
fn a_prompt_that_left_its_slot_comes_back_only_from_the_host_cache() {
    for (host_cache_tokens, expected) in [(0, 0), (1000, 99), (150, 0)] {
        let mut engine = scheduler(ServerSettings { host_cache_tokens, ..SLOTS });
        for group in 1..=4 {
            assert_eq!(cached(&mut *engine, job(group, (group.into(), 100), 100, 1)), 0);
        }
        assert_eq!(cached(&mut *engine, job(5, (4, 50), 100, 1)), 50, "from its slot");
        assert_eq!(cached(&mut *engine, job(6, (1, 100), 100, 1)), expected, "{host_cache_tokens}");
    }
}

#[test]
fn a_split_pool_takes_a_forward_pass_for_each_run_of_slots_and_a_unified_one_reads_every_cell() {
    let jobs = || [job(0, (0, 0), 100, 3), job(1, (0, 0), 10, 1), job(2, (0, 0), 200, 3)];
    let split = serve(&mut *scheduler(ServerSettings { slots: 3, kv_tokens: 768, ..SLOTS }), jobs());
    assert_eq!((&split[0].work.passes[..], &split[1].work.passes[..]), (&[30, 190, 90][..], &[1, 1][..]));
    let unified =
        serve(&mut *scheduler(ServerSettings { slots: 3, kv_tokens: 768, kv_pool: KvPool::Unified, ..SLOTS }), jobs());
    assert_eq!((&unified[0].work.passes[..], &unified[1].work.passes[..]), (&[310][..], &[2][..]));
    let pairs = |step: &Step| {
        step.work.amounts[Amount::ScannedCells as usize] + step.work.amounts[Amount::ScannedPairs as usize]
    };
    assert_eq!((pairs(&split[1]), pairs(&unified[1])), (2.0 * 256.0, 2.0 * 512.0));
    let graphs = |steps: &[Step]| Vec::from_iter(steps.iter().map(|it| it.work.amounts[Amount::NewGraphs as usize]));
    assert_eq!((graphs(&split), graphs(&unified)), (vec![3.0, 2.0, 2.0], vec![1.0, 1.0, 0.0]));
}

#[test]
fn a_token_wakes_every_open_request_and_a_new_request_lists_the_host_cache() {
    let jobs = (0..5).map(|id| job(id, (id.into(), 10), 10, 1));
    let steps = serve(&mut *scheduler(ServerSettings { host_cache_tokens: 1000, ..SLOTS }), jobs);
    let of = |amount: Amount| Vec::from_iter(steps.iter().map(|step| step.work.amounts[amount as usize]));
    assert_eq!(of(Amount::Wakeups), [2.0 * 5.0, 2.0 * 3.0, 1.0]);
    assert_eq!(of(Amount::ListedPrompts), [0.0, 1.0 + 2.0, 3.0]);
}

#[test]
fn a_request_takes_the_slot_that_it_really_had_if_that_is_idle() {
    let passes = |slots: [u16; 2]| {
        let jobs = [0, 1].map(|id| Job { slot: Some(slots[id as usize]), ..job(id, (0, 0), 10, 1) });
        serve(&mut *scheduler(ServerSettings { slots: 4, kv_tokens: 1024, ..SLOTS }), jobs)[0].work.passes.clone()
    };
    assert_eq!([passes([0, 2]), passes([0, 1]), passes([3, 3]), passes([9, 9])], [&[10, 10][..], &[20], &[20], &[20]]);
}

#[test]
fn an_engine_that_starts_with_the_leftovers_of_another_does_the_same_work_as_that() {
    let settings = ServerSettings { slots: 4, kv_tokens: 1024, host_cache_tokens: 1000, ..SLOTS };
    let mut used = scheduler(settings);
    serve(&mut *used, [(0, 5), (1, 9), (2, 6), (3, 7), (4, 3), (5, 8)].map(|(id, output)| job(id, (0, 0), 20, output)));
    let leftovers = used.leftovers();
    assert_eq!(leftovers.saved, [24, 25]);
    let mut resumed = scheduler(settings);
    resumed.start_with(&leftovers);
    let work = |engine: &mut dyn Scheduler| {
        let first = serve(engine, [job(6, (0, 0), 10, 2), job(7, (0, 0), 10, 2)]).remove(0).work;
        (first.passes, [Amount::CopiedTokens, Amount::ListedPrompts].map(|amount| first.amounts[amount as usize]))
    };
    let expected = (vec![10, 10], [26.0 + 22.0, 3.0 + 4.0]);
    assert_eq!([work(&mut *used), work(&mut *resumed)], [expected.clone(), expected]);
    assert_eq!(work(&mut *scheduler(settings)), (vec![20], [0.0, 0.0]));

    let mut smaller = scheduler(ServerSettings { slots: 1, host_cache_tokens: 30, ..settings });
    smaller.start_with(&leftovers);
    assert_eq!(smaller.leftovers(), Leftovers { slots: vec![(0, 26)], saved: vec![25] });
}
