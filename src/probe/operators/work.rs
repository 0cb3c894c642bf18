//! An operator's arithmetic and bytes. Sizes are floats, so that no shape from a file can overflow.

use crate::model::{Operator, Span};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub flops: f64,
    pub bytes: f64,
}

impl Work {
    /// For each input and each number of its state: decaying and updating the state takes 3, and reading it out 2.
    pub fn of_scan(inputs: f64, state_size: f64, input_bytes: f64, state_bytes: f64) -> Work {
        Work { flops: 5.0 * inputs * state_size, bytes: 2.0 * (input_bytes + state_bytes) }
    }

    pub fn plus(self, other: Work) -> Work {
        Work { flops: self.flops + other.flops, bytes: self.bytes + other.bytes }
    }

    pub fn store_in(self, operator: &mut Operator) {
        let count =
            |value: f64| Some(value.round()).filter(|value| (0.0..9e18).contains(value)).map(|value| value as u64);
        operator.flops = count(self.flops);
        operator.bytes = count(self.bytes);
    }
}

/// What a step's attention has to do, for one head. An attention kernel's shapes are padded, or lack the lengths.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionLoad {
    pub queries: f64,
    /// The keys that the queries attend to, each counted for every query.
    pub pairs: f64,
    /// The same, each counted once.
    pub keys: f64,
}

impl AttentionLoad {
    /// `window` is the most keys that a query attends to. None if the batch lacks its positions.
    pub fn of(batch: &Span, window: f64) -> Option<AttentionLoad> {
        let mut load = AttentionLoad { queries: 0.0, pairs: 0.0, keys: 0.0 };
        for (tokens, position) in batch.tokens.iter().zip(&batch.positions) {
            let (tokens, position) = (f64::from(*tokens), f64::from(*position));
            let inside_window = (window - position).clamp(0.0, tokens);
            let beyond_window = tokens - inside_window;
            load.queries += tokens;
            load.pairs += inside_window * (position + (inside_window + 1.0) / 2.0);
            load.pairs += if beyond_window > 0.0 { beyond_window * window } else { 0.0 };
            load.keys += position.min(window - 1.0) + tokens;
        }
        (load.queries > 0.0).then_some(load)
    }
}

/// The share of the experts that tokens read if each chooses its own at random. It is exact for one token.
pub fn share_of_experts(experts: f64, chosen_per_token: f64, tokens: f64) -> f64 {
    1.0 - (1.0 - (chosen_per_token / experts).min(1.0)).powf(tokens)
}
