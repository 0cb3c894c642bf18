//! Turns a planned request into the bytes that one engine gets.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::template::{FIRST_WORD, Template};
use super::vocabulary::{Vocabulary, escaped};
use crate::model::{ContentId, Piece, Tokens};
use crate::plan::Request;
use crate::protocol::{LimitField, OutgoingRequest, Replayable};
use crate::time::Nanos;
use crate::workload::{Role, Segment, TextSource};

/// The engine's own earlier answers in a conversation.
pub type LiveAnswers = HashMap<ContentId, String>;

/// How a prompt is sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PromptForm {
    Ids,
    Text,
    Chat,
}

#[derive(Clone)]
pub struct RequestEncoder {
    pub protocol: &'static dyn Replayable,
    /// From the engine file, for the decoder of each response.
    pub repeat_limit: Option<u32>,
    pub(super) form: PromptForm,
    limit_field: LimitField,
    pub(super) vocabulary: Vocabulary,
    pub(super) template: Template,
    /// The longest wait for a trial request.
    pub(super) trial_timeout: Nanos,
    /// Every field but the prompt and the token limit, as an unclosed JSON object.
    fields: String,
}

pub struct EncodedRequest {
    pub body: Vec<u8>,
    /// Where in the body the prompt's JSON is.
    pub prompt: std::ops::Range<usize>,
    /// The prompt as the engine sees it, template included, as far as another prompt could share it.
    pub pieces: Vec<Piece>,
}

/// Consecutive segments with one role. A prompt that is not a chat is a single message.
struct Message<'a> {
    role: Role,
    previous_role: Option<Role>,
    segments: &'a [Segment],
    /// How many tokens to write for each segment.
    lengths: Vec<Tokens>,
}

/// The content ids of the template's tokens. They are not salted, since every prompt has them.
const OPENING: u64 = 100;
const BETWEEN: u64 = 101;
const CLOSE: u64 = 102;

impl RequestEncoder {
    pub(super) fn new(
        protocol: &'static dyn Replayable,
        form: PromptForm,
        limit_field: LimitField,
        vocabulary: Vocabulary,
        template: Template,
        fields: &Map<String, Value>,
        trial_timeout: Nanos,
    ) -> RequestEncoder {
        let mut fields = Value::from(fields.clone()).to_string();
        fields.pop();
        RequestEncoder { protocol, repeat_limit: None, form, limit_field, vocabulary, template, trial_timeout, fields }
    }

    pub fn agree_with(&mut self, other: &Vocabulary) {
        self.vocabulary.agree_with(other);
    }

    /// What a chat template adds to a single message.
    pub fn template_tokens(&self) -> Option<Tokens> {
        (self.form == PromptForm::Chat).then(|| self.overhead())
    }

    /// What the engine adds to a prompt of one message.
    pub(super) fn overhead(&self) -> Tokens {
        self.template.before_user + self.template.close
    }

    /// What every prompt starts with, and so is cached from the first request on.
    pub fn openings(&self) -> Vec<Piece> {
        [Role::User, Role::System]
            .map(|role| (ContentId::new(OPENING, role as u64), self.template.gap(None, role)))
            .into()
    }

    pub fn encode(&self, request: &Request, answers: &LiveAnswers) -> EncodedRequest {
        let messages = self.messages(&request.prompt);
        let roles: Vec<Role> = messages.iter().map(|message| message.role).collect();
        let outgoing = OutgoingRequest {
            max_tokens: request.output_tokens,
            limit_field: self.limit_field,
            roles: &roles,
            write_content: &|position, body| self.write_content(&messages[position], answers, body),
            has_token_ids: self.form == PromptForm::Ids,
        };
        let mut body = String::with_capacity(self.fields.len() + 64 + request.input_tokens() as usize * 8);
        body.push_str(&self.fields);
        let prompt = self.protocol.encode_request(&outgoing, &mut body);
        EncodedRequest { body: body.into_bytes(), prompt, pieces: self.shareable_pieces(&messages) }
    }

    fn messages<'a>(&self, prompt: &'a [Segment]) -> Vec<Message<'a>> {
        let is_chat = self.form == PromptForm::Chat;
        let mut messages: Vec<Message> = Vec::new();
        for segments in prompt.chunk_by(|a, b| !is_chat || a.role.plain() == b.role.plain()) {
            let previous = messages.last();
            let role = if is_chat { segments[0].role.plain() } else { Role::User };
            let previous_role = previous.map(|previous| previous.role);
            let mut lengths = self.lengths(segments, previous_role, role);
            // The template's count includes `LEAD` for every message, but the engine's own answer is sent without it.
            if previous.is_some_and(|previous| previous.segments[0].source == TextSource::LiveAnswer)
                && let Some(last) = lengths.last_mut()
            {
                *last += 1;
            }
            messages.push(Message { role, previous_role, segments, lengths });
        }
        messages
    }

    /// The pieces up to the first words that no other prompt has.
    fn shareable_pieces(&self, messages: &[Message]) -> Vec<Piece> {
        let mut pieces = Vec::new();
        'messages: for &Message { role, previous_role, segments, ref lengths } in messages {
            if segments[0].source != TextSource::LiveAnswer {
                let family = if previous_role.is_none() { OPENING } else { BETWEEN };
                let already_counted = if previous_role == Some(Role::User) { self.template.close } else { 0 };
                let tokens = self.template.gap(previous_role, role).saturating_sub(already_counted);
                pieces.push((ContentId::new(family, role as u64), tokens));
            }
            for (segment, tokens) in segments.iter().zip(lengths) {
                if segment.source == TextSource::UniqueWords && *tokens > 0 {
                    break 'messages;
                }
                pieces.push((segment.content, *tokens));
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
            (_, Role::Assistant) => (0, 0),
            (_, Role::System) => (gap, 0),
            (Some(Role::Assistant), Role::User) => ((gap + user_to_assistant).saturating_sub(close), close),
            _ => (gap, close),
        };
        shorten(segments.iter().zip(&mut lengths), from_start);
        shorten(segments.iter().zip(&mut lengths).rev(), from_end);
        let is_empty_prompt = self.form != PromptForm::Chat && lengths.iter().all(|tokens| *tokens == 0);
        if is_empty_prompt && let Some(last) = lengths.last_mut() {
            *last = 1;
        }
        lengths
    }

    fn write_content(&self, message: &Message, answers: &LiveAnswers, body: &mut String) {
        if self.form == PromptForm::Chat && message.segments[0].is_exact() {
            body.push_str(FIRST_WORD);
        }
        for (position, (segment, tokens)) in message.segments.iter().zip(&message.lengths).enumerate() {
            match (&segment.source, self.form) {
                (TextSource::Text(text), _) => body.extend([if position > 0 { "\\n" } else { "" }, &escaped(text)]),
                (TextSource::LiveAnswer, _) => {
                    body.push_str(&escaped(answers.get(&segment.content).map_or("", String::as_str)))
                }
                (_, PromptForm::Ids) => {
                    self.vocabulary.write(segment.content, *tokens, |word| body.push_str(&word.ids))
                }
                _ => self.vocabulary.write(segment.content, *tokens, |word| body.push_str(&word.json)),
            }
        }
    }
}

/// Takes up to `tokens` off the segments' lengths, in the order given.
fn shorten<'a>(segments: impl Iterator<Item = (&'a Segment, &'a mut Tokens)>, mut tokens: Tokens) {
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
}
