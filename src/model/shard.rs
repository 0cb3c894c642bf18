//! How a plan is split between machines or threads.

use serde::{Deserialize, Serialize};

/// One part of a plan that is split by whole sessions, or in a closed loop by users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub index: u32,
    pub count: u32,
}

impl Shard {
    pub const WHOLE: Shard = Shard { index: 0, count: 1 };

    pub fn holds(self, number: u64) -> bool {
        number % u64::from(self.count) == u64::from(self.index)
    }

    /// This shard's own `part` of `parts`.
    pub fn split(self, part: u32, parts: u32) -> Shard {
        Shard { index: self.index + part * self.count, count: self.count * parts }
    }
}
