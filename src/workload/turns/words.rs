//! The words in which two texts differ, short enough for one sentence.

use crate::model::ChangedWords;
use crate::secrets::redact;
use crate::text::{clipped, printable};

/// What is shown of the line before the change, and in all.
const CONTEXT_BYTES: usize = 32;
const MAX_CHARS: usize = 80;

/// Secrets are looked for in this much, so that the cut for showing does not hide one from the search.
const SEARCHED_CHARS: usize = 1000;

pub fn common_prefix_bytes(a: &str, b: &str) -> usize {
    a.floor_char_boundary(a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count())
}

/// From a few words before the first difference to the end of its line.
pub fn changed_words(before: &str, after: &str) -> ChangedWords {
    let shared = &before[..common_prefix_bytes(before, after)];
    let line_start = shared.rfind('\n').map_or(0, |newline| newline + 1);
    let earliest = shared.ceil_char_boundary(shared.len().saturating_sub(CONTEXT_BYTES));
    let start = match shared[earliest..].find(' ') {
        _ if earliest <= line_start => line_start,
        Some(space) => earliest + space + 1,
        None => earliest,
    };
    let excerpt = |text: &str| {
        let added = &text[shared.len()..];
        let line_breaks = added.len() - added.trim_start_matches(['\n', '\r']).len();
        let end = added[line_breaks..].find('\n').map_or(text.len(), |end| shared.len() + line_breaks + end);
        let shown = clipped(&printable(&redact(&clipped(&text[start..end], SEARCHED_CHARS))), MAX_CHARS);
        if start > line_start { format!("…{shown}") } else { shown }
    };
    ChangedWords { before: excerpt(before), after: excerpt(after) }
}
