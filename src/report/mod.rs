//! Findings for people and for programs: the terminal screen, and the files that are derived from a run's tables.

pub mod comparison;
pub mod grid;
pub mod html;
pub mod inspect;
pub mod panel;
pub mod screen;
pub mod traced;

use crate::error::Result;
use crate::findings::Findings;
use crate::tables::{Folder, Run};
use crate::timeline::{self, Selection};

pub const SUMMARY: &str = "summary.json";

/// Writes everything that follows from a folder's tables into it.
pub fn derive(folder: &Folder) -> Result<(Run, Findings)> {
    let run = Run::open(folder)?;
    let findings = Findings::of(&run)?;
    folder.write(SUMMARY, |file| {
        serde_json::to_writer_pretty(&mut *file, &findings).map_err(Into::into).and_then(|()| writeln!(file))
    })?;
    folder.write(timeline::FILE, |file| timeline::write(&run, &findings, &Selection::within_budget(&run), file))?;
    html::write(&run, &findings)?;
    Ok((run, findings))
}
