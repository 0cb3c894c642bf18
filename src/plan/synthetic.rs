//! Sessions generated from a workload's distributions.

use std::sync::Arc;

use rand::RngExt;
use rand_distr::Zipf;

use super::random::{self, Purpose, generator};
use super::{After, Request, Session, Sessions};
use crate::model::{ContentId, Tokens};
use crate::time::Nanos;
use crate::workload::{Conversation, History, Length, Popularity, Prompt, Role, Segment, TextSource, Workload};

/// Families of content ids.
const GROUP: u64 = 1;
const MESSAGE: u64 = 2;
const HEAD: u64 = 3;
const ANSWER: u64 = 4;
const SYSTEM: u64 = 5;
const TOOLS: u64 = 8;

/// The tokens of tool definitions are shared out among tools of at least this size, and at most this many.
const MIN_TOOL_TOKENS: Tokens = 300;
const MAX_TOOLS: Tokens = 10;

pub fn sessions(workload: Arc<Workload>, seed: u64) -> Sessions {
    let mut next_index = 0;
    Box::new((0..).map(move |number| {
        let mut builder =
            SessionBuilder { workload: &workload, seed, number, first_index: next_index, requests: Vec::new() };
        match &workload.conversation {
            Some(conversation) => builder.conversation(conversation),
            None => builder.single_request(),
        }
        next_index += builder.requests.len() as i64;
        Session { number, requests: builder.requests, think_time: Nanos::ZERO }
    }))
}

/// An engine never reuses a prompt's last token, so each primer has a few beyond its prefix.
pub fn primers(workload: &Workload) -> Vec<Request> {
    const EXTRA_TOKENS: Tokens = 16;
    let Some(tokens) = workload.prefix.tokens.filter(|tokens| workload.prefix.prime && *tokens > 0) else {
        return Vec::new();
    };
    let longest =
        workload.lengths.as_ref().and_then(|lengths| lengths.input.as_ref()).map_or(tokens, |input| input.max);
    let primer = |group: u32| {
        let prefix = Segment::words(ContentId::new(GROUP, group.into()), tokens, Role::User);
        let extra = Segment::unique_words(ContentId::new(HEAD, group.into()), EXTRA_TOKENS.min(longest - tokens));
        Request::new(group.into(), vec![prefix, extra].into(), 1)
    };
    (0..workload.prefix.groups).map(primer).collect()
}

struct SessionBuilder<'a> {
    workload: &'a Workload,
    seed: u64,
    number: u64,
    first_index: i64,
    requests: Vec<Request>,
}

impl SessionBuilder<'_> {
    /// The index of the request being made.
    fn index(&self) -> u64 {
        self.first_index as u64 + self.requests.len() as u64
    }

    fn sample(&self, length: Option<&Length>, purpose: Purpose) -> Tokens {
        length.map_or(1, |length| random::sample_length(length, &mut generator(self.seed, purpose, self.index())))
    }

    fn input_length(&self) -> Option<&Length> {
        self.workload.lengths.as_ref()?.input.as_ref()
    }

    fn output(&self) -> Tokens {
        self.sample(self.workload.lengths.as_ref().map(|lengths| &lengths.output), Purpose::Output)
    }

    fn group(&self) -> u64 {
        let prefix = &self.workload.prefix;
        match (prefix.popularity, Zipf::new(f64::from(prefix.groups), prefix.exponent)) {
            (Popularity::Zipf, Ok(zipf)) => generator(self.seed, Purpose::Group, self.number).sample(zipf) as u64 - 1,
            _ => self.number % u64::from(prefix.groups),
        }
    }

    /// Words that are new in this request. Their ids are numbered after the groups', so their first word differs from
    /// that of every group's prefix.
    fn own_segment(&self, family: u64, tokens: Tokens, source: TextSource) -> Segment {
        let content = ContentId::new(family, u64::from(self.workload.prefix.groups) + self.index());
        Segment { content, tokens, role: Role::User, source }
    }

    /// A session's first user message. `own_source` says whether later prompts will repeat it.
    fn first_message(&self, own_source: TextSource) -> Vec<Segment> {
        let Workload { prefix, prompts, .. } = self.workload;
        if let Some(text) = prompts.texts.get(self.number as usize % prompts.texts.len().max(1)) {
            return vec![Segment::text(text.clone(), Role::User)];
        }
        let input = self.sample(self.input_length(), Purpose::Input);
        let head = prefix.unique_head.min(input);
        let shared = prefix.tokens.unwrap_or((f64::from(input) * prefix.ratio).round() as Tokens).min(input - head);
        let segments = [
            self.own_segment(HEAD, head, own_source.clone()),
            Segment::words(ContentId::new(GROUP, self.group()), shared, Role::User),
            self.own_segment(MESSAGE, input - head - shared, own_source),
        ];
        segments.into_iter().filter(|segment| segment.tokens > 0).collect()
    }

    fn single_request(&mut self) {
        let prompt = self.first_message(TextSource::UniqueWords).into();
        self.requests.push(Request::new(self.first_index, prompt, self.output()));
    }

    fn conversation(&mut self, conversation: &Conversation) {
        let system = Segment::words(ContentId::new(SYSTEM, self.group()), conversation.system, Role::System);
        let mut start = vec![system];
        start.extend(self.tools(conversation.tools));
        start.retain(|segment| segment.tokens > 0);
        let turns = self.sample(Some(&conversation.turns), Purpose::Turns);
        let mut main = Transcript::new([start.clone(), self.first_message(TextSource::Words)].concat());
        let first = self.turn(conversation, &mut main, None);
        // A request can wait for only one other, so the second turn waits for the sub-agent with the most output.
        let subagents = (0..conversation.subagents).map(|_| self.subagent(conversation, start.clone(), first));
        let awaited = subagents.max().map_or(first, |(_, last)| last);
        self.later_turns(conversation, &mut main, turns - 1, awaited);
        self.set_prompts(main);
    }

    fn tools(&self, tokens: Tokens) -> impl Iterator<Item = Segment> {
        let count = (tokens / MIN_TOOL_TOKENS).clamp(1, MAX_TOOLS);
        (0..count).map(move |tool| {
            let content = ContentId::new(TOOLS, self.group() * u64::from(MAX_TOOLS) + u64::from(tool));
            Segment::words(content, (tokens + tool) / count, Role::Tools)
        })
    }

    /// Adds a sub-agent's turns. Returns their output tokens in total, and the index of the last.
    fn subagent(&mut self, conversation: &Conversation, start: Vec<Segment>, after: i64) -> (u64, i64) {
        let first_position = self.requests.len();
        let turns = self.sample(Some(&conversation.subagent_turns), Purpose::Turns);
        let mut transcript = Transcript::new(start);
        let last = self.later_turns(conversation, &mut transcript, turns, after);
        self.set_prompts(transcript);
        let output = self.requests[first_position..].iter().map(|request| u64::from(request.output_tokens)).sum();
        (output, last)
    }

    /// Adds turns that each start with a new user message or a tool's result. Returns the index of the last.
    fn later_turns(&mut self, conversation: &Conversation, transcript: &mut Transcript, turns: u32, after: i64) -> i64 {
        let mut previous = after;
        for _ in 0..turns {
            let tokens = self.sample(conversation.followup.as_ref().or(self.input_length()), Purpose::Input);
            let follows_call = transcript.segments.last().is_some_and(|last| last.role == Role::ToolCall);
            let role = if follows_call { Role::ToolResult } else { Role::User };
            transcript.segments.push(Segment { role, ..self.own_segment(MESSAGE, tokens, TextSource::Words) });
            previous = self.turn(conversation, transcript, Some(previous));
        }
        previous
    }

    /// Adds a request whose prompt is the transcript so far, and appends its answer to that. Returns its index.
    fn turn(&mut self, conversation: &Conversation, transcript: &mut Transcript, after: Option<i64>) -> i64 {
        let index = self.index() as i64;
        let output = self.output();
        let pause = conversation.think_time.quantile(generator(self.seed, Purpose::TurnPause, self.index()).random());
        let is_live = conversation.history == History::Live;
        let answer = self.own_segment(ANSWER, output, if is_live { TextSource::LiveAnswer } else { TextSource::Words });
        transcript.turns.push((self.requests.len(), transcript.segments.len()));
        self.requests.push(Request {
            turn: Some((self.number, self.requests.len() as u32)),
            after: after.map(|index| After { index, pause }),
            answer: is_live.then_some(answer.content),
            ..Request::new(index, Prompt::default(), output)
        });
        let role = if conversation.tools > 0 && !is_live { Role::ToolCall } else { Role::Assistant };
        transcript.segments.push(Segment { role, ..answer });
        index
    }

    /// Gives each turn of a finished transcript its prompt. They all share one copy of the segments.
    fn set_prompts(&mut self, transcript: Transcript) {
        let history = Prompt::shared(transcript.segments);
        for (position, segments) in transcript.turns {
            self.requests[position].prompt = history.first_segments(segments);
        }
    }
}

/// The messages of the main conversation, or of one sub-agent.
struct Transcript {
    segments: Vec<Segment>,
    /// Each turn's position in the session, with the number of segments in its prompt.
    turns: Vec<(usize, usize)>,
}

impl Transcript {
    fn new(segments: Vec<Segment>) -> Transcript {
        Transcript { segments, turns: Vec::new() }
    }
}
