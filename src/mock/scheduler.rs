//! The mock's scheduler. Each token is due a fixed time after the previous one was due, so that the configured speeds
//! do not drift.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Write;

use tokio::sync::mpsc::UnboundedSender;

use super::cache::{Allocation, KvCache};
use super::{Settings, WhenFull, model};
use crate::model::{Tokens, mix};
use crate::time::Nanos;

const TTFT_BUCKETS: [f64; 12] = [0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, f64::INFINITY];
pub const KV_CACHE_FULL: &str = "the KV cache is full";

/// What the scheduler sends to a request's response stream.
pub enum SequenceEvent {
    Token { word: &'static str, cached: Tokens, is_last: bool },
    Cut,
    Failed,
}

pub struct Sequence {
    tokens: Vec<u64>,
    prompt_hash: u64,
    generated: Tokens,
    max_tokens: Tokens,
    cached: Option<Tokens>,
    arrived: Nanos,
    stream: UnboundedSender<SequenceEvent>,
    allocation: Allocation,
    is_computed: bool,
    next_token_at: Nanos,
}

impl Sequence {
    pub fn new(
        prompt: Vec<u64>,
        max_tokens: Tokens,
        arrived: Nanos,
        stream: UnboundedSender<SequenceEvent>,
    ) -> Sequence {
        let prompt_hash = prompt.iter().fold(0, |hash, token| mix(hash, *token));
        Sequence {
            tokens: prompt,
            prompt_hash,
            generated: 0,
            max_tokens,
            cached: None,
            arrived,
            stream,
            allocation: Allocation::default(),
            is_computed: false,
            next_token_at: arrived,
        }
    }
}

#[derive(Default)]
struct Counters {
    prompt_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
    requests: u64,
    preemptions: u64,
    ttft: [u64; TTFT_BUCKETS.len()],
}

pub struct Scheduler {
    settings: Settings,
    cache: KvCache,
    waiting: VecDeque<Sequence>,
    /// In the order of their admission.
    running: BTreeMap<u64, Sequence>,
    token_times: BTreeSet<(Nanos, u64)>,
    admissions: u64,
    counters: Counters,
}

impl Scheduler {
    pub fn new(settings: Settings) -> Scheduler {
        let cache =
            KvCache::new(settings.kv_tokens as usize, settings.block_tokens as usize, !settings.no_prefix_cache);
        Scheduler {
            settings,
            cache,
            waiting: VecDeque::new(),
            running: BTreeMap::new(),
            token_times: BTreeSet::new(),
            admissions: 0,
            counters: Counters::default(),
        }
    }

    /// False if it is rejected.
    pub fn submit(&mut self, sequence: Sequence) -> bool {
        let now = sequence.arrived;
        self.advance(now);
        self.waiting.push_back(sequence);
        self.admit(now);
        let lacks_room = !self.waiting.is_empty() && self.running.len() < self.settings.slots as usize;
        let is_rejected = lacks_room && self.settings.when_full == WhenFull::Reject;
        if is_rejected {
            self.waiting.pop_back();
        }
        !is_rejected
    }

    pub fn next_time(&self) -> Option<Nanos> {
        self.token_times.first().map(|(time, _)| *time)
    }

    pub fn advance(&mut self, now: Nanos) {
        while let Some((time, number)) = self.token_times.first().copied().filter(|(time, _)| *time <= now) {
            let Some(sequence) = self.take(number) else { return };
            self.step(number, sequence, time);
            self.admit(time);
        }
    }

    fn take(&mut self, number: u64) -> Option<Sequence> {
        let sequence = self.running.remove(&number)?;
        self.token_times.remove(&(sequence.next_token_at, number));
        Some(sequence)
    }

    fn put(&mut self, number: u64, sequence: Sequence) {
        self.token_times.insert((sequence.next_token_at, number));
        self.running.insert(number, sequence);
    }

    fn admit(&mut self, now: Nanos) {
        while self.running.len() < self.settings.slots as usize
            && let Some(mut sequence) = self.waiting.pop_front()
        {
            if sequence.stream.is_closed() {
                continue;
            }
            let reserves = matches!(self.settings.when_full, WhenFull::Queue | WhenFull::Reject);
            let needed_tokens = sequence.tokens.len() + if reserves { sequence.max_tokens as usize } else { 1 };
            let Some((allocation, cached)) = self.cache.admit(&sequence.tokens, needed_tokens) else {
                if self.settings.when_full != WhenFull::Fail {
                    return self.waiting.push_front(sequence);
                }
                self.fail_all(sequence);
                continue;
            };
            let Settings { prefill_per_token, prefill_chunk, ttft, load_time, .. } = self.settings;
            let computed = sequence.tokens.len() - cached;
            self.delay_running(prefill_per_token.0.times(computed.min(prefill_chunk as usize) as f64));
            let load = if self.admissions == 0 { load_time.0 } else { Nanos::ZERO };
            sequence.next_token_at = now + load + ttft.0 + prefill_per_token.0.times(computed as f64);
            sequence.allocation = allocation;
            sequence.is_computed = false;
            if sequence.cached.is_none() {
                sequence.cached = Some(cached as Tokens);
                self.counters.prompt_tokens += sequence.tokens.len() as u64;
                self.counters.cached_tokens += cached as u64;
            }
            self.admissions += 1;
            self.put(self.admissions, sequence);
        }
    }

    fn delay_running(&mut self, delay: Nanos) {
        if delay > Nanos::ZERO {
            self.running.values_mut().for_each(|sequence| sequence.next_token_at = sequence.next_token_at + delay);
            self.token_times =
                self.running.iter().map(|(number, sequence)| (sequence.next_token_at, *number)).collect();
        }
    }

    fn fail_all(&mut self, last: Sequence) {
        self.token_times.clear();
        for sequence in std::mem::take(&mut self.running).into_values().chain([last]) {
            let _ = sequence.stream.send(SequenceEvent::Failed);
            self.cache.release(sequence.allocation);
        }
    }

    fn preempt(&mut self, mut sequence: Sequence) {
        self.counters.preemptions += 1;
        self.cache.release(std::mem::take(&mut sequence.allocation));
        self.waiting.push_front(sequence);
    }

    fn step(&mut self, number: u64, mut sequence: Sequence, now: Nanos) {
        if !sequence.is_computed {
            sequence.is_computed = true;
            self.cache.publish(&mut sequence.allocation, &sequence.tokens);
        }
        while !self.cache.grow(&mut sequence.allocation, sequence.tokens.len() + 1) {
            let newer = self.running.last_key_value().map(|(newest, _)| *newest).filter(|newest| *newest > number);
            match (self.settings.when_full, newer) {
                (WhenFull::Preempt, Some(newest)) => {
                    if let Some(newest) = self.take(newest) {
                        self.preempt(newest);
                    }
                }
                (WhenFull::Preempt, None) => return self.preempt(sequence),
                (WhenFull::Fail, _) => return self.fail_all(sequence),
                _ => {
                    let _ = sequence.stream.send(SequenceEvent::Cut);
                    return self.finish(sequence);
                }
            }
        }
        if sequence.generated == 0 {
            let waited = (now - sequence.arrived).as_secs();
            for (bound, count) in TTFT_BUCKETS.iter().zip(&mut self.counters.ttft) {
                *count += u64::from(waited <= *bound);
            }
        }
        let word = model::word(sequence.prompt_hash, sequence.generated, self.settings.diverge_at);
        sequence.tokens.extend(model::tokenize(word));
        sequence.generated += 1;
        self.counters.output_tokens += 1;
        let is_last = sequence.generated >= sequence.max_tokens;
        let token = SequenceEvent::Token { word, cached: sequence.cached.unwrap_or(0), is_last };
        let is_disconnected = sequence.stream.send(token).is_err();
        if is_disconnected || is_last {
            return self.finish(sequence);
        }
        let Settings { tpot, batch_cost, slowdown, .. } = &self.settings;
        sequence.next_token_at = now
            + tpot.0
            + batch_cost.0.times(self.running.len() as f64)
            + slowdown.0.times(self.counters.output_tokens as f64 / 1e3);
        self.put(number, sequence);
    }

    fn finish(&mut self, mut sequence: Sequence) {
        self.counters.requests += 1;
        self.cache.publish(&mut sequence.allocation, &sequence.tokens[..sequence.tokens.len() - 1]);
        self.cache.release(sequence.allocation);
    }

    pub fn metrics_page(&self) -> String {
        let Counters { prompt_tokens, cached_tokens, output_tokens, requests, preemptions, ttft } = &self.counters;
        let mut page = format!(
            "mock:running {}\nmock:waiting {}\nmock:kv_usage {}\n",
            self.running.len(),
            self.waiting.len(),
            self.cache.usage()
        );
        let counters = [
            ("prompt_tokens", prompt_tokens),
            ("cached_tokens", cached_tokens),
            ("output_tokens", output_tokens),
            ("requests", requests),
            ("preemptions", preemptions),
        ];
        for (name, value) in counters {
            let _ = writeln!(page, "# TYPE mock:{name}_total counter\nmock:{name}_total {value}");
        }
        page.push_str("# TYPE mock:ttft_seconds histogram\n");
        for (bound, count) in TTFT_BUCKETS.iter().zip(ttft) {
            let _ = writeln!(
                page,
                "mock:ttft_seconds_bucket{{le=\"{}\"}} {count}",
                bound.to_string().replace("inf", "+Inf")
            );
        }
        page
    }
}
