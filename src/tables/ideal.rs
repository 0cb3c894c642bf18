//! Puts requests in their order, and finds what each could have reused.

use crate::model::{ContentId, PassRow, Phase, RequestRow, Seen, as_counted, prompt_pieces, sort_requests};

/// A request can reuse whatever was due before it on its engine, and the template's opening, which the preflight left.
pub fn sort_and_fill(requests: &mut [RequestRow], passes: &[PassRow]) {
    sort_requests(requests);
    let group = |request: &RequestRow| {
        (request.level, request.repeat, request.engine.clone(), request.phase == Phase::Abandoned)
    };
    for requests in requests.chunk_by_mut(|a, b| group(a) == group(b)) {
        let (mut seen, (level, repeat, engine, _)) = (Seen::default(), group(&requests[0]));
        for pass in passes.iter().filter(|pass| (pass.level, pass.repeat, &pass.engine) == (level, repeat, &engine)) {
            pass.opening_ids
                .iter()
                .zip(&pass.opening_tokens)
                .for_each(|(id, tokens)| _ = seen.add([(ContentId(*id), *tokens)]));
        }
        for request in requests {
            let shared = seen.add(prompt_pieces(request));
            if let Some(answer) = request.answer_id.map(ContentId).zip(request.output_tokens) {
                seen.add(prompt_pieces(request).chain([answer]));
            }
            request.ideal_cached_tokens = as_counted(request, shared);
        }
    }
}
