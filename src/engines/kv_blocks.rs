//! Converts between tokens and blocks, for an engine whose KV cache is sized in blocks.
//!
//! The engine chooses its block size for the model and the device. With sliding-window or recurrent layers a request
//! also takes blocks for each group of layers, in a number that depends on its length. So abreast reads what a launch
//! holds, and launches the engine again if that calls for another number of blocks.

use std::collections::BTreeMap;
use std::path::Path;

use super::weights;
use crate::model::{Attention, Tokens, fact_number};

/// `blocks` of each rank hold `tokens` on each of `ranks`, which are data-parallel engines with a cache each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockRatio {
    tokens: u64,
    blocks: u64,
    ranks: u64,
    /// It holds only for requests of `tokens`.
    depends_on_length: bool,
}

impl BlockRatio {
    pub fn of_block(block_tokens: Tokens) -> BlockRatio {
        BlockRatio { tokens: block_tokens.max(1).into(), blocks: 1, ranks: 1, depends_on_length: false }
    }

    /// The blocks that each rank needs so that all hold `kv_tokens`, and each holds one longest request.
    pub fn blocks_for(self, kv_tokens: Tokens, context_tokens: Tokens) -> u32 {
        let on_each_rank = u64::from(kv_tokens).div_ceil(self.ranks).max(context_tokens.into());
        on_each_rank.saturating_mul(self.blocks).div_ceil(self.tokens).try_into().unwrap_or(u32::MAX)
    }
}

/// The blocks of a running engine.
#[derive(Clone, Copy, Debug)]
pub struct BlockPool {
    blocks_on_each_rank: u64,
    pub(super) ratio: BlockRatio,
}

impl BlockPool {
    /// None if the engine does not say enough.
    pub fn from_facts(facts: &BTreeMap<String, String>) -> Option<BlockPool> {
        let number = |fact| fact_number(facts, fact).map(u64::from);
        let block_tokens = number("block_tokens")?;
        let ranks = number("kv_ranks").unwrap_or(1);
        let blocks_on_each_rank = number("kv_blocks")? / ranks;
        let plain = BlockRatio { tokens: block_tokens, blocks: 1, ranks, depends_on_length: false };
        let Some(stated_tokens) = number("kv_rank_tokens") else {
            let is_plain = Attention::from_facts(facts).is_none_or(|attention| attention == Attention::Full);
            return is_plain.then_some(BlockPool { blocks_on_each_rank, ratio: plain });
        };
        // The engine states how many longest requests fit, times their length.
        let tokens = number("context_tokens").unwrap_or(block_tokens);
        let blocks = ((blocks_on_each_rank * tokens + stated_tokens / 2) / stated_tokens).max(1);
        let ratio = if blocks == tokens.div_ceil(block_tokens) {
            plain
        } else {
            BlockRatio { tokens, blocks, ranks, depends_on_length: true }
        };
        Some(BlockPool { blocks_on_each_rank, ratio })
    }

    /// What requests can hold, on all ranks together.
    pub fn tokens(self, reserved_blocks: u32) -> u64 {
        let BlockRatio { tokens, blocks, ranks, .. } = self.ratio;
        self.blocks_on_each_rank.saturating_sub(reserved_blocks.into()) * tokens / blocks * ranks
    }

    /// The length of request that its size is stated for, if it holds more or fewer tokens of other lengths.
    pub fn request_tokens(self) -> Option<Tokens> {
        self.ratio.depends_on_length.then(|| self.ratio.tokens.try_into().ok())?
    }
}

/// What is known about an engine's blocks before a launch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum BlockKnowledge {
    /// Each block is taken to hold the block size that the command gives, if it gives one.
    #[default]
    Assumed,
    /// The engine is left to size its cache, so that it can be read.
    Unknown,
    Measured(BlockRatio),
}

/// What an engine's launches have shown about its blocks.
#[derive(Debug, Default)]
pub struct BlockHistory {
    /// Each with the longest request that the launch was for.
    measured: Vec<(Tokens, BlockRatio)>,
    has_layer_groups: bool,
}

impl BlockHistory {
    pub fn new(model: Option<&str>) -> BlockHistory {
        let attention = model.and_then(|model| weights::attention(Path::new(model)));
        BlockHistory { measured: Vec::new(), has_layer_groups: attention.is_some_and(|kind| kind != Attention::Full) }
    }

    pub fn at(&self, context_tokens: Tokens) -> BlockKnowledge {
        let applies = |(context, ratio): &&(Tokens, BlockRatio)| *context == context_tokens || !ratio.depends_on_length;
        match self.measured.iter().find(applies) {
            Some((_, ratio)) => BlockKnowledge::Measured(*ratio),
            None if self.has_layer_groups || !self.measured.is_empty() => BlockKnowledge::Unknown,
            None => BlockKnowledge::Assumed,
        }
    }

    pub fn add_launch(&mut self, context_tokens: Tokens, facts: &BTreeMap<String, String>) {
        if !matches!(self.at(context_tokens), BlockKnowledge::Measured(_)) {
            self.measured.extend(BlockPool::from_facts(facts).map(|pool| (context_tokens, pool.ratio)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts(pairs: &str) -> BTreeMap<String, String> {
        let pairs = pairs.split(", ").map(|pair| pair.split_once('=').unwrap());
        pairs.map(|(fact, value)| (fact.to_owned(), value.to_owned())).collect()
    }

    fn size(pairs: &str) -> Option<(u64, Option<Tokens>)> {
        BlockPool::from_facts(&facts(pairs)).map(|pool| (pool.tokens(1), pool.request_tokens()))
    }

    /// A request of 1,024 tokens takes 8 blocks for its full layers, and 9 for each of five groups with a window.
    const SLIDING: &str = "block_tokens=128, kv_blocks=213, kv_rank_tokens=4115, context_tokens=1024";

    #[test]
    fn a_cache_holds_its_blocks_without_the_reserved_one_on_each_rank() {
        // 129 blocks are 4.03 requests of 1,000 tokens, since each takes 32.
        let dense = "block_tokens=32, kv_rank_tokens=4031, context_tokens=1000";
        assert_eq!(size(&format!("{dense}, kv_blocks=129")), Some((4096, None)));
        assert_eq!(size(&format!("{dense}, kv_blocks=258, kv_ranks=2")), Some((8192, None)));
        assert_eq!(size(SLIDING), Some((4096, Some(1024))));
    }

    #[test]
    fn blocks_alone_give_no_size_for_a_model_with_groups_of_layers() {
        assert_eq!(size("block_tokens=32, kv_blocks=129"), Some((4096, None)));
        assert_eq!(size("block_tokens=32, kv_blocks=129, attention=recurrent"), None);
    }

    #[test]
    fn a_launch_shows_the_blocks_for_every_length_only_if_they_do_not_depend_on_it() {
        let blocks = |history: &BlockHistory, kv_tokens, context_tokens| match history.at(context_tokens) {
            BlockKnowledge::Measured(ratio) => Some(ratio.blocks_for(kv_tokens, context_tokens)),
            _ => None,
        };
        let mut sliding = BlockHistory::default();
        sliding.add_launch(1024, &facts(SLIDING));
        assert_eq!(blocks(&sliding, 8192, 1024), Some(8 * 53));
        assert_eq!(sliding.at(2048), BlockKnowledge::Unknown);
        let mut two_ranks = BlockHistory::default();
        two_ranks.add_launch(1024, &facts("block_tokens=64, kv_blocks=2000, kv_ranks=2"));
        assert_eq!([blocks(&two_ranks, 8192, 2048), blocks(&two_ranks, 8192, 8192)], [Some(64), Some(128)]);
    }
}
