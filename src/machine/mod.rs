//! The machine that abreast runs on. The Linux-only functions are in `linux.rs`, and `fallback.rs` replaces it on other
//! systems.

mod gpu;
mod gpu_use;
mod multiply_add;
mod peak;
mod process_tree;
mod procfs;
mod rapl;
mod resources;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "fallback.rs")]
mod system;

use std::collections::BTreeMap;
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use gpu::Gpus;
pub use gpu_use::{MemoryUsed, VISIBLE_DEVICES, unreleased_memory, visible_gpus};
pub use peak::cpu_peak;
pub use process_tree::ProcessTree;
pub use procfs::{Process, cpu_flags, listeners};
pub use rapl::CpuPackages;
pub use resources::ResourceUsage;
pub use system::{
    allowed_cpus, become_supervisor, clock_source, descendants, die_with_parent, local_ports, prefer_prompt_wakeups,
    release_freed_memory, usage, wall_clock,
};

use crate::model::Hardware;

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
            hardware.gpus = gpus.describe();
            hardware.gpu_driver = gpus.driver();
            hardware.cuda = gpus.cuda();
        }
        hardware
    }
}

/// Searches for a program as the system would for a child process whose environment has `env` added.
pub fn find_program(name: &str, env: &BTreeMap<String, String>) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(PathBuf::from(name)).filter(|path| path.is_file());
    }
    let search = env.get("PATH").map(Into::into).or_else(|| std::env::var_os("PATH"))?;
    std::env::split_paths(&search).map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// Raises the limit on open files as far as is allowed, and returns it.
pub fn raise_file_limit() -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    // macOS refuses a limit that it calls unlimited, and any above 10,240 on older versions.
    let raised = |wanted: &u64| {
        Some(*wanted) > current && setrlimit(Resource::Nofile, Rlimit { current: Some(*wanted), maximum }).is_ok()
    };
    [maximum.unwrap_or(1 << 20), 10_240].into_iter().find(raised).or(current).unwrap_or(u64::MAX)
}

/// Linux stalls a multi-threaded process for tens of milliseconds whenever its file descriptor table doubles. Opening
/// one high descriptor grows the table in advance.
pub fn make_room_for_files() {
    let highest = raise_file_limit().min(1 << 16) as i32 - 1;
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest);
}
