//! Doubts about a measurement. Each names its remedy.

mod engine;
mod load;
mod whole;

use serde::{Deserialize, Serialize};

use super::drift::Drift;
use super::results::LevelResult;
use crate::model::{Manifest, Outcome, Run};

/// A send lag matters from this long, and from these shares of the TTFT and of an SLO's limit.
const MIN_LAG_MS: f64 = 5.0;
const MIN_LAG_SHARE_OF_TTFT: f64 = 0.1;
const MIN_LAG_SHARE_OF_LIMIT: f64 = 0.05;

pub const CLIENT_REMEDY: &str = "give abreast a free core or more --threads; `abreast doctor` shows its ceiling";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WarningKind {
    Simulated,
    Partial,
    EngineDied,
    LostEvents,
    Failures,
    Stalled,
    Overloaded,
    ShortWindow,
    NotSent,
    ClientLimit,
    FewerUsers,
    Unfair,
    SharedHandicap,
    Drift,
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
    pub code: WarningKind,
    pub engine: Option<String>,
    /// The levels that it is about; none where it is about all.
    pub levels: Vec<u32>,
    pub message: String,
    pub remedy: String,
}

impl Warning {
    pub fn new(code: WarningKind, message: impl Into<String>, remedy: impl Into<String>) -> Warning {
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

pub fn find(run: &Run, results: &[LevelResult], drift: &[Drift]) -> Vec<Warning> {
    let engines = run.manifest.engines.iter().flat_map(|engine| engine::find(run, engine, results));
    whole::find(run).into_iter().chain(engines).chain(load::find(run, results, drift)).collect()
}

/// The 99th percentile of the send lag, where it is long enough to change a conclusion. An open loop's latencies
/// include the lag. A closed loop's leave it out, so there it matters only as idle time.
pub fn client_delay_ms(run: &Run, result: &LevelResult) -> Option<f64> {
    let lag = result.send_lag_ms.as_ref()?;
    if result.users.is_some() {
        let cycle_ms = result.end_to_end_ms.as_ref().map_or(0.0, |all| all.p50.value);
        return (lag.mean > (cycle_ms / 50.0).max(1.0)).then_some(lag.p99.value);
    }
    let slo = run.manifest.level(result.level).and_then(|level| level.slo.as_ref());
    let limit = slo.and_then(|slo| slo.ttft.into_iter().chain(slo.e2e).map(|limit| limit.0).min());
    let floor_ms = limit.map_or(0.0, |limit| limit.as_millis() * MIN_LAG_SHARE_OF_LIMIT).max(MIN_LAG_MS);
    let matters = |lag_ms: f64, ttft_ms: f64| lag_ms > floor_ms && lag_ms > ttft_ms * MIN_LAG_SHARE_OF_TTFT;
    let (ttft_p50, ttft_p99) = result.ttft_ms.as_ref().map_or((0.0, 0.0), |all| (all.p50.value, all.p99.value));
    (matters(lag.p50.value, ttft_p50) || matters(lag.p99.value, ttft_p99)).then_some(lag.p99.value)
}

pub fn outcome_name(outcome: Outcome) -> String {
    serde_json::json!(outcome).as_str().unwrap_or_default().to_owned()
}
