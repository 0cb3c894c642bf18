//! Turns a planned request into the bytes that one engine gets.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::template::{FIRST_WORD, Template};
use super::tool_items::{MAX_GENERATED_TOOLS, generated_call, generated_tool, recorded_call, recorded_tool};
use super::vocabulary::{Vocabulary, Word, escaped};
use crate::model::{ContentId, Piece, Tokens};
use crate::plan::Request;
use crate::protocol::{Item, LimitField, OutgoingRequest, PromptPosition, Replayable, ToolDefinition};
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
    /// For requests with tools.
    pub(super) tool_choice: Option<Value>,
    pub(super) sends_reasoning: bool,
    /// The longest wait for a trial request.
    pub(super) trial_timeout: Nanos,
    /// Every field but the prompt and the token limit, as an unclosed JSON object.
    fields: String,
}

pub struct EncodedRequest {
    pub body: Vec<u8>,
    pub prompt: PromptPosition,
    /// The prompt as the engine sees it, template included, as far as another prompt could share it.
    pub pieces: Vec<Piece>,
}

/// Consecutive segments with one role. A prompt that is not a chat is a single message.
struct Message<'a> {
    role: Role,
    /// The plain role of the message before it.
    previous_role: Option<Role>,
    /// For tool definitions, or for the first call of a round, the tokens that the template adds.
    tool_tokens: Tokens,
    segments: &'a [Segment],
    /// How many tokens to write for each segment.
    lengths: Vec<Tokens>,
}

/// The content ids of the template's tokens. They are not salted, since every prompt has them.
const OPENING: u64 = 100;
const BETWEEN: u64 = 101;
const CLOSE: u64 = 102;
const AROUND_TOOLS: u64 = 103;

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
        RequestEncoder {
            protocol,
            repeat_limit: None,
            form,
            limit_field,
            vocabulary,
            template,
            tool_choice: None,
            sends_reasoning: false,
            trial_timeout,
            fields,
        }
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
        let (tools, items) = self.tools_and_items(&messages, answers);
        let outgoing = OutgoingRequest {
            max_tokens: request.output_tokens,
            limit_field: self.limit_field,
            items: &items,
            tools: &tools,
            tool_choice: self.tool_choice.as_ref(),
            write_content: &|position, body| self.write_content(&messages[position], answers, body),
            has_token_ids: self.form == PromptForm::Ids,
        };
        let mut body = String::with_capacity(self.fields.len() + 64 + request.input_tokens() as usize * 8);
        body.push_str(&self.fields);
        let prompt = self.protocol.encode_request(&outgoing, &mut body);
        EncodedRequest { body: body.into_bytes(), prompt, pieces: self.shareable_pieces(&messages) }
    }

    /// The role in which a segment is sent, by what the engine takes.
    fn sent_role(&self, segment: &Segment) -> Role {
        match segment.role {
            _ if self.form != PromptForm::Chat => Role::User,
            role if role.is_about_tools() && self.template.tools.is_none() => role.plain(),
            role => role,
        }
    }

    fn messages<'a>(&self, prompt: &'a [Segment]) -> Vec<Message<'a>> {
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
            // The template's count includes `LEAD` for every message, but the engine's own answer is sent without it.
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

    fn tools_and_items(&self, messages: &[Message], answers: &LiveAnswers) -> (Vec<ToolDefinition>, Vec<Item>) {
        let mut tools = Vec::new();
        let mut items = Vec::with_capacity(messages.len());
        let mut calls = 0;
        let mut next_result = 0;
        for (content, message) in messages.iter().enumerate() {
            if message.role.plain() == Role::Assistant && message.previous_role != Some(Role::Assistant) {
                next_result = calls;
            }
            match (message.role, &message.segments[0].source) {
                (Role::Tools, _) => self.add_tools(message, &mut tools),
                (Role::Reasoning, _) => items.push(Item::Reasoning { content }),
                (Role::ToolCall, TextSource::Text(json)) => items.push(recorded_call(calls, json)),
                (Role::ToolCall, _) => {
                    let mut input = String::new();
                    self.write_content(message, answers, &mut input);
                    items.push(generated_call(calls, &input));
                }
                (Role::ToolResult, _) => items.push(Item::Result { call: next_result, content }),
                (role, _) => items.push(Item::Text { role, content }),
            }
            calls += usize::from(message.role == Role::ToolCall);
            next_result += usize::from(message.role == Role::ToolResult);
        }
        (tools, items)
    }

    /// Generated words describe a tool of their own, unless they are the salt before a recorded one.
    fn add_tools(&self, message: &Message, tools: &mut Vec<ToolDefinition>) {
        let mut words = String::new();
        for (position, (segment, tokens)) in message.segments.iter().zip(&message.lengths).enumerate() {
            if let TextSource::Text(json) = &segment.source {
                tools.push(recorded_tool(tools.len(), &std::mem::take(&mut words), json));
                continue;
            }
            if words.is_empty() {
                words.push_str(FIRST_WORD);
            }
            self.vocabulary.write_common(segment.content, *tokens, |word| words.push_str(&word.json));
            let next = message.segments.get(position + 1);
            if next.is_none_or(|next| next.is_exact() && position + 1 < MAX_GENERATED_TOOLS) {
                tools.push(generated_tool(tools.len(), &std::mem::take(&mut words)));
            }
        }
    }

    /// The pieces up to the first words that no other prompt has. A prompt with text has all of its pieces, since
    /// their sum is set against the server's count.
    fn shareable_pieces(&self, messages: &[Message]) -> Vec<Piece> {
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
                _ => {
                    let put = |word: &Word| body.push_str(&word.json);
                    match message.role {
                        Role::ToolCall => self.vocabulary.write_common(segment.content, *tokens, put),
                        _ => self.vocabulary.write(segment.content, *tokens, put),
                    }
                }
            }
        }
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
