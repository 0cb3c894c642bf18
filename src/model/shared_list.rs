//! Lists that share their common prefix in memory. Every turn of a conversation lists all the turns before it, so
//! separate copies would take memory in proportion to the square of the number of turns.

use std::collections::HashMap;
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

const CHUNK_ITEMS: usize = 16;

/// The first turns of conversations all differ, so the pool forgets its short lists when it has this many.
const MAX_SHORT_LISTS: usize = 1 << 14;

/// An immutable list. It takes one word, since every request's row has two, and they are often empty.
#[derive(Clone)]
pub struct SharedList<T>(Option<Arc<ListEnd<T>>>);

/// A chain of full chunks, which other lists may share, and then the remaining items.
struct ListEnd<T> {
    last_chunk: Option<Arc<ListChunk<T>>>,
    remainder: Box<[T]>,
}

struct ListChunk<T> {
    previous: Option<Arc<ListChunk<T>>>,
    items: [T; CHUNK_ITEMS],
}

impl<T> SharedList<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> + Clone {
        let last_chunk = self.0.as_ref().and_then(|end| end.last_chunk.as_deref());
        let newest_first = std::iter::successors(last_chunk, |chunk| chunk.previous.as_deref());
        let chunks: Vec<&ListChunk<T>> = newest_first.collect();
        chunks.into_iter().rev().flat_map(|chunk| &chunk.items).chain(self.0.iter().flat_map(|end| &end.remainder))
    }
}

impl<T> Default for SharedList<T> {
    fn default() -> Self {
        SharedList(None)
    }
}

/// A list that shares nothing.
impl<T> From<Vec<T>> for SharedList<T> {
    fn from(items: Vec<T>) -> Self {
        SharedList((!items.is_empty()).then(|| Arc::new(ListEnd { last_chunk: None, remainder: items.into() })))
    }
}

impl<T: PartialEq> PartialEq for SharedList<T> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl<T: fmt::Debug> fmt::Debug for SharedList<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// Frees a chain in a loop, since recursion would overflow the stack on a long one.
impl<T> Drop for ListChunk<T> {
    fn drop(&mut self) {
        let mut previous = self.previous.take();
        while let Some(mut chunk) = previous.and_then(Arc::into_inner) {
            previous = chunk.previous.take();
        }
    }
}

/// Makes lists that share their leading chunks with those that it made earlier.
pub struct ListPool<T> {
    /// By the address of the previous chunk and a hash of the items.
    chunks: HashMap<(usize, u64), Arc<ListChunk<T>>>,
    /// Lists shorter than a chunk, by a hash of their items. All requests with one shared prefix have the same.
    short_lists: HashMap<u64, SharedList<T>>,
}

impl<T> Default for ListPool<T> {
    fn default() -> Self {
        ListPool { chunks: HashMap::new(), short_lists: HashMap::new() }
    }
}

impl<T: Copy + Eq + Hash> ListPool<T> {
    pub fn list(&mut self, items: &[T]) -> SharedList<T> {
        let (full_chunks, remainder) = items.as_chunks();
        if full_chunks.is_empty() {
            return self.short_list(items);
        }
        let mut last_chunk = None;
        for items in full_chunks {
            last_chunk = Some(self.chunk(last_chunk, items));
        }
        SharedList(Some(Arc::new(ListEnd { last_chunk, remainder: remainder.into() })))
    }

    fn short_list(&mut self, items: &[T]) -> SharedList<T> {
        if self.short_lists.len() == MAX_SHORT_LISTS {
            self.short_lists.clear();
        }
        let key = self.short_lists.hasher().hash_one(items);
        let pooled = self.short_lists.entry(key).or_default();
        if !pooled.iter().eq(items) {
            *pooled = items.to_vec().into();
        }
        pooled.clone()
    }

    fn chunk(&mut self, previous: Option<Arc<ListChunk<T>>>, items: &[T; CHUNK_ITEMS]) -> Arc<ListChunk<T>> {
        // A pooled chunk keeps its previous one alive, so an address in a key is never reused.
        let address = previous.as_ref().map_or(0, |previous| Arc::as_ptr(previous).addr());
        let key = (address, self.chunks.hasher().hash_one(items));
        if let Some(pooled) = self.chunks.get(&key).filter(|pooled| pooled.items == *items) {
            return pooled.clone();
        }
        let chunk = Arc::new(ListChunk { previous, items: *items });
        self.chunks.insert(key, chunk.clone());
        chunk
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_prefix_of_a_list_reads_back_and_is_stored_once() {
        let items: Vec<u32> = (0..1000).collect();
        let mut pool = ListPool::default();
        for length in 0..=items.len() {
            assert!(pool.list(&items[..length]).iter().eq(&items[..length]), "{length}");
        }
        assert_eq!(pool.chunks.len(), 1000 / CHUNK_ITEMS);
    }

    #[test]
    fn equal_chunks_after_different_beginnings_are_kept_apart() {
        let mut pool = ListPool::default();
        for first in [1, 2] {
            let mut items = vec![7; 3 * CHUNK_ITEMS];
            items[0] = first;
            assert_eq!(pool.list(&items), items.into());
        }
    }

    #[test]
    fn a_very_long_list_is_dropped_without_overflowing_the_stack() {
        let list = ListPool::default().list(&vec![0_u8; 2_000_000]);
        assert_eq!(list.iter().count(), 2_000_000);
    }
}
