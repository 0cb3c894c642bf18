//! Gives rows their earlier turns and their cache breaks: as `record` wrote them, or else from the text of their prompts.

use std::sync::Arc;

use serde::Deserialize;

use super::json::{Object, field};
use super::{Detail, InvalidRow, KnownPrompt, ReadResult, ReadResults, Row};
use crate::model::{CacheBreak, FollowUp, Tokens, mix};
use crate::workload::TextSource;
use crate::workload::turns::{Comparison, Estimate, Limits, LossEstimator, NewTurn, Outline, TurnTracker};

const LIMITS: Limits = Limits { turns: 20_000, prompt_bytes: 48 << 20 };

/// Keeps the ids that are made up here apart from those that a log has for other rows.
const FOUND: u64 = 0x7475_726e;

/// Adds what `record` found when the request passed. Lines of earlier releases have none of it.
pub fn as_recorded(entry: ReadResult, line: &Object) -> ReadResult {
    let ReadResult::Row(mut row) = entry else { return entry };
    let Some(detail) = row.detail.as_deref_mut().filter(|_| line.contains_key("previous")) else {
        return ReadResult::Row(row);
    };
    let Ok(cache_break) = field(line, "cache_break").map(CacheBreak::deserialize).transpose() else {
        return ReadResult::Invalid(InvalidRow {
            line: row.line,
            reason: "`cache_break` is not as `record` writes it".into(),
        });
    };
    let number = |name| field(line, name)?.as_u64();
    let missed_tokens = number("missed_tokens").and_then(|tokens| Tokens::try_from(tokens).ok());
    if let Some(unsent) = field(line, "unsent").and_then(|parts| Vec::deserialize(parts).ok()) {
        detail.unsent = unsent;
    }
    detail.turn_key = number("id");
    detail.follow_up = number("previous").map(|previous| Arc::new(FollowUp { previous, cache_break, missed_tokens }));
    ReadResult::Row(row)
}

/// For rows in order of arrival. If none continues another they stay as they are, so that a batch of single requests
/// does not become a batch of conversations. Returns whether any does.
pub fn find_in_rows(rows: &mut [Row]) -> bool {
    let mut trial = TextLinker::new();
    let has_conversations = rows.iter().any(|row| trial.link(&mut row.clone()));
    if has_conversations {
        let mut linker = TextLinker::new();
        for row in rows {
            linker.link(row);
        }
    }
    has_conversations
}

pub fn find_in_stream(entries: ReadResults) -> ReadResults {
    let mut linker = TextLinker::new();
    Box::new(entries.map(move |mut entry| {
        if let ReadResult::Row(row) = &mut entry {
            linker.link(row);
        }
        entry
    }))
}

struct TextLinker {
    /// With each turn's input tokens.
    tracker: TurnTracker<Tokens>,
    estimator: LossEstimator,
    next_key: u64,
}

impl TextLinker {
    fn new() -> TextLinker {
        TextLinker { tracker: TurnTracker::new(LIMITS), estimator: LossEstimator::default(), next_key: 0 }
    }

    /// Returns whether the row continues another. Sessions and parents that the log states are kept.
    fn link(&mut self, row: &mut Row) -> bool {
        let is_answered = row.unsendable().is_none();
        let Some(detail) = row.detail.as_deref_mut().filter(|detail| detail.turn_key.is_none()) else { return false };
        let Some(prompt) = outline(detail) else { return false };
        let key = self.next_key;
        self.next_key += 1;
        let scope = detail.session.map_or(0, |session| mix(FOUND, session));
        let link = self.tracker.link(&prompt, scope, row.time);
        let session = link.map_or(key, |link| link.session);
        if detail.session.is_none() && detail.id.is_none() {
            detail.session = Some(mix(FOUND, session));
            detail.id = Some(mix(FOUND, key));
            detail.parent = link.map(|link| mix(FOUND, link.parent));
        }
        if !is_answered {
            return link.is_some();
        }
        detail.turn_key = Some(key);
        let seen_bytes = self.estimator.add(&prompt);
        if let Some(previous) = link.and_then(|link| link.previous)
            && let Some((earlier, earlier_tokens)) = self.tracker.prompt(previous)
        {
            let comparison = Comparison::new(earlier, &prompt);
            let cache_break =
                Estimate::new(&comparison, seen_bytes, *earlier_tokens, row.input).cache_break(&comparison);
            detail.follow_up = Some(Arc::new(FollowUp { previous, cache_break, missed_tokens: None }));
        }
        let turn = NewTurn {
            id: key,
            session,
            scope,
            link,
            end: None,
            prompt,
            answer: None,
            detail: row.input,
            detail_bytes: 0,
        };
        self.tracker.add(turn);
        link.is_some()
    }
}

/// None unless the whole prompt is text.
fn outline(detail: &Detail) -> Option<Outline> {
    let KnownPrompt::Segments(segments) = &detail.prompt else { return None };
    let is_text = segments.iter().all(|segment| matches!(segment.source, TextSource::Text(_)));
    (is_text && !segments.is_empty()).then(|| Outline::new(segments.clone()))
}
