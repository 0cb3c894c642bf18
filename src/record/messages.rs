//! Prompts as text: whole, for estimating their blocks without a tokenizer, and in their parts, for comparing turns.

use serde_json::{Value, json};

use crate::model::ContentId;
use crate::protocol::{ClientPrompt, content_text};
use crate::workload::recording::{MAX_MESSAGES, chat_prompt};
use crate::workload::turns::Outline;

/// A prompt's text, in the order in which most chat templates write it.
pub fn prompt_text(prompt: &ClientPrompt) -> String {
    match prompt {
        ClientPrompt::Ids(_) => String::new(),
        ClientPrompt::Text(text) => text.clone(),
        ClientPrompt::Chat { messages, template_fields } => {
            let (system, history) = messages.split_at(usize::from(messages.first().is_some_and(is_system)));
            let fields = template_fields.values().map(Value::to_string);
            system.iter().map(message_text).chain(fields).chain(history.iter().map(message_text)).collect()
        }
    }
}

pub fn is_system(message: &Value) -> bool {
    matches!(message["role"].as_str(), Some("system" | "developer"))
}

/// A message's role and content. It is the same however the client orders the keys or splits the content.
fn message_text(message: &Value) -> String {
    let Some(role) = message["role"].as_str() else { return message.to_string() + "\n" };
    let reasoning = message["reasoning_content"].as_str().unwrap_or_default();
    let mut text = format!("{role}: {reasoning}{}", content_text(&message["content"]).trim());
    if message["tool_calls"][0].is_object() {
        text.push_str(&message["tool_calls"].to_string());
    }
    text + "\n"
}

/// Covers what an outline leaves out too, such as the ids of calls and the spacing of their arguments.
pub fn exact_hashes(messages: &[Value]) -> Vec<ContentId> {
    let exact = |message: &Value| {
        let reasoning = message["reasoning_content"].as_str().unwrap_or_default();
        let content = content_text(&message["content"]);
        let text = json!([message["role"], reasoning, content, message["tool_calls"], message["tool_call_id"]]);
        ContentId::of_text(&text.to_string())
    };
    messages.iter().map(exact).collect()
}

/// A chat that is too long to replay as text is still a conversation, so it is read in pieces. A piece that cannot be
/// read is left out.
pub fn outline_of(messages: &[Value], mut tools: Option<&Value>) -> Outline {
    let pieces = messages.chunks(MAX_MESSAGES).filter_map(|piece| chat_prompt(&piece.into(), tools.take()).ok());
    Outline::new(pieces.flat_map(|piece| piece.segments).collect())
}
