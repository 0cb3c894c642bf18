//! Finds the cache break between two turns. The tokens say whether there is one and where, and the messages say why.

use serde_json::{Map, Value};

use super::blocks::BLOCK_TOKENS;
use super::cache_options::CacheOptions;
use super::messages::is_system;
use super::prompts::HashedPrompt;
use crate::model::{BreakKind, CacheBreak, ContentId, PromptSection, Tokens};
use crate::protocol::ClientPrompt;
use crate::workload::turns::{Change, Comparison, Estimate, Outline};

/// A changed name may also change the token or two before it.
const NAME_MARGIN: Tokens = 2;

/// What is known of a turn's prompt besides its outline.
pub struct Sent {
    pub model: String,
    pub hashed: HashedPrompt,
    /// What the template reads besides messages and tools.
    pub options: Map<String, Value>,
    pub cache_options: CacheOptions,
    /// Of each message.
    pub exact_hashes: Vec<ContentId>,
}

pub struct TurnPair<'a> {
    pub previous_outline: &'a Outline,
    pub previous: &'a Sent,
    pub outline: &'a Outline,
    pub current: &'a Sent,
    pub prompt: &'a ClientPrompt,
    /// The text at the prompt's start that earlier prompts had.
    pub seen_bytes: usize,
    pub cached_tokens: Option<Tokens>,
    pub tokenize: &'a mut dyn FnMut(&ClientPrompt) -> Option<Vec<u64>>,
}

pub struct Reuse {
    pub shared_tokens: Tokens,
    pub is_estimated: bool,
    pub cache_break: Option<CacheBreak>,
}

impl TurnPair<'_> {
    pub fn reuse(self) -> Reuse {
        let option = self.current.cache_options.break_after(&self.previous.cache_options);
        let Some(kind) = option else { return self.reuse_of_prompt() };
        let seen_tokens = self.current.hashed.seen_tokens;
        let Reuse { shared_tokens, is_estimated, cache_break } = self.reuse_of_prompt();
        let repeated_tokens = cache_break.as_ref().map_or(shared_tokens, |found| found.repeated_tokens);
        let lost_tokens = repeated_tokens.saturating_sub(seen_tokens);
        let found = CacheBreak {
            kind,
            also: cache_break.into_iter().flat_map(|found| [found.kind].into_iter().chain(found.also)).collect(),
            position: 0,
            item: None,
            repeated_tokens,
            lost_tokens,
            lost_ms: None,
            is_estimated,
            words: None,
        };
        Reuse { shared_tokens: 0, is_estimated, cache_break: (lost_tokens >= BLOCK_TOKENS).then_some(found) }
    }

    fn reuse_of_prompt(mut self) -> Reuse {
        let (previous, current) = (&self.previous.hashed, &self.current.hashed);
        let mut comparison = Comparison::new(self.previous_outline, self.outline);
        let mut estimate = Estimate::new(&comparison, self.seen_bytes, previous.tokens, current.tokens);
        let Some((previous_ids, ids)) = previous.token_ids.as_ref().zip(current.token_ids.as_ref()) else {
            // The engine's own count is better evidence than an estimate: it may not even show the model what changed.
            estimate.reusable = estimate.reusable.max(self.cached_tokens.unwrap_or(0));
            let cache_break = estimate.cache_break(&comparison);
            return Reuse { shared_tokens: estimate.position, is_estimated: true, cache_break };
        };
        let position = common_prefix(previous_ids, ids);
        let mut reuse = Reuse { shared_tokens: position, is_estimated: false, cache_break: None };
        // A prompt's last tokens open the answer, and a template may write them differently once the answer is there.
        if previous_ids.len() as Tokens - position < BLOCK_TOKENS {
            return reuse;
        }
        self.order_changes(&mut comparison, ids, position);
        let counted = match comparison.changes.is_empty() {
            true => None,
            false if comparison.has_new_messages => self.tokens_before_new_messages(),
            false => Some(ids.len() as Tokens),
        };
        if comparison.changes.is_empty() {
            comparison.changes.push(Change::outside_outline(self.change_outside_outline()));
            estimate.repeated = current.tokens.saturating_sub(comparison.estimated_new_tokens(previous.tokens));
        }
        let repeated = counted.unwrap_or(estimate.repeated).min(previous_ids.len() as Tokens);
        let found = comparison.cache_break(position, current.seen_tokens, repeated);
        reuse.cache_break = found.map(|found| CacheBreak { is_estimated: counted.is_none(), ..found });
        reuse
    }

    /// Some templates write the tools before the system prompt, some after it, and some not at all.
    fn order_changes(&mut self, comparison: &mut Comparison, ids: &[u64], position: Tokens) {
        let changes = &mut comparison.changes;
        let Some(tools) = changes.iter().position(|change| change.kind.section() == PromptSection::Tools) else {
            return;
        };
        let Some(renamed) = with_first_tool_renamed(self.prompt).and_then(|prompt| (self.tokenize)(&prompt)) else {
            return;
        };
        if renamed == ids {
            changes.remove(tools);
        } else if common_prefix(&renamed, ids) <= position + NAME_MARGIN {
            changes[..=tools].rotate_right(1);
        }
    }

    fn change_outside_outline(&self) -> BreakKind {
        let (before, after) = (self.previous, self.current);
        let changed = before.exact_hashes.iter().zip(&after.exact_hashes).position(|(before, after)| before != after);
        if before.options != after.options {
            BreakKind::TemplateOptionsChanged
        } else if let (Some(position), ClientPrompt::Chat { messages, .. }) = (changed, self.prompt) {
            if messages[..=position].iter().all(is_system) {
                BreakKind::SystemChanged
            } else {
                BreakKind::HistoryEdited
            }
        } else if self.previous_outline.has_reasoning() {
            BreakKind::TemplateDroppedReasoning
        } else {
            BreakKind::TemplateRewroteHistory
        }
    }

    /// The length of the prompt that the latest answer in this one would have been given to.
    fn tokens_before_new_messages(&mut self) -> Option<Tokens> {
        let ClientPrompt::Chat { messages, template_fields } = self.prompt else { return None };
        let is_answer = |message: &Value| message["role"] == "assistant";
        let last_question = messages.iter().rposition(|message| !is_answer(message))?;
        let answer_end = messages[..last_question].iter().rposition(is_answer)?;
        let asked = messages[..answer_end].iter().rposition(|message| !is_answer(message))? + 1;
        let earlier =
            ClientPrompt::Chat { messages: messages[..asked].to_vec(), template_fields: template_fields.clone() };
        Some((self.tokenize)(&earlier)?.len() as Tokens)
    }
}

fn common_prefix(a: &[u64], b: &[u64]) -> Tokens {
    a.iter().zip(b).take_while(|(a, b)| a == b).count() as Tokens
}

fn with_first_tool_renamed(prompt: &ClientPrompt) -> Option<ClientPrompt> {
    let ClientPrompt::Chat { messages, template_fields } = prompt else { return None };
    let mut template_fields = template_fields.clone();
    // It may name the tool.
    template_fields.remove("tool_choice");
    let name = template_fields.get_mut("tools")?.pointer_mut("/0/function/name")?;
    *name = format!("Z{}", name.as_str()?).into();
    Some(ClientPrompt::Chat { messages: messages.clone(), template_fields })
}
