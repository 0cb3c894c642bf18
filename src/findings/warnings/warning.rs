//! What a warning is about.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::findings::drift::Drift;
use crate::findings::fairness::{FairnessCheck, Handicap, Sharing};
use crate::findings::overload::Overload;
use crate::findings::path::IdProblem;
use crate::findings::stalls::Stalls;
use crate::model::{
    Caveat, FirstRows, Label, Missed, Outcome, RequestChange, RequestId, Shard, Skipped, Tokens, Unsent,
};
use crate::time::Nanos;

/// A warning's `code` in `summary.json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WarningKind {
    Simulated,
    Predicted,
    Partial,
    EngineDied,
    LostEvents,
    Failures,
    RateLimited,
    Stalled,
    Overloaded,
    ShortWindow,
    NotSent,
    ClientLimit,
    FewerUsers,
    UnrepresentativeSample,
    Unfair,
    SharedHandicap,
    Drift,
    Uncontrolled,
    ShortAnswers,
    LongAnswers,
    HiddenReasoning,
    SpeculationOnRandomWords,
    InputLengths,
    ApproximateLengths,
    UncountedTokens,
    MergedEvents,
    ModelLoad,
    Unfinished,
    ClockStep,
    RefusedOptions,
    SkippedRows,
    UnsentParts,
    NoCachedTokens,
    NoMetrics,
    Replicas,
    Probes,
    Operators,
    Shards,
}

#[derive(Clone, Debug)]
pub struct Warning {
    /// None where it is about the whole run.
    pub engine: Option<String>,
    /// Empty where it is about all levels.
    pub levels: Vec<u32>,
    pub problem: Problem,
}

/// How many of an engine's requests have a problem, of those at the levels that have it.
#[derive(Clone, Copy, Debug)]
pub struct Affected {
    pub requests: usize,
    pub of: usize,
}

/// Where several requests or levels have a problem, its figures are those of one of them.
#[derive(Clone, Debug)]
pub enum Problem {
    // The whole run.
    /// The run is a prediction. Its doubts are in its manifest.
    Predicted,
    Simulated {
        engines: Vec<String>,
    },
    Partial,
    OneShard(Shard),
    MissingShards {
        shards: u32,
        missing: Vec<u32>,
    },
    /// None if a shard's clock was not synchronized.
    ShardClocksApart(Option<Nanos>),
    Uncontrolled(Caveat),
    SkippedRows(Vec<Skipped>),
    UnsentParts(Vec<Unsent>),
    UnrepresentativeSample {
        level: u32,
        rows: FirstRows,
    },
    FailedCheck(FairnessCheck),
    Handicap(Handicap),

    // One engine's requests.
    EngineDied {
        log_tail: String,
    },
    Failures {
        affected: Affected,
        outcome: Outcome,
        error: Option<Label>,
    },
    /// They got HTTP 429.
    RateLimited {
        affected: Affected,
        error: Option<Label>,
    },
    NotSent {
        affected: Affected,
        error: Option<Label>,
    },
    /// They were still open when the drain ended.
    Unfinished(Affected),
    FewerUsers {
        begun: usize,
        planned: usize,
    },
    ShortAnswers {
        affected: Affected,
        tokens: Tokens,
        planned: Tokens,
        reached_context_limit: bool,
    },
    /// The engine ended them because they repeated one token.
    RepeatingAnswers(Affected),
    LongAnswers {
        affected: Affected,
        tokens: Tokens,
        planned: Tokens,
    },
    HiddenReasoning {
        affected: Affected,
        hidden: Tokens,
        tokens: Tokens,
    },
    InputLengths {
        affected: Affected,
        tokens: Tokens,
        planned: Tokens,
    },
    NoTokenizer,
    SpeculationOnRandomWords,
    LostEvents(u64),
    ClockStep,
    SendLag {
        p99: Nanos,
    },
    MergedEvents {
        unseen_share: f64,
        longest_read_delay: Nanos,
        /// Speculative decoding wrote several tokens in a step at each of these levels.
        by_speculation: bool,
    },
    ModelLoad(Affected),
    NoUsage(Affected),
    SeveralTokensPerEvent {
        mean: f64,
    },
    RefusedOptions(Vec<String>),
    ChangedRequests(RequestChange),
    NoCachedTokens,
    NoMetrics,
    /// Its metrics came from more than one server.
    Replicas,

    // One engine's steady state.
    Stalled {
        level: u32,
        stalls: Stalls,
    },
    Overloaded {
        level: u32,
        overload: Overload,
        served_per_s: f64,
    },
    /// The requests in flight were still rising when the window ended.
    StillFilling,
    /// Output tokens a second as counted inside the window, and with each request spread over its cycle.
    WindowEdges {
        level: u32,
        counted: f64,
        spread: f64,
    },
    Drift(Drift),

    // One engine's probes.
    NoProbes {
        notes: Vec<String>,
    },
    MissedProbes(Vec<Missed>),
    ProbeIds {
        request_id: RequestId,
        problem: IdProblem,
    },
    NoRequestFollowed,
    LostProbeEvents(u64),
    ProbeNotes(Vec<String>),
    NoOperators,
    /// How much longer most sampled steps took than plain ones, at the level where that was least.
    InflatedSamples(f64),
}

impl Warning {
    pub fn new(problem: Problem) -> Warning {
        Warning::at([], problem)
    }

    pub fn at(levels: impl IntoIterator<Item = u32>, problem: Problem) -> Warning {
        Warning { engine: None, levels: BTreeSet::from_iter(levels).into_iter().collect(), problem }
    }
}

impl Problem {
    pub fn kind(&self) -> WarningKind {
        match self {
            Problem::Predicted => WarningKind::Predicted,
            Problem::Simulated { .. } => WarningKind::Simulated,
            Problem::Partial => WarningKind::Partial,
            Problem::OneShard(_) | Problem::MissingShards { .. } | Problem::ShardClocksApart(_) => WarningKind::Shards,
            Problem::Uncontrolled(_) => WarningKind::Uncontrolled,
            Problem::SkippedRows(_) => WarningKind::SkippedRows,
            Problem::UnsentParts(_) => WarningKind::UnsentParts,
            Problem::UnrepresentativeSample { .. } => WarningKind::UnrepresentativeSample,
            Problem::FailedCheck(_) => WarningKind::Unfair,
            Problem::Handicap(handicap) if handicap.sharing == Sharing::NotShared => WarningKind::Unfair,
            Problem::Handicap(_) => WarningKind::SharedHandicap,
            Problem::EngineDied { .. } => WarningKind::EngineDied,
            Problem::Failures { .. } => WarningKind::Failures,
            Problem::RateLimited { .. } => WarningKind::RateLimited,
            Problem::NotSent { .. } => WarningKind::NotSent,
            Problem::Unfinished(_) => WarningKind::Unfinished,
            Problem::FewerUsers { .. } => WarningKind::FewerUsers,
            Problem::ShortAnswers { .. } | Problem::RepeatingAnswers(_) => WarningKind::ShortAnswers,
            Problem::LongAnswers { .. } => WarningKind::LongAnswers,
            Problem::HiddenReasoning { .. } => WarningKind::HiddenReasoning,
            Problem::InputLengths { .. } => WarningKind::InputLengths,
            Problem::SpeculationOnRandomWords => WarningKind::SpeculationOnRandomWords,
            Problem::NoTokenizer => WarningKind::ApproximateLengths,
            Problem::LostEvents(_) => WarningKind::LostEvents,
            Problem::ClockStep => WarningKind::ClockStep,
            Problem::SendLag { .. } => WarningKind::ClientLimit,
            Problem::MergedEvents { .. } => WarningKind::MergedEvents,
            Problem::ModelLoad(_) => WarningKind::ModelLoad,
            Problem::NoUsage(_) | Problem::SeveralTokensPerEvent { .. } => WarningKind::UncountedTokens,
            Problem::RefusedOptions(_) | Problem::ChangedRequests(_) => WarningKind::RefusedOptions,
            Problem::NoCachedTokens => WarningKind::NoCachedTokens,
            Problem::NoMetrics => WarningKind::NoMetrics,
            Problem::Replicas => WarningKind::Replicas,
            Problem::Stalled { .. } => WarningKind::Stalled,
            Problem::Overloaded { .. } => WarningKind::Overloaded,
            Problem::StillFilling | Problem::WindowEdges { .. } => WarningKind::ShortWindow,
            Problem::Drift(_) => WarningKind::Drift,
            Problem::NoProbes { .. }
            | Problem::MissedProbes(_)
            | Problem::ProbeIds { .. }
            | Problem::NoRequestFollowed
            | Problem::LostProbeEvents(_)
            | Problem::ProbeNotes(_) => WarningKind::Probes,
            Problem::NoOperators | Problem::InflatedSamples(_) => WarningKind::Operators,
        }
    }
}
