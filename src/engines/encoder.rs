//! Turns a planned request into the bytes that one engine gets.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::layout::{Layout, Message, PromptForm};
use super::template::{FIRST_WORD, Template};
use super::tool_items::{MAX_GENERATED_TOOLS, generated_call, generated_tool, recorded_call, recorded_tool};
use super::vocabulary::{Vocabulary, Word, escaped};
use crate::model::{ContentId, Piece, Tokens};
use crate::plan::Request;
use crate::protocol::{Item, LimitField, OutgoingRequest, PromptPosition, Replayable, ToolDefinition};
use crate::time::Nanos;
use crate::workload::{Role, TextSource};

/// The engine's own earlier answers in a conversation.
pub type LiveAnswers = HashMap<ContentId, String>;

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
        self.layout().openings()
    }

    fn layout(&self) -> Layout {
        Layout { form: self.form, template: self.template, sends_reasoning: self.sends_reasoning }
    }

    pub fn encode(&self, request: &Request, answers: &LiveAnswers) -> EncodedRequest {
        let layout = self.layout();
        let messages = layout.messages(&request.prompt);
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
        EncodedRequest { body: body.into_bytes(), prompt, pieces: layout.shareable_pieces(&messages) }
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
