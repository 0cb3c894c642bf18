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
use crate::machine::{Process, ProcessTree};

/// The probe folder of an engine that this process launches. Dropping it removes it.
pub struct TempProbeFolder(PathBuf);

impl TempProbeFolder {
    /// Also removes the folders of runs that were killed.
    pub fn create() -> Result<TempProbeFolder> {
        static CREATED: AtomicU32 = AtomicU32::new(0);
        let parent = parent_folder()?;
        remove_orphans(&parent);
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

/// Removes the folders that are named after a process which has ended.
fn remove_orphans(parent: &Path) {
    let is_orphan = |name: &str| {
        let pid = name.strip_prefix("run-").and_then(|rest| rest.split('-').next()?.parse::<u32>().ok());
        pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)).is_some_and(|pid| test_kill_process(pid).is_err())
    };
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_orphan) && !is_in_use(&entry.path()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Where `abreast probe` writes if the engine's port is not known before it starts.
pub fn folder_for_this_process() -> Result<PathBuf> {
    let parent = parent_folder()?;
    remove_orphans(&parent);
    Ok(parent.join(format!("run-{}-wrapped", std::process::id())))
}

/// The folder that the engine at a loopback address records into: the one whose notes it holds open, whatever its
/// command said of the port. Where its process cannot be seen, the one that is named after the port.
pub fn folder_of_engine_at(host: &str, port: u16) -> Result<Option<PathBuf>> {
    let pids = ProcessTree::listening_at(host, port).pids();
    let mut open_files = pids.into_iter().flat_map(|pid| Process(pid).open_files());
    let held = open_files.find_map(|file| {
        let folder = file.parent().filter(|_| file.extension().is_some_and(|extension| extension == "notes"))?;
        is_in_use(folder).then(|| folder.to_owned())
    });
    match held {
        Some(folder) => Ok(Some(folder)),
        None => Ok(Some(folder_for_port(port)?).filter(|folder| is_in_use(folder))),
    }
}

/// Where `abreast probe` writes for the engine on a port of this machine.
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
