//! What a level asks of an engine, found by scanning its plan. No engine is needed.

use std::collections::HashMap;

use super::{LengthCounts, Level, Load, Request};
use crate::error::{Error, Result};
use crate::model::{CacheBreaks, Tokens, mix};
use crate::time::Nanos;
use crate::workload::{MAX_TOKENS, Role, TextSource};

/// In a closed loop with a duration, the engine's speed decides the number of requests. This many are the sample.
const CLOSED_LOOP_SAMPLE_REQUESTS: u64 = 2000;

/// The limit on the requests that are scanned before a run, unless they are in memory already.
pub const MAX_SCANNED_REQUESTS: u64 = 200_000;

/// Late turns of a conversation have many segments, so a scan also ends after this many times its limit of requests in
/// segments.
const MAX_SEGMENTS_PER_REQUEST: u64 = 10;

/// What a level asks of an engine. Counts are of its first repeat, and maxima are of all repeats.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub requests: u64,
    /// How many of them are recorded rows that cannot be sent.
    pub unsendable: u64,
    /// The requests that are sent, summed over all repeats.
    pub requests_in_all_repeats: u64,
    /// Whether the scan covered all of the level's requests.
    pub is_whole: bool,
    pub input: LengthCounts,
    /// Summed over `requests`.
    pub output_tokens: u64,
    /// The input and output tokens of the longest request.
    pub longest: (Tokens, Tokens),
    /// The last send time that does not depend on an earlier answer.
    pub last_arrival: Nanos,
    /// The last send time if every answer took no time, so that only think times delay later turns.
    pub last_release: Nanos,
    pub has_conversations: bool,
    pub has_system_prompts: bool,
    /// Some prompt has a tool's definition, call or result.
    pub has_tools: bool,
    pub has_tool_calls: bool,
    pub has_reasoning: bool,
    pub has_text: bool,
    /// Some prompt has generated words that another may repeat.
    pub has_shared_words: bool,
    pub cache_breaks: CacheBreaks,
    /// A hash of the scanned requests, before salting.
    pub digest: u64,
}

impl Demand {
    pub fn of(level: &Level) -> Demand {
        Demand::of_repeats(level, MAX_SCANNED_REQUESTS)
    }

    pub fn of_all(level: &Level) -> Demand {
        Demand::of_repeats(level, u64::MAX)
    }

    fn of_repeats(level: &Level, max_requests: u64) -> Demand {
        let mut demand = Demand::default();
        for (position, (repeat, copies)) in distinct_repeats(level).enumerate() {
            let scanned = scan(&repeat, max_requests, |_| {});
            let sent = (scanned.requests - scanned.unsendable) * copies;
            if position == 0 {
                demand = scanned;
            } else {
                demand.include_extremes_of(&scanned);
            }
            demand.requests_in_all_repeats += sent;
            if !demand.is_whole && demand.requests_in_all_repeats >= max_requests {
                break;
            }
        }
        demand
    }

    fn include_extremes_of(&mut self, other: &Demand) {
        if other.longest_tokens() > self.longest_tokens() {
            self.longest = other.longest;
        }
        self.last_arrival = self.last_arrival.max(other.last_arrival);
        self.last_release = self.last_release.max(other.last_release);
        self.has_conversations |= other.has_conversations;
        self.has_system_prompts |= other.has_system_prompts;
        self.has_tools |= other.has_tools;
        self.has_tool_calls |= other.has_tool_calls;
        self.has_reasoning |= other.has_reasoning;
        self.has_text |= other.has_text;
        self.has_shared_words |= other.has_shared_words;
        self.is_whole &= other.is_whole;
    }

    /// Chat history and scaling can make a prompt too long even if every configured length is within the limit.
    pub fn check(&self) -> Result<()> {
        if self.longest.0.max(self.longest.1) > MAX_TOKENS {
            let error = Error::input("a request grows past the limit of 10,000,000 tokens");
            return Err(error.help("lower the lengths, the turns or recording.length_scale"));
        }
        Ok(())
    }

    pub fn longest_tokens(&self) -> Tokens {
        self.longest.0.saturating_add(self.longest.1)
    }
}

/// Each repeat whose requests differ from those of earlier repeats, with the number of repeats that send them. A
/// recording at its recorded times has the same requests in every repeat.
pub fn distinct_repeats(level: &Level) -> impl Iterator<Item = (Level, u64)> {
    let repeats = level.workload.window.repeats;
    let (distinct, copies) = if level.load.is_recorded() { (1, repeats) } else { (repeats, 1) };
    (0..distinct).map(move |repeat| (level.for_repeat(repeat), u64::from(copies)))
}

/// Visits the measured requests in order, up to a limit.
pub fn scan(level: &Level, max_requests: u64, mut visit: impl FnMut(&Request)) -> Demand {
    let is_timed_closed_loop =
        matches!(level.load, Load::Users(_)) && level.duration().is_some() && level.workload.window.requests.is_none();
    let max_requests = match &level.recorded {
        None if is_timed_closed_loop => CLOSED_LOOP_SAMPLE_REQUESTS,
        Some(recorded) if !recorded.is_streamed() => u64::MAX,
        _ => max_requests,
    };
    let mut demand = Demand::default();
    let mut releases = HashMap::new();
    let mut segments_left = max_requests.max(MAX_SCANNED_REQUESTS).saturating_mul(MAX_SEGMENTS_PER_REQUEST);
    for request in level.measured_requests() {
        if demand.requests == max_requests || segments_left == 0 {
            return demand;
        }
        segments_left = segments_left.saturating_sub(request.prompt.len() as u64);
        demand.unsendable += u64::from(!request.is_sendable());
        let input = request.input_tokens();
        demand.requests += 1;
        demand.input.add(input, 1);
        demand.output_tokens += u64::from(request.output_tokens);
        if request.is_sendable() && input.saturating_add(request.output_tokens) > demand.longest_tokens() {
            demand.longest = (input, request.output_tokens);
        }
        let chained = request.after.and_then(|after| Some(*releases.get(&after.index)? + after.pause));
        let release = request.at.max(chained.unwrap_or_default());
        if request.turn.is_some() {
            releases.insert(request.index, release);
        }
        demand.last_arrival = demand.last_arrival.max(request.at);
        demand.last_release = demand.last_release.max(release);
        demand.has_conversations |= request.after.is_some();
        if let Some(follow_up) = &request.follow_up {
            demand.cache_breaks.add(follow_up, input);
        }
        demand.digest = mix(demand.digest ^ request.at.0 as u64, request.output_tokens.into());
        for segment in request.prompt.iter() {
            demand.has_system_prompts |= segment.role == Role::System;
            demand.has_tools |= segment.role.is_about_tools();
            demand.has_tool_calls |= segment.role == Role::ToolCall;
            demand.has_reasoning |= segment.role == Role::Reasoning;
            demand.has_text |= !segment.is_exact();
            demand.has_shared_words |= matches!(segment.source, TextSource::Words | TextSource::Block);
            demand.digest = mix(demand.digest ^ segment.content.0, segment.tokens.into());
        }
        visit(&request);
    }
    Demand { is_whole: !is_timed_closed_loop, ..demand }
}
