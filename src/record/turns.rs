//! Follows the conversations that pass: gives each request its session, its blocks and its cache break.

use std::collections::HashMap;

use serde_json::Map;

use super::blocks::BLOCK_TOKENS;
use super::breaks::{FinePoints, Reuse, Sent, TurnPair};
use super::decoded::DecodedExchange;
use super::messages::{exact_hashes, outline};
use super::prompts::{HashedPrompt, PromptHasher};
use super::relay::CopiedExchange;
use super::stored::StoredResponse;
use super::tokenizer::Tokenizer;
use crate::error::Result;
use crate::model::{CacheBreak, FollowUp, Outcome, Tokens};
use crate::protocol::ClientPrompt;
use crate::workload::MAX_TOKENS;
use crate::workload::turns::{Limits, Link, LossEstimator, NewTurn, TurnTracker};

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
    model: String,
    hashed: HashedPrompt,
    fine_points: FinePoints,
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
        let mut hashed = self.hasher.hash(&decoded.request, token_ids, counted);

        let (messages, mut options) = match &decoded.request.prompt {
            ClientPrompt::Chat { messages, template_fields } => (&messages[..], template_fields.clone()),
            _ => (&[][..], Map::new()),
        };
        let prompt = outline(messages, options.remove("tools").as_ref());
        let fine_points = FinePoints { options, messages: exact_hashes(messages) };
        let is_whole = decoded.request.previous_response_id.is_none();
        let link = match named {
            Some(previous) => self.tracker.link_to(previous, exchange.start),
            None if is_whole => self.tracker.link(&prompt, 0, exchange.start),
            None => None,
        };
        let session = link.map_or(self.sessions, |link| link.session);
        self.sessions += u64::from(link.is_none());

        let was_computed = decoded.has_output();
        let seen_bytes = if was_computed { self.estimator.add(&prompt) } else { 0 };
        if was_computed {
            self.hasher.mark_as_seen(&hashed);
        }
        let mut follow_up = None;
        if let Some(previous) = link.and_then(|link| link.previous).filter(|_| was_computed && is_whole)
            && let Some((outline, earlier)) =
                self.tracker.prompt(previous).filter(|(_, earlier)| earlier.model == model)
        {
            let pair = TurnPair {
                previous: Sent { outline, hashed: &earlier.hashed, fine_points: &earlier.fine_points },
                current: Sent { outline: &prompt, hashed: &hashed, fine_points: &fine_points },
                prompt: &decoded.request.prompt,
                seen_bytes,
                cached_tokens: decoded.reported.cached_tokens,
                tokenize: &mut tokenize,
            };
            let reuse = pair.reuse();
            hashed.share_start_with(&earlier.hashed, reuse.shared_tokens);
            follow_up = Some(as_follow_up(previous, reuse, hashed.tokens, decoded));
        }
        let placed = PlacedRequest {
            session,
            link,
            follow_up,
            input_tokens: hashed.tokens,
            hash_ids: hashed.hash_ids.clone(),
            are_hashes_estimated: hashed.token_ids.is_none(),
        };
        if was_computed && !messages.is_empty() {
            let response_id = decoded.answer.id.clone().filter(|_| decoded.can_be_stored);
            let stored = (response_id.is_some() && is_whole).then(|| StoredResponse::new(messages, &decoded.answer));
            self.remember_response(response_id, id);
            self.tracker.add(NewTurn {
                id,
                session,
                scope: 0,
                link,
                end: Some(exchange.end),
                answer: Some(outline(&[decoded.answer.message()], None)),
                // JSON values take about twice the memory of their text.
                detail_bytes: hashed.bytes() + if stored.is_some() { 2 * prompt.bytes() } else { 0 },
                detail: EarlierRequest { model, hashed, fine_points, stored },
                prompt,
            });
        }
        placed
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
