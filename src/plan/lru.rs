//! The hits of least-recently-used caches of many sizes, in one pass (Mattson's stack distances).
//!
//! Requests take no time, and only prompts are cached. A request's blocks are used from last to first, so a prefix is
//! evicted after everything that follows it.

use crate::model::{PrefixMap, Tokens, prefix_hashes};
use crate::workload::{Segment, TextSource, piece_scale};

pub struct LruCaches {
    /// The size of a recording's block. A block takes this much even if a prompt ends inside it, and is evicted whole.
    block_tokens: Option<f64>,
    /// Each cache size in tokens, with its hits in tokens.
    pub hits: Vec<(u64, u64)>,
    entries: PrefixMap<CacheEntry>,
    /// Each entry's size, at the position of its last use.
    sizes: FenwickTree,
}

#[derive(Clone, Copy)]
struct CacheEntry {
    last_use: usize,
    tokens: Tokens,
    size: f64,
}

impl LruCaches {
    pub fn new(sizes: impl IntoIterator<Item = u64>, block_tokens: Option<f64>) -> LruCaches {
        LruCaches {
            block_tokens,
            hits: sizes.into_iter().map(|size| (size, 0)).collect(),
            entries: PrefixMap::default(),
            sizes: FenwickTree::default(),
        }
    }

    pub fn add(&mut self, prompt: &[Segment]) {
        let cacheable =
            prompt.iter().filter(|segment| self.block_tokens.is_none() || segment.source == TextSource::Block);
        let hashes: Vec<(u64, Tokens)> =
            prefix_hashes(cacheable.flat_map(|segment| segment.pieces(segment.tokens))).collect();
        let scale = piece_scale(prompt);
        self.count_hits(&hashes, scale);
        for (hash, tokens) in hashes.into_iter().rev() {
            self.mark_used(hash, tokens, scale);
        }
        if self.sizes.len() > 4 * self.entries.len() {
            self.compact();
        }
    }

    fn count_hits(&mut self, hashes: &[(u64, Tokens)], scale: f64) {
        let mut found = vec![0; self.hits.len()];
        let total = self.sizes.sum_through(self.sizes.len());
        for (hash, tokens) in hashes {
            let Some(entry) = self.entries.get(hash) else { break };
            let used_since = total - self.sizes.sum_through(entry.last_use);
            let shared = u64::from(entry.tokens.min(*tokens));
            for ((size, _), hits) in self.hits.iter().zip(&mut found) {
                let room = *size as f64 - used_since;
                *hits += match self.block_tokens {
                    Some(block_tokens) if room + 1e-6 >= block_tokens => shared,
                    Some(_) => 0,
                    None => shared.min((room / scale) as u64),
                };
            }
        }
        for ((_, hits), found) in self.hits.iter_mut().zip(found) {
            *hits += (found as f64 * scale).round() as u64;
        }
    }

    fn mark_used(&mut self, hash: u64, mut tokens: Tokens, scale: f64) {
        if let Some(entry) = self.entries.get(&hash) {
            self.sizes.subtract(entry.last_use, entry.size);
            tokens = tokens.max(entry.tokens);
        }
        let size = self.block_tokens.unwrap_or(f64::from(tokens) * scale);
        let last_use = self.sizes.push(size);
        self.entries.insert(hash, CacheEntry { last_use, tokens, size });
    }

    /// Drops the positions of all uses but each entry's last, so that memory follows the entries and not the uses.
    fn compact(&mut self) {
        let mut entries: Vec<&mut CacheEntry> = self.entries.values_mut().collect();
        entries.sort_unstable_by_key(|entry| entry.last_use);
        self.sizes.0.clear();
        for entry in entries {
            entry.last_use = self.sizes.push(entry.size);
        }
    }
}

/// Prefix sums of a list that grows and changes. Positions count from 1.
#[derive(Default)]
struct FenwickTree(Vec<f64>);

impl FenwickTree {
    fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns the value's position.
    fn push(&mut self, value: f64) -> usize {
        let position = self.len() + 1;
        let covered = self.sum_through(position - 1) - self.sum_through(position & (position - 1));
        self.0.push(covered + value);
        position
    }

    fn subtract(&mut self, mut position: usize, value: f64) {
        while let Some(node) = self.0.get_mut(position - 1) {
            *node -= value;
            position += position & position.wrapping_neg();
        }
    }

    fn sum_through(&self, mut position: usize) -> f64 {
        let mut sum = 0.0;
        while position > 0 {
            sum += self.0[position - 1];
            position &= position - 1;
        }
        sum
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ContentId;
    use crate::workload::Role;

    #[test]
    fn prompts_that_come_round_in_turn_hit_only_if_all_fit_and_take_no_more_memory_with_time() {
        let mut caches = LruCaches::new([200, 250, 300], None);
        for number in 0..3000 {
            caches.add(&[Segment::words(ContentId(number % 3), 100, Role::User)]);
        }
        assert_eq!(caches.hits, [(200, 0), (250, 2997 * 50), (300, 2997 * 100)]);
        assert!(caches.sizes.len() <= 12);
    }
}
