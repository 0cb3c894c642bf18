//! What was seen of an engine's build, and of settings that handicap it.

use serde::{Deserialize, Serialize};

/// What was seen of one engine's build and settings.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BuildRecord {
    /// Why this machine's CPU and GPUs are not known to be the engine's. None if its process was found here.
    pub not_seen_here: Option<String>,
    /// None if its engine file knows of no GPU.
    pub gpu: Option<GpuUse>,
    /// Those that cannot matter on its device are left out.
    pub handicaps: Vec<HandicapRecord>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuUse {
    pub is_used: Option<bool>,
    pub seen_in: Option<String>,
    pub remedy: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HandicapRecord {
    pub name: String,
    #[serde(flatten)]
    pub presence: Presence,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Presence {
    Present { phrase: String, seen_in: String, remedy: String },
    Absent,
    Unknown { reason: String },
}
