//! A chat prompt as its system prompt, its tools and its messages.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use crate::model::mix;
use crate::workload::{Prompt, Role, Segment, TextSource};

/// What a chat template adds to a message, at four bytes a token.
const TEMPLATE_BYTES: usize = 16;

pub struct Outline {
    pub(super) segments: Prompt,
    /// The system prompt is before it, and the history after it.
    pub(super) tools: Range<usize>,
    pub(super) messages: Vec<Message>,
}

/// A message of the history. An answer is one message, with its reasoning and its tool calls.
pub(super) struct Message {
    pub segments: Range<usize>,
    pub is_answer: bool,
    /// Of its role and its text. An answer's is the same with and without its reasoning, and however it is spaced.
    pub key: u64,
    /// Of the text that `key` covers.
    pub bytes: usize,
}

impl Outline {
    pub fn new(segments: Prompt) -> Outline {
        let system = segments.iter().take_while(|segment| segment.role == Role::System).count();
        let tools =
            system..system + segments[system..].iter().take_while(|segment| segment.role == Role::Tools).count();
        let mut messages = Vec::new();
        let mut start = tools.end;
        for parts in segments[tools.end..].chunk_by(|a, b| is_answer(a) && is_answer(b)) {
            messages.push(Message::new(parts, start));
            start += parts.len();
        }
        Outline { segments, tools, messages }
    }

    pub(super) fn system(&self) -> &[Segment] {
        &self.segments[..self.tools.start]
    }

    pub(super) fn tools(&self) -> &[Segment] {
        &self.segments[self.tools.clone()]
    }

    pub(super) fn parts(&self, message: &Message) -> &[Segment] {
        &self.segments[message.segments.clone()]
    }

    /// The position of the latest answer that another message follows. One at the very end is the start of an answer
    /// that the model is to go on with.
    pub(super) fn last_answer(&self) -> Option<usize> {
        self.messages.split_last()?.1.iter().rposition(|message| message.is_answer)
    }

    /// The first segment of the message at this position, or the prompt's end.
    pub(super) fn start_of(&self, message: usize) -> usize {
        self.messages.get(message).map_or(self.segments.len(), |message| message.segments.start)
    }

    pub(super) fn bytes_before(&self, segment: usize) -> usize {
        self.segments[..segment].iter().map(|segment| text(segment).len() + TEMPLATE_BYTES).sum()
    }

    pub fn bytes(&self) -> usize {
        self.bytes_before(self.segments.len())
    }

    pub fn has_reasoning(&self) -> bool {
        reasoning_bytes(&self.segments) > 0
    }
}

impl Message {
    fn new(parts: &[Segment], start: usize) -> Message {
        let is_answer = is_answer(&parts[0]);
        let mut key = u64::from(is_answer);
        let mut bytes = 0;
        for part in parts.iter().filter(|part| part.role != Role::Reasoning) {
            let shown = if is_answer { without_thinking(text(part)) } else { text(part) }.trim();
            if shown.is_empty() {
                continue;
            }
            // Clients write a tool call's arguments anew, with other spacing.
            let unspaced = || shown.split_whitespace().collect::<String>();
            key = mix(key, if is_answer { hash(&unspaced()) } else { hash(shown) });
            bytes += shown.len();
        }
        Message { segments: start..start + parts.len(), is_answer, key, bytes }
    }
}

fn is_answer(segment: &Segment) -> bool {
    segment.role.plain() == Role::Assistant
}

pub(super) fn text(segment: &Segment) -> &str {
    if let TextSource::Text(text) = &segment.source { text } else { "" }
}

pub(super) fn hash(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// An engine without a reasoning parser leaves the reasoning at the start of the answer's text.
pub(super) fn without_thinking(answer: &str) -> &str {
    answer.split_once("</think>").map_or(answer, |(_, rest)| rest)
}

pub(super) fn reasoning_bytes(segments: &[Segment]) -> usize {
    let of = |segment: &Segment| match segment.role {
        Role::Reasoning => text(segment).len(),
        Role::Assistant => text(segment).len() - without_thinking(text(segment)).len(),
        _ => 0,
    };
    segments.iter().map(of).sum()
}
