//! The functions of `linux.rs` on other systems. There an engine is stopped by its process group, and its CPU time and
//! memory are not sampled.

use std::process::Command;

use super::ResourceUsage;
use crate::model::{Hardware, WallClock};

pub fn allowed_cpus() -> Option<Vec<usize>> {
    None
}

pub fn become_supervisor(_name: &str, _cpus: &[usize]) {}

pub fn pin_thread(_cpu: usize) {}

pub fn die_with_parent(_command: &mut Command) {}

pub fn descendants(_ancestor: u32) -> Vec<u32> {
    Vec::new()
}

pub fn usage(_pids: &[u32]) -> Option<ResourceUsage> {
    None
}

pub fn hardware() -> Hardware {
    let sysctl = |name: &str| {
        let output = Command::new("/usr/sbin/sysctl")
            .args(["-n", name])
            .output()
            .ok()
            .filter(|output| output.status.success())?;
        Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    Hardware {
        cpu: sysctl("machdep.cpu.brand_string"),
        memory_bytes: sysctl("hw.memsize").and_then(|size| size.parse().ok()),
        ..Hardware::default()
    }
}

pub fn prefer_prompt_wakeups() {}

pub fn local_ports() -> Option<u32> {
    None
}

pub fn clock_source() -> Option<String> {
    None
}

pub fn wall_clock() -> WallClock {
    WallClock::default()
}

pub fn release_freed_memory() {}
