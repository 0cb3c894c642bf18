//! The locations of probe folders. They are outside run folders because they are large, and private because engines
//! load code from them.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::process::{Pid, geteuid, test_kill_process};

use super::files::notes_files;
use crate::error::{Error, Result};

/// The probe folder of an engine that this process launches. Dropping it removes it.
pub struct TempProbeFolder(PathBuf);

impl TempProbeFolder {
    /// Also removes the folders of runs that were killed.
    pub fn create() -> Result<TempProbeFolder> {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let parent = parent_folder()?;
        let is_orphan = |name: &str| {
            let pid = name.strip_prefix("run-").and_then(|rest| rest.split('-').next()?.parse::<u32>().ok());
            pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)).is_some_and(|pid| test_kill_process(pid).is_err())
        };
        for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
            if entry.file_name().to_str().is_some_and(is_orphan) && !is_in_use(&entry.path()) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        Ok(TempProbeFolder(parent.join(format!(
            "run-{}-{}",
            std::process::id(),
            CREATED.fetch_add(1, Ordering::Relaxed)
        ))))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for TempProbeFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// Where `abreast probe` writes for the engine on a port of this machine, and where a run looks.
pub fn folder_for_port(port: u16) -> Result<PathBuf> {
    Ok(parent_folder()?.join(format!("port-{port}")))
}

/// Whether a live process records there. Each holds a lock on its notes.
pub fn is_in_use(folder: &Path) -> bool {
    let is_locked = |file: File| flock(file, FlockOperation::NonBlockingLockShared) == Err(Errno::WOULDBLOCK);
    notes_files(folder).unwrap_or_default().iter().any(|path| File::open(path).is_ok_and(is_locked))
}

fn parent_folder() -> Result<PathBuf> {
    let user = geteuid().as_raw();
    let parent = std::env::temp_dir().join(format!("abreast-probes-{user}"));
    let help = "set TMPDIR to a folder of your own";
    let made =
        DirBuilder::new().recursive(true).mode(0o700).create(&parent).and_then(|()| fs::symlink_metadata(&parent));
    let found = made.map_err(|cause| Error::file("create", &parent, cause).help(help))?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o022 != 0 {
        return Err(Error::file("keep probes in", &parent, "others could change it").help(help));
    }
    Ok(parent)
}
