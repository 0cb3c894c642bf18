//! Starts an engine on a free port, waits until it is ready, keeps its log, and stops it when dropped.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, PipeReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::{Pid, Signal, getpgid, kill_process_group};

use super::container::{Container, ContainerHandle};
use super::variables::{HiddenValues, names_a_credential};
use super::{Address, Http, KnownSettings, LaunchCommand, given_variables, supervisor};
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::machine::ProcessTree;
use crate::time::{Nanos, monotonic};
use crate::{machine, secrets};

const TAIL_LINES: usize = 15;
const MAX_LINE_BYTES: u64 = 1 << 16;
/// The start of the log, which facts are read from.
const HEAD_BYTES: usize = 1 << 20;

/// Both engines answer their health check at once, however busy they are.
pub const HEALTH_TIMEOUT: Nanos = Nanos::secs(10);

pub struct EngineProcess {
    /// As it was started, with its port.
    pub command: LaunchCommand,
    pub address: Address,
    supervisor: Child,
    container: Option<ContainerHandle>,
    /// The engine's process group, once it is ready.
    group: Option<Pid>,
    log: Arc<Mutex<Log>>,
    started: Nanos,
}

#[derive(Default)]
struct Log {
    head: String,
    tail: VecDeque<String>,
    /// Python reports it again in each process that it ends, and the last of those may not name it.
    first_exception: Option<String>,
}

impl EngineProcess {
    pub fn start(
        command: &LaunchCommand,
        container: Option<&Container>,
        settings: &KnownSettings,
        cpus: Option<&[usize]>,
        log_path: &Path,
    ) -> Result<EngineProcess> {
        let failed = |cause: std::io::Error| Error::engine(format!("cannot start it: {cause}"));
        let listener = TcpListener::bind(("127.0.0.1", command.fixed_port().unwrap_or(0))).map_err(failed)?;
        let port = listener.local_addr().map_err(failed)?.port();
        drop(listener);
        let command = command.on_port(port);
        secrets::remember_environment();
        let (words, env, container) = match container.map(|container| container.wrap(&command, settings)).transpose()? {
            Some(client) => (client.words, client.env, Some(client.handle)),
            None => (command.words(), command.env.clone(), None),
        };
        for (name, value) in given_variables(&command.env, &words) {
            if names_a_credential(name) && !settings.includes(name) {
                secrets::remember(value);
            }
        }
        let hidden = settings.hidden_values(&command.env, &words);
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(log_path)
            .map_err(|cause| Error::file("write", log_path, cause))?;
        writeln!(file, "$ {}", crate::text::shell_line(&settings.redact_command(&words))).map_err(failed)?;
        let (output, input) = std::io::pipe().map_err(failed)?;
        let cpus: Vec<String> = cpus.unwrap_or_default().iter().map(usize::to_string).collect();
        // The loader's variables go through `env`, so that a preloaded probe stays out of the supervisor.
        let (loader, plain): (Vec<_>, Vec<_>) =
            env.iter().partition(|(name, _)| name.starts_with("LD_") || name.starts_with("DYLD_"));
        let through_env = loader.iter().map(|(name, value)| format!("{name}={value}"));
        let mut supervisor = std::process::Command::new(std::env::current_exe().map_err(failed)?);
        supervisor.arg0(supervisor::NAME).args([supervisor::NAME, &cpus.join(",")]).envs(plain);
        supervisor.arg(container.as_ref().map(ContainerHandle::to_word).unwrap_or_default());
        supervisor.args(loader.first().map(|_| "env")).args(through_env).args(words);
        supervisor.stdin(Stdio::piped()).stdout(input.try_clone().map_err(failed)?).stderr(input).process_group(0);
        let log = Arc::<Mutex<Log>>::default();
        let started = monotonic();
        let running = EngineProcess {
            address: Address::loopback(port)?,
            supervisor: supervisor.spawn().map_err(failed)?,
            container,
            group: None,
            command,
            log: log.clone(),
            started,
        };
        std::thread::spawn(move || copy_log(output, file, &log, &hidden));
        Ok(running)
    }

    /// Returns the time since it was started.
    pub fn wait_until_ready(&mut self, http: &Http, path: &str, timeout: Nanos, interrupt: Interrupt) -> Result<Nanos> {
        loop {
            if let Some(report) = self.exit_report() {
                return Err(Error::engine(format!("before it was ready, {report}")));
            }
            let http = http.clone();
            let path = path.to_owned();
            let answered = interrupt.run_blocking(move || http.get_within(&path, Duration::from_secs(2)))?;
            let waited = monotonic() - self.started;
            if answered.is_ok_and(|reply| reply.status == 200) {
                let engine =
                    machine::descendants(self.supervisor.id()).first().and_then(|pid| Pid::from_raw(*pid as i32));
                self.group = engine.and_then(|pid| getpgid(Some(pid)).ok());
                return Ok(waited);
            }
            if waited > timeout {
                let error = Error::engine(format!("it was not ready after {timeout}. {}", self.log_tail()));
                return Err(error.help("if it is only slow to load, raise `ready_timeout` in the lineup"));
            }
            interrupt.check()?;
            std::thread::sleep(waited.times(0.02).clamp(Nanos::millis(10), Nanos::millis(200)).to_duration());
        }
    }

    /// How it ended, if it has, with the end of its log.
    pub fn exit_report(&mut self) -> Option<String> {
        self.supervisor.try_wait().ok()??;
        let code = self.exit_code();
        // The thread that copies the log drops its reference after the last line.
        let deadline = monotonic() + Nanos::millis(500);
        while Arc::strong_count(&self.log) > 1 && monotonic() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        let how = if code > 128 {
            format!("was killed by signal {}", code - 128)
        } else {
            format!("exited with code {code}")
        };
        Some(format!("it {how}. {}", self.log_tail()))
    }

    /// Waits for the supervisor. If that was killed, the engine's processes are still running, so they are killed here.
    fn exit_code(&mut self) -> i32 {
        let code = self.supervisor.wait().ok().and_then(|status| status.code());
        if let Some(group) = self.group.take().filter(|_| code.is_none()) {
            let _ = kill_process_group(group, Signal::KILL);
        }
        if let Some(container) = self.container.take().filter(|_| code.is_none()) {
            container.remove();
        }
        code.unwrap_or(137)
    }

    /// Describes the failure if the engine is running and does not answer at `path`.
    pub fn hang_report(&self, http: &Http, path: &str, interrupt: Interrupt) -> Option<String> {
        let http = http.clone();
        let path = path.to_owned();
        let answered = interrupt.run_blocking(move || http.get_within(&path, HEALTH_TIMEOUT.to_duration())).ok()?;
        answered.err().map(|cause| format!("it stopped answering ({cause}). {}", self.log_tail()))
    }

    pub fn log_tail(&self) -> String {
        let Log { tail, first_exception, .. } = &*self.log();
        if tail.is_empty() {
            return "Its log is empty.".into();
        }
        let earlier = first_exception.iter().filter(|first| !tail.iter().any(|line| line.contains(*first)));
        let lines = tail.iter().cloned().chain(earlier.map(|first| format!("(The first exception was {first})")));
        lines.fold("Its log ends:".into(), |text, line| {
            format!("{text}\n  {}", crate::text::clipped(line.trim_end(), 400))
        })
    }

    /// Whether the end of its log names `flag` in an error, and not merely in a list of flags.
    pub fn refused_flag(&self, flag: &str) -> bool {
        let is_complaint = |line: &str| ["error", "unknown", "unrecognized"].iter().any(|word| line.contains(word));
        self.log().tail.iter().any(|line| line.contains(flag) && is_complaint(&line.to_lowercase()))
    }

    pub fn log_head(&self) -> String {
        self.log().head.clone()
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// None for a container whose processes are not this machine's.
    pub fn processes(&self) -> Option<ProcessTree> {
        match &self.container {
            Some(container) => container.pid().map(ProcessTree::From),
            None => Some(ProcessTree::Below(self.supervisor.id())),
        }
    }

    /// Begins to stop it without waiting, so that several engines can stop in parallel.
    pub fn begin_stop(&mut self, may_kill: bool) {
        if let Some(mut input) = self.supervisor.stdin.take().filter(|_| may_kill) {
            let _ = input.write_all(&[0]);
        }
    }
}

impl Drop for EngineProcess {
    fn drop(&mut self) {
        self.begin_stop(false);
        self.exit_code();
    }
}

/// From a word such as `ValueError:` on.
fn exception_in(line: &str) -> Option<&str> {
    let (before, _) = line.split_once("Error: ")?;
    let before = before.trim_end_matches(|letter: char| letter.is_ascii_alphanumeric() || letter == '.');
    (before.is_empty() || before.ends_with(' ')).then(|| line[before.len()..].trim_end())
}

/// Keeps reading even if the disk is full, since a blocked pipe would stall the engine.
fn copy_log(output: PipeReader, mut file: File, log: &Mutex<Log>, hidden: &HiddenValues) {
    let mut output = BufReader::new(output);
    let mut bytes = Vec::new();
    while output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).is_ok_and(|read| read > 0) {
        let line = secrets::redact(&String::from_utf8_lossy(&bytes));
        bytes.clear();
        // Facts are read from the head, and a hidden value may be an ordinary word there, such as `bfloat16`.
        let shown = hidden.redact(&line);
        let _ = file.write_all(shown.as_bytes());
        let mut log = log.lock().unwrap_or_else(PoisonError::into_inner);
        if log.head.len() < HEAD_BYTES {
            log.head.push_str(&line);
        }
        if log.first_exception.is_none() {
            log.first_exception = exception_in(&shown).map(str::to_owned);
        }
        if log.tail.len() == TAIL_LINES {
            log.tail.pop_front();
        }
        log.tail.push_back(shown);
    }
}

#[cfg(test)]
mod tests {
    use super::exception_in;

    #[test]
    fn an_exception_is_found_behind_its_log_prefix_and_not_in_a_quotation() {
        let raised = "(Worker pid=7) ERROR 01-01 [executor.py:1063] NotImplementedError: FP8 needs AVX-512.\n";
        assert_eq!(exception_in(raised), Some("NotImplementedError: FP8 needs AVX-512."));
        assert_eq!(exception_in("torch.OutOfMemoryError: no room"), Some("torch.OutOfMemoryError: no room"));
        assert_eq!(exception_in("WARNING This can cause errors like `OSError: [Errno 24]`"), None);
    }
}
