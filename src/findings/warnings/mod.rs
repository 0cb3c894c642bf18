//! Doubts about a measurement. Each names its remedy.

mod engine;
mod whole;

use serde::{Deserialize, Serialize};

use super::results::LevelResult;
use crate::tables::{Manifest, Run};
use crate::wire::Outcome;

/// Sends later than this, and later than a hundredth of the TTFT, are abreast's own delay.
const LATE_MS: f64 = 5.0;

pub const CLIENT_REMEDY: &str = "give abreast a free core or more --threads; `abreast doctor` shows its ceiling";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    Simulated,
    Partial,
    EngineDied,
    LostEvents,
    Failures,
    NotSent,
    ClientLimit,
    FewerUsers,
    Unfair,
    Uncontrolled,
    ShortAnswers,
    InputLengths,
    ApproximateLengths,
    UncountedTokens,
    MergedEvents,
    ModelLoad,
    Unfinished,
    ClockStep,
    RefusedOptions,
    SkippedRows,
    NoCachedTokens,
    NoMetrics,
    Probes,
    Shards,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Warning {
    pub code: Doubt,
    pub engine: Option<String>,
    /// The levels that it is about; none where it is about all.
    pub levels: Vec<u32>,
    pub message: String,
    pub remedy: String,
}

impl Warning {
    pub fn new(code: Doubt, message: impl Into<String>, remedy: impl Into<String>) -> Warning {
        Warning { code, engine: None, levels: Vec::new(), message: message.into(), remedy: remedy.into() }
    }

    /// The message, after whom and which levels it is about.
    pub fn sentence(&self, manifest: &Manifest) -> String {
        let levels = at_levels(&self.levels, manifest);
        self.engine
            .as_ref()
            .map_or_else(|| self.message.clone(), |engine| format!("{engine}{levels}: {}", self.message))
    }

    fn at(mut self, levels: impl IntoIterator<Item = u32>) -> Warning {
        self.levels = std::collections::BTreeSet::from_iter(levels).into_iter().collect();
        self
    }
}

/// As in " at 4 users". Nothing where they are all of the run's levels, or none.
pub fn at_levels(levels: &[u32], manifest: &Manifest) -> String {
    let labels = levels.iter().filter_map(|level| manifest.level(*level)).map(|level| &*level.label);
    match levels.len() {
        count if count == 0 || count == manifest.levels.len() => String::new(),
        1..=3 => format!(" at {}", labels.collect::<Vec<_>>().join("; ")),
        count => format!(" at {count} levels"),
    }
}

pub fn find(run: &Run, results: &[LevelResult]) -> Vec<Warning> {
    let engines = run.manifest.engines.iter().flat_map(|engine| engine::find(run, engine, results));
    whole::find(run).into_iter().chain(engines).collect()
}

/// The 99th percentile of the send lag, where it is long enough to matter. A closed loop's latencies leave the lag
/// out, so there it matters only as idle time.
pub fn client_delay_ms(result: &LevelResult) -> Option<f64> {
    let lag = result.send_lag_ms.as_ref()?;
    let typical = |of: &Option<super::Distribution>| of.as_ref().map_or(0.0, |distribution| distribution.p50.value);
    let matters = match result.users {
        Some(_) => lag.mean > (typical(&result.end_to_end_ms) / 50.0).max(1.0),
        None => lag.p99.value > (typical(&result.ttft_ms) / 100.0).max(LATE_MS),
    };
    matters.then_some(lag.p99.value)
}

pub fn outcome_name(outcome: Outcome) -> String {
    serde_json::json!(outcome).as_str().unwrap_or_default().to_owned()
}
