//! The machine that a run was made on.

use serde::{Deserialize, Serialize};

use crate::time::Nanos;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hardware {
    pub system: String,
    pub cpu: Option<String>,
    pub cpu_count: Option<usize>,
    pub cpu_governor: Option<String>,
    pub memory_bytes: Option<u64>,
    /// The kind of container that abreast itself ran in.
    pub container: Option<String>,
    pub gpus: Vec<Gpu>,
    pub gpu_driver: Option<String>,
    pub cuda: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    pub model: Option<String>,
    pub memory_bytes: Option<u64>,
    pub power_limit_watts: Option<f64>,
    /// P0 is the fastest.
    pub power_state: Option<String>,
    /// Its PCIe link, and the nearest device that it shares with the first GPU.
    pub topology: Option<String>,
}

/// How far times from two machines can be compared.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WallClock {
    /// The same for all that read the same clock.
    pub machine: Option<String>,
    /// The most that it may be off, by the kernel's own account. None if it is not synchronized.
    pub error_ns: Option<Nanos>,
}
