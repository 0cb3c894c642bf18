//! What a prompt shares with those before it: the reuse that a cache without limits would give.

use std::collections::HashMap;

use crate::workload::{ContentId, Tokens, mix};

/// A segment as far as sharing goes.
pub type Piece = (ContentId, Tokens);

/// Names each piece by everything before it and by its own content, but not by its own length: two pieces that
/// differ only in length share the shorter.
pub fn paths(pieces: impl IntoIterator<Item = Piece>) -> impl Iterator<Item = (u64, Tokens)> {
    pieces.into_iter().filter(|(_, tokens)| *tokens > 0).scan(0, |before, (content, tokens)| {
        let path = mix(*before, content.0);
        *before = mix(path, tokens.into());
        Some((path, tokens))
    })
}

#[derive(Default)]
pub struct Seen(HashMap<u64, Tokens>);

impl Seen {
    /// How many of a prompt's leading tokens are there.
    pub fn find(&self, pieces: impl IntoIterator<Item = Piece>) -> Tokens {
        let shared = paths(pieces).map_while(|(path, tokens)| Some(tokens.min(*self.0.get(&path)?)));
        shared.fold(0, Tokens::saturating_add)
    }

    /// Adds a prompt, and gives how many of its leading tokens were there already.
    pub fn add(&mut self, pieces: impl IntoIterator<Item = Piece>) -> Tokens {
        let shared = paths(pieces).map(|(path, tokens)| {
            let longest = self.0.entry(path).or_default();
            std::mem::replace(longest, tokens.max(*longest)).min(tokens)
        });
        shared.fold(0, Tokens::saturating_add)
    }
}
