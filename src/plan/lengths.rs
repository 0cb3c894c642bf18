//! Exact statistics of many lengths.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::model::Tokens;

/// How often each length occurs.
#[derive(Clone, Debug, Default)]
pub struct LengthCounts {
    /// Indexed by the length.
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

impl LengthCounts {
    pub(super) fn add(&mut self, tokens: Tokens, times: u64) {
        match tokens as usize {
            short @ ..65_536 => {
                self.short.resize(self.short.len().max(short + 1), 0);
                self.short[short] += times;
            }
            _ => *self.long.entry(tokens).or_default() += times,
        }
    }

    pub fn merge(&mut self, other: &LengthCounts, times: u64) {
        other.iter().for_each(|(tokens, count)| self.add(tokens, count * times));
    }

    /// Each length that occurs, in order, with its count.
    pub fn iter(&self) -> impl Iterator<Item = (Tokens, u64)> {
        let short = (0..).zip(self.short.iter().copied()).filter(|(_, count)| *count > 0);
        short.chain(self.long.iter().map(|(tokens, count)| (*tokens, *count)))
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
