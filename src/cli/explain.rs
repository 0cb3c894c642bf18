//! `abreast explain`.

use std::path::PathBuf;

use super::output::{Done, print};
use crate::error::{Error, Exit, Result};
use crate::findings::Findings;
use crate::findings::explanation::Explanation;
use crate::model::Run;
use crate::report::grid::{DIM, styled};
use crate::report::traced;
use crate::tables::{self, Access, file_name};
use crate::text::{clipped, listed};
use crate::timeline::{self, Selection};

#[derive(clap::Args)]
pub struct Arguments {
    /// A run folder
    run: PathBuf,
    /// As in requests.parquet and the timeline [default: the slowest measured request]
    request_id: Option<String>,
}

pub fn main(arguments: &Arguments) -> Result<Done> {
    let run = tables::open_path(&arguments.run)?;
    let findings = Findings::of(&run)?;
    let slowest = findings.slowest.first().map(|slowest| &*slowest.request_id);
    let id = arguments.request_id.as_deref().map(str::trim).or(slowest);
    let id = id.ok_or_else(|| Error::input("the run sent no measured request").help("name a request's id"))?;
    let position = run.position_of(id).ok_or_else(|| unknown(&run, id))?;
    Explanation::of(&run, position)?.iter().for_each(|explanation| print(&traced::explanation(&run, explanation)));
    let folder = crate::tables::Folder::open(&run.path)?.locked(Access::Shared)?;
    let name = format!("timeline-{}.json", file_name(id));
    folder.write(&name, |file| timeline::write(&run, &findings, &Selection::around(&run, position), file)).map_err(
        |error| error.help("for the timeline, copy the run to where you may write, with `abreast report --out`"),
    )?;
    let path = folder.path.join(name);
    print(&format!(
        "{} {}\n",
        styled(DIM, "Its timeline, with its neighbours:"),
        styled(anstyle::Style::new(), &path.display().to_string())
    ));
    Ok(Done { exit: Exit::Done, folder: Some(folder.path) })
}

fn unknown(run: &Run, id: &str) -> Error {
    let ids = || run.requests.iter().map(|request| &*request.request_id);
    let ending = format!(".{id}");
    let alike: Vec<&str> = ids().filter(|known| known.ends_with(&ending)).take(4).collect();
    let help = match alike[..] {
        [] => format!("its ids are in requests.parquet, such as {}", listed(ids().take(1).chain(ids().skip(1).last()))),
        _ => format!("ids that end so include {}", listed(alike)),
    };
    Error::input(format!("the run has no request `{}`", clipped(id, 80))).help(help)
}
