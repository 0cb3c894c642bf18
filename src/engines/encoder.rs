//! Turns a planned request into the bytes that one engine gets.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::template::{LEAD, Template};
use super::vocabulary::{Vocabulary, escaped};
use crate::model::{ContentId, Piece, Tokens};
use crate::plan::Request;
use crate::time::Nanos;
use crate::workload::{Role, Segment, TextSource};

/// The engine's own earlier answers in a conversation.
pub type Answers = HashMap<ContentId, String>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Ids,
    Text,
    Chat,
}

impl Form {
    pub fn path(self) -> &'static str {
        if self == Form::Chat { "/v1/chat/completions" } else { "/v1/completions" }
    }
}

#[derive(Clone)]
pub struct RequestEncoder {
    pub(super) form: Form,
    pub(super) vocabulary: Vocabulary,
    pub(super) template: Template,
    /// The longest wait for a trial request.
    pub(super) patience: Nanos,
    /// Every field but the prompt and its limit, as the start of a JSON object.
    fields: String,
}

pub struct Rendered {
    pub body: Vec<u8>,
    /// Where in the body the prompt's JSON is.
    pub prompt: std::ops::Range<usize>,
    /// The prompt as the engine sees it, template included, as far as another prompt could share it.
    pub pieces: Vec<Piece>,
}

/// Stand for the template's tokens. They are not salted, since every prompt has them.
const OPENING: u64 = 100;
const BETWEEN: u64 = 101;
const CLOSE: u64 = 102;

impl RequestEncoder {
    pub(super) fn new(
        form: Form,
        vocabulary: Vocabulary,
        template: Template,
        fields: &Map<String, Value>,
        patience: Nanos,
    ) -> RequestEncoder {
        let mut fields = Value::from(fields.clone()).to_string();
        fields.pop();
        RequestEncoder { form, vocabulary, template, patience, fields }
    }

    pub fn agree_with(&mut self, other: &Vocabulary) {
        self.vocabulary.agree_with(other);
    }

    /// What a chat template adds to a single message.
    pub fn template_tokens(&self) -> Option<Tokens> {
        (self.form == Form::Chat).then(|| self.overhead())
    }

    pub fn path(&self) -> &'static str {
        self.form.path()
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

    pub fn render(&self, request: &Request, answers: &Answers) -> Rendered {
        let mut body = String::with_capacity(self.fields.len() + 64 + request.input_tokens() as usize * 8);
        body.push_str(&self.fields);
        body.push_str(&format!(",\"max_tokens\":{},", request.output_tokens));
        body.push_str(match self.form {
            Form::Ids => "\"prompt\":[",
            Form::Text => "\"prompt\":\"",
            Form::Chat => "\"messages\":[",
        });
        let prompt_start = body.len() - 1;
        let (mut pieces, mut before, mut shareable) = (Vec::new(), None, true);
        let mut after_own_answer = false;
        for message in request.prompt.chunk_by(|a, b| self.form != Form::Chat || a.role == b.role) {
            let role = if self.form == Form::Chat { message[0].role } else { Role::User };
            let mut lengths = self.lengths(message, before, role);
            // The engine's own answer had no leading word, though the template's count has one.
            if let (true, Some(last)) = (after_own_answer && self.form == Form::Chat, lengths.last_mut()) {
                *last += 1;
            }
            after_own_answer = message[0].source == TextSource::LiveAnswer;
            let mut share = |piece: Piece, source: &TextSource| {
                shareable &= *source != TextSource::UniqueWords || piece.1 == 0;
                pieces.extend(Some(piece).filter(|(_, tokens)| shareable && *tokens > 0));
            };
            let gap = self.template.gap(before, role).saturating_sub(if before == Some(Role::User) {
                self.template.close
            } else {
                0
            });
            if message[0].source != TextSource::LiveAnswer {
                share(
                    (ContentId::new(if before.is_none() { OPENING } else { BETWEEN }, role as u64), gap),
                    &TextSource::Words,
                );
            }
            message
                .iter()
                .zip(&lengths)
                .for_each(|(segment, tokens)| share((segment.content, *tokens), &segment.source));
            if role == Role::User {
                share((ContentId::new(CLOSE, 0), self.template.close), &TextSource::Words);
            }
            self.write_message(&mut body, role, message, &lengths, answers);
            before = Some(role);
        }
        if self.form != Form::Text && body.ends_with(',') {
            body.pop();
        }
        body.push_str(if self.form == Form::Text { "\"}" } else { "]}" });
        Rendered { prompt: prompt_start..body.len() - 1, body: body.into_bytes(), pieces }
    }

    /// The words to write for each segment of a message, once the template's tokens are paid for. A user's message
    /// pays for all around it, the same whether or not an answer follows, so that history stays a prefix.
    fn lengths(&self, message: &[Segment], before: Option<Role>, role: Role) -> Vec<Tokens> {
        let Template { user_to_assistant, close, .. } = self.template;
        let (mut at_start, mut at_end) = match (before, role) {
            (_, Role::Assistant) => (0, 0),
            (_, Role::System) => (self.template.gap(before, role), 0),
            (Some(Role::Assistant), Role::User) => {
                ((self.template.gap(before, role) + user_to_assistant).saturating_sub(close), close)
            }
            (_, Role::User) => (self.template.gap(before, role), close),
        };
        let mut lengths: Vec<Tokens> = message.iter().map(|segment| segment.tokens).collect();
        if message.iter().any(|segment| matches!(segment.source, TextSource::Text(_))) {
            return lengths;
        }
        // What only this prompt has keeps a word, or it would no longer differ from the others.
        let spare = |position: usize, tokens: Tokens| match message[position].source {
            TextSource::LiveAnswer => 0,
            TextSource::UniqueWords => tokens.saturating_sub(1),
            _ => tokens,
        };
        for (position, tokens) in lengths.iter_mut().enumerate() {
            let paid = at_start.min(spare(position, *tokens));
            (*tokens, at_start) = (*tokens - paid, at_start - paid);
        }
        for (position, tokens) in lengths.iter_mut().enumerate().rev() {
            let paid = at_end.min(spare(position, *tokens));
            (*tokens, at_end) = (*tokens - paid, at_end - paid);
        }
        if let (true, Some(last)) =
            (self.form != Form::Chat && lengths.iter().all(|tokens| *tokens == 0), lengths.last_mut())
        {
            *last = 1;
        }
        lengths
    }

    fn write_message(&self, body: &mut String, role: Role, message: &[Segment], lengths: &[Tokens], answers: &Answers) {
        if self.form == Form::Chat {
            body.push_str(&format!("{{\"role\":\"{}\",\"content\":\"", role.name()));
            body.push_str(if message[0].is_exact() { LEAD } else { "" });
        }
        for (position, (segment, tokens)) in message.iter().zip(lengths).enumerate() {
            match (&segment.source, self.form) {
                (TextSource::Text(text), _) => body.extend([if position > 0 { "\\n" } else { "" }, &escaped(text)]),
                (TextSource::LiveAnswer, _) => {
                    body.push_str(&escaped(answers.get(&segment.content).map_or("", String::as_str)))
                }
                (_, Form::Ids) => self.vocabulary.write(segment.content, *tokens, |word| body.push_str(&word.ids)),
                _ => self.vocabulary.write(segment.content, *tokens, |word| body.push_str(&word.json)),
            }
        }
        if self.form == Form::Chat {
            body.push_str("\"},");
        }
    }
}
