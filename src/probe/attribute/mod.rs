//! Works out whose request each call served.
//!
//! Few functions see the client's id. The rest are reached through ties that were observed (request to task, task to
//! slot, request to socket), or through the calls beside them, as each point's [`Relation`] says.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::notes::Site;
use super::ring::{Id, Key, Name, Names, ProbeEvent};
use super::table::{Point, Relation};
use crate::model::{Mark, Work};
use crate::time::Nanos;

/// An event and what has been learnt of it.
pub struct Call<'a> {
    pub event: ProbeEvent,
    /// Which of the folder's processes made it. A pid could come round again.
    pub process: usize,
    pub site: &'a Site,
    pub point: &'a Point,
    pub requests: Vec<Name>,
}

impl Call<'_> {
    pub fn thread(&self) -> (usize, u32) {
        (self.process, self.event.tid)
    }

    pub fn slot(&self) -> Option<i32> {
        self.event.keys.iter().find_map(|key| if let Id::Slot(slot) = key.id { Some(slot) } else { None })
    }

    fn is_batch(&self) -> bool {
        self.event.keys.first().is_some_and(|key| key.tokens.is_some())
    }

    fn borrows_from(&self, relation: Relation) -> bool {
        self.requests.is_empty() && self.point.ids == Some(relation)
    }

    /// Makes an id that holds within a process unique among them all.
    fn scoped(&self, id: Id) -> (Option<usize>, Id) {
        (Some(self.process).filter(|_| !matches!(id, Id::NamedTask(_))), id)
    }
}

type Ties = HashMap<(Option<usize>, Id), Name>;

/// Sorts the calls by start and fills in their requests. A batch gets one for each of its keys, in their order.
pub fn attribute(calls: &mut [Call], names: &mut Names) {
    calls.sort_by_key(|call| (call.event.start, Reverse(call.event.end)));
    let tasks = take_contexts(calls);
    follow_connections(calls);
    follow_tasks_and_slots(calls, &tasks, names);
    let parents = parents(calls);
    borrow_from_earlier(calls, &parents);
    borrow_from_later(calls, &parents);
    for (at, parent) in parents.iter().enumerate() {
        if let Some(parent) = parent.filter(|_| calls[at].borrows_from(Relation::Parent))
            && let [only] = calls[parent].requests[..]
        {
            calls[at].requests.push(only);
        }
    }
}

/// Gives calls the HTTP request that they ran under, and returns the tasks that were read there.
fn take_contexts(calls: &mut [Call]) -> Ties {
    let mut serving = HashMap::new();
    let mut tasks = Ties::new();
    for call in calls {
        let read =
            call.event.keys.iter().find_map(|key| if let Id::Request(name) = key.id { Some(name) } else { None });
        if let Some(request) = read {
            serving.insert(call.thread(), request);
        } else if call.point.ids != Some(Relation::Context) {
            continue;
        }
        let Some(&Some(request)) = serving.get(&call.thread()) else { continue };
        call.requests.push(request);
        let read_tasks = call.event.keys.iter().filter(|key| matches!(key.id, Id::Task(_) | Id::NamedTask(_)));
        tasks.extend(read_tasks.map(|key| (call.scoped(key.id), request)));
    }
    tasks
}

/// A new connection belongs to the first request that is then read from it.
fn follow_connections(calls: &mut [Call]) {
    let mut next_request = HashMap::new();
    for call in calls.iter_mut().rev() {
        match call.event.keys[..] {
            [Key { id: socket @ Id::Socket(_), .. }, Key { id: Id::Request(request), .. }] => {
                next_request.insert(call.scoped(socket), request);
            }
            [Key { id: socket @ Id::Socket(_), .. }] => {
                call.requests.extend(next_request.remove(&call.scoped(socket)).flatten())
            }
            _ => {}
        }
    }
}

/// Who has a slot now.
#[derive(Clone, Copy)]
struct Tenant {
    request: Name,
    in_prefill: bool,
}

fn follow_tasks_and_slots(calls: &mut [Call], tasks: &Ties, names: &mut Names) {
    let mut tenants: HashMap<(usize, i32), Tenant> = HashMap::new();
    let mut batched = HashSet::new();
    let sees_slots = calls.iter().any(|call| call.point.mark == Some(Mark::Slot));
    let lives = if sees_slots { Lives::default() } else { Lives::of(calls) };
    for call in calls.iter_mut().filter(|call| call.requests.is_empty()) {
        if call.point.mark == Some(Mark::Slot)
            && let [task, Key { id: Id::Slot(slot), .. }] = call.event.keys[..]
        {
            let request = tasks.get(&call.scoped(task.id)).copied().unwrap_or_else(|| stand_in(task.id, names));
            tenants.insert((call.process, slot), Tenant { request, in_prefill: true });
            call.requests.push(request);
            continue;
        }
        for at in 0..call.event.keys.len() {
            let key = call.event.keys[at];
            let mut request = tasks.get(&call.scoped(key.id)).copied();
            if let Id::Slot(slot) = key.id {
                let tenant = tenants.get_mut(&(call.process, slot));
                request = tenant.as_ref().map(|tenant| tenant.request).or_else(|| lives.only_one_during(&call.event));
                let is_first = || request.is_some_and(|request| batched.insert(request)).then_some(true);
                call.event.keys[at].prefill = tenant.as_ref().map(|tenant| tenant.in_prefill).or_else(is_first);
                if let Some(tenant) = tenant.filter(|_| call.point.mark == Some(Mark::Token)) {
                    tenant.in_prefill = false;
                }
            }
            // Requests without an id take time from those with one, so they are named where they do.
            let takes_time =
                call.is_batch() || call.point.stage == Work::Forward || call.point.mark == Some(Mark::Preempted);
            call.requests.extend(request.or_else(|| takes_time.then(|| stand_in(key.id, names))));
        }
    }
}

fn stand_in(id: Id, names: &mut Names) -> Name {
    let text = match id {
        Id::NamedTask(name) => format!("task:{}", names.text(name)),
        Id::Task(number) => format!("task:{number}"),
        Id::Slot(number) => format!("slot:{number}"),
        Id::Request(_) | Id::Socket(_) => "task:unknown".to_owned(),
    };
    names.name(&text)
}

/// When each request was first and last seen. Where slots cannot be tied to tasks, as in a stripped program, a batch
/// for one slot while one request is open is taken to be that request's.
#[derive(Default)]
struct Lives {
    /// By first sight, each with the two latest last sights up to it.
    opened: Vec<(Nanos, [Option<LastSight>; 2])>,
}

type LastSight = (Nanos, Name);

impl Lives {
    fn of(calls: &[Call]) -> Lives {
        let mut seen: HashMap<Name, (Nanos, Nanos)> = HashMap::new();
        for (call, request) in calls.iter().filter_map(|call| Some((call, *call.requests.first()?))) {
            let (_, last) = seen.entry(request).or_insert((call.event.start, call.event.end));
            *last = call.event.end.max(*last);
        }
        let mut lives: Vec<_> = seen.into_iter().map(|(request, (first, last))| (first, last, request)).collect();
        lives.sort_unstable();
        let mut latest = [None; 2];
        let opened = lives.into_iter().map(|(first, last, request)| {
            let this = Some((last, request));
            latest = [latest[0].max(this), latest[1].max(latest[0].min(this))];
            (first, latest)
        });
        Lives { opened: opened.collect() }
    }

    fn only_one_during(&self, event: &ProbeEvent) -> Option<Name> {
        let begun = self.opened.partition_point(|(first, _)| *first <= event.start);
        let open = self.opened.get(begun.checked_sub(1)?)?.1.map(|life| life.filter(|(last, _)| *last >= event.start));
        if let ([Some((_, request)), None], 1) = (open, event.keys.len()) { Some(request) } else { None }
    }
}

/// The probed call around each call.
fn parents(calls: &[Call]) -> Vec<Option<usize>> {
    let mut stacks: HashMap<_, Vec<usize>> = HashMap::new();
    let parent_of = |(at, call): (usize, &Call)| {
        let stack = stacks.entry(call.thread()).or_default();
        while stack.pop_if(|outer| calls[*outer].event.end < call.event.end).is_some() {}
        let parent = stack.last().copied();
        stack.push(at);
        parent
    };
    calls.iter().enumerate().map(parent_of).collect()
}

fn borrow_from_earlier(calls: &mut [Call], parents: &[Option<usize>]) {
    let mut previous = HashMap::new();
    let mut batches = HashMap::new();
    for (at, &parent) in parents.iter().enumerate() {
        let thread = calls[at].thread();
        let sibling = previous.insert((thread, parent), at);
        let lender = match calls[at].point.ids.filter(|_| calls[at].requests.is_empty()) {
            Some(Relation::Previous) => sibling.or(parent),
            Some(Relation::Batch) => batches.get(&thread).copied(),
            _ => None,
        };
        if let Some(lender) = lender {
            calls[at].requests = calls[lender].requests.clone();
        }
        if calls[at].is_batch() {
            batches.insert(thread, at);
        }
    }
}

fn borrow_from_later(calls: &mut [Call], parents: &[Option<usize>]) {
    let mut next: HashMap<_, usize> = HashMap::new();
    let mut inside: HashMap<usize, Vec<Name>> = HashMap::new();
    for (at, &parent) in parents.iter().enumerate().rev() {
        let position = (calls[at].thread(), parent);
        if let Some(mut requests) = inside.remove(&at) {
            requests.sort_unstable();
            requests.dedup();
            calls[at].requests = requests;
        } else if let Some(&lender) =
            next.get(&position).filter(|_| parent.is_some() && calls[at].borrows_from(Relation::Next))
        {
            calls[at].requests = calls[lender].requests.clone();
        }
        if calls[at].requests.is_empty() {
            continue;
        }
        next.insert(position, at);
        if let Some(parent) = parent.filter(|parent| calls[*parent].borrows_from(Relation::Children)) {
            inside.entry(parent).or_default().extend(&calls[at].requests);
        }
    }
}

#[cfg(test)]
mod tests;
