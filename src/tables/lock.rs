//! The lock that lets one process at a time write a run folder.
//!
//! It is an advisory lock on the directory itself. It needs no file, and the system releases it however its holder ends.

use std::fs::{File, TryLockError};
use std::path::Path;

use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub enum Access {
    /// For writing the manifest, the journal or the tables.
    Exclusive,
    /// For adding a file of one's own, which several processes may do at once.
    Shared,
}

/// Released when it is dropped.
#[derive(Debug)]
pub struct FolderLock {
    _directory: File,
}

impl FolderLock {
    pub fn take(path: &Path, access: Access) -> Result<FolderLock> {
        let directory = File::open(path).map_err(|cause| Error::file("lock", path, cause))?;
        let locked = match access {
            Access::Exclusive => directory.try_lock(),
            Access::Shared => directory.try_lock_shared(),
        };
        match locked {
            Err(TryLockError::WouldBlock) => Err(in_use(path)),
            // Some cluster file systems have no locks. Refusing them would allow no run there at all.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(FolderLock { _directory: directory }),
        }
    }
}

fn in_use(path: &Path) -> Error {
    let path = path.display();
    Error::input(format!("{path} is in use: another abreast process is still running in it")).help(format!(
        "wait for it to end, or stop it; `abreast report {path} --out DIR` reports on what it has measured so far"
    ))
}
