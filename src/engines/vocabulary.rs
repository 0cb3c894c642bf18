//! Words whose token counts the engine itself has confirmed, from which prompts of exact lengths are made.
//!
//! Tokenizers split before a space, so the token counts of words that each start with a space add up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::http::{read_reply, retry_rate_limited};
use super::kind::TokenizerCall;
use super::{Http, Identity, path_for};
use crate::error::{Error, Result};
use crate::model::{ContentId, Tokens, mix};

const WORDS: &str = include_str!("words.txt");

/// Stands between words that are tokenized in one call, so that their tokens can be told apart.
const SEPARATOR: &str = "the";
const WORDS_PER_CALL: usize = 1200;

/// With fewer, prompts would resemble each other by chance.
const MIN_WORDS: usize = 100;

const MAX_WORD_BYTES: usize = 200;
const MAX_CORPUS_BYTES: u64 = 16 << 20;

/// A router loads the model to answer its first call.
const CALL_TIMEOUT: Duration = Duration::from_secs(600);

/// A word in both of its forms on the wire.
#[derive(Clone)]
pub struct Word {
    /// With its leading space, escaped for a JSON string.
    pub json: Box<str>,
    /// Each id followed by a comma.
    pub ids: Box<str>,
    pub tokens: Tokens,
}

#[derive(Clone)]
pub struct Vocabulary {
    /// Each is one token.
    words: Vec<(&'static str, Word)>,
    /// The user's corpus: a list of indexes into a list of its distinct words.
    corpus: Option<Arc<(Vec<u32>, Vec<Word>)>>,
    /// Without a tokenizer, common words are only assumed to be one token each.
    pub is_exact: bool,
}

impl Vocabulary {
    pub fn learn(identity: &Identity) -> Vocabulary {
        let common: Vec<&'static str> = WORDS.split_whitespace().collect();
        let tokenized = common.iter().zip(split_tokens(identity, &common).unwrap_or_default());
        let single_tokens = tokenized.filter(|(_, ids)| ids.len() == 1);
        let words: Vec<_> = single_tokens.map(|(text, ids)| (*text, Word::new(text, &ids))).collect();
        if words.len() >= MIN_WORDS {
            return Vocabulary { words, corpus: None, is_exact: true };
        }
        let assumed = common.iter().map(|text| (*text, Word::new(text, &[0]))).collect();
        Vocabulary { words: assumed, corpus: None, is_exact: false }
    }

    /// Keeps the words that are one token for the other engine too, so that both get the same text.
    pub fn agree_with(&mut self, other: &Vocabulary) {
        let other_words: std::collections::HashSet<&str> = other.words.iter().map(|(text, _)| *text).collect();
        if self.words.iter().filter(|(text, _)| other_words.contains(text)).count() >= MIN_WORDS {
            self.words.retain(|(text, _)| other_words.contains(text));
        }
    }

    pub fn read_corpus(path: &std::path::Path) -> Result<String> {
        let text = crate::input::read_text(path, MAX_CORPUS_BYTES)?;
        if text.split_whitespace().filter(|word| word.len() <= MAX_WORD_BYTES).count() < MIN_WORDS
            || text.contains('\0')
        {
            return Err(Error::file("use", path, "a corpus is text with at least 100 words, set apart by spaces"));
        }
        Ok(text)
    }

    pub fn with_corpus(&self, identity: &Identity, text: &str) -> Result<Vocabulary> {
        let mut indexes = HashMap::new();
        let mut distinct = Vec::new();
        let mut order = Vec::new();
        for word in text.split_whitespace().filter(|word| word.len() <= MAX_WORD_BYTES) {
            let index = *indexes.entry(word).or_insert(distinct.len());
            if index == distinct.len() {
                distinct.push(word);
            }
            order.push(index as u32);
        }
        let ids = match self.is_exact {
            true => split_tokens(identity, &distinct)
                .ok_or_else(|| Error::engine("it could not tokenize the corpus word by word"))?,
            false => distinct.iter().map(|word| vec![0; word.len().div_ceil(6)]).collect(),
        };
        let words = distinct.iter().zip(ids).map(|(text, ids)| Word::new(text, &ids)).collect();
        Ok(Vocabulary { corpus: Some(Arc::new((order, words))), ..self.clone() })
    }

    /// Writes the first `tokens` of a content id's words. With a corpus they are one random word, a passage of the
    /// corpus, and then random words if the next corpus word would not fit.
    pub fn write(&self, content: ContentId, tokens: Tokens, mut put: impl FnMut(&Word)) {
        let random_word = |position| &self.words[content.word(position, self.words.len())].1;
        let mut written = 0;
        if let Some((order, words)) = self.corpus.as_deref().filter(|_| tokens > 0) {
            put(random_word(0));
            written = 1;
            let (before, after) = order.split_at(mix(content.0, 0) as usize % order.len());
            for word in after.iter().chain(before).cycle().map(|index| &words[*index as usize]) {
                if written + word.tokens > tokens {
                    break;
                }
                written += word.tokens;
                put(word);
            }
        }
        (written..tokens).for_each(|position| put(random_word(position)));
    }

    /// Like `write`, but never from the corpus, whose quotes and accents a template may escape inside JSON.
    pub fn write_common(&self, content: ContentId, tokens: Tokens, mut put: impl FnMut(&Word)) {
        (0..tokens).for_each(|position| put(&self.words[content.word(position, self.words.len())].1));
    }

    /// Words with their ids, to find again in a rendered template.
    pub fn markers(&self) -> impl Iterator<Item = (&str, u64)> {
        self.words.iter().filter_map(|(text, word)| Some((*text, word.ids.trim_end_matches(',').parse().ok()?)))
    }
}

impl Word {
    fn new(text: &str, ids: &[u64]) -> Word {
        let ids_text: String = ids.iter().map(|id| format!("{id},")).collect();
        Word { json: escaped(&format!(" {text}")).into(), ids: ids_text.into(), tokens: ids.len() as Tokens }
    }
}

/// Text as it stands inside a JSON string.
pub fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// Each word's token ids, as it is tokenized after a space.
fn split_tokens(identity: &Identity, words: &[&str]) -> Option<Vec<Vec<u64>>> {
    let mut split = Vec::new();
    for batch in words.chunks(WORDS_PER_CALL) {
        let text: String = batch.iter().map(|word| format!(" {word} {SEPARATOR}")).collect();
        let ids = tokenize(identity, &format!("So {SEPARATOR}{text}"))?;
        let separator = *ids.last()?;
        let mut rest = &ids[ids.iter().position(|id| *id == separator)? + 1..];
        for _ in batch {
            // A word's own first token may be the separator's, as in " the" + "sis".
            let length = 1 + rest.get(1..)?.iter().position(|id| *id == separator)?;
            split.push(rest[..length].to_vec());
            rest = &rest[length + 1..];
        }
        if !rest.is_empty() {
            return None;
        }
    }
    Some(split)
}

pub fn tokenize(identity: &Identity, text: &str) -> Option<Vec<u64>> {
    ids(call(&identity.http, identity.kind.tokenize.text.as_ref()?, &identity.model, ("{text}", text.into()))?)
}

/// The ids of a chat as the engine's template renders it.
pub fn tokenize_chat(identity: &Identity, messages: Value) -> Option<Vec<u64>> {
    let Identity { http, kind, model, .. } = identity;
    match (&kind.tokenize.chat, &kind.tokenize.render_chat) {
        (Some(chat), _) => ids(call(http, chat, model, ("{messages}", messages))?),
        (None, render) => tokenize(identity, call(http, render.as_ref()?, model, ("{messages}", messages))?.as_str()?),
    }
}

fn ids(list: Value) -> Option<Vec<u64>> {
    serde_json::from_value(list).ok()
}

fn call(http: &Http, call: &TokenizerCall, model: &str, (placeholder, argument): (&str, Value)) -> Option<Value> {
    let mut body = call.body.clone();
    for value in body.values_mut() {
        if value == placeholder {
            *value = argument.clone();
        } else if value == "{model}" {
            *value = model.into();
        }
    }
    let body = serde_json::to_vec(&body).ok()?;
    let response = retry_rate_limited(|| http.post(&path_for(&call.path, model), body.clone(), CALL_TIMEOUT)).ok()?;
    Some(read_reply(response).ok()?.json()?.pointer_mut(&call.pointer)?.take())
}
