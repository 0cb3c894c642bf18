//! The statistics of a level's plan that `inspect` shows: lengths, arrivals, turns and prefix reuse.

use std::collections::{BTreeSet, HashMap};

use super::demand::{MAX_SCANNED_REQUESTS, scan};
use super::lru::LruCaches;
use super::{Demand, LengthCounts, Level, Request, synthetic};
use crate::model::PrefixIndex;
use crate::time::Nanos;
use crate::workload::{History, TextSource, piece_scale, pieces};

pub struct PlanStatistics {
    pub demand: Demand,
    pub output: LengthCounts,
    pub ideal_cached_tokens: u64,
    /// Cache sizes in tokens, each with the tokens that it would serve.
    pub cache_hits: Vec<(u64, u64)>,
    pub arrivals: Arrivals,
    /// The number of turns in each conversation.
    pub turns: LengthCounts,
    /// The conversations, and the requests that are in none.
    pub sessions: u64,
}

impl PlanStatistics {
    /// `cache_tokens` is a size to add to the usual curve.
    pub fn of(level: &Level, cache_tokens: Option<u64>) -> PlanStatistics {
        let mut reuse = ReuseCounter::new(level, cache_tokens);
        let mut output = LengthCounts::default();
        let mut arrivals = Arrivals::default();
        let mut turns_by_session = HashMap::new();
        let mut single_requests = 0;
        let max_requests = match level.recorded {
            Some(_) => u64::MAX,
            None => level.workload.window.requests.unwrap_or(0).clamp(MAX_SCANNED_REQUESTS, MAX_SCANNED_REQUESTS * 10),
        };
        let demand = scan(level, max_requests, |request| {
            output.add(request.output_tokens, 1);
            if request.after.is_none() || level.load.is_recorded() {
                arrivals.add(request.at);
            }
            if let Some((session, turn)) = request.turn {
                turns_by_session.insert(session, turn + 1);
            }
            single_requests += u64::from(request.turn.is_none());
            reuse.add(request);
        });
        let mut turns = LengthCounts::default();
        for count in turns_by_session.into_values() {
            turns.add(count, 1);
        }
        let ReuseCounter { ideal_cached_tokens, caches, .. } = reuse;
        let sessions = turns.count() + single_requests;
        PlanStatistics { demand, output, ideal_cached_tokens, cache_hits: caches.hits, arrivals, turns, sessions }
    }
}

/// Counts the tokens that an unlimited cache would serve, and that LRU caches of many sizes would.
struct ReuseCounter {
    index: PrefixIndex,
    caches: LruCaches,
    ideal_cached_tokens: u64,
    /// They are added along with the first request, so that a plan without requests has no hits.
    primers: Vec<Request>,
}

impl ReuseCounter {
    fn new(level: &Level, cache_tokens: Option<u64>) -> ReuseCounter {
        let recorded = level.recorded.as_ref().filter(|_| level.workload.history() == History::Scripted);
        let block_tokens =
            recorded.and_then(|recorded| Some(f64::from(recorded.reading().block_tokens?) * recorded.length_scale()));
        let sizes: BTreeSet<u64> = (8..=32).map(|power| 1 << power).chain(cache_tokens).collect();
        ReuseCounter {
            index: PrefixIndex::default(),
            caches: LruCaches::new(sizes, block_tokens),
            ideal_cached_tokens: 0,
            primers: synthetic::primers(&level.workload),
        }
    }

    fn add(&mut self, request: &Request) {
        for primer in self.primers.drain(..) {
            self.index.add(pieces(&primer.prompt));
            self.caches.add(&primer.prompt);
        }
        if request.prompt.iter().all(|segment| segment.source == TextSource::UniqueWords) {
            return;
        }
        let shared = self.index.add(pieces(&request.prompt));
        self.ideal_cached_tokens += (f64::from(shared) * piece_scale(&request.prompt)).round() as u64;
        self.caches.add(&request.prompt);
        // An engine has its own answer cached already when the next turn repeats it.
        if let Some(answer) = request.answer {
            self.index.add(pieces(&request.prompt).chain([(answer, request.output_tokens)]));
        }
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
        let bucket = (time.0 / self.bucket.0).max(0) as usize;
        self.counts.resize(self.counts.len().max(bucket + 1), 0);
        self.counts[bucket] += 1;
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
