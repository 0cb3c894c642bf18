//! The settings of one simulated server.

use serde::{Deserialize, Serialize};

use super::{KvPool, SchedulerKind, Tokens};

/// Of each replica, but for the last two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ServerSettings {
    pub scheduler: SchedulerKind,
    pub slots: u32,
    pub batch_tokens: Tokens,
    pub micro_batch_tokens: Option<Tokens>,
    pub kv_tokens: u64,
    pub block_tokens: Tokens,
    pub kv_pool: KvPool,
    pub prefix_caching: bool,
    pub host_cache_tokens: u64,
    pub replicas: u32,
    pub routing: Routing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Routing {
    RoundRobin,
    /// To the replica with the fewest open requests.
    LeastLoaded,
    /// To the replica that has the most of the prompt cached, unless it is much busier than the least loaded.
    PrefixAffine,
}

impl Routing {
    pub const ALL: [Routing; 3] = [Routing::RoundRobin, Routing::LeastLoaded, Routing::PrefixAffine];

    pub fn name(self) -> &'static str {
        match self {
            Routing::RoundRobin => "round-robin",
            Routing::LeastLoaded => "least-loaded",
            Routing::PrefixAffine => "prefix-affine",
        }
    }
}

impl ServerSettings {
    /// The longest request, prompt and answer together.
    pub fn context_tokens(&self) -> Tokens {
        let block = u64::from(self.block_tokens);
        let tokens = match (self.scheduler, self.kv_pool) {
            (SchedulerKind::TokenBudget, _) => self.kv_tokens / block * block,
            (SchedulerKind::Slots, KvPool::Unified) => self.kv_tokens.next_multiple_of(block),
            (SchedulerKind::Slots, KvPool::Split) => {
                (self.kv_tokens.next_multiple_of(block) / u64::from(self.slots)).max(1).next_multiple_of(block)
            }
        };
        tokens.try_into().unwrap_or(Tokens::MAX)
    }

    /// What the KV cache holds after the engine's rounding.
    pub fn pool_tokens(&self) -> u64 {
        let is_split = (self.scheduler, self.kv_pool) == (SchedulerKind::Slots, KvPool::Split);
        u64::from(self.context_tokens()) * u64::from(if is_split { self.slots } else { 1 })
    }
}
