//! A proxy that makes a recording of the traffic that passes through it.
//!
//! The `relay` only moves bytes and keeps a copy. Whatever can be slow or fail, from parsing to the disk, happens
//! afterwards on the `writer`'s thread, so that the traffic never depends on it.

mod blocks;
mod breaks;
mod cache_options;
mod decoded;
mod messages;
pub mod mooncake;
mod output;
mod prompts;
mod relay;
mod stored;
mod summary;
mod tokenizer;
mod turns;
mod writer;

use std::path::PathBuf;
use std::rc::Rc;

pub use output::say;

use self::relay::Relay;
use self::summary::RecordingSummary;
use self::writer::RecordingWriter;
use crate::engines::Address;
use crate::error::{Error, Result};
use crate::interrupt::Interrupt;
use crate::listen;

pub struct RecordOptions {
    pub upstream: Address,
    pub port: u16,
    pub out: PathBuf,
    pub keep_text: bool,
}

/// Runs until it is interrupted. `on_ready` gets the port.
pub fn serve(options: &RecordOptions, interrupt: Interrupt, on_ready: impl FnOnce(u16)) -> Result<RecordingSummary> {
    if options.upstream.is_loopback() && options.upstream.port() == options.port {
        return Err(Error::input("--port is the upstream's own port").help("choose another --port"));
    }
    let (exchange_sender, exchanges) = relay::queue();
    let relay = Rc::new(Relay::new(options.upstream.clone(), exchange_sender)?);
    let file = output::create_file(&options.out, options.keep_text)?;
    let writer = RecordingWriter::new(file, &options.upstream, options.keep_text)?;
    let writer = std::thread::spawn(move || writer.write_all(exchanges));
    let served = listen::serve(options.port, interrupt, on_ready, move |request| relay.clone().forward(request));
    let summary = writer.join().map_err(|_| Error::file("finish", &options.out, "an internal error stopped it"))?;
    if summary.rows == 0 && options.out.is_file() {
        let _ = std::fs::remove_file(&options.out);
    }
    served.map(|()| summary)
}
