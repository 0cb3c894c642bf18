//! Divides a prompt into messages for one engine, and takes the chat template's tokens off their lengths.

use super::template::Template;
use super::tool_items::MAX_GENERATED_TOOLS;
use crate::model::{ContentId, Piece, Tokens};
use crate::workload::{Role, Segment, TextSource};

/// How a prompt is sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PromptForm {
    Ids,
    Text,
    Chat,
}

pub struct Layout {
    pub form: PromptForm,
    pub template: Template,
    pub sends_reasoning: bool,
}

/// Consecutive segments with one role. A prompt that is not a chat is a single message.
pub struct Message<'a> {
    pub role: Role,
    /// The plain role of the message before it.
    pub previous_role: Option<Role>,
    /// For tool definitions, or for the first call of a round, the tokens that the template adds.
    tool_tokens: Tokens,
    pub segments: &'a [Segment],
    /// How many tokens to write for each segment.
    pub lengths: Vec<Tokens>,
}

/// The content ids of the template's tokens. They are not salted, since every prompt has them.
const OPENING: u64 = 100;
const BETWEEN: u64 = 101;
const CLOSE: u64 = 102;
const AROUND_TOOLS: u64 = 103;

impl Layout {
    /// The template's tokens before a first message of each role.
    pub fn openings(&self) -> Vec<Piece> {
        [Role::User, Role::System]
            .map(|role| (ContentId::new(OPENING, role as u64), self.template.gap(None, role)))
            .into()
    }

    /// The role in which a segment is sent, by what the engine takes.
    fn sent_role(&self, segment: &Segment) -> Role {
        match segment.role {
            _ if self.form != PromptForm::Chat => Role::User,
            role if role.is_about_tools() && self.template.tools.is_none() => role.plain(),
            role => role,
        }
    }

    pub fn messages<'a>(&self, prompt: &'a [Segment]) -> Vec<Message<'a>> {
        let is_one_message = |a: &Segment, b: &Segment| {
            let role = self.sent_role(a);
            // Each recorded call and result is one of its own.
            let is_whole = matches!(role, Role::ToolCall | Role::ToolResult) && !a.is_exact();
            role == self.sent_role(b) && !is_whole
        };
        let mut messages: Vec<Message> = Vec::new();
        let mut open_calls = 0;
        for segments in prompt.chunk_by(is_one_message) {
            let role = match self.sent_role(&segments[0]) {
                Role::Reasoning if !self.sends_reasoning => continue,
                // Its call was cut from the history, or replaced by a live answer.
                Role::ToolResult if open_calls == 0 => Role::User,
                role => role,
            };
            let previous = messages.last();
            let previous_role = previous.map(|previous| previous.role.plain());
            open_calls = match role {
                Role::ToolResult => open_calls - 1,
                _ if role.plain() != Role::Assistant => 0,
                _ if previous_role == Some(Role::Assistant) => open_calls + usize::from(role == Role::ToolCall),
                _ => usize::from(role == Role::ToolCall),
            };
            let mut lengths = self.lengths(segments, previous_role, role);
            // The template's count includes `FIRST_WORD` for every message, but the engine's own answer is sent without it.
            if previous.is_some_and(|previous| previous.segments[0].source == TextSource::LiveAnswer)
                && let Some(last) = lengths.last_mut()
            {
                *last += 1;
            }
            let tool_tokens = self.tool_tokens(role, segments, previous);
            messages.push(Message { role, previous_role, tool_tokens, segments, lengths });
        }
        take_tool_tokens(&mut messages);
        messages
    }

    /// What the template adds to generated tools. Recorded ones are sent as they are.
    fn tool_tokens(&self, role: Role, segments: &[Segment], previous: Option<&Message>) -> Tokens {
        let Some(added) = self.template.tools.filter(|_| segments.iter().all(Segment::is_exact)) else { return 0 };
        match role {
            Role::Tools => {
                added.first_tool + added.further_tool * (segments.len().min(MAX_GENERATED_TOOLS) - 1) as Tokens
            }
            Role::ToolCall if previous.is_some_and(|previous| previous.role == Role::ToolResult) => added.later_round,
            Role::ToolCall => added.first_round,
            _ => 0,
        }
    }

    /// The pieces up to the first words that no other prompt has. A prompt with text has all of its pieces, since
    /// their sum is set against the server's count.
    pub fn shareable_pieces(&self, messages: &[Message]) -> Vec<Piece> {
        let mut pieces = Vec::new();
        let is_text = |segment: &Segment| matches!(segment.source, TextSource::Text(_));
        let has_text = messages.iter().flat_map(|message| message.segments).any(is_text);
        'messages: for &Message { role, previous_role, tool_tokens, segments, ref lengths } in messages {
            if role.is_about_tools() {
                pieces.push((ContentId::new(AROUND_TOOLS, role as u64), tool_tokens));
            } else if segments[0].source != TextSource::LiveAnswer && previous_role != Some(role.plain()) {
                let family = if previous_role.is_none() { OPENING } else { BETWEEN };
                let already_counted = if previous_role == Some(Role::User) { self.template.close } else { 0 };
                let tokens = self.template.gap(previous_role, role).saturating_sub(already_counted);
                pieces.push((ContentId::new(family, role as u64), tokens));
            }
            for (segment, tokens) in segments.iter().zip(lengths) {
                if segment.source == TextSource::UniqueWords && *tokens > 0 && !has_text {
                    break 'messages;
                }
                pieces.extend(segment.pieces(*tokens));
            }
            if role == Role::User {
                pieces.push((ContentId::new(CLOSE, 0), self.template.close));
            }
        }
        pieces.retain(|(_, tokens)| *tokens > 0);
        pieces
    }

    /// The length of each segment of a message, less the template's tokens, which count towards the planned length.
    /// The template's tokens on both sides of a user message are taken from that message, whether or not an answer
    /// follows. So the message is the same in later turns, and the history stays a prefix.
    fn lengths(&self, segments: &[Segment], previous_role: Option<Role>, role: Role) -> Vec<Tokens> {
        let mut lengths: Vec<Tokens> = segments.iter().map(|segment| segment.tokens).collect();
        if segments.iter().any(|segment| matches!(segment.source, TextSource::Text(_))) {
            return lengths;
        }
        let Template { user_to_assistant, close, .. } = self.template;
        let gap = self.template.gap(previous_role, role);
        let (from_start, from_end) = match (previous_role, role) {
            (_, Role::Assistant | Role::Reasoning | Role::Tools | Role::ToolCall | Role::ToolResult) => (0, 0),
            (_, Role::System) => (gap, 0),
            (Some(Role::Assistant), Role::User) => ((gap + user_to_assistant).saturating_sub(close), close),
            (_, Role::User) => (gap, close),
        };
        shorten(segments.iter().zip(&mut lengths), from_start);
        shorten(segments.iter().zip(&mut lengths).rev(), from_end);
        let is_empty_prompt = self.form != PromptForm::Chat && lengths.iter().all(|tokens| *tokens == 0);
        if is_empty_prompt && let Some(last) = lengths.last_mut() {
            *last = 1;
        }
        lengths
    }
}

/// Takes the template's tokens off the words of tool definitions, and off each result and then its call. A call is in a
/// prompt only with its result, so the history stays a prefix.
fn take_tool_tokens(messages: &mut [Message]) {
    for position in 0..messages.len() {
        let (message, later) = messages[position..].split_at_mut(1);
        let Message { role, tool_tokens, segments, lengths, .. } = &mut message[0];
        let mut left = *tool_tokens;
        if *role == Role::Tools {
            let share = left / segments.len() as Tokens;
            for pair in segments.iter().zip(lengths.iter_mut()) {
                left -= share - shorten([pair].into_iter(), share);
            }
        } else if let Some(result) = later.first_mut().filter(|next| next.role == Role::ToolResult) {
            left = shorten(result.segments.iter().zip(&mut result.lengths), left);
        }
        shorten(segments.iter().zip(lengths), left);
    }
}

/// Takes up to `tokens` off the segments' lengths, in the order given. Returns how many are left to take.
fn shorten<'a>(segments: impl Iterator<Item = (&'a Segment, &'a mut Tokens)>, mut tokens: Tokens) -> Tokens {
    for (segment, length) in segments {
        let removable = match segment.source {
            TextSource::LiveAnswer => 0,
            // One word must stay, or the prompt would no longer differ from the others.
            TextSource::UniqueWords => length.saturating_sub(1),
            _ => *length,
        };
        let removed = tokens.min(removable);
        *length -= removed;
        tokens -= removed;
    }
    tokens
}
