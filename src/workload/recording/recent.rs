//! A map that forgets the keys that were not used for long, so that a streamed file takes bounded memory.

use std::collections::HashMap;

/// A key is remembered until at least this many others have been used.
const GENERATION_KEYS: usize = 20_000;

pub struct RecentMap<V> {
    current: HashMap<u64, V>,
    previous: HashMap<u64, V>,
}

impl<V> Default for RecentMap<V> {
    fn default() -> Self {
        RecentMap { current: HashMap::new(), previous: HashMap::new() }
    }
}

impl<V> RecentMap<V> {
    pub fn get(&self, key: u64) -> Option<&V> {
        self.current.get(&key).or_else(|| self.previous.get(&key))
    }

    pub fn remove(&mut self, key: u64) -> Option<V> {
        self.current.remove(&key).or_else(|| self.previous.remove(&key))
    }

    pub fn insert(&mut self, key: u64, value: V) {
        if self.current.len() >= GENERATION_KEYS {
            self.previous = std::mem::take(&mut self.current);
        }
        self.previous.remove(&key);
        self.current.insert(key, value);
    }
}
