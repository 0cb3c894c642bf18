//! `abreast export`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::output::{Done, print};
use crate::error::{Error, Exit, Result};
use crate::tables::{self, Folder};
use crate::text::{counted, printable};
use crate::timeline::otlp;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run folder
    #[arg(value_name = "RUN")]
    run: PathBuf,
    /// Write to this new file, or with - to stdout [default: otlp.jsonl in the run folder]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Leave out the engines' spans, of which a probed run has several for each token
    #[arg(long)]
    requests_only: bool,
}

pub fn main(arguments: &Arguments) -> Result<Done> {
    let run = tables::open_path(&arguments.run)?;
    let mut engine_spans = 0;
    let mut write = |out: &mut dyn Write| {
        engine_spans = otlp::write(&run, !arguments.requests_only, out)?;
        out.flush()
    };
    let path = match &arguments.out {
        Some(path) if path.as_os_str() == "-" => return to_stdout(write),
        Some(path) => {
            to_new_file(path, write)?;
            path.clone()
        }
        None => {
            Folder::open(&arguments.run)?.write(otlp::FILE, &mut write)?;
            arguments.run.join(otlp::FILE)
        }
    };
    let (requests, engine_spans) = (counted(run.requests.len(), "request"), counted(engine_spans, "engine span"));
    print(&format!(
        "Wrote {requests} and {engine_spans} to {} as OTLP JSON.\n",
        printable(&path.display().to_string())
    ));
    Ok(Exit::Done.into())
}

fn to_stdout(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Done> {
    match write(&mut io::stdout().lock()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::input(format!("cannot write to stdout: {cause}")))
        }
        _ => Ok(Exit::Done.into()),
    }
}

/// A file that was cut short would look whole, so it is removed.
fn to_new_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let file =
        File::create_new(path).map_err(|cause| Error::file("create", path, cause).help("give --out a new file"))?;
    write(&mut BufWriter::new(file)).map_err(|cause| {
        let _ = std::fs::remove_file(path);
        Error::file("write", path, cause)
    })
}
