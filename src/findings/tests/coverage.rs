//! Every kind of 95% interval holds the truth in at least 90% of seeded runs of a one-slot queue at 50% and 80% load.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Exp1, StandardNormal};

use super::queue::{Engine, Load, Plan, engine, plan};
use crate::findings::compare::{Measure, MeasuredLevel, changes};
use crate::findings::engine_level::EngineLevel;
use crate::findings::results;
use crate::findings::stats::NoInterval;
use crate::findings::verdict::Contest;
use crate::findings::{Distribution, LevelResult, Verdict};
use crate::model::Outcome;

const SEEDS: u64 = 200;
const LOADS: [f64; 2] = [0.5, 0.8];

/// The times of the second engine over those of the first.
const FASTER: f64 = 0.85;
const NOISE: f64 = 0.3;

/// The first engine's mean service time: its 0.1 s times the mean of its lognormal noise.
fn service_time() -> f64 {
    0.1 * (NOISE * NOISE / 2.0).exp()
}

fn engines() -> [Engine; 2] {
    let with_speed =
        |name, speed: f64| Engine { prefill: 0.02 * speed, tpot: 0.08 * speed, noise: NOISE, ..engine(name) };
    [with_speed("usual", 1.0), with_speed("faster", FASTER)]
}

/// With about `requests` in each repeat's window.
fn queue_plan(load: f64, requests: f64, repeats: u32, seed: u64) -> Plan {
    let rate = load / service_time();
    Plan { output_tokens: 2, warmup: 40.0 / rate, window: requests / rate, repeats, seed, ..plan(&[Load::Rate(rate)]) }
}

/// Sorted latencies in ms of a very long run, from Lindley's recursion and none of the code under test.
struct Truth {
    ttft: Vec<f64>,
    tpot: Vec<f64>,
    end_to_end: Vec<f64>,
}

impl Truth {
    fn of(load: f64, speed: f64) -> Truth {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let mut truth = Truth { ttft: Vec::new(), tpot: Vec::new(), end_to_end: Vec::new() };
        let mut wait = 0.0;
        for _ in 0..400_000 {
            let service = 100.0 * speed * (NOISE * random.sample::<f64, _>(StandardNormal)).exp();
            truth.ttft.push(wait + 0.2 * service);
            truth.tpot.push(0.8 * service);
            truth.end_to_end.push(wait + service);
            wait = f64::max(0.0, wait + service - 1e3 * service_time() / load * random.sample::<f64, _>(Exp1));
        }
        for values in [&mut truth.ttft, &mut truth.tpot, &mut truth.end_to_end] {
            values.sort_unstable_by(f64::total_cmp);
        }
        truth
    }
}

fn at(sorted: &[f64], percent: usize) -> f64 {
    sorted[sorted.len() * percent / 100]
}

/// For each kind of interval: how many were given, and how many of those held the truth.
#[derive(Debug, Default)]
struct Tally(BTreeMap<String, (u64, u64)>);

impl Tally {
    fn add(&mut self, kind: impl Into<String>, interval: Option<(f64, f64)>, truth: f64) {
        let (given, held) = self.0.entry(kind.into()).or_default();
        *given += u64::from(interval.is_some());
        *held += u64::from(interval.is_some_and(|(low, high)| (low..=high).contains(&truth)));
    }

    fn add_percentiles(&mut self, name: &str, found: &Option<Distribution>, truth: &[f64], percents: &[usize]) {
        let found = found.as_ref().unwrap();
        for (percent, percentile) in [(50, found.p50), (90, found.p90), (95, found.p95), (99, found.p99)] {
            if percents.contains(&percent) {
                self.add(format!("{name} p{percent}"), percentile.interval, at(truth, percent));
            }
        }
    }

    fn add_latencies(&mut self, result: &LevelResult, truth: &Truth, percents: &[usize]) {
        self.add_percentiles("TTFT", &result.ttft_ms, &truth.ttft, percents);
        self.add_percentiles("TPOT", &result.tpot_ms, &truth.tpot, percents);
        self.add_percentiles("token gap", &result.token_gap_ms, &truth.tpot, percents);
        self.add_percentiles("end to end", &result.end_to_end_ms, &truth.end_to_end, percents);
    }

    /// Withholding intervals is no way to pass.
    #[track_caller]
    fn assert_covers(&self, setting: &str) {
        println!("{setting}: {:?}", self.0);
        for (kind, (given, held)) in &self.0 {
            assert!(*given * 10 >= SEEDS * 8 && *held * 10 >= *given * 9, "{setting}, {kind}: {held} of {given}");
        }
    }
}

#[test]
fn percentiles_of_a_single_repeat() {
    for load in LOADS {
        let truth = Truth::of(load, 1.0);
        for (requests, percents) in [(100.0, &[50][..]), (520.0, &[50, 90, 95, 99])] {
            let mut tally = Tally::default();
            for seed in 0..SEEDS {
                let run = queue_plan(load, requests, 1, seed).run(&engines()[..1]);
                tally.add_latencies(&results::measure(&run).unwrap().results[0], &truth, percents);
            }
            tally.assert_covers(&format!("{requests} requests at load {load}"));
        }
    }
}

#[test]
fn percentiles_rates_ratios_and_changes_of_three_repeats() {
    for load in LOADS {
        let (truth, faster_truth) = (Truth::of(load, 1.0), Truth::of(load, FASTER));
        let mut tally = Tally::default();
        for seed in 0..SEEDS {
            let run = queue_plan(load, 100.0, 3, seed).run(&engines());
            let (engine_levels, results) = (EngineLevel::all(&run), results::measure(&run).unwrap().results);
            let (usual, faster) = (&results[0], &results[1]);
            tally.add_latencies(usual, &truth, &[50, 90, 95]);
            let rate = load / service_time();
            tally.add("requests/s", usual.requests_per_s.as_ref().unwrap().interval, rate);
            tally.add("input tokens/s", usual.input_tokens_per_s.as_ref().unwrap().interval, 100.0 * rate);
            tally.add("output tokens/s", usual.output_tokens_per_s.as_ref().unwrap().interval, 2.0 * rate);
            let contest = Contest::of(&[faster], &[usual]);
            let ratio = |of: fn(&Truth) -> &Vec<f64>| at(of(&faster_truth), 50) / at(of(&truth), 50);
            tally.add("throughput ratio", contest.throughput_ratio.unwrap().interval, 1.0);
            tally.add("TTFT ratio", contest.ttft_ratio.unwrap().interval, ratio(|truth| &truth.ttft));
            tally.add("TPOT ratio", contest.tpot_ratio.unwrap().interval, FASTER);
            tally.add("end-to-end ratio", contest.end_to_end_ratio.unwrap().interval, ratio(|truth| &truth.end_to_end));
            add_changes(&mut tally, &engine_levels, &results, &truth, &faster_truth);
        }
        tally.assert_covers(&format!("load {load}"));
    }
}

#[test]
fn changes_between_single_repeats() {
    for load in LOADS {
        let (truth, faster_truth) = (Truth::of(load, 1.0), Truth::of(load, FASTER));
        let mut tally = Tally::default();
        for seed in 0..SEEDS {
            let run = queue_plan(load, 300.0, 1, seed).run(&engines());
            add_changes(
                &mut tally,
                &EngineLevel::all(&run),
                &results::measure(&run).unwrap().results,
                &truth,
                &faster_truth,
            );
        }
        tally.assert_covers(&format!("load {load}"));
    }
}

/// `compare` from the first engine to the second.
fn add_changes(
    tally: &mut Tally,
    engine_levels: &[EngineLevel],
    results: &[LevelResult],
    before: &Truth,
    after: &Truth,
) {
    let measured = |engine: usize| MeasuredLevel { engine_level: &engine_levels[engine], result: &results[engine] };
    for change in changes(&measured(0), &measured(1), 0.05) {
        let ratio = |of: fn(&Truth) -> &Vec<f64>, percent| at(of(after), percent) / at(of(before), percent);
        let true_ratio = match change.metric {
            Measure::OutputTokensPerS | Measure::InputTokensPerS | Measure::RequestsPerS => 1.0,
            Measure::TtftP50Ms => ratio(|truth| &truth.ttft, 50),
            Measure::TtftP95Ms => ratio(|truth| &truth.ttft, 95),
            Measure::TpotP50Ms | Measure::TpotP95Ms => FASTER,
            Measure::EndToEndP50Ms => ratio(|truth| &truth.end_to_end, 50),
            Measure::EndToEndP95Ms => ratio(|truth| &truth.end_to_end, 95),
            Measure::FailedShare | Measure::StalledShare => continue,
        };
        tally.add(format!("change in {:?}", change.metric), change.interval, true_ratio - 1.0);
    }
}

/// Requests that wait too long fail, so failures come in bursts as they do in a real queue.
#[test]
fn changes_in_the_failed_share() {
    const TIMEOUT_MS: f64 = 300.0;
    for load in LOADS {
        let late_share = |speed| {
            let ttfts = Truth::of(load, speed).ttft;
            1.0 - ttfts.partition_point(|ttft| *ttft <= TIMEOUT_MS) as f64 / ttfts.len() as f64
        };
        let true_change = late_share(FASTER) - late_share(1.0);
        let mut tally = Tally::default();
        for seed in 0..SEEDS {
            let mut tables = queue_plan(load, 300.0, 1, seed).tables(&engines());
            for request in tables.requests.iter_mut().filter(|request| request.ttft().unwrap().as_millis() > TIMEOUT_MS)
            {
                request.outcome = Outcome::Timeout;
            }
            let run = tables.into_run();
            let (engine_levels, results) = (EngineLevel::all(&run), results::measure(&run).unwrap().results);
            let measured =
                |engine: usize| MeasuredLevel { engine_level: &engine_levels[engine], result: &results[engine] };
            let all = changes(&measured(0), &measured(1), 0.05);
            let failed = all.iter().find(|change| change.metric == Measure::FailedShare).unwrap();
            tally.add("change in the failed share", failed.interval, true_change);
        }
        tally.assert_covers(&format!("load {load}"));
    }
}

#[test]
fn a_growing_queue_has_no_interval_and_a_stable_one_is_rarely_taken_for_it() {
    let overloaded = |load: f64| {
        let is_overloaded = |seed: &u64| {
            let result =
                results::measure(&queue_plan(load, 200.0, 1, *seed).run(&engines()[..1])).unwrap().results.remove(0);
            let ttft = result.ttft_ms.unwrap().p50;
            assert_eq!(result.overload.is_some(), ttft.no_interval == Some(NoInterval::QueueGrowing));
            result.overload.is_some() && ttft.interval.is_none()
        };
        (0..100).filter(is_overloaded).count()
    };
    let found = [0.8, 1.5].map(overloaded);
    assert!(found[0] <= 2 && found[1] >= 98, "{found:?}");
}

#[test]
fn equal_engines_rarely_get_a_gap_or_a_drift() {
    for load in LOADS {
        let (mut gaps, mut drifts) = (0, 0);
        for seed in 0..100 {
            let [usual, _] = engines();
            let run = queue_plan(load, 60.0, 3, seed).run(&[Engine { name: "twin", ..usual.clone() }, usual]);
            let results = results::measure(&run).unwrap().results;
            gaps += u32::from(Verdict::is_gap(Contest::of(&[&results[0]], &[&results[1]]).verdict));
            drifts += crate::findings::drift::find(&run).len();
        }
        assert!(gaps <= 10 && drifts <= 10, "at load {load}: {gaps} gaps in 100 runs, {drifts} drifts in 200");
    }
}
