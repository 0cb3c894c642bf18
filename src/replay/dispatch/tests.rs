//! The dispatcher on a virtual clock. All times are in milliseconds from the start of the pass.

use std::collections::BTreeMap;

use super::{Dispatcher, Lookahead, Next, PassSessions, Release};
use crate::model::{Outcome, Phase, Shard};
use crate::plan::{Level, Pass, Recorded};
use crate::time::Nanos;
use crate::workload::Suite;
use crate::workload::recording::Recording;

/// Not zero, so that a time which does not count from the start shows.
const START: Nanos = Nanos::secs(7);

/// Longer than any pass here.
const HANG: i64 = 1_000_000;

fn pass_of(workload: &str) -> Pass {
    let workload = Suite::parse(workload).unwrap().cases.remove(0);
    let recorded = workload.recording.as_ref().map(|settings| {
        let recording = Recording::open(settings).unwrap();
        Recorded::new(recording, settings, 0).unwrap()
    });
    let level = Level::sweep(workload, recorded).remove(0);
    Pass { level, ordinal: 0, repeat: 0, run_salt: 0, shard: Shard::WHOLE }
}

fn synthetic(keys: &str) -> Pass {
    pass_of(&format!("lengths = {{ input = 8, output = 4 }}\n{keys}"))
}

fn constant_rate(rate: u32, keys: &str) -> Pass {
    synthetic(&format!("arrival = {{ process = 'constant', rate = {rate} }}\n{keys}"))
}

fn millis(time: Nanos) -> i64 {
    let nanos = (time - START).0;
    assert_eq!(nanos % 1_000_000, 0, "{nanos} ns is not a whole millisecond");
    nanos / 1_000_000
}

#[derive(Debug, PartialEq)]
struct Sent {
    due: i64,
    index: i64,
    phase: Phase,
    user: Option<u32>,
    pause_after: Option<Nanos>,
}

struct Played {
    /// In order of due time.
    sent: Vec<Sent>,
    end: i64,
    /// Sent, and still open at the end.
    cancelled: usize,
    dispatcher: Dispatcher<()>,
}

impl Played {
    fn due_where(&self, applies: impl Fn(&Sent) -> bool) -> Vec<i64> {
        self.sent.iter().filter(|sent| applies(sent)).map(|sent| sent.due).collect()
    }

    fn due(&self) -> Vec<i64> {
        self.due_where(|_| true)
    }

    fn due_in(&self, phase: Phase) -> Vec<i64> {
        self.due_where(|sent| sent.phase == phase)
    }

    fn indexes_of(&self, user: u32) -> Vec<i64> {
        self.sent.iter().filter(|sent| sent.user == Some(user)).map(|sent| sent.index).collect()
    }
}

/// `engine` gives each request's duration and outcome.
fn simulate(pass: &Pass, stop_at: Option<i64>, engine: impl Fn(&Release<()>) -> (i64, Outcome)) -> Played {
    let mut dispatcher = Dispatcher::new(pass, PassSessions::of(pass), START, Lookahead::default());
    let stop_at = stop_at.map_or(Nanos::NEVER, |time| START + Nanos::millis(time));
    let mut now = START;
    let mut sent = Vec::new();
    let mut open = BTreeMap::new();
    while let Next::WakeAt(wake_at) = dispatcher.advance(now) {
        for release in dispatcher.take_releases() {
            assert!(release.due >= now, "request {} was released late", release.request.index);
            let Release { phase, user, pause_after, .. } = release;
            sent.push(Sent { due: millis(release.due), index: release.request.index, phase, user, pause_after });
            let (duration, outcome) = engine(&release);
            open.insert((release.due + Nanos::millis(duration), sent.len()), (release, outcome));
        }
        let next_end = open.keys().next().map_or(Nanos::NEVER, |(end, _)| *end);
        let next = wake_at.min(next_end).min(stop_at);
        assert!(next < Nanos::NEVER && (next > now || next == next_end), "the pass makes no progress");
        now = next;
        if now == stop_at {
            dispatcher.stop();
        } else if now == next_end {
            let (_, (release, outcome)) = open.pop_first().unwrap();
            dispatcher.on_ended(&release, now, outcome);
        }
    }
    assert_eq!(dispatcher.take_releases().count(), 0);
    let end = millis(now);
    sent.retain(|sent| sent.due <= end);
    sent.sort_by_key(|sent| (sent.due, sent.index.abs()));
    let cancelled = open.values().filter(|(release, _)| release.due <= now).count();
    Played { sent, end, cancelled, dispatcher }
}

/// On an engine that completes every request in `duration`.
fn play(pass: &Pass, duration: i64) -> Played {
    simulate(pass, None, |_| (duration, Outcome::Ok))
}

#[test]
fn an_open_loop_keeps_its_schedule_however_slow_the_engine_is() {
    let pass = constant_rate(10, "window.duration = '450ms'");
    for (duration, end) in [(1, 450), (5000, 5400)] {
        let played = play(&pass, duration);
        assert_eq!((played.due(), played.end, played.cancelled), (vec![0, 100, 200, 300, 400], end, 0));
        assert!(!played.dispatcher.was_stopped());
    }
}

#[test]
fn a_window_by_count_ends_with_its_last_request_even_if_it_has_a_duration() {
    for window in ["window.requests = 3", "window = { requests = 3, duration = '1h' }"] {
        let played = play(&constant_rate(10, window), 250);
        assert_eq!((played.due(), played.end), (vec![0, 100, 200], 450));
        assert_eq!(millis(played.dispatcher.last_measured_end()), 450);
    }
}

#[test]
fn the_window_follows_the_warm_up_and_the_cooldown_lasts_until_the_last_measured_request_ends() {
    let played = play(&constant_rate(10, "window = { warmup = '250ms', duration = '300ms', cooldown = true }"), 330);
    assert_eq!(played.due_in(Phase::Warmup), [0, 100, 200]);
    assert_eq!(played.due_in(Phase::Measured), [250, 350, 450]);
    assert_eq!(played.due_in(Phase::Cooldown), [550, 650, 750]);
    assert_eq!((played.end, played.cancelled), (780, 3));
}

#[test]
fn the_cooldown_of_a_window_by_count_starts_at_its_last_arrival() {
    let played = play(&constant_rate(10, "window = { requests = 2, cooldown = true }"), 150);
    assert_eq!((played.due_in(Phase::Measured), played.due_in(Phase::Cooldown)), (vec![0, 100], vec![100, 200]));
    assert_eq!(played.end, 250);
}

#[test]
fn the_drain_limits_the_wait_for_open_requests() {
    let by_time = play(&constant_rate(10, "window = { duration = '250ms', drain = '1s' }"), HANG);
    assert_eq!((by_time.end, by_time.cancelled), (1250, 3));
    let by_count = play(&constant_rate(1, "window = { requests = 3, drain = '300ms' }"), HANG);
    assert_eq!((by_count.end, by_count.cancelled), (2300, 3));
    let closed = play(&synthetic("arrival.users = 2\nwindow = { duration = '1s', drain = '100ms' }"), HANG);
    assert_eq!((closed.end, closed.cancelled), (1100, 2));
    assert!(!closed.dispatcher.was_stopped());
}

#[test]
fn users_start_staggered_and_think_between_requests() {
    let pass = synthetic("arrival = { users = 2, stagger = '100ms', think_time = '30ms' }\nwindow.duration = '400ms'");
    let played = play(&pass, 100);
    assert_eq!(played.due_where(|sent| sent.user == Some(0)), [0, 130, 260, 390]);
    assert_eq!(played.due_where(|sent| sent.user == Some(1)), [50, 180, 310]);
    assert_eq!((played.end, played.sent[0].pause_after), (490, Some(Nanos::millis(30))));
}

#[test]
fn each_user_has_one_request_open_and_gets_the_same_requests_however_fast_the_others_are() {
    let pass = synthetic("arrival.users = 2\nwindow.requests = 6");
    let played = simulate(&pass, None, |release| (if release.user == Some(0) { 10 } else { 500 }, Outcome::Ok));
    assert_eq!((played.indexes_of(0), played.indexes_of(1)), (vec![0, 2, 4], vec![1, 3, 5]));
    assert_eq!((played.due(), played.end), (vec![0, 0, 10, 20, 500, 1000], 1500));
}

#[test]
fn a_user_goes_from_phase_to_phase_without_a_pause() {
    let window = "window = { warmup = '150ms', duration = '200ms', cooldown = true }";
    let played = play(&synthetic(&format!("arrival = {{ users = 2, stagger = '80ms' }}\n{window}")), 100);
    assert_eq!(played.due_in(Phase::Warmup), [0, 40, 100, 140]);
    assert_eq!(played.due_in(Phase::Measured), [200, 240, 300, 340]);
    assert_eq!(played.due_in(Phase::Cooldown), [400]);
    assert_eq!(played.end, 440);
}

#[test]
fn a_user_backs_off_after_a_quick_failure_and_not_after_a_cancellation() {
    let pass = synthetic("arrival.users = 1\nwindow.requests = 5");
    let script = [(1, Outcome::ConnectError), (300, Outcome::Timeout), (5, Outcome::Cancelled), (2, Outcome::NotSent)];
    let played = simulate(&pass, None, |release| {
        script.get(release.request.index as usize).copied().unwrap_or((9, Outcome::Ok))
    });
    assert_eq!((played.due(), played.end), (vec![0, 100, 400, 405, 505], 514));
}

#[test]
fn a_turn_waits_for_the_one_before_it_while_new_conversations_keep_their_schedule() {
    let played = play(&constant_rate(10, "conversation = { turns = 3, think_time = '20ms' }\nwindow.requests = 6"), 70);
    let due_and_index: Vec<_> = played.sent.iter().map(|sent| (sent.due, sent.index)).collect();
    assert_eq!(due_and_index, [(0, 0), (90, 1), (100, 3), (180, 2), (190, 4), (280, 5)]);
    assert_eq!((played.sent[0].pause_after, played.sent[5].pause_after), (Some(Nanos::millis(20)), None));
}

#[test]
fn a_conversation_goes_on_after_a_failed_turn() {
    let pass = constant_rate(1, "conversation = { turns = 2, think_time = '20ms' }\nwindow.requests = 2");
    assert_eq!(simulate(&pass, None, |_| (1, Outcome::HttpError)).due(), [0, 120]);
}

#[test]
fn turns_that_would_start_after_the_window_are_dropped() {
    let pass =
        synthetic("arrival.users = 1\nconversation = { turns = 9, think_time = '0s' }\nwindow.duration = '200ms'");
    let played = play(&pass, 100);
    assert_eq!((played.due(), played.end), (vec![0, 100], 200));
}

#[test]
fn sub_agents_start_together_and_their_user_waits_for_the_slowest() {
    let conversation = "conversation = { turns = 1, think_time = '0s', subagents = 2, subagent_turns = 1 }";
    let pass = synthetic(&format!("arrival.users = 1\n{conversation}\nwindow.requests = 4"));
    let played = simulate(&pass, None, |release| (if release.request.index == 1 { 300 } else { 50 }, Outcome::Ok));
    assert_eq!(played.due(), [0, 50, 50, 350]);
}

#[test]
fn a_recorded_turn_is_due_at_its_time_or_a_pause_after_the_turn_before_it_whichever_is_later() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("recording.jsonl");
    let row = |id: u32, time_ms: u32, parent: Option<u32>| {
        let row = serde_json::json!({
            "time_ms": time_ms, "id": id, "session": 0, "parent": parent, "delay_ms": parent.map(|_| 200),
            "input_tokens": 16, "output_tokens": 4, "block_tokens": 16, "hash_ids": [id],
        });
        format!("{row}\n")
    };
    std::fs::write(&path, row(0, 0, None) + &row(1, 1000, Some(0))).unwrap();
    let pass = pass_of(&format!("recording.path = '{}'", path.display()));
    for (duration, second_due) in [(100, 1000), (900, 1100), (3000, 3200)] {
        let played = play(&pass, duration);
        assert_eq!((played.due(), played.end), (vec![0, second_due], second_due + duration));
    }
}

#[test]
fn a_stop_ends_the_pass_at_once() {
    let played = simulate(&constant_rate(10, "window.duration = '1h'"), Some(250), |_| (120, Outcome::Ok));
    assert_eq!((played.due(), played.end, played.cancelled), (vec![0, 100, 200], 250, 1));
    assert!(played.dispatcher.was_stopped());
}

#[test]
fn shards_together_send_the_whole_plan_at_the_same_times() {
    let conversations = "conversation = { turns = 2, think_time = '10ms' }\nwindow.duration = '1s'";
    let closed = synthetic(&format!("arrival = {{ users = 4, stagger = '40ms' }}\n{conversations}"));
    for pass in [constant_rate(20, conversations), closed] {
        let mut sent = Vec::new();
        for index in 0..3 {
            let shard = play(&Pass { shard: Shard { index, count: 3 }, ..pass.clone() }, 70);
            assert!(!shard.sent.is_empty());
            sent.extend(shard.sent);
        }
        sent.sort_by_key(|sent| (sent.due, sent.index));
        assert_eq!(sent, play(&pass, 70).sent);
    }
}

#[test]
fn a_shard_without_a_user_sends_nothing_and_ends_with_the_window() {
    let pass = synthetic("arrival.users = 1\nwindow = { warmup = '100ms', duration = '300ms', cooldown = true }");
    let played = play(&Pass { shard: Shard { index: 1, count: 2 }, ..pass }, 10);
    assert_eq!((played.sent.len(), played.end), (0, 400));
}

#[test]
fn with_a_lookahead_urgent_requests_come_together_and_the_others_one_at_a_time() {
    let pass = constant_rate(100, "window.duration = '1s'");
    let lookahead = Lookahead { horizon: Nanos::millis(45), urgent: Nanos::millis(20) };
    let mut dispatcher = Dispatcher::<()>::new(&pass, PassSessions::of(&pass), START, lookahead);
    let mut advance = || {
        let next = dispatcher.advance(START);
        (dispatcher.take_releases().map(|release| millis(release.due)).collect::<Vec<_>>(), next)
    };
    assert_eq!(advance(), (vec![0, 10, 20, 30], Next::WakeAt(START)));
    assert_eq!(advance(), (vec![40], Next::WakeAt(START)));
    assert_eq!(advance(), (vec![], Next::WakeAt(START + Nanos::millis(5))));
}
