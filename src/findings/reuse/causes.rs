//! Goes through a pass in the order in which the engine took its requests, and gives each missed token a cause.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};

use serde::Serialize;

use super::lookup::{left_behind, lookup_time};
use super::slots::Slots;
use crate::findings::occupancy::{Occupancy, reuse_of, whole_tokens};
use crate::findings::path::Observed;
use crate::model::{
    ContentId, CountedPrompts, EngineRecord, PassRow, PrefixIndex, RepeatedPrefixes, RequestRow, Reuse, Run, Tokens,
    prefix_hashes, prompt_pieces,
};
use crate::time::Nanos;

/// How many requests may wait at once for an earlier one to explain their hit.
const MAX_DEFERRED: usize = 64;

/// The tokens that an ideal cache would have reused and the engine did not, by cause.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct MissedTokens {
    /// Outside a whole block, or the prompt's last token, which is always computed.
    pub rounding: u64,
    /// Still being computed for another request.
    pub in_flight: u64,
    pub evicted: u64,
    pub other_slot: u64,
    pub unexplained: u64,
    /// Still cached, but after the last context checkpoint from which the model's layers could resume.
    pub no_checkpoint: u64,
}

pub struct Lookup<'a> {
    pub request: &'a RequestRow,
    pub ideal: Tokens,
    pub attainable: Tokens,
    pub cached: Option<Tokens>,
}

pub struct CacheModel<'a> {
    pass: &'a PassRow,
    requests: &'a [RequestRow],
    /// The position of the first of them in the run.
    first: usize,
    observed: &'a Observed,
    block_tokens: Tokens,
    counted: CountedPrompts,
    repeated: RepeatedPrefixes,
    /// Every earlier prompt and live answer.
    offered: PrefixIndex,
    /// The same without each answer's last token, which is never fed back and so never cached. None if no answer is
    /// live, since it would then be a copy.
    cacheable: Option<PrefixIndex>,
    /// Of those, what had been computed by now.
    computed: PrefixIndex,
    computing: BinaryHeap<Reverse<(Nanos, usize)>>,
    /// When the last request that held each piece ended.
    released: HashMap<u64, Nanos>,
    footprints: Occupancy,
    slots: Option<Slots>,
    needs_checkpoints: bool,
    is_caching_off: bool,
}

impl<'a> CacheModel<'a> {
    pub fn new(run: &'a Run, pass: &'a PassRow, observed: &'a Observed, block_tokens: Tokens) -> CacheModel<'a> {
        let (first, requests) = run.requests_of(pass);
        let openings = || pass.opening_ids.iter().copied().map(ContentId).zip(pass.opening_tokens.iter().copied());
        let opened = || {
            let mut seen = PrefixIndex::default();
            openings().for_each(|opening| _ = seen.add([opening]));
            seen
        };
        let served = requests.iter().filter(|request| request.first_token_ns.is_some());
        let footprint = |request| (lookup_time(request), request.last_seen(), whole_tokens(pass, request));
        let engine = run.manifest.engine(&pass.engine);
        let needs_checkpoints = engine.and_then(EngineRecord::needs_context_checkpoints) == Some(true);
        let has_slots = reuse_of(run, &pass.engine) == Some(Reuse::Slots);
        CacheModel {
            pass,
            requests,
            first,
            observed,
            block_tokens,
            counted: CountedPrompts::new(requests),
            repeated: RepeatedPrefixes::of(requests, [pass].into_iter()),
            offered: opened(),
            cacheable: requests.iter().any(|request| request.answer_id.is_some()).then(opened),
            computed: opened(),
            computing: BinaryHeap::new(),
            released: HashMap::new(),
            footprints: Occupancy::new(served.map(footprint)),
            slots: has_slots.then(|| Slots::new(pass.slots, needs_checkpoints, openings())),
            needs_checkpoints,
            is_caching_off: engine.is_some_and(EngineRecord::has_prefix_caching_off),
        }
    }

    /// Visits each request in the order in which the engine looked it up. That order is unknown among requests that
    /// arrive together, so one whose hit no earlier request explains is deferred until another one does.
    pub fn play(
        mut self,
        cached: &dyn Fn(&Lookup) -> Option<Tokens>,
        visit: &mut dyn FnMut((Lookup<'a>, MissedTokens)),
    ) {
        let requests = self.requests;
        let served = |position: &usize| requests[*position].first_token_ns.is_some() || requests[*position].is_ok();
        let mut order: Vec<usize> = (0..requests.len()).filter(served).collect();
        order.sort_by_key(|position| lookup_time(&requests[*position]));
        let mut deferred = VecDeque::new();
        for position in order {
            let sent = requests[position].sent_ns;
            let is_past = |other: &mut usize| requests[*other].first_token_ns < sent;
            while let Some(other) = deferred.pop_front_if(is_past) {
                visit(self.take(other, cached));
            }
            if self.is_early(position) && deferred.len() < MAX_DEFERRED {
                deferred.push_back(position);
                continue;
            }
            visit(self.take(position, cached));
            while let Some(other) =
                deferred.iter().position(|other| !self.is_early(*other)).and_then(|at| deferred.remove(at))
            {
                visit(self.take(other, cached));
            }
        }
        for position in deferred {
            visit(self.take(position, cached));
        }
    }

    fn known_hit(&self, position: usize) -> Option<Tokens> {
        self.requests[position].cached_tokens.or_else(|| self.observed.get(&(self.first + position))?.cached_tokens)
    }

    fn is_early(&self, position: usize) -> bool {
        let request = &self.requests[position];
        self.known_hit(position) > Some(self.counted.scale(request).convert(self.offered.find(prompt_pieces(request))))
    }

    fn take(&mut self, position: usize, cached: &dyn Fn(&Lookup) -> Option<Tokens>) -> (Lookup<'a>, MissedTokens) {
        let (request, block) = (&self.requests[position], self.block_tokens);
        let now = lookup_time(request);
        while let Some(Reverse((_, done))) = self.computing.peek().copied().filter(|Reverse((time, _))| *time <= now) {
            self.computed.add(self.repeated.leading(left_behind(&self.requests[done], 1)));
            self.computing.pop();
        }
        let scale = self.counted.scale(request);
        let usable =
            |shared: Tokens| scale.convert(shared).min(request.prompt_tokens().saturating_sub(1)) / block * block;
        let find = |seen: &PrefixIndex| seen.find(prompt_pieces(request));
        let offered = find(&self.offered);
        let (ideal, attainable) = (scale.convert(offered), usable(self.cacheable.as_ref().map_or(offered, find)));
        let mut lookup = Lookup { request, ideal, attainable, cached: self.known_hit(position) };
        lookup.cached = cached(&lookup);
        let hit = lookup.cached.unwrap_or(attainable);
        let ready = usable(find(&self.computed)).max(hit).min(attainable.max(hit));
        let mut missed = MissedTokens {
            rounding: ideal.saturating_sub(attainable.max(hit)).into(),
            in_flight: attainable.saturating_sub(ready).into(),
            ..MissedTokens::default()
        };
        if self.is_caching_off {
            missed.unexplained = (ready - hit).into();
        } else if let Some(slots) = &mut self.slots {
            let observed_slot = self.observed.get(&(self.first + position)).and_then(|facts| facts.slot);
            let held = slots.take(request, &scale, hit, observed_slot);
            let in_own_slot = match usable(held.in_own_slot) {
                _ if !self.needs_checkpoints => hit,
                // A hit that its slot does not explain is a prompt that came back from the host cache.
                shared if shared < hit => ready,
                shared => shared.min(ready),
            };
            let in_any_slot = usable(held.in_any_slot).clamp(in_own_slot, ready);
            missed.no_checkpoint = (in_own_slot - hit).into();
            let has_other_slots = self.pass.slots != Some(1);
            let cause = if has_other_slots { &mut missed.other_slot } else { &mut missed.unexplained };
            *cause = (in_any_slot - in_own_slot).into();
            missed.evicted = (ready - in_any_slot).into();
        } else if self.could_be_evicted(request, hit, now) {
            missed.evicted = (ready - hit).into();
        } else if self.needs_checkpoints {
            missed.no_checkpoint = (ready - hit).into();
        } else {
            missed.unexplained = (ready - hit).into();
        }
        self.leave(position);
        (lookup, missed)
    }

    /// Whether enough has gone through the cache, since the first missed block was last used, to push that out.
    fn could_be_evicted(&self, request: &RequestRow, hit: Tokens, now: Nanos) -> bool {
        let scale = self.counted.scale(request);
        let mut before = 0_u32;
        let first_missed = prefix_hashes(prompt_pieces(request)).find(|(_, tokens)| {
            before = before.saturating_add(*tokens);
            scale.convert(before) >= hit.saturating_add(self.block_tokens)
        });
        let since = first_missed.and_then(|(path, _)| self.released.get(&path)).copied().unwrap_or(self.pass.start_ns);
        let passed_through =
            self.footprints.between(since.min(now), now).saturating_sub(whole_tokens(self.pass, request));
        self.pass.kv_tokens.is_some_and(|capacity| passed_through > capacity)
    }

    fn leave(&mut self, position: usize) {
        let request = &self.requests[position];
        self.offered.add(self.repeated.leading(left_behind(request, 0)));
        if let Some(cacheable) = &mut self.cacheable {
            cacheable.add(self.repeated.leading(left_behind(request, 1)));
        }
        self.computing.push(Reverse((request.first_token_ns.unwrap_or(request.last_seen()), position)));
        for (path, _) in prefix_hashes(self.repeated.leading(left_behind(request, 1))) {
            let released = self.released.entry(path).or_default();
            *released = request.last_seen().max(*released);
        }
    }
}
