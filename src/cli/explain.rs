//! `abreast explain`.

use std::path::PathBuf;

use super::{Done, print};
use crate::error::{Error, Exit, Result};
use crate::findings::Findings;
use crate::findings::MAX_LAST_READING_DELAY;
use crate::findings::explanation::{Explanation, MedianRequest, RequestSearch};
use crate::findings::steps::without_sampling;
use crate::model::Run;
use crate::report::document::{Block, Document, Section, Tone};
use crate::report::render::terminal;
use crate::report::screens;
use crate::tables::{self, Access, Folder, file_name};
use crate::text::{clipped, listed};
use crate::time::Nanos;
use crate::timeline::{self, Format, Timeline};

#[derive(clap::Args)]
pub struct Arguments {
    /// A run folder
    run: PathBuf,
    /// As in requests.parquet and the timeline [default: the slowest measured request]
    request_id: Option<String>,
}

const MAX_SUGGESTED_IDS: usize = 4;

/// In a run of up to this many requests and tokens, the request's whole pass is analysed for its timeline.
const MAX_ANALYSED_REQUESTS: u64 = 20_000;
const MAX_ANALYSED_TOKENS: u64 = 2_000_000;
/// A longer pass has many metrics to read, however few requests it has.
const MAX_ANALYSED_PASS: Nanos = Nanos::secs(3600);

/// Only the time of the one request is read whole, so that a large run is explained as quickly as a small one.
pub fn main(arguments: &Arguments) -> Result<Done> {
    let folder = Folder::open(&arguments.run)?;
    let wanted = arguments.request_id.as_deref().map(str::trim);
    let mut search = RequestSearch::new(wanted);
    let (mut requests, mut tokens) = (0, 0);
    tables::scan_requests(&folder, |request| {
        search.add(request);
        requests += 1;
        tokens += u64::from(request.output_tokens.unwrap_or(0));
    })?;
    let Some((request, median_request)) = search.finish() else { return Err(not_found(&folder, wanted)?) };

    let window = timeline::window_around(&request);
    let run = tables::open_during(&folder, window.start.min(request.due_ns)..=window.end.max(request.due_ns))?;
    let run = without_sampling(run)?;
    let position = run.position_of(&request.request_id).ok_or_else(changed)?;
    // The search saw the times of the tables, and this request's are without what sampling operators added.
    let median_request = match run.is_retimed() {
        true => MedianRequest::of_level(&without_sampling(tables::open(&folder)?)?, &request),
        false => median_request,
    };
    let explanation = Explanation { median_request, ..Explanation::of(&run, position)?.ok_or_else(changed)? };
    print(&terminal::render(&screens::explanation::document(&run.manifest, &explanation)));

    let is_small = requests <= MAX_ANALYSED_REQUESTS && tokens <= MAX_ANALYSED_TOKENS;
    let findings = if is_small { findings_of_pass(&folder, run.as_measured(), position)? } else { None };
    let timeline = match &findings {
        Some(findings) => {
            Timeline::of_request(findings, findings.run.position_of(&request.request_id).ok_or_else(changed)?)?
        }
        None => Timeline::of_request_without_findings(&run, position)?,
    };
    let folder = folder.locked(Access::Shared)?;
    let name = format!("timeline-{}.json", file_name(&request.request_id));
    folder.write(&name, |file| timeline.write(Format::Chrome, file)).map_err(|error| {
        error.help("for the timeline, copy the run to where you may write, with `abreast report --out`")
    })?;
    let path = Block::Path(Tone::Faint.cell("Its timeline, with its neighbours:"), folder.path.join(name));
    print(&terminal::render(&Document::new("", vec![Section::untitled([path])])));
    Ok(Done { exit: Exit::Done, folder: Some(folder.path) })
}

fn changed() -> Error {
    Error::input("the run's requests.parquet changed while it was being read").help("try again")
}

/// Without probes, which stalls were preemptions follows from all the stalls of a pass and the engine's counter.
fn findings_of_pass(folder: &Folder, run: &Run, position: usize) -> Result<Option<Findings>> {
    let request = &run.requests[position];
    let pass = run.passes.iter().find(|pass| pass.holds(request));
    let Some(pass) = pass.filter(|pass| pass.end_ns - pass.start_ns <= MAX_ANALYSED_PASS) else { return Ok(None) };
    let simultaneous = run.passes.iter().filter(|other| other.start_ns == pass.start_ns);
    let end = simultaneous.map(|other| other.end_ns).fold(pass.end_ns, Ord::max) + MAX_LAST_READING_DELAY;
    let window = timeline::window_around(request);
    let times = pass.start_ns.min(window.start).min(request.due_ns)..=end.max(window.end);
    Findings::of(tables::open_during(folder, times)?).map(Some)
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
