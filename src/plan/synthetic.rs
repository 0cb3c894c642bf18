//! Sessions made up from a workload's distributions.

use std::sync::Arc;

use rand::RngExt;
use rand_distr::Zipf;

use super::draw::{self, Purpose, stream};
use super::{After, Request, Session, Sessions};
use crate::model::{ContentId, Tokens};
use crate::time::Nanos;
use crate::workload::{Conversation, History, Length, Popularity, Role, Segment, Source, Workload};

/// Families of content ids.
const GROUP: u64 = 1;
const OWN: u64 = 2;
const HEAD: u64 = 3;
const ANSWER: u64 = 4;
const SYSTEM: u64 = 5;

pub fn sessions(workload: Arc<Workload>, seed: u64) -> Sessions {
    let mut next_index = 0;
    Box::new((0..).map(move |number| {
        let mut maker = Maker { workload: &workload, seed, number, first_index: next_index, requests: Vec::new() };
        match &workload.conversation {
            Some(conversation) => maker.conversation(conversation),
            None => maker.requests.push(Request::new(next_index, maker.opening(Source::Lone), maker.output())),
        }
        next_index += maker.requests.len() as i64;
        Session { number, requests: maker.requests, think_time: Nanos::ZERO }
    }))
}

/// An engine never reuses a prompt's last token, so each primer has a few beyond its prefix.
pub fn primers(workload: &Workload) -> Vec<Request> {
    const BEYOND: Tokens = 16;
    let Some(tokens) = workload.prefix.tokens.filter(|tokens| workload.prefix.prime && *tokens > 0) else {
        return Vec::new();
    };
    let longest =
        workload.lengths.as_ref().and_then(|lengths| lengths.input.as_ref()).map_or(tokens, |input| input.max);
    let primer = |group: u32| {
        let prefix = Segment::words(ContentId::new(GROUP, group.into()), tokens, Role::User);
        let beyond = Segment::lone(ContentId::new(HEAD, group.into()), BEYOND.min(longest - tokens));
        Request::new(group.into(), vec![prefix, beyond], 1)
    };
    (0..workload.prefix.groups).map(primer).collect()
}

struct Maker<'a> {
    workload: &'a Workload,
    seed: u64,
    number: u64,
    first_index: i64,
    requests: Vec<Request>,
}

impl Maker<'_> {
    /// The index of the request being made.
    fn index(&self) -> u64 {
        self.first_index as u64 + self.requests.len() as u64
    }

    fn draw(&self, length: Option<&Length>, purpose: Purpose) -> Tokens {
        length.map_or(1, |length| draw::length(length, &mut stream(self.seed, purpose, self.index())))
    }

    fn input_length(&self) -> Option<&Length> {
        self.workload.lengths.as_ref()?.input.as_ref()
    }

    fn output(&self) -> Tokens {
        self.draw(self.workload.lengths.as_ref().map(|lengths| &lengths.output), Purpose::Output)
    }

    fn group(&self) -> u64 {
        let prefix = &self.workload.prefix;
        match (prefix.popularity, Zipf::new(f64::from(prefix.groups), prefix.exponent)) {
            (Popularity::Zipf, Ok(zipf)) => stream(self.seed, Purpose::Group, self.number).sample(zipf) as u64 - 1,
            _ => self.number % u64::from(prefix.groups),
        }
    }

    /// Words of this request's own. They are numbered after the groups, so that they start unlike any of those.
    fn own(&self, family: u64, tokens: Tokens, source: Source) -> Segment {
        let content = ContentId::new(family, u64::from(self.workload.prefix.groups) + self.index());
        Segment { content, tokens, role: Role::User, source }
    }

    /// A session's first user message. `own_source` says whether later prompts will repeat it.
    fn opening(&self, own_source: Source) -> Vec<Segment> {
        let Workload { prefix, prompts, .. } = self.workload;
        if let Some(text) = prompts.texts.get(self.number as usize % prompts.texts.len().max(1)) {
            return vec![Segment::text(text.clone(), Role::User)];
        }
        let input = self.draw(self.input_length(), Purpose::Input);
        let head = prefix.unique_head.min(input);
        let shared = prefix.tokens.unwrap_or((f64::from(input) * prefix.ratio).round() as Tokens).min(input - head);
        let segments = [
            self.own(HEAD, head, own_source.clone()),
            Segment::words(ContentId::new(GROUP, self.group()), shared, Role::User),
            self.own(OWN, input - head - shared, own_source),
        ];
        segments.into_iter().filter(|segment| segment.tokens > 0).collect()
    }

    fn conversation(&mut self, conversation: &Conversation) {
        let system = Segment::words(ContentId::new(SYSTEM, self.group()), conversation.system, Role::System);
        let start = if system.tokens > 0 { vec![system] } else { Vec::new() };
        let turns = self.draw(Some(&conversation.turns), Purpose::Turns);
        let mut history = [start.clone(), self.opening(Source::Words)].concat();
        let first = self.turn(conversation, &mut history, None);
        // A request waits for one other, so the next turn waits for the sub-agent with the most to write.
        let subagents = (0..conversation.subagents).map(|_| {
            let (before, mut history) = (self.requests.len(), start.clone());
            let turns = self.draw(Some(&conversation.subagent_turns), Purpose::Turns);
            let last = self.later_turns(conversation, &mut history, turns, first);
            (self.requests[before..].iter().map(|request| u64::from(request.output_tokens)).sum::<u64>(), last)
        });
        let awaited = subagents.max().map_or(first, |(_, last)| last);
        self.later_turns(conversation, &mut history, turns - 1, awaited);
    }

    fn later_turns(&mut self, conversation: &Conversation, history: &mut Vec<Segment>, turns: u32, after: i64) -> i64 {
        (0..turns).fold(after, |after, _| {
            let tokens = self.draw(conversation.followup.as_ref().or(self.input_length()), Purpose::Input);
            history.push(self.own(OWN, tokens, Source::Words));
            self.turn(conversation, history, Some(after))
        })
    }

    /// Asks with `history`, adds the answer to it, and gives the request's index.
    fn turn(&mut self, conversation: &Conversation, history: &mut Vec<Segment>, after: Option<i64>) -> i64 {
        let (index, output) = (self.index() as i64, self.output());
        let pause = conversation.think_time.at(stream(self.seed, Purpose::TurnPause, self.index()).random());
        let is_live = conversation.history == History::Live;
        let answer = self.own(ANSWER, output, if is_live { Source::Answer } else { Source::Words });
        self.requests.push(Request {
            turn: Some((self.number, self.requests.len() as u32)),
            after: after.map(|index| After { index, pause }),
            answer: is_live.then_some(answer.content),
            ..Request::new(index, history.clone(), output)
        });
        history.push(Segment { role: Role::Assistant, ..answer });
        index
    }
}
