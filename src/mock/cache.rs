//! The mock's KV cache: blocks that running requests hold, and free ones kept for reuse until the room is needed.

use std::collections::{BTreeMap, HashMap};

use crate::model::mix;

pub struct Cache {
    capacity: usize,
    block_tokens: usize,
    reuses: bool,
    /// Each computed block by its hash, with the requests that hold it, or else its place among the free.
    blocks: HashMap<u64, Block>,
    free: BTreeMap<u64, u64>,
    /// Blocks that are held but not yet computed, or not yet full.
    private: usize,
    clock: u64,
}

struct Block {
    holders: u32,
    freed_at: u64,
}

/// What one request holds.
#[derive(Default)]
pub struct Holding {
    shared: Vec<u64>,
    private: usize,
}

impl Cache {
    pub fn new(tokens: usize, block_tokens: usize, reuses: bool) -> Cache {
        Cache {
            capacity: tokens / block_tokens,
            block_tokens,
            reuses,
            blocks: HashMap::new(),
            free: BTreeMap::new(),
            private: 0,
            clock: 0,
        }
    }

    fn held(&self) -> usize {
        self.blocks.len() - self.free.len() + self.private
    }

    pub fn usage(&self) -> f64 {
        self.held() as f64 / self.capacity.max(1) as f64
    }

    fn hashes<'a>(&self, tokens: &'a [u64]) -> impl Iterator<Item = u64> + use<'a> {
        tokens.chunks_exact(self.block_tokens).scan(0, |hash, block| {
            *hash = block.iter().fold(*hash, |hash, token| mix(hash, *token));
            Some(*hash)
        })
    }

    /// Takes room for `room` tokens that start with `tokens`, and gives how many of those were cached. The last
    /// token is always computed.
    pub fn admit(&mut self, tokens: &[u64], room: usize) -> Option<(Holding, usize)> {
        let reusable = &tokens[..tokens.len().saturating_sub(1)];
        let shared: Vec<u64> = self.hashes(reusable).take_while(|hash| self.blocks.contains_key(hash)).collect();
        let revived = shared.iter().filter(|hash| self.blocks[hash].holders == 0).count();
        if self.held() + revived + room.div_ceil(self.block_tokens) - shared.len() > self.capacity {
            return None;
        }
        shared.iter().for_each(|hash| self.hold(*hash));
        let (cached, mut holding) = (shared.len() * self.block_tokens, Holding { shared, private: 0 });
        self.grow(&mut holding, room).then_some((holding, cached))
    }

    fn hold(&mut self, hash: u64) {
        let block = self.blocks.entry(hash).or_insert(Block { holders: 0, freed_at: 0 });
        self.free.remove(&std::mem::take(&mut block.freed_at));
        block.holders += 1;
    }

    /// False if there is no room for that many tokens.
    pub fn grow(&mut self, holding: &mut Holding, tokens: usize) -> bool {
        let more = tokens.div_ceil(self.block_tokens).saturating_sub(holding.shared.len() + holding.private);
        if self.held() + more > self.capacity {
            return false;
        }
        (holding.private, self.private) = (holding.private + more, self.private + more);
        while self.blocks.len() + self.private > self.capacity
            && let Some((_, oldest)) = self.free.pop_first()
        {
            self.blocks.remove(&oldest);
        }
        true
    }

    /// Lets others reuse the whole blocks of `tokens`, now that they are computed.
    pub fn publish(&mut self, holding: &mut Holding, tokens: &[u64]) {
        for hash in self.hashes(tokens).skip(holding.shared.len()).take(if self.reuses { holding.private } else { 0 }) {
            self.hold(hash);
            holding.shared.push(hash);
            (holding.private, self.private) = (holding.private - 1, self.private - 1);
        }
    }

    /// A prompt's end is freed first, and so is evicted first.
    pub fn release(&mut self, holding: Holding) {
        self.private -= holding.private;
        for hash in holding.shared.into_iter().rev() {
            let Some(block) = self.blocks.get_mut(&hash) else { continue };
            block.holders -= 1;
            if block.holders == 0 {
                self.clock += 1;
                block.freed_at = self.clock;
                self.free.insert(self.clock, hash);
            }
        }
    }
}
