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
pub struct PrefixIndex(HashMap<UnalignedHash, Tokens, BuildHasherDefault<IdentityHasher>>);

/// An entry with a `u64` would be a quarter padding.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(Rust, packed(4))]
struct UnalignedHash(u64);

impl PrefixIndex {
    /// How many of a prompt's leading tokens are in the index.
    pub fn find(&self, pieces: impl IntoIterator<Item = Piece>) -> Tokens {
        let shared =
            prefix_hashes(pieces).map_while(|(hash, tokens)| Some(tokens.min(*self.0.get(&UnalignedHash(hash))?)));
        shared.fold(0, Tokens::saturating_add)
    }

    /// Adds a prompt, and returns how many of its leading tokens were in the index already.
    pub fn add(&mut self, pieces: impl IntoIterator<Item = Piece>) -> Tokens {
        let mut shared: Tokens = 0;
        for (hash, tokens) in prefix_hashes(pieces) {
            let longest = self.0.entry(UnalignedHash(hash)).or_default();
            shared = shared.saturating_add(tokens.min(*longest));
            *longest = tokens.max(*longest);
        }
        shared
    }
}

pub fn prompt_pieces(request: &RequestRow) -> impl Iterator<Item = Piece> + Clone {
    request.prefix_ids.iter().copied().map(ContentId).zip(request.prefix_tokens.iter().copied())
}

/// The server's count of each prompt of literal text, whose pieces have only estimated lengths.
pub struct CountedPrompts(PrefixMap<Tokens>);

/// Converts counts of one prompt's leading tokens to the server's counts.
pub struct ServerScale {
    /// Places in the prompt where both are known, as the estimate and the server's count. Empty if it has no estimates.
    known: Vec<(Tokens, Tokens)>,
    prompt_tokens: Tokens,
}

fn server_count_of_estimate(request: &RequestRow) -> Option<Tokens> {
    request.input_tokens.filter(|_| request.estimated_input_tokens.is_some() && request.answer_id.is_none())
}

impl CountedPrompts {
    pub fn new(requests: &[RequestRow]) -> CountedPrompts {
        let counted = |request: &RequestRow| {
            let count = server_count_of_estimate(request)?;
            let (hash, tokens) = prefix_hashes(prompt_pieces(request)).last()?;
            Some((mix(hash, tokens.into()), count))
        };
        CountedPrompts(requests.iter().filter_map(counted).collect())
    }

    /// The server's count is known at the prompt's end, and at the end of each whole prompt that it starts with.
    pub fn scale(&self, request: &RequestRow) -> ServerScale {
        let mut known = Vec::new();
        if let Some(whole) = server_count_of_estimate(request) {
            known.push((0, 0));
            let mut estimate: Tokens = 0;
            let mut latest = 0;
            for (hash, tokens) in prefix_hashes(prompt_pieces(request)) {
                estimate = estimate.saturating_add(tokens);
                if let Some(&count) =
                    self.0.get(&mix(hash, tokens.into())).filter(|count| (latest..whole).contains(*count))
                {
                    known.push((estimate, count));
                    latest = count;
                }
            }
            known.retain(|(place, _)| *place < estimate);
            known.push((estimate, whole));
        }
        ServerScale { known, prompt_tokens: request.prompt_tokens() }
    }
}

impl ServerScale {
    /// Between two known places, the counts grow in proportion.
    pub fn convert(&self, leading: Tokens) -> Tokens {
        let next = self.known.partition_point(|(place, _)| *place <= leading);
        let converted = match (next.checked_sub(1).map(|before| self.known[before]), self.known.get(next)) {
            (Some((start, at_start)), Some(&(end, at_end))) => {
                let share = f64::from(leading - start) / f64::from(end - start);
                at_start + (share * f64::from(at_end - at_start)).round() as Tokens
            }
            (Some((_, whole)), None) => whole,
            (None, _) => leading,
        };
        converted.min(self.prompt_tokens)
    }
}

/// The server's tokens for each estimated token, over many prompts of literal text. One factor for all of them keeps
/// their shared pieces equal.
#[derive(Clone, Copy)]
pub struct TextScale(f64);

impl TextScale {
    pub fn of<'a>(requests: impl Iterator<Item = &'a RequestRow>) -> TextScale {
        let (mut counted, mut estimated) = (0.0, 0.0);
        for request in requests {
            let Some(count) = server_count_of_estimate(request) else { continue };
            counted += f64::from(count);
            estimated += prompt_pieces(request).map(|(_, tokens)| f64::from(tokens)).sum::<f64>();
        }
        TextScale(if estimated > 0.0 { counted / estimated } else { 1.0 })
    }

    /// Each piece's end is scaled and not its length, so that rounding errors do not accumulate.
    pub fn pieces(self, request: &RequestRow) -> impl Iterator<Item = Piece> {
        let scale = if request.estimated_input_tokens.is_some() { self.0 } else { 1.0 };
        prompt_pieces(request).scan(0.0, move |end: &mut f64, (content, tokens)| {
            let start = end.round();
            *end += f64::from(tokens) * scale;
            Some((content, (end.round() - start) as Tokens))
        })
    }
}
