//! Finds an earlier answer inside a later prompt, as when a summary replaces a history or a tool call gives a sub-agent
//! its task. Text is compared in runs of words, so that JSON's escapes and the text around a quote do not matter.

use super::outline::{Outline, hash, text, without_thinking};
use crate::model::mix;
use crate::workload::Role;

/// Chance seldom repeats this many words in a row.
const RUN_WORDS: usize = 10;

/// A tool call's arguments hold more than the task, so runs are taken from all over it.
const RUNS_PER_PART: usize = 8;

/// A quote is looked for in this much of each of a prompt's first messages.
const MAX_SEARCHED_WORDS: usize = 20_000;
const SEARCHED_MESSAGES: usize = 3;

#[derive(Clone, Copy)]
pub enum QuotedPart {
    Text = 101,
    ToolCall,
}

impl QuotedPart {
    pub fn key(self, scope: u64, run: u64) -> u64 {
        mix(mix(scope, self as u64), run)
    }
}

/// The keys of some runs of an answer. Those that its prompt has too are left out: another prompt with such a run may
/// have it from the same source, as two users who send one document do.
pub fn keys_of_answer(answer: &Outline, prompt: &Outline, scope: u64) -> Vec<u64> {
    let mut asked = runs_of_first_messages(prompt);
    asked.sort_unstable();
    let mut keys = Vec::new();
    for segment in answer.segments.iter() {
        let (part, shown) = match segment.role {
            Role::Assistant => (QuotedPart::Text, without_thinking(text(segment))),
            Role::ToolCall => (QuotedPart::ToolCall, text(segment)),
            _ => continue,
        };
        let runs = runs(shown);
        let sampled = runs.iter().step_by(runs.len().div_ceil(RUNS_PER_PART).max(1));
        keys.extend(sampled.filter(|run| asked.binary_search(run).is_err()).map(|run| part.key(scope, *run)));
    }
    keys
}

pub fn runs_of_first_messages(prompt: &Outline) -> Vec<u64> {
    let later_system = prompt.system().iter().skip(1);
    let messages = prompt.messages.iter().take(SEARCHED_MESSAGES).flat_map(|message| prompt.parts(message));
    later_system.chain(messages).flat_map(|segment| runs(text(segment))).collect()
}

/// A hash of each run of words.
fn runs(text: &str) -> Vec<u64> {
    // A call's arguments are JSON inside JSON, so a line break there has one backslash or two.
    let unescaped = text.replace("\\n", " ").replace("\\t", " ");
    let words = unescaped.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    let words: Vec<u64> = words.take(MAX_SEARCHED_WORDS).map(hash).collect();
    words.windows(RUN_WORDS).map(hash).collect()
}
