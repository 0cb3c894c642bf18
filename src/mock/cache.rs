//! The mock's KV cache: the blocks of running requests, and free blocks that stay cached until their space is needed.

use std::collections::{BTreeMap, HashMap};

use crate::model::mix;

pub struct KvCache {
    capacity: usize,
    block_tokens: usize,
    caches_prefixes: bool,
    /// Each computed block, by its hash.
    blocks: HashMap<u64, KvBlock>,
    /// The hashes of the blocks that no request references, by the time at which they were freed.
    free: BTreeMap<u64, u64>,
    /// Blocks that are held but not yet computed, or not yet full.
    private: usize,
    clock: u64,
}

struct KvBlock {
    references: u32,
    freed_at: u64,
}

/// The blocks of one request.
#[derive(Default)]
pub struct Allocation {
    shared: Vec<u64>,
    private: usize,
}

impl KvCache {
    pub fn new(tokens: usize, block_tokens: usize, caches_prefixes: bool) -> KvCache {
        KvCache {
            capacity: tokens / block_tokens,
            block_tokens,
            caches_prefixes,
            blocks: HashMap::new(),
            free: BTreeMap::new(),
            private: 0,
            clock: 0,
        }
    }

    fn used_blocks(&self) -> usize {
        self.blocks.len() - self.free.len() + self.private
    }

    pub fn usage(&self) -> f64 {
        self.used_blocks() as f64 / self.capacity.max(1) as f64
    }

    fn hashes<'a>(&self, tokens: &'a [u64]) -> impl Iterator<Item = u64> + use<'a> {
        tokens.chunks_exact(self.block_tokens).scan(0, |hash, block| {
            *hash = block.iter().fold(*hash, |hash, token| mix(hash, *token));
            Some(*hash)
        })
    }

    /// Allocates `needed_tokens` for a request whose prompt is `tokens`, and returns how many of those were cached. The
    /// last token is always computed.
    pub fn admit(&mut self, tokens: &[u64], needed_tokens: usize) -> Option<(Allocation, usize)> {
        let reusable = &tokens[..tokens.len().saturating_sub(1)];
        let shared: Vec<u64> = self.hashes(reusable).take_while(|hash| self.blocks.contains_key(hash)).collect();
        let free_hits = shared.iter().filter(|hash| self.blocks[hash].references == 0).count();
        if self.used_blocks() + free_hits + needed_tokens.div_ceil(self.block_tokens) - shared.len() > self.capacity {
            return None;
        }
        shared.iter().for_each(|hash| self.reference(*hash));
        let cached = shared.len() * self.block_tokens;
        let mut allocation = Allocation { shared, private: 0 };
        self.grow(&mut allocation, needed_tokens).then_some((allocation, cached))
    }

    fn reference(&mut self, hash: u64) {
        let block = self.blocks.entry(hash).or_insert(KvBlock { references: 0, freed_at: 0 });
        self.free.remove(&std::mem::take(&mut block.freed_at));
        block.references += 1;
    }

    /// False if there is no room for that many tokens.
    pub fn grow(&mut self, allocation: &mut Allocation, tokens: usize) -> bool {
        let more = tokens.div_ceil(self.block_tokens).saturating_sub(allocation.shared.len() + allocation.private);
        if self.used_blocks() + more > self.capacity {
            return false;
        }
        allocation.private += more;
        self.private += more;
        while self.blocks.len() + self.private > self.capacity
            && let Some((_, oldest)) = self.free.pop_first()
        {
            self.blocks.remove(&oldest);
        }
        true
    }

    /// Lets others reuse the whole blocks of `tokens`, now that they are computed.
    pub fn publish(&mut self, allocation: &mut Allocation, tokens: &[u64]) {
        if !self.caches_prefixes {
            return;
        }
        for hash in self.hashes(tokens).skip(allocation.shared.len()).take(allocation.private) {
            self.reference(hash);
            allocation.shared.push(hash);
            allocation.private -= 1;
            self.private -= 1;
        }
    }

    /// A prompt's end is freed first, and so is evicted first.
    pub fn release(&mut self, allocation: Allocation) {
        self.private -= allocation.private;
        for hash in allocation.shared.into_iter().rev() {
            let Some(block) = self.blocks.get_mut(&hash) else { continue };
            block.references -= 1;
            if block.references == 0 {
                self.clock += 1;
                block.freed_at = self.clock;
                self.free.insert(self.clock, hash);
            }
        }
    }
}
