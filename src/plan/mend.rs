//! Mends a recording's cache breaks: each turn starts as the one before it did, as if the client had changed nothing.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::moved_text::new_text;
use crate::model::{BreakKind, CacheBreak, FollowUp, PromptSection, Tokens};
use crate::workload::recording::set_total_tokens;
use crate::workload::{Prompt, Role, Segment, TextSource, piece_scale, piece_tokens};

/// Past it the oldest turns are forgotten, and what continues them is sent as it was recorded.
const MAX_BYTES: usize = 256 << 20;

struct EarlierTurn {
    recorded: Prompt,
    mended: Prompt,
    previous: Option<u64>,
    bytes: usize,
}

#[derive(Default)]
pub struct Mender {
    turns: HashMap<u64, EarlierTurn>,
    /// The keys of the turns, the oldest first. It may still have those of turns that are gone.
    order: VecDeque<u64>,
    bytes: usize,
    pub has_mended: bool,
}

impl Mender {
    /// Gives the prompt to send. A break that it mends is taken out of `follow_up`.
    pub fn mend(&mut self, key: u64, follow_up: &mut Option<Arc<FollowUp>>, recorded: Prompt) -> Prompt {
        let recorded = Prompt::shared(recorded.into_vec());
        let previous = follow_up.as_ref().map(|follow_up| follow_up.previous);
        let earlier = previous.and_then(|previous| self.turns.get(&previous));
        let mended = match earlier.zip(follow_up.as_mut()) {
            Some((earlier, follow_up)) => {
                let found = Arc::make_mut(follow_up).cache_break.take_if(|found| can_be_mended(found, &recorded));
                self.has_mended |= found.is_some();
                earlier.continued_by(&recorded, found.as_ref())
            }
            None => recorded.clone(),
        };
        // The previous turn stays for a retry. The one before it would make memory grow with the square of the turns.
        if let Some(before) = earlier.and_then(|earlier| earlier.previous) {
            self.forget(before);
        }
        self.forget(key);
        let bytes = 2 * recorded.iter().map(bytes_of).sum::<usize>();
        self.turns.insert(key, EarlierTurn { recorded, mended: mended.clone(), previous, bytes });
        self.order.push_back(key);
        self.bytes += bytes;
        while let Some(oldest) = self.order.pop_front_if(|key| self.bytes > MAX_BYTES || !self.turns.contains_key(key))
        {
            self.forget(oldest);
        }
        mended
    }

    fn forget(&mut self, key: u64) {
        self.bytes -= self.turns.remove(&key).map_or(0, |turn| turn.bytes);
    }
}

fn bytes_of(segment: &Segment) -> usize {
    size_of::<Segment>() + if let TextSource::Text(text) = &segment.source { text.len() } else { 0 }
}

fn is_text(prompt: &[Segment]) -> bool {
    prompt.iter().any(|segment| !segment.is_exact())
}

/// Without a compaction the prompt would be longer than the client allows. Text goes through the template of the engine
/// that replays it, and is sent without its cache options.
fn can_be_mended(found: &CacheBreak, prompt: &[Segment]) -> bool {
    let is_compacted = found.kind == BreakKind::HistoryCompacted || found.also.contains(&BreakKind::HistoryCompacted);
    let is_outside_text = found.kind.is_in_template() || found.kind.section() == PromptSection::Request;
    !(is_compacted || is_outside_text && is_text(prompt))
}

impl EarlierTurn {
    fn continued_by(&self, prompt: &Prompt, found: Option<&CacheBreak>) -> Prompt {
        let shared = self.recorded.iter().zip(prompt.iter()).take_while(|(a, b)| a.content == b.content).count();
        // How many segments are taken from the mended turn, and how many of the prompt's own they replace.
        let (taken, replaced) = match found {
            _ if is_text(prompt) != is_text(&self.recorded) => (0, 0),
            Some(_) if is_text(prompt) => (self.mended.len(), self.repeated_segments(prompt)),
            Some(found) => {
                let blocks = |prompt| whole_blocks(prompt, found.repeated_tokens);
                let repeated = blocks(prompt).min(blocks(&self.mended));
                (repeated, repeated)
            }
            None => self.in_mended(shared).map_or((0, 0), |taken| (taken, shared)),
        };
        let mut mended = [&self.mended[..taken], &prompt[replaced..]].concat();
        if !is_text(prompt) {
            return Prompt::shared(mended);
        }
        if let Some(found) = found.filter(|_| taken > 0) {
            self.move_changes(&prompt[..replaced], found, &mut mended, taken);
        }
        if mended.iter().map(|segment| segment.content).eq(prompt.iter().map(|segment| segment.content)) {
            return prompt.clone();
        }
        // Each part has as many tokens a byte as the prompt that it is from.
        let tokens = |part: &[Segment], source: &[Segment]| f64::from(piece_tokens(part)) * piece_scale(source);
        let total = tokens(&mended[..taken], &self.mended) + tokens(&mended[taken..], prompt);
        set_total_tokens(&mut mended, total.round() as Tokens);
        Prompt::shared(mended)
    }

    /// What is new in the repeated part goes after the newest question, since leaving it out would be no cure.
    fn move_changes(&self, repeated: &[Segment], found: &CacheBreak, mended: &mut Vec<Segment>, taken: usize) {
        let has_new_tools = found.kind == BreakKind::ToolsChanged || found.also.contains(&BreakKind::ToolsChanged);
        let moved = new_text(&self.recorded, repeated, has_new_tools);
        if !moved.is_empty() {
            let question = mended.iter().rposition(|segment| segment.role.plain() != Role::Assistant);
            mended.insert(question.map_or(0, |last| last + 1).max(taken), Segment::text(moved, Role::User));
        }
    }

    /// How many segments of the mended prompt stand for this many of the recorded one. None if that place is in a part
    /// whose length the mending changed.
    fn in_mended(&self, segments: usize) -> Option<usize> {
        let later = self.recorded.len() - segments;
        let is_aligned = self.mended.len() == self.recorded.len() || shared_end(&self.recorded, &self.mended) >= later;
        is_aligned.then(|| self.mended.len() - later)
    }

    /// The new messages of a text are its latest answer and what follows that.
    fn repeated_segments(&self, prompt: &[Segment]) -> usize {
        let is_answer = |segment: &Segment| segment.role.plain() == Role::Assistant;
        let answer_end = prompt.iter().rposition(is_answer);
        let asked = answer_end.and_then(|end| prompt[..end].iter().rposition(|segment| !is_answer(segment)));
        asked.map_or(self.recorded.len().min(prompt.len()), |last| last + 1)
    }
}

/// How many segments two prompts share at their ends.
fn shared_end(a: &[Segment], b: &[Segment]) -> usize {
    a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a.content == b.content).count()
}

/// How many full blocks end within the first `tokens`.
fn whole_blocks(prompt: &[Segment], tokens: Tokens) -> usize {
    let block_tokens = prompt.first().map_or(1, |block| block.tokens.max(1));
    let full = prompt.iter().take_while(|block| block.tokens == block_tokens).count();
    full.min((tokens / block_tokens) as usize)
}
