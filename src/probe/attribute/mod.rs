//! Attributes each probed call to the requests that it served.
//!
//! Few functions see the client's request id. The others are attributed through observed links (request to task, task
//! to slot, request to socket), or through neighbouring calls, as each point's [`Relation`] says.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::notes::ProbeSite;
use super::ring::{CallKey, EntityId, IdInterner, InternedId, ProbeEvent};
use super::table::{ProbePoint, Relation};
use crate::model::{Mark, Work};
use crate::time::Nanos;

/// A probe event, with its site and the requests that it is attributed to.
pub struct ProbeCall<'a> {
    pub event: ProbeEvent,
    /// The index of its process in the folder. A pid is not unique, since the system may reuse it.
    pub process: usize,
    pub site: &'a ProbeSite,
    pub point: &'a ProbePoint,
    pub requests: Vec<InternedId>,
}

impl ProbeCall<'_> {
    pub fn thread(&self) -> (usize, u32) {
        (self.process, self.event.tid)
    }

    pub fn slot(&self) -> Option<i32> {
        self.event.keys.iter().find_map(|key| if let EntityId::Slot(slot) = key.id { Some(slot) } else { None })
    }

    fn is_batch(&self) -> bool {
        self.event.keys.first().is_some_and(|key| key.tokens.is_some())
    }

    fn inherits_from(&self, relation: Relation) -> bool {
        self.requests.is_empty() && self.point.ids == Some(relation)
    }

    /// Pairs a per-process id with its process, so that it is unique across processes.
    fn scoped(&self, id: EntityId) -> (Option<usize>, EntityId) {
        (Some(self.process).filter(|_| !matches!(id, EntityId::NamedTask(_))), id)
    }
}

type TaskRequests = HashMap<(Option<usize>, EntityId), InternedId>;

/// Sorts the calls by start and fills in their requests. A batch gets one for each of its keys, in their order.
pub fn attribute(calls: &mut [ProbeCall], names: &mut IdInterner) {
    calls.sort_by_key(|call| (call.event.start, Reverse(call.event.end)));
    let tasks = attribute_by_context(calls);
    attribute_by_connection(calls);
    attribute_by_task_and_slot(calls, &tasks, names);
    let parents = parents(calls);
    inherit_from_earlier(calls, &parents);
    inherit_from_later(calls, &parents);
    for (index, parent) in parents.iter().enumerate() {
        if let Some(parent) = parent.filter(|_| calls[index].inherits_from(Relation::Parent))
            && let [only] = calls[parent].requests[..]
        {
            calls[index].requests.push(only);
        }
    }
}

/// Gives calls the HTTP request that they ran under, and returns the tasks that were read there.
fn attribute_by_context(calls: &mut [ProbeCall]) -> TaskRequests {
    let mut serving = HashMap::new();
    let mut tasks = TaskRequests::new();
    for call in calls {
        let read =
            call.event.keys.iter().find_map(|key| if let EntityId::Request(name) = key.id { Some(name) } else { None });
        if let Some(request) = read {
            serving.insert(call.thread(), request);
        } else if call.point.ids != Some(Relation::Context) {
            continue;
        }
        let Some(&Some(request)) = serving.get(&call.thread()) else { continue };
        call.requests.push(request);
        let read_tasks =
            call.event.keys.iter().filter(|key| matches!(key.id, EntityId::Task(_) | EntityId::NamedTask(_)));
        tasks.extend(read_tasks.map(|key| (call.scoped(key.id), request)));
    }
    tasks
}

/// A new connection belongs to the first request that is then read from it.
fn attribute_by_connection(calls: &mut [ProbeCall]) {
    let mut next_request = HashMap::new();
    for call in calls.iter_mut().rev() {
        match call.event.keys[..] {
            [CallKey { id: socket @ EntityId::Socket(_), .. }, CallKey { id: EntityId::Request(request), .. }] => {
                next_request.insert(call.scoped(socket), request);
            }
            [CallKey { id: socket @ EntityId::Socket(_), .. }] => {
                call.requests.extend(next_request.remove(&call.scoped(socket)).flatten())
            }
            _ => {}
        }
    }
}

/// The request that is in a slot.
#[derive(Clone, Copy)]
struct SlotOccupant {
    request: InternedId,
    in_prefill: bool,
}

fn attribute_by_task_and_slot(calls: &mut [ProbeCall], tasks: &TaskRequests, names: &mut IdInterner) {
    let mut occupants: HashMap<(usize, i32), SlotOccupant> = HashMap::new();
    let mut batched = HashSet::new();
    let sees_slots = calls.iter().any(|call| call.point.mark == Some(Mark::Slot));
    let lifetimes = if sees_slots { RequestLifetimes::default() } else { RequestLifetimes::of(calls) };
    for call in calls.iter_mut().filter(|call| call.requests.is_empty()) {
        if call.point.mark == Some(Mark::Slot)
            && let [task, CallKey { id: EntityId::Slot(slot), .. }] = call.event.keys[..]
        {
            let request = tasks.get(&call.scoped(task.id)).copied().unwrap_or_else(|| placeholder_id(task.id, names));
            occupants.insert((call.process, slot), SlotOccupant { request, in_prefill: true });
            call.requests.push(request);
            continue;
        }
        for index in 0..call.event.keys.len() {
            let key = call.event.keys[index];
            let mut request = tasks.get(&call.scoped(key.id)).copied();
            if let EntityId::Slot(slot) = key.id {
                let occupant = occupants.get_mut(&(call.process, slot));
                request = occupant
                    .as_ref()
                    .map(|occupant| occupant.request)
                    .or_else(|| lifetimes.only_open_request(&call.event));
                let is_first = || request.is_some_and(|request| batched.insert(request)).then_some(true);
                call.event.keys[index].prefill =
                    occupant.as_ref().map(|occupant| occupant.in_prefill).or_else(is_first);
                if let Some(occupant) = occupant.filter(|_| call.point.mark == Some(Mark::Token)) {
                    occupant.in_prefill = false;
                }
            }
            // A request without a known id still delays the others, so it gets a placeholder id in the calls where it
            // does.
            let takes_time =
                call.is_batch() || call.point.stage == Work::Forward || call.point.mark == Some(Mark::Preempted);
            call.requests.extend(request.or_else(|| takes_time.then(|| placeholder_id(key.id, names))));
        }
    }
}

fn placeholder_id(id: EntityId, names: &mut IdInterner) -> InternedId {
    let text = match id {
        EntityId::NamedTask(name) => format!("task:{}", names.text(name)),
        EntityId::Task(number) => format!("task:{number}"),
        EntityId::Slot(number) => format!("slot:{number}"),
        EntityId::Request(_) | EntityId::Socket(_) => "task:unknown".to_owned(),
    };
    names.intern(&text)
}

/// When each request was first and last seen. Where slots cannot be tied to tasks, as in a stripped program, a batch
/// for one slot while one request is open is taken to be that request's.
#[derive(Default)]
struct RequestLifetimes {
    /// Each request in order of its first call, with the two latest ends among it and the requests before it.
    opened: Vec<(Nanos, [Option<LastSeen>; 2])>,
}

type LastSeen = (Nanos, InternedId);

impl RequestLifetimes {
    fn of(calls: &[ProbeCall]) -> RequestLifetimes {
        let mut seen: HashMap<InternedId, (Nanos, Nanos)> = HashMap::new();
        for (call, request) in calls.iter().filter_map(|call| Some((call, *call.requests.first()?))) {
            let (_, last) = seen.entry(request).or_insert((call.event.start, call.event.end));
            *last = call.event.end.max(*last);
        }
        let mut lifetimes: Vec<_> = seen.into_iter().map(|(request, (first, last))| (first, last, request)).collect();
        lifetimes.sort_unstable();
        let mut latest = [None; 2];
        let opened = lifetimes.into_iter().map(|(first, last, request)| {
            let current = Some((last, request));
            latest = [latest[0].max(current), latest[1].max(latest[0].min(current))];
            (first, latest)
        });
        RequestLifetimes { opened: opened.collect() }
    }

    fn only_open_request(&self, event: &ProbeEvent) -> Option<InternedId> {
        let begun = self.opened.partition_point(|(first, _)| *first <= event.start);
        let open = self
            .opened
            .get(begun.checked_sub(1)?)?
            .1
            .map(|last_seen| last_seen.filter(|(last, _)| *last >= event.start));
        if let ([Some((_, request)), None], 1) = (open, event.keys.len()) { Some(request) } else { None }
    }
}

/// The probed call around each call.
fn parents(calls: &[ProbeCall]) -> Vec<Option<usize>> {
    let mut stacks: HashMap<_, Vec<usize>> = HashMap::new();
    let parent_of = |(index, call): (usize, &ProbeCall)| {
        let stack = stacks.entry(call.thread()).or_default();
        while stack.pop_if(|outer| calls[*outer].event.end < call.event.end).is_some() {}
        let parent = stack.last().copied();
        stack.push(index);
        parent
    };
    calls.iter().enumerate().map(parent_of).collect()
}

fn inherit_from_earlier(calls: &mut [ProbeCall], parents: &[Option<usize>]) {
    let mut previous = HashMap::new();
    let mut batches = HashMap::new();
    for (index, &parent) in parents.iter().enumerate() {
        let thread = calls[index].thread();
        let sibling = previous.insert((thread, parent), index);
        let origin = match calls[index].point.ids.filter(|_| calls[index].requests.is_empty()) {
            Some(Relation::Previous) => sibling.or(parent),
            Some(Relation::Batch) => batches.get(&thread).copied(),
            _ => None,
        };
        if let Some(origin) = origin {
            calls[index].requests = calls[origin].requests.clone();
        }
        if calls[index].is_batch() {
            batches.insert(thread, index);
        }
    }
}

fn inherit_from_later(calls: &mut [ProbeCall], parents: &[Option<usize>]) {
    let mut next: HashMap<_, usize> = HashMap::new();
    let mut inside: HashMap<usize, Vec<InternedId>> = HashMap::new();
    for (index, &parent) in parents.iter().enumerate().rev() {
        let position = (calls[index].thread(), parent);
        if let Some(mut requests) = inside.remove(&index) {
            requests.sort_unstable();
            requests.dedup();
            calls[index].requests = requests;
        } else if let Some(&origin) =
            next.get(&position).filter(|_| parent.is_some() && calls[index].inherits_from(Relation::Next))
        {
            calls[index].requests = calls[origin].requests.clone();
        }
        if calls[index].requests.is_empty() {
            continue;
        }
        next.insert(position, index);
        if let Some(parent) = parent.filter(|parent| calls[*parent].inherits_from(Relation::Children)) {
            inside.entry(parent).or_default().extend(&calls[index].requests);
        }
    }
}

#[cfg(test)]
mod tests;
