//! The mock's tokenizer, chat template and "model". A token is a word, and an answer follows from its prompt.

use serde_json::Value;

use crate::model::{ContentId, Tokens, mix};

const WORDS: [&str; 8] = [" low", " tide", " turns", " at", " noon", " and", " again", " tonight"];
const MESSAGE_START: u64 = 1;
const MESSAGE_END: u64 = 2;

pub fn tokenize(text: &str) -> impl Iterator<Item = u64> {
    text.split_whitespace().map(|word| 10 + ContentId::of_text(word).0 % (1 << 30))
}

/// The ids of a request's `prompt` or `messages`.
pub fn prompt(body: &Value) -> Option<Vec<u64>> {
    match (&body["prompt"], body["messages"].as_array()) {
        (Value::String(text), _) => Some(tokenize(text).collect()),
        (Value::Array(ids), _) => ids.iter().map(Value::as_u64).collect(),
        (_, messages) => {
            let mut ids = Vec::new();
            for message in messages? {
                ids.push(MESSAGE_START);
                ids.extend(tokenize(message["role"].as_str()?).chain(tokenize(message["content"].as_str()?)));
                ids.push(MESSAGE_END);
            }
            ids.extend([MESSAGE_START].into_iter().chain(tokenize("assistant")));
            Some(ids)
        }
    }
}

pub fn word(prompt_hash: u64, position: Tokens, diverge_at: Option<Tokens>) -> &'static str {
    let shift = u64::from(diverge_at.is_some_and(|from| position >= from));
    WORDS[(mix(prompt_hash, position.into()).wrapping_add(shift) % WORDS.len() as u64) as usize]
}
