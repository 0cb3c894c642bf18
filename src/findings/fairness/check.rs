//! A fairness check and what it found.

use serde::Serialize;

use super::handicaps::{EngineBuild, Sharing};
use crate::model::{Label, Tokens};

#[derive(Clone, Debug)]
pub struct FairnessCheck {
    pub kind: CheckKind,
    pub result: CheckResult,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckKind {
    Prompts,
    PromptTokens,
    OutputTokens,
    KvSize,
    Precision,
    CacheHits,
    Device,
    Build,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckStatus {
    Fair,
    Unfair,
    Unknown,
}

#[derive(Clone, Debug)]
pub enum CheckResult {
    /// Of the pairs of requests with the same index on two engines, those that were planned differently.
    Prompts {
        pairs: usize,
        differing: usize,
    },
    /// Of the pairs whose tokens both engines counted. The example is the first that differed.
    Lengths {
        pairs: usize,
        differing: usize,
        example: Option<[(Label, Tokens); 2]>,
    },
    /// Every size that the engines had alike.
    SameKvSize(Vec<u64>),
    /// The sizes are the same for the longest requests, but an engine holds more or fewer tokens in others, and a
    /// level ran more requests at once than are sure to fit.
    SameKvSizeForLongest(Vec<u64>),
    /// `level` is where the engines had these sizes, if they had others elsewhere.
    DifferentKvSizes {
        sizes: Vec<(Label, u64)>,
        level: Option<u32>,
    },
    UnknownKvSize {
        engines: Vec<Label>,
    },
    SamePrecision(String),
    DifferentPrecisions,
    DifferentModels,
    /// In their experts, or in whether they have recurrent layers.
    DifferentLayers,
    UnknownPrecision,
    NoUnplannedHits {
        requests: usize,
    },
    UnplannedHits {
        requests: usize,
        engines: Vec<String>,
    },
    UnknownHits {
        engines: Vec<String>,
    },
    Alternated,
    /// Of the two engines that came closest to sharing a device.
    Device {
        engines: [String; 2],
        sharing: DeviceSharing,
    },
    /// For each engine, in the lineup's order.
    Builds(Vec<EngineBuild>),
}

/// How two engines that ran at the same time were placed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceSharing {
    Simulated,
    OwnHosts,
    OwnGpus,
    OwnCpus,
    /// Both are behind one remote host name.
    SameHostName,
    SameGpu,
    /// Both were attached on this machine, so their CPUs are not known.
    SameMachine,
    SameCores,
}

impl DeviceSharing {
    pub fn status(self) -> CheckStatus {
        match self {
            Self::Simulated | Self::OwnHosts | Self::OwnGpus | Self::OwnCpus => CheckStatus::Fair,
            Self::SameHostName => CheckStatus::Unknown,
            Self::SameGpu | Self::SameMachine | Self::SameCores => CheckStatus::Unfair,
        }
    }
}

impl FairnessCheck {
    pub fn status(&self) -> CheckStatus {
        use CheckResult::*;
        match &self.result {
            Prompts { pairs: 0, .. } | Lengths { pairs: 0, .. } => CheckStatus::Unknown,
            Prompts { differing: 0, .. } | Lengths { differing: 0, .. } => CheckStatus::Fair,
            Prompts { .. } | Lengths { .. } => CheckStatus::Unfair,
            SameKvSize(_) | SamePrecision(_) | NoUnplannedHits { .. } | Alternated => CheckStatus::Fair,
            DifferentKvSizes { .. }
            | DifferentPrecisions
            | DifferentModels
            | DifferentLayers
            | UnplannedHits { .. } => CheckStatus::Unfair,
            SameKvSizeForLongest(_) | UnknownKvSize { .. } | UnknownPrecision | UnknownHits { .. } => {
                CheckStatus::Unknown
            }
            Device { sharing, .. } => sharing.status(),
            Builds(builds) => {
                let mut handicaps = builds.iter().flat_map(|build| &build.handicaps);
                if handicaps.any(|handicap| handicap.sharing == Sharing::NotShared) {
                    CheckStatus::Unfair
                } else if builds.iter().any(|build| build.not_checked.is_some() || !build.not_seen.is_empty()) {
                    CheckStatus::Unknown
                } else {
                    CheckStatus::Fair
                }
            }
        }
    }
}
