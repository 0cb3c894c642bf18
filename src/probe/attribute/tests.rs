use super::*;
use crate::probe::Probes;
use crate::probe::drafting::fold_into_drafts;

const POINTS: &str = "
    { name = 'accept' }, { name = 'enqueue', ids = 'previous' }, { name = 'read' }, { name = 'post', ids = 'context' },
    { name = 'launch', mark = 'slot' }, { name = 'step', ids = 'children' }, { name = 'batch', mark = 'batch' },
    { name = 'sample', ids = 'next' }, { name = 'token', mark = 'token' }, { name = 'lookup', ids = 'parent' },
    { name = 'sync', ids = 'batch' }, { name = 'run', stage = 'forward' },
    { name = 'draft', stage = 'draft', ids = 'next' }, { name = 'catch up', stage = 'draft', ids = 'batch' }";

/// An id as planted: a text is a client's request.
enum Read {
    Request(&'static str),
    Plain(EntityId),
    Share(i32, u32),
}
use Read::{Plain, Request, Share};

/// Takes (point, tid, start, end, ids). Gives each call's requests, with `*` after one in prefill.
fn attributed(planted: &[(&str, u32, i64, i64, &[Read])]) -> Vec<String> {
    let probes = Probes::planted("native", POINTS);
    let site = ProbeSite { site: 0, point: 0, name: "".into(), file: None, line: None };
    let mut names = IdInterner::default();
    let mut key = |read: &Read| {
        let (id, tokens) = match *read {
            Request(text) => (EntityId::Request((!text.is_empty()).then(|| names.intern(text))), None),
            Plain(id) => (id, None),
            Share(slot, tokens) => (EntityId::Slot(slot), Some(tokens)),
        };
        CallKey { id, tokens, position: None, prefill: None }
    };
    let call = |&(name, tid, start, end, reads): &(&str, u32, i64, i64, &[Read])| {
        let keys = reads.iter().map(&mut key).collect();
        let event =
            ProbeEvent { site: 0, tid, start: Nanos(start), end: Nanos(end), resumed: false, value: None, keys };
        let point = probes.points.iter().find(|point| point.name == name).unwrap();
        ProbeCall { event, process: 0, site: &site, point, requests: Vec::new() }
    };
    let mut calls: Vec<ProbeCall> = planted.iter().map(call).collect();
    fold_into_drafts(&mut calls);
    attribute(&mut calls, &mut names);
    let shown = |call: &ProbeCall| {
        let star = |at: usize| if call.is_batch() && call.event.keys[at].prefill == Some(true) { "*" } else { "" };
        let requests = call.requests.iter().enumerate().map(|(at, name)| format!(" {}{}", names.text(*name), star(at)));
        format!("{}:{}", call.point.name, requests.collect::<String>())
    };
    calls.iter().map(shown).collect()
}

#[test]
fn a_request_is_followed_from_its_socket_to_its_slot() {
    let calls = attributed(&[
        ("accept", 1, 0, 0, &[Plain(EntityId::Socket(9))]),
        ("enqueue", 1, 1, 2, &[]),
        ("read", 2, 3, 4, &[Plain(EntityId::Socket(9)), Request("a")]),
        ("post", 2, 5, 6, &[Plain(EntityId::Task(70))]),
        ("launch", 3, 7, 10, &[Plain(EntityId::Task(70)), Plain(EntityId::Slot(1))]),
        ("lookup", 3, 8, 9, &[]),
        ("batch", 3, 11, 12, &[Share(1, 1)]),
        ("token", 3, 13, 14, &[Plain(EntityId::Slot(1))]),
        ("batch", 3, 15, 16, &[Share(1, 4)]),
    ]);
    let expected = [
        "accept: a",
        "enqueue: a",
        "read: a",
        "post: a",
        "launch: a",
        "lookup: a",
        "batch: a*",
        "token: a",
        "batch: a",
    ];
    assert_eq!(calls, expected);
}

#[test]
fn a_request_without_an_id_is_never_taken_for_the_one_before() {
    let calls = attributed(&[
        ("read", 2, 0, 1, &[Plain(EntityId::Socket(9)), Request("a")]),
        ("post", 2, 2, 3, &[Plain(EntityId::Task(70))]),
        ("launch", 3, 4, 5, &[Plain(EntityId::Task(70)), Plain(EntityId::Slot(0))]),
        ("read", 2, 6, 7, &[Plain(EntityId::Socket(9)), Request("")]),
        ("post", 2, 8, 9, &[Plain(EntityId::Task(71))]),
        ("launch", 3, 10, 11, &[Plain(EntityId::Task(71)), Plain(EntityId::Slot(0))]),
        ("batch", 3, 12, 13, &[Share(0, 8)]),
    ]);
    assert_eq!(calls[3..], ["read:", "post:", "launch: task:71", "batch: task:71*"]);
}

#[test]
fn a_run_of_the_model_lists_requests_without_ids_too() {
    let calls = attributed(&[
        ("read", 2, 0, 1, &[Request("a"), Plain(EntityId::Task(70))]),
        ("run", 3, 2, 3, &[Plain(EntityId::Task(70)), Plain(EntityId::Task(71))]),
    ]);
    assert_eq!(calls[1], "run: a task:71");
}

#[test]
fn calls_without_ids_borrow_from_those_beside_them() {
    let calls = attributed(&[
        ("launch", 3, 0, 1, &[Plain(EntityId::Task(1)), Plain(EntityId::Slot(0))]),
        ("launch", 3, 2, 3, &[Plain(EntityId::Task(2)), Plain(EntityId::Slot(1))]),
        ("step", 3, 10, 30, &[]),
        ("lookup", 3, 11, 12, &[]),
        ("batch", 3, 13, 14, &[Share(0, 5), Share(1, 5)]),
        ("sample", 3, 15, 18, &[]),
        ("sync", 3, 16, 17, &[]),
        ("token", 3, 19, 20, &[Plain(EntityId::Slot(1))]),
        ("sample", 3, 21, 22, &[]),
    ]);
    let expected = [
        "step: task:1 task:2",
        "lookup:",
        "batch: task:1* task:2*",
        "sample: task:2",
        "sync: task:1 task:2",
        "token: task:2",
        "sample:",
    ];
    assert_eq!(calls[2..], expected);
}

#[test]
fn without_slots_a_batch_is_tied_only_to_a_request_that_is_alone() {
    let calls = attributed(&[
        ("read", 1, 0, 100, &[Request("a")]),
        ("batch", 3, 10, 20, &[Share(0, 1)]),
        ("read", 2, 30, 50, &[Request("b")]),
        ("batch", 3, 40, 45, &[Share(0, 1)]),
        ("batch", 3, 60, 70, &[Share(0, 1)]),
    ]);
    assert_eq!([&calls[1], &calls[3], &calls[4]], ["batch: a*", "batch: slot:0", "batch: a"]);
}

#[test]
fn a_draft_models_batches_are_no_batches_of_a_request() {
    let calls = attributed(&[
        ("launch", 3, 0, 1, &[Plain(EntityId::Task(1)), Plain(EntityId::Slot(0))]),
        ("launch", 3, 2, 3, &[Plain(EntityId::Task(2)), Plain(EntityId::Slot(1))]),
        ("step", 3, 10, 40, &[]),
        ("draft", 3, 11, 20, &[]),
        ("batch", 3, 12, 13, &[Share(0, 1)]),
        ("sample", 3, 14, 15, &[]),
        ("read", 2, 16, 17, &[Request("a")]),
        ("batch", 3, 21, 22, &[Share(1, 5)]),
        ("catch up", 3, 23, 26, &[]),
        ("batch", 3, 24, 25, &[Share(0, 5)]),
        ("sync", 3, 27, 28, &[]),
    ]);
    let expected = ["step: task:2", "draft: task:2", "read: a", "batch: task:2*", "catch up: task:2", "sync: task:2"];
    assert_eq!(calls[2..], expected);
}
