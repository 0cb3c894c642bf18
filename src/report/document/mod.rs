//! The report as sections of sentences, charts and tables, which the page and the Markdown both show.
//!
//! It chooses and arranges what the findings hold, and finds nothing itself.

mod cache;
mod extras;
mod latency;
mod load;
mod method;
mod readings;
mod requests;
mod reuse;

use super::chart::{Chart, Ink};
use super::sheets::{self, Sheet};
use crate::findings::answers::{Answer, Question};
use crate::findings::diagnosis::Symptom;
use crate::findings::traced::is_trace;
use crate::findings::{Findings, Warning};
use crate::model::{Mode, Run, Status};
use crate::text::{counted, listed};

/// Past this many, a question's tables are folded away behind the first.
const MAX_OPEN_TABLES: usize = 2;

/// Of one kind. Further ones say the same of other engines.
const MAX_OPEN_WARNINGS: usize = 2;

pub struct Document<'a> {
    pub title: String,
    /// When, on what and how, in a few words each.
    pub byline: Vec<String>,
    pub entrants: Vec<Entrant>,
    /// "So which one?"
    pub choice: Option<&'a Answer>,
    pub sections: Vec<Section<'a>>,
}

pub struct Entrant {
    pub name: String,
    pub ink: Ink,
    /// Its version and its model.
    pub about: String,
}

pub struct Section<'a> {
    pub id: &'static str,
    /// A word or two, for the list of contents.
    pub topic: &'static str,
    pub title: &'static str,
    /// It stands at the head of the report, and the blocks are its evidence.
    pub answer: Option<&'a Answer>,
    pub blocks: Vec<Block>,
}

pub enum Block {
    Heading(String),
    Text(String),
    Notes(Vec<Note>),
    Charts(Vec<Chart>),
    Table(Sheet),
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

/// What every section draws on.
#[derive(Clone, Copy)]
struct ReportInput<'a> {
    run: &'a Run,
    findings: &'a Findings,
}

impl<'a> Document<'a> {
    pub fn of(run: &'a Run, findings: &'a Findings) -> Document<'a> {
        let source = ReportInput { run, findings };
        let entrants = run.manifest.engines.iter().map(|engine| {
            let version = engine.facts.get("version").map(String::as_str);
            let about =
                [version, Some(engine.model.rsplit('/').next().unwrap_or("")), engine.simulated.then_some("simulated")];
            let about = about.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" · ");
            Entrant { name: engine.name.clone(), ink: source.ink(&engine.name), about }
        });
        let engines = match run.manifest.engines.len() {
            ..=3 => listed(run.manifest.engines.iter().map(|engine| &engine.name)),
            many => counted(many, "engine"),
        };
        Document {
            title: format!("{engines}: {}", run.manifest.title),
            byline: byline(source),
            entrants: entrants.collect(),
            choice: source.answer(Question::Choice).filter(|_| !is_trace(run)),
            sections: sections(source),
        }
    }

    pub fn charts(&self) -> Vec<&Chart> {
        fn within(blocks: &[Block]) -> Vec<&Chart> {
            let charts = blocks.iter().flat_map(|block| match block {
                Block::Charts(charts) => charts.iter().collect(),
                Block::Folded(_, blocks) => within(blocks),
                _ => Vec::new(),
            });
            charts.collect()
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

impl<'a> ReportInput<'a> {
    fn label(self, level: u32) -> &'a str {
        self.run.manifest.level(level).map_or("", |level| &level.label)
    }

    fn answer(self, question: Question) -> Option<&'a Answer> {
        self.findings.answers.iter().find(|answer| answer.question == question)
    }

    /// The levels that measure speed, each sweep from its lightest load up.
    fn speed_levels(self) -> impl Iterator<Item = u32> + use<'a> {
        self.findings.scaling.iter().flat_map(|scaling| scaling.levels.iter().copied())
    }

    fn place(self, engine: &str) -> Option<usize> {
        self.run.manifest.engines.iter().position(|known| known.name == engine)
    }

    fn ink(self, engine: &str) -> Ink {
        self.place(engine).map_or(Ink::Plain, Ink::Engine)
    }
}

/// Those that the run has data for.
fn sections(source: ReportInput<'_>) -> Vec<Section<'_>> {
    let plain = |id, topic, title, blocks| Section { id, topic, title, answer: None, blocks };
    let asked = |id, topic, question: Question, mut blocks: Vec<Block>| {
        let mut tables: Vec<Block> =
            sheets::of(question, source.run, source.findings).into_iter().map(Block::Table).collect();
        let folded = (tables.len() > MAX_OPEN_TABLES).then(|| Block::Folded("More tables".into(), tables.split_off(1)));
        blocks.extend(tables.into_iter().chain(folded));
        let answer = source.answer(question);
        Section { id, topic, title: answer.map_or(question.title(), |answer| answer.title), answer, blocks }
    };
    let kv = match source.findings.kv_exhaustion.is_empty() {
        true => plain("kv", "KV cache", "How full was the KV cache?", cache::at_heaviest_load(source)),
        false => asked("kv", "KV cache", Question::Exhaustion, cache::exhaustion(source)),
    };
    let mut sections = vec![
        plain("warnings", "Warnings", "Before you quote these figures", warnings(source)),
        asked("speed", "Speed", Question::Scaling, load::blocks(source)),
        asked("greedy", "Greedy", Question::Greedy, Vec::new()),
        asked("reuse", "Reuse", Question::Reuse, reuse::blocks(source)),
        kv,
        asked("path", "One request", Question::Crossings, requests::paths(source)),
        asked("depth", "Depth", Question::Depth, extras::depth(source)),
        asked("cold-start", "Cold start", Question::ColdStart, extras::cold_start(source)),
        asked("settings", "Settings", Question::Ranking, extras::ranking(source)),
        asked("capacity", "Capacity", Question::Capacity, extras::capacity(source)),
        plain("latency", "Latency", "How are the waits spread?", latency::blocks(source)),
        plain("slowest", "Slowest", "Why were the slowest requests slow?", requests::slowest(source)),
        plain("diagnoses", "What to try", "What held the engines back?", diagnoses(source)),
        plain("method", "Method", "How this was measured", method::blocks(source)),
    ];
    // A single request says nothing of speed or of the cache.
    let fits =
        |section: &Section| !is_trace(source.run) || ["warnings", "path", "slowest", "method"].contains(&section.id);
    sections.retain(|section| fits(section) && (section.answer.is_some() || !section.blocks.is_empty()));
    sections
}

fn byline(ReportInput { run, findings }: ReportInput) -> Vec<String> {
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

fn warnings(ReportInput { run, findings }: ReportInput) -> Vec<Block> {
    let note = |warning: &Warning| Note { text: warning.sentence(&run.manifest), remedy: Some(warning.remedy.clone()) };
    let kinds = || findings.warnings.chunk_by(|a, b| a.code == b.code);
    let more: Vec<Note> = kinds().flat_map(|kind| kind.iter().skip(MAX_OPEN_WARNINGS)).map(note).collect();
    let name = format!("{} more of these kinds", more.len());
    let folded = Block::notes(more).map(|more| Block::Folded(name, vec![more]));
    Block::notes(kinds().flat_map(|kind| kind.iter().take(MAX_OPEN_WARNINGS)).map(note))
        .into_iter()
        .chain(folded)
        .collect()
}

/// That the client was the limit is among the warnings.
fn diagnoses(ReportInput { run, findings }: ReportInput) -> Vec<Block> {
    let notes = findings
        .diagnoses
        .iter()
        .filter(|found| found.code != Symptom::ClientLimit)
        .map(|found| Note { text: found.sentence(&run.manifest), remedy: found.advice.clone() });
    Vec::from_iter(Block::notes(notes))
}
