//! A prompt as a list of segments. Shared prefixes, chat history and recorded block hashes all reduce to that.

use std::sync::Arc;

use crate::model::{ContentId, Tokens};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// Words made up from the content id.
    Words,
    /// The same, where no other prompt has them.
    Lone,
    /// The same, standing for one hashed block of a recording.
    Block,
    /// Given text, whose count of tokens is an estimate.
    Text(Arc<String>),
    /// Whatever this engine answered to the request whose answer has this content id.
    Answer,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    pub content: ContentId,
    pub tokens: Tokens,
    pub role: Role,
    pub source: Source,
}

impl Segment {
    pub fn words(content: ContentId, tokens: Tokens, role: Role) -> Segment {
        Segment { content, tokens, role, source: Source::Words }
    }

    pub fn lone(content: ContentId, tokens: Tokens) -> Segment {
        Segment { content, tokens, role: Role::User, source: Source::Lone }
    }

    /// Counts a token for every four bytes, the usual figure for English.
    pub fn text(text: String, role: Role) -> Segment {
        let tokens = Tokens::try_from(text.len().div_ceil(4)).unwrap_or(Tokens::MAX);
        Segment { content: ContentId::of_text(&text), tokens, role, source: Source::Text(Arc::new(text)) }
    }

    /// Whether its length is known before an engine has counted it.
    pub fn is_exact(&self) -> bool {
        matches!(self.source, Source::Words | Source::Lone | Source::Block)
    }
}

pub fn total_tokens(prompt: &[Segment]) -> Tokens {
    prompt.iter().fold(0, |sum: Tokens, segment| sum.saturating_add(segment.tokens))
}
