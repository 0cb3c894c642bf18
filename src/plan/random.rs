//! Random sampling. Each seed, purpose and index has its own generator, so that changing one setting, such as the rate,
//! changes no other random value.

use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::Sessions;
use crate::model::Tokens;
use crate::workload::{Length, LengthDistribution, Workload};

#[derive(Clone, Copy)]
pub enum Purpose {
    Input = 1,
    Output = 2,
    Group = 3,
    Arrival = 4,
    Think = 5,
    Turns = 6,
    TurnPause = 7,
    Cancel = 8,
}

pub fn generator(seed: u64, purpose: Purpose, index: u64) -> ChaCha8Rng {
    let mut key = [0; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    key[8] = purpose as u8;
    let mut generator = ChaCha8Rng::from_seed(key);
    generator.set_stream(index);
    generator
}

pub fn sample_length(length: &Length, random: &mut ChaCha8Rng) -> Tokens {
    let sample = match &length.distribution {
        LengthDistribution::Uniform => return random.random_range(length.min..=length.max),
        LengthDistribution::Normal { mean, sd } => mean + sd * random.sample::<f64, _>(StandardNormal),
        LengthDistribution::LogNormal { median, sigma } => {
            median * (sigma * random.sample::<f64, _>(StandardNormal)).exp()
        }
        LengthDistribution::Mixture(parts) => {
            let mut left: f64 = random.random();
            let is_chosen = |(share, _): &&(f64, Length)| {
                left -= share;
                left < 0.0
            };
            let part = parts.iter().find(is_chosen).or(parts.last());
            part.map_or(1, |(_, part)| sample_length(part, random)).into()
        }
    };
    (sample.round() as Tokens).clamp(length.min, length.max)
}

/// Adds the think time after each session, and picks the requests that are cancelled and after how many tokens.
pub fn with_think_time_and_cancellations(workload: Arc<Workload>, seed: u64, sessions: Sessions) -> Sessions {
    let think_time = workload.arrival.as_ref().and_then(|arrival| arrival.think_time);
    if think_time.is_none() && workload.cancel.share == 0.0 {
        return sessions;
    }
    Box::new(sessions.map(move |mut session| {
        let quantile = generator(seed, Purpose::Think, session.number).random();
        session.think_time = think_time.unwrap_or_default().quantile(quantile);
        for request in session.requests.iter_mut().filter(|request| request.output_tokens > 1) {
            let mut random = generator(seed, Purpose::Cancel, request.index as u64);
            request.cancel_after =
                random.random_bool(workload.cancel.share).then(|| random.random_range(1..request.output_tokens));
        }
        session
    }))
}
