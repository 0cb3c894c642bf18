//! Prompts as salted hashes of their blocks. Each hash covers all before it, and the salt is never stored, so a
//! recording shows which prompts start alike and cannot confirm a guess at their words.

use std::collections::HashMap;

use ring::hmac;

use crate::error::{Error, Result};
use crate::model::{Tokens, mix};

pub const BLOCK_TOKENS: Tokens = 16;

/// About half a block of English.
const CHUNK_BYTES: usize = 32;

/// About 100 MB. Past it, older text is forgotten and counted anew.
const MAX_CHUNKS: usize = 4_000_000;

pub struct Salt(hmac::Key);

impl Salt {
    pub fn new() -> Result<Salt> {
        let key = hmac::Key::generate(hmac::HMAC_SHA256, &ring::rand::SystemRandom::new());
        key.map(Salt).map_err(|_| Error::input("the system gave no random numbers for a salt"))
    }

    /// It has 53 bits, so that a JSON reader that has only floats reads it exactly.
    pub fn hash(&self, before: u64, bytes: &[u8]) -> u64 {
        let mut context = hmac::Context::with_key(&self.0);
        context.update(&before.to_le_bytes());
        context.update(bytes);
        context.sign().as_ref().first_chunk().map_or(0, |first| u64::from_le_bytes(*first)) >> 11
    }

    /// A hash for each part, of it and all before it.
    pub fn chain(&self, start: u64, parts: impl Iterator<Item = impl AsRef<[u8]>>) -> Vec<u64> {
        let chained = parts.scan(start, |before, part| {
            *before = self.hash(*before, part.as_ref());
            Some(*before)
        });
        chained.collect()
    }

    pub fn of_tokens(&self, start: u64, ids: &[u64]) -> Vec<u64> {
        let bytes = |block: &[u64]| block.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<u8>>();
        self.chain(start, ids.chunks(BLOCK_TOKENS as usize).map(bytes))
    }
}

/// Blocks for prompts that cannot be tokenized. Text that has been seen keeps the tokens that it was given then, and
/// new text shares the rest of its prompt's count evenly.
#[derive(Default)]
pub struct BlockEstimator {
    /// For the hash of each chunk of text, the token position at which it ends.
    ends: HashMap<u64, Tokens>,
}

impl BlockEstimator {
    pub fn blocks(&mut self, salt: &Salt, start: u64, text: &str, tokens: Tokens) -> Vec<u64> {
        if self.ends.len() > MAX_CHUNKS {
            self.ends.clear();
        }
        let chunks = salt.chain(start, text.as_bytes().chunks(CHUNK_BYTES));
        let known = |chunk: &u64| self.ends.get(chunk).copied().filter(|end| *end <= tokens);
        let mut ends: Vec<Tokens> = chunks.iter().map_while(known).collect();
        let from = ends.last().copied().unwrap_or(0);
        let new = &chunks[ends.len()..];
        for (position, chunk) in (1..).zip(new) {
            let end = from + (u64::from(tokens - from) * position / new.len() as u64) as Tokens;
            self.ends.entry(*chunk).or_insert(end);
            ends.push(end);
        }
        let block = |number: Tokens| {
            let end = number.saturating_mul(BLOCK_TOKENS).min(tokens);
            let chunk = chunks.get(ends.partition_point(|known| *known < end)).or(chunks.last());
            mix(chunk.copied().unwrap_or(start), end.into()) >> 11
        };
        (1..=tokens.div_ceil(BLOCK_TOKENS)).map(block).collect()
    }
}
