//! How large a cache, and how many slots, launched engines get. All get the same number of tokens.

use std::collections::BTreeMap;

use super::kv_blocks::{BlockHistory, BlockKnowledge, BlockPool, BlockRatio};
use super::{Deployment, Lineup, LineupEntry, flag_value};
use crate::model::{KvPool, Tokens};
use crate::workload::CacheRequest;

/// Limits are rounded to this, which every engine's block size divides.
const TOKEN_MULTIPLE: Tokens = 256;

/// The default number of slots for an open loop, which has no number of users.
const OPEN_LOOP_SLOTS: u32 = 16;
const MAX_OPEN_LOOP_SLOTS: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sizing {
    pub slots: u32,
    /// None leaves an engine without slots at its own default.
    pub kv_tokens: Option<Tokens>,
    pub kv_pool: KvPool,
    /// The longest request, prompt and answer together.
    pub context_tokens: Tokens,
    pub connections: u32,
    /// The most slots that any entry has, since its own flags may give it more.
    most_slots: u32,
    /// The only part that differs between engines.
    blocks: BlockKnowledge,
}

/// llama.cpp stops one token short of its limit.
fn context_for(longest: Tokens) -> Tokens {
    longest.saturating_add(TOKEN_MULTIPLE) / TOKEN_MULTIPLE * TOKEN_MULTIPLE
}

/// The number that an entry's own `args` give to the flag that abreast sets the slots with.
fn own_slots(entry: &LineupEntry) -> Option<u32> {
    let Deployment::Launched(settings) = &entry.deployment else { return None };
    let launch = entry.kind.as_ref()?.launch.as_ref()?;
    let flag = launch.flag_for(&["{slots}"])?;
    flag_value(&settings.args, &launch.spellings_of(flag))?.parse().ok()
}

impl Sizing {
    /// `users` is None for an open loop. Unless `overload` is set, there are only as many slots as leave each enough
    /// for the longest request.
    pub fn new(lineup: &Lineup, asked: &CacheRequest, users: Option<u32>, longest: Tokens, overload: bool) -> Sizing {
        let kv_pool = asked.kv_pool.unwrap_or(lineup.kv_pool);
        let budget = asked.kv_tokens.or(lineup.kv_tokens).map(|tokens| tokens / TOKEN_MULTIPLE * TOKEN_MULTIPLE);
        let context_tokens = context_for(longest);
        let launched = lineup.entries.iter().filter(|entry| matches!(entry.deployment, Deployment::Launched(_)));
        let launches = launched.filter_map(|entry| entry.kind.as_ref()?.launch.as_ref());
        let multiple = launches.clone().filter_map(|launch| launch.slot_multiple).max();
        let max_slots = launches.filter_map(|launch| launch.max_slots).min().unwrap_or(u32::MAX).max(1);
        let split = budget.zip(multiple).filter(|_| kv_pool == KvPool::Split);
        let slots_that_fit =
            split.map(|(budget, multiple)| (budget / if overload { multiple.max(1) } else { context_tokens }).max(1));
        let wanted_slots = match users {
            Some(users) => users.min(slots_that_fit.unwrap_or(users)),
            None => slots_that_fit.map_or(OPEN_LOOP_SLOTS, |slots_that_fit| slots_that_fit.min(MAX_OPEN_LOOP_SLOTS)),
        };
        let slots = asked.slots.unwrap_or(wanted_slots.min(max_slots));
        let in_whole_slots = |(budget, multiple): (Tokens, Tokens)| {
            (budget / slots / multiple.max(1)).max(1).saturating_mul(multiple).saturating_mul(slots)
        };
        let kv_tokens = split.map(in_whole_slots).or(budget);
        let context_tokens = context_tokens.min(kv_tokens.unwrap_or(Tokens::MAX));
        let most_slots = lineup.entries.iter().filter_map(own_slots).fold(slots, u32::max);
        let connections = users.unwrap_or(256).max(slots);
        Sizing { slots, kv_tokens, kv_pool, context_tokens, connections, most_slots, blocks: BlockKnowledge::Assumed }
    }

    /// The same, for one engine.
    pub fn with_blocks(self, history: &BlockHistory) -> Sizing {
        match (history.at(self.context_tokens), self.blocks) {
            (BlockKnowledge::Assumed | BlockKnowledge::Unknown, BlockKnowledge::Measured(_)) => self,
            (blocks, _) => Sizing { blocks, ..self },
        }
    }

    /// The same, with the blocks of a launch in another run, until the engine shows its own.
    pub fn with_blocks_of(self, facts: &BTreeMap<String, String>) -> Sizing {
        BlockPool::from_facts(facts)
            .map_or(self, |pool| Sizing { blocks: BlockKnowledge::Measured(pool.ratio), ..self })
    }

    /// The blocks that hold `kv_tokens`. `block_tokens` is the size that the engine is told to use.
    pub fn kv_blocks(&self, block_tokens: Option<Tokens>) -> Option<u32> {
        let ratio = match self.blocks {
            BlockKnowledge::Measured(ratio) => ratio,
            BlockKnowledge::Assumed => BlockRatio::of_block(block_tokens?),
            BlockKnowledge::Unknown => return None,
        };
        Some(ratio.blocks_for(self.kv_tokens?, self.context_tokens))
    }

    /// The same, with room for a request of `longest` tokens if the cache has it.
    pub fn with_context(self, longest: Tokens) -> Sizing {
        Sizing { context_tokens: context_for(longest).min(self.kv_tokens.unwrap_or(Tokens::MAX)), ..self }
    }

    /// The cache size for an engine that must be given one. By default every slot has room for the longest request.
    pub fn pool_tokens(&self) -> Tokens {
        self.kv_tokens.unwrap_or(self.context_tokens.saturating_mul(self.most_slots))
    }
}
