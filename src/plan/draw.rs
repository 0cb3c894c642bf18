//! Random draws. Each (seed, purpose, index) has a stream of its own, so that changing one thing changes no other.

use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::Sessions;
use crate::model::Tokens;
use crate::workload::{Length, Shape, Workload};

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

pub fn stream(seed: u64, purpose: Purpose, index: u64) -> ChaCha8Rng {
    let mut key = [0; 32];
    key[..8].copy_from_slice(&seed.to_le_bytes());
    key[8] = purpose as u8;
    let mut stream = ChaCha8Rng::from_seed(key);
    stream.set_stream(index);
    stream
}

pub fn length(length: &Length, random: &mut ChaCha8Rng) -> Tokens {
    let drawn = match &length.shape {
        Shape::Uniform => return random.random_range(length.min..=length.max),
        Shape::Normal { mean, sd } => mean + sd * random.sample::<f64, _>(StandardNormal),
        Shape::LogNormal { median, sigma } => median * (sigma * random.sample::<f64, _>(StandardNormal)).exp(),
        Shape::Mixture(parts) => {
            let mut left: f64 = random.random();
            let reached = |(share, _): &&(f64, Length)| {
                left -= share;
                left < 0.0
            };
            let part = parts.iter().find(reached).or(parts.last());
            part.map_or(1, |(_, part)| self::length(part, random)).into()
        }
    };
    (drawn.round() as Tokens).clamp(length.min, length.max)
}

/// Adds what users do, whatever they send: think between requests, and now and then hang up.
pub fn with_user_behaviour(workload: Arc<Workload>, seed: u64, sessions: Sessions) -> Sessions {
    let think_time = workload.arrival.as_ref().and_then(|arrival| arrival.think_time);
    if think_time.is_none() && workload.cancel.share == 0.0 {
        return sessions;
    }
    Box::new(sessions.map(move |mut session| {
        session.think_time = think_time.unwrap_or_default().at(stream(seed, Purpose::Think, session.number).random());
        for request in session.requests.iter_mut().filter(|request| request.output_tokens > 1) {
            let mut random = stream(seed, Purpose::Cancel, request.index as u64);
            request.cancel_after =
                random.random_bool(workload.cancel.share).then(|| random.random_range(1..request.output_tokens));
        }
        session
    }))
}
