//! A pass-through that makes a recording.
//!
//! The `relay` only moves bytes and keeps a copy. Whatever can be slow or go wrong, from parsing to the disk, happens
//! afterwards on the `writer`'s thread, so that the traffic never depends on it.

mod blocks;
mod call;
pub mod mooncake;
mod relay;
mod sessions;
mod tokenizer;
mod writer;

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use self::relay::Relay;
use self::writer::{RecordingWriter, Tally};
use crate::engines::Address;
use crate::error::{Error, Result};
use crate::{listen, secrets};

pub struct Options {
    pub upstream: Address,
    pub port: u16,
    pub out: PathBuf,
    pub keep_text: bool,
}

/// Runs until it is interrupted. `on_ready` gets the port.
pub fn serve(options: &Options, on_ready: impl FnOnce(u16)) -> Result<Tally> {
    if options.upstream.is_loopback() && options.upstream.port() == options.port {
        return Err(Error::input("the upstream has the port to listen on").help("choose another --port"));
    }
    let (exchange_sender, exchanges) = relay::queue();
    let relay = Rc::new(Relay::new(options.upstream.clone(), exchange_sender)?);
    let writer = RecordingWriter::new(create(&options.out, options.keep_text)?, options)?;
    let writer = std::thread::spawn(move || writer.write_all(exchanges));
    let served = listen::serve(options.port, on_ready, move |request| relay.clone().pass(request));
    let tally = writer.join().map_err(|_| Error::file("finish", &options.out, "an internal error stopped it"))?;
    if tally.rows == 0 && options.out.is_file() {
        let _ = std::fs::remove_file(&options.out);
    }
    served.map(|()| tally)
}

/// Never replaces a file. One that will hold text is for its owner alone.
fn create(path: &Path, holds_text: bool) -> Result<File> {
    let created = File::options().write(true).create_new(true).mode(if holds_text { 0o600 } else { 0o666 }).open(path);
    created.map_err(|cause| Error::file("create", path, cause).help("name a new file in a folder that exists"))
}

/// A line on stderr, which may be closed.
pub fn say(text: &str) {
    let _ = writeln!(anstream::stderr(), "{}", crate::text::printable(&secrets::redact(text)));
}
