//! The series that are scraped from engines or sampled from their processes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Running,
    Waiting,
    /// From 0 to 1.
    KvUsage,
    /// Cached ones included.
    PromptTokens,
    /// Cached ones left out.
    ComputedPromptTokens,
    CachedTokens,
    OutputTokens,
    /// Counted only when their request ends.
    FinishedOutputTokens,
    Requests,
    Preemptions,
    Steps,
    /// Guessed by speculative decoding.
    DraftTokens,
    AcceptedDraftTokens,
    /// One for each request in each step that had a draft for it.
    Drafts,
    /// A histogram's buckets.
    TtftSeconds,
    /// A histogram's buckets, in tokens.
    PromptLengths,
    // Sampled by abreast itself.
    CpuSeconds,
    MemoryBytes,
    GpuUsage,
    GpuMemoryBytes,
    GpuWatts,
    GpuCelsius,
    GpuThrottled,
    GpuJoules,
    /// Of all CPU packages of the machine, whatever ran on them.
    CpuJoules,
}

impl Metric {
    pub fn is_histogram(self) -> bool {
        matches!(self, Metric::TtftSeconds | Metric::PromptLengths)
    }

    /// From the engine's processes and GPUs, and not from its metrics page.
    pub fn is_sampled_by_abreast(self) -> bool {
        self >= Metric::CpuSeconds
    }

    /// Amounts add up over labels; shares and temperatures take the highest.
    pub fn join(self, a: f64, b: f64) -> f64 {
        match self {
            Metric::KvUsage | Metric::GpuUsage | Metric::GpuCelsius | Metric::GpuThrottled => a.max(b),
            _ => a + b,
        }
    }
}
