//! Cuts a recorded system prompt into runs of lines. Two segments of text share all or nothing, so an uncut system prompt
//! with a changing last line would seem to share nothing with the turn before.

use crate::model::Tokens;
use crate::workload::{Prompt, Role, Segment, TextSource};

/// A run ends at the first line break after this many bytes.
const MIN_RUN_BYTES: usize = 128;

/// The same text is sent, since a message's segments are joined by line breaks.
pub fn cut(prompt: Prompt) -> Prompt {
    let mut segments = Vec::new();
    for segment in prompt.into_vec() {
        match &segment.source {
            TextSource::Text(text) if segment.role == Role::System => segments.extend(runs(text, segment.tokens)),
            _ => segments.push(segment),
        }
    }
    segments.into()
}

/// The last run gets what is left of `tokens`, so that the others are the same whatever follows them.
fn runs(mut text: &str, mut tokens: Tokens) -> Vec<Segment> {
    let mut runs = Vec::new();
    while let Some(offset) = text.as_bytes().get(MIN_RUN_BYTES..).and_then(|rest| memchr::memchr(b'\n', rest)) {
        let end = MIN_RUN_BYTES + offset;
        let run = Segment::text(text[..end].to_owned(), Role::System);
        if run.tokens >= tokens {
            break;
        }
        tokens -= run.tokens;
        text = &text[end + 1..];
        runs.push(run);
    }
    runs.push(Segment { tokens, ..Segment::text(text.to_owned(), Role::System) });
    runs
}
