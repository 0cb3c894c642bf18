//! The rules, one for each symptom. docs/watch.md states their thresholds for users.

use super::observations::{CacheTotals, DecodeSpeed, GaugeSample, MoreSlots, Observations, TtftTail};
use super::symptom::{KvPressure, Readings, SlotsEffect, SlowdownCause, Symptom};
use crate::findings::stats::{mean_and_error, median};

/// A gauge's state counts once it has held in this many readings, and in a quarter of them all.
const MIN_READINGS: usize = 3;
const MIN_REQUESTS: f64 = 5.0;

pub const KV_FULL: f64 = 0.9;
const LONG_PROMPT_TOKENS: f64 = 512.0;

/// In multiples of the median.
pub const SLOW_TTFT: f64 = 3.0;
pub const LONG_PROMPT: f64 = 4.0;
const MIN_TAIL_REQUESTS: f64 = 20.0;

const IDLE_GPU: f64 = 0.3;
const LOW_TOKENS_PER_S: f64 = 50.0;

const MIN_PACES: usize = 15;
const SLOWED_TO: f64 = 0.8;
const STEADY_WITHIN: f64 = 0.15;

/// A larger batch is worth having if the total speed grows at least with this power of its size.
const MIN_BATCHING_GAIN: f64 = 0.25;

/// llama.cpp on a CPU can gain nothing from a second request, and still be twice as fast with sixteen.
const MIN_TELLING_BATCH: f64 = 8.0;

impl Observations {
    pub fn symptoms(&self) -> Vec<Symptom> {
        let symptoms = [
            self.slots_busy(),
            self.kv_full(),
            self.reuse.as_ref().and_then(no_reuse),
            self.tail_of_its_own().and_then(long_prompts),
            self.idle_gpu(),
            self.slowing(),
            self.client_delay.map(|send_lag_p99| Symptom::ClientLimit { send_lag_p99 }),
        ];
        symptoms.into_iter().flatten().collect()
    }

    /// The highest value that `of` gives, and in how many readings it gives one, if that is often enough.
    fn often(&self, of: impl Fn(&GaugeSample) -> Option<f64>) -> Option<(f64, Readings)> {
        let values: Vec<f64> = self.gauge_samples.iter().filter_map(of).collect();
        let readings = Readings { count: values.len(), of: self.gauge_samples.len() };
        let is_often = readings.count >= MIN_READINGS.max(readings.of.div_ceil(4));
        is_often.then(|| (values.into_iter().fold(0.0, f64::max), readings))
    }

    fn slots_busy(&self) -> Option<Symptom> {
        if self.has_stalled || self.more_slots == MoreSlots::NotNeeded {
            return None;
        }
        // Where the engine does not state its slots, they are the most requests that ran while its cache had room.
        let most_running = self.gauge_samples.iter().filter_map(|sample| sample.running).reduce(f64::max)?;
        let slots = self.slots.map_or(most_running, f64::from).max(1.0);
        let slots_are_stated = self.slots.is_some();
        let (most_waiting, readings) = self.often(|sample| {
            let is_full = sample.running? >= slots && (slots_are_stated || !lacks_room(sample));
            sample.waiting.filter(|waiting| *waiting > 0.0 && is_full)
        })?;
        Some(Symptom::SlotsBusy { slots, slots_are_stated, most_waiting, readings, more_slots: self.effect_of_slots() })
    }

    fn effect_of_slots(&self) -> SlotsEffect {
        match self.more_slots {
            MoreSlots::WouldMissTpot => SlotsEffect::WouldMissTpot,
            MoreSlots::PrefillBound(share) => SlotsEffect::PrefillBound(share),
            MoreSlots::Measured(smaller, full) => {
                let gain = (full.tokens_per_s / smaller.tokens_per_s).ln() / (full.requests / smaller.requests).ln();
                if gain >= MIN_BATCHING_GAIN {
                    SlotsEffect::Gain(smaller, full)
                } else if full.requests.round() < MIN_TELLING_BATCH {
                    SlotsEffect::LittleGainSoFar(smaller, full)
                } else {
                    SlotsEffect::LittleGain(smaller, full)
                }
            }
            MoreSlots::Unknown | MoreSlots::NotNeeded => SlotsEffect::Unknown,
        }
    }

    fn kv_full(&self) -> Option<Symptom> {
        let has_free_slot = |sample: &GaugeSample| self.slots.is_none_or(|slots| sample.running < Some(slots.into()));
        let holds_back =
            |sample: &GaugeSample| sample.waiting > Some(0.0) && has_free_slot(sample) && lacks_room(sample);
        let pressure = match self.often(|sample| sample.kv_usage.filter(|usage| *usage > KV_FULL)) {
            Some((peak, readings)) => {
                Some(KvPressure::HighUsage { peak, is_estimated: self.kv_is_estimated, readings })
            }
            None => self
                .often(|sample| sample.kv_usage.filter(|_| holds_back(sample)))
                .map(|(peak, readings)| KvPressure::HeldBack { peak, readings }),
        };
        let (preemptions, failures) = (self.preemptions as u64, self.kv_failures);
        (pressure.is_some() || preemptions > 0 || failures > 0).then_some(Symptom::KvFull {
            pressure,
            preemptions,
            failures,
        })
    }

    /// Histograms cannot tell a long prompt's wait from a queue's, so with a queue their tail proves nothing.
    fn tail_of_its_own(&self) -> Option<&TtftTail> {
        let queued = self.gauge_samples.iter().filter(|sample| sample.waiting > Some(0.0)).count();
        self.tail.as_ref().filter(|tail| tail.explained.is_some() || queued < MIN_READINGS)
    }

    fn idle_gpu(&self) -> Option<Symptom> {
        let working = self.gauge_samples.iter().filter(|sample| sample.running > Some(0.0));
        let usages: Vec<f64> = working.filter_map(|sample| sample.gpu_usage).collect();
        // A GPU's use is an average over time, so pauses between requests would look like idleness.
        let is_loaded = usages.len() >= MIN_READINGS && usages.len() * 5 >= self.gauge_samples.len() * 4;
        let usage = median(usages)?;
        let tokens_per_s = median(self.decode_speeds.iter().flatten().map(|speed| speed.tokens_per_s))?;
        (is_loaded && usage < IDLE_GPU && tokens_per_s < LOW_TOKENS_PER_S)
            .then_some(Symptom::IdleGpu { tokens_per_s, usage })
    }

    fn slowing(&self) -> Option<Symptom> {
        let (first, last) = self.decode_speeds.iter().find_map(|decode_speeds| fall(decode_speeds))?;
        let cause = if self.gauge_samples.iter().any(|sample| sample.gpu_throttled) {
            Some(SlowdownCause::GpuThrottled)
        } else if self.kv_full().is_some() {
            Some(SlowdownCause::KvFull)
        } else {
            let prompts = first.prompt_tokens.zip(last.prompt_tokens).filter(|(first, last)| *last > first * 1.5);
            prompts.map(|(first, last)| SlowdownCause::LongerPrompts(first, last))
        };
        Some(Symptom::Slowing { first, last, cause })
    }
}

/// Whether one more request, of the size of those that run, would overfill the KV cache.
fn lacks_room(sample: &GaugeSample) -> bool {
    let state = sample.kv_usage.zip(sample.running);
    state.is_some_and(|(usage, running)| usage > KV_FULL || usage + usage / running.max(1.0) > 1.0)
}

fn no_reuse(reuse: &CacheTotals) -> Option<Symptom> {
    let mean_prompt_tokens = reuse.prompt_tokens / reuse.requests;
    let cached_share = reuse.cached_tokens / reuse.prompt_tokens;
    let ideal_share = reuse.ideal_tokens.map(|tokens| tokens / reuse.prompt_tokens);
    let is_long = reuse.requests >= MIN_REQUESTS && mean_prompt_tokens >= LONG_PROMPT_TOKENS;
    let misses_reuse = cached_share < 0.1 && ideal_share.is_none_or(|ideal| ideal >= 0.2);
    (is_long && misses_reuse).then_some(Symptom::NoReuse { mean_prompt_tokens, cached_share, ideal_share })
}

fn long_prompts(tail: &TtftTail) -> Option<Symptom> {
    let long = tail.prompt_p50 * LONG_PROMPT;
    let has_tail = tail.requests >= MIN_TAIL_REQUESTS && tail.ttft_p99 >= tail.ttft_p50.times(SLOW_TTFT);
    let few_are_long = tail.prompt_p80 < long && tail.prompt_p99 >= long;
    let is_explained = tail.explained.is_none_or(|share| share >= 0.5);
    (has_tail && few_are_long && is_explained).then(|| Symptom::LongPrompts(tail.clone()))
}

/// The typical request of the first and of the last third, if the speed fell beyond its noise and the load did not move.
fn fall(decode_speeds: &[DecodeSpeed]) -> Option<(DecodeSpeed, DecodeSpeed)> {
    let third = Some(decode_speeds.len() / 3).filter(|_| decode_speeds.len() >= MIN_PACES)?;
    let typical = |decode_speeds: &[DecodeSpeed]| {
        let slownesses: Vec<f64> = decode_speeds.iter().map(|speed| -speed.tokens_per_s.max(1e-3).ln()).collect();
        let speed = DecodeSpeed {
            tokens_per_s: median(decode_speeds.iter().map(|speed| speed.tokens_per_s))?,
            requests: decode_speeds.iter().map(|speed| speed.requests).sum::<f64>() / decode_speeds.len() as f64,
            prompt_tokens: median(decode_speeds.iter().filter_map(|speed| speed.prompt_tokens)),
        };
        let (slowness, error) = mean_and_error(&slownesses)?;
        Some((speed, slowness, error?))
    };
    let (first, first_slowness, first_error) = typical(&decode_speeds[..third])?;
    let (last, last_slowness, last_error) = typical(&decode_speeds[decode_speeds.len() - third..])?;
    let is_steady = (last.requests / first.requests - 1.0).abs() <= STEADY_WITHIN;
    let is_clear = last_slowness - first_slowness > 4.0 * first_error.hypot(last_error);
    (is_steady && is_clear && last.tokens_per_s < first.tokens_per_s * SLOWED_TO).then_some((first, last))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::findings::diagnosis::SymptomKind;

    fn diagnose(observations: &Observations) -> Vec<SymptomKind> {
        observations.symptoms().iter().map(Symptom::kind).collect()
    }

    fn steady(sample: GaugeSample) -> Observations {
        Observations { gauge_samples: vec![sample; 10], ..Observations::default() }
    }

    fn decode_speeds(of: impl Fn(f64) -> (f64, f64)) -> Vec<Vec<DecodeSpeed>> {
        let speed = |(tokens_per_s, requests)| DecodeSpeed { tokens_per_s, requests, prompt_tokens: None };
        vec![(0..30).map(|second| speed(of(second.into()))).collect()]
    }

    #[test]
    fn a_queue_is_put_down_to_the_cache_where_no_further_request_fits_and_otherwise_to_the_slots() {
        let queue = |usage| GaugeSample {
            running: Some(2.0),
            waiting: Some(2.0),
            kv_usage: Some(usage),
            ..GaugeSample::default()
        };
        assert_eq!(diagnose(&steady(queue(0.8))), [SymptomKind::KvFull]);
        assert_eq!(diagnose(&steady(queue(0.3))), [SymptomKind::SlotsBusy]);
        assert_eq!(diagnose(&Observations { slots: Some(2), ..steady(queue(0.8)) }), [SymptomKind::SlotsBusy]);
        assert_eq!(diagnose(&Observations { slots: Some(4), ..steady(queue(0.3)) }), []);
    }

    #[test]
    fn a_passing_queue_is_no_symptom() {
        let mut observations = steady(GaugeSample { running: Some(1.0), waiting: Some(0.0), ..GaugeSample::default() });
        observations.gauge_samples[..2].fill(GaugeSample {
            running: Some(1.0),
            waiting: Some(9.0),
            ..GaugeSample::default()
        });
        assert_eq!(diagnose(&observations), []);
    }

    #[test]
    fn an_idle_gpu_is_a_symptom_only_while_requests_run_slowly() {
        let observations = |running, usage, speed| Observations {
            decode_speeds: decode_speeds(|_| (speed, 1.0)),
            ..steady(GaugeSample { running: Some(running), gpu_usage: Some(usage), ..GaugeSample::default() })
        };
        assert_eq!(diagnose(&observations(1.0, 0.05, 8.0)), [SymptomKind::IdleGpu]);
        for silent in [observations(1.0, 0.95, 8.0), observations(1.0, 0.05, 300.0), observations(0.0, 0.05, 8.0)] {
            assert_eq!(diagnose(&silent), []);
        }
    }

    #[test]
    fn a_fall_in_speed_has_the_cause_that_the_gauges_show() {
        let cause = |sample| {
            let observations =
                Observations { decode_speeds: decode_speeds(|second| (100.0 - 2.0 * second, 4.0)), ..steady(sample) };
            let Some(Symptom::Slowing { cause, .. }) = observations.symptoms().pop() else {
                panic!("no fall was found")
            };
            cause
        };
        assert_eq!(cause(GaugeSample::default()), None);
        assert_eq!(
            cause(GaugeSample { gpu_throttled: true, ..GaugeSample::default() }),
            Some(SlowdownCause::GpuThrottled)
        );
        assert_eq!(cause(GaugeSample { kv_usage: Some(0.97), ..GaugeSample::default() }), Some(SlowdownCause::KvFull));
    }

    #[test]
    fn a_fall_under_growing_load_or_within_the_noise_is_no_symptom() {
        let growing = decode_speeds(|second| (100.0 - 2.0 * second, 1.0 + second));
        let noisy = decode_speeds(|second| (if second % 2.0 == 0.0 { 400.0 } else { 60.0 - second }, 4.0));
        for decode_speeds in [growing, noisy] {
            assert_eq!(diagnose(&Observations { decode_speeds, ..Observations::default() }), []);
        }
    }
}
