//! The batch sizes that vLLM has kernels for. On a CPU it compiles its matrix products again for any other size, so
//! prompts of one length are cheaper than prompts of many. On a GPU the fit finds no such cost.

use crate::model::Tokens;

/// oneDNN keeps 1,024 kernels, and a layer has four matrices of different shapes.
const CAPACITY: usize = 256;

/// The latest comes last.
#[derive(Default)]
pub struct RecentSizes(Vec<Tokens>);

impl RecentSizes {
    /// Returns whether the size is new.
    pub fn add(&mut self, tokens: Tokens) -> bool {
        let known = self.0.iter().rposition(|size| *size == tokens);
        if let Some(dropped) = known.or((self.0.len() == CAPACITY).then_some(0)) {
            self.0.remove(dropped);
        }
        self.0.push(tokens);
        known.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_that_was_used_longest_ago_is_forgotten() {
        let mut sizes = RecentSizes::default();
        assert!((1..=256).all(|tokens| sizes.add(tokens)));
        assert_eq!([1, 257, 1, 3, 2].map(|tokens| sizes.add(tokens)), [false, true, false, false, true]);
    }
}
