//! What a command prints, and how it ends.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::error::{Error, Exit};
use crate::secrets;

/// Why results could not be printed, such as a full disk. The command goes on, since it may be measuring.
static STDOUT_ERROR: OnceLock<String> = OnceLock::new();

/// How a command ended.
pub struct Done {
    pub exit: Exit,
    /// The run folder that it wrote.
    pub folder: Option<PathBuf>,
}

impl From<Exit> for Done {
    fn from(exit: Exit) -> Done {
        Done { exit, folder: None }
    }
}

/// Results go to stdout. A closed pipe, as with `| head`, is not an error.
pub fn print(text: &str) {
    try_print(text);
}

/// Returns false if stdout can no longer be written.
pub fn try_print(text: &str) -> bool {
    let mut out = anstream::stdout().lock();
    let written = out.write_all(secrets::redact(text).as_bytes()).and_then(|()| out.flush());
    if let Some(cause) = written.as_ref().err().filter(|cause| cause.kind() != ErrorKind::BrokenPipe) {
        STDOUT_ERROR.get_or_init(|| cause.to_string());
    }
    written.is_ok()
}

pub fn show_error(error: &Error) -> Exit {
    if error.exit != Exit::Interrupted {
        let _ = writeln!(anstream::stderr(), "{}", secrets::redact(&error.render()));
    }
    error.exit
}

pub fn stdout_error() -> Option<Error> {
    STDOUT_ERROR.get().map(|cause| Error::input(format!("cannot write to stdout: {cause}")))
}
