//! The rules, one for each symptom. docs/watch.md states their thresholds for users.

use std::collections::BTreeMap;

use super::{Diagnosis, Moment, MoreSlots, Pace, Reuse, Signs, Symptom, Tail};
use crate::findings::stats::{mean_and_error, median};
use crate::findings::warnings::CLIENT_REMEDY;
use crate::text::{count, counted, figure, listed, percent};

/// A gauge's state counts once it has held in this many readings, and in a quarter of them all.
const MIN_READINGS: usize = 3;
const MIN_REQUESTS: f64 = 5.0;

const KV_FULL: f64 = 0.9;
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

const COOLING: &str = "check the GPU's cooling and its power limit";

struct Seen {
    symptom: &'static str,
    evidence: String,
    advice: Advice,
}

enum Advice {
    /// The key under which the engine's file has it.
    Engines(&'static str),
    /// The cause is outside the engine.
    Ours(String),
    /// The engine's advice under that key, with the reason for it or the condition under which it holds.
    Qualified(&'static str, String),
    None,
}

impl Signs {
    pub fn diagnose(&self, engine: &str, advice: &BTreeMap<String, String>) -> Vec<Diagnosis> {
        let seen = [
            (Symptom::SlotsBusy, self.slots_busy()),
            (Symptom::KvFull, self.kv_full()),
            (Symptom::NoReuse, self.reuse.as_ref().and_then(no_reuse)),
            (Symptom::LongPrompts, self.tail_of_its_own().and_then(long_prompts)),
            (Symptom::IdleGpu, self.idle_gpu()),
            (Symptom::Slowing, self.slowing()),
            (Symptom::ClientLimit, self.client_limit()),
        ];
        let diagnosis = |(code, seen): (Symptom, Option<Seen>)| {
            let Seen { symptom, evidence, advice: source } = seen?;
            let advice = match source {
                Advice::Engines(key) => advice.get(key).cloned(),
                Advice::Ours(text) => Some(text),
                Advice::Qualified(key, reason) => advice.get(key).map(|advice| format!("{advice}; {reason}")),
                Advice::None => None,
            };
            Some(Diagnosis { code, engine: engine.into(), levels: vec![], symptom: symptom.into(), evidence, advice })
        };
        seen.into_iter().filter_map(diagnosis).collect()
    }

    /// The highest value that `of` gives, and in how many readings it gives one, if that is often enough.
    fn often(&self, of: impl Fn(&Moment) -> Option<f64>) -> Option<(f64, String)> {
        let values: Vec<f64> = self.moments.iter().filter_map(of).collect();
        let readings = format!("in {} of {}", count(values.len()), counted(self.moments.len(), "reading"));
        (values.len() >= MIN_READINGS.max(self.moments.len().div_ceil(4)))
            .then(|| (values.into_iter().fold(0.0, f64::max), readings))
    }

    fn slots_busy(&self) -> Option<Seen> {
        if self.has_stalled || self.more_slots == MoreSlots::NotNeeded {
            return None;
        }
        // An engine that does not tell its slots shows them: it never runs more, although its cache has room.
        let most_running = self.moments.iter().filter_map(|moment| moment.running).reduce(f64::max)?;
        let slots = self.slots.map_or(most_running, f64::from).max(1.0);
        let (waiting, readings) = self.often(|moment| {
            let is_full = moment.running? >= slots && (self.slots.is_some() || !lacks_room(moment));
            moment.waiting.filter(|waiting| *waiting > 0.0 && is_full)
        })?;
        let limit = if self.slots.is_some() { "all that it has slots for" } else { "and never more" };
        Some(Seen {
            symptom: "requests wait with all slots busy",
            evidence: format!("{} ran, {limit}, while up to {} waited, {readings}", figure(slots), figure(waiting)),
            advice: self.advice_on_slots(),
        })
    }

    fn advice_on_slots(&self) -> Advice {
        let no_help = |why: String| Advice::Ours(format!("lower the load or add capacity; more slots {why}"));
        match self.more_slots {
            MoreSlots::WouldMissTpot => no_help("would lengthen a TPOT that already misses the SLO".into()),
            MoreSlots::PrefillBound(share) => Advice::Ours(format!(
                "shorten or reuse prompts, or add capacity; prefill takes {} of the time in a slot, \
                 and more slots do not speed it up",
                percent(share)
            )),
            MoreSlots::Measured(smaller, full) => {
                let speeds = format!(
                    "it decoded {} tokens/s in total with {} running, and {} with {}",
                    figure(smaller.tokens_per_s),
                    figure(smaller.requests.round()),
                    figure(full.tokens_per_s),
                    figure(full.requests.round())
                );
                let gain = (full.tokens_per_s / smaller.tokens_per_s).ln() / (full.requests / smaller.requests).ln();
                if gain >= MIN_BATCHING_GAIN {
                    Advice::Qualified("slots_busy", speeds)
                } else {
                    no_help(format!("would add little throughput: {speeds}"))
                }
            }
            MoreSlots::Unknown | MoreSlots::NotNeeded => Advice::Qualified(
                "slots_busy",
                "that helps only if a larger batch adds throughput, which was not measured".into(),
            ),
        }
    }

    fn kv_full(&self) -> Option<Seen> {
        let has_free_slot = |moment: &Moment| self.slots.is_none_or(|slots| moment.running < Some(slots.into()));
        let holds_back = |moment: &Moment| moment.waiting > Some(0.0) && has_free_slot(moment) && lacks_room(moment);
        let estimated = if self.kv_is_estimated { "an estimated " } else { "" };
        let high = self.often(|moment| moment.kv_usage.filter(|usage| *usage > KV_FULL)).map(|(peak, readings)| {
            format!("its use was above {} {readings}, up to {estimated}{}", percent(KV_FULL), percent(peak.min(1.0)))
        });
        let held_back = || {
            let (peak, readings) = self.often(|moment| moment.kv_usage.filter(|_| holds_back(moment)))?;
            Some(format!("requests waited {readings}, with no room for another at up to {} in use", percent(peak)))
        };
        let preempted = (self.preemptions >= 1.0).then(|| counted(self.preemptions as u64, "preemption"));
        let failed = (self.kv_failures > 0).then(|| format!("{} failed for it", counted(self.kv_failures, "request")));
        let evidence: Vec<String> = [high.or_else(held_back), preempted, failed].into_iter().flatten().collect();
        (!evidence.is_empty()).then(|| Seen {
            symptom: "the KV cache is full",
            evidence: evidence.join("; "),
            advice: Advice::Engines("kv_full"),
        })
    }

    /// Histograms cannot tell a long prompt's wait from a queue's, so with a queue their tail proves nothing.
    fn tail_of_its_own(&self) -> Option<&Tail> {
        let queued = self.moments.iter().filter(|moment| moment.waiting > Some(0.0)).count();
        self.tail.as_ref().filter(|tail| tail.explained.is_some() || queued < MIN_READINGS)
    }

    fn idle_gpu(&self) -> Option<Seen> {
        let working = self.moments.iter().filter(|moment| moment.running > Some(0.0));
        let usages: Vec<f64> = working.filter_map(|moment| moment.gpu_usage).collect();
        // A GPU's use is an average over time, so pauses between requests would pass for idleness.
        let is_loaded = usages.len() >= MIN_READINGS && usages.len() * 5 >= self.moments.len() * 4;
        let (usage, speed) = (median(usages)?, median(self.paces.iter().flatten().map(|pace| pace.tokens_per_s))?);
        (is_loaded && usage < IDLE_GPU && speed < LOW_TOKENS_PER_S).then(|| Seen {
            symptom: "it is slow on an idle GPU",
            evidence: format!("{} tokens/s a request, with the GPU {} busy", figure(speed), percent(usage)),
            advice: Advice::Engines("idle_gpu"),
        })
    }

    fn slowing(&self) -> Option<Seen> {
        let (first, last) = self.paces.iter().find_map(|paces| fall(paces))?;
        let prompts = first.prompt_tokens.zip(last.prompt_tokens);
        let (cause, advice) = match prompts.filter(|(first, last)| *last > first * 1.5) {
            _ if self.moments.iter().any(|moment| moment.gpu_throttled) => {
                (Some("the GPU was throttled".into()), Advice::Ours(COOLING.into()))
            }
            _ if self.kv_full().is_some() => (Some("the KV cache was full".into()), Advice::Engines("kv_full")),
            Some((first, last)) => {
                (Some(format!("prompts grew from {} to {} tokens", figure(first), figure(last))), Advice::None)
            }
            None => (None, Advice::Engines("slowing")),
        };
        let (from, to, load) = (figure(first.tokens_per_s), figure(last.tokens_per_s), figure(last.requests));
        Some(Seen {
            symptom: "its speed fell under steady load",
            evidence: listed(
                [format!("from {from} to {to} tokens/s a request, with {load} at once")].into_iter().chain(cause),
            ),
            advice,
        })
    }

    fn client_limit(&self) -> Option<Seen> {
        Some(Seen {
            symptom: "the client sent requests late",
            evidence: format!("requests went out up to {} late, at the 99th percentile", self.client_delay?),
            advice: Advice::Ours(CLIENT_REMEDY.into()),
        })
    }
}

/// Whether one more request, of the size of those that run, would overfill the KV cache.
fn lacks_room(moment: &Moment) -> bool {
    let state = moment.kv_usage.zip(moment.running);
    state.is_some_and(|(usage, running)| usage > KV_FULL || usage + usage / running.max(1.0) > 1.0)
}

fn no_reuse(reuse: &Reuse) -> Option<Seen> {
    let (length, cached) = (reuse.prompt_tokens / reuse.requests, reuse.cached_tokens / reuse.prompt_tokens);
    let ideal = reuse.ideal_tokens.map(|tokens| tokens / reuse.prompt_tokens);
    let is_long = reuse.requests >= MIN_REQUESTS && length >= LONG_PROMPT_TOKENS;
    (is_long && cached < 0.1 && ideal.is_none_or(|ideal| ideal >= 0.2)).then(|| Seen {
        symptom: "long prompts are computed afresh",
        evidence: format!(
            "they average {} tokens, and {} came from the cache{}",
            figure(length),
            percent(cached),
            ideal.map(|ideal| format!(" where {} could have", percent(ideal))).unwrap_or_default()
        ),
        advice: Advice::Engines("no_reuse"),
    })
}

fn long_prompts(tail: &Tail) -> Option<Seen> {
    let long = tail.prompt_p50 * LONG_PROMPT;
    let has_tail = tail.requests >= MIN_TAIL_REQUESTS && tail.ttft_p99 >= tail.ttft_p50.times(SLOW_TTFT);
    let few_are_long = tail.prompt_p80 < long && tail.prompt_p99 >= long;
    (has_tail && few_are_long && tail.explained.is_none_or(|share| share >= 0.5)).then(|| {
        let explained =
            |share| format!("; {} of the slow requests had such a prompt or waited behind one", percent(share));
        Seen {
            symptom: "a few long prompts make the TTFT tail",
            evidence: format!(
                "from p50 to p99, TTFT goes from {} to {} and prompts from {} to {} tokens{}",
                tail.ttft_p50,
                tail.ttft_p99,
                figure(tail.prompt_p50),
                figure(tail.prompt_p99),
                tail.explained.map(explained).unwrap_or_default()
            ),
            advice: Advice::Engines("long_prompts"),
        }
    })
}

/// The typical pace of a stretch's first and last third, if the speed fell beyond its noise and the load did not move.
fn fall(paces: &[Pace]) -> Option<(Pace, Pace)> {
    let third = Some(paces.len() / 3).filter(|_| paces.len() >= MIN_PACES)?;
    let typical = |paces: &[Pace]| {
        let slownesses: Vec<f64> = paces.iter().map(|pace| -pace.tokens_per_s.max(1e-3).ln()).collect();
        let pace = Pace {
            tokens_per_s: median(paces.iter().map(|pace| pace.tokens_per_s))?,
            requests: paces.iter().map(|pace| pace.requests).sum::<f64>() / paces.len() as f64,
            prompt_tokens: median(paces.iter().filter_map(|pace| pace.prompt_tokens)),
        };
        let (slowness, error) = mean_and_error(&slownesses)?;
        Some((pace, slowness, error?))
    };
    let (first, first_slowness, first_error) = typical(&paces[..third])?;
    let (last, last_slowness, last_error) = typical(&paces[paces.len() - third..])?;
    let is_steady = (last.requests / first.requests - 1.0).abs() <= STEADY_WITHIN;
    let is_clear = last_slowness - first_slowness > 4.0 * first_error.hypot(last_error);
    (is_steady && is_clear && last.tokens_per_s < first.tokens_per_s * SLOWED_TO).then_some((first, last))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn diagnose(signs: &Signs) -> Vec<(Symptom, String)> {
        let advice = ["slots_busy", "kv_full", "idle_gpu", "slowing"].map(|key| (key.to_owned(), key.to_owned()));
        let found = signs.diagnose("engine", &advice.into()).into_iter();
        let without_reason = |advice: String| advice.split(';').next().unwrap().to_owned();
        found.map(|diagnosis| (diagnosis.code, without_reason(diagnosis.advice.unwrap_or_default()))).collect()
    }

    fn steady(moment: Moment) -> Signs {
        Signs { moments: vec![moment; 10], ..Signs::default() }
    }

    fn paces(of: impl Fn(f64) -> (f64, f64)) -> Vec<Vec<Pace>> {
        let pace = |(tokens_per_s, requests)| Pace { tokens_per_s, requests, prompt_tokens: None };
        vec![(0..30).map(|second| pace(of(second.into()))).collect()]
    }

    #[test]
    fn a_queue_is_put_down_to_the_cache_where_no_further_request_fits_and_otherwise_to_the_slots() {
        let queue =
            |usage| Moment { running: Some(2.0), waiting: Some(2.0), kv_usage: Some(usage), ..Moment::default() };
        assert_eq!(diagnose(&steady(queue(0.8))), [(Symptom::KvFull, "kv_full".into())]);
        assert_eq!(diagnose(&steady(queue(0.3))), [(Symptom::SlotsBusy, "slots_busy".into())]);
        assert_eq!(
            diagnose(&Signs { slots: Some(2), ..steady(queue(0.8)) }),
            [(Symptom::SlotsBusy, "slots_busy".into())]
        );
        assert_eq!(diagnose(&Signs { slots: Some(4), ..steady(queue(0.3)) }), []);
    }

    #[test]
    fn a_passing_queue_is_no_symptom() {
        let mut signs = steady(Moment { running: Some(1.0), waiting: Some(0.0), ..Moment::default() });
        signs.moments[..2].fill(Moment { running: Some(1.0), waiting: Some(9.0), ..Moment::default() });
        assert_eq!(diagnose(&signs), []);
    }

    #[test]
    fn an_idle_gpu_is_a_symptom_only_while_requests_run_slowly() {
        let signs = |running, usage, speed| Signs {
            paces: paces(|_| (speed, 1.0)),
            ..steady(Moment { running: Some(running), gpu_usage: Some(usage), ..Moment::default() })
        };
        assert_eq!(diagnose(&signs(1.0, 0.05, 8.0)), [(Symptom::IdleGpu, "idle_gpu".into())]);
        for silent in [signs(1.0, 0.95, 8.0), signs(1.0, 0.05, 300.0), signs(0.0, 0.05, 8.0)] {
            assert_eq!(diagnose(&silent), []);
        }
    }

    #[test]
    fn a_fall_in_speed_is_advised_on_by_its_cause() {
        let falling = |moment| Signs { paces: paces(|second| (100.0 - 2.0 * second, 4.0)), ..steady(moment) };
        assert_eq!(diagnose(&falling(Moment::default())), [(Symptom::Slowing, "slowing".into())]);
        let hot = Moment { gpu_throttled: true, ..Moment::default() };
        assert_eq!(diagnose(&falling(hot)), [(Symptom::Slowing, COOLING.into())]);
        let full = Moment { kv_usage: Some(0.97), ..Moment::default() };
        assert_eq!(diagnose(&falling(full))[1], (Symptom::Slowing, "kv_full".into()));
    }

    #[test]
    fn a_fall_under_growing_load_or_within_the_noise_is_no_symptom() {
        let growing = paces(|second| (100.0 - 2.0 * second, 1.0 + second));
        let noisy = paces(|second| (if second % 2.0 == 0.0 { 400.0 } else { 60.0 - second }, 4.0));
        for paces in [growing, noisy] {
            assert_eq!(diagnose(&Signs { paces, ..Signs::default() }), []);
        }
    }
}
