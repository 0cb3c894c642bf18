//! Counts how often a stream has repeated its latest token, for an engine that ends such an answer without a word.

use super::interface::OutputText;

pub struct RepeatCounter {
    limit: u32,
    latest_hash: u64,
    count: u32,
}

impl RepeatCounter {
    pub fn new(limit: u32) -> RepeatCounter {
        RepeatCounter { limit, latest_hash: 0, count: 0 }
    }

    /// Tokens that differ only in white space are the same.
    pub fn add(&mut self, text: &OutputText) {
        let OutputText::Json(json) = text else { return };
        let mut bytes = json.json().bytes();
        let mut hash = 0_u64;
        while let Some(byte) = bytes.next() {
            let escaped = if byte == b'\\' { bytes.next() } else { None };
            if byte != b' ' && !matches!(escaped, Some(b'n' | b'r' | b't')) {
                hash = hash.wrapping_mul(257).wrapping_add(escaped.unwrap_or(byte).into());
            }
        }
        self.count = if hash == self.latest_hash { self.count.saturating_add(1) } else { 1 };
        self.latest_hash = hash;
    }

    pub fn is_at_limit(&self) -> bool {
        self.count >= self.limit
    }
}
