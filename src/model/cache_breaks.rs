//! Cache breaks: a client changes what an earlier turn sent, so that the engine computes the rest of the prompt again.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Tokens;

/// An engine reuses whole blocks, of up to this many tokens on most models. A smaller miss is taken for rounding.
const MIN_ENGINE_MISS: Tokens = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PromptSection {
    System,
    Tools,
    History,
    /// A field of the request that is no part of the prompt.
    Request,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BreakKind {
    SystemChanged,
    /// A request field that the chat template reads, such as `chat_template_kwargs`.
    TemplateOptionsChanged,
    ToolsReordered,
    ToolsChanged,
    ReasoningDropped,
    HistoryEdited,
    HistoryCompacted,
    /// The client sent the reasoning again, and the chat template left it out.
    TemplateDroppedReasoning,
    /// The client sent the same messages, and the chat template wrote them differently.
    TemplateRewroteHistory,
    /// llama.cpp's `"cache_prompt": false`.
    CacheTurnedOff,
    /// vLLM shares a cache only among requests with one `cache_salt`.
    CacheSaltChanged,
}

impl BreakKind {
    pub fn section(self) -> PromptSection {
        match self {
            BreakKind::SystemChanged | BreakKind::TemplateOptionsChanged => PromptSection::System,
            BreakKind::ToolsReordered | BreakKind::ToolsChanged => PromptSection::Tools,
            BreakKind::CacheTurnedOff | BreakKind::CacheSaltChanged => PromptSection::Request,
            _ => PromptSection::History,
        }
    }

    /// Whether the prompt changed although its messages and tools did not.
    pub fn is_in_template(self) -> bool {
        use BreakKind::*;
        matches!(self, TemplateOptionsChanged | TemplateDroppedReasoning | TemplateRewroteHistory)
    }
}

/// The break in one request. `record` stores these fields by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CacheBreak {
    /// The change that comes first in the prompt.
    pub kind: BreakKind,
    /// Changes further on, each of which would be the break if those before it were mended.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<BreakKind>,
    /// How many tokens it shares with the previous turn.
    pub position: Tokens,
    /// Counted from 1: the line of the system prompt, the tool, or the message after the system prompt.
    pub item: Option<u32>,
    /// Where the prompt's new messages begin, but no further than the previous turn's length.
    pub repeated_tokens: Tokens,
    /// Those of the repeated tokens that no earlier prompt had left in a cache without limits.
    pub lost_tokens: Tokens,
    /// Their share of the request's prefill time, where that was measured.
    pub lost_ms: Option<f64>,
    /// The counts are from the lengths of text, and not from the engine's tokenizer.
    pub is_estimated: bool,
    /// Only where text is kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub words: Option<ChangedWords>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangedWords {
    pub before: String,
    pub after: String,
}

/// A request that continues an earlier turn, and what it could reuse of that.
#[derive(Clone, Debug, PartialEq)]
pub struct FollowUp {
    /// The key of the earlier turn.
    pub previous: u64,
    pub cache_break: Option<CacheBreak>,
    /// The tokens that it shares with that turn, less those that the recorded engine said it had cached.
    pub missed_tokens: Option<Tokens>,
}

/// The breaks of many requests.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CacheBreaks {
    pub follow_ups: u64,
    /// Of the follow-ups.
    pub prompt_tokens: u64,
    /// The costliest first.
    pub kinds: Vec<BreakTotal>,
    pub engine_misses: EngineMisses,
}

/// All breaks of one kind.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BreakTotal {
    pub kind: BreakKind,
    pub requests: u64,
    pub lost_tokens: u64,
    pub min_position: Tokens,
    pub max_position: Tokens,
    /// None unless it is the same in all of them.
    pub item: Option<u32>,
    /// The requests that `lost_ms` is of.
    pub timed_requests: u64,
    pub lost_ms: Option<f64>,
    pub is_estimated: bool,
    /// In how many of the requests each other change came further on.
    pub also: BTreeMap<BreakKind, u64>,
    /// Of the first.
    pub words: Option<ChangedWords>,
}

/// Tokens that the client sent unchanged, and the recorded engine computed again.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EngineMisses {
    /// The follow-ups for which the engine reported its cached tokens.
    pub reported_requests: u64,
    pub requests: u64,
    pub tokens: u64,
}

/// The breaks in one section of the prompt.
#[derive(Clone, Debug, Serialize)]
pub struct SectionBreaks {
    pub section: PromptSection,
    pub requests: u64,
    pub lost_tokens: u64,
    pub kinds: Vec<BreakTotal>,
}

impl CacheBreaks {
    pub fn add(&mut self, follow_up: &FollowUp, prompt_tokens: Tokens) {
        self.follow_ups += 1;
        self.prompt_tokens += u64::from(prompt_tokens);
        self.engine_misses.reported_requests += u64::from(follow_up.missed_tokens.is_some());
        if let Some(missed) = follow_up.missed_tokens.filter(|missed| *missed > MIN_ENGINE_MISS) {
            self.engine_misses.requests += 1;
            self.engine_misses.tokens += u64::from(missed);
        }
        let Some(found) = &follow_up.cache_break else { return };
        let known = self.kinds.iter().position(|total| total.kind == found.kind);
        let position = known.unwrap_or_else(|| {
            self.kinds.push(BreakTotal::like(found));
            self.kinds.len() - 1
        });
        self.kinds[position].add(found);
        self.kinds.sort_by_key(|total| Reverse(total.lost_tokens));
    }

    pub fn lost_tokens(&self) -> u64 {
        self.kinds.iter().map(|total| total.lost_tokens).fold(0, u64::saturating_add)
    }

    /// The costliest first.
    pub fn by_section(&self) -> Vec<SectionBreaks> {
        let mut sections = Vec::new();
        for section in [PromptSection::System, PromptSection::Tools, PromptSection::History, PromptSection::Request] {
            let kinds: Vec<BreakTotal> =
                self.kinds.iter().filter(|total| total.kind.section() == section).cloned().collect();
            let requests = kinds.iter().map(|total| total.requests).fold(0, u64::saturating_add);
            let lost_tokens = kinds.iter().map(|total| total.lost_tokens).fold(0, u64::saturating_add);
            if requests > 0 {
                sections.push(SectionBreaks { section, requests, lost_tokens, kinds });
            }
        }
        sections.sort_by_key(|section| Reverse(section.lost_tokens));
        sections
    }

    pub fn without_words(mut self) -> CacheBreaks {
        for total in &mut self.kinds {
            total.words = None;
        }
        self
    }
}

impl BreakTotal {
    /// A total to which `first` has not been added yet.
    fn like(first: &CacheBreak) -> BreakTotal {
        BreakTotal {
            kind: first.kind,
            requests: 0,
            lost_tokens: 0,
            min_position: first.position,
            max_position: first.position,
            item: first.item,
            timed_requests: 0,
            lost_ms: None,
            is_estimated: false,
            also: BTreeMap::new(),
            words: first.words.clone(),
        }
    }

    fn add(&mut self, found: &CacheBreak) {
        self.requests += 1;
        self.lost_tokens += u64::from(found.lost_tokens);
        self.min_position = self.min_position.min(found.position);
        self.max_position = self.max_position.max(found.position);
        self.item = self.item.filter(|item| Some(*item) == found.item);
        self.is_estimated |= found.is_estimated;
        if let Some(ms) = found.lost_ms {
            self.timed_requests += 1;
            *self.lost_ms.get_or_insert(0.0) += ms;
        }
        for kind in &found.also {
            *self.also.entry(*kind).or_default() += 1;
        }
    }
}
