//! vLLM's scheduler. Each step has a budget of tokens, which running requests take first and waiting ones after them.
//! A running request that finds no free block preempts the one that was admitted last.

use std::collections::VecDeque;

use super::block_pool::{BlockId, BlockPool};
use super::job::Job;
use super::recent_sizes::RecentSizes;
use super::step::{Amount, End, Event, Occupancy, Scheduler, Seat, Step};
use crate::model::{ServerSettings, Tokens};

pub struct TokenBudget {
    settings: ServerSettings,
    pool: BlockPool,
    /// In order of admission.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    too_long: Vec<u32>,
    recent_sizes: RecentSizes,
    /// The free blocks with which the first waiting request last did not fit. Until a block is published or more are
    /// free, it will not.
    refused_with: Option<usize>,
}

struct Sequence {
    job: Job,
    generated: Tokens,
    computed: Tokens,
    blocks: Vec<BlockId>,
    /// How many of those are full and reusable.
    published: usize,
    has_begun: bool,
}

impl Sequence {
    fn tokens(&self) -> Tokens {
        self.job.input + self.generated
    }
}

impl TokenBudget {
    pub fn new(settings: ServerSettings) -> TokenBudget {
        let pool = BlockPool::new((settings.context_tokens() / settings.block_tokens) as usize);
        TokenBudget {
            settings,
            pool,
            running: Vec::new(),
            waiting: VecDeque::new(),
            too_long: Vec::new(),
            recent_sizes: RecentSizes::default(),
            refused_with: None,
        }
    }

    fn blocks_for(&self, tokens: Tokens) -> usize {
        tokens.div_ceil(self.settings.block_tokens) as usize
    }

    /// The last token is always computed, since the next one is sampled from it.
    fn cached_blocks(&self, job: &Job, tokens: Tokens) -> impl Iterator<Item = BlockId> {
        let most = if self.settings.prefix_caching { tokens.saturating_sub(1) / self.settings.block_tokens } else { 0 };
        job.content
            .block_hashes(0, self.settings.block_tokens)
            .take(most as usize)
            .map_while(|hash| self.pool.find(hash))
    }

    /// Returns whether any request was preempted.
    fn continue_running(&mut self, budget: &mut Tokens, step: &mut Step) -> bool {
        let mut has_preempted = false;
        while step.batch.len() < self.running.len() && *budget > 0 {
            let position = step.batch.len();
            let sequence = &self.running[position];
            let tokens = (sequence.tokens() - sequence.computed).min(*budget);
            let room = sequence.blocks.len() as u64 * u64::from(self.settings.block_tokens);
            if u64::from(sequence.computed + tokens) > room {
                let needed = self.blocks_for(sequence.computed + tokens) - sequence.blocks.len();
                while needed > self.pool.free() && position < self.running.len() {
                    self.preempt_last(step);
                    has_preempted = true;
                }
                if position == self.running.len() {
                    break;
                }
                self.running[position].blocks.extend((0..needed).map(|_| self.pool.allocate()));
            }
            self.compute(position, tokens, step);
            *budget -= tokens;
        }
        has_preempted
    }

    fn preempt_last(&mut self, step: &mut Step) {
        let Some(sequence) = self.running.pop() else { return };
        self.pool.release(&sequence.blocks);
        step.events.push((sequence.job.id, Event::Preempted));
        self.waiting.push_front(Sequence { computed: 0, blocks: Vec::new(), published: 0, ..sequence });
        self.refused_with = None;
    }

    /// A request is admitted only if its whole prompt fits, though it takes blocks only as it is computed.
    fn admit(&mut self, budget: &mut Tokens, step: &mut Step) {
        while *budget > 0 && self.running.len() < self.settings.slots as usize {
            let Some(first) = self.waiting.front() else { return };
            if self.refused_with.is_some_and(|free| self.pool.free() <= free) {
                step.waited_for_kv = true;
                return;
            }
            let cached: Vec<BlockId> = self.cached_blocks(&first.job, first.tokens()).collect();
            let shared = cached.iter().filter(|block| !self.pool.is_evictable(**block)).count();
            if self.blocks_for(first.tokens()) - shared > self.pool.free() {
                self.refused_with = Some(self.pool.free());
                step.waited_for_kv = true;
                return;
            }
            self.refused_with = None;
            let Some(mut sequence) = self.waiting.pop_front() else { return };
            cached.iter().for_each(|block| self.pool.share(*block));
            sequence.computed = cached.len() as Tokens * self.settings.block_tokens;
            sequence.published = cached.len();
            sequence.blocks = cached;
            if !std::mem::replace(&mut sequence.has_begun, true) {
                step.begin(sequence.job.id, sequence.computed);
            }
            let tokens = (sequence.tokens() - sequence.computed).min(*budget);
            let needed = self.blocks_for(sequence.computed + tokens) - sequence.blocks.len();
            sequence.blocks.extend((0..needed).map(|_| self.pool.allocate()));
            self.running.push(sequence);
            self.compute(self.running.len() - 1, tokens, step);
            *budget -= tokens;
        }
    }

    /// Blocks are reusable as soon as they are scheduled, so a later request of the same batch finds them.
    fn compute(&mut self, position: usize, tokens: Tokens, step: &mut Step) {
        let block_tokens = self.settings.block_tokens;
        let sequence = &mut self.running[position];
        let yields_token = sequence.computed + tokens == sequence.tokens();
        step.add_seat(Seat { job: sequence.job.id, tokens, position: sequence.computed, yields_token });
        sequence.computed += tokens;
        sequence.generated += Tokens::from(yields_token);
        let has_filled_one = u64::from(sequence.computed) >= (sequence.published as u64 + 1) * u64::from(block_tokens);
        if has_filled_one && self.settings.prefix_caching {
            let full = (sequence.computed / block_tokens) as usize;
            let hashes = sequence.job.content.block_hashes(sequence.published, block_tokens);
            for (block, hash) in sequence.blocks[sequence.published..full].iter().zip(hashes) {
                self.pool.publish(*block, hash);
            }
            sequence.published = full;
            self.refused_with = None;
        }
    }
}

impl Scheduler for TokenBudget {
    fn add(&mut self, job: Job) {
        if job.input.saturating_add(job.output) > self.settings.context_tokens() {
            self.too_long.push(job.id);
            return;
        }
        self.waiting.push_back(Sequence {
            job,
            generated: 0,
            computed: 0,
            blocks: Vec::new(),
            published: 0,
            has_begun: false,
        });
    }

    fn step(&mut self, step: &mut Step) {
        if !self.too_long.is_empty() {
            self.too_long.drain(..).for_each(|job| step.end(job, End::TooLong));
            return;
        }
        let mut budget = self.settings.batch_tokens;
        if !self.continue_running(&mut budget, step) {
            self.admit(&mut budget, step);
        }
        let tokens = self.settings.batch_tokens - budget;
        if tokens > 0 {
            step.work.passes.push(tokens);
            step.work.add(Amount::NewGraphs, self.recent_sizes.add(tokens).into());
        }
        for sequence in self.running.extract_if(.., |sequence| sequence.generated >= sequence.job.output) {
            self.pool.release(&sequence.blocks);
            step.end(sequence.job.id, End::Complete);
            self.refused_with = None;
        }
    }

    fn cached_tokens(&self, job: &Job) -> Tokens {
        self.cached_blocks(job, job.input).count() as Tokens * self.settings.block_tokens
    }

    fn occupancy(&self) -> Occupancy {
        let kv_tokens = self.pool.in_use() as u64 * u64::from(self.settings.block_tokens);
        Occupancy { running: self.running.len(), waiting: self.waiting.len(), kv_tokens }
    }
}
