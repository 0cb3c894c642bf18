//! The report as sections of sentences, charts and tables, which the page and the Markdown both show.
//!
//! It chooses and arranges what the findings hold, and finds nothing itself.

mod cache;
mod latency;
mod load;
mod method;
mod readings;
mod requests;

use super::chart::{Chart, Ink};
use crate::findings::Findings;
use crate::tables::{Mode, Run, Status};
use crate::text::listed;

pub struct Document {
    pub title: String,
    /// When, on what and how, in a few words each.
    pub byline: Vec<String>,
    pub entrants: Vec<Entrant>,
    pub sections: Vec<Section>,
}

pub struct Entrant {
    pub name: String,
    pub ink: Ink,
    /// Its version and its model.
    pub about: String,
}

pub struct Section {
    pub id: &'static str,
    /// A word or two, for the list of contents.
    pub topic: &'static str,
    pub title: &'static str,
    pub blocks: Vec<Block>,
}

pub enum Block {
    Heading(String),
    Text(String),
    Notes(Vec<Note>),
    Charts(Vec<Chart>),
    Table(Table),
    /// Behind its name, until it is asked for.
    Folded(String, Vec<Block>),
    Command(String),
    Cases(Vec<Case>),
    /// The way to a request's timeline, where the page is served.
    Timeline(String),
}

/// One request, and what happened to it.
pub struct Case {
    pub request_id: String,
    pub ink: Ink,
    /// Its engine and level.
    pub setting: String,
    pub sentences: Vec<String>,
}

/// A doubt or a symptom.
pub struct Note {
    pub text: String,
    pub remedy: Option<String>,
}

/// Columns are right-aligned, after the first `left` ones.
pub struct Table {
    pub left: usize,
    pub columns: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

/// What every section draws on.
#[derive(Clone, Copy)]
struct Source<'a> {
    run: &'a Run,
    findings: &'a Findings,
}

impl Document {
    pub fn of(run: &Run, findings: &Findings) -> Document {
        let source = Source { run, findings };
        let sections = [
            doubts(source),
            load::section(source),
            cache::section(source),
            requests::paths(source),
            latency::section(source),
            requests::slowest(source),
            diagnoses(source),
            method::section(source),
        ];
        let entrants = run.manifest.engines.iter().map(|engine| {
            let version = engine.facts.get("version").map(String::as_str);
            let about =
                [version, Some(engine.model.rsplit('/').next().unwrap_or("")), engine.simulated.then_some("simulated")];
            let about = about.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" · ");
            Entrant { name: engine.name.clone(), ink: source.ink(&engine.name), about }
        });
        let engines = listed(run.manifest.engines.iter().map(|engine| &engine.name));
        Document {
            title: format!("{} on {engines}", run.manifest.title),
            byline: byline(source),
            entrants: entrants.collect(),
            sections: sections.into_iter().filter(|section| !section.blocks.is_empty()).collect(),
        }
    }

    pub fn charts(&self) -> Vec<&Chart> {
        fn within(blocks: &[Block]) -> Vec<&Chart> {
            let of = |block| match block {
                &Block::Charts(ref charts) => charts.iter().collect(),
                Block::Folded(_, blocks) => within(blocks),
                _ => Vec::new(),
            };
            blocks.iter().flat_map(of).collect()
        }
        self.sections.iter().flat_map(|section| within(&section.blocks)).collect()
    }
}

impl Block {
    /// Nothing, where there are none.
    fn charts(charts: impl IntoIterator<Item = Chart>) -> Option<Block> {
        Some(Vec::from_iter(charts)).filter(|charts| !charts.is_empty()).map(Block::Charts)
    }

    fn notes(notes: impl IntoIterator<Item = Note>) -> Option<Block> {
        Some(Vec::from_iter(notes)).filter(|notes| !notes.is_empty()).map(Block::Notes)
    }
}

impl Table {
    /// Leaves out each column that has no value in any row.
    pub fn of_filled_columns(
        left: usize,
        columns: impl IntoIterator<Item = String>,
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Table {
        let (columns, rows) = (Vec::from_iter(columns), Vec::from_iter(rows));
        let is_filled = |column: &usize| rows.iter().any(|row| row.get(*column).is_some_and(|cell| !cell.is_empty()));
        let kept: Vec<usize> = (0..columns.len()).filter(is_filled).collect();
        let pick =
            |row: &Vec<String>| kept.iter().map(|column| row.get(*column).cloned().unwrap_or_default()).collect();
        Table {
            left: kept.partition_point(|column| *column < left),
            columns: pick(&columns),
            rows: rows.iter().map(pick).collect(),
        }
    }
}

impl<'a> Source<'a> {
    fn label(self, level: u32) -> &'a str {
        self.run.manifest.level(level).map_or("", |level| &level.label)
    }

    fn place(self, engine: &str) -> Option<usize> {
        self.run.manifest.engines.iter().position(|known| known.name == engine)
    }

    fn ink(self, engine: &str) -> Ink {
        self.place(engine).map_or(Ink::Plain, Ink::Engine)
    }
}

fn byline(Source { run, findings }: Source) -> Vec<String> {
    let manifest = &run.manifest;
    let date = jiff::Timestamp::from_nanosecond(manifest.epoch.unix_ns.0.into()).ok();
    let hardware = &manifest.hardware;
    let device = hardware.gpus.first().and_then(|gpu| gpu.model.clone()).or(hardware.cpu.clone());
    let mode = match manifest.mode {
        Mode::Together => "engines ran at the same time",
        Mode::Alternate => "engines ran in turn",
    };
    let parts = [
        findings.simulated.then(|| "simulated".to_owned()),
        (manifest.status == Status::Partial).then(|| "stopped early".to_owned()),
        date.map(|date| date.strftime("%-d %B %Y").to_string()),
        // This machine says nothing about an engine that runs on another.
        device.filter(|_| manifest.engines.iter().all(|engine| engine.is_local)),
        (manifest.engines.len() > 1).then(|| mode.to_owned()),
    ];
    parts.into_iter().flatten().collect()
}

fn doubts(Source { run, findings }: Source) -> Section {
    let notes = findings
        .warnings
        .iter()
        .map(|warning| Note { text: warning.sentence(&run.manifest), remedy: Some(warning.remedy.clone()) });
    Section {
        id: "warnings",
        topic: "Warnings",
        title: "Before you quote these figures",
        blocks: Vec::from_iter(Block::notes(notes)),
    }
}

fn diagnoses(Source { run, findings }: Source) -> Section {
    let notes = findings
        .diagnoses
        .iter()
        .map(|diagnosis| Note { text: diagnosis.sentence(&run.manifest), remedy: diagnosis.advice.clone() });
    Section {
        id: "diagnoses",
        topic: "What to try",
        title: "What held the engines back?",
        blocks: Vec::from_iter(Block::notes(notes)),
    }
}
