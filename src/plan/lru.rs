//! The hits of least-recently-used caches of many sizes, in one pass (Mattson's stack distances).
//!
//! Requests take no time, and only prompts are cached. A request's blocks are touched from last to first, so a
//! prefix always outlives what follows it.

use std::collections::HashMap;

use crate::model::{Tokens, paths};
use crate::workload::{Segment, Source};

pub struct Caches {
    /// A recording's block: it fills this much even where a prompt ends inside it, and is kept or lost whole.
    block: Option<f64>,
    /// Each size in tokens, with its hits.
    pub hits: Vec<(u64, u64)>,
    latest: HashMap<u64, Touch>,
    /// A Fenwick tree of the tokens that each touch still holds, in order of time.
    held: Vec<f64>,
}

#[derive(Clone, Copy)]
struct Touch {
    time: usize,
    tokens: Tokens,
    size: f64,
}

impl Caches {
    pub fn new(sizes: impl IntoIterator<Item = u64>, block: Option<f64>) -> Caches {
        Caches {
            block,
            hits: sizes.into_iter().map(|size| (size, 0)).collect(),
            latest: HashMap::new(),
            held: vec![0.0],
        }
    }

    pub fn add(&mut self, prompt: &[Segment]) {
        let cached: Vec<&Segment> =
            prompt.iter().filter(|segment| self.block.is_none() || segment.source == Source::Block).collect();
        let path: Vec<(u64, Tokens)> = paths(cached.iter().map(|segment| (segment.content, segment.tokens))).collect();
        let total = self.held_until(self.held.len() - 1);
        for (key, tokens) in &path {
            let Some(touch) = self.latest.get(key).copied() else { break };
            let (newer, shared) = (total - self.held_until(touch.time), touch.tokens.min(*tokens));
            for (size, hits) in &mut self.hits {
                let room = *size as f64 - newer;
                *hits += match self.block {
                    Some(block) => u64::from(if room + 1e-6 >= block { shared } else { 0 }),
                    None => (room as u64).min(shared.into()),
                };
            }
        }
        for (key, tokens) in path.into_iter().rev() {
            let earlier = self.latest.get(&key).copied();
            earlier.into_iter().for_each(|earlier| self.release(earlier));
            let tokens = earlier.map_or(tokens, |earlier| earlier.tokens.max(tokens));
            let touch = Touch { time: self.held.len(), tokens, size: self.block.unwrap_or(tokens.into()) };
            let covered = self.held_until(touch.time - 1) - self.held_until(touch.time & (touch.time - 1));
            self.held.push(covered + touch.size);
            self.latest.insert(key, touch);
        }
    }

    fn held_until(&self, time: usize) -> f64 {
        std::iter::successors(Some(time), |time| time.checked_sub(1).map(|below| time & below))
            .map(|time| self.held[time])
            .sum()
    }

    fn release(&mut self, touch: Touch) {
        let mut time = touch.time;
        while let Some(held) = self.held.get_mut(time) {
            *held -= touch.size;
            time += time & time.wrapping_neg();
        }
    }
}
