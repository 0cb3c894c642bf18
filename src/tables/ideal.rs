//! Puts requests in their order, and finds what each could have reused.

use super::{PassRow, RequestRow};
use crate::plan::Phase;
use crate::plan::reuse::{Piece, Seen};
use crate::workload::{ContentId, Tokens};

pub fn prompt_pieces(request: &RequestRow) -> impl Iterator<Item = Piece> + Clone {
    request.prefix_ids.iter().copied().map(ContentId).zip(request.prefix_tokens.iter().copied())
}

/// The lengths of given text are estimates, which the server's count of the whole prompt corrects.
pub fn as_counted(request: &RequestRow, leading: Tokens) -> Tokens {
    let counted =
        request.input_tokens.filter(|_| request.estimated_input_tokens.is_some() && request.answer_id.is_none());
    let pieces = || request.prefix_tokens.iter().map(|tokens| f64::from(*tokens)).sum::<f64>().max(1.0);
    let corrected = counted.map(|counted| (f64::from(leading) * f64::from(counted) / pieces()).round() as Tokens);
    corrected.unwrap_or(leading).min(request.prompt_tokens())
}

pub fn sort(requests: &mut [RequestRow]) {
    requests.sort_unstable_by(|a, b| {
        (a.level, a.repeat, &a.engine, a.due_ns, a.index).cmp(&(b.level, b.repeat, &b.engine, b.due_ns, b.index))
    });
}

/// A request can reuse whatever was due before it on its engine, and the template's opening, which the preflight left.
pub fn sort_and_fill(requests: &mut [RequestRow], passes: &[PassRow]) {
    sort(requests);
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
