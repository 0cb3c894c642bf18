//! Runs a command, prints its process id, and writes its CPU seconds and peak KiB to a file. A child inherits its
//! parent's peak memory, so it is measured from this small program.

use std::error::Error;
use std::process::{Command, ExitCode};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let [file, program, arguments @ ..] = &words[..] else {
        return Err("usage: weigh FILE COMMAND...".into());
    };
    let mut child = Command::new(program).args(arguments).spawn()?;
    println!("{}", child.id());
    let status = child.wait()?;
    // SAFETY: an all-zero rusage is valid, and the kernel only writes to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    std::fs::write(file, format!("{} {}", seconds(usage.ru_utime) + seconds(usage.ru_stime), usage.ru_maxrss))?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
