//! The requests of one pass: a level's sessions, numbered, salted and split among shards.

use std::sync::Arc;

use super::{After, Level, Load, Request, Session, Sessions, synthetic};
use crate::model::{ContentId, Phase, Shard, Tokens, mix};
use crate::workload::{Prompt, Role, Segment, TextSource};

/// One repeat of one level.
#[derive(Clone)]
pub struct Pass {
    pub level: Level,
    /// The level's index in the run.
    pub ordinal: u32,
    pub repeat: u32,
    pub run_salt: u64,
    pub shard: Shard,
}

/// Offsets that keep the indexes of cooldown requests and of primers apart from the warm-up's, and from each other.
const FIRST_COOLDOWN: i64 = 1_000_000_000;
const FIRST_PRIMER: i64 = 2_000_000_000;

impl Pass {
    fn salt(&self, phase: Phase) -> u64 {
        mix(mix(mix(self.run_salt, self.ordinal.into()), self.repeat.into()), phase as u64)
    }

    pub fn sessions(&self, phase: Phase) -> Sessions {
        let shard = self.shard;
        let load = self.level.load;
        // A shard that has no users would otherwise filter an endless plan forever.
        if matches!(load, Load::Users(users) if shard.index >= users) {
            return Box::new(std::iter::empty());
        }
        let mut salter = Salter::new(self.salt(phase), self.level.recorded.is_some());
        let renumber = move |index: i64| match phase {
            Phase::Measured => index,
            Phase::Warmup => -1 - index,
            Phase::Cooldown | Phase::Abandoned => -1 - FIRST_COOLDOWN - index,
        };
        let is_in_shard = move |session: &Session| match (load, session.requests.first().and_then(|first| first.turn)) {
            (Load::Users(users), _) => shard.holds(session.number % u64::from(users)),
            (_, Some((conversation, _))) => shard.holds(conversation),
            _ => shard.holds(session.number),
        };
        let sessions = self.level.for_repeat(self.repeat).unsalted_sessions(phase);
        Box::new(sessions.filter(is_in_shard).map(move |mut session| {
            session.requests.retain(Request::is_sendable);
            for request in &mut session.requests {
                request.index = renumber(request.index);
                request.after = request.after.map(|after| After { index: renumber(after.index), ..after });
                salter.apply(request);
            }
            session
        }))
    }

    /// A request for each group that leaves just its prefix in the cache.
    pub fn primers(&self) -> Vec<Request> {
        let mut salter = Salter::new(self.salt(Phase::Measured), false);
        let mut primers = synthetic::primers(&self.level.workload);
        primers.retain(|primer| self.shard.holds(primer.index as u64));
        for primer in &mut primers {
            primer.index = -1 - FIRST_PRIMER - primer.index;
            salter.apply(primer);
        }
        primers
    }
}

/// Recorded text cannot be generated again with a salt, so this many salted words are put before it.
const SALT_WORDS: Tokens = 3;

/// Changes the words of prompts, so that none is cached from another pass.
struct Salter {
    salt: u64,
    salts_text: bool,
    /// The latest shared history with its salted copy, so that a conversation is salted once and stays shared.
    latest: Option<(Arc<[Segment]>, Prompt)>,
}

impl Salter {
    fn new(salt: u64, salts_text: bool) -> Salter {
        Salter { salt, salts_text, latest: None }
    }

    fn apply(&mut self, request: &mut Request) {
        request.answer = request.answer.map(|answer| answer.salted(self.salt));
        let prompt = std::mem::take(&mut request.prompt);
        let Some(history) = prompt.shared_history() else {
            request.prompt = self.salted(prompt.into_vec()).into();
            return;
        };
        let salted = match self.latest.take() {
            Some((latest, salted)) if Arc::ptr_eq(&latest, history) => salted,
            _ => Prompt::shared(self.salted(history.to_vec())),
        };
        let added_segments = salted.len() - history.len();
        request.prompt = salted.first_segments(prompt.len() + added_segments);
        self.latest = Some((history.clone(), salted));
    }

    fn salted(&self, mut segments: Vec<Segment>) -> Vec<Segment> {
        let is_text = |segment: &Segment| matches!(segment.source, TextSource::Text(_));
        // A chat template may write the tools before the first message or after it, so both are salted.
        for is_tools in [false, true].into_iter().filter(|_| self.salts_text) {
            let first = segments.iter().position(|segment| (segment.role == Role::Tools) == is_tools);
            if let Some(position) = first.filter(|position| is_text(&segments[*position])) {
                let role = segments[position].role;
                let role = if role.plain() == Role::System { role } else { Role::User };
                segments.insert(position, Segment::words(ContentId(0), SALT_WORDS, role));
            }
        }
        for segment in segments.iter_mut().filter(|segment| !is_text(segment)) {
            segment.content = segment.content.salted(self.salt);
        }
        segments
    }
}
