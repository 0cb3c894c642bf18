//! The mock's tokenizer, chat template and "model". A token is a word, and an answer follows from its prompt.

use serde_json::Value;

use crate::model::{ContentId, Tokens, mix};
use crate::protocol::{ClientPrompt, content_text};

const WORDS: [&str; 8] = [" low", " tide", " turns", " at", " noon", " and", " again", " tonight"];
const MESSAGE_START: u64 = 1;
const MESSAGE_END: u64 = 2;

pub fn tokenize(text: &str) -> impl Iterator<Item = u64> {
    text.split_whitespace().map(|word| 10 + ContentId::of_text(word).0 % (1 << 30))
}

/// The ids of a request's prompt. None if a message has no role.
pub fn prompt(prompt: ClientPrompt, renders_tools: bool) -> Option<Vec<u64>> {
    let (messages, template_fields) = match prompt {
        ClientPrompt::Ids(ids) => return Some(ids),
        ClientPrompt::Text(text) => return Some(tokenize(&text).collect()),
        ClientPrompt::Chat { messages, template_fields } => (messages, template_fields),
    };
    let functions = |list: Option<&Value>, keys: &[&str]| -> Vec<u64> {
        let list = list.and_then(Value::as_array).filter(|_| renders_tools).into_iter().flatten();
        let texts = list.flat_map(|item| keys.iter().map(|key| content_text(&item["function"][key])));
        tokenize(&texts.collect::<Vec<_>>().join(" ")).collect()
    };
    let mut tools = functions(template_fields.get("tools"), &["name", "description", "parameters"]);
    let mut ids = Vec::new();
    for message in &messages {
        let role = message["role"].as_str()?;
        if role != "system" {
            ids.append(&mut tools);
        }
        ids.push(MESSAGE_START);
        ids.extend(tokenize(role));
        ids.extend(tokenize(&content_text(&message["reasoning_content"])));
        ids.extend(tokenize(&content_text(&message["content"])));
        ids.extend(functions(message.get("tool_calls"), &["name", "arguments"]));
        ids.push(MESSAGE_END);
    }
    ids.extend([MESSAGE_START].into_iter().chain(tokenize("assistant")));
    Some(ids)
}

pub fn word(prompt_hash: u64, position: Tokens, diverge_at: Option<Tokens>) -> &'static str {
    let shift = u64::from(diverge_at.is_some_and(|from| position >= from));
    WORDS[(mix(prompt_hash, position.into()).wrapping_add(shift) % WORDS.len() as u64) as usize]
}
