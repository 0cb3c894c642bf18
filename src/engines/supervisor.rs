//! The small process between abreast and a launched engine, which makes sure that no part of it outlives abreast.
//!
//! vLLM's children survive a kill of their parent, and abreast cannot clean up after its own `kill -9`. The supervisor
//! adopts every orphan below it, and ends them all when its standard input closes, for whatever reason. A container's
//! processes may be a daemon's children, so it is stopped through its client.

use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group};

use super::container::ContainerHandle;
use crate::machine;

/// The first argument that makes this program a supervisor, and its process name, which `pkill abreast` does not match.
pub const NAME: &str = "engine-keeper";

const GRACE_PERIOD: Duration = Duration::from_secs(3);
/// If a byte comes before the end of the input.
const SHORT_GRACE_PERIOD: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Takes the CPUs as a comma-separated list, the container or an empty word, and then the engine's command. Exits as the
/// engine did.
pub fn main(args: &[String]) -> u8 {
    let [cpus, container, program, args @ ..] = args else { return 2 };
    let interrupt = crate::interrupt::Interrupt::install();
    machine::become_supervisor(NAME, &cpus.split(',').filter_map(|cpu| cpu.parse().ok()).collect::<Vec<usize>>());
    let mut command = Command::new(program);
    command.args(args).stdin(Stdio::null()).process_group(0);
    machine::die_with_parent(&mut command);
    let mut engine = match command.spawn() {
        Ok(engine) => engine,
        Err(cause) => {
            eprintln!("cannot run {program}: {cause}");
            return 127;
        }
    };
    let (closed, on_close) = mpsc::channel();
    std::thread::spawn(move || closed.send(std::io::stdin().read(&mut [0]).is_ok_and(|bytes| bytes > 0)));
    let mut grace_period = GRACE_PERIOD;
    let status = loop {
        let ended = engine.try_wait().ok().flatten();
        if ended.is_some() || interrupt.is_requested() {
            break ended;
        }
        match on_close.recv_timeout(POLL_INTERVAL) {
            Err(RecvTimeoutError::Timeout) => continue,
            Ok(true) => grace_period = SHORT_GRACE_PERIOD,
            _ => {}
        }
        break None;
    };
    let remaining = ContainerHandle::from_word(container).filter(|container| !container.remove());
    stop_all(Pid::from_child(&engine), grace_period);
    // Its client may have created it just after the first attempt.
    if let Some(container) = remaining.filter(|_| status.is_none()) {
        container.remove();
    }
    status.map_or(0, |status| status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

fn stop_all(group: Pid, grace_period: Duration) {
    let signal_all = |signal| {
        let _ = kill_process_group(group, signal);
        // llama.cpp aborts on a second SIGTERM, so the group's processes are not signalled again.
        let descendants =
            machine::descendants(std::process::id()).into_iter().filter_map(|pid| Pid::from_raw(pid as i32));
        for pid in descendants.filter(|pid| rustix::process::getpgid(Some(*pid)) != Ok(group)) {
            let _ = kill_process(pid, signal);
        }
    };
    signal_all(Signal::TERM);
    let started = Instant::now();
    while started.elapsed() < GRACE_PERIOD * 4 {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => continue,
            Err(_) if rustix::process::test_kill_process_group(group).is_err() => return,
            _ if started.elapsed() > grace_period => signal_all(Signal::KILL),
            _ => {}
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
