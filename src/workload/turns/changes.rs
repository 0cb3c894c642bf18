//! What a client changed in the part of its prompt that repeats the previous turn.

use serde_json::Value;

use super::outline::{Outline, reasoning_bytes, text};
use super::words::{changed_words, common_prefix_bytes};
use crate::model::{BreakKind, CacheBreak, ChangedWords, Tokens};
use crate::workload::Segment;

/// A loss of less than a block is within what engines round away.
const MIN_LOST_TOKENS: Tokens = 16;

pub struct Change {
    pub kind: BreakKind,
    /// Counted from 1: the line of the system prompt, the tool, or the message.
    item: Option<u32>,
    /// How much of the prompt's text comes before it.
    pub(super) bytes_before: usize,
    words: Option<ChangedWords>,
}

pub struct Comparison {
    /// At most one for each section, in the order in which most templates write them.
    pub changes: Vec<Change>,
    /// The text before the new messages, of this prompt and of the previous one.
    pub(super) repeated_bytes: usize,
    pub(super) previous_bytes: usize,
    new_bytes: usize,
    pub has_new_messages: bool,
}

impl Change {
    /// One that only the tokens show.
    pub fn outside_outline(kind: BreakKind) -> Change {
        Change { kind, item: None, bytes_before: 0, words: None }
    }
}

impl Comparison {
    pub fn new(previous: &Outline, current: &Outline) -> Comparison {
        let is_same_message = |position: &usize| {
            let parts = current.messages.get(*position).map(|message| current.parts(message));
            parts.is_some_and(|parts| first_difference(previous.parts(&previous.messages[*position]), parts).is_none())
        };
        let first_changed = (0..previous.messages.len()).find(|position| !is_same_message(position));
        let new_from = match first_changed {
            None => previous.messages.len(),
            Some(_) => current.last_answer().unwrap_or(current.messages.len()),
        };
        let is_compacted = new_from < previous.messages.len();
        // A summary may be sent as one more system message.
        let has_summary = is_compacted && current.system().len() > previous.system().len();
        let system = if has_summary { &current.system()[..previous.system().len()] } else { current.system() };
        let mut history = first_changed.map(|position| history_change(previous, current, position, is_compacted));
        if let Some(history) = history.as_mut().filter(|_| has_summary) {
            history.bytes_before = current.bytes_before(system.len());
        }
        let changes = [system_change(previous.system(), system, current), tools_change(previous, current), history];
        let repeated_bytes = current.bytes_before(current.start_of(new_from));
        Comparison {
            changes: changes.into_iter().flatten().collect(),
            repeated_bytes,
            new_bytes: current.bytes() - repeated_bytes,
            previous_bytes: previous.bytes(),
            has_new_messages: new_from < current.messages.len(),
        }
    }

    /// The length of the new messages, at as many tokens a byte as the previous prompt had.
    pub fn estimated_new_tokens(&self, previous_tokens: Tokens) -> Tokens {
        (self.new_bytes as f64 / self.previous_bytes.max(1) as f64 * f64::from(previous_tokens)).round() as Tokens
    }

    /// The break that the first change makes. `reusable` is what any earlier prompt had left in the cache. None if
    /// nothing changed, or next to nothing is lost.
    pub fn cache_break(&self, position: Tokens, reusable: Tokens, repeated_tokens: Tokens) -> Option<CacheBreak> {
        let (first, later) = self.changes.split_first()?;
        let lost_tokens = repeated_tokens.saturating_sub(reusable.max(position));
        (lost_tokens >= MIN_LOST_TOKENS).then(|| CacheBreak {
            kind: first.kind,
            also: later.iter().map(|change| change.kind).collect(),
            position,
            item: first.item,
            repeated_tokens,
            lost_tokens,
            lost_ms: None,
            is_estimated: false,
            words: first.words.clone(),
        })
    }
}

/// The first position at which two lists of segments differ, with the two texts there.
struct Difference<'a> {
    segment: usize,
    before: &'a str,
    after: &'a str,
}

fn first_difference<'a>(before: &'a [Segment], after: &'a [Segment]) -> Option<Difference<'a>> {
    let at = |segments: &'a [Segment], position: usize| segments.get(position).map_or("", |part| text(part).trim());
    let segment = (0..before.len().max(after.len())).find(|position| at(before, *position) != at(after, *position))?;
    Some(Difference { segment, before: at(before, segment), after: at(after, segment) })
}

impl Difference<'_> {
    fn shared_bytes(&self) -> usize {
        common_prefix_bytes(self.before, self.after)
    }

    /// `start` is where the compared segments begin in `current`.
    fn change(&self, kind: BreakKind, item: usize, current: &Outline, start: usize) -> Change {
        Change {
            kind,
            item: u32::try_from(item + 1).ok(),
            bytes_before: current.bytes_before((start + self.segment).min(current.segments.len()))
                + self.shared_bytes(),
            words: Some(changed_words(self.before, self.after)),
        }
    }
}

fn system_change(before: &[Segment], after: &[Segment], current: &Outline) -> Option<Change> {
    let difference = first_difference(before, after)?;
    let earlier_lines: usize = after.iter().take(difference.segment).map(|part| text(part).lines().count()).sum();
    let line = earlier_lines + difference.after[..difference.shared_bytes()].matches('\n').count();
    Some(difference.change(BreakKind::SystemChanged, line, current, 0))
}

fn tools_change(previous: &Outline, current: &Outline) -> Option<Change> {
    let difference = first_difference(previous.tools(), current.tools())?;
    let before = definitions(previous.tools());
    let after = definitions(current.tools());
    let is_same_set = in_fixed_order(&before) == in_fixed_order(&after);
    let kind = if is_same_set { BreakKind::ToolsReordered } else { BreakKind::ToolsChanged };
    let mut change = difference.change(kind, difference.segment, current, current.tools.start);
    let (names_before, names_after) = (names(&before), names(&after));
    if names_before != names_after {
        change.words = Some(changed_words(&names_before, &names_after));
    }
    Some(change)
}

fn definitions(tools: &[Segment]) -> Vec<Value> {
    tools.iter().map(|tool| serde_json::from_str(text(tool)).unwrap_or_else(|_| text(tool).into())).collect()
}

fn in_fixed_order(definitions: &[Value]) -> Vec<String> {
    let mut texts = Vec::new();
    for mut definition in definitions.iter().cloned() {
        definition.sort_all_objects();
        texts.push(definition.to_string());
    }
    texts.sort_unstable();
    texts
}

fn names(definitions: &[Value]) -> String {
    let names = definitions.iter().filter_map(|tool| tool["function"]["name"].as_str().or(tool["name"].as_str()));
    names.collect::<Vec<_>>().join(", ")
}

fn history_change(previous: &Outline, current: &Outline, position: usize, is_compacted: bool) -> Change {
    let old = &previous.messages[position];
    let new = current.messages.get(position);
    let before = previous.parts(old);
    let after = new.map_or(&[][..], |new| current.parts(new));
    let is_same_answer = new.is_some_and(|new| new.key == old.key);
    let kind = match is_same_answer && reasoning_bytes(after) < reasoning_bytes(before) {
        true => BreakKind::ReasoningDropped,
        false if is_compacted => BreakKind::HistoryCompacted,
        false => BreakKind::HistoryEdited,
    };
    let difference = first_difference(before, after).unwrap_or(Difference { segment: 0, before: "", after: "" });
    difference.change(kind, position, current, current.start_of(position))
}
