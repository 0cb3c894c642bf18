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

/// The most that an engine's devices can do together in a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DevicePeak {
    pub source: PeakSource,
    /// CPUs or GPUs.
    pub devices: usize,
    /// In 32 bits on a CPU, and in 16 on a GPU's tensor cores.
    pub gflop_s: Option<f64>,
    pub gb_s: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeakSource {
    /// On CPUs.
    Measured,
    /// From the GPUs' clocks, cores and memory bus.
    Nvml,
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
