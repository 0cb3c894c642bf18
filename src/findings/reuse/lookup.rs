//! When a request looks in the cache, and what it leaves there.

use crate::model::{ContentId, Piece, RequestRow, Tokens, prompt_pieces};
use crate::time::Nanos;

/// When the engine looked in its cache, as far as it tells; otherwise when the request was sent.
pub fn lookup_time(request: &RequestRow) -> Nanos {
    let tells = request.admitted_ns.is_some() || request.server_prefill_ns.is_some();
    if tells { request.began_computing() } else { request.sent_ns.unwrap_or(request.due_ns) }
}

/// Its prompt and, where later prompts quote it, its answer less `dropped` tokens.
pub fn left_behind(request: &RequestRow, dropped: Tokens) -> impl Iterator<Item = Piece> + Clone {
    let answer = request.answer_id.map(ContentId).zip(request.output_tokens);
    prompt_pieces(request).chain(answer.map(|(content, tokens)| (content, tokens.saturating_sub(dropped))))
}
