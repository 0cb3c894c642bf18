//! A prompt as a list of segments. Shared prefixes, chat history and recorded block hashes all reduce to that.

use std::ops::Deref;
use std::sync::Arc;

use crate::model::{ContentId, Tokens};

/// What a segment is in a chat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    /// The definition of one tool. As literal text, it is the JSON that Chat Completions takes.
    Tools,
    /// What the assistant thought before an earlier answer.
    Reasoning,
    /// One call. As literal text, it is a JSON object with its `name` and `arguments`.
    ToolCall,
    /// The result of the earliest call that has none yet.
    ToolResult,
}

impl Role {
    /// Whose message holds it in a chat without tools and reasoning.
    pub fn plain(self) -> Role {
        match self {
            Role::System | Role::Tools => Role::System,
            Role::User | Role::ToolResult => Role::User,
            Role::Assistant | Role::Reasoning | Role::ToolCall => Role::Assistant,
        }
    }

    pub fn is_about_tools(self) -> bool {
        matches!(self, Role::Tools | Role::ToolCall | Role::ToolResult)
    }

    /// The role of its message in Chat Completions.
    pub fn name(self) -> &'static str {
        match self {
            Role::System | Role::Tools => "system",
            Role::User => "user",
            Role::Assistant | Role::Reasoning | Role::ToolCall => "assistant",
            Role::ToolResult => "tool",
        }
    }
}

/// Where a segment's text comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum TextSource {
    /// Words generated from the content id.
    Words,
    /// Generated words that no other prompt has.
    UniqueWords,
    /// Generated words in place of one hashed block of a recording.
    Block,
    /// Literal text, whose number of tokens is an estimate.
    Text(Arc<String>),
    /// The engine's own answer to the earlier request that has this content id as its `answer`.
    LiveAnswer,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub content: ContentId,
    pub tokens: Tokens,
    pub role: Role,
    pub source: TextSource,
}

impl Segment {
    pub fn words(content: ContentId, tokens: Tokens, role: Role) -> Segment {
        Segment { content, tokens, role, source: TextSource::Words }
    }

    pub fn unique_words(content: ContentId, tokens: Tokens) -> Segment {
        Segment { content, tokens, role: Role::User, source: TextSource::UniqueWords }
    }

    /// Counts a token for every four bytes, the usual figure for English.
    pub fn text(text: String, role: Role) -> Segment {
        let tokens = Tokens::try_from(text.len().div_ceil(4)).unwrap_or(Tokens::MAX);
        Segment { content: ContentId::of_text(&text), tokens, role, source: TextSource::Text(Arc::new(text)) }
    }

    /// Whether its length is known before an engine has counted it.
    pub fn is_exact(&self) -> bool {
        matches!(self.source, TextSource::Words | TextSource::UniqueWords | TextSource::Block)
    }
}

pub fn total_tokens(prompt: &[Segment]) -> Tokens {
    prompt.iter().fold(0, |sum: Tokens, segment| sum.saturating_add(segment.tokens))
}

/// A list of segments. The turns of a conversation can share one copy of its history.
#[derive(Clone, Debug)]
pub struct Prompt(Storage);

#[derive(Clone, Debug)]
enum Storage {
    Owned(Vec<Segment>),
    /// The first `length` segments of `history`.
    Shared {
        history: Arc<[Segment]>,
        length: usize,
    },
}

impl Prompt {
    /// A prompt that is not copied by `clone` or by [`first_segments`](Prompt::first_segments).
    pub fn shared(segments: Vec<Segment>) -> Prompt {
        Prompt(Storage::Shared { length: segments.len(), history: segments.into() })
    }

    pub fn first_segments(&self, count: usize) -> Prompt {
        let segments = &self[..count];
        match &self.0 {
            Storage::Owned(_) => segments.to_vec().into(),
            Storage::Shared { history, .. } => Prompt(Storage::Shared { history: history.clone(), length: count }),
        }
    }

    /// The whole history that this prompt is the start of, if it shares one.
    pub fn shared_history(&self) -> Option<&Arc<[Segment]>> {
        match &self.0 {
            Storage::Owned(_) => None,
            Storage::Shared { history, .. } => Some(history),
        }
    }

    /// Copies the segments if they are shared.
    pub fn into_vec(self) -> Vec<Segment> {
        match self.0 {
            Storage::Owned(segments) => segments,
            Storage::Shared { history, length } => history[..length].to_vec(),
        }
    }
}

impl Default for Prompt {
    fn default() -> Prompt {
        Vec::new().into()
    }
}

impl From<Vec<Segment>> for Prompt {
    fn from(segments: Vec<Segment>) -> Prompt {
        Prompt(Storage::Owned(segments))
    }
}

impl FromIterator<Segment> for Prompt {
    fn from_iter<I: IntoIterator<Item = Segment>>(segments: I) -> Prompt {
        Vec::from_iter(segments).into()
    }
}

impl Deref for Prompt {
    type Target = [Segment];

    fn deref(&self) -> &[Segment] {
        match &self.0 {
            Storage::Owned(segments) => segments,
            Storage::Shared { history, length } => &history[..*length],
        }
    }
}

impl PartialEq for Prompt {
    fn eq(&self, other: &Prompt) -> bool {
        **self == **other
    }
}
