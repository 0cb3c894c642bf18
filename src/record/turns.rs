//! Follows the conversations that pass: gives each request its session, its blocks and its cache break.

use std::collections::HashMap;

use serde_json::Map;

use super::blocks::BLOCK_TOKENS;
use super::breaks::{Reuse, Sent, TurnPair};
use super::decoded::DecodedExchange;
use super::messages::{exact_hashes, outline_of};
use super::prompts::{HashedPrompt, PromptHasher};
use super::relay::CopiedExchange;
use super::stored::StoredResponse;
use super::tokenizer::Tokenizer;
use crate::error::Result;
use crate::model::{CacheBreak, FollowUp, Outcome, Tokens};
use crate::protocol::ClientPrompt;
use crate::workload::MAX_TOKENS;
use crate::workload::turns::{Limits, Link, LossEstimator, NewTurn, Outline, TurnTracker};

const LIMITS: Limits = Limits { turns: 50_000, prompt_bytes: 256 << 20 };

/// A request's place among the others.
pub struct PlacedRequest {
    pub session: u64,
    pub link: Option<Link>,
    pub follow_up: Option<FollowUp>,
    pub input_tokens: Tokens,
    pub hash_ids: Vec<u64>,
    pub are_hashes_estimated: bool,
}

struct EarlierRequest {
    sent: Sent,
    stored: Option<StoredResponse>,
}

pub struct Conversations {
    hasher: PromptHasher,
    tracker: TurnTracker<EarlierRequest>,
    estimator: LossEstimator,
    /// The turn that each response id stands for.
    responses: HashMap<String, u64>,
    pub sessions: u64,
}

impl Conversations {
    pub fn new() -> Result<Conversations> {
        Ok(Conversations {
            hasher: PromptHasher::new()?,
            tracker: TurnTracker::new(LIMITS),
            estimator: LossEstimator::default(),
            responses: HashMap::new(),
            sessions: 0,
        })
    }

    /// Where the history behind a `previous_response_id` is known, `decoded` gets that in place of the id.
    pub fn place(
        &mut self,
        id: u64,
        exchange: &CopiedExchange,
        decoded: &mut DecodedExchange,
        tokenizer: &mut Tokenizer,
    ) -> PlacedRequest {
        let model = decoded.request.model.clone();
        let reached = decoded.outcome != Outcome::ConnectError;
        let mut tokenize =
            |prompt: &ClientPrompt| reached.then(|| tokenizer.ids(&exchange.credentials, &model, prompt)).flatten();
        let named = decoded.request.previous_response_id.as_ref().and_then(|id| self.responses.get(id)).copied();
        let token_ids = self.tokenize_whole_prompt(decoded, named, &mut tokenize);
        let counted = decoded.reported.input_tokens.map(|tokens| tokens.min(MAX_TOKENS));
        let cache_scope = decoded.cache_options.scope(id);
        let hashed = self.hasher.hash(&decoded.request, cache_scope, token_ids, counted);
        let (outline, mut sent) = describe(decoded, hashed);
        let is_whole = decoded.request.previous_response_id.is_none();
        let link = match named {
            Some(previous) => self.tracker.link_to(previous, exchange.start),
            None if is_whole => self.tracker.link(&outline, 0, exchange.start),
            None => None,
        };
        let session = link.map_or(self.sessions, |link| link.session);
        self.sessions += u64::from(link.is_none());
        let mut follow_up = None;
        if decoded.has_output() {
            let seen_bytes = self.estimator.add(&outline);
            self.hasher.mark_as_seen(&sent.hashed);
            let previous = link.and_then(|link| link.previous).filter(|_| is_whole);
            follow_up = previous
                .and_then(|previous| self.compare(previous, (&outline, &mut sent), seen_bytes, decoded, &mut tokenize));
        }
        let placed = PlacedRequest {
            session,
            link,
            follow_up,
            input_tokens: sent.hashed.tokens,
            hash_ids: sent.hashed.hash_ids.clone(),
            are_hashes_estimated: sent.hashed.token_ids.is_none(),
        };
        if let ClientPrompt::Chat { messages, .. } = &decoded.request.prompt
            && decoded.has_output()
        {
            let response_id = decoded.answer.id.clone().filter(|_| decoded.can_be_stored);
            let stored = (response_id.is_some() && is_whole).then(|| StoredResponse::new(messages, &decoded.answer));
            self.remember_response(response_id, id);
            self.tracker.add(NewTurn {
                id,
                session,
                scope: 0,
                link,
                end: Some(exchange.end),
                answer: Some(outline_of(&[decoded.answer.message()], None)),
                // JSON values take about twice the memory of their text.
                detail_bytes: sent.hashed.bytes() + if stored.is_some() { 2 * outline.bytes() } else { 0 },
                detail: EarlierRequest { sent, stored },
                prompt: outline,
            });
        }
        placed
    }

    /// None if the previous turn's prompt has been forgotten, or was for another model and so for another cache.
    fn compare(
        &self,
        previous: u64,
        (outline, sent): (&Outline, &mut Sent),
        seen_bytes: usize,
        decoded: &DecodedExchange,
        tokenize: &mut dyn FnMut(&ClientPrompt) -> Option<Vec<u64>>,
    ) -> Option<FollowUp> {
        let (previous_outline, earlier) = self.tracker.prompt(previous)?;
        if earlier.sent.model != sent.model {
            return None;
        }
        let pair = TurnPair {
            previous_outline,
            previous: &earlier.sent,
            outline,
            current: sent,
            prompt: &decoded.request.prompt,
            seen_bytes,
            cached_tokens: decoded.reported.cached_tokens,
            tokenize,
        };
        let reuse = pair.reuse();
        sent.hashed.share_start_with(&earlier.sent.hashed, reuse.shared_tokens);
        Some(as_follow_up(previous, reuse, sent.hashed.tokens, decoded))
    }

    /// Of the ways to restore a stored history, it takes the one whose length is closest to the engine's count.
    fn tokenize_whole_prompt(
        &self,
        decoded: &mut DecodedExchange,
        named: Option<u64>,
        tokenize: &mut dyn FnMut(&ClientPrompt) -> Option<Vec<u64>>,
    ) -> Option<Vec<u64>> {
        if decoded.request.previous_response_id.is_none() {
            return tokenize(&decoded.request.prompt);
        }
        let stored = self.tracker.prompt(named?)?.1.stored.as_ref()?;
        let tokenized =
            stored.whole_prompts(&decoded.request.prompt).into_iter().map(|prompt| (tokenize(&prompt), prompt));
        let distance = |ids: &Option<Vec<u64>>| {
            let lengths = ids.as_ref().zip(decoded.reported.input_tokens);
            lengths.map_or(usize::MAX, |(ids, counted)| ids.len().abs_diff(counted as usize))
        };
        let (ids, prompt) = tokenized.min_by_key(|(ids, _)| distance(ids))?;
        decoded.request.prompt = prompt;
        decoded.request.previous_response_id = None;
        ids
    }

    fn remember_response(&mut self, response_id: Option<String>, turn: u64) {
        if self.responses.len() >= 2 * LIMITS.turns {
            self.responses.retain(|_, earlier| turn - *earlier < LIMITS.turns as u64);
        }
        self.responses.extend(response_id.map(|response_id| (response_id, turn)));
    }
}

fn describe(decoded: &DecodedExchange, hashed: HashedPrompt) -> (Outline, Sent) {
    let request = &decoded.request;
    let cache_options = decoded.cache_options.clone();
    let (messages, mut options) = match &request.prompt {
        ClientPrompt::Chat { messages, template_fields } => (&messages[..], template_fields.clone()),
        _ => (&[][..], Map::new()),
    };
    let outline = outline_of(messages, options.remove("tools").as_ref());
    (
        outline,
        Sent { model: request.model.clone(), hashed, options, cache_options, exact_hashes: exact_hashes(messages) },
    )
}

fn as_follow_up(previous: u64, reuse: Reuse, tokens: Tokens, decoded: &DecodedExchange) -> FollowUp {
    let cached = decoded.reported.cached_tokens;
    let timed = |found: CacheBreak| CacheBreak { lost_ms: lost_ms(&found, tokens, decoded), ..found };
    // Where a break's position is estimated, so would the miss be.
    let is_certain = !reuse.is_estimated || reuse.cache_break.is_none();
    FollowUp {
        previous,
        missed_tokens: cached.filter(|_| is_certain).map(|cached| reuse.shared_tokens.saturating_sub(cached)),
        cache_break: reuse.cache_break.map(timed),
    }
}

/// None also where the engine had the changed prompt cached, from before the recording, and so did not compute it.
fn lost_ms(found: &CacheBreak, tokens: Tokens, decoded: &DecodedExchange) -> Option<f64> {
    let reusable = found.repeated_tokens - found.lost_tokens;
    let cached = decoded.reported.cached_tokens.unwrap_or(reusable);
    if cached.saturating_sub(reusable) > found.lost_tokens / 10 + BLOCK_TOKENS {
        return None;
    }
    let computed = tokens.saturating_sub(cached).max(found.lost_tokens);
    let ms = decoded.prefill?.as_millis() * f64::from(found.lost_tokens) / f64::from(computed);
    Some((ms * 1e3).round() / 1e3)
}
