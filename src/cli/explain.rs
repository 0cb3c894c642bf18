//! `abreast explain`.

use std::path::PathBuf;

use super::{Done, print};
use crate::error::{Error, Exit, Result};
use crate::findings::explanation::{Explanation, RequestSearch};
use crate::report::document::{Block, Document, Section, Tone};
use crate::report::render::terminal;
use crate::report::screens;
use crate::tables::{self, Access, Folder, file_name};
use crate::text::{clipped, listed};
use crate::timeline;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run folder
    run: PathBuf,
    /// As in requests.parquet and the timeline [default: the slowest measured request]
    request_id: Option<String>,
}

const MAX_SUGGESTED_IDS: usize = 4;

/// Only the time of the one request is read whole, so that a large run is explained as quickly as a small one.
pub fn main(arguments: &Arguments) -> Result<Done> {
    let folder = Folder::open(&arguments.run)?;
    let wanted = arguments.request_id.as_deref().map(str::trim);
    let mut search = RequestSearch::new(wanted);
    tables::scan_requests(&folder, |request| search.add(request))?;
    let Some((request, median_request)) = search.finish() else { return Err(not_found(&folder, wanted)?) };

    let run = tables::open_during(&folder, request.due_ns..=request.last_seen().max(request.due_ns))?;
    let changed = || Error::input("the run's requests.parquet changed while it was being read").help("try again");
    let position = run.position_of(&request.request_id).ok_or_else(changed)?;
    let explanation = Explanation { median_request, ..Explanation::of(&run, position)?.ok_or_else(changed)? };
    print(&terminal::render(&screens::explanation::document(&run.manifest, &explanation)));

    let folder = folder.locked(Access::Shared)?;
    let name = format!("timeline-{}.json", file_name(&request.request_id));
    folder.write(&name, |file| timeline::write_around(&run, position, file)).map_err(|error| {
        error.help("for the timeline, copy the run to where you may write, with `abreast report --out`")
    })?;
    let path = Block::Path(Tone::Faint.cell("Its timeline, with its neighbours:"), folder.path.join(name));
    print(&terminal::render(&Document::new("", vec![Section::untitled([path])])));
    Ok(Done { exit: Exit::Done, folder: Some(folder.path) })
}

fn not_found(folder: &Folder, id: Option<&str>) -> Result<Error> {
    let Some(id) = id else { return Ok(Error::input("the run sent no measured request").help("name a request's id")) };
    let ending = format!(".{id}");
    let mut same_ending = Vec::new();
    let mut first_and_last = Vec::new();
    tables::scan_requests(folder, |request| {
        if request.request_id.ends_with(&ending) && same_ending.len() < MAX_SUGGESTED_IDS {
            same_ending.push(request.request_id.clone());
        }
        first_and_last.truncate(1);
        first_and_last.push(request.request_id.clone());
    })?;
    let help = match same_ending[..] {
        [] => format!("its ids are in requests.parquet, such as {}", listed(first_and_last)),
        _ => format!("ids that end so include {}", listed(same_ending)),
    };
    Ok(Error::input(format!("the run has no request `{}`", clipped(id, 80))).help(help))
}
