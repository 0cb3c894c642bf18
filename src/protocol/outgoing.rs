//! A request that a replay is about to send, in terms that every protocol can encode.

use std::ops::Range;

use serde_json::Value;

use crate::model::Tokens;
use crate::workload::Role;

/// The request field that limits the output, where a protocol has two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LimitField {
    MaxTokens,
    MaxCompletionTokens,
}

impl LimitField {
    pub fn name(self) -> &'static str {
        match self {
            LimitField::MaxTokens => "max_tokens",
            LimitField::MaxCompletionTokens => "max_completion_tokens",
        }
    }
}

pub struct OutgoingRequest<'a> {
    pub max_tokens: Tokens,
    pub limit_field: LimitField,
    /// For a protocol that takes no messages there is one, which is the whole prompt.
    pub items: &'a [Item],
    pub tools: &'a [ToolDefinition],
    /// In the protocol's own spelling. It is sent only with tools.
    pub tool_choice: Option<&'a Value>,
    /// Appends the content that an item names: escaped text without quotes, or token ids.
    pub write_content: &'a dyn Fn(usize, &mut String),
    /// The content is token ids, each followed by a comma. Never true for a protocol that takes messages.
    pub has_token_ids: bool,
}

/// A part of a conversation. `content` is for `write_content`, and `call` numbers the calls of one request.
#[derive(Debug)]
pub enum Item {
    /// `role` is a plain one.
    Text {
        role: Role,
        content: usize,
    },
    Reasoning {
        content: usize,
    },
    /// `name` and `arguments` are JSON: a string and an object.
    Call {
        call: usize,
        name: String,
        arguments: String,
    },
    Result {
        call: usize,
        content: usize,
    },
}

/// Each field is JSON: two strings and a schema.
#[derive(Debug)]
pub struct ToolDefinition {
    pub name: String,
    pub description: String,
    pub parameters: String,
}

/// Where in a request's body its prompt is.
pub enum PromptPosition {
    Value(Range<usize>),
    /// Several fields, as of messages and tools.
    Fields(Range<usize>),
}

impl PromptPosition {
    /// The prompt as one JSON value.
    pub fn json(&self, body: &[u8]) -> String {
        match self {
            PromptPosition::Value(range) => String::from_utf8_lossy(&body[range.clone()]).into_owned(),
            PromptPosition::Fields(range) => format!("{{{}}}", String::from_utf8_lossy(&body[range.clone()])),
        }
    }
}

impl Item {
    pub(super) fn is_assistants(&self) -> bool {
        matches!(self, Item::Text { role: Role::Assistant, .. } | Item::Reasoning { .. } | Item::Call { .. })
    }
}

impl OutgoingRequest<'_> {
    /// Appends `before`, the content as a JSON string, and `after`.
    pub(super) fn write_string(&self, before: &str, content: usize, after: &str, body: &mut String) {
        body.extend([before, "\""]);
        (self.write_content)(content, body);
        body.extend(["\"", after]);
    }

    /// Appends the limit and `tool_choice`, with the comma that the prompt's first field needs.
    pub(super) fn write_settings(&self, limit_field: &str, body: &mut String) {
        body.push_str(&format!(",\"{limit_field}\":{},", self.max_tokens));
        if let Some(choice) = self.tool_choice.filter(|_| !self.tools.is_empty()) {
            body.push_str(&format!("\"tool_choice\":{choice},"));
        }
    }

    /// Appends the field `tools` and a comma, if there are any. `spell` gives the JSON of one.
    pub(super) fn write_tools(&self, spell: impl Fn(&ToolDefinition) -> String, body: &mut String) {
        if !self.tools.is_empty() {
            body.push_str("\"tools\":");
            write_list(self.tools, body, |tool, body| body.push_str(&spell(tool)));
            body.push(',');
        }
    }
}

/// Nine letters and digits, which is the only form that Mistral's templates take.
pub(super) fn call_id(call: usize) -> String {
    format!("call{call:05}")
}

pub(super) fn write_list<T>(items: impl IntoIterator<Item = T>, body: &mut String, write: impl Fn(T, &mut String)) {
    body.push('[');
    for (position, item) in items.into_iter().enumerate() {
        if position > 0 {
            body.push(',');
        }
        write(item, body);
    }
    body.push(']');
}

/// Appends the list of messages as the body's last field, and closes it. The prompt's fields began at `start`.
pub(super) fn finish_with_list<T>(
    start: usize,
    field: &str,
    messages: impl IntoIterator<Item = T>,
    body: &mut String,
    write: impl Fn(T, &mut String),
) -> PromptPosition {
    let has_other_fields = body.len() > start;
    body.extend(["\"", field, "\":"]);
    let list_start = body.len();
    write_list(messages, body, write);
    let end = body.len();
    body.push('}');
    if has_other_fields { PromptPosition::Fields(start..end) } else { PromptPosition::Value(list_start..end) }
}
