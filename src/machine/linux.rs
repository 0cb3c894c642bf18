//! Processes and hardware as Linux shows them in /proc and /sys.

use std::fs::read_to_string;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Signal, getpid, set_child_subreaper, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::ResourceUsage;
use crate::model::{Hardware, WallClock};
use crate::time::Nanos;

pub fn allowed_cpus() -> Option<Vec<usize>> {
    let allowed = sched_getaffinity(None).ok()?;
    Some((0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect())
}

/// Sets this process's name, makes it the reaper of its orphaned descendants, and pins it to `cpus` unless that is
/// empty.
pub fn become_supervisor(name: &str, cpus: &[usize]) {
    let _ = std::fs::write("/proc/self/comm", name);
    let _ = set_child_subreaper(Some(getpid()));
    let mut set = CpuSet::new();
    cpus.iter().filter(|cpu| **cpu < CpuSet::MAX_CPU).for_each(|cpu| set.set(*cpu));
    if !cpus.is_empty()
        && let Err(cause) = sched_setaffinity(None, &set)
    {
        eprintln!("cannot pin the engine to its CPUs: {cause}");
    }
}

/// A thread that cannot be pinned runs where the system puts it.
pub fn pin_thread(cpu: usize) {
    let mut set = CpuSet::new();
    set.set(cpu.min(CpuSet::MAX_CPU - 1));
    let _ = sched_setaffinity(None, &set);
}

pub fn die_with_parent(command: &mut Command) {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
}

/// The fields of /proc/PID/stat from the third on. The second, the name, may itself hold spaces and brackets.
fn stat(pid: u32) -> Option<Vec<u64>> {
    let text = read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(text.rsplit_once(')')?.1.split_whitespace().take(22).map(|field| field.parse().unwrap_or(0)).collect())
}

pub fn descendants(ancestor: u32) -> Vec<u32> {
    let pids = std::fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let parents: Vec<(u32, u64)> = pids.filter_map(|pid| Some((pid, *stat(pid)?.get(1)?))).collect();
    let mut found = vec![ancestor];
    let mut visited = 0;
    while let Some(parent) = found.get(visited).copied().filter(|_| visited <= parents.len()) {
        found.extend(parents.iter().filter(|(_, its_parent)| *its_parent == u64::from(parent)).map(|(pid, _)| *pid));
        visited += 1;
    }
    found.split_off(1)
}

/// Resident memory is summed, so pages that the processes share count more than once.
pub fn usage(pids: &[u32]) -> Option<ResourceUsage> {
    let stats: Vec<Vec<u64>> = pids.iter().filter_map(|pid| stat(*pid)).filter(|stat| stat.len() == 22).collect();
    let ticks: u64 = stats.iter().flat_map(|stat| &stat[11..15]).sum();
    let pages: u64 = stats.iter().map(|stat| stat[21]).sum();
    let cpu_seconds = ticks as f64 / rustix::param::clock_ticks_per_second() as f64;
    (!stats.is_empty())
        .then_some(ResourceUsage { cpu_seconds, memory_bytes: pages * rustix::param::page_size() as u64 })
}

pub fn hardware() -> Hardware {
    let field = |file: &str, name: &str| {
        let text = read_to_string(file).ok()?;
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim().to_owned()))
    };
    let markers = [
        ("/.dockerenv", "Docker"),
        ("/run/.containerenv", "Podman"),
        ("/.singularity.d", "Apptainer"),
        ("/var/run/secrets/kubernetes.io", "Kubernetes"),
    ];
    Hardware {
        cpu: field("/proc/cpuinfo", "model name"),
        cpu_governor: read_trimmed("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
        memory_bytes: field("/proc/meminfo", "MemTotal")
            .and_then(|size| Some(size.strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)),
        container: markers.iter().find(|(path, _)| Path::new(path).exists()).map(|(_, name)| (*name).to_owned()),
        ..Hardware::default()
    }
}

/// Asks the scheduler to run this thread soon after it wakes, even beside an engine that keeps every core busy.
/// A short time slice needs no privilege, and works from Linux 6.12; the raised priority works only for root.
pub fn prefer_prompt_wakeups() {
    #[repr(C)]
    #[derive(Default)]
    struct Attributes {
        size: u32,
        policy: u32,
        flags: u64,
        nice: i32,
        priority: u32,
        runtime_ns: u64,
        deadline_and_period: [u64; 2],
    }
    let current = rustix::process::getpriority_process(None).unwrap_or(0);
    for nice in [current.min(-10), current] {
        let attributes =
            Attributes { size: size_of::<Attributes>() as u32, nice, runtime_ns: 100_000, ..Attributes::default() };
        // SAFETY: the pointer is to a live `struct sched_attr` of the stated size, which the kernel only reads.
        if unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) } == 0 {
            return;
        }
    }
}

fn read_trimmed(path: &str) -> Option<String> {
    read_to_string(path).ok().map(|text| text.trim().to_owned())
}

pub fn local_ports() -> Option<u32> {
    let range = read_trimmed("/proc/sys/net/ipv4/ip_local_port_range")?;
    let (first, last) = range.split_once(char::is_whitespace)?;
    (last.trim().parse::<u32>().ok()? + 1).checked_sub(first.parse().ok()?)
}

pub fn clock_source() -> Option<String> {
    read_trimmed("/sys/devices/system/clocksource/clocksource0/current_clocksource")
}

/// The boot id identifies the clock, since containers on one kernel share both.
pub fn wall_clock() -> WallClock {
    // SAFETY: all zeroes are a valid `timex`, and with no mode set the kernel only fills it in.
    let (state, reading) = unsafe {
        let mut reading: libc::timex = std::mem::zeroed();
        (libc::adjtimex(&raw mut reading), reading)
    };
    let is_synchronized = (0..libc::TIME_ERROR).contains(&state);
    WallClock {
        machine: read_trimmed("/proc/sys/kernel/random/boot_id"),
        error_ns: is_synchronized.then(|| Nanos::from_secs(reading.maxerror as f64 / 1e6)),
    }
}

/// glibc keeps small blocks that were freed, and takes new memory for large ones.
pub fn release_freed_memory() {
    // SAFETY: it takes no pointer, and locks each heap that it visits.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
