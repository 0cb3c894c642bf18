//! llama.cpp's scheduler. A request gets the idle slot that holds the most of its prompt, or else the one that has been
//! idle longest. A batch has a token for each decoding slot, and then prompts in the order of their slots.

use std::collections::VecDeque;

use super::host_cache::{Held, HostCache};
use super::job::Job;
use super::micro_batches::{MicroBatches, SlotTokens};
use super::step::{Amount, End, Leftovers, Occupancy, Scheduler, Seat, Step};
use crate::model::{KvPool, ServerSettings, Tokens};

/// A slot is chosen for its prompt only if it holds more than this share of the new one.
const MIN_SIMILARITY: f32 = 0.1;

/// A slot is saved first if the new prompt would keep less of it.
const MIN_KEPT_SHARE: f32 = 0.5;

pub struct Slots {
    settings: ServerSettings,
    context_tokens: Tokens,
    slots: Vec<Slot>,
    host_cache: HostCache,
    /// Not yet looked at. A request that was deferred goes to the front when a slot is released.
    queue: VecDeque<Job>,
    deferred: VecDeque<Job>,
    /// What is left of the batch. It takes several steps only when a unified pool is nearly full.
    batch: VecDeque<(usize, Tokens)>,
    /// The tokens that all slots hold.
    cells: u64,
    releases: i64,
    micro_batches: MicroBatches,
    scratch: Vec<SlotTokens>,
}

#[derive(Clone, Default)]
struct Slot {
    held: Held,
    task: Option<Task>,
    /// Slots are released in this order.
    released: i64,
}

#[derive(Clone)]
struct Task {
    job: Job,
    has_begun: bool,
    generated: Tokens,
}

impl Slots {
    pub fn new(settings: ServerSettings) -> Slots {
        Slots {
            settings,
            context_tokens: settings.context_tokens(),
            slots: vec![Slot::default(); settings.slots as usize],
            host_cache: HostCache::new(settings.host_cache_tokens),
            queue: VecDeque::new(),
            deferred: VecDeque::new(),
            batch: VecDeque::new(),
            cells: 0,
            releases: 0,
            micro_batches: MicroBatches::new(settings),
            scratch: Vec::new(),
        }
    }

    fn is_unified(&self) -> bool {
        self.settings.kv_pool == KvPool::Unified
    }

    fn idle(&self) -> impl DoubleEndedIterator<Item = (usize, &Slot)> {
        self.slots.iter().enumerate().filter(|(_, slot)| slot.task.is_none())
    }

    fn hold(&mut self, slot: usize, held: Held) {
        self.cells = self.cells + u64::from(held.tokens) - u64::from(self.slots[slot].held.tokens);
        self.slots[slot].held = held;
    }

    /// With whether its present prompt should be saved.
    fn choose_slot(&self, job: &Job) -> Option<(usize, bool)> {
        let is_idle = |slot: &usize| self.slots.get(*slot).is_some_and(|slot| slot.task.is_none());
        let known = job.slot.map(usize::from).filter(is_idle);
        let idle = || self.idle().filter(move |(number, _)| known.is_none_or(|known| known == *number));
        let shared = idle().map(|(number, slot)| (slot.held.shared_with(job), number));
        let similar = shared.filter(|(tokens, _)| *tokens as f32 / job.input as f32 > MIN_SIMILARITY);
        match similar.rev().max_by_key(|(tokens, _)| *tokens) {
            Some((tokens, slot)) => {
                Some((slot, (tokens as f32 / self.slots[slot].held.tokens as f32) < MIN_KEPT_SHARE))
            }
            None => idle().rev().min_by_key(|(_, slot)| slot.released).map(|(number, _)| (number, true)),
        }
    }

    fn assign(&mut self, job: Job, step: &mut Step) {
        let Some((slot, should_save)) = self.choose_slot(&job) else { return self.deferred.push_back(job) };
        if should_save && self.host_cache.is_on() {
            let mut copied = self.host_cache.save(&self.slots[slot].held);
            if let Some(loaded) = self.host_cache.take_better(&self.slots[slot].held, &job) {
                self.hold(slot, Held::default());
                if !self.is_unified() || self.cells + u64::from(loaded.tokens) <= self.context_tokens.into() {
                    copied += loaded.tokens;
                    self.hold(slot, loaded);
                }
            }
            self.host_cache.drop_oldest_beyond_capacity();
            step.work.add(Amount::CopiedTokens, copied.into());
            self.list_host_cache(step);
        }
        self.slots[slot].task = Some(Task { job, has_begun: false, generated: 0 });
        if self.is_unified() && self.host_cache.is_on() {
            while let Some(idle) = self.first_idle_with_tokens() {
                step.work.add(Amount::CopiedTokens, self.host_cache.save(&self.slots[idle].held).into());
                self.hold(idle, Held::default());
                self.host_cache.drop_oldest_beyond_capacity();
                self.list_host_cache(step);
            }
        }
    }

    fn list_host_cache(&self, step: &mut Step) {
        for amount in [Amount::ListedPrompts, Amount::LoggedPrompts] {
            step.work.add(amount, self.host_cache.prompts() as f64);
        }
    }

    fn first_idle_with_tokens(&self) -> Option<usize> {
        self.idle().find(|(_, slot)| slot.held.tokens > 0).map(|(number, _)| number)
    }

    fn release(&mut self, slot: usize, end: End, step: &mut Step) {
        let Some(task) = self.slots[slot].task.take() else { return };
        step.end(task.job.id, end);
        self.releases += 1;
        self.slots[slot].released = self.releases;
        if let Some(deferred) = self.deferred.pop_front() {
            self.queue.push_front(deferred);
        }
    }

    fn fill_batch(&mut self, step: &mut Step) {
        let is_decoding = |slot: &Slot| slot.task.as_ref().is_some_and(|task| task.generated > 0);
        self.batch.extend((0..self.slots.len()).filter(|slot| is_decoding(&self.slots[*slot])).map(|slot| (slot, 1)));
        let mut room = self.settings.batch_tokens.saturating_sub(self.batch.len() as Tokens);
        for slot in 0..self.slots.len() {
            let Some(task) = self.slots[slot].task.as_mut().filter(|task| task.generated == 0) else { continue };
            let job = task.job.clone();
            if !std::mem::replace(&mut task.has_begun, true) {
                if job.input >= self.context_tokens {
                    self.release(slot, End::TooLong, step);
                    continue;
                }
                let shared = if self.settings.prefix_caching { self.slots[slot].held.shared_with(&job) } else { 0 };
                let cached = shared.min(job.input - 1);
                self.hold(slot, Held { content: job.content, tokens: cached });
                step.begin(job.id, cached);
            }
            let tokens = (job.input - self.slots[slot].held.tokens).min(room);
            self.batch.extend((tokens > 0).then_some((slot, tokens)));
            room -= tokens;
            if room == 0 {
                return;
            }
        }
    }

    /// How many of the batch's tokens are computed next. While they do not fit, an idle slot is cleared, or else the
    /// number is halved. None if not even one fits.
    fn tokens_that_fit(&mut self, step: &mut Step) -> Option<Tokens> {
        let all: Tokens = self.batch.iter().map(|(_, tokens)| tokens).sum();
        let mut most = self.settings.batch_tokens;
        while self.is_unified() && self.cells + u64::from(most.min(all)) > self.context_tokens.into() {
            match self.first_idle_with_tokens() {
                _ if most == 1 => return None,
                Some(idle) => self.hold(idle, Held::default()),
                None => {
                    most /= 2;
                    step.waited_for_kv = true;
                }
            }
        }
        Some(most.min(all))
    }

    fn compute(&mut self, mut left: Tokens, step: &mut Step) {
        let mut parts = std::mem::take(&mut self.scratch);
        parts.clear();
        let cells_before = self.cells;
        while let Some((slot, waiting)) = self.batch.front_mut().filter(|_| left > 0) {
            let part = SlotTokens { slot: *slot, position: self.slots[*slot].held.tokens, tokens: left.min(*waiting) };
            parts.push(part);
            left -= part.tokens;
            *waiting -= part.tokens;
            if *waiting == 0 {
                self.batch.pop_front();
            }
        }
        let mut ended = Vec::new();
        for &SlotTokens { slot, position, tokens } in &parts {
            let Slot { held, task: Some(task), .. } = &mut self.slots[slot] else { continue };
            held.tokens += tokens;
            self.cells += u64::from(tokens);
            let yields_token = held.tokens >= task.job.input;
            task.generated += Tokens::from(yields_token);
            step.add_seat(Seat { job: task.job.id, tokens, position, yields_token });
            if task.generated >= task.job.output {
                ended.push((slot, End::Complete));
            } else if yields_token && held.tokens + 1 >= self.context_tokens {
                ended.push((slot, End::Cut));
            }
        }
        let open = self.slots.len() - self.idle().count() + self.queue.len() + self.deferred.len();
        step.work.add(Amount::Wakeups, open as f64 * step.work.amounts[Amount::OutputTokens as usize]);
        ended.sort_by_key(|(slot, _)| *slot);
        ended.into_iter().for_each(|(slot, end)| self.release(slot, end, step));
        match self.is_unified() {
            true => self.micro_batches.unified(&parts, cells_before, &mut step.work),
            false => self.micro_batches.split(&mut parts, &mut step.work),
        }
        self.scratch = parts;
    }
}

impl Scheduler for Slots {
    fn add(&mut self, job: Job) {
        self.queue.push_back(job);
    }

    fn step(&mut self, step: &mut Step) {
        if self.batch.is_empty() {
            while let Some(job) = self.queue.pop_front() {
                self.assign(job, step);
            }
            self.fill_batch(step);
        }
        match self.tokens_that_fit(step) {
            Some(tokens) => self.compute(tokens, step),
            None => {
                self.batch.clear();
                for slot in 0..self.slots.len() {
                    if self.slots[slot].task.is_some() {
                        self.release(slot, End::KvFull, step);
                        self.hold(slot, Held::default());
                    }
                }
            }
        }
    }

    fn cached_tokens(&self, job: &Job) -> Tokens {
        let in_slots = self.slots.iter().map(|slot| slot.held.shared_with(job)).max().unwrap_or(0);
        in_slots.max(self.host_cache.most_shared_with(job))
    }

    fn occupancy(&self) -> Occupancy {
        let busy = || self.slots.iter().filter(|slot| slot.task.is_some());
        Occupancy {
            running: busy().count(),
            waiting: self.queue.len() + self.deferred.len(),
            kv_tokens: busy().map(|slot| u64::from(slot.held.tokens)).sum(),
        }
    }

    fn is_about_to_fail(&self) -> bool {
        let is_full = self.is_unified() && self.cells >= self.context_tokens.into();
        is_full && self.first_idle_with_tokens().is_none()
    }

    fn leftovers(&self) -> Leftovers {
        let mut order: Vec<usize> = (0..self.slots.len()).rev().collect();
        order.sort_by_key(|slot| (self.slots[*slot].task.is_some(), self.slots[*slot].released));
        let slots = order.into_iter().map(|slot| (slot, self.slots[slot].held.tokens)).collect();
        Leftovers { slots, saved: self.host_cache.lengths() }
    }

    fn start_with(&mut self, leftovers: &Leftovers) {
        let count = self.slots.len();
        for (&(slot, tokens), rank) in leftovers.slots.iter().rev().filter(|(slot, _)| *slot < count).zip(1..) {
            self.slots[slot].released = -rank;
            let of_others = if self.is_unified() { self.cells } else { 0 };
            if of_others + u64::from(tokens) < self.context_tokens.into() {
                self.hold(slot, Held::unshared(tokens));
            }
        }
        self.host_cache.start_with(&leftovers.saved);
    }
}
