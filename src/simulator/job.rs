//! A request as a simulated engine sees it.

use std::sync::Arc;

use crate::model::{ContentId, Piece, Tokens, mix, prefix_hashes};

/// The family of the words that no other prompt has.
const UNIQUE: u64 = 200;

/// A prompt and its answer, without their tokens: each piece as the hash of all up to it, with the position of its end.
#[derive(Clone, Debug, Default)]
pub struct Content(Arc<[PieceEnd]>);

/// Without padding, since a long queue's contents are most of a simulation's memory.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(4))]
struct PieceEnd {
    hash: u64,
    end: Tokens,
}

#[derive(Clone, Debug)]
pub struct Job {
    /// The driver's number for it.
    pub id: u32,
    pub content: Content,
    pub input: Tokens,
    pub output: Tokens,
    /// The slot that a real engine gave it.
    pub slot: Option<u16>,
}

impl Content {
    /// What `shared` leaves of `input` is unique to `serial`. Without an `answer`, equal prompts have equal answers.
    pub fn new(shared: impl Iterator<Item = Piece>, input: Tokens, serial: u64, answer: Option<ContentId>) -> Content {
        let mut left = input;
        let mut within_input = |(content, tokens): Piece| {
            let tokens = tokens.min(left);
            left -= tokens;
            (content, tokens)
        };
        let prompt = shared.chain([(ContentId(mix(UNIQUE, serial)), input)]).map(&mut within_input);
        let pieces = prompt.chain([(answer.unwrap_or(ContentId(0)), Tokens::MAX - input)]);
        let mut end = 0;
        let with_end = |(hash, tokens)| {
            end += tokens;
            PieceEnd { hash, end }
        };
        Content(prefix_hashes(pieces).map(with_end).collect())
    }

    /// How many leading tokens are the same. Callers cap it at the lengths that they hold.
    pub fn common_prefix(&self, other: &Content) -> Tokens {
        if self.0.first().map(|piece| piece.hash) != other.0.first().map(|piece| piece.hash) {
            return 0;
        }
        // A hash covers all before it, so the pieces agree up to some point and never after it.
        let (mut same, mut differing) = (0, self.0.len().min(other.0.len()));
        while same < differing {
            let middle = same.midpoint(differing);
            let (own, others) = (self.0[middle].hash, other.0[middle].hash);
            if own == others { same = middle + 1 } else { differing = middle }
        }
        same.checked_sub(1).map_or(0, |last| self.0[last].end.min(other.0[last].end))
    }

    /// A hash of the tokens up to the end of each block, from block `first` on. The blocks of one piece have consecutive
    /// hashes, which keeps them together in a table.
    pub fn block_hashes(&self, first: usize, block_tokens: Tokens) -> impl Iterator<Item = u64> {
        let block_tokens = u64::from(block_tokens);
        let mut piece = self.0.partition_point(|piece| u64::from(piece.end) <= first as u64 * block_tokens);
        (first as u64 + 1..).map_while(move |blocks| {
            let end = blocks * block_tokens;
            while u64::from(self.0.get(piece)?.end) < end {
                piece += 1;
            }
            Some(self.0[piece].hash.wrapping_add(blocks))
        })
    }
}
