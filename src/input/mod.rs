//! Reading what people write and save: text in any usual encoding, and TOML whose errors point at the line.

mod document;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

pub use document::Document;

use crate::error::{Error, Result};

/// The largest workload, lineup or engine file.
const LARGEST_SETTINGS: u64 = 4 << 20;

/// Reads a text file of at most `limit` bytes, with `\n` line ends and no byte-order mark.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    read.map_err(|cause| Error::file("read", path, cause))?;
    if bytes.len() as u64 > limit {
        return Err(Error::file("read", path, format!("it is past the limit of {} MiB", limit >> 20)));
    }
    Ok(decode(&bytes).replace("\r\n", "\n").replace('\r', "\n"))
}

/// UTF-8, UTF-16 with its mark, or else Latin-1, which is what remains of older editors' defaults.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.chunks_exact(2).map(|pair| unit([pair[0], pair[1]])).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] => String::from_utf8_lossy(rest).into_owned(),
        _ => str::from_utf8(bytes).map_or_else(|_| bytes.iter().map(|byte| *byte as char).collect(), str::to_owned),
    }
}

/// `path` as a file in `folder` means it, with `~` for the home folder.
pub fn resolve_path(folder: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}

thread_local! {
    static CONTAINED: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Runs the Parquet reader, which panics on some damaged files, and turns a panic into an error.
pub fn contain_panic<T, E: ToString>(
    read: impl FnOnce() -> std::result::Result<T, E>,
) -> std::result::Result<T, String> {
    static QUIET: std::sync::Once = std::sync::Once::new();
    QUIET.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !CONTAINED.get() {
                usual(panic);
            }
        }));
    });
    CONTAINED.set(true);
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(read));
    CONTAINED.set(false);
    outcome.map_err(|_| "it is damaged".to_owned())?.map_err(|cause| cause.to_string())
}
