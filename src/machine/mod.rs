//! The machine that abreast runs on. What only Linux has sits in one module, with a plain one in its place elsewhere.

mod gpu;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
mod system;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

pub use gpu::{Gpu, Gpus};
pub use system::{allowed_cpus, become_keeper, descendants, die_with_parent, prefer_prompt_wakeups, usage};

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

/// What a set of processes has used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub memory_bytes: u64,
}

impl Hardware {
    pub fn read(gpus: Option<&Gpus>) -> Hardware {
        let name = rustix::system::uname();
        let system = [name.sysname(), name.release(), name.machine()].map(|part| part.to_string_lossy()).join(" ");
        let mut hardware = Hardware {
            system,
            cpu_count: std::thread::available_parallelism().ok().map(Into::into),
            ..system::hardware()
        };
        if let Some(gpus) = gpus {
            (hardware.gpus, hardware.gpu_driver, hardware.cuda) = (gpus.describe(), gpus.driver(), gpus.cuda());
        }
        hardware
    }
}

/// Raises the limit on open files as far as is allowed, and gives it.
pub fn raise_file_limit() -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS refuses a limit that it calls unlimited, and any above 10,240 on older versions.
    let raised = |wanted: &u64| {
        Some(*wanted) > current && setrlimit(Resource::Nofile, Rlimit { current: Some(*wanted), maximum }).is_ok()
    };
    [maximum.unwrap_or(1 << 20), 10_240].into_iter().find(raised).or(current).unwrap_or(u64::MAX)
}
