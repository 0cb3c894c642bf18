//! What a level would send, found by walking its plan. No engine is needed.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::interleave::interleaved;
use super::lru::Caches;
use super::{Level, Load, Request};
use crate::error::{Error, Result};
use crate::model::{Phase, Seen, Tokens, mix};
use crate::time::Nanos;
use crate::workload::{History, MAX_TOKENS, Source};

/// A closed loop on a clock sends as many requests as the engine can take, so this many stand for them.
const CLOSED_SAMPLE: u64 = 2000;

/// The most requests walked before a run, and in any synthetic plan.
const QUICK_WALK: u64 = 200_000;

/// A late turn holds all before it, so a walk also ends after this many segments for each request that it may take.
const SEGMENTS_A_REQUEST: u64 = 10;

/// The least and the most that a level asks of an engine. Counts are of its first repeat, and extremes of all repeats.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub requests: u64,
    /// Recorded rows among them that count, and are not sent.
    pub unsendable: u64,
    /// The requests that are sent, summed over all repeats.
    pub requests_in_all_repeats: u64,
    /// Whether those are all of the level's requests.
    pub is_whole: bool,
    pub input: Counts,
    /// Summed over those requests.
    pub output_tokens: u64,
    /// The request with the most input and output together.
    pub longest: (Tokens, Tokens),
    /// The last release that does not wait for an engine.
    pub last_arrival: Nanos,
    /// The pauses along the longest chain of turns, added to its start.
    pub last_release: Nanos,
    pub has_conversations: bool,
    pub has_system_prompts: bool,
    pub has_text: bool,
    /// Changes with any walked request, and not with the salt.
    pub digest: u64,
}

impl Demand {
    pub fn of(level: &Level) -> Demand {
        Demand::of_repeats(level, QUICK_WALK)
    }

    pub fn of_all(level: &Level) -> Demand {
        Demand::of_repeats(level, u64::MAX)
    }

    fn of_repeats(level: &Level, max_requests: u64) -> Demand {
        let mut demand = Demand::default();
        for (position, (repeat, copies)) in distinct_repeats(level).enumerate() {
            let walked = walk(&repeat, max_requests, |_| {});
            let sent = (walked.requests - walked.unsendable) * copies;
            if position == 0 {
                demand = walked;
            } else {
                demand.include_extremes_of(&walked);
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
        self.has_text |= other.has_text;
        self.is_whole &= other.is_whole;
    }

    /// History and scaling can take lengths that are each within the limit past it.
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

/// Each repeat that sends other requests than those before it, with the number of repeats that it stands for.
/// A recording at its own times has the same requests in every repeat.
pub fn distinct_repeats(level: &Level) -> impl Iterator<Item = (Level, u64)> {
    let repeats = level.workload.window.repeats;
    let (distinct, copies) = if level.load == Load::Recorded { (1, repeats) } else { (repeats, 1) };
    (0..distinct).map(move |repeat| (level.for_repeat(repeat), u64::from(copies)))
}

fn walk(level: &Level, most: u64, mut visit: impl FnMut(&Request)) -> Demand {
    let on_a_clock =
        matches!(level.load, Load::Users(_)) && level.duration().is_some() && level.workload.window.requests.is_none();
    let most = if on_a_clock && level.recorded.is_none() { CLOSED_SAMPLE } else { most };
    let (mut demand, mut releases) = (Demand::default(), HashMap::new());
    let is_held = level.recorded.as_ref().is_some_and(|recorded| !recorded.is_streamed());
    let most = if is_held { u64::MAX } else { most };
    let mut segments_left = most.max(QUICK_WALK).saturating_mul(SEGMENTS_A_REQUEST);
    for request in interleaved(level.unsalted(Phase::Measured), level.load) {
        if demand.requests == most || segments_left == 0 {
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
        releases.extend(request.turn.map(|_| (request.index, release)));
        demand.last_arrival = demand.last_arrival.max(request.at);
        demand.last_release = demand.last_release.max(release);
        demand.has_conversations |= request.after.is_some();
        demand.digest = mix(demand.digest ^ request.at.0 as u64, request.output_tokens.into());
        for segment in &request.prompt {
            demand.has_system_prompts |= segment.role == crate::workload::Role::System;
            demand.has_text |= !segment.is_exact();
            demand.digest = mix(demand.digest ^ segment.content.0, segment.tokens.into());
        }
        visit(&request);
    }
    Demand { is_whole: !on_a_clock, ..demand }
}

/// How often each length occurs.
#[derive(Clone, Debug, Default)]
pub struct Counts {
    short: Vec<u64>,
    long: BTreeMap<Tokens, u64>,
}

#[derive(Debug, Serialize)]
pub struct LengthFigures {
    /// None where the requests are only a sample.
    pub sum: Option<u64>,
    pub mean: f64,
    pub median: f64,
    pub min: Tokens,
    pub max: Tokens,
    pub p90: Tokens,
    pub p99: Tokens,
    pub zeros: u64,
}

impl Counts {
    fn add(&mut self, tokens: Tokens, times: u64) {
        match tokens as usize {
            short @ ..65_536 => {
                self.short.resize(self.short.len().max(short + 1), 0);
                self.short[short] += times;
            }
            _ => *self.long.entry(tokens).or_default() += times,
        }
    }

    pub fn merge(&mut self, other: &Counts, times: u64) {
        other.iter().for_each(|(tokens, count)| self.add(tokens, count * times));
    }

    /// Each length that occurs, in order, with its count.
    pub fn iter(&self) -> impl Iterator<Item = (Tokens, u64)> {
        (0..)
            .zip(self.short.iter().copied())
            .filter(|(_, count)| *count > 0)
            .chain(self.long.iter().map(|(a, b)| (*a, *b)))
    }

    pub fn count(&self) -> u64 {
        self.iter().map(|(_, count)| count).sum()
    }

    pub fn sum(&self) -> u64 {
        self.iter().fold(0, |sum, (tokens, count)| sum.saturating_add(u64::from(tokens).saturating_mul(count)))
    }

    pub fn figures(&self, is_whole: bool) -> LengthFigures {
        let count = self.count();
        let at_rank = |rank: u64| {
            let mut passed = 0;
            let reached = self.iter().find(|(_, count)| {
                passed += count;
                passed > rank
            });
            reached.map_or(0, |(tokens, _)| tokens)
        };
        let last = count.saturating_sub(1);
        LengthFigures {
            sum: is_whole.then(|| self.sum()),
            mean: self.sum() as f64 / count.max(1) as f64,
            median: (f64::from(at_rank(last / 2)) + f64::from(at_rank(count / 2))) / 2.0,
            min: at_rank(0),
            max: at_rank(last),
            p90: at_rank((count * 90).div_ceil(100).saturating_sub(1)),
            p99: at_rank((count * 99).div_ceil(100).saturating_sub(1)),
            zeros: self.short.first().copied().unwrap_or(0),
        }
    }
}

pub struct Survey {
    pub demand: Demand,
    pub output: Counts,
    pub ideal_cached_tokens: u64,
    /// Cache sizes in tokens, each with the tokens that it would serve.
    pub cache_hits: Vec<(u64, u64)>,
    pub arrivals: Arrivals,
    /// The number of turns in each conversation.
    pub turns: Counts,
}

impl Survey {
    /// `cache_tokens` is a size to add to the usual curve.
    pub fn of(level: &Level, cache_tokens: Option<u64>) -> Survey {
        let block = level
            .recorded
            .as_ref()
            .filter(|_| level.workload.history() == History::Scripted)
            .and_then(|recorded| Some(f64::from(recorded.reading().block_tokens?) * recorded.length_scale()));
        let sizes: std::collections::BTreeSet<u64> = (8..=32).map(|power| 1 << power).chain(cache_tokens).collect();
        let (mut caches, mut seen, mut turns) = (Caches::new(sizes, block), Seen::default(), HashMap::new());
        let (mut output, mut arrivals, mut ideal_cached_tokens) = (Counts::default(), Arrivals::default(), 0);
        let mut primed = super::synthetic::primers(&level.workload).into_iter();
        let asked = level.workload.window.requests.unwrap_or(0).clamp(QUICK_WALK, QUICK_WALK * 10);
        let most = if level.recorded.is_some() { u64::MAX } else { asked };
        let demand = walk(level, most, |request| {
            output.add(request.output_tokens, 1);
            if request.after.is_none() || level.load == Load::Recorded {
                arrivals.add(request.at);
            }
            turns.extend(request.turn.map(|(conversation, turn)| (conversation, turn + 1)));
            for primer in primed.by_ref() {
                seen.add(primer.prompt.iter().map(|segment| (segment.content, segment.tokens)));
                caches.add(&primer.prompt);
            }
            if request.prompt.iter().any(|segment| segment.source != Source::Lone) {
                let pieces = request.prompt.iter().map(|segment| (segment.content, segment.tokens));
                ideal_cached_tokens += u64::from(seen.add(pieces.clone()));
                caches.add(&request.prompt);
                // An engine has its own answer cached already when the next turn quotes it.
                seen.add(
                    request.answer.map(|answer| pieces.chain([(answer, request.output_tokens)])).into_iter().flatten(),
                );
            }
        });
        let mut turn_counts = Counts::default();
        turns.into_values().for_each(|turns| turn_counts.add(turns, 1));
        Survey { demand, output, ideal_cached_tokens, cache_hits: caches.hits, arrivals, turns: turn_counts }
    }
}

/// Arrivals over time, in buckets that widen as the span grows.
#[derive(Clone, Debug)]
pub struct Arrivals {
    pub bucket: Nanos,
    pub counts: Vec<u64>,
    pub first: Option<Nanos>,
    last: Nanos,
    squared_gaps: f64,
}

impl Default for Arrivals {
    fn default() -> Self {
        Arrivals { bucket: Nanos::secs(1), counts: Vec::new(), first: None, last: Nanos::ZERO, squared_gaps: 0.0 }
    }
}

impl Arrivals {
    const MAX_BUCKETS: i64 = 64;

    fn add(&mut self, time: Nanos) {
        if self.first.is_some() {
            self.squared_gaps += (time - self.last).as_secs().powi(2);
        }
        self.first.get_or_insert(time);
        self.last = time;
        while time.0 / self.bucket.0 >= Self::MAX_BUCKETS {
            self.bucket = self.bucket + self.bucket;
            self.counts = self.counts.chunks(2).map(|pair| pair.iter().sum()).collect();
        }
        let place = (time.0 / self.bucket.0).max(0) as usize;
        self.counts.resize(self.counts.len().max(place + 1), 0);
        self.counts[place] += 1;
    }

    pub fn span(&self) -> Nanos {
        self.last - self.first.unwrap_or_default()
    }

    /// Arrivals a second, and the gaps' standard deviation over their mean: 0 is even, 1 is Poisson.
    pub fn rate_and_burstiness(&self) -> Option<(f64, f64)> {
        let gaps = self.counts.iter().sum::<u64>().checked_sub(1)? as f64;
        let mean = self.span().as_secs() / gaps;
        (mean > 0.0).then(|| (1.0 / mean, (self.squared_gaps / gaps - mean * mean).max(0.0).sqrt() / mean))
    }
}
