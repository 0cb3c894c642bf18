//! Reads text files, and TOML documents whose errors point at their line.

mod document;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

pub use document::{Document, KeyPairs, Override};

use crate::error::{Error, Result};

/// The largest workload, lineup or engine file.
const MAX_SETTINGS_BYTES: u64 = 4 << 20;

/// Reads a text file of at most `limit` bytes, with `\n` line ends. It is UTF-8 unless a byte-order mark says otherwise.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    read.map_err(|cause| Error::file("read", path, cause))?;
    if bytes.len() as u64 > limit {
        return Err(Error::file("read", path, format!("it is past the limit of {} MiB", limit >> 20)));
    }
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if has_errors && let Some(line) = text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)) {
        warn_of_undecodable_text(path, line as u64 + 1);
    }
    Ok(text)
}

/// Prints a warning for the first such line of each file, however often the file is read.
pub fn warn_of_undecodable_text(path: &Path, line: u64) {
    static WARNED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let mut warned = WARNED.lock().unwrap_or_else(PoisonError::into_inner);
    if !warned.contains(path) {
        warned.insert(path.to_owned());
        let location = crate::text::printable(&format!("{}:{line}", path.display()));
        let _ = writeln!(
            std::io::stderr(),
            "warning: {location}: bytes that are not UTF-8 were read as \u{fffd}, here and perhaps below; save the file as UTF-8"
        );
    }
}

/// Resolves `path` relative to `folder`, and expands a leading `~`.
pub fn resolve_path(folder: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}

thread_local! {
    static IS_CATCHING_PANIC: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Runs the Parquet reader, which panics on some damaged files, and turns a panic into an error.
pub fn contain_panic<T, E: ToString>(
    read: impl FnOnce() -> std::result::Result<T, E>,
) -> std::result::Result<T, String> {
    static INSTALL_HOOK: std::sync::Once = std::sync::Once::new();
    INSTALL_HOOK.call_once(|| {
        let previous_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !IS_CATCHING_PANIC.get() {
                previous_hook(panic);
            }
        }));
    });
    IS_CATCHING_PANIC.set(true);
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(read));
    IS_CATCHING_PANIC.set(false);
    outcome.map_err(|_| "it is damaged".to_owned())?.map_err(|cause| cause.to_string())
}
