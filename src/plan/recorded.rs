//! Sessions from a recording: linked into conversations, sliced, sampled, paced and scaled.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use rand::RngExt;

use super::history::LiveHistory;
use super::mend::Mender;
use super::random::{Purpose, generator};
use super::{After, Load, Request, Session, Sessions};
use crate::error::{Error, Result};
use crate::model::{CacheBreak, ContentId, FollowUp, Reading, Skipped, Tokens, Unsent, mix};
use crate::text::{figure, percent};
use crate::time::Nanos;
use crate::workload::recording::{Breaks, Detail, ReadResult, ReadResults, Recording, Row, Settings, Tally};
use crate::workload::{History, Prompt, Segment, TextSource, Workload, total_tokens};

const TAIL: u64 = 6;

/// A recording, with the workload's slice, sample, pace and scale applied.
#[derive(Clone)]
pub struct Recorded {
    recording: Arc<Recording>,
    settings: Settings,
    seed: u64,
    speed: f64,
    /// The factor by which `recording.fit` scales lengths, on top of the configured scales.
    fit_scale: f64,
    /// Shared by all passes over the file. It holds the problems of the one that read furthest.
    read_problems: Arc<Mutex<ReadProblems>>,
}

#[derive(Clone, Default)]
pub struct ReadProblems {
    pub skipped: Skipped,
    pub unsent: Unsent,
    /// Why the file could not be read to its end.
    pub broken: Option<String>,
}

impl Recorded {
    pub fn new(recording: Recording, settings: &Settings, seed: u64) -> Result<Recorded> {
        let mut recorded = Recorded {
            recording: Arc::new(recording),
            settings: settings.clone(),
            seed,
            speed: if let [speed] = settings.speeds() { *speed } else { 1.0 },
            fit_scale: 1.0,
            read_problems: Arc::default(),
        };
        let is_sliced = settings.from.0 > Nanos::ZERO || settings.until.is_some() || settings.max_idle.is_some();
        if !recorded.reading().has_times && (is_sliced || settings.speed.is_some() || settings.rate.is_some()) {
            let error = Error::input(format!("{} has no times to slice or to speed up", settings.path.display()));
            return Err(error.help("set its pace with arrival.rate, and its size with window.requests"));
        }
        let first = recorded.sendable_requests().next();
        let Some(first) = first else {
            let ReadProblems { skipped, broken, .. } = recorded.read_problems();
            if let Some(cause) = broken.or(skipped.sentences().next()) {
                return Err(Error::input(format!("no request of {} can be sent: {cause}", settings.path.display())));
            }
            let error = Error::input(format!("no request of {} is left to send", settings.path.display()));
            return Err(error.help("widen recording.from and recording.until, or raise recording.sample"));
        };
        if recorded.is_mended() && !recorded.has_break_to_mend() {
            let error = Error::input(format!("{} has no cache break that can be mended", settings.path.display()));
            return Err(error.help("`abreast inspect` lists its breaks; leave recording.breaks out to replay it"));
        }
        if let Some(rate) = settings.rate {
            let sendable = recorded.sendable_requests();
            let (gaps, last) = sendable.enumerate().last().map_or((0, first.at), |(gaps, last)| (gaps, last.at));
            if last == first.at {
                let error = Error::input("all recorded requests arrive at one moment, so no speed gives them a rate");
                return Err(error.help("use arrival.rate in place of recording.rate"));
            }
            recorded.speed = rate * (last - first.at).as_secs() / gaps as f64;
        }
        Ok(recorded)
    }

    pub fn reading(&self) -> Reading {
        self.recording.reading
    }

    /// The speed of a level that has none of its own.
    pub fn speed(&self) -> f64 {
        self.speed
    }

    pub fn is_streamed(&self) -> bool {
        self.recording.is_streamed()
    }

    pub fn is_mended(&self) -> bool {
        self.settings.breaks == Breaks::Mend
    }

    fn has_break_to_mend(&self) -> bool {
        let mut requests = self.requests();
        while !requests.state.mender.has_mended && requests.next().is_some() {}
        requests.state.mender.has_mended
    }

    pub fn read_problems(&self) -> ReadProblems {
        self.read_problems.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// What was assumed, and the recorded latencies, over the rows that were read.
    pub fn tally(&self) -> Tally {
        self.recording.tally()
    }

    pub fn length_scale(&self) -> f64 {
        self.settings.length_scale.unwrap_or(1.0) * self.fit_scale
    }

    fn output_scale(&self) -> f64 {
        self.settings.output_scale.or(self.settings.length_scale).unwrap_or(1.0) * self.fit_scale
    }

    /// The same, with every length multiplied by `scale`.
    pub fn fitted(&self, scale: f64) -> Recorded {
        Recorded { fit_scale: self.fit_scale * scale, ..self.clone() }
    }

    /// All of the slice, in recorded order.
    pub fn sendable_requests(&self) -> impl Iterator<Item = Request> + use<> {
        self.requests().filter(Request::is_sendable)
    }

    /// How what is sent differs from what was recorded. The speed is left out where it is the load, which has its label.
    pub fn changes(&self, load: Load) -> Vec<String> {
        let Settings { from, until, sample, max_idle, .. } = &self.settings;
        let end = until.map_or("the end".into(), |until| until.0.to_string());
        let input = self.length_scale();
        let output = self.output_scale();
        let changes = [
            (from.0 > Nanos::ZERO || until.is_some()).then(|| format!("the slice from {} to {end}", from.0)),
            sample.map(|share| format!("{} of sessions", percent(share))),
            max_idle.map(|idle| format!("idle gaps cut to {}", idle.0)),
            (self.speed != 1.0 && load.speed().is_none()).then(|| format!("{}× speed", figure(self.speed))),
            self.is_mended().then(|| "cache breaks mended".to_owned()),
            (input != 1.0 || output != 1.0).then(|| {
                let why = if self.fit_scale == 1.0 { "" } else { ", which fits every engine" };
                format!("lengths ×{} in and ×{} out{why}", figure(input), figure(output))
            }),
        ];
        changes.into_iter().flatten().collect()
    }

    fn requests(&self) -> RecordedRequests {
        RecordedRequests { entries: self.recording.entries(), recorded: self.clone(), state: ReadState::default() }
    }

    /// The requests, with the workload's think time and kind of history.
    fn turns(&self, workload: Arc<Workload>) -> impl Iterator<Item = Request> + Send + use<> {
        let mut live = (workload.history() == History::Live).then(LiveHistory::default);
        self.requests().map(move |mut request| {
            if let (Some(after), Some(conversation)) = (&mut request.after, &workload.conversation) {
                let quantile = generator(workload.seed, Purpose::TurnPause, request.index as u64).random();
                let drawn = conversation.think_time.quantile(quantile);
                after.pause = if drawn > Nanos::ZERO { drawn } else { after.pause };
            }
            if let Some(live) = &mut live {
                live.rewrite(&mut request);
            }
            request
        })
    }

    pub(super) fn sessions(&self, workload: &Arc<Workload>, load: Load) -> Sessions {
        let as_session = |(request, number)| Session { number, requests: vec![request], think_time: Nanos::ZERO };
        let paced = Recorded { speed: load.speed().unwrap_or(self.speed), ..self.clone() };
        let requests = paced.turns(workload.clone());
        if load.is_recorded() {
            return Box::new(requests.zip(0..).map(as_session));
        }
        // Under an arrival process, a session is a whole conversation. A streamed file is not regrouped, so each
        // conversation's turns must be adjacent in it.
        let requests = requests.map(|request| Request { at: Nanos::ZERO, ..request });
        let requests: Box<dyn Iterator<Item = Request> + Send> = if self.is_streamed() {
            Box::new(requests)
        } else {
            let mut all: Vec<Request> = requests.collect();
            let mut first_indexes = HashMap::new();
            all.sort_by_cached_key(|request| {
                request
                    .turn
                    .map_or(request.index, |(session, _)| *first_indexes.entry(session).or_insert(request.index))
            });
            Box::new(all.into_iter())
        };
        let mut requests = requests.peekable();
        Box::new((0..).map_while(move |number| {
            // Rows that cannot be sent join a session so that they are counted. They get no arrival time of their own.
            let mut taken: Vec<Request> = std::iter::from_fn(|| requests.next_if(|next| !next.is_sendable())).collect();
            let first = requests.next()?;
            let conversation = first.turn.map(|(conversation, _)| conversation);
            let belongs =
                |next: &Request| !next.is_sendable() || next.turn.is_some_and(|(other, _)| Some(other) == conversation);
            taken.insert(0, first);
            taken.extend(std::iter::from_fn(|| requests.next_if(belongs)));
            Some(Session { number, requests: taken, think_time: Nanos::ZERO })
        }))
    }
}

struct RecordedRequests {
    entries: ReadResults,
    recorded: Recorded,
    state: ReadState,
}

#[derive(Default)]
struct ReadState {
    origin: Option<Nanos>,
    rows: u64,
    next_index: i64,
    /// The last kept row's time in the slice, as recorded and with idle gaps cut.
    last_times: (Nanos, Nanos),
    /// The latest turn for each row id, and for each session id.
    by_id: HashMap<u64, TurnLink>,
    by_session: HashMap<u64, TurnLink>,
    conversations: u64,
    mender: Mender,
    read_problems: ReadProblems,
}

#[derive(Clone, Copy)]
struct TurnLink {
    conversation: u64,
    /// None where that row was not kept.
    index: Option<i64>,
    turns: u32,
}

impl Iterator for RecordedRequests {
    type Item = Request;

    fn next(&mut self) -> Option<Request> {
        loop {
            let row = match self.entries.next()? {
                ReadResult::Row(row) => row,
                ReadResult::Invalid(invalid_row) => {
                    self.state.read_problems.skipped.add(invalid_row);
                    continue;
                }
                ReadResult::Fatal(error) => {
                    self.state.read_problems.broken = Some(error.to_string());
                    return None;
                }
            };
            let Settings { from, until, sample, .. } = self.recorded.settings;
            let time = row.time - *self.state.origin.get_or_insert(row.time);
            if until.is_some_and(|until| time >= until.0) {
                return None;
            }
            self.state.rows += 1;
            let link = row.detail.as_deref().and_then(|detail| self.state.earlier(detail));
            let sampling_key = link.map_or(!self.state.rows, |link| link.conversation);
            let sampled =
                sample.is_none_or(|share| (mix(self.recorded.seed, sampling_key) as f64) < share * u64::MAX as f64);
            let kept = time >= from.0 && sampled;
            if let Some((detail, link)) = row.detail.as_deref().zip(link) {
                let index = (kept && row.unsendable().is_none()).then_some(self.state.next_index).or(link.index);
                self.state.remember(detail, TurnLink { index, turns: link.turns + u32::from(kept), ..link });
            }
            if kept {
                return Some(self.request(row, time - from.0, link));
            }
        }
    }
}

impl ReadState {
    /// The turn that a row continues, or a new conversation. None if the row has neither an id nor a session.
    fn earlier(&mut self, detail: &Detail) -> Option<TurnLink> {
        detail.id.or(detail.session)?;
        let parent = detail.parent.and_then(|parent| self.by_id.get(&parent)).copied();
        let session = detail.session.and_then(|session| self.by_session.get(&session)).copied();
        Some(match (session, parent) {
            (Some(session), parent) if detail.id.is_some() => {
                TurnLink { index: parent.and_then(|parent| parent.index), ..session }
            }
            (Some(link), _) | (None, Some(link)) => link,
            (None, None) => {
                self.conversations += 1;
                TurnLink { conversation: self.conversations - 1, index: None, turns: 0 }
            }
        })
    }

    fn remember(&mut self, detail: &Detail, link: TurnLink) {
        self.by_id.extend(detail.id.map(|id| (id, link)));
        self.by_session.extend(detail.session.map(|session| (session, link)));
    }
}

impl RecordedRequests {
    fn request(&mut self, row: Row, time: Nanos, link: Option<TurnLink>) -> Request {
        let RecordedRequests { recorded, state, .. } = self;
        let capped = |gap: Nanos| recorded.settings.max_idle.map_or(gap, |max_idle| gap.min(max_idle.0));
        let paced = |time: Nanos| if recorded.speed == 1.0 { time } else { time.times(1.0 / recorded.speed) };
        state.last_times = (time, state.last_times.1 + capped(time - state.last_times.0));
        if let Some(invalid_row) = row.unsendable() {
            state.read_problems.skipped.add(invalid_row);
        }
        if let Some(detail) = &row.detail {
            state.read_problems.unsent.add_request(&detail.unsent);
        }
        let index = state.next_index;
        state.next_index += 1;
        let awaited = link.and_then(|link| link.index);
        // A turn that opens the slice has nothing cached to lose.
        let mut follow_up =
            row.detail.as_ref().and_then(|detail| detail.follow_up.clone()).filter(|_| awaited.is_some());
        let mut prompt = full_prompt(&row, index);
        if let Some(key) = row.detail.as_ref().and_then(|detail| detail.turn_key).filter(|_| recorded.is_mended()) {
            prompt = state.mender.mend(key, &mut follow_up, prompt);
        }
        let scale = recorded.length_scale();
        if scale != 1.0 {
            prompt = scaled_prompt(prompt.into_vec(), scale);
            follow_up = follow_up.map(|follow_up| Arc::new(scaled_follow_up(&follow_up, scale)));
        }
        let output = scaled(row.output, recorded.output_scale()).max(row.output.min(1));
        let pause = row.detail.and_then(|detail| detail.pause).unwrap_or_default();
        Request {
            turn: link.map(|link| (link.conversation, link.turns)),
            at: paced(state.last_times.1),
            after: awaited.map(|index| After { index, pause: paced(capped(pause)) }),
            follow_up,
            ..Request::new(index, prompt, output)
        }
    }
}

/// What the recording tells of a row's prompt, filled up to its length with unique words.
fn full_prompt(row: &Row, index: i64) -> Prompt {
    let known = row.segments();
    let unknown_tokens = row.input.saturating_sub(total_tokens(&known));
    if unknown_tokens == 0 {
        return known;
    }
    let mut segments = known.into_vec();
    segments.push(Segment::unique_words(ContentId::new(TAIL, index as u64), unknown_tokens));
    segments.into()
}

impl Drop for RecordedRequests {
    fn drop(&mut self) {
        let mut shared = self.recorded.read_problems.lock().unwrap_or_else(PoisonError::into_inner);
        let found = std::mem::take(&mut self.state.read_problems);
        if found.skipped.rows() > shared.skipped.rows() {
            shared.skipped = found.skipped;
        }
        if found.unsent.parts() > shared.unsent.parts() {
            shared.unsent = found.unsent;
        }
        shared.broken = found.broken.or(shared.broken.take());
    }
}

fn scaled(tokens: Tokens, scale: f64) -> Tokens {
    (f64::from(tokens) * scale).round() as Tokens
}

/// The recorded engine's times and misses were for the recorded lengths, so they are left out.
fn scaled_follow_up(follow_up: &FollowUp, scale: f64) -> FollowUp {
    let scaled_break = |found: &CacheBreak| CacheBreak {
        position: scaled(found.position, scale),
        repeated_tokens: scaled(found.repeated_tokens, scale),
        lost_tokens: scaled(found.lost_tokens, scale),
        lost_ms: None,
        ..found.clone()
    };
    let cache_break = follow_up.cache_break.as_ref().map(scaled_break);
    FollowUp { previous: follow_up.previous, cache_break, missed_tokens: None }
}

/// Scales each segment's end offset and not its length, so that rounding errors do not accumulate and shared prefixes
/// stay shared. Literal text can only be shortened, and keeps at least one token so that no message disappears.
fn scaled_prompt(mut prompt: Vec<Segment>, scale: f64) -> Prompt {
    let mut end: Tokens = 0;
    let mut scaled_end: Tokens = 0;
    let last = prompt.len().saturating_sub(1);
    for (position, segment) in prompt.iter_mut().enumerate() {
        end = end.saturating_add(segment.tokens);
        let min_tokens = Tokens::from(!segment.is_exact() || (position == last && scaled_end == 0));
        segment.tokens = scaled(end, scale).saturating_sub(scaled_end).max(min_tokens);
        scaled_end = scaled_end.saturating_add(segment.tokens);
        if let TextSource::Text(text) = &mut segment.source {
            let kept = text.ceil_char_boundary((text.len() as f64 * scale).ceil() as usize);
            *text = Arc::new(text[..kept].to_owned());
        }
    }
    prompt.retain(|segment| segment.tokens > 0);
    prompt.shrink_to_fit();
    prompt.into()
}
