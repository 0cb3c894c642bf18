//! The plan: which requests a workload stands for, and when each is released. It is generated lazily, the same for
//! every engine.

mod arrivals;
mod draw;
mod history;
mod interleave;
mod lru;
mod recorded;
pub mod survey;
mod synthetic;

use std::fmt;
use std::sync::Arc;

pub use recorded::Recorded;

use crate::model::{ContentId, Phase, Shard, Tokens, mix};
use crate::text::{counted, figure};
use crate::time::Nanos;
use crate::workload::{Process, Role, Segment, Source, Workload, total_tokens};

const DEFAULT_DURATION: Nanos = Nanos::secs(60);

/// Keeps the seeds of repeats apart from those of phases, which are mixed with the phase's number.
const REPEAT_STREAM: u64 = 100;

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// Counts up from 0 in the window, and down from -1 outside it.
    pub index: i64,
    /// The conversation that it belongs to, and its place there.
    pub turn: Option<(u64, u32)>,
    /// The earliest release, from the start of its phase, or in a closed loop from its user's being free.
    pub at: Nanos,
    pub after: Option<After>,
    pub prompt: Vec<Segment>,
    pub output_tokens: Tokens,
    /// The id under which later prompts quote the engine's own answer.
    pub answer: Option<ContentId>,
    pub cancel_after: Option<Tokens>,
}

/// Holds a request back until another has ended, and a pause has passed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct After {
    pub index: i64,
    pub pause: Nanos,
}

impl Request {
    pub fn new(index: i64, prompt: Vec<Segment>, output_tokens: Tokens) -> Request {
        Request {
            index,
            turn: None,
            at: Nanos::ZERO,
            after: None,
            prompt,
            output_tokens,
            answer: None,
            cancel_after: None,
        }
    }

    pub fn input_tokens(&self) -> Tokens {
        total_tokens(&self.prompt)
    }

    fn is_sendable(&self) -> bool {
        self.output_tokens > 0 && self.prompt.iter().any(|segment| segment.tokens > 0)
    }
}

/// Requests that are handed out together: a single one, or a conversation.
#[derive(Clone, Debug, PartialEq)]
pub struct Session {
    /// In a closed loop, its place in the order in which users are dealt sessions.
    pub number: u64,
    pub requests: Vec<Request>,
    /// In a closed loop, the user's pause after it.
    pub think_time: Nanos,
}

pub type Sessions = Box<dyn Iterator<Item = Session> + Send>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    Users(u32),
    Rate(f64),
    Stages,
    Recorded,
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&match self {
            Load::Users(users) => counted(*users, "user"),
            Load::Rate(rate) => format!("{} req/s", figure(*rate)),
            Load::Stages => "rate in stages".into(),
            Load::Recorded => "as recorded".into(),
        })
    }
}

/// One workload at one load.
#[derive(Clone)]
pub struct Level {
    pub workload: Arc<Workload>,
    pub load: Load,
    pub recorded: Option<Arc<Recorded>>,
}

impl Level {
    /// A level for each value of the workload's sweep.
    pub fn sweep(workload: Workload, recorded: Option<Recorded>) -> Vec<Level> {
        let loads = match &workload.arrival {
            None => vec![Load::Recorded],
            Some(arrival) => match (&arrival.users, &arrival.rate) {
                (Some(users), _) => users.values().iter().copied().map(Load::Users).collect(),
                (_, Some(rates)) => rates.values().iter().copied().map(Load::Rate).collect(),
                _ => vec![Load::Stages],
            },
        };
        let (workload, recorded) = (Arc::new(workload), recorded.map(Arc::new));
        loads.into_iter().map(|load| Level { workload: workload.clone(), load, recorded: recorded.clone() }).collect()
    }

    pub fn label(&self) -> String {
        self.workload.name.as_ref().map_or_else(|| self.load.to_string(), |name| format!("{name}, {}", self.load))
    }

    /// The level as one of its repeats sends it. Each repeat draws its own arrivals and lengths, so that repeats are
    /// independent samples. The first uses the workload's seed itself.
    pub fn for_repeat(&self, repeat: u32) -> Level {
        if repeat == 0 {
            return self.clone();
        }
        let mut workload = Workload::clone(&self.workload);
        workload.seed = mix(mix(workload.seed, REPEAT_STREAM), repeat.into());
        Level { workload: Arc::new(workload), ..self.clone() }
    }

    /// How long requests are started for. None where the window ends with its last request.
    pub fn duration(&self) -> Option<Nanos> {
        let Workload { window, arrival, .. } = &*self.workload;
        let stages =
            arrival.iter().flat_map(|arrival| &arrival.stages).map(|stage| stage.duration.0).reduce(|a, b| a + b);
        let endless = window.requests.is_none() && self.recorded.is_none();
        window.duration.map(|duration| duration.0).or(stages).or(endless.then_some(DEFAULT_DURATION))
    }

    /// Whether its requests may all have been sent before its duration is over.
    pub fn can_run_out(&self) -> bool {
        self.recorded.is_some() || self.workload.window.requests.is_some()
    }

    /// How long after the start this user of a closed loop begins.
    pub fn stagger(&self, user: u32) -> Nanos {
        match (self.load, self.workload.arrival.as_ref().and_then(|arrival| arrival.stagger)) {
            (Load::Users(users), Some(span)) => span.0.times(f64::from(user) / f64::from(users)),
            _ => Nanos::ZERO,
        }
    }

    /// Every session of a phase, unsalted, with recorded rows that cannot be sent still among them.
    fn unsalted(&self, phase: Phase) -> Sessions {
        let seed = if phase == Phase::Measured { self.workload.seed } else { mix(self.workload.seed, phase as u64) };
        let sessions = match &self.recorded {
            Some(recorded) => recorded.sessions(&self.workload, self.load),
            None => synthetic::sessions(self.workload.clone(), seed),
        };
        let mut sessions = draw::with_user_behaviour(self.workload.clone(), seed, sessions);
        if let (Some(arrival), Load::Rate(_) | Load::Stages) = (&self.workload.arrival, self.load) {
            debug_assert_ne!(arrival.process(), Process::Closed);
            sessions =
                Box::new(sessions.zip(arrivals::times(arrival, self.load, seed, phase)).map(|(mut session, time)| {
                    session.requests.iter_mut().for_each(|request| request.at = time);
                    session
                }));
        }
        let (span, count) = match phase {
            Phase::Warmup => (Some(self.workload.window.warmup.0), None),
            Phase::Measured => (self.duration(), self.workload.window.requests),
            Phase::Cooldown | Phase::Abandoned => (None, None),
        };
        let (span, mut left) = (span.unwrap_or(Nanos::NEVER), count.unwrap_or(u64::MAX));
        Box::new(sessions.map_while(move |mut session| {
            session.requests.retain(|request| {
                let is_inside = left > 0;
                left -= u64::from(is_inside && request.is_sendable());
                is_inside
            });
            (session.requests.first()?.at < span).then_some(session)
        }))
    }
}

/// One repeat of one level.
#[derive(Clone)]
pub struct Pass {
    pub level: Level,
    /// The level's place in the run.
    pub ordinal: u32,
    pub repeat: u32,
    pub run_salt: u64,
    pub shard: Shard,
}

/// Apart from the window's indexes and from each other's.
const FIRST_COOLDOWN: i64 = 1_000_000_000;
const FIRST_PRIMER: i64 = 2_000_000_000;

impl Pass {
    fn salt(&self, phase: Phase) -> u64 {
        mix(mix(mix(self.run_salt, self.ordinal.into()), self.repeat.into()), phase as u64)
    }

    pub fn sessions(&self, phase: Phase) -> Sessions {
        let (salt, shard, load) = (self.salt(phase), self.shard, self.level.load);
        // A shard without users would search an endless plan for a session of its own.
        if matches!(load, Load::Users(users) if shard.index >= users) {
            return Box::new(std::iter::empty());
        }
        let salts_text = self.level.recorded.is_some();
        let renumber = move |index: i64| match phase {
            Phase::Measured => index,
            Phase::Warmup => -1 - index,
            Phase::Cooldown | Phase::Abandoned => -1 - FIRST_COOLDOWN - index,
        };
        let ours = move |session: &Session| match (load, session.requests.first().and_then(|first| first.turn)) {
            (Load::Users(users), _) => shard.holds(session.number % u64::from(users)),
            (_, Some((conversation, _))) => shard.holds(conversation),
            _ => shard.holds(session.number),
        };
        Box::new(self.level.for_repeat(self.repeat).unsalted(phase).filter(ours).map(move |mut session| {
            session.requests.retain(Request::is_sendable);
            for request in &mut session.requests {
                request.index = renumber(request.index);
                request.after = request.after.map(|after| After { index: renumber(after.index), ..after });
                apply_salt(request, salt, salts_text);
            }
            session
        }))
    }

    /// A request for each group that leaves just its prefix in the cache.
    pub fn primers(&self) -> Vec<Request> {
        let primers =
            synthetic::primers(&self.level.workload).into_iter().filter(|primer| self.shard.holds(primer.index as u64));
        let salted = |mut primer: Request| {
            primer.index = -1 - FIRST_PRIMER - primer.index;
            apply_salt(&mut primer, self.salt(Phase::Measured), false);
            primer
        };
        primers.map(salted).collect()
    }
}

/// Recorded text cannot be drawn anew, so a few words go ahead of it, the same for all of a pass.
const SALT_WORDS: Tokens = 3;

fn apply_salt(request: &mut Request, salt: u64, salts_text: bool) {
    let is_text = |segment: &Segment| matches!(segment.source, Source::Text(_));
    if let Some(first) = request.prompt.first().filter(|first| salts_text && is_text(first)) {
        let role = if first.role == Role::System { Role::System } else { Role::User };
        request.prompt.insert(0, Segment::words(ContentId(0), SALT_WORDS, role));
    }
    for segment in request.prompt.iter_mut().filter(|segment| !is_text(segment)) {
        segment.content = segment.content.salted(salt);
    }
    request.answer = request.answer.map(|answer| answer.salted(salt));
}

#[cfg(test)]
mod tests;
