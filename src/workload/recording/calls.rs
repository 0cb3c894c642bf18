//! Links the calls of a log, once they are in order of time: which one each waited for, and what its prompt shares.

use std::collections::VecDeque;

use super::assumptions::Assumption;
use super::recent::RecentMap;
use super::row::{CallContext, Detail, History, KnownPrompt, ReadResult, ReadResults, Row, leading};
use crate::model::{ContentId, Tokens, mix};
use crate::time::Nanos;
use crate::workload::{Role, Segment};

const PROMPT_WORDS: u64 = 10;

/// How many earlier calls are searched for the one that a call waited for, or shares a prefix with.
const REMEMBERED_CALLS: usize = 64;

/// A prompt gains a segment wherever it leaves an earlier one. Past this many, its last segment is lengthened instead.
const MAX_SEGMENTS: usize = 2000;

/// The shortest time for which Anthropic keeps a prefix. A miss within it shows that the prompt changed.
const CACHE_LIFETIME: Nanos = Nanos::secs(300);

pub fn linked(rows: ReadResults) -> ReadResults {
    let mut linker = CallLinker::default();
    Box::new(rows.map(move |mut entry| {
        if let ReadResult::Row(row) = &mut entry {
            linker.link(row);
        }
        entry
    }))
}

#[derive(Default)]
struct CallLinker {
    calls: u64,
    /// The latest calls of each session, oldest first.
    sessions: RecentMap<VecDeque<EarlierCall>>,
    /// The last call of each agent in each session.
    agents: RecentMap<EarlierPrompt>,
    /// The latest calls of all sessions whose text is unknown, oldest first.
    prompts: VecDeque<EarlierPrompt>,
}

#[derive(Clone, Copy)]
struct EarlierCall {
    id: u64,
    start: Nanos,
    end: Option<Nanos>,
    is_subagent: bool,
    /// When its agent's first call started.
    agent_start: Nanos,
    /// The position and content of its last message, by which a prompt that continues it is known.
    last_message: Option<(usize, ContentId)>,
}

#[derive(Clone)]
struct EarlierPrompt {
    call: EarlierCall,
    context: CallContext,
    input: Tokens,
    output: Tokens,
    /// Empty where the text is known.
    words: Vec<Segment>,
}

impl EarlierCall {
    fn last_seen(&self) -> Nanos {
        self.end.unwrap_or(self.start)
    }
}

fn agent_key(session: u64, agent: Option<u64>) -> u64 {
    agent.map_or(session, |agent| mix(session, agent))
}

fn text_of(detail: &Detail) -> &[Segment] {
    if let KnownPrompt::Segments(segments) = &detail.prompt { segments } else { &[] }
}

impl CallLinker {
    fn link(&mut self, row: &mut Row) {
        let is_sendable = row.unsendable().is_none();
        let Some(detail) = row.detail.as_deref_mut() else { return };
        let Some(context) = detail.call.take().filter(|_| is_sendable) else { return };
        self.calls += 1;
        let agent = detail.session.map(|session| agent_key(session, context.agent));
        let previous = agent.and_then(|agent| self.agents.remove(agent));
        let call = EarlierCall {
            id: self.calls,
            start: row.time,
            end: detail.timing.and_then(|timing| timing.last_token).map(|duration| row.time + duration),
            is_subagent: context.agent.is_some(),
            agent_start: previous.as_ref().map_or(row.time, |previous| previous.call.agent_start),
            last_message: text_of(detail).iter().map(|segment| segment.content).enumerate().next_back(),
        };
        if let Some(session) = detail.session {
            let mut earlier = self.sessions.remove(session).unwrap_or_default();
            let awaited = match context.history {
                History::Unknown => awaited_by_times(&earlier, row.time, text_of(detail)),
                _ => self.awaited_by_agent(session, &earlier, &call, previous.as_ref()),
            };
            detail.id = Some(call.id);
            detail.parent = awaited.map(|awaited| awaited.id);
            detail.pause = awaited.and_then(|awaited| awaited.end).map(|end| (row.time - end).max(Nanos::ZERO));
            remember(&mut earlier, call);
            self.sessions.insert(session, earlier);
        }
        let mut prompt = EarlierPrompt { call, context: *context, input: row.input, output: row.output, words: vec![] };
        if matches!(detail.prompt, KnownPrompt::Nothing) {
            let assumed;
            (prompt.words, assumed) = self.words(&prompt, previous.as_ref());
            detail.assumed.extend(assumed);
            detail.assumed.extend(previous.as_ref().and_then(|previous| prompt.change(previous)));
            detail.prompt = KnownPrompt::Segments(prompt.words.clone().into());
            remember(&mut self.prompts, prompt.clone());
        }
        if let Some(agent) = agent {
            self.agents.insert(agent, prompt);
        }
    }

    /// An agent waits for its own previous call, and a new sub-agent for the main agent's. If sub-agents started after
    /// the main agent's previous call and have ended, it waits for the last of them instead.
    fn awaited_by_agent(
        &self,
        session: u64,
        earlier: &VecDeque<EarlierCall>,
        call: &EarlierCall,
        previous: Option<&EarlierPrompt>,
    ) -> Option<EarlierCall> {
        let own = previous.map(|previous| previous.call);
        if call.is_subagent {
            return own.or_else(|| Some(self.agents.get(agent_key(session, None))?.call));
        }
        let own = own?;
        let is_finished_subagent = |other: &&EarlierCall| {
            other.is_subagent && other.agent_start >= own.start && other.last_seen() <= call.start
        };
        earlier.iter().filter(is_finished_subagent).max_by_key(|other| other.last_seen()).copied().or(Some(own))
    }

    /// Words for a prompt of which only counts are logged. Segments with one content share the shorter one's tokens,
    /// so a history that only grows is a single segment.
    fn words(&self, prompt: &EarlierPrompt, previous: Option<&EarlierPrompt>) -> (Vec<Segment>, Option<Assumption>) {
        let is_comparable =
            |other: &&EarlierPrompt| other.context.model == prompt.context.model && !other.words.is_empty();
        let previous = previous.filter(is_comparable);
        if let Some(previous) = previous.filter(|previous| prompt.extends(previous)) {
            return (
                lengthened(previous.words.clone(), prompt.input - previous.input),
                Some(Assumption::PromptExtendsPrevious),
            );
        }
        let (kept, assumed) = match prompt.context.history {
            History::Rewound(kept) if kept >= prompt.context.cached => (kept, Assumption::HistoryRewound),
            _ => (prompt.context.cached, Assumption::PrefixFromCachedTokens),
        };
        let cached = kept.min(prompt.input);
        // What was cached may include the previous answer.
        let source = previous.filter(|previous| previous.input + previous.output >= cached);
        let source =
            source.or_else(|| self.prompts.iter().rev().filter(is_comparable).find(|other| other.input >= cached));
        let shared = source.or(previous).map_or(0, |source| source.input.min(cached));
        let mut words = source.or(previous).map_or(Vec::new(), |source| leading(&source.words, shared));
        let rest = prompt.input - shared;
        if words.len() >= MAX_SEGMENTS {
            words = lengthened(words, rest);
        } else {
            words.push(Segment::words(ContentId::new(PROMPT_WORDS, prompt.call.id), rest, Role::User));
        }
        (words, (shared > 0).then_some(assumed))
    }
}

impl EarlierPrompt {
    /// A transcript is only appended to. So a smaller count of cached tokens is the provider's miss, unless the
    /// prompt has changed.
    fn extends(&self, previous: &EarlierPrompt) -> bool {
        self.context.history == History::Appended && self.input >= previous.input && self.change(previous).is_none()
    }

    /// Shows where the provider read less from its cache than it had stored a moment before.
    fn change(&self, previous: &EarlierPrompt) -> Option<Assumption> {
        let (read, stored) = (self.context.cached, previous.context.cached_after);
        let is_rewound = matches!(self.context.history, History::Rewound(_));
        let could_have_expired = self.call.start - previous.call.start >= CACHE_LIFETIME;
        let is_comparable = self.context.model == previous.context.model && !could_have_expired && !is_rewound;
        (is_comparable && read < stored).then_some(Assumption::PromptChanged { read, stored })
    }
}

/// Of the calls that had ended, the last that this prompt continues, or else the last. Calls that overlap are parallel.
fn awaited_by_times(earlier: &VecDeque<EarlierCall>, start: Nanos, text: &[Segment]) -> Option<EarlierCall> {
    let is_continued = |other: &EarlierCall| {
        let is_repeated =
            |(position, content)| text.get(position).is_some_and(|segment: &Segment| segment.content == content);
        other.last_message.is_some_and(is_repeated)
    };
    let ended = earlier.iter().filter(|other| other.last_seen() <= start);
    ended.max_by_key(|other| (is_continued(other), other.last_seen())).copied()
}

fn lengthened(mut words: Vec<Segment>, tokens: Tokens) -> Vec<Segment> {
    if let Some(last) = words.last_mut() {
        last.tokens += tokens;
    }
    words
}

fn remember<T>(latest: &mut VecDeque<T>, item: T) {
    if latest.len() == REMEMBERED_CALLS {
        latest.pop_front();
    }
    latest.push_back(item);
}
