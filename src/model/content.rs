//! Token counts, and the ids that stand for the text of prompts.

use serde::{Deserialize, Serialize};

pub type Tokens = u32;

const FIRST_WORD_BITS: u64 = (1 << 20) - 1;

/// Identifies an endless sequence of words. A segment of N tokens has the first N of them.
///
/// The low bits choose the first word, and count up with the index. So two prompts differ at exactly the planned token,
/// whereas two random words would sometimes be equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ContentId(pub u64);

impl ContentId {
    pub fn new(family: u64, index: u64) -> ContentId {
        ContentId(mix(family, index) & !FIRST_WORD_BITS | index & FIRST_WORD_BITS)
    }

    pub fn of_text(text: &str) -> ContentId {
        ContentId::of_bytes(text.as_bytes())
    }

    pub fn of_bytes(bytes: &[u8]) -> ContentId {
        ContentId(bytes.iter().fold(bytes.len() as u64, |hash, byte| mix(hash, (*byte).into())))
    }

    /// The id under a salt: its words change, and equal ids stay equal.
    pub fn salted(self, salt: u64) -> ContentId {
        ContentId(mix(salt, self.0) & !FIRST_WORD_BITS | self.0.wrapping_add(salt) & FIRST_WORD_BITS)
    }

    /// The index, below `choices`, of the word at `position`.
    pub fn word(self, position: Tokens, choices: usize) -> usize {
        let random = if position == 0 { self.0 & FIRST_WORD_BITS } else { mix(self.0, position.into()) };
        (random % choices.max(1) as u64) as usize
    }
}

/// A fast, well-spread hash of two numbers: the SplitMix64 finalizer, twice.
pub fn mix(a: u64, b: u64) -> u64 {
    let spread = |mut z: u64| {
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    spread(spread(a.wrapping_add(0x9e37_79b9_7f4a_7c15)).wrapping_add(b))
}
