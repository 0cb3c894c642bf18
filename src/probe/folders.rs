//! Where probe folders are: apart from run folders, since they are large, and private, since engines load code there.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::process::{Pid, geteuid, test_kill_process};

use super::arm::notes_files;
use crate::error::{Error, Result};

/// The probe folder of an engine that this process launches. Dropping it removes it.
pub struct Temporary(PathBuf);

impl Temporary {
    /// Also removes what runs that were killed left behind.
    pub fn create() -> Result<Temporary> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let home = home()?;
        let is_orphan = |name: &str| {
            let pid = name.strip_prefix("run-").and_then(|rest| rest.split('-').next()?.parse::<u32>().ok());
            pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)).is_some_and(|pid| test_kill_process(pid).is_err())
        };
        for entry in fs::read_dir(&home).into_iter().flatten().flatten() {
            if entry.file_name().to_str().is_some_and(is_orphan) && !is_in_use(&entry.path()) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        Ok(Temporary(home.join(format!("run-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed)))))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// Where `abreast probe` writes for the engine on a port of this machine, and where a run looks.
pub fn folder_for_port(port: u16) -> Result<PathBuf> {
    Ok(home()?.join(format!("port-{port}")))
}

/// Whether a live process records there. Each holds a lock on its notes.
pub fn is_in_use(folder: &Path) -> bool {
    let is_locked = |file: File| flock(file, FlockOperation::NonBlockingLockShared) == Err(Errno::WOULDBLOCK);
    notes_files(folder).unwrap_or_default().iter().any(|path| File::open(path).is_ok_and(is_locked))
}

fn home() -> Result<PathBuf> {
    let user = geteuid().as_raw();
    let home = std::env::temp_dir().join(format!("abreast-probes-{user}"));
    let help = "set TMPDIR to a folder of your own";
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&home).and_then(|()| fs::symlink_metadata(&home));
    let found = made.map_err(|cause| Error::file("create", &home, cause).help(help))?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o022 != 0 {
        return Err(Error::file("keep probes in", &home, "others could change it").help(help));
    }
    Ok(home)
}
