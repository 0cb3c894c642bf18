//! Live history for recorded conversations: where a turn repeats an earlier prompt and then its answer, the engine's
//! own answer takes that place.

use std::collections::{HashMap, VecDeque};

use super::Request;
use crate::model::{ContentId, Tokens};
use crate::workload::{Role, Segment, Source, total_tokens};

const ANSWER: u64 = 7;

/// How far back in its conversation a turn's history is looked for. Sub-agents' turns lie in between.
const REMEMBERED_TURNS: usize = 64;

struct Earlier {
    index: i64,
    recorded: Vec<Segment>,
    /// Its prompt as it is sent, followed by its answer.
    history: Vec<Segment>,
    output: Tokens,
}

#[derive(Default)]
pub struct LiveHistory(HashMap<u64, VecDeque<Earlier>>);

impl LiveHistory {
    pub fn rewrite(&mut self, request: &mut Request) {
        let Some((conversation, _)) = request.turn.filter(|_| request.is_sendable()) else { return };
        let turns = self.0.entry(conversation).or_default();
        let lone = request.prompt.iter_mut().filter(|segment| segment.source == Source::Lone);
        lone.for_each(|segment| segment.source = Source::Words);
        let recorded = request.prompt.clone();
        if let Some(after) = request.after {
            let awaited = turns.iter().filter(|earlier| earlier.index == after.index);
            let live = awaited
                .chain(turns.iter())
                .find_map(|earlier| Some([&earlier.history[..], &earlier.followup(&recorded)?].concat()));
            request.prompt = live.unwrap_or(recorded.clone());
        }
        let (content, output) = (ContentId::new(ANSWER, request.index as u64), request.output_tokens);
        let answer = Segment { content, tokens: output, role: Role::Assistant, source: Source::Answer };
        let history = [&request.prompt[..], &[answer]].concat();
        request.answer = Some(content);
        turns.truncate(REMEMBERED_TURNS - 1);
        turns.push_front(Earlier { index: request.index, recorded, history, output });
    }
}

impl Earlier {
    /// What `prompt` has after this turn's prompt and answer, if it continues them.
    fn followup(&self, prompt: &[Segment]) -> Option<Vec<Segment>> {
        if self.recorded.iter().any(|segment| !segment.is_exact()) {
            let (repeated, rest) = prompt.split_at_checked(self.recorded.len())?;
            repeated.iter().zip(&self.recorded).all(|(ours, theirs)| ours.content == theirs.content).then_some(())?;
            let (answer, rest) = rest.split_first()?;
            return (answer.role == Role::Assistant && !rest.is_empty()).then(|| rest.to_vec());
        }
        // The last block was not full, so it has another hash once the answer has filled it.
        prompt.starts_with(self.recorded.split_last()?.1).then_some(())?;
        let mut quoted = total_tokens(&self.recorded).saturating_add(self.output);
        let unquoted = |segment: &Segment| {
            let cut = segment.tokens.min(quoted);
            quoted -= cut;
            (cut < segment.tokens).then(|| Segment { tokens: segment.tokens - cut, ..segment.clone() })
        };
        Some(prompt.iter().filter_map(unquoted).collect::<Vec<_>>()).filter(|rest| !rest.is_empty())
    }
}
