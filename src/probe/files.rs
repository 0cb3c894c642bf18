//! The files in a probe folder.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// Each process that was probed has a file `N.notes`, and its events beside it in `N.ring`.
pub fn notes_files(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let is_notes = |path: &PathBuf| {
        let number = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".notes"));
        number.is_some_and(|number| number.parse::<u8>().is_ok())
    };
    let mut files: Vec<PathBuf> = fs::read_dir(folder)?.flatten().map(|entry| entry.path()).filter(is_notes).collect();
    files.sort();
    Ok(files)
}

/// Writes a new file in place of the old, which a running engine may have mapped.
pub fn replace_file(path: &Path, content: &[u8]) -> Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, content)
        .and_then(|()| fs::rename(&draft, path))
        .map_err(|error| Error::file("write", path, error))
}
