//! llama.cpp's cache of prompts in host memory, to which a slot is saved before another prompt replaces it.

use std::collections::VecDeque;

use super::job::{Content, Job};
use crate::model::Tokens;

/// A saved prompt is not loaded for a request that would keep less of it.
const MIN_KEPT_SHARE: f32 = 0.25;

/// The first `tokens` of a request's prompt and answer.
#[derive(Clone, Default)]
pub struct Held {
    pub content: Content,
    pub tokens: Tokens,
}

pub struct HostCache {
    capacity_tokens: u64,
    /// The oldest first.
    saved: VecDeque<Held>,
    tokens: u64,
}

impl Held {
    pub fn unshared(tokens: Tokens) -> Held {
        Held { content: Content::default(), tokens }
    }

    pub fn shared_with(&self, job: &Job) -> Tokens {
        self.content.common_prefix(&job.content).min(self.tokens).min(job.input)
    }

    fn starts_with(&self, other: &Held) -> bool {
        self.tokens >= other.tokens && self.content.common_prefix(&other.content) >= other.tokens
    }
}

impl HostCache {
    pub fn new(capacity_tokens: u64) -> HostCache {
        HostCache { capacity_tokens, saved: VecDeque::new(), tokens: 0 }
    }

    pub fn is_on(&self) -> bool {
        self.capacity_tokens > 0
    }

    pub fn prompts(&self) -> usize {
        self.saved.len()
    }

    pub fn lengths(&self) -> Vec<Tokens> {
        self.saved.iter().map(|saved| saved.tokens).collect()
    }

    pub fn start_with(&mut self, lengths: &[Tokens]) {
        if self.is_on() {
            self.saved = lengths.iter().copied().map(Held::unshared).collect();
            self.tokens = lengths.iter().copied().map(u64::from).sum();
            self.drop_oldest_beyond_capacity();
        }
    }

    /// Returns the tokens that were copied.
    pub fn save(&mut self, held: &Held) -> Tokens {
        if held.tokens == 0 || self.saved.iter().any(|saved| saved.starts_with(held)) {
            return 0;
        }
        self.saved.retain(|saved| {
            let is_replaced = held.starts_with(saved);
            self.tokens -= if is_replaced { saved.tokens.into() } else { 0 };
            !is_replaced
        });
        self.saved.push_back(held.clone());
        self.tokens += u64::from(held.tokens);
        held.tokens
    }

    /// Takes out the saved prompt that serves `job` better than `current`: it shares more, and less of it is dropped.
    pub fn take_better(&mut self, current: &Held, job: &Job) -> Option<Held> {
        let merits = |held: &Held| {
            let shared = held.shared_with(job);
            (if held.tokens > 0 { shared as f32 / held.tokens as f32 } else { -1.0 }, shared)
        };
        let mut best = (merits(current), None);
        for (position, saved) in self.saved.iter().enumerate() {
            let (kept, shared) = merits(saved);
            if kept >= MIN_KEPT_SHARE && kept > best.0.0 && shared > best.0.1 {
                best = ((kept, shared), Some(position));
            }
        }
        let taken = self.saved.remove(best.1?)?;
        self.tokens -= u64::from(taken.tokens);
        Some(taken)
    }

    /// The newest prompt always stays.
    pub fn drop_oldest_beyond_capacity(&mut self) {
        while self.saved.len() > 1 && self.tokens > self.capacity_tokens {
            self.tokens -= self.saved.pop_front().map_or(0, |oldest| oldest.tokens.into());
        }
    }

    pub fn most_shared_with(&self, job: &Job) -> Tokens {
        self.saved.iter().map(|saved| saved.shared_with(job)).max().unwrap_or(0)
    }
}
