//! Turns sampling on and off in a running engine, which reads the file `sampling` in its probe folder at every step.
//!
//! The file is 16 bytes in the machine's byte order: when the pass began, as an i64 on CLOCK_MONOTONIC, and its
//! budget, as an f64. The engine holds it open, so it is written in place.

use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::probe::files::replace_file;
use crate::probe::folders::is_in_use;
use crate::probe::manifest::ProbeManifest;
use crate::time::monotonic;

const CONTROL: &str = "sampling";

/// The extensions of a process's samples, and of its mark that it has profiles left to write.
pub const GGML: &str = "ggml";
pub const TORCH: &str = "torch";
const PENDING: &str = "torch-pending";

/// How long an engine may write nothing before its remaining profiles are given up.
const MAX_SILENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(50);

pub fn create_control(folder: &Path) -> Result<()> {
    remove_files(folder, &[GGML, TORCH, PENDING]);
    replace_file(&folder.join(CONTROL), &[0; 16])
}

/// Begins a pass. With no `budget` it only ends the sampling that a killed run may have left on.
/// The error says why nothing will be sampled.
pub fn start_sampling(folder: &Path, budget: Option<f64>) -> std::result::Result<(), String> {
    stop_sampling(folder);
    remove_files(folder, &[GGML, TORCH]);
    let Some(budget) = budget else { return Ok(()) };
    if ProbeManifest::read(folder).map_err(|error| error.to_string())?.probes.operators.is_none() {
        return Err(
            "operators were not timed: the engine file that it was started with has no [probes.operators]".into()
        );
    }
    write_control(folder, budget)
        .map_err(|cause| format!("operators were not timed: {}", Error::file("write", &folder.join(CONTROL), cause)))
}

/// Returns once the engine has written the profiles that it kept, or has died, or seems to hang.
pub fn stop_sampling(folder: &Path) {
    if write_control(folder, 0.0).is_err() {
        return;
    }
    let written =
        || -> u64 { files_with(folder, TORCH).iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum() };
    let mut progress = (written(), Instant::now());
    while !files_with(folder, PENDING).is_empty() {
        if !is_in_use(folder) || progress.1.elapsed() > MAX_SILENCE {
            return remove_files(folder, &[PENDING]);
        }
        std::thread::sleep(POLL);
        if written() != progress.0 {
            progress = (written(), Instant::now());
        }
    }
}

fn write_control(folder: &Path, budget: f64) -> io::Result<()> {
    let content = [i64::from(monotonic()).to_ne_bytes(), budget.to_ne_bytes()].concat();
    // An engine in a container may write to the folder, and could leave a link here.
    let file = OpenOptions::new().write(true).custom_flags(libc::O_NOFOLLOW).open(folder.join(CONTROL))?;
    file.write_all_at(&content, 0)
}

/// The files named `PID.extension`.
pub fn files_with(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|found| found == extension) && pid_of(path).is_some()).collect()
}

pub fn pid_of(path: &Path) -> Option<u32> {
    path.file_stem()?.to_str()?.parse().ok()
}

fn remove_files(folder: &Path, extensions: &[&str]) {
    for path in extensions.iter().flat_map(|extension| files_with(folder, extension)) {
        let _ = fs::remove_file(path);
    }
}
