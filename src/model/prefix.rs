//! The leading tokens that a prompt shares with earlier ones: the reuse that a cache without limits would give.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

use super::{ContentId, RequestRow, Tokens, mix};

/// A segment of a prompt, reduced to what decides sharing: its content and its length.
pub type Piece = (ContentId, Tokens);

/// Gives each piece's length with a hash of its content and of all pieces before it. Its own length is not hashed, so
/// two pieces that differ only in length share the shorter one's tokens.
pub fn prefix_hashes(pieces: impl IntoIterator<Item = Piece>) -> impl Iterator<Item = (u64, Tokens)> {
    pieces.into_iter().filter(|(_, tokens)| *tokens > 0).scan(0, |before, (content, tokens)| {
        let hash = mix(*before, content.0);
        *before = mix(hash, tokens.into());
        Some((hash, tokens))
    })
}

/// A map whose keys come from [`prefix_hashes`], and so need no further hashing.
pub type PrefixMap<V> = HashMap<u64, V, BuildHasherDefault<IdentityHasher>>;

#[derive(Default)]
pub struct IdentityHasher(u64);

impl Hasher for IdentityHasher {
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = mix(self.0, ContentId::of_bytes(bytes).0);
    }

    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }
}

/// Every prefix of the prompts that were added: the longest length of each piece, by its hash.
#[derive(Default)]
pub struct PrefixIndex(PrefixMap<Tokens>);

impl PrefixIndex {
    /// How many of a prompt's leading tokens are in the index.
    pub fn find(&self, pieces: impl IntoIterator<Item = Piece>) -> Tokens {
        let shared = prefix_hashes(pieces).map_while(|(hash, tokens)| Some(tokens.min(*self.0.get(&hash)?)));
        shared.fold(0, Tokens::saturating_add)
    }

    /// Adds a prompt, and returns how many of its leading tokens were in the index already.
    pub fn add(&mut self, pieces: impl IntoIterator<Item = Piece>) -> Tokens {
        let mut shared: Tokens = 0;
        for (hash, tokens) in prefix_hashes(pieces) {
            let longest = self.0.entry(hash).or_default();
            shared = shared.saturating_add(tokens.min(*longest));
            *longest = tokens.max(*longest);
        }
        shared
    }
}

pub fn prompt_pieces(request: &RequestRow) -> impl Iterator<Item = Piece> + Clone {
    request.prefix_ids.iter().copied().map(ContentId).zip(request.prefix_tokens.iter().copied())
}

/// Converts a count of a prompt's leading tokens to the server's count. The lengths of literal text are estimates, so
/// they are scaled by the server's count of the whole prompt over the estimate of it.
pub fn scale_to_server_count(request: &RequestRow, leading: Tokens) -> Tokens {
    let is_estimated = request.estimated_input_tokens.is_some() && request.answer_id.is_none();
    let scaled = match request.input_tokens {
        Some(server_count) if is_estimated => {
            let estimate: f64 = request.prefix_tokens.iter().copied().map(f64::from).sum();
            (f64::from(leading) * f64::from(server_count) / estimate.max(1.0)).round() as Tokens
        }
        _ => leading,
    };
    scaled.min(request.prompt_tokens())
}
