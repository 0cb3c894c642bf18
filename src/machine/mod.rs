//! The machine that abreast runs on. What only Linux has sits in one module, with a plain one in its place elsewhere.

mod gpu;
mod procfs;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
mod system;

use std::collections::BTreeMap;
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use gpu::Gpus;
pub use procfs::{Process, cpu_flags, listeners};
pub use system::{
    allowed_cpus, become_supervisor, clock_source, descendants, die_with_parent, local_ports, prefer_prompt_wakeups,
    usage, wall_clock,
};

use crate::model::Hardware;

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

/// Where a program is, as the system will look it up for a process that gets `env` on top of this one's.
pub fn find_program(name: &str, env: &BTreeMap<String, String>) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(PathBuf::from(name)).filter(|path| path.is_file());
    }
    let search = env.get("PATH").map(Into::into).or_else(|| std::env::var_os("PATH"))?;
    std::env::split_paths(&search).map(|folder| folder.join(name)).find(|path| path.is_file())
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

/// Linux stalls a process that has threads for tens of milliseconds whenever its table of open files doubles.
/// A file with a high number makes the table large once and for all.
pub fn make_room_for_files() {
    let highest = raise_file_limit().min(1 << 16) as i32 - 1;
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest);
}
