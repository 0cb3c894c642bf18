//! The recorder's files and messages.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::error::{Error, Result};
use crate::{secrets, text};

/// Never replaces a file. One that will hold the prompts' text is readable only by its owner.
pub fn create_file(path: &Path, holds_text: bool) -> Result<File> {
    let mode = if holds_text { 0o600 } else { 0o666 };
    let created = File::options().write(true).create_new(true).mode(mode).open(path);
    created.map_err(|cause| Error::file("create", path, cause).help("name a new file in a folder that exists"))
}

/// Prints a line on stderr, which may be closed.
pub fn say(line: &str) {
    let _ = writeln!(anstream::stderr(), "{}", text::printable(&secrets::redact(line)));
}
