//! Reconciles a prompt's logged text with its logged length.

use super::assumptions::Assumption;
use super::row::{Detail, KnownPrompt};
use crate::model::Tokens;
use crate::workload::{Segment, total_tokens};

/// What a chat template may add to a prompt, and to each of its messages.
const TEMPLATE_TOKENS: Tokens = 32;
const TEMPLATE_TOKENS_PER_MESSAGE: Tokens = 8;

/// Sets the prompt of `detail`, and gives its length. Logs cut text short, leave out tools or hold something else
/// than the request. Such text is told by a count that no tokenizer would give: under 2 bytes a token, or over 16.
pub fn set_prompt(detail: &mut Detail, mut text: Vec<Segment>, logged_tokens: Option<Tokens>) -> Tokens {
    let estimate = total_tokens(&text);
    let is_estimate = text.iter().any(|segment| !segment.is_exact());
    let Some(tokens) = logged_tokens else {
        detail.assumed.extend(is_estimate.then_some(Assumption::InputFromText));
        detail.prompt = KnownPrompt::Segments(text.into());
        return estimate;
    };
    let template = TEMPLATE_TOKENS + TEMPLATE_TOKENS_PER_MESSAGE * text.len() as Tokens;
    if text.is_empty() || estimate > tokens.saturating_mul(4).saturating_add(TEMPLATE_TOKENS) {
        detail.assumed.push(Assumption::UnusableText);
        return tokens;
    }
    if tokens > estimate.saturating_mul(2).saturating_add(template) {
        detail.assumed.push(Assumption::PartialText);
        detail.prompt = KnownPrompt::Segments(text.into());
        return tokens;
    }
    set_total_tokens(&mut text, tokens);
    detail.assumed.extend(is_estimate.then_some(Assumption::InputFromCount));
    let tokens = total_tokens(&text);
    detail.prompt = KnownPrompt::Segments(text.into());
    tokens
}

/// Sets a prompt's total length to the server's count. The difference goes to the last message as far as possible, so
/// that earlier ones, which other prompts may share, keep their lengths.
pub fn set_total_tokens(prompt: &mut [Segment], tokens: Tokens) {
    let mut others = total_tokens(prompt);
    let mut left = tokens;
    for segment in prompt.iter_mut().rev() {
        others = others.saturating_sub(segment.tokens);
        segment.tokens = left.saturating_sub(others).max(1);
        left = left.saturating_sub(segment.tokens);
    }
}
