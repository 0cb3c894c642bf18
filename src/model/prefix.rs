//! What a prompt shares with those before it: the reuse that a cache without limits would give.

use std::collections::HashMap;

use super::{ContentId, RequestRow, Tokens, mix};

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

pub fn prompt_pieces(request: &RequestRow) -> impl Iterator<Item = Piece> + Clone {
    request.prefix_ids.iter().copied().map(ContentId).zip(request.prefix_tokens.iter().copied())
}

/// The lengths of given text are estimates, which the server's count of the whole prompt corrects.
pub fn as_counted(request: &RequestRow, leading: Tokens) -> Tokens {
    let counted =
        request.input_tokens.filter(|_| request.estimated_input_tokens.is_some() && request.answer_id.is_none());
    let pieces = || request.prefix_tokens.iter().map(|tokens| f64::from(*tokens)).sum::<f64>().max(1.0);
    let corrected = counted.map(|counted| (f64::from(leading) * f64::from(counted) / pieces()).round() as Tokens);
    corrected.unwrap_or(leading).min(request.prompt_tokens())
}
