//! The upstream's own tokenizer, asked after each exchange with that client's credentials.

use std::sync::Arc;

use hyper::HeaderMap;
use serde_json::Value;

use crate::engines::kind::Kind;
use crate::engines::{Address, Http, Identity, tokenize, tokenize_chat};
use crate::error::Result;
use crate::protocol::ClientPrompt;

/// After this many failures without any success, the tokenizer is no longer asked.
const MAX_TRIES: u32 = 10;

pub struct Tokenizer {
    http: Http,
    /// The kind and the first model, once the upstream has said what it is.
    found: Option<(Arc<Kind>, String)>,
    /// None once it has worked.
    tries_left: Option<u32>,
}

impl Tokenizer {
    pub fn new(upstream: &Address) -> Result<Tokenizer> {
        Ok(Tokenizer { http: Http::new(upstream.clone(), None)?, found: None, tries_left: Some(MAX_TRIES) })
    }

    /// None where the upstream has no tokenizer, or does not take this prompt.
    pub fn ids(&mut self, credentials: &HeaderMap, model: &str, prompt: &ClientPrompt) -> Option<Vec<u64>> {
        let ids = match prompt {
            ClientPrompt::Ids(ids) => return Some(ids.clone()),
            _ if self.tries_left == Some(0) => return None,
            ClientPrompt::Text(text) => tokenize(&self.identity(credentials, model)?, text),
            ClientPrompt::Chat { messages, template_fields } => {
                let mut identity = self.identity(credentials, model)?;
                if !template_fields.is_empty() {
                    let calls = &mut Arc::make_mut(&mut identity.kind).tokenize;
                    let chats = calls.chat.iter_mut().chain(&mut calls.render_chat);
                    for call in chats {
                        call.body.extend(template_fields.clone());
                    }
                }
                tokenize_chat(&identity, messages.iter().cloned().map(with_both_reasoning_fields).collect())
            }
        };
        self.tries_left = self.tries_left.filter(|_| ids.is_none()).map(|left| left - 1);
        ids
    }

    fn identity(&mut self, credentials: &HeaderMap, model: &str) -> Option<Identity> {
        let mut http = self.http.clone();
        http.headers.extend(credentials.clone());
        self.found = self.found.take().or_else(|| detect(&http));
        let (kind, first_model) = self.found.clone()?;
        let model = if model.is_empty() { first_model } else { model.to_owned() };
        Some(Identity { http, kind, model, facts: Default::default(), capacity: Default::default() })
    }
}

/// vLLM renames `reasoning_content` in a chat request, but its tokenizer reads only `reasoning`.
fn with_both_reasoning_fields(mut message: Value) -> Value {
    if message["reasoning_content"].is_string() && message["reasoning"].is_null() {
        message["reasoning"] = message["reasoning_content"].clone();
    }
    message
}

/// None while it is down, loading or refusing this key, so that it is asked again.
fn detect(http: &Http) -> Option<(Arc<Kind>, String)> {
    let reply = http.get("/v1/models").ok().filter(|reply| !matches!(reply.status, 401 | 403 | 429 | 500..))?;
    let models = reply.json().unwrap_or_default();
    let first = |key: &str| models["data"][0][key].as_str().unwrap_or_default();
    Some((Kind::detect(first("owned_by"), reply.header("server")).ok()?, first("id").to_owned()))
}
