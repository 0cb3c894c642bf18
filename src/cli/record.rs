//! `abreast record`.

use std::path::{Path, PathBuf};

use super::output::{Done, print};
use crate::engines::Address;
use crate::error::{Error, Exit, Result};
use crate::interrupt::Interrupt;
use crate::record::{self, RecordOptions, mooncake};
use crate::text::{counted, printable, shell_line};

#[derive(clap::Args)]
pub struct Arguments {
    /// The engine that gets the traffic
    #[arg(long, value_name = "URL", required_unless_present = "from")]
    upstream: Option<String>,
    /// The port on 127.0.0.1 to point clients at; 0 picks a free one
    #[arg(long, default_value_t = 8901)]
    port: u16,
    /// The recording, which must not exist yet [default: recording-<date>.jsonl]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Store the prompts' text too, and show the words that break the cache
    #[arg(long)]
    keep_text: bool,
    /// At the end, also write the recording as Mooncake JSONL, for other tools
    #[arg(long, value_name = "FILE")]
    mooncake: Option<PathBuf>,
    /// Record nothing, and write this earlier recording to --mooncake
    #[arg(long, value_name = "RECORDING", requires = "mooncake")]
    #[arg(conflicts_with_all = ["upstream", "port", "out", "keep_text"])]
    from: Option<PathBuf>,
}

pub fn main(arguments: Arguments) -> Result<Done> {
    let Arguments { upstream, port, out, keep_text, mooncake, from } = arguments;
    if let Some(path) = mooncake.as_ref().filter(|path| path.exists() || Some(*path) == out.as_ref()) {
        return Err(Error::file("create", path, "the name is taken").help("give --mooncake a new file"));
    }
    let recording = match upstream {
        Some(upstream) => {
            let dated = || jiff::ZonedDateTime::now().strftime("recording-%Y-%m-%d-%H%M%S.jsonl").to_string().into();
            let out = out.unwrap_or_else(dated);
            capture(RecordOptions { upstream: Address::parse(&upstream)?, port, out, keep_text })?
        }
        None => from,
    };
    if let Some((recording, path)) = recording.zip(mooncake) {
        let (rows, skipped) = mooncake::export(&recording, &path)?;
        skipped.sentences().for_each(|sentence| print(&format!("{}\n", printable(&sentence))));
        print(&format!("Wrote {} to {} as Mooncake JSONL.\n", counted(rows, "request"), shown(&path)));
    }
    Ok(Exit::Done.into())
}

/// Gives the recording, unless no request came.
fn capture(options: RecordOptions) -> Result<Option<PathBuf>> {
    let out = shown(&options.out);
    let summary = record::serve(&options, Interrupt::install(), |port| {
        print(&format!("listening on http://127.0.0.1:{port}/v1 for {}\n", options.upstream));
        record::say(&format!(
            "Give clients that base URL, and Anthropic's the same without /v1. Recording to {out} until Ctrl-C."
        ));
    })?;
    print(&summary.to_string());
    if let Some(cause) = summary.write_error {
        return Err(Error::file("write all of", &options.out, cause).help("the rows that it holds can be replayed"));
    }
    if summary.rows > 0 {
        print(&format!("Next: abreast inspect {out}, or abreast run {out} --engine {}\n", options.upstream));
    }
    Ok((summary.rows > 0).then_some(options.out))
}

fn shown(path: &Path) -> String {
    printable(&shell_line(&[path.display().to_string()]))
}
