//! Remembers recent turns, and finds the one that a request continues.

use std::collections::{BTreeMap, HashMap};

use super::keys::{Keys, announces_summary};
use super::outline::Outline;
use super::quotes::{self, QuotedPart};
use super::side_calls::is_side_call;
use crate::time::Nanos;

/// A client may send its next turn this long before the end of the stream has reached the recorder.
const HANDOVER: Nanos = Nanos::millis(50);

/// Of the turns that share a key, only this many of the latest are candidates.
const MAX_TURNS_PER_KEY: usize = 256;

/// Past these the oldest are forgotten. A turn without its prompt is still continued, but its breaks are not found.
#[derive(Clone, Copy)]
pub struct Limits {
    pub turns: usize,
    pub prompt_bytes: usize,
}

/// How a request belongs to a session.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    pub session: u64,
    /// The turn that had to end first, and when it did.
    pub parent: u64,
    pub parent_end: Option<Nanos>,
    /// The turn whose prompt it continues. None for a sub-agent's first turn, and for a side call.
    pub previous: Option<u64>,
}

/// A request that was answered. Ids count up.
pub struct NewTurn<T> {
    pub id: u64,
    pub session: u64,
    pub scope: u64,
    pub link: Option<Link>,
    pub end: Option<Nanos>,
    pub prompt: Outline,
    /// None where it is not known.
    pub answer: Option<Outline>,
    /// What the caller needs of it when it is continued, and the memory that this takes.
    pub detail: T,
    pub detail_bytes: usize,
}

struct Turn {
    session: u64,
    end: Option<Nanos>,
    /// The id of the first turn of the same agent in this session.
    thread: u64,
    previous: Option<u64>,
    is_continued: bool,
    messages: usize,
    has_empty_answer: bool,
    /// A hash of its system prompt.
    system: u64,
    /// For a sub-agent's turn, the turn that started the sub-agent.
    started_by: Option<u64>,
    /// The latest turn of the sub-agents that it started.
    last_subagent_turn: Option<u64>,
    keys: Vec<u64>,
}

struct KeptPrompt<T> {
    prompt: Outline,
    detail: T,
    bytes: usize,
}

pub struct TurnTracker<T> {
    limits: Limits,
    turns: BTreeMap<u64, Turn>,
    /// The ids of the turns that have each key, the latest last.
    by_key: HashMap<u64, Vec<u64>>,
    /// The latest turn of each thread.
    latest: HashMap<u64, u64>,
    prompts: BTreeMap<u64, KeptPrompt<T>>,
    prompt_bytes: usize,
    /// A log has no answers, so its prompts need not be searched for quotes.
    knows_answers: bool,
}

impl Turn {
    fn had_ended(&self, time: Nanos) -> bool {
        self.end.is_none_or(|end| end <= time + HANDOVER)
    }

    /// Whether a request that began at `time` can be its first continuation.
    fn is_open(&self, time: Nanos) -> bool {
        !self.is_continued && self.had_ended(time)
    }
}

impl<T> TurnTracker<T> {
    pub fn new(limits: Limits) -> TurnTracker<T> {
        TurnTracker {
            limits,
            turns: BTreeMap::new(),
            by_key: HashMap::new(),
            latest: HashMap::new(),
            prompts: BTreeMap::new(),
            prompt_bytes: 0,
            knows_answers: false,
        }
    }

    /// None once it has been forgotten.
    pub fn prompt(&self, id: u64) -> Option<(&Outline, &T)> {
        self.prompts.get(&id).map(|kept| (&kept.prompt, &kept.detail))
    }

    /// None if the request starts a session.
    pub fn link(&self, prompt: &Outline, scope: u64, start: Nanos) -> Option<Link> {
        let link = self.link_by_messages(prompt, scope, start)?;
        let earlier = link.previous.and_then(|previous| self.prompt(previous));
        let is_side_call = earlier.is_some_and(|(earlier, _)| is_side_call(earlier, prompt));
        Some(Link { previous: link.previous.filter(|_| !is_side_call), ..link })
    }

    fn link_by_messages(&self, prompt: &Outline, scope: u64, start: Nanos) -> Option<Link> {
        let keys = Keys::new(prompt, scope);
        if let Some(id) = self.with_whole_history(prompt, &keys, start) {
            return self.link_to_whole_history(id, prompt, start);
        }
        if let Some(id) = self.with_latest_messages(prompt, &keys, start) {
            return self.link_to(id, start);
        }
        self.link_by_quote(prompt, &keys, scope, start).or_else(|| {
            let id = announces_summary(prompt).then(|| self.with_longer_history(prompt, &keys, start))??;
            self.link_to(id, start)
        })
    }

    /// For a request that is known to continue this turn. It also waits for the sub-agents that the turn started.
    pub fn link_to(&self, previous: u64, start: Nanos) -> Option<Link> {
        let turn = self.turns.get(&previous)?;
        let has_ended = |id: &u64| self.turns.get(id).is_some_and(|turn| turn.had_ended(start));
        self.link_after(turn.last_subagent_turn.filter(has_ended).unwrap_or(previous), Some(previous))
    }

    fn link_after(&self, parent: u64, previous: Option<u64>) -> Option<Link> {
        let turn = self.turns.get(&parent)?;
        Some(Link { session: turn.session, parent, parent_end: turn.end, previous })
    }

    /// The latest fitting turn under the first key that has one.
    fn find(&self, keys: impl IntoIterator<Item = u64>, fits: impl Fn(&Turn) -> bool) -> Option<u64> {
        let mut ids = keys.into_iter().filter_map(|key| self.by_key.get(&key)).flat_map(|ids| ids.iter().rev());
        ids.find(|id| self.turns.get(id).is_some_and(&fits)).copied()
    }

    /// The turn all of whose messages this prompt repeats. An empty answer leaves no message after them.
    fn with_whole_history(&self, prompt: &Outline, keys: &Keys, start: Nanos) -> Option<u64> {
        let last_answer = prompt.last_answer();
        let after_empty_answer = (last_answer.unwrap_or(0) + 1..prompt.messages.len()).rev().find_map(|asked| {
            self.find(keys.of_whole_history(asked, None), |turn| turn.has_empty_answer && turn.is_open(start))
        });
        after_empty_answer.or_else(|| {
            let asked = last_answer.filter(|asked| *asked > 0)?;
            let keys = keys.of_whole_history(asked, prompt.messages.get(asked));
            // An open turn with another answer is another user's, if a continued one has this answer.
            keys.chunks(2).find_map(|keys| {
                let open = self.find(keys.iter().copied(), |turn| turn.is_open(start));
                open.or_else(|| self.find(keys.iter().copied(), |_| true))
            })
        })
    }

    /// A request that goes on from the middle of a thread is a retry or a branch, or has a summary in place of an answer.
    fn link_to_whole_history(&self, id: u64, prompt: &Outline, start: Nanos) -> Option<Link> {
        let turn = self.turns.get(&id)?;
        let latest_id = self.latest.get(&turn.thread).copied().filter(|_| turn.is_continued).unwrap_or(id);
        let latest = self.turns.get(&latest_id)?;
        if latest_id == id || !latest.had_ended(start) {
            return self.link_to(id, start);
        }
        let answer_of = |prompt: &Outline| prompt.messages.get(turn.messages).map(|answer| answer.key);
        let has_other_answer = self.prompt(latest_id).is_some_and(|(latest, _)| answer_of(latest) != answer_of(prompt));
        if has_other_answer && latest.messages > prompt.messages.len() {
            return self.link_to(latest_id, start);
        }
        self.link_after(if latest.end.is_some() { latest_id } else { id }, Some(id))
    }

    /// The turn that this prompt continues with an edited history.
    fn with_latest_messages(&self, prompt: &Outline, keys: &Keys, start: Nanos) -> Option<u64> {
        let asked = prompt.last_answer()?;
        let by_latest =
            self.find(keys.of_latest_messages(asked, prompt.messages.get(asked)), |turn| turn.is_open(start));
        // Few-shot prompts differ only in their last message too, but they continue nothing.
        let is_follow_up = |turn: &Turn| turn.previous.is_some() && turn.is_open(start);
        by_latest.or_else(|| self.find(keys.of_earlier_messages(asked), is_follow_up))
    }

    /// A prompt that quotes a tool call is a sub-agent's. One that quotes an answer's text has a summary in place of its
    /// history, if it is the same agent's and the history was longer.
    fn link_by_quote(&self, prompt: &Outline, keys: &Keys, scope: u64, start: Nanos) -> Option<Link> {
        let runs = self.knows_answers.then(|| quotes::runs_of_first_messages(prompt))?;
        let quoting =
            |part: QuotedPart| self.find(runs.iter().map(|run| part.key(scope, *run)), |turn| turn.is_open(start));
        if let Some(id) = quoting(QuotedPart::ToolCall) {
            return self.link_after(id, None);
        }
        let id = quoting(QuotedPart::Text)?;
        let quoted = self.turns.get(&id)?;
        let is_same_agent = keys.of_agent(true).iter().any(|key| quoted.keys.contains(key));
        if is_same_agent && quoted.messages > prompt.messages.len() {
            return self.link_to(id, start);
        }
        // A request of its own wrote the summary.
        match announces_summary(prompt).then(|| self.with_longer_history(prompt, keys, start)).flatten() {
            Some(compacted) if self.turns.get(&compacted)?.session == quoted.session => {
                self.link_after(id, Some(compacted))
            }
            Some(compacted) => self.link_to(compacted, start),
            None => self.link_after(id, None),
        }
    }

    /// The same agent's latest turn, if its history was longer.
    fn with_longer_history(&self, prompt: &Outline, keys: &Keys, start: Nanos) -> Option<u64> {
        let kept = prompt.last_answer().unwrap_or(prompt.messages.len());
        let is_longer = |turn: &Turn| turn.previous.is_some() && turn.messages > kept;
        self.find(keys.of_agent(true), |turn| turn.is_open(start) && is_longer(turn))
    }

    pub fn add(&mut self, new: NewTurn<T>) {
        let NewTurn { id, session, scope, link, end, prompt, answer, detail, detail_bytes } = new;
        let previous = link.and_then(|link| link.previous);
        let keys = Keys::new(&prompt, scope);
        let earlier = previous.and_then(|previous| self.turns.get(&previous));
        let has_changing_system = earlier.is_some_and(|earlier| earlier.system != keys.system);
        let mut turn = Turn {
            session,
            end,
            thread: id,
            previous,
            is_continued: false,
            messages: prompt.messages.len(),
            has_empty_answer: answer.as_ref().is_some_and(|answer| answer.messages.is_empty()),
            started_by: link.map(|link| link.parent),
            last_subagent_turn: None,
            system: keys.system,
            keys: keys.of_turn(answer.as_ref().and_then(|answer| answer.messages.first()), has_changing_system),
        };
        if let Some(answer) = &answer {
            self.knows_answers = true;
            turn.keys.extend(quotes::keys_of_answer(answer, &prompt, scope));
        }
        if let Some(earlier) = previous.and_then(|previous| self.turns.get_mut(&previous)) {
            earlier.is_continued = true;
            turn.thread = earlier.thread;
            turn.started_by = earlier.started_by;
            // The previous prompt stays for a retry. The one before it would make memory grow with the square of the turns.
            if let Some(before) = earlier.previous {
                self.forget_prompt(before);
            }
        }
        if let Some(starter) = turn.started_by.and_then(|starter| self.turns.get_mut(&starter)) {
            starter.last_subagent_turn = Some(id);
        }
        for key in &turn.keys {
            let ids = self.by_key.entry(*key).or_insert_with(|| Vec::with_capacity(1));
            if ids.len() == MAX_TURNS_PER_KEY {
                ids.remove(0);
            }
            ids.push(id);
        }
        self.latest.insert(turn.thread, id);
        self.turns.insert(id, turn);
        let bytes = prompt.bytes() + detail_bytes;
        self.prompt_bytes += bytes;
        self.prompts.insert(id, KeptPrompt { prompt, detail, bytes });
        self.keep_to_limits(id);
    }

    fn keep_to_limits(&mut self, newest: u64) {
        while self.prompt_bytes > self.limits.prompt_bytes
            && let Some(oldest) = self.prompts.keys().next().copied().filter(|oldest| *oldest != newest)
        {
            self.forget_prompt(oldest);
        }
        while self.turns.len() > self.limits.turns
            && let Some((id, turn)) = self.turns.pop_first()
        {
            self.forget_prompt(id);
            if self.latest.get(&turn.thread) == Some(&id) {
                self.latest.remove(&turn.thread);
            }
            for key in turn.keys {
                let Some(ids) = self.by_key.get_mut(&key) else { continue };
                ids.retain(|other| *other != id);
                if ids.is_empty() {
                    self.by_key.remove(&key);
                }
            }
        }
    }

    fn forget_prompt(&mut self, id: u64) {
        self.prompt_bytes -= self.prompts.remove(&id).map_or(0, |kept| kept.bytes);
    }
}
