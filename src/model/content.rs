//! Token counts, and the ids that stand for the text of prompts.

use serde::{Deserialize, Serialize};

pub type Tokens = u32;

const LEAD_BITS: u64 = (1 << 20) - 1;

/// Names an endless stream of words, of which a segment takes the first so many.
///
/// The low bits choose the first word and count up from one sibling to the next. Prompts thereby part at exactly the
/// planned token, where two random words would now and then agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ContentId(pub u64);

impl ContentId {
    pub fn new(family: u64, sibling: u64) -> ContentId {
        ContentId(mix(family, sibling) & !LEAD_BITS | sibling & LEAD_BITS)
    }

    pub fn of_text(text: &str) -> ContentId {
        ContentId::of_bytes(text.as_bytes())
    }

    pub fn of_bytes(bytes: &[u8]) -> ContentId {
        ContentId(bytes.iter().fold(bytes.len() as u64, |hash, byte| mix(hash, (*byte).into())))
    }

    /// Other words under each salt, with the same things shared.
    pub fn salted(self, salt: u64) -> ContentId {
        ContentId(mix(salt, self.0) & !LEAD_BITS | self.0.wrapping_add(salt) & LEAD_BITS)
    }

    /// Which of `choices` words stands at `position`.
    pub fn word(self, position: Tokens, choices: usize) -> usize {
        let drawn = if position == 0 { self.0 & LEAD_BITS } else { mix(self.0, position.into()) };
        (drawn % choices.max(1) as u64) as usize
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
