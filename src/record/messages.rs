//! Prompts as plain text, for hashing and for estimating their length without a tokenizer.

use serde_json::Value;

use crate::protocol::{ClientPrompt, content_text};

/// A prompt's text, in the order in which a chat template would write it.
pub fn prompt_text(prompt: &ClientPrompt) -> String {
    match prompt {
        ClientPrompt::Ids(_) => String::new(),
        ClientPrompt::Text(text) => text.clone(),
        ClientPrompt::Chat { messages, template_fields } => {
            let fields = template_fields.values().map(Value::to_string);
            let messages = messages.iter().map(|message| message_text(message) + "\n");
            fields.chain(messages).collect()
        }
    }
}

/// A message's role and content. It is the same however the client orders the keys or splits the content.
pub fn message_text(message: &Value) -> String {
    let Some(role) = message["role"].as_str() else { return message.to_string() };
    let mut text = format!("{role}: {}", content_text(&message["content"]).trim());
    if message["tool_calls"][0].is_object() {
        text.push_str(&message["tool_calls"].to_string());
    }
    text
}
