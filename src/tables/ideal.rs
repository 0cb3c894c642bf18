//! Sorts requests, and computes each one's ideal reuse.

use crate::model::{
    ContentId, CountedPrompts, PassRow, Phase, PrefixIndex, RepeatedPrefixes, RequestRow, prompt_pieces, sort_requests,
};

/// A request can reuse every prompt that was due before it in its pass, and the start of the chat template, which the
/// preflight left in the cache.
pub fn sort_and_fill(requests: &mut [RequestRow], passes: &[PassRow]) {
    sort_requests(requests);
    for requests in requests.chunk_by_mut(share_a_cache) {
        let mut index = PrefixIndex::default();
        for pass in passes.iter().filter(|pass| pass.holds(&requests[0])) {
            for (id, tokens) in pass.opening_ids.iter().zip(&pass.opening_tokens) {
                index.add([(ContentId(*id), *tokens)]);
            }
        }
        let counted = CountedPrompts::new(requests);
        let repeated = RepeatedPrefixes::of(requests, passes.iter().filter(|pass| pass.holds(&requests[0])));
        for request in requests {
            let shared = index.add(repeated.leading(prompt_pieces(request)));
            if let Some(answer) = request.answer_id.map(ContentId).zip(request.output_tokens) {
                index.add(repeated.leading(prompt_pieces(request).chain([answer])));
            }
            request.ideal_cached_tokens = counted.scale(request).convert(shared);
        }
    }
}

fn share_a_cache(a: &RequestRow, b: &RequestRow) -> bool {
    let is_same_pass = (a.level, a.repeat, &a.engine) == (b.level, b.repeat, &b.engine);
    is_same_pass && (a.phase == Phase::Abandoned) == (b.phase == Phase::Abandoned)
}
