//! What a predicted run keeps in its manifest: how its engines were fitted, its intervals, and its answers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{KvPool, Routing, ServerSettings, Tokens};

/// A batch up to this many times as large as any of the source's still counts as seen.
const SEEN_MARGIN: f64 = 1.25;

/// One with this many times fewer requests does not.
const FEWER_REQUESTS_MARGIN: f64 = 1.5;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Prediction {
    /// The run or the recording that it was fitted to.
    pub source: String,
    pub fits: Vec<FitRecord>,
    pub levels: Vec<PredictedLevel>,
    pub what_ifs: Vec<WhatIfs>,
    pub cliffs: Vec<Cliff>,
    pub fleets: Vec<FleetSizes>,
    /// The job was too large for the questions to be answered unasked.
    pub has_skipped_questions: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FitRecord {
    /// Its name in the source.
    pub engine: String,
    pub evidence: FitEvidence,
    pub requests: u64,
    pub settings: ServerSettings,
    /// The settings that the source does not hold, and that were taken from the engine file.
    pub assumed: Vec<Setting>,
    /// Where the source has probes, the scheduler against them.
    pub agreement: Option<Agreement>,
    /// The source's own requests, simulated, against their measured means: 0.02 is 2% too long.
    pub errors: BTreeMap<Figure, f64>,
    /// The root mean square of the same for each of its passes, and of their p99 TTFTs, as a logarithm.
    pub pass_errors: BTreeMap<Figure, f64>,
    /// The cached share of the source's prompts, as measured and as simulated.
    pub cached_shares: Option<(f64, f64)>,
    pub seen: SeenShapes,
    /// Those that its passes had.
    pub kv_pools: Vec<KvPool>,
    /// The milliseconds of a forward pass with this many tokens, without attention.
    pub pass_ms: Vec<(Tokens, f64)>,
}

/// From the weakest to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FitEvidence {
    RequestTimes,
    TokenTimes,
    Batches,
}

/// The simulated scheduler, given the arrivals that probes saw, against what the engine did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Agreement {
    pub steps: u64,
    pub same_steps: u64,
    pub requests: u64,
    /// With the same cached tokens, preemptions, output tokens and outcome.
    pub same_requests: u64,
    /// As measured.
    pub cached_tokens: u64,
    pub preemptions: u64,
    pub cut: u64,
    pub failed: u64,
}

/// What `--with` and `--was` set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Setting {
    Slots,
    BatchTokens,
    MicroBatchTokens,
    KvTokens,
    BlockTokens,
    KvPool,
    PrefixCaching,
    HostCacheTokens,
    Replicas,
    Routing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    OutputTokensPerS,
    TtftMeanMs,
    TtftP99Ms,
    TpotMeanMs,
    EndToEndMeanMs,
}

impl Figure {
    pub const ALL: [Figure; 5] =
        [Figure::OutputTokensPerS, Figure::TtftMeanMs, Figure::TtftP99Ms, Figure::TpotMeanMs, Figure::EndToEndMeanMs];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BatchShape {
    pub requests: u32,
    /// In one forward pass.
    pub tokens: Tokens,
    /// Of the longest request.
    pub context_tokens: Tokens,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SeenShapes {
    pub fewest_requests: u32,
    /// Each of its sizes may be from another batch.
    pub largest: BatchShape,
    /// Where nearly all prompts had about one length, that length.
    #[serde(default)]
    pub only_prompt_tokens: Option<Tokens>,
}

impl BatchShape {
    /// The larger of each size.
    pub fn with(self, other: BatchShape) -> BatchShape {
        BatchShape {
            requests: self.requests.max(other.requests),
            tokens: self.tokens.max(other.tokens),
            context_tokens: self.context_tokens.max(other.context_tokens),
        }
    }

    pub fn sizes(self) -> [u32; 3] {
        [self.requests, self.tokens, self.context_tokens]
    }
}

impl SeenShapes {
    pub fn is_beyond(size: u32, seen: u32) -> bool {
        f64::from(size) > SEEN_MARGIN * f64::from(seen)
    }

    /// How much larger a batch is than any seen, as the logarithm of a factor. None if it counts as no larger.
    pub fn excess(&self, shape: BatchShape) -> Option<f64> {
        let sizes = shape.sizes().into_iter().zip(self.largest.sizes());
        let beyond = sizes.filter(|(size, seen)| Self::is_beyond(*size, *seen));
        beyond.map(|(size, seen)| f64::from(size) / f64::from(seen.max(1))).reduce(f64::max).map(f64::ln)
    }

    /// How much longer or shorter a prompt is than the source's only length, as the logarithm of a factor.
    pub fn prompt_distance(&self, tokens: Tokens) -> Option<f64> {
        let only = self.only_prompt_tokens?;
        let (shorter, longer) = (only.min(tokens).max(1), only.max(tokens));
        Self::is_beyond(longer, shorter).then(|| (f64::from(longer) / f64::from(shorter)).ln())
    }

    /// The same for a batch with fewer requests.
    pub fn shortfall(&self, shape: BatchShape) -> Option<f64> {
        let factor = f64::from(self.fewest_requests) / f64::from(shape.requests.max(1));
        (factor >= FEWER_REQUESTS_MARGIN).then(|| factor.ln())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Predicted {
    pub value: f64,
    pub interval: (f64, f64),
}

/// One engine at one load.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Forecast {
    pub settings: ServerSettings,
    pub figures: BTreeMap<Figure, Predicted>,
    pub requests: u64,
    pub failed: u64,
    pub cut: u64,
    pub preemptions: u64,
    /// Whether any request was preempted, cut, failed or kept waiting for want of KV cache.
    pub fills_kv_cache: bool,
    pub cached_share: Option<f64>,
    /// An open loop whose queue keeps growing, so that its latencies depend on the length of the window.
    pub is_overloaded: bool,
    pub good_share: Option<f64>,
    /// At the predicted speed, and at the slow and the fast end of the interval.
    pub meets_slo: Option<[bool; 3]>,
    pub largest_batch: BatchShape,
    /// The share of the engine's time in batches that the source had nothing like.
    pub unseen_share: f64,
    /// Whether its prompts are longer or shorter than those of a source that had only one length.
    #[serde(default)]
    pub has_other_prompts: bool,
    /// Whether its host cache holds so many more prompts than the source's, or fewer, that its TTFT is in doubt.
    #[serde(default)]
    pub has_other_host_cache: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PredictedLevel {
    pub engine: String,
    /// Its position in `fits`.
    pub fit: usize,
    pub level: u32,
    #[serde(flatten)]
    pub forecast: Forecast,
}

/// One change at a time to one engine at one level.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WhatIfs {
    pub engine: String,
    pub level: u32,
    pub changes: Vec<(Variation, Forecast)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Variation {
    /// The source's settings, in place of those of `--with`.
    AsItWas,
    /// This many times the load, which has this label.
    Load(f64, String),
    /// This many times the setting.
    Setting(Setting, f64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cliff {
    pub engine: String,
    pub level: u32,
    /// The smallest KV cache that does not fill at this load, with its interval. None if no size helps.
    pub least_kv_tokens: Option<Predicted>,
    /// The labels of the heaviest load that fits the present cache, and of the lightest that does not.
    pub fitting_load: Option<String>,
    pub filling_load: Option<String>,
    /// By size of the cache.
    pub curve: Vec<Forecast>,
}

/// The fewest replicas that meet the SLO, for each way of routing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FleetSizes {
    pub engine: String,
    pub level: u32,
    pub price_per_hour: Option<f64>,
    pub routings: Vec<FleetSize>,
}

pub const MAX_REPLICAS: u32 = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FleetSize {
    pub routing: Routing,
    /// None if no number that was tried meets it.
    pub replicas: Option<u32>,
    /// At the fast and the slow end of the interval.
    pub interval: (Option<u32>, Option<u32>),
    pub cached_share: Option<f64>,
    pub cost_per_million_output_tokens: Option<f64>,
    /// Each number of replicas that was tried, with its share of good requests.
    pub curve: Vec<(u32, f64)>,
}

impl Forecast {
    /// Of its requests, those that failed or were cut.
    pub fn lost_share(&self) -> f64 {
        (self.failed + self.cut) as f64 / self.requests.max(1) as f64
    }

    /// From a figure to the further end of its interval, as a logarithm.
    pub fn widest_margin(&self) -> f64 {
        let margins = self.figures.values().flat_map(|it| [it.value / it.interval.0, it.interval.1 / it.value]);
        margins.map(f64::ln).filter(|margin| margin.is_finite()).fold(0.0, f64::max)
    }
}

impl Prediction {
    pub fn forecast(&self, engine: &str, level: u32) -> Option<&Forecast> {
        self.levels.iter().find(|found| found.engine == engine && found.level == level).map(|found| &found.forecast)
    }
}
