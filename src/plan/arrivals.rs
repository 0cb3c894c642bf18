//! Arrival times of an open loop. They are sampled at a rate of 1, and then scaled to the rate or to its stages.

use rand::RngExt;
use rand_distr::{Exp1, Gamma};

use super::Load;
use super::random::{Purpose, generator};
use crate::model::Phase;
use crate::time::Nanos;
use crate::workload::{Arrival, ArrivalProcess, RateStage};

pub fn times(arrival: &Arrival, load: Load, seed: u64, phase: Phase) -> impl Iterator<Item = Nanos> + Send + use<> {
    let constant_rate = match (load, phase) {
        (Load::Rate(rate), _) => Some(rate),
        (_, Phase::Warmup) => arrival.stages.first().map(|stage| stage.rate),
        (_, Phase::Cooldown) => arrival.stages.last().map(|stage| stage.to.unwrap_or(stage.rate)),
        _ => None,
    };
    let stages = arrival.stages.clone();
    times_at_unit_rate(arrival, seed).map_while(move |count| match constant_rate {
        Some(rate) => (rate > 0.0).then(|| Nanos::from_secs(count / rate)),
        None => time_in_stages(&stages, count),
    })
}

fn times_at_unit_rate(arrival: &Arrival, seed: u64) -> impl Iterator<Item = f64> + Send + use<> {
    let process = arrival.process();
    let gamma = arrival.cv.and_then(|cv| Gamma::new(cv.powi(-2), cv.powi(2)).ok());
    let mut random = generator(seed, Purpose::Arrival, 0);
    let mut sum = 0.0;
    (0_u64..).map(move |index| {
        if process == ArrivalProcess::Constant {
            return index as f64;
        }
        sum += match gamma {
            Some(gamma) => random.sample(gamma),
            None => random.sample::<f64, _>(Exp1),
        };
        sum
    })
}

/// The time by which `count` arrivals are expected, if the stages last that long.
fn time_in_stages(stages: &[RateStage], mut count: f64) -> Option<Nanos> {
    let mut start = Nanos::ZERO;
    for RateStage { duration, rate, to } in stages {
        let seconds = duration.0.as_secs();
        let last_rate = to.unwrap_or(*rate);
        let expected = (rate + last_rate) / 2.0 * seconds;
        if count < expected {
            // The root of rate·t + slope·t²/2 = count, in the form that stays exact as the slope nears 0.
            let slope = (last_rate - rate) / seconds;
            let offset = if count > 0.0 {
                2.0 * count / (rate + (rate * rate + 2.0 * slope * count).max(0.0).sqrt())
            } else {
                0.0
            };
            return Some(start + Nanos::from_secs(offset));
        }
        count -= expected;
        start = start + duration.0;
    }
    None
}
