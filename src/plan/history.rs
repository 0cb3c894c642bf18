//! Live history for recorded conversations: where a turn repeats an earlier prompt and its answer, the recorded answer
//! is replaced by the engine's own.

use std::collections::{HashMap, VecDeque};

use super::Request;
use crate::model::ContentId;
use crate::workload::{Prompt, Role, Segment, TextSource, total_tokens};

const ANSWER: u64 = 7;

/// How many earlier turns are searched for the one that a turn continues. Sub-agents' turns may lie in between.
const REMEMBERED_TURNS: usize = 64;

struct EarlierTurn {
    index: i64,
    recorded: Prompt,
    /// The prompt with live answers in it.
    sent: Prompt,
    answer: Segment,
}

#[derive(Default)]
pub struct LiveHistory(HashMap<u64, VecDeque<EarlierTurn>>);

impl LiveHistory {
    pub fn rewrite(&mut self, request: &mut Request) {
        let Some((conversation, _)) = request.turn.filter(|_| request.is_sendable()) else { return };
        let turns = self.0.entry(conversation).or_default();
        let recorded = as_repeatable(std::mem::take(&mut request.prompt));
        let live = request.after.and_then(|after| {
            let awaited = turns.iter().filter(|earlier| earlier.index == after.index);
            awaited.chain(turns.iter()).find_map(|earlier| earlier.continued_by(&recorded))
        });
        request.prompt = live.unwrap_or_else(|| recorded.clone());
        let content = ContentId::new(ANSWER, request.index as u64);
        let answer =
            Segment { content, tokens: request.output_tokens, role: Role::Assistant, source: TextSource::LiveAnswer };
        request.answer = Some(content);
        turns.truncate(REMEMBERED_TURNS - 1);
        turns.push_front(EarlierTurn { index: request.index, recorded, sent: request.prompt.clone(), answer });
    }
}

/// Later turns repeat this prompt, so none of its words are unique.
fn as_repeatable(prompt: Prompt) -> Prompt {
    let is_unique = |segment: &Segment| segment.source == TextSource::UniqueWords;
    if prompt.shared_history().is_some() && !prompt.iter().any(is_unique) {
        return prompt;
    }
    let mut segments = prompt.into_vec();
    for segment in segments.iter_mut().filter(|segment| is_unique(segment)) {
        segment.source = TextSource::Words;
    }
    Prompt::shared(segments)
}

impl EarlierTurn {
    /// What to send for the recorded `prompt`, if it continues this turn.
    fn continued_by(&self, prompt: &[Segment]) -> Option<Prompt> {
        let followup = self.followup(prompt)?;
        Some(Prompt::shared([&self.sent[..], std::slice::from_ref(&self.answer), &followup].concat()))
    }

    /// What `prompt` has after this turn's prompt and answer, if it continues them.
    fn followup(&self, prompt: &[Segment]) -> Option<Vec<Segment>> {
        if self.recorded.iter().any(|segment| !segment.is_exact()) {
            let (repeated, rest) = prompt.split_at_checked(self.recorded.len())?;
            let is_repeat = repeated.iter().zip(self.recorded.iter()).all(|(a, b)| a.content == b.content);
            let answer_length = rest.iter().take_while(|segment| segment.role.plain() == Role::Assistant).count();
            let rest = &rest[answer_length..];
            return (is_repeat && answer_length > 0 && !rest.is_empty()).then(|| rest.to_vec());
        }
        // The last block was not full, so it has another hash once the answer has filled it.
        let (_, full_blocks) = self.recorded.split_last()?;
        if !prompt.starts_with(full_blocks) {
            return None;
        }
        let mut to_skip = total_tokens(&self.recorded).saturating_add(self.answer.tokens);
        let mut rest = Vec::new();
        for segment in prompt {
            let skipped = segment.tokens.min(to_skip);
            to_skip -= skipped;
            if skipped < segment.tokens {
                rest.push(Segment { tokens: segment.tokens - skipped, ..segment.clone() });
            }
        }
        (!rest.is_empty()).then_some(rest)
    }
}
