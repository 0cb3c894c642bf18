//! Findings for people and for programs: the terminal screen, and the files that are derived from a run's tables.

mod chart;
pub mod comparison;
pub mod document;
pub mod grid;
pub mod html;
pub mod inspect;
mod markdown;
pub mod panel;
pub mod screen;
pub mod sheets;
mod spreadsheet;
pub mod traced;

use self::document::Document;
use crate::error::Result;
use crate::findings::Findings;
use crate::model::Run;
use crate::tables::{self, Folder, Writer};
use crate::timeline::{self, Selection};

pub const SUMMARY: &str = "summary.json";
const CHARTS: &str = "charts";

/// Writes everything that follows from a folder's tables into it.
pub fn derive(folder: &Folder) -> Result<(Run, Findings)> {
    derive_from(folder, tables::open(folder)?)
}

/// The same for a run that is open already.
pub fn derive_from(folder: &Folder, run: Run) -> Result<(Run, Findings)> {
    let findings = Findings::of(&run)?;
    folder.write(SUMMARY, |file| {
        serde_json::to_writer_pretty(&mut *file, &findings).map_err(Into::into).and_then(|()| writeln!(file))
    })?;
    Writer::write_all(folder, findings.reuse_rows.iter().cloned())?;
    folder.write(timeline::FILE, |file| timeline::write(&run, &findings, &Selection::within_budget(&run), file))?;
    folder.write(spreadsheet::FILE, |file| spreadsheet::write(&run, &findings, file))?;
    publish(&Document::of(&run, &findings), folder)?;
    Ok((run, findings))
}

fn publish(document: &Document, folder: &Folder) -> Result<()> {
    let _span = tracing::info_span!("write report").entered();
    folder.write(html::FILE, |file| file.write_all(html::render(document, None).as_bytes()))?;
    folder.write(markdown::FILE, |file| file.write_all(markdown::render(document).as_bytes()))?;
    let charts = folder.inner(CHARTS)?;
    let source = format!("abreast · {}", document.byline.join(" · "));
    document.charts().into_iter().try_for_each(|chart| {
        charts.write(&format!("{}.svg", chart.name), |file| file.write_all(chart.file(&source).as_bytes()))
    })
}
