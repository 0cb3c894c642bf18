//! Findings for people and for programs.
//!
//! `wording/` puts them into English. `sections/` and `screens/` arrange that with tables and charts as a `document/`,
//! which `render/` writes out.

mod chart;
pub mod document;
pub mod named;
pub mod render;
pub mod screens;
pub mod sections;
mod spreadsheet;
mod summary;
pub mod wording;

use self::document::Document;
use self::render::{html, markdown};
use self::summary::Summary;
use crate::error::Result;
use crate::findings::Findings;
use crate::model::Run;
use crate::tables::{Folder, Writer};
use crate::timeline::{self, Format, Timeline};

/// Writes everything that follows from a run's tables into its folder.
pub fn derive(folder: &Folder, run: Run) -> Result<Findings> {
    let findings = Findings::of(run)?;
    write_reuse_table(folder, &findings)?;
    folder.write(summary::FILE, |file| {
        serde_json::to_writer_pretty(&mut *file, &Summary(&findings))?;
        writeln!(file)
    })?;
    folder.write(spreadsheet::FILE, |file| spreadsheet::write(&findings.run, findings.results(), file))?;
    let page = write_report(folder, &sections::report(&findings))?;
    let timeline = Timeline::of_run(&findings, &named::requests(&findings, &page))?;
    folder.write(timeline::FILE, |file| timeline.write(Format::Chrome, file))?;
    Ok(findings)
}

fn write_reuse_table(folder: &Folder, findings: &Findings) -> Result<()> {
    let mut table = Writer::create(folder)?;
    let mut written = Ok(());
    findings.visit_reuse_rows(&mut |row| {
        if written.is_ok() {
            written = table.add([row]);
        }
    });
    written.and_then(|()| table.finish())
}

/// Returns the HTML page.
fn write_report(folder: &Folder, document: &Document) -> Result<String> {
    let _span = tracing::info_span!("write report").entered();
    let page = html::render(document, None);
    folder.write(html::FILE, |file| file.write_all(page.as_bytes()))?;
    folder.write(markdown::FILE, |file| file.write_all(markdown::render(document, 1).as_bytes()))?;
    let charts = folder.inner(markdown::CHARTS)?;
    let source = format!("abreast · {}", document.byline.join(" · "));
    document.charts().into_iter().try_for_each(|chart| {
        charts.write(&format!("{}.svg", chart.name), |file| file.write_all(chart.file(&source).as_bytes()))
    })?;
    Ok(page)
}
