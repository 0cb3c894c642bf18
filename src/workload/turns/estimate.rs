//! What a change costs where no tokenizer is at hand: a prompt's tokens are taken to be spread evenly over its text.

use super::changes::Comparison;
use super::outline::{Outline, hash, text};
use crate::model::{CacheBreak, ContentId, PrefixIndex, Tokens};

/// Past this many segments, about 20 MB, earlier prompts are forgotten.
const MAX_SEGMENTS: usize = 500_000;

/// Knows which leading messages earlier prompts had. A client that goes back to an earlier system prompt finds that cached.
#[derive(Default)]
pub struct LossEstimator {
    seen: PrefixIndex,
    segments: usize,
}

/// In tokens of one prompt.
pub struct Estimate {
    /// What it shares with the previous turn, and with any earlier prompt.
    pub position: Tokens,
    pub reusable: Tokens,
    pub repeated: Tokens,
}

impl LossEstimator {
    /// Adds a prompt, and gives the bytes of its leading segments that earlier prompts had.
    pub fn add(&mut self, prompt: &Outline) -> usize {
        if self.segments > MAX_SEGMENTS {
            *self = LossEstimator::default();
        }
        // With a length of 1, the index counts segments.
        let pieces = prompt.segments.iter().map(|segment| (ContentId(hash(text(segment))), 1));
        let known = self.seen.add(pieces) as usize;
        self.segments += prompt.segments.len() - known;
        prompt.bytes_before(known)
    }
}

impl Estimate {
    /// The previous prompt's count is the measure, since the two share their text up to the new messages.
    pub fn new(comparison: &Comparison, seen_bytes: usize, previous_tokens: Tokens, tokens: Tokens) -> Estimate {
        let in_tokens = |bytes: usize| {
            let share = (bytes as f64 / comparison.previous_bytes.max(1) as f64).min(1.0);
            ((share * f64::from(previous_tokens)).round() as Tokens).min(tokens)
        };
        let first_change = comparison.changes.iter().map(|change| change.bytes_before).min();
        Estimate {
            position: in_tokens(first_change.unwrap_or(usize::MAX)),
            reusable: in_tokens(seen_bytes),
            repeated: in_tokens(comparison.repeated_bytes),
        }
    }

    pub fn cache_break(&self, comparison: &Comparison) -> Option<CacheBreak> {
        let found = comparison.cache_break(self.position, self.reusable, self.repeated)?;
        Some(CacheBreak { is_estimated: true, ..found })
    }
}
