//! Goes through a pass in the order in which the engine took its requests, and gives each missed token a cause.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};

use super::Missed;
use super::slots::Slots;
use crate::findings::footprint::{Ledger, reuse_of, whole_tokens};
use crate::findings::path::Facts;
use crate::model::{
    ContentId, PassRow, Piece, PrefixIndex, RequestRow, Reuse, Run, Tokens, prefix_hashes, prompt_pieces,
    scale_to_server_count,
};
use crate::time::Nanos;

/// How many places a request may be moved back, to behind the one whose tokens it found.
const MAX_DEFERRED: usize = 64;

pub struct Lookup<'a> {
    pub request: &'a RequestRow,
    pub ideal: Tokens,
    pub attainable: Tokens,
    pub cached: Option<Tokens>,
}

pub struct Replay<'a> {
    pass: &'a PassRow,
    requests: &'a [RequestRow],
    /// What probes saw of each.
    observed: &'a [Option<Facts>],
    block_tokens: Tokens,
    /// Every earlier prompt and live answer.
    offered: PrefixIndex,
    /// The same without each answer's last token, which is never fed back and so never cached.
    cacheable: PrefixIndex,
    /// Of those, what had been computed by now.
    computed: PrefixIndex,
    computing: BinaryHeap<Reverse<(Nanos, usize)>>,
    /// When each piece was last let go of.
    released: HashMap<u64, Nanos>,
    footprints: Ledger,
    slots: Option<Slots>,
}

/// When the engine looked in its cache, as far as it tells; otherwise when the request was sent.
pub fn lookup_time(request: &RequestRow) -> Nanos {
    let tells = request.admitted_ns.is_some() || request.server_prefill_ns.is_some();
    if tells { request.began_computing() } else { request.sent_ns.unwrap_or(request.due_ns) }
}

/// Its prompt and, where later prompts quote it, its answer less `dropped` tokens.
pub fn left_behind(request: &RequestRow, dropped: Tokens) -> impl Iterator<Item = Piece> + Clone {
    let answer = request.answer_id.map(ContentId).zip(request.output_tokens);
    prompt_pieces(request).chain(answer.map(|(content, tokens)| (content, tokens.saturating_sub(dropped))))
}

impl<'a> Replay<'a> {
    pub fn new(run: &'a Run, pass: &'a PassRow, observed: &'a [Option<Facts>], block_tokens: Tokens) -> Replay<'a> {
        let requests = run.requests_of(pass).1;
        let openings = || pass.opening_ids.iter().copied().map(ContentId).zip(pass.opening_tokens.iter().copied());
        let opened = || {
            let mut seen = PrefixIndex::default();
            openings().for_each(|opening| _ = seen.add([opening]));
            seen
        };
        let served = requests.iter().filter(|request| request.first_token_ns.is_some());
        let footprint = |request| (lookup_time(request), request.last_seen(), whole_tokens(pass, request));
        Replay {
            pass,
            requests,
            observed,
            block_tokens,
            offered: opened(),
            cacheable: opened(),
            computed: opened(),
            computing: BinaryHeap::new(),
            released: HashMap::new(),
            footprints: Ledger::new(served.map(footprint)),
            slots: (reuse_of(run, &pass.engine) == Some(Reuse::Slots)).then(|| Slots::new(pass.slots, openings())),
        }
    }

    /// Requests that come at once may be taken in any order. One that found more than those before it offer was
    /// taken later than it seems, and is put off until one of its contemporaries explains its hit.
    pub fn play(mut self, cached: &dyn Fn(&Lookup) -> Option<Tokens>) -> Vec<(Lookup<'a>, Missed)> {
        let requests = self.requests;
        let served = |position: &usize| requests[*position].first_token_ns.is_some() || requests[*position].is_ok();
        let mut order: Vec<usize> = (0..requests.len()).filter(served).collect();
        order.sort_by_key(|position| lookup_time(&requests[*position]));
        let (mut found, mut put_off) = (Vec::new(), VecDeque::new());
        for position in order {
            let sent = requests[position].sent_ns;
            let is_past = |other: &mut usize| requests[*other].first_token_ns < sent;
            while let Some(other) = put_off.pop_front_if(is_past) {
                found.push(self.take(other, cached));
            }
            if self.is_early(position) && put_off.len() < MAX_DEFERRED {
                put_off.push_back(position);
                continue;
            }
            found.push(self.take(position, cached));
            while let Some(other) =
                put_off.iter().position(|other| !self.is_early(*other)).and_then(|at| put_off.remove(at))
            {
                found.push(self.take(other, cached));
            }
        }
        found.extend(put_off.into_iter().map(|position| self.take(position, cached)));
        found
    }

    fn known_hit(&self, position: usize) -> Option<Tokens> {
        self.requests[position].cached_tokens.or_else(|| self.observed[position].as_ref()?.cached_tokens)
    }

    fn is_early(&self, position: usize) -> bool {
        let request = &self.requests[position];
        self.known_hit(position) > Some(scale_to_server_count(request, self.offered.find(prompt_pieces(request))))
    }

    fn take(&mut self, position: usize, cached: &dyn Fn(&Lookup) -> Option<Tokens>) -> (Lookup<'a>, Missed) {
        let (request, block) = (&self.requests[position], self.block_tokens);
        let now = lookup_time(request);
        while let Some(Reverse((_, done))) = self.computing.peek().copied().filter(|Reverse((time, _))| *time <= now) {
            self.computed.add(left_behind(&self.requests[done], 1));
            self.computing.pop();
        }
        let usable = |shared: Tokens| {
            scale_to_server_count(request, shared).min(request.prompt_tokens().saturating_sub(1)) / block * block
        };
        let find = |seen: &PrefixIndex| seen.find(prompt_pieces(request));
        let (ideal, attainable) = (scale_to_server_count(request, find(&self.offered)), usable(find(&self.cacheable)));
        let mut lookup = Lookup { request, ideal, attainable, cached: self.known_hit(position) };
        lookup.cached = cached(&lookup);
        let hit = lookup.cached.unwrap_or(attainable);
        let ready = usable(find(&self.computed)).max(hit).min(attainable.max(hit));
        let (in_a_slot, was_lost) = match &mut self.slots {
            Some(slots) => (
                usable(slots.take(request, hit, self.observed[position].as_ref().and_then(|facts| facts.slot)))
                    .clamp(hit, ready),
                true,
            ),
            None => (hit, self.could_be_evicted(request, hit, now)),
        };
        let missed = Missed {
            rounding: ideal.saturating_sub(attainable.max(hit)).into(),
            in_flight: attainable.saturating_sub(ready).into(),
            other_slot: (in_a_slot - hit).into(),
            evicted: if was_lost { (ready - in_a_slot).into() } else { 0 },
            unexplained: if was_lost { 0 } else { (ready - in_a_slot).into() },
        };
        self.leave(position);
        (lookup, missed)
    }

    /// Whether enough has gone through the cache, since the first missed block was last used, to push that out.
    fn could_be_evicted(&self, request: &RequestRow, hit: Tokens, now: Nanos) -> bool {
        let mut before = 0_u32;
        let first_missed = prefix_hashes(prompt_pieces(request)).find(|(_, tokens)| {
            before = before.saturating_add(*tokens);
            scale_to_server_count(request, before) >= hit.saturating_add(self.block_tokens)
        });
        let since = first_missed.and_then(|(path, _)| self.released.get(&path)).copied().unwrap_or(self.pass.start_ns);
        let passed_through =
            self.footprints.between(since.min(now), now).saturating_sub(whole_tokens(self.pass, request));
        self.pass.kv_tokens.is_some_and(|capacity| passed_through > capacity)
    }

    fn leave(&mut self, position: usize) {
        let request = &self.requests[position];
        self.offered.add(left_behind(request, 0));
        self.cacheable.add(left_behind(request, 1));
        self.computing.push(Reverse((request.first_token_ns.unwrap_or(request.last_seen()), position)));
        for (path, _) in prefix_hashes(left_behind(request, 1)) {
            let released = self.released.entry(path).or_default();
            *released = request.last_seen().max(*released);
        }
    }
}
