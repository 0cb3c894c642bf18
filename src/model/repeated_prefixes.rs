//! Which prefixes more than one request of a pass has. Most of a long recording's prefixes are one request's alone, and
//! an index that leaves those out takes a fraction of the memory.

use super::{ContentId, PassRow, Piece, RequestRow, prefix_hashes, prompt_pieces};

const BITS_PER_REQUEST: usize = 512;
const MAX_BITS: usize = 1 << 27;

/// A bit for each value of a hash's low bits. So it takes a few prefixes for repeated that are not, which does no harm.
pub struct RepeatedPrefixes(Vec<u64>);

fn place(hash: u64, words: usize) -> (usize, u64) {
    ((hash >> 6) as usize & (words - 1), 1 << (hash & 63))
}

impl RepeatedPrefixes {
    /// Of the requests' prompts and live answers, and the openings of their passes.
    pub fn of<'a>(requests: &[RequestRow], passes: impl Iterator<Item = &'a PassRow>) -> RepeatedPrefixes {
        let words = ((requests.len() + 1) * BITS_PER_REQUEST).next_power_of_two().min(MAX_BITS) / 64;
        let mut seen = vec![0_u64; words];
        let mut repeated = vec![0_u64; words];
        let mut count = |(hash, _): (u64, _)| {
            let (word, bit) = place(hash, words);
            repeated[word] |= seen[word] & bit;
            seen[word] |= bit;
        };
        for id in passes.flat_map(|pass| &pass.opening_ids) {
            prefix_hashes([(ContentId(*id), 1)]).for_each(&mut count);
        }
        for request in requests {
            let answer = request.answer_id.map(|id| (ContentId(id), 1));
            prefix_hashes(prompt_pieces(request).chain(answer)).for_each(&mut count);
        }
        RepeatedPrefixes(repeated)
    }

    /// The leading pieces that another request may have too.
    pub fn leading(&self, pieces: impl Iterator<Item = Piece> + Clone) -> impl Iterator<Item = Piece> {
        let is_repeated = |(hash, _): &(u64, _)| {
            let (word, bit) = place(*hash, self.0.len());
            self.0[word] & bit != 0
        };
        let count = prefix_hashes(pieces.clone()).take_while(is_repeated).count();
        pieces.filter(|(_, tokens)| *tokens > 0).take(count)
    }
}
