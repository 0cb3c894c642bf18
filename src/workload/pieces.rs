//! A prompt as the pieces that another prompt may share. Text is cut up, since two messages may differ only near their ends.

use super::prompt::{Segment, TextSource, total_tokens};
use crate::model::{ContentId, Piece, Tokens, mix};

/// A piece of text has at least this many bytes, and at least this fraction of the bytes before it in its segment. So a
/// long text has few pieces, and a shared start is short by at most 32 tokens or 3%.
const MIN_PIECE_BYTES: usize = 128;
const PIECES_PER_LENGTH: usize = 32;

impl Segment {
    /// Generated words are one piece of `tokens`. Text is counted at four bytes a token whatever its prompt's logged
    /// length, so that a piece is the same in every prompt that has it.
    pub fn pieces(&self, tokens: Tokens) -> impl Iterator<Item = Piece> {
        let (whole, text) = match &self.source {
            TextSource::Text(text) => (None, text.as_bytes()),
            _ => (Some((self.content, tokens)), &[][..]),
        };
        let mut start = 0;
        // An id covers the text before it too, so that a short piece cannot be guessed from a run folder.
        let mut content = ContentId(0);
        let of_text = std::iter::from_fn(move || {
            let end = text.len().min(start + MIN_PIECE_BYTES.max(start / PIECES_PER_LENGTH / 4 * 4));
            let bytes = Some(&text[start..end]).filter(|bytes| !bytes.is_empty())?;
            start = end;
            content = ContentId(mix(content.0, ContentId::of_bytes(bytes).0));
            Some((content, bytes.len().div_ceil(4) as Tokens))
        });
        whole.into_iter().chain(of_text)
    }
}

pub fn pieces(prompt: &[Segment]) -> impl Iterator<Item = Piece> {
    prompt.iter().flat_map(|segment| segment.pieces(segment.tokens))
}

/// The sum of the lengths of its pieces.
pub fn piece_tokens(prompt: &[Segment]) -> Tokens {
    let of = |segment: &Segment| match &segment.source {
        TextSource::Text(text) => text.len().div_ceil(4) as Tokens,
        _ => segment.tokens,
    };
    prompt.iter().map(of).fold(0, Tokens::saturating_add)
}

/// The prompt's tokens for each token of its pieces. It is 1 unless the prompt is text with a logged length.
pub fn piece_scale(prompt: &[Segment]) -> f64 {
    f64::from(total_tokens(prompt).max(1)) / f64::from(piece_tokens(prompt).max(1))
}
