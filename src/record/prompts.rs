//! A prompt's length and block hashes: from the upstream's tokenizer if it has one, and otherwise estimated.

use std::collections::HashSet;

use super::blocks::{BLOCK_TOKENS, BlockEstimator, Salt};
use super::messages::prompt_text;
use crate::error::Result;
use crate::model::Tokens;
use crate::protocol::ClientRequest;

/// About 70 MB. Past it, older prompts are forgotten.
const MAX_SEEN_BLOCKS: usize = 3_000_000;

pub struct HashedPrompt {
    pub tokens: Tokens,
    pub hash_ids: Vec<u64>,
    /// None where the blocks are estimated.
    pub token_ids: Option<Vec<u64>>,
    /// How many of `token_ids` earlier prompts had, in whole blocks. 0 where the blocks are estimated.
    pub seen_tokens: Tokens,
}

pub struct PromptHasher {
    salt: Salt,
    estimator: BlockEstimator,
    seen: HashSet<u64>,
}

impl PromptHasher {
    pub fn new() -> Result<PromptHasher> {
        Ok(PromptHasher { salt: Salt::new()?, estimator: BlockEstimator::default(), seen: HashSet::new() })
    }

    /// The tokenizer's ids are used only if their number agrees with the response's count, which it does not for a
    /// prompt with an image.
    pub fn hash(
        &mut self,
        request: &ClientRequest,
        cache_scope: Option<String>,
        ids: Option<Vec<u64>>,
        counted: Option<Tokens>,
    ) -> HashedPrompt {
        let agrees = |ids: &Vec<u64>| {
            !ids.is_empty() && counted.is_none_or(|tokens| ids.len().abs_diff(tokens as usize) < BLOCK_TOKENS as usize)
        };
        // Different models share no cache, so their hashes must differ.
        let mut start = self.salt.hash(0, request.model.as_bytes());
        // Nor do different cache salts, or histories that only the engine has.
        for scope in cache_scope.iter().chain(&request.previous_response_id) {
            start = self.salt.hash(start, scope.as_bytes());
        }
        let Some(ids) = ids.filter(agrees) else {
            let text = prompt_text(&request.prompt);
            let tokens = counted.unwrap_or(text.len().div_ceil(4) as Tokens);
            let hash_ids = self.estimator.blocks(&self.salt, start, &text, tokens);
            return HashedPrompt { tokens, hash_ids, token_ids: None, seen_tokens: 0 };
        };
        let tokens = counted.unwrap_or(ids.len() as Tokens);
        // If the engine counts more tokens than the tokenizer gave, the rest are start tokens.
        let start_tokens = tokens.saturating_sub(ids.len() as Tokens);
        let padded: Vec<u64> =
            std::iter::repeat_n(0, start_tokens as usize).chain(ids.iter().copied()).take(tokens as usize).collect();
        let hash_ids = self.salt.of_tokens(start, &padded);
        let seen_blocks = hash_ids.iter().take_while(|hash| self.seen.contains(hash)).count() as Tokens;
        let seen_tokens = (seen_blocks * BLOCK_TOKENS).min(tokens).saturating_sub(start_tokens);
        HashedPrompt { tokens, hash_ids, token_ids: Some(ids), seen_tokens }
    }

    /// For a prompt that the engine computed.
    pub fn mark_as_seen(&mut self, prompt: &HashedPrompt) {
        if self.seen.len() > MAX_SEEN_BLOCKS {
            self.seen.clear();
        }
        self.seen.extend(&prompt.hash_ids);
    }
}

impl HashedPrompt {
    /// Gives its first `tokens` the hashes that they have in `previous`. They differ where one of the two is estimated.
    pub fn share_start_with(&mut self, previous: &HashedPrompt, tokens: Tokens) {
        let shared = self.hash_ids.iter_mut().zip(&previous.hash_ids).take((tokens / BLOCK_TOKENS) as usize);
        for (own, earlier) in shared {
            *own = *earlier;
        }
    }

    pub fn bytes(&self) -> usize {
        size_of::<u64>() * (self.hash_ids.len() + self.token_ids.as_ref().map_or(0, Vec::len))
    }
}
