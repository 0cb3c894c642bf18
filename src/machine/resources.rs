//! The CPU time and memory of processes.

/// What a set of processes has used.
#[derive(Clone, Copy, Debug, Default)]
pub struct ResourceUsage {
    pub cpu_seconds: f64,
    pub memory_bytes: u64,
}
