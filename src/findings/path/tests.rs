use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::hand_offs::HandOffs;
use super::*;
use crate::model::{Mark, Span, Work};
use crate::time::Nanos;

const HTTP: (u32, u32) = (1, 10);
const ENGINE: (u32, u32) = (2, 20);

fn span(name: &str, (pid, tid): (u32, u32), [start, end]: [i64; 2], stage: Work, ids: &str) -> Span {
    let request_ids = ids.split(' ').map(str::to_owned).collect();
    Span {
        name: name.into(),
        pid,
        tid,
        start_ns: Nanos(start),
        end_ns: Nanos(end),
        stage,
        request_ids,
        ..Span::default()
    }
}

fn batch(time: [i64; 2], ids: &str, prefill: &[u32]) -> Span {
    Span {
        mark: Some(Mark::Batch),
        tokens: prefill.iter().map(|tokens| *tokens.max(&1)).collect(),
        prefill_tokens: prefill.to_vec(),
        positions: vec![64; prefill.len()],
        ..span("forward", ENGINE, time, Work::Forward, ids)
    }
}

fn sends(channel: &str, span: Span) -> Span {
    Span { sends: Some(channel.into()), ..span }
}

fn receives(channel: &str, span: Span) -> Span {
    Span { receives: Some(channel.into()), ..span }
}

/// A token leaves the engine at `at`, is taken up 4 later, and has been written 2 after that.
fn token(waiting_since: i64, at: i64) -> [Span; 3] {
    [
        sends("results", span("emit", ENGINE, [at, at + 1], Work::HandOff, "a")),
        receives("results", span("wait", HTTP, [waiting_since, at + 4], Work::Wait, "a")),
        span("write", HTTP, [at + 4, at + 6], Work::Write, "a"),
    ]
}

/// IndexedRequest `a` gets three tokens. Between the last two, `b` is prefilled: first alone, then in a batch with `a`.
fn story() -> Vec<Span> {
    let mut spans = vec![
        span("handle", HTTP, [5, 1006], Work::Http, "a"),
        span("tokenize", HTTP, [10, 18], Work::Tokenize, "a"),
        sends("tasks", span("post", HTTP, [20, 22], Work::Queue, "a")),
        receives("tasks", span("take", ENGINE, [47, 50], Work::Schedule, "a")),
        batch([50, 150], "a", &[30]),
        batch([151, 200], "a", &[0]),
        batch([210, 700], "b", &[3000]),
        batch([700, 1000], "a b", &[0, 1000]),
    ];
    spans.extend([token(22, 150), token(156, 200), token(206, 1000)].concat());
    spans
}

const TIMES: ClientTimes =
    ClientTimes { sent: Nanos(0), tokens: &[Nanos(158), Nanos(208), Nanos(1008)], end: Nanos(1010) };

fn path_of_a(spans: &[Span]) -> RequestPath {
    Index::new(spans).path("a", TIMES).unwrap()
}

#[test]
fn every_moment_goes_to_one_stage() {
    let stages = path_of_a(&story()).stages;
    let times: Vec<_> = stages.stages.iter().map(|time| (time.stage, time.time_ns.0)).collect();
    let expected = [
        (RequestStage::Arrival, 5),
        (RequestStage::Http, 7),
        (RequestStage::Tokenize, 8),
        (RequestStage::Queue, 27),
        (RequestStage::Schedule, 3),
        (RequestStage::Prefill, 100),
        (RequestStage::Decode, 49),
        (RequestStage::Write, 4),
        (RequestStage::HandOff, 9),
        (RequestStage::BehindPrefill, 300),
        (RequestStage::BehindOthers, 490),
        (RequestStage::Delivery, 4),
        (RequestStage::Unaccounted, 4),
    ];
    assert_eq!(times, expected);
    let write = stages.stages.iter().find(|time| time.stage == RequestStage::Write).unwrap();
    assert_eq!(write.busy_ns, Nanos(6), "one write overlapped the next decode");
}

#[test]
fn time_that_no_probe_saw_stays_unaccounted() {
    let mut spans = story();
    spans.retain(|span| span.request_ids != ["b"]);
    assert_eq!(path_of_a(&spans).stages.time_in(RequestStage::Unaccounted), Nanos(494));
}

#[test]
fn repeated_calls_fold_into_one_line() {
    let calls = path_of_a(&story()).calls;
    let lines: Vec<_> =
        calls.iter().map(|call| (call.name.as_str(), call.depth, call.calls, call.total_ns.0)).collect();
    let start = [("handle", 0, 1, 1001), ("tokenize", 1, 1, 8), ("post", 1, 1, 2), ("take", 0, 1, 3)];
    assert_eq!(
        lines,
        [start, [("forward", 0, 3, 449), ("emit", 0, 3, 3), ("wait", 1, 3, 978), ("write", 1, 3, 6)]].concat()
    );
}

#[test]
fn hand_offs_keep_the_first_token_apart() {
    let HandOffs { first_token, steady } = path_of_a(&story()).hand_offs;
    let shown = |hand_off: &HandOff| (hand_off.through.clone(), hand_off.crosses, hand_off.count, hand_off.median_ns.0);
    let expected = |through: &str, count, time| (through.to_owned(), Boundary::Process, count, time);
    assert_eq!(
        first_token.iter().map(shown).collect::<Vec<_>>(),
        [expected("tasks", 1, 27), expected("results", 1, 4)]
    );
    assert_eq!(steady.iter().map(shown).collect::<Vec<_>>(), [expected("results", 2, 4)]);
}

#[test]
fn what_is_crossed_follows_from_where_the_calls_ran() {
    let crossed = |receiver| {
        let post = sends("q", span("post", HTTP, [0, 1], Work::Queue, "a"));
        let path = path_of_a(&[post, receives("q", span("take", receiver, [2, 3], Work::Schedule, "a"))]);
        path.hand_offs.first_token.first().map(|hand_off| hand_off.crosses)
    };
    assert_eq!([HTTP, (1, 11), ENGINE].map(crossed), [None, Some(Boundary::Thread), Some(Boundary::Process)]);
}

#[test]
fn a_stall_names_the_prefill_that_caused_it() {
    let stalls = path_of_a(&story()).stalls;
    assert_eq!((stalls[0].after_events, stalls[0].length_ns), (2, Nanos(800)));
    assert_eq!(stalls[0].prefills, [Prefill { request_id: "b".into(), tokens: 4000, time_ns: Nanos(790) }]);
    assert_eq!(stalls[0].stages[0], (RequestStage::BehindOthers, Nanos(490)));
}

#[test]
fn a_preemption_lasts_until_the_next_batch() {
    let mut spans = story();
    spans.push(Span { mark: Some(Mark::Preempted), ..span("preempt", ENGINE, [207, 208], Work::Schedule, "a") });
    let path = path_of_a(&spans);
    assert_eq!(path.stages.time_in(RequestStage::Preempted), Nanos(492));
    let counts = Decisions {
        preemptions: 1,
        batches: 3,
        batch_seats: 4,
        largest_batch: 2,
        companions: 1,
        ..Decisions::default()
    };
    assert_eq!(path.facts, Some(Decisions { cached_tokens: Some(64), prefill_tokens: 30, ..counts }));
}

#[test]
fn a_worker_behind_its_scheduler_runs_the_older_batch() {
    let scheduled = |time, prefill| Span { stage: Work::Schedule, ..batch(time, "a", &[prefill]) };
    let run = |time| span("run", (3, 30), time, Work::Forward, "a");
    let stages = path_of_a(&[scheduled([0, 1], 30), scheduled([2, 3], 0), run([10, 110]), run([110, 130])]).stages;
    assert_eq!([RequestStage::Prefill, RequestStage::Decode].map(|stage| stages.time_in(stage).0), [100, 20]);
}

fn scheduled(time: [i64; 2], ids: &str, prefill: u32) -> Span {
    Span { stage: Work::Schedule, ..batch(time, ids, &[prefill]) }
}

fn prefill_and_decode(spans: &[Span]) -> [i64; 2] {
    let stages = path_of_a(spans).stages;
    [RequestStage::Prefill, RequestStage::Decode].map(|stage| stages.time_in(stage).0)
}

/// The order of vLLM's `step_with_batch_queue` on one GPU: a prefill of 400, and two decodes of 10.
fn one_batch_ahead() -> Vec<Span> {
    let model = |name, time| span(name, ENGINE, time, Work::Forward, "a");
    vec![
        scheduled([0, 1], "a", 30),
        model("execute_model", [1, 3]),
        scheduled([3, 4], "a", 0),
        model("execute_model", [4, 6]),
        model("get_output", [6, 403]),
        scheduled([403, 404], "a", 0),
        model("execute_model", [404, 406]),
        model("get_output", [406, 413]),
        model("get_output", [414, 423]),
    ]
}

#[test]
fn a_wait_that_follows_the_start_of_the_next_batch_is_for_the_batch_before() {
    assert_eq!(prefill_and_decode(&one_batch_ahead()), [2 + 397, 2 + 2 + 7 + 9]);
}

#[test]
fn a_batch_that_was_started_early_runs_from_the_end_of_the_one_before() {
    let spans = one_batch_ahead();
    let runs: Vec<_> = Index::new(&spans).batches().iter().map(|batch| [batch.ran.start.0, batch.ran.end.0]).collect();
    assert_eq!(runs, [[1, 403], [403, 413], [413, 423]]);
}

#[test]
fn llama_cpp_waits_for_its_newest_batch_though_an_earlier_one_had_no_wait() {
    let wait = |time| span("llama_synchronize", ENGINE, time, Work::Forward, "a");
    let chunks = [batch([0, 2], "a", &[512]), batch([2, 4], "a", &[100]), wait([4, 300])];
    let decode = [batch([300, 302], "a", &[0]), wait([302, 310]), wait([310, 311])];
    assert_eq!(prefill_and_decode(&[chunks, decode].concat()), [300, 11]);
}

#[test]
fn the_batches_of_another_data_parallel_engine_do_not_hide_a_long_prefill() {
    let mut spans = one_batch_ahead();
    spans.extend((0..8).map(|_| Span { pid: 9, ..scheduled([5, 5], "b", 0) }));
    assert_eq!(prefill_and_decode(&spans), [399, 20]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn stages_add_up_whatever_the_spans_times(
        moves in prop::collection::vec((0..17usize, -50..1100i64, -50..1100i64), 0..17),
    ) {
        let mut spans = story();
        for (at, start, end) in moves {
            (spans[at].start_ns, spans[at].end_ns) = (Nanos(start), Nanos(end));
        }
        prop_assert_eq!(path_of_a(&spans).stages.stages.iter().map(|time| time.time_ns.0).sum::<i64>(), 1010);
    }
}
