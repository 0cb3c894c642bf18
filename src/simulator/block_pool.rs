//! A KV cache in blocks. A full block keeps its tokens after its last request has ended, until its room is needed.

use std::collections::hash_map::Entry;

use crate::model::PrefixMap;

pub type BlockId = u32;

/// Stands for no block, and is the head of the ring of evictable blocks.
const NONE: BlockId = 0;

#[derive(Clone, Copy, Default)]
struct Block {
    /// Of its tokens and all before them. 0 while it is not full.
    hash: u64,
    users: u32,
    /// Its neighbours among the evictable blocks.
    older: BlockId,
    newer: BlockId,
    /// The next block with the same hash. Requests that compute the same tokens each keep their own copy.
    copy: BlockId,
}

pub struct BlockPool {
    capacity: usize,
    /// Blocks are made when they are first needed, so a large cache costs only what is used of it.
    blocks: Vec<Block>,
    /// Those that hold nothing to reuse. They are taken first.
    empty: Vec<BlockId>,
    in_use: usize,
    /// The first and the last block with each hash.
    by_hash: PrefixMap<(BlockId, BlockId)>,
}

impl BlockPool {
    pub fn new(capacity: usize) -> BlockPool {
        BlockPool {
            capacity,
            blocks: vec![Block::default()],
            empty: Vec::new(),
            in_use: 0,
            by_hash: PrefixMap::default(),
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
        self.by_hash.get(&hash).map(|(first, _)| *first)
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
        let id = match self.empty.pop() {
            Some(id) => id,
            None if self.blocks.len() <= self.capacity => {
                self.blocks.push(Block::default());
                (self.blocks.len() - 1) as BlockId
            }
            None => self.evict_oldest(),
        };
        self.blocks[id as usize].users = 1;
        self.in_use += 1;
        id
    }

    /// Makes a block that is now full reusable.
    pub fn publish(&mut self, id: BlockId, hash: u64) {
        self.blocks[id as usize].hash = hash;
        let (_, last) = self.by_hash.entry(hash).or_insert((id, id));
        if *last != id {
            self.blocks[*last as usize].copy = id;
            *last = id;
        }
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
                self.empty.push(id);
                continue;
            }
            let newest = self.blocks[NONE as usize].older;
            self.blocks[id as usize].older = newest;
            self.blocks[id as usize].newer = NONE;
            self.blocks[newest as usize].newer = id;
            self.blocks[NONE as usize].older = id;
        }
    }

    fn unlink(&mut self, id: BlockId) {
        let Block { older, newer, .. } = self.blocks[id as usize];
        self.blocks[older as usize].newer = newer;
        self.blocks[newer as usize].older = older;
    }

    fn evict_oldest(&mut self) -> BlockId {
        let id = self.blocks[NONE as usize].newer;
        self.unlink(id);
        let Block { hash, copy, .. } = std::mem::take(&mut self.blocks[id as usize]);
        let Entry::Occupied(mut copies) = self.by_hash.entry(hash) else { return id };
        let (first, last) = copies.get_mut();
        if *first != id {
            let mut before = *first;
            while self.blocks[before as usize].copy != id {
                before = self.blocks[before as usize].copy;
            }
            self.blocks[before as usize].copy = copy;
            if *last == id {
                *last = before;
            }
        } else if copy == NONE {
            copies.remove();
        } else {
            *first = copy;
        }
        id
    }
}
