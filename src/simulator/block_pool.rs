//! A KV cache in blocks. A full block keeps its tokens after its last request has ended, until its room is needed.

pub type BlockId = u32;

/// Stands for no block, and is the head of the ring of evictable blocks.
const NONE: BlockId = 0;

const MAX_BUCKETS: usize = 1 << 22;

#[derive(Clone, Copy, Default)]
struct Block {
    /// Of its tokens and all before them. 0 while it is not full.
    hash: u64,
    users: u32,
    /// Its neighbours among the evictable blocks.
    older: BlockId,
    newer: BlockId,
    /// Its neighbours in the ring of its bucket. Requests that compute the same tokens each keep their own copy there.
    previous: BlockId,
    next: BlockId,
}

pub struct BlockPool {
    capacity: usize,
    /// Up to twice as many as are in use or evictable, so a large cache costs only what is used of it. A new block gets
    /// the next vacant place. That keeps a prompt's blocks together in memory, which reusing an evicted block's would not.
    blocks: Vec<Block>,
    last_allocated: usize,
    in_use: usize,
    evictable: usize,
    /// By the low bits of a hash, the oldest full block with them. Most of a simulation's time goes to this table, and a
    /// general one would scatter the blocks of a prompt over memory.
    buckets: Vec<BlockId>,
}

impl BlockPool {
    pub fn new(capacity: usize) -> BlockPool {
        BlockPool {
            capacity,
            blocks: vec![Block::default()],
            last_allocated: 0,
            in_use: 0,
            evictable: 0,
            buckets: vec![NONE; (4 * capacity).next_power_of_two().min(MAX_BUCKETS)],
        }
    }

    pub fn in_use(&self) -> usize {
        self.in_use
    }

    /// Evictable blocks included.
    pub fn free(&self) -> usize {
        self.capacity - self.in_use
    }

    pub fn find(&self, hash: u64) -> Option<BlockId> {
        let first = self.buckets[self.bucket_of(hash)];
        let next = |id: &BlockId| Some(self.blocks[*id as usize].next).filter(|next| *next != first);
        std::iter::successors(Some(first).filter(|first| *first != NONE), next)
            .find(|id| self.blocks[*id as usize].hash == hash)
    }

    fn bucket_of(&self, hash: u64) -> usize {
        hash as usize & (self.buckets.len() - 1)
    }

    pub fn is_evictable(&self, id: BlockId) -> bool {
        self.blocks[id as usize].users == 0
    }

    /// Adds a user to a block that was found.
    pub fn share(&mut self, id: BlockId) {
        if self.is_evictable(id) {
            self.unlink(id);
            self.in_use += 1;
        }
        self.blocks[id as usize].users += 1;
    }

    /// The caller has checked that one is free.
    pub fn allocate(&mut self) -> BlockId {
        if self.in_use + self.evictable == self.capacity {
            self.evict_oldest();
        }
        self.in_use += 1;
        loop {
            self.last_allocated += 1;
            if self.last_allocated == self.blocks.len() {
                match self.blocks.len() <= 2 * (self.in_use + self.evictable) {
                    true => self.blocks.push(Block::default()),
                    false => self.last_allocated = 1,
                }
            }
            let block = &mut self.blocks[self.last_allocated];
            if block.users == 0 && block.hash == 0 {
                block.users = 1;
                return self.last_allocated as BlockId;
            }
        }
    }

    /// Makes a block that is now full reusable.
    pub fn publish(&mut self, id: BlockId, hash: u64) {
        let bucket = self.bucket_of(hash);
        if self.buckets[bucket] == NONE {
            self.buckets[bucket] = id;
            self.blocks[id as usize].previous = id;
        }
        let first = self.buckets[bucket];
        let last = self.blocks[first as usize].previous;
        self.blocks[id as usize] = Block { hash, previous: last, next: first, ..self.blocks[id as usize] };
        self.blocks[last as usize].next = id;
        self.blocks[first as usize].previous = id;
    }

    /// A request's last block is evicted before its first, since fewer prompts share it.
    pub fn release(&mut self, ids: &[BlockId]) {
        for id in ids.iter().rev().copied() {
            let block = &mut self.blocks[id as usize];
            block.users -= 1;
            if block.users > 0 {
                continue;
            }
            self.in_use -= 1;
            if block.hash == 0 {
                continue;
            }
            self.evictable += 1;
            let newest = self.blocks[NONE as usize].older;
            self.blocks[id as usize].older = newest;
            self.blocks[id as usize].newer = NONE;
            self.blocks[newest as usize].newer = id;
            self.blocks[NONE as usize].older = id;
        }
    }

    fn unlink(&mut self, id: BlockId) {
        self.evictable -= 1;
        let Block { older, newer, .. } = self.blocks[id as usize];
        self.blocks[older as usize].newer = newer;
        self.blocks[newer as usize].older = older;
    }

    fn evict_oldest(&mut self) {
        let id = self.blocks[NONE as usize].newer;
        self.unlink(id);
        let Block { hash, previous, next, .. } = self.blocks[id as usize];
        self.blocks[previous as usize].next = next;
        self.blocks[next as usize].previous = previous;
        let bucket = self.bucket_of(hash);
        if self.buckets[bucket] == id {
            self.buckets[bucket] = if next == id { NONE } else { next };
        }
        self.blocks[id as usize].hash = 0;
    }
}
