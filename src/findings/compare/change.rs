//! The change in one metric from one run to another.

use serde::Serialize;

use crate::findings::engine_level::EngineLevel;
use crate::findings::results::LevelResult;

/// One engine at one level in one of the two runs, where at least one request started.
pub struct MeasuredLevel<'a> {
    pub engine_level: &'a EngineLevel<'a>,
    pub result: &'a LevelResult,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    OutputTokensPerS,
    InputTokensPerS,
    RequestsPerS,
    TtftP50Ms,
    TtftP95Ms,
    TpotP50Ms,
    TpotP95Ms,
    EndToEndP50Ms,
    EndToEndP95Ms,
    /// Failed, or still unanswered when the drain ended.
    FailedShare,
    /// Of the window, without any token while requests were open.
    StalledShare,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeVerdict {
    /// The whole interval lies beyond the threshold.
    Worse,
    Better,
    /// The change is within the threshold, and its interval rules out a regression.
    Same,
    /// The interval reaches to both sides of the threshold, or a growing queue allows no interval.
    Unclear,
    TooFewSamples,
}

#[derive(Debug, Serialize)]
pub struct Change {
    pub metric: Measure,
    pub before: f64,
    pub after: f64,
    /// After ÷ before − 1; for a share, after − before.
    pub change: f64,
    pub interval: Option<(f64, f64)>,
    pub verdict: ChangeVerdict,
    /// It is not shown to be worse, and a regression in it cannot be ruled out either.
    pub may_be_worse: bool,
}

impl Measure {
    pub fn is_share(self) -> bool {
        matches!(self, Measure::FailedShare | Measure::StalledShare)
    }

    pub fn is_rate(self) -> bool {
        matches!(self, Measure::OutputTokensPerS | Measure::InputTokensPerS | Measure::RequestsPerS)
    }

    pub fn is_tail(self) -> bool {
        matches!(self, Measure::TtftP95Ms | Measure::TpotP95Ms | Measure::EndToEndP95Ms)
    }
}
